//! Chooses a port and a GID from what was queried. It does no I/O.
//!
//! In an alltoall every port talks to every other, but a machine's ports may lie on fabrics that
//! are not joined. So one fabric is chosen first, by facts that do not depend on the rank, and only
//! among its ports do the rank's NUMA node and number count.

use std::cmp::Reverse;

use super::port::{FULL_MEMBER, Gid, Port, Protocol, State};

/// Which port to use, and how to mark its packets.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The only device to consider, by its name in `ibv_devices`.
    pub device: Option<String>,
    /// The only port number to consider. Ports count from 1.
    pub port: Option<u8>,
    /// The entry of the port's GID table to send from, in place of the best one.
    pub gid_index: Option<u8>,
    /// The service level, from 0 to 15.
    pub service_level: u8,
    /// The traffic class of packets that have a global route header, as all RoCE packets do.
    pub traffic_class: u8,
}

/// A port, with the entries of its tables to use.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Choice {
    pub port: Port,
    pub gid: Gid,
    pub partition_index: u16,
    pub partition: u16,
}

/// Why a port cannot be used.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Unusable {
    #[error("{0} is down; check its cable and its interface with `rdma link`")]
    Down(Port),
    #[error("{0} is not active; start a subnet manager, such as opensm, on its fabric")]
    NoSubnetManager(Port),
    #[error("{0} has no GID; give its network interface an IP address")]
    NoGid(Port),
    #[error("{port} has no GID {index}; unset SIDESTEP_GID_INDEX, or choose from {}", list(&.port.gids))]
    NoSuchGid { port: Port, index: u8 },
    #[error("{0} is in no partition; check the subnet manager's P_Keys")]
    NoPartition(Port),
}

pub(super) fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The port for the process with this rank on its node, or what is wrong with each port.
pub(super) fn choose(
    ports: &[Port],
    options: &Options,
    local_rank: usize,
) -> Result<Choice, Vec<Unusable>> {
    let (mut usable, mut unusable) = (Vec::new(), Vec::new());
    for port in ports {
        match Choice::on(port, options.gid_index) {
            Ok(choice) => usable.push(choice),
            Err(reason) => unusable.push(*reason),
        }
    }
    // The length comes first so that rxe10 follows rxe9.
    usable.sort_by_key(|Choice { port, .. }| (port.device.len(), port.device.clone(), port.number));

    let best = usable.iter().min_by_key(|choice| Reverse(choice.merit())).ok_or(unusable)?;
    let fabric = best.fabric();
    usable.retain(|choice| choice.fabric() == fabric);
    let standing = |choice: &Choice| (choice.port.megabits, choice.port.is_near);
    let highest = usable.iter().map(standing).max();
    usable.retain(|choice| Some(standing(choice)) == highest);

    // Shifting each round by one spreads the ranks also where a node gets only every second one.
    let count = usable.len();
    Ok(usable.swap_remove((local_rank % count + local_rank / count) % count))
}

impl Choice {
    fn on(port: &Port, gid_index: Option<u8>) -> Result<Self, Box<Unusable>> {
        let port = port.clone();
        let gid = match gid_index {
            Some(index) => port.gids.iter().find(|gid| gid.index == index),
            None => port.gids.iter().min_by_key(|gid| Reverse(preference(gid))),
        };
        let partitions = (0..).zip(port.partitions.iter().copied());
        let valid = partitions.filter(|(_, key)| key & !FULL_MEMBER != 0);
        let partition = valid.min_by_key(|(_, key)| key & FULL_MEMBER == 0);

        Err(Box::new(match (port.state, gid.copied(), gid_index, partition) {
            (State::Down, ..) => Unusable::Down(port),
            (State::AwaitingSubnetManager, ..) => Unusable::NoSubnetManager(port),
            (_, None, Some(index), _) if !port.gids.is_empty() => {
                Unusable::NoSuchGid { port, index }
            }
            (_, None, ..) => Unusable::NoGid(port),
            (.., None) => Unusable::NoPartition(port),
            (_, Some(gid), _, Some((partition_index, partition))) => {
                return Ok(Self { port, gid, partition_index, partition });
            }
        }))
    }

