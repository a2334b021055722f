//! What two ends tell each other, and the route that follows from it.

use std::fmt;
use std::net::Ipv6Addr;

use bytes::{Buf, BufMut};

use super::choice::Choice;
use super::port::{FULL_MEMBER, Gid, Protocol};
use super::sys;

const FORMAT: u8 = 2;
/// Queue pair and packet sequence numbers have 24 bits.
pub(super) const NUMBER_MASK: u32 = 0xff_ffff;
/// No operation is larger on any adapter, so that unlike adapters agree.
pub(super) const LARGEST_PAYLOAD: u32 = 8 << 20;

/// One end of a connection. Encoded, it is the invitation.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Address {
    /// The device and port, for people.
    pub port: String,
    pub gid: Gid,
    pub lid: u16,
    pub needs_global_route: bool,
    pub partition: u16,
    pub mtu: u8,
    pub largest_payload: u32,
    /// How many READs this end can answer at once, and how many it can await.
    pub reads_in: u8,
    pub reads_out: u8,
    pub queue_pair: u32,
    /// The sequence number of the first packet that this end sends.
    pub sequence: u32,
}

/// How to reach a peer's queue pair, in terms that both ends can meet.
#[derive(Debug, PartialEq)]
pub(super) struct Route {
    pub gid: Ipv6Addr,
    pub lid: u16,
    pub is_global: bool,
    pub mtu: u8,
    pub queue_pair: u32,
    pub send_sequence: u32,
    pub receive_sequence: u32,
    pub reads_in: u8,
    pub reads_out: u8,
}

/// Why two ends cannot talk.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Mismatch {
    #[error("they speak different protocols")]
    Protocol,
    #[error("one has an IPv4 address and the other an IPv6 address")]
    IpVersion,
    #[error("they are on different InfiniBand subnets")]
    Subnet,
    #[error("their P_Keys, {0:#06x} and {1:#06x}, do not let them talk")]
    Partition(u16, u16),
    #[error("their largest messages differ: {0} and {1} bytes")]
    LargestPayload(u32, u32),
}

impl Address {
    /// What all of a port's connections have in common; the rest is 0.
    pub(super) fn of(choice: &Choice, device: &sys::ibv_device_attr) -> Self {
        let reads = |limit: i32| limit.clamp(0, 16) as u8;
        Self {
            port: choice.port.to_string(),
            gid: choice.gid,
            lid: choice.port.lid,
            needs_global_route: choice.port.needs_global_route,
            partition: choice.partition,
            mtu: choice.port.mtu,
            largest_payload: choice.port.largest_message.min(LARGEST_PAYLOAD),
            reads_in: reads(device.max_qp_rd_atom),
            reads_out: reads(device.max_qp_init_rd_atom),
            queue_pair: 0,
            sequence: 0,
        }
    }

