//! Chooses a port and a GID from what was queried. It does no I/O.
//!
//! In an alltoall every port talks to every other, but a machine's ports may lie on fabrics that
//! are not joined. So one fabric is chosen first, by facts that do not depend on the rank, and only
//! among its ports do the rank's NUMA node and number count.

use std::cmp::Reverse;
use std::time::Duration;

use super::port::{FULL_MEMBER, Gid, Port, Protocol, State};
use super::site::{Preference, Site, Wish};

/// UCX's default, which is DSCP 26 with ECN.
const ROCE_V2_TRAFFIC_CLASS: u8 = 106;

/// Which port to use, and how to mark its packets.
#[derive(Clone, Debug)]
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
    pub traffic_class: Option<u8>,
    /// The P_Key to use, in place of the first. Its membership bit does not count.
    pub partition: Option<u16>,
    /// An unanswered packet is sent again after 4.096 µs × 2 to this power.
    pub ack_timeout: u8,
    /// How often it is sent again, up to 7.
    pub retry_count: u8,
    /// It yields to the fields above.
    pub site: Site,
}

impl Options {
    /// 1.07 s, as in UCX.
    pub const ACK_TIMEOUT: u8 = 18;
    /// With that, a peer is lost after 7.5 s.
    pub const RETRY_COUNT: u8 = 6;

    /// How long closing waits for the next sign of progress, which allows two retransmissions.
    pub(super) fn patience(&self) -> Duration {
        Duration::from_nanos(4096 << self.ack_timeout.clamp(Self::ACK_TIMEOUT, 31)) * 7 / 3
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device: None,
            port: None,
            gid_index: None,
            service_level: 0,
            traffic_class: None,
            partition: None,
            ack_timeout: Self::ACK_TIMEOUT,
            retry_count: Self::RETRY_COUNT,
            site: Site::default(),
        }
    }
}

/// A port, with the entries of its tables to use.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Choice {
    pub port: Port,
    pub gid: Gid,
    pub partition_index: u16,
    pub partition: u16,
    pub traffic_class: u8,
    pub retry_count: u8,
    /// The sources of the site's preferences that it meets, and of those that no port could.
    pub followed: Vec<String>,
    pub unmet: Vec<String>,
    /// Every port that the settings left to choose from, in order of name.
    pub allowed: Vec<Choice>,
    /// Whether links can do without it.
    pub is_optional: bool,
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
    #[error("{port} is not in partition {key:#06x}; unset SIDESTEP_PKEY, or choose from {}", keys(.port))]
    NoSuchPartition { port: Port, key: u16 },
}

pub(super) fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn keys(port: &Port) -> String {
    list(partitions(port).map(|(_, key)| format!("{key:#06x}")))
}

/// The entries of the P_Key table that are in use, with their indices.
fn partitions(port: &Port) -> impl Iterator<Item = (u16, u16)> {
    (0..).zip(port.partitions.iter().copied()).filter(|(_, key)| key & !FULL_MEMBER != 0)
}

/// The first entry that has the `wanted` key, or any key. Full membership goes first.
fn partition(port: &Port, wanted: Option<u16>) -> Option<(u16, u16)> {
    let is_wanted = |key: u16| wanted.is_none_or(|wanted| (key ^ wanted) & !FULL_MEMBER == 0);
    partitions(port)
        .filter(|&(_, key)| is_wanted(key))
        .min_by_key(|(_, key)| key & FULL_MEMBER == 0)
}

/// The port for the process with this rank on its node, or what is wrong with each port.
pub(super) fn choose(
    ports: &[Port],
    options: &Options,
    local_rank: usize,
) -> Result<Choice, Vec<Unusable>> {
    let (mut usable, mut unusable) = (Vec::new(), Vec::new());
    for port in ports {
        match Choice::on(port, options) {
            Ok(choice) => usable.push(choice),
            Err(reason) => unusable.push(*reason),
        }
    }
    let unmet = follow_site(&mut usable, ports, options);
    // The length comes first so that rxe10 follows rxe9.
    usable.sort_by_key(|Choice { port, .. }| (port.device.len(), port.device.clone(), port.number));

    let allowed = usable.clone();
    let best = usable.iter().min_by_key(|choice| Reverse(choice.merit())).ok_or(unusable)?;
    let fabric = best.fabric();
    usable.retain(|choice| choice.fabric() == fabric);
    let standing = |choice: &Choice| (choice.port.megabits, choice.port.is_near);
    let highest = usable.iter().map(standing).max();
    usable.retain(|choice| Some(standing(choice)) == highest);

    // Shifting each round by one spreads the ranks also where a node gets only every second one.
    let count = usable.len();
    let choice = usable.swap_remove((local_rank % count + local_rank / count) % count);
    let usual_class = match choice.gid.protocol {
        Protocol::RoceV2 => choice.port.traffic_class.unwrap_or(ROCE_V2_TRAFFIC_CLASS),
        Protocol::InfiniBand | Protocol::RoceV1 => 0,
    };
    let traffic_class = options.traffic_class.unwrap_or(usual_class);
    Ok(Choice { traffic_class, unmet, allowed, ..choice })
}