    /// A port that somebody has given an address is the one meant for use, even if it is slower.
    fn merit(&self) -> impl Ord {
        (!self.gid.is_link_local(), self.port.megabits, preference(&self.gid))
    }

    /// Equal for ports that, for all that can be seen from here, reach each other.
    fn fabric(&self) -> impl PartialEq + use<> {
        // Every Ethernet link has the same link-local subnet, so it proves nothing.
        let subnet =
            if self.gid.is_link_local() { self.gid.address.to_bits() } else { self.gid.subnet() };
        (self.gid.protocol, subnet, self.port.subnet_manager, self.partition & !FULL_MEMBER)
    }
}

fn preference(gid: &Gid) -> impl Ord + use<> {
    let protocol = match gid.protocol {
        Protocol::InfiniBand => 2,
        Protocol::RoceV2 => 1,
        Protocol::RoceV1 => 0,
    };
    (protocol, !gid.is_link_local(), gid.is_ipv4() != gid.is_link_local())
}

#[cfg(test)]
pub(super) mod tests {
    use std::net::IpAddr;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn gid(index: u8, protocol: Protocol, address: &str) -> Gid {
        match address.parse().unwrap() {
            IpAddr::V4(v4) => {
                Gid { index, protocol, address: v4.to_ipv6_mapped(), prefix_len: 120 }
            }
            IpAddr::V6(address) => Gid { index, protocol, address, prefix_len: 64 },
        }
    }

    pub(in super::super) fn infiniband(device: &str) -> Port {
        Port {
            device: device.into(),
            number: 1,
            state: State::Active,
            megabits: 100_000,
            is_near: true,
            lid: 7,
            subnet_manager: 1,
            mtu: 5,
            largest_message: 1 << 30,
            needs_global_route: false,
            gids: vec![gid(0, Protocol::InfiniBand, "fe80::7")],
            partitions: vec![0xffff],
        }
    }

    /// A ConnectX table: each address twice, v1 before v2, the link-local one first.
    pub(in super::super) fn roce(device: &str, addresses: &[&str]) -> Port {
        let link_local = format!("fe80::{:x}", device.bytes().map(u16::from).sum::<u16>());
        let addresses = [link_local.as_str()].into_iter().chain(addresses.iter().copied());
        let entries =
            addresses.flat_map(|text| [(Protocol::RoceV1, text), (Protocol::RoceV2, text)]);
        let gids = (0..).zip(entries).map(|(index, (protocol, text))| gid(index, protocol, text));
        Port { gids: gids.collect(), lid: 0, subnet_manager: 0, ..infiniband(device) }
    }

    pub(in super::super) fn only(port: Port) -> Choice {
        choose(&[port], &Options::default(), 0).unwrap()
    }

    fn devices(ports: &[Port], ranks: impl IntoIterator<Item = usize>) -> String {
        let device = |rank| choose(ports, &Options::default(), rank).unwrap().port.device;
        list(ranks.into_iter().map(device))
    }

    #[test]
    fn a_gid_is_chosen_for_what_it_is() {
        assert_eq!(only(roce("a", &["10.0.0.1"])).gid.index, 3);
        assert_eq!(only(roce("a", &["2001:db8::1", "10.0.0.1"])).gid.index, 5);
        assert_eq!(only(roce("a", &["169.254.0.1", "2001:db8::1"])).gid.index, 5);
        assert_eq!(only(roce("a", &[])).gid.index, 1);

        let mut port = roce("a", &["10.0.0.1"]);
        (port.gids[0].index, port.gids[3].index) = (3, 0);
        assert_eq!(only(port).gid.to_string(), "GID 0 (RoCE v2, 10.0.0.1)");
    }

    #[test]
    fn a_gid_index_overrides_and_a_wrong_one_lists_the_table() {
        let ports = [roce("a", &["10.0.0.1"])];
        let with =
            |index| choose(&ports, &Options { gid_index: Some(index), ..Default::default() }, 0);
        assert_eq!(with(2).unwrap().gid.protocol, Protocol::RoceV1);
        let text = list(with(9).unwrap_err());
        assert!(text.starts_with("a port 1 has no GID 9; unset SIDESTEP_GID_INDEX"), "{text}");
        assert!(text.ends_with("GID 3 (RoCE v2, 10.0.0.1)"), "{text}");
    }