    pub(super) fn route_to(&self, peer: &Self) -> Result<Route, Mismatch> {
        let is_infiniband = self.gid.protocol == Protocol::InfiniBand;
        let (own_key, peer_key) = (self.partition, peer.partition);
        if self.gid.protocol != peer.gid.protocol {
            return Err(Mismatch::Protocol);
        } else if self.gid.protocol == Protocol::RoceV2 && self.gid.is_ipv4() != peer.gid.is_ipv4()
        {
            return Err(Mismatch::IpVersion);
        } else if is_infiniband && self.gid.subnet() != peer.gid.subnet() {
            return Err(Mismatch::Subnet);
        } else if (own_key ^ peer_key) & !FULL_MEMBER != 0
            || (own_key | peer_key) & FULL_MEMBER == 0
        {
            return Err(Mismatch::Partition(own_key, peer_key));
        } else if self.largest_payload != peer.largest_payload {
            return Err(Mismatch::LargestPayload(self.largest_payload, peer.largest_payload));
        }
        Ok(Route {
            gid: peer.gid.address,
            lid: peer.lid,
            is_global: !is_infiniband || self.needs_global_route || peer.needs_global_route,
            mtu: self.mtu.min(peer.mtu),
            queue_pair: peer.queue_pair,
            send_sequence: self.sequence,
            receive_sequence: peer.sequence,
            reads_in: self.reads_in,
            reads_out: self.reads_out.min(peer.reads_in),
        })
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = vec![FORMAT, self.gid.index, self.gid.protocol as u8];
        out.extend([self.needs_global_route.into(), self.mtu, self.reads_in, self.reads_out]);
        out.put_u128(self.gid.address.to_bits());
        out.put_u32(self.gid.prefix_len);
        out.put_u16(self.lid);
        out.put_u16(self.partition);
        out.put_u32(self.largest_payload);
        out.put_u32(self.queue_pair);
        out.put_u32(self.sequence);
        out.put_u8(self.port.len() as u8);
        out.extend(self.port.as_bytes());
        out
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[FORMAT, index, protocol, global @ (0 | 1), mtu, reads_in, reads_out], mut rest) =
            bytes.split_first_chunk()?
        else {
            return None;
        };
        let protocols = [Protocol::InfiniBand, Protocol::RoceV1, Protocol::RoceV2];
        let gid = Gid {
            index,
            protocol: protocols.into_iter().find(|&known| known as u8 == protocol)?,
            address: rest.try_get_u128().ok()?.into(),
            prefix_len: rest.try_get_u32().ok()?,
        };
        let address = Self {
            gid,
            needs_global_route: global == 1,
            mtu,
            reads_in,
            reads_out,
            lid: rest.try_get_u16().ok()?,
            partition: rest.try_get_u16().ok()?,
            largest_payload: rest.try_get_u32().ok()?,
            queue_pair: rest.try_get_u32().ok()?,
            sequence: rest.try_get_u32().ok()?,
            port: match rest {
                [len, name @ ..] if usize::from(*len) == name.len() => {
                    str::from_utf8(name).ok()?.into()
                }
                _ => return None,
            },
        };
        let numbers_fit = address.queue_pair | address.sequence <= NUMBER_MASK;
        (numbers_fit && (sys::IBV_MTU_256..=sys::IBV_MTU_4096).contains(&mtu)).then_some(address)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.port, self.gid)?;
        match self.gid.protocol {
            Protocol::InfiniBand => write!(f, " LID {}", self.lid),
            Protocol::RoceV1 | Protocol::RoceV2 => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::choice::tests::{infiniband, only, roce};
    use super::super::port::Port;
    use super::*;

    fn address(port: Port) -> Address {
        let device = sys::ibv_device_attr {
            max_qp_rd_atom: 128,
            max_qp_init_rd_atom: 128,
            ..Default::default()
        };
        Address::of(&only(port), &device)
    }

    #[test]
    fn each_end_stays_within_the_others_limits() {
        let large = Address { sequence: 1, ..address(infiniband("a")) };
        let small = Address { sequence: 2, mtu: 3, reads_in: 4, reads_out: 2, ..large.clone() };
        let terms =
            |r: Route| (r.mtu, r.reads_in, r.reads_out, r.send_sequence, r.receive_sequence);
        assert_eq!(terms(large.route_to(&small).unwrap()), (3, 16, 4, 1, 2));
        assert_eq!(terms(small.route_to(&large).unwrap()), (3, 4, 2, 2, 1));
    }

    #[test]
    fn infiniband_goes_by_lid_unless_a_port_needs_more() {
        let plain = address(infiniband("a"));
        let virtual_function = Address { needs_global_route: true, ..plain.clone() };
        let ethernet = address(roce("a", &["10.0.0.1"]));
        assert!(!plain.route_to(&plain).unwrap().is_global);
        assert!(plain.route_to(&virtual_function).unwrap().is_global);
        assert!(ethernet.route_to(&address(roce("b", &["10.9.0.1"]))).unwrap().is_global);
    }

    #[test]
    fn ends_that_cannot_talk_are_refused_on_both_sides() {
        let (ib, ipv4) = (address(infiniband("a")), address(roce("a", &["10.0.0.1"])));
        let keyed = |partition| Address { partition, ..ib.clone() };
        let elsewhere = Gid { address: "fec0::7".parse().unwrap(), ..ib.gid };
        let small = address(Port { largest_message: 4096, ..infiniband("a") });
        for (one, other, mismatch) in [
            (&ib, &ipv4, Mismatch::Protocol),
            (&ipv4, &address(roce("a", &["2001:db8::1"])), Mismatch::IpVersion),
            (&ib, &Address { gid: elsewhere, ..ib.clone() }, Mismatch::Subnet),
            (&ib, &keyed(0x8001), Mismatch::Partition(0xffff, 0x8001)),
            (&keyed(0x7fff), &keyed(0x7fff), Mismatch::Partition(0x7fff, 0x7fff)),
            (&ib, &small, Mismatch::LargestPayload(8 << 20, 4096)),
        ] {
            assert_eq!(one.route_to(other), Err(mismatch));
            assert!(other.route_to(one).is_err());
        }
        assert!(ib.route_to(&keyed(0x7fff)).is_ok());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_invitation_is_read_whole_or_not_at_all(
            (queue_pair, sequence) in (0..=NUMBER_MASK, 0..=NUMBER_MASK),
            value in any::<u8>(),
            at in any::<prop::sample::Index>(),
        ) {
            let sent = Address { queue_pair, sequence, ..address(roce("a", &["10.0.0.1"])) };
            let mut bytes = sent.encode();
            prop_assert_eq!(Address::decode(&bytes), Some(sent));
            prop_assert_eq!(Address::decode(&bytes[..at.index(bytes.len())]), None);

            *at.get_mut(&mut bytes) = value;
            prop_assert!(Address::decode(&bytes).is_none_or(|read| read.encode() == bytes));
        }
    }
}
