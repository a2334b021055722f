//! The model against times that can be worked out by hand.

use std::ptr::NonNull;

use super::*;
use crate::{Access, Await, Direction, LinkId, Operation, Payload, ProcessId, Token, Transport};

/// 1,000 bytes take 1 µs, and nothing else takes any time.
fn plain(ranks: usize) -> Model {
    Model {
        ranks,
        rate: 8e9,
        delay: Nanos(0),
        packet: 999,
        packet_header: 1,
        operation_header: 0,
        operation_time: Nanos(0),
        reaction: Nanos(0),
        ..Model::default()
    }
}

fn connect(endpoint: &mut Endpoint, peer: usize) {
    endpoint.connect(ProcessId(peer as u128), &peer.to_le_bytes()).unwrap();
}

/// Posts puts of (from, to, packets) at once. Gives the microseconds that each took, and the drops.
fn time_puts(model: Model, puts: &[(usize, usize, usize)]) -> (Vec<u64>, u64) {
    let (ranks, packet, reorders) = (model.ranks, model.packet, model.quirks.reorders);
    let source: Vec<u8> = (0..1 << 20).map(|nth| (nth % 251) as u8).collect();
    let mut targets: Vec<_> = puts.iter().map(|put| vec![0; put.2 * packet]).collect();
    let network = Network::new(model, 1);
    let open =
        if network.sharing() == Sharing::None { Network::endpoint } else { Network::shared_memory };
    let mut endpoints: Vec<_> = (0..ranks).map(|rank| open(&network, rank)).collect();
    (0..ranks).for_each(|rank| network.listen(rank, UserMemory::default()));
    network.start();
    network.set_recording(true);
    for (nth, (&(from, to, _), target)) in puts.iter().zip(&mut targets).enumerate() {
        connect(&mut endpoints[from], to);
        connect(&mut endpoints[to], from);
        let (len, link) = (target.len(), LinkId(to));
        let (here, there) = (NonNull::from(&*source).cast(), NonNull::from(&mut **target).cast());
        // SAFETY: the buffers outlive the endpoints, and are left alone until the puts complete.
        unsafe {
            let key = endpoints[to].register(there, len, Access::ReadWrite).unwrap().key;
            let payload = Payload {
                direction: Direction::Put,
                local: endpoints[from].register(here, len, Access::Read).unwrap().id,
                local_address: here.as_ptr(),
                remote: endpoints[from].import(link, &key).unwrap().id,
                remote_address: there.as_ptr().expose_provenance() as u64,
                len,
            };
            let (payload, token) = (Some(payload), Token(nth as u64));
            let completion = Await::Remote;
            endpoints[from].post(Operation { link, payload, signal: None, completion, token });
        }
    }
    assert_eq!(targets.iter().flatten().any(|&byte| byte != 0), reorders, "bytes landed at once");
    let mut times = vec![None; puts.len()];
    while times.contains(&None) {
        let Ok(Some(Event::News(rank))) = network.advance(&mut Vec::new()) else { panic!("stuck") };
        let mut completions = Vec::new();
        endpoints[rank].poll(&mut completions);
        for completion in completions {
            times[completion.token.0 as usize] = Some(network.clock().now().0 / 1000);
        }
    }
    assert!(targets.iter().all(|target| source.starts_with(target)));
    (times.into_iter().flatten().collect(), network.drops())
}

#[test]
fn a_put_takes_its_bytes_one_more_hop_and_a_round_trip() {
    let model = Model { delay: Nanos::micros(10), ..plain(2) };
    assert_eq!(time_puts(model, &[(0, 1, 100)]), (vec![100 + 1 + 20], 0));
}

#[test]
fn bytes_that_overtake_still_all_land() {
    let quirks = Quirks { reorders: true, ..Quirks::default() };
    let puts = [(0, 1, 10); 8];
    assert_eq!(time_puts(Model { quirks, ..plain(2) }, &puts), time_puts(plain(2), &puts));
}

#[test]
fn a_burst_passes_at_once() {
    let model = Model { burst: 30_000, adapter_burst: 30_000, ..plain(2) };
    assert_eq!(time_puts(model, &[(0, 1, 100)]).0, [70]);
}

#[test]
fn ranks_share_an_adapter_and_nodes_an_uplink() {
    let puts = [(0, 2, 100), (1, 3, 100)];
    let last = |model| time_puts(model, &puts).0.into_iter().max().unwrap() / 10;
    assert_eq!(last(plain(4)), 10);
    assert_eq!(last(Model { ranks_per_node: 2, ..plain(4) }), 20);
    assert_eq!(last(Model { nodes_per_rack: 2, oversubscription: 4.0, ..plain(4) }), 40);
}