/// Narrows `usable` by the site's preferences, and returns those that would have left nothing.
fn follow_site(usable: &mut Vec<Choice>, ports: &[Port], options: &Options) -> Vec<String> {
    let mut has_port = options.device.is_some() || options.port.is_some();
    let (mut has_gid, mut has_partition) =
        (options.gid_index.is_some(), options.partition.is_some());
    let mut unmet = Vec::new();
    for preference in &options.site.preferences {
        let is_settled = match &preference.wish {
            Wish::Ports(list) if !list.concerns(ports) => continue,
            Wish::Ports(_) => &mut has_port,
            Wish::GidIndex(_) => &mut has_gid,
            Wish::Partition(_) | Wish::PartitionIndex(_) => &mut has_partition,
        };
        if *is_settled {
            continue;
        }
        let narrowed = Vec::from_iter(usable.iter().filter_map(|it| it.following(preference)));
        if narrowed.is_empty() {
            unmet.push(preference.source.clone());
        } else {
            (*usable, *is_settled) = (narrowed, true);
        }
    }
    unmet
}

impl Choice {
    fn on(port: &Port, options: &Options) -> Result<Self, Box<Unusable>> {
        let port = port.clone();
        let gid = match options.gid_index {
            Some(index) => port.gids.iter().find(|gid| gid.index == index),
            None => port.gids.iter().min_by_key(|gid| Reverse(preference(gid))),
        };
        let partition = partition(&port, options.partition);

        Err(Box::new(match (port.state, gid.copied(), options.gid_index, partition) {
            (State::Down, ..) => Unusable::Down(port),
            (State::AwaitingSubnetManager, ..) => Unusable::NoSubnetManager(port),
            (_, None, Some(index), _) if !port.gids.is_empty() => {
                Unusable::NoSuchGid { port, index }
            }
            (_, None, ..) => Unusable::NoGid(port),
            (.., None) => match options.partition.filter(|_| partitions(&port).count() > 0) {
                Some(key) => Unusable::NoSuchPartition { port, key },
                None => Unusable::NoPartition(port),
            },
            (_, Some(gid), _, Some((partition_index, partition))) => {
                // Soft-RoCE takes 7 to mean "for ever".
                let retry_count = options.retry_count.min(if port.is_soft_roce { 6 } else { 7 });
                return Ok(Self {
                    port,
                    gid,
                    partition_index,
                    partition,
                    traffic_class: 0,
                    retry_count,
                    followed: Vec::new(),
                    unmet: Vec::new(),
                    allowed: Vec::new(),
                    is_optional: false,
                });
            }
        }))
    }

    /// This choice as the site would have it, unless the port cannot be that.
    fn following(&self, Preference { source, wish }: &Preference) -> Option<Self> {
        let (port, mut choice) = (&self.port, self.clone());
        match (wish, self.gid.protocol == Protocol::InfiniBand) {
            (Wish::Ports(list), _) => list.allows(port).then_some(())?,
            (&Wish::GidIndex(index), false) => {
                choice.gid = *port.gids.iter().find(|gid| gid.index == index)?;
            }
            (&Wish::Partition(key), true) => {
                (choice.partition_index, choice.partition) = partition(port, Some(key))?;
            }
            (&Wish::PartitionIndex(index), true) => {
                (choice.partition_index, choice.partition) =
                    partitions(port).find(|entry| entry.0 == index)?;
            }
            _ => return Some(choice),
        }
        choice.followed.push(source.clone());
        Some(choice)
    }