    #[test]
    fn each_unusable_port_has_its_reason() {
        let ports = [
            Port { state: State::Down, ..infiniband("a") },
            Port { state: State::AwaitingSubnetManager, ..infiniband("b") },
            Port { gids: Vec::new(), ..infiniband("c") },
            Port { partitions: vec![0x8000, 0], ..infiniband("d") },
        ];
        let [a, b, c, d] = ports.clone();
        let reasons = [
            Unusable::Down(a),
            Unusable::NoSubnetManager(b),
            Unusable::NoGid(c),
            Unusable::NoPartition(d),
        ];
        assert_eq!(choose(&ports, &Options::default(), 0).unwrap_err(), reasons);
    }

    #[test]
    fn full_membership_of_a_partition_is_preferred() {
        let choice = only(Port { partitions: vec![0x7fff, 0, 0x8002, 0x8003], ..infiniband("a") });
        assert_eq!((choice.partition_index, choice.partition), (2, 0x8002));
    }

    #[test]
    fn rank_i_gets_device_i_of_one_subnet() {
        let port = |i| roce(&format!("rxe{i}"), &[&format!("10.77.0.{}", i + 1)]);
        let ports: Vec<_> = (0..12).rev().map(port).collect();
        assert_eq!(devices(&ports, 0..12), list((0..12).map(|i| format!("rxe{i}"))));
    }

    #[test]
    fn ranks_of_one_numa_node_spread_over_its_ports_however_they_are_numbered() {
        let far = |name| Port { is_near: false, ..infiniband(name) };
        let ports = [far("a"), far("b"), infiniband("c"), infiniband("d")];
        assert_eq!(devices(&ports, [4, 5, 6, 7]), "c, d, d, c");
        assert_eq!(devices(&ports, [1, 3, 5, 7]), "d, c, d, c");
    }

    #[test]
    fn ranks_stay_on_one_rail_where_rails_may_be_apart() {
        let far = Port { is_near: false, ..roce("a", &["10.0.0.1"]) };
        assert_eq!(devices(&[far, roce("b", &["10.0.1.1"])], 0..2), "a, a");
        assert_eq!(devices(&[roce("a", &[]), roce("b", &[])], 0..2), "a, a");
        let other_manager = Port { subnet_manager: 9, ..infiniband("b") };
        assert_eq!(devices(&[infiniband("a"), other_manager], 0..2), "a, a");
    }

    #[test]
    fn an_address_counts_first_then_speed_then_infiniband() {
        let fast = |port| Port { megabits: 400_000, ..port };
        assert_eq!(devices(&[fast(roce("a", &[])), roce("b", &["10.0.0.1"])], [0]), "b");
        assert_eq!(devices(&[infiniband("a"), fast(roce("b", &["10.0.0.1"]))], [0]), "b");
        assert_eq!(devices(&[roce("a", &["10.0.0.1"]), infiniband("b")], [0]), "b");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn all_ranks_meet_on_one_fabric_whatever_their_numa_node_and_the_listing_order(
            kinds in prop::collection::vec((0..4_u8, 1..3_u64, any::<bool>()), 1..8),
            ranks in any::<(usize, usize)>(),
        ) {
            let port = |(i, &(subnet, megabits, is_near))| {
                let name = format!("d{i}");
                let port = match subnet {
                    0 => infiniband(&name),
                    1 => roce(&name, &[]),
                    _ => roce(&name, &[&format!("10.0.{subnet}.{i}")]),
                };
                Port { megabits, is_near, ..port }
            };
            let here: Vec<_> = kinds.iter().enumerate().map(port).collect();
            let flip = |port: &Port| Port { is_near: !port.is_near, ..port.clone() };
            let there: Vec<_> = here.iter().rev().map(flip).collect();
            let fabric = |ports, rank| choose(ports, &Options::default(), rank).unwrap().fabric();
            prop_assert!(fabric(&here, ranks.0) == fabric(&there, ranks.1));
        }
    }
}