#[test]
fn a_rank_posts_one_operation_after_another() {
    let node = Node { post_time: Nanos::micros(50), ..Model::default().node };
    let (times, _) = time_puts(Model { node, ..plain(3) }, &[(0, 1, 10), (0, 2, 10), (1, 2, 10)]);
    assert_eq!(times[1..], [50 + 50 + 11, 50 + 11]);
}

#[test]
fn each_rank_of_a_node_copies_at_its_own_rate() {
    let (delay, copy_time) = (Nanos::micros(3), Nanos::micros(1));
    let node =
        Node { sharing: Sharing::Posted, delay, copy_rate: 8e10, copy_time, ..plain(3).node };
    let model = Model { ranks_per_node: 3, packet: 1000, node, ..plain(3) };
    let (times, _) = time_puts(model, &[(0, 1, 100), (0, 2, 100), (1, 2, 100)]);
    // Rank 0 sees its first completion only after its second copy.
    assert_eq!(times, [11 + 11, 11 + 11 + 3, 11 + 3]);
}

#[test]
fn a_link_needs_both_sides() {
    let network = Network::new(plain(2), 1);
    let mut endpoint = network.endpoint(0);
    connect(&mut endpoint, 1);
    let (link, completion, token) = (LinkId(1), Await::Local, Token(0));
    // SAFETY: it names no memory.
    unsafe { endpoint.post(Operation { link, payload: None, signal: None, completion, token }) };
    assert_eq!(network.advance(&mut Vec::new()), Err(Misuse::Unconnected(0, 1)));
    assert_eq!(network.usage(0), Usage { links: 1, operations: 1, local_operations: 0 });
}

#[test]
fn a_paused_sender_holds_up_its_healthy_peer() {
    let hot = HotSpots { count: 1, place: Place::Port, speed: 0.1, dwell: Nanos(0) };
    let healthy = |queue| time_puts(Model { hot, queue, ..plain(3) }, &[(1, 0, 100), (1, 2, 100)]);
    assert_eq!(healthy(1 << 20).0[1] / 10, 20);
    let (times, drops) = healthy(4000);
    assert!(times[1] > 900 && drops == 0, "{times:?}");
}

#[test]
fn an_acknowledgement_queues_behind_reverse_data() {
    let model = Model { adapter_speed: 100.0, ..plain(3) };
    let (times, _) = time_puts(model, &[(0, 1, 1), (2, 0, 500)]);
    assert!(times[0] > 90, "{times:?}");
}

#[test]
fn a_loss_at_the_tail_costs_a_timeout_and_one_before_it_does_not() {
    let tcp = Model { recovery: Recovery::Tcp, adapter_speed: 10.0, queue: 8000, ..plain(2) };
    let (times, drops) = time_puts(tcp.clone(), &[(0, 1, 500)]);
    assert!(drops > 0 && times[0] < 5000, "{times:?} {drops}");

    // The second packet is dropped, and nothing follows it.
    let (times, drops) = time_puts(Model { queue: 1500, ..tcp.clone() }, &[(0, 1, 2)]);
    assert_eq!((times[0] / 1000, drops), (200, 1));
    // RDMA acknowledges whole messages, so the first time-out repeats both packets, and the drop.
    let rdma = Model { recovery: Recovery::GoBackN, queue: 1500, timeout: Nanos::millis(7), ..tcp };
    let (times, drops) = time_puts(rdma, &[(0, 1, 2)]);
    assert_eq!((times[0] / 1000, drops), (14, 2));
}

#[test]
fn the_bound_follows_hot_spots_and_cross_traffic() {
    let bound = |model| {
        let bytes = |from, to| if (from, to) == (1, 0) { 999_000 } else { 0 };
        (Network::new(model, 1).earliest_end(bytes, |_| Nanos(0)).0 + 500) / 1000
    };
    assert_eq!(bound(plain(8)), 1000);
    let hot = HotSpots { count: 1, place: Place::Port, speed: 0.1, dwell: Nanos::micros(200) };
    assert_eq!(bound(Model { hot, ..plain(8) }), 1180);
    let cross = CrossTraffic { ports: 1, load: 0.5, spell: Nanos(0) };
    assert_eq!(bound(Model { cross, ..plain(8) }), 2000);
}