    /// What an address does not show, for people.
    pub(super) fn describe(&self) -> String {
        let mut text =
            format!("P_Key {:#06x}, traffic class {}", self.partition, self.traffic_class);
        for (verb, sources) in [("follows", &self.followed), ("cannot follow", &self.unmet)] {
            if !sources.is_empty() {
                text += &format!("; {verb} {}", sources.join(" and "));
            }
        }
        text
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

    use super::super::site::PortList;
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
            traffic_class: None,
            is_soft_roce: false,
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
    fn closing_outlasts_two_retransmissions_at_any_timeout() {
        let seconds =
            |ack_timeout| Options { ack_timeout, ..Options::default() }.patience().as_secs();
        assert_eq!([14, 18, 20, 22].map(seconds), [2, 2, 10, 40]);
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
    fn a_partition_that_is_asked_for_is_used_or_the_table_is_listed() {
        let ports = [Port { partitions: vec![0xffff, 0, 0x0002, 0x8002], ..infiniband("a") }];
        let with = |key| choose(&ports, &Options { partition: Some(key), ..Default::default() }, 0);
        assert_eq!(with(2).unwrap().partition_index, 3);
        let text = list(with(9).unwrap_err());
        assert!(text.ends_with("SIDESTEP_PKEY, or choose from 0xffff, 0x0002, 0x8002"), "{text}");
    }

    #[test]
    fn the_traffic_class_is_ours_or_on_roce_v2_the_ports_or_106() {
        let port = roce("a", &["10.0.0.1"]);
        let marked = Port { traffic_class: Some(96), ..port.clone() };
        let classes = [infiniband("a"), port, marked.clone()].map(|port| only(port).traffic_class);
        assert_eq!(classes, [0, 106, 96]);
        let options = Options { traffic_class: Some(0), ..Default::default() };
        assert_eq!(choose(&[marked], &options, 0).unwrap().traffic_class, 0);
    }

    #[test]
    fn soft_roce_never_retries_for_ever() {
        let options = Options { retry_count: 7, ..Default::default() };
        let retries = |is_soft_roce| {
            choose(&[Port { is_soft_roce, ..roce("a", &[]) }], &options, 0).unwrap().retry_count
        };
        assert_eq!([false, true].map(retries), [7, 6]);
    }

    /// Each wish is named by its place.
    fn site(wishes: impl IntoIterator<Item = Wish>) -> Options {
        let preference = |(place, wish): (u8, _)| Preference { source: place.to_string(), wish };
        let preferences = (0..).zip(wishes).map(preference).collect();
        Options { site: Site { preferences, ignored: Vec::new() }, ..Default::default() }
    }

    #[test]
    fn the_sites_first_list_that_leaves_a_working_port_is_followed() {
        let down = Port { state: State::Down, ..infiniband("m2") };
        let ports = [infiniband("m0"), infiniband("m1"), infiniband("m10"), down];
        let named = |name: &str, port| PortList {
            entries: vec![(name.into(), port)],
            ..Default::default()
        };
        let prefix = |name| PortList { are_prefixes: true, ..named(name, None) };
        let not = |list| PortList { excludes: true, ..list };
        let interface = PortList { may_be_interfaces: true, ..named("eth0", None) };
        for (lists, expected, unmet) in [
            (vec![named("m1", Some(1)), prefix("m0")], "m1, m1", 0),
            (vec![prefix("m1")], "m1, m10", 0),
            (vec![not(prefix("m1"))], "m0, m0", 0),
            (vec![not(named("m1", None))], "m0, m10", 0),
            (vec![interface.clone(), not(interface), named("m10", None)], "m10, m10", 0),
            (vec![named("m2", None), named("m1", Some(2)), named("m10", None)], "m10, m10", 2),
            (vec![not(prefix("m")), named("absent", None)], "m0, m1", 2),
        ] {
            let options = site(lists.into_iter().map(Wish::Ports));
            let choices = [0, 1].map(|rank| choose(&ports, &options, rank).unwrap());
            assert_eq!(choices[0].unmet.len(), unmet, "{options:?}");
            assert_eq!(list(choices.map(|choice| choice.port.device)), expected, "{options:?}");
        }
    }

    #[test]
    fn the_sites_gid_is_for_roce_and_its_partition_for_infiniband() {
        let options = site([
            Wish::GidIndex(9),
            Wish::GidIndex(2),
            Wish::Partition(7),
            Wish::PartitionIndex(1),
            Wish::Partition(3),
        ]);
        let ethernet = [roce("a", &["10.0.0.1"])];
        let choice = choose(&ethernet, &options, 0).unwrap();
        assert_eq!(choice.gid.index, 2);
        assert_eq!(choice.describe(), "P_Key 0xffff, traffic class 0; follows 1; cannot follow 0");
        let ours = Options { gid_index: Some(3), ..options.clone() };
        assert_eq!(choose(&ethernet, &ours, 0).unwrap().gid.index, 3);

        let port = Port { partitions: vec![0xffff, 0x8002, 0x8003], ..infiniband("a") };
        let choice = choose(&[port], &options, 0).unwrap();
        assert_eq!(choice.describe(), "P_Key 0x8002, traffic class 0; follows 3; cannot follow 2");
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
