//! What is known about a port, as plain data.

use std::fmt;
use std::net::Ipv6Addr;

/// One port of a device, as it was when queried.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Port {
    pub device: String,
    pub number: u8,
    pub state: State,
    pub megabits: u64,
    /// Whether this process may run on the port's NUMA node.
    pub is_near: bool,
    pub lid: u16,
    pub subnet_manager: u16,
    /// As `enum ibv_mtu`.
    pub mtu: u8,
    pub largest_message: u32,
    /// An InfiniBand port, such as a virtual function, that must be addressed by GID as well.
    pub needs_global_route: bool,
    pub gids: Vec<Gid>,
    /// The P_Key table.
    pub partitions: Vec<u16>,
    /// What the administrator has set for all of the port's traffic.
    pub traffic_class: Option<u8>,
    pub is_soft_roce: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Down,
    AwaitingSubnetManager,
    Active,
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Gid {
    pub index: u8,
    pub protocol: Protocol,
    pub address: Ipv6Addr,
    /// How many leading bits of the address name its subnet.
    pub prefix_len: u32,
}

/// What a GID speaks. Invitations carry the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    InfiniBand = 0,
    RoceV1 = 1,
    RoceV2 = 2,
}

/// The bit of a P_Key that makes a port a full member. Two limited members cannot talk.
pub(super) const FULL_MEMBER: u16 = 0x8000;

impl Gid {
    pub(super) fn subnet(&self) -> u128 {
        self.address.to_bits() & !u128::MAX.unbounded_shr(self.prefix_len)
    }

    pub(super) fn is_ipv4(&self) -> bool {
        self.address.to_ipv4_mapped().is_some()
    }

    /// Whether the address is one that an Ethernet interface takes when nobody has set it up.
    pub(super) fn is_link_local(&self) -> bool {
        match self.address.to_ipv4_mapped() {
            Some(address) => address.is_link_local(),
            None => self.protocol != Protocol::InfiniBand && self.address.is_unicast_link_local(),
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} port {}", self.device, self.number)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = match self.protocol {
            Protocol::InfiniBand => "InfiniBand",
            Protocol::RoceV1 => "RoCE v1",
            Protocol::RoceV2 => "RoCE v2",
        };
        write!(f, "GID {} ({protocol}, {})", self.index, self.address.to_canonical())
    }
}
