//! Flow control on a virtual clock, against ports that serve one segment after another.

use std::collections::BTreeMap;

use super::*;

const MIB: usize = 1 << 20;
/// Nanoseconds per byte: 200 Mbit/s.
const HEALTHY: u64 = 40;
const BASE: Nanos = Nanos::micros(50);

/// One sender, whose adapter is as fast as a healthy port.
struct Network {
    flow: Flow,
    now: Nanos,
    adapter_free_at: Nanos,
    /// Each peer's nanoseconds per byte, and when its port is free.
    ports: Vec<(u64, Nanos)>,
    /// What each peer's round trip takes beyond the base.
    further: Vec<Nanos>,
    /// The peer and length of every segment sent.
    log: Vec<(usize, usize)>,
    most_in_flight: usize,
}

impl Network {
    fn new(config: Config, ports: &[u64]) -> Self {
        let mut flow = Flow::new(config, Path::default(), ports.len());
        flow.timed(0, BASE);
        Self {
            flow,
            now: Nanos(0),
            adapter_free_at: Nanos(0),
            ports: ports.iter().map(|&cost| (cost, Nanos(0))).collect(),
            further: vec![Nanos(0); ports.len()],
            log: Vec::new(),
            most_in_flight: 0,
        }
    }

    /// Sends `block` bytes to every peer, and returns how long that took.
    fn call(&mut self, block: usize) -> Nanos {
        let (start, peers) = (self.now, self.ports.len());
        let mut left = vec![block; peers];
        let (mut acks, mut in_flight) = (BTreeMap::new(), 0);
        self.flow.begin(peers);
        for peer in 0..peers {
            if self.flow.wants_probe(peer) {
                self.flow.timed(peer, BASE + self.further[peer]);
            }
            self.flow.ready(peer);
        }
        loop {
            while let Some(turn) = self.flow.next(self.now) {
                let len = turn.most.min(left[turn.peer]);
                let segment = self.flow.sent(turn, len, self.now);
                acks.insert((self.carry(turn.peer, len), self.log.len()), (segment, len));
                self.log.push((turn.peer, len));
                in_flight += len;
                let most = self.flow.budget().saturating_add(self.flow.overdraft());
                assert!(!self.flow.is_paced() || in_flight <= most);
                self.most_in_flight = self.most_in_flight.max(in_flight);
                left[turn.peer] -= len;
                if left[turn.peer] > 0 {
                    self.flow.ready(turn.peer);
                }
            }
            let next_ack = acks.keys().next().map(|&(at, _)| at);
            let Some(next) = next_ack.into_iter().chain(self.flow.wake_at()).min() else { break };
            self.now = next.max(self.now);
            while self.flow.overdue(self.now).is_some() {}
            if next_ack == Some(next) {
                let (_, (segment, len)) = acks.pop_first().unwrap();
                in_flight -= len;
                if self.flow.is_paced() {
                    self.flow.acked(segment, self.now);
                }
            }
        }
        assert_eq!(left, vec![0; peers]);
        self.now - start
    }

    /// When a segment sent now is acknowledged.
    fn carry(&mut self, peer: usize, len: usize) -> Nanos {
        self.adapter_free_at = self.adapter_free_at.max(self.now) + Nanos(HEALTHY * len as u64);
        let (cost, free_at) = &mut self.ports[peer];
        *free_at = (*free_at).max(self.adapter_free_at) + Nanos((*cost - HEALTHY) * len as u64);
        *free_at + BASE + self.further[peer]
    }

    fn skips(&self) -> Vec<u64> {
        (0..self.ports.len()).map(|peer| self.flow.stats(peer).skips).collect()
    }
}

fn mode(mode: Mode) -> Config {
    Config { mode, ..Config::default() }
}

#[test]
fn off_posts_whole_blocks_at_once() {
    let mut network = Network::new(mode(Mode::Off), &[HEALTHY; 3]);
    network.call(MIB);
    assert_eq!(network.log, [(0, MIB), (1, MIB), (2, MIB)]);
    assert_eq!(network.most_in_flight, 3 * MIB);
}

#[test]
fn small_blocks_go_whole_as_many_at_a_time_as_there_are_tokens() {
    let mut network = Network::new(Config::default(), &[HEALTHY; 100]);
    let budget = network.flow.budget();
    network.call(2048);
    assert_eq!(network.log, (0..100).map(|peer| (peer, 2048)).collect::<Vec<_>>());
    assert!(network.most_in_flight > budget / 2 && network.most_in_flight < 100 * 2048);
}

#[test]
fn healthy_peers_are_never_skipped_and_the_link_stays_full() {
    for peers in [1, 3, 7, 40] {
        let mut network = Network::new(Config::default(), &vec![HEALTHY; peers]);
        let bound = (peers * MIB) as u64 * HEALTHY;
        assert!(network.call(MIB).0 < bound + bound / 50);
        assert_eq!(network.skips(), vec![0; peers]);
    }
}

#[test]
fn a_sole_peer_is_not_skipped_however_late() {
    let mut network = Network::new(Config::default(), &[HEALTHY]);
    network.call(MIB);
    network.ports[0].0 = 4 * HEALTHY;
    network.call(MIB);
    assert_eq!(network.skips(), [0]);
}

#[test]
fn only_the_congested_peer_is_skipped_and_only_under_rtt() {
    let mut ports = [HEALTHY; 7];
    ports[2] = 30 * HEALTHY;
    for (mode, is_skipped) in [(mode(Mode::Rtt), true), (mode(Mode::Tokens), false)] {
        let mut network = Network::new(mode, &ports);
        network.call(MIB);
        let skipped: Vec<_> = network.skips().iter().map(|&skips| skips > 0).collect();
        assert_eq!(skipped, [false, false, is_skipped, false, false, false, false]);
    }
}

/// A flow of 2 peers that has learnt a rate, and the time.
fn warm(config: Config) -> (Flow, Nanos) {
    let mut network = Network::new(config, &[HEALTHY; 2]);
    network.call(8 * MIB);
    (network.flow, network.now + Nanos::millis(1000))
}

fn send(flow: &mut Flow, peer: usize, now: Nanos) -> Segment {
    flow.ready(peer);
    let turn = flow.next(now).unwrap();
    assert_eq!(turn.peer, peer);
    flow.sent(turn, turn.most, now)
}

/// Peer 0 has a segment in flight, and has just answered another after `percent` of the estimate.
fn after_one_answer(config: Config, percent: u64) -> (Flow, Nanos) {
    let (mut flow, now) = warm(config);
    let [first, _] = [send(&mut flow, 0, now), send(&mut flow, 0, now)];
    let now = now + Nanos(flow.estimate().unwrap().0 * percent / 100);
    flow.acked(first, now);
    flow.ready(0);
    (flow, now)
}

#[test]
fn the_threshold_is_a_quarter_over_the_estimate() {
    for (percent, skips) in [(123, 0), (127, 1)] {
        let (mut flow, now) = after_one_answer(Config::default(), percent);
        assert_eq!(flow.next(now).is_none(), skips > 0);
        assert_eq!((flow.stats(0).skips, flow.take_suspicion()), (skips, skips > 0));
    }
}

#[test]
fn a_peer_is_sent_to_anyway_after_its_skips() {
    for max_skips in [0, 2, 5] {
        let (mut flow, mut now) = after_one_answer(Config { max_skips, ..Config::default() }, 200);
        while flow.next(now).is_none() {
            now += flow.estimate().unwrap();
        }
        // That turn lapses, as it does when no bounce buffer is free, and the next is not withheld.
        send(&mut flow, 0, now);
        let stats = flow.stats(0);
        assert_eq!((stats.skips, stats.forced_sends), (u64::from(max_skips), 1));
    }
}

#[test]
fn a_skip_hands_the_token_on_but_never_wastes_it() {
    let (mut flow, now) = warm(Config::default());
    let segment = send(&mut flow, 0, now);
    let now = now + Nanos(10 * flow.estimate().unwrap().0);
    flow.acked(segment, now);
    flow.ready(0);
    send(&mut flow, 1, now);
    assert_eq!(flow.stats(0).skips, 1);
    assert_eq!(flow.next(now).map(|turn| turn.peer), Some(0));
}

#[test]
fn a_silent_peer_gets_a_few_tail_loss_probes_ever_more_slowly() {
    let (mut flow, start) = warm(Config::default());
    send(&mut flow, 1, start);
    let (estimate, mut tail_probes) = (flow.estimate().unwrap(), Vec::new());
    while let Some(now) = flow.wake_at() {
        if let Some(peer) = flow.overdue(now.max(start)) {
            tail_probes.push((peer, (now - start).0 / estimate.0));
        }
    }
    assert_eq!(tail_probes.len(), 4);
    assert!(
        tail_probes
            .iter()
            .zip([3, 6, 12, 24])
            .all(|(&(peer, at), due)| peer == 1 && at.abs_diff(due) <= 1)
    );
}

#[test]
fn a_loss_cuts_the_budget_once_and_it_grows_back_slowly() {
    let mut network = Network::new(Config::default(), &[HEALTHY; 7]);
    let first = network.flow.budget();
    network.call(MIB);
    let grown = network.flow.budget();
    assert!(grown > 2 * first);
    (0..3).for_each(|_| network.flow.lost());
    let cut = network.flow.budget();
    assert_eq!(100 * cut / grown, 50);
    network.call(MIB);
    let regrown = network.flow.budget();
    assert!((cut + 1..cut + cut / 20).contains(&regrown));
    network.flow.lost();
    assert_eq!(100 * network.flow.budget() / regrown, 66, "65% of the queue, and the whole pipe");
}

#[test]
fn a_probe_that_met_a_queue_does_not_swell_the_budget() {
    let budget = |probe| {
        let mut network = Network::new(Config::default(), &[HEALTHY; 7]);
        network.flow = Flow::new(Config::default(), Path::default(), 7);
        network.flow.timed(0, probe);
        network.call(MIB);
        network.flow.budget()
    };
    assert!(budget(Nanos::millis(50)) < budget(BASE) * 5 / 4);
}

#[test]
fn segments_grow_where_posting_is_slow() {
    let segment = |posting| {
        let mut network = Network::new(Config::default(), &[HEALTHY; 7]);
        (0..3).for_each(|_| network.flow.posted_probe(posting));
        network.call(4 * MIB);
        network.log.iter().map(|&(_, len)| len).max().unwrap()
    };
    assert_eq!(segment(Nanos(100)), 8192);
    // 32 times twice the cost, at 40 ns a byte.
    assert_eq!(segment(Nanos::micros(50)), 80_000usize.next_multiple_of(PACKET));
}

#[test]
fn posts_that_were_descheduled_leave_no_long_queue() {
    let budget = |slow_posts| {
        let mut network = Network::new(Config::default(), &[HEALTHY; 7]);
        (0..slow_posts).for_each(|_| network.flow.posted_probe(Nanos::millis(3)));
        network.call(MIB);
        let misled = network.flow.budget();
        network.flow.posted_probe(Nanos(100));
        network.call(MIB);
        (misled, network.flow.budget())
    };
    let (_, usual) = budget(0);
    assert_eq!(budget(2), budget(0));
    let (misled, corrected) = budget(3);
    assert!(misled > 3 * usual && corrected < usual + usual / 20);
}

#[test]
fn a_team_backs_off_together() {
    let [(mut loser, _), (mut other, _)] = [(); 2].map(|()| warm(Config::default()));
    assert_eq!(loser.announce(), None);
    let before = other.budget();
    loser.lost();
    other.heed(loser.announce().unwrap());
    assert!(other.budget() < before && other.budget() == loser.budget());
    assert_eq!((loser.announce(), other.announce()), (None, None));
}

#[test]
fn the_budget_scales_and_is_shared() {
    let budget = |config| Flow::new(config, Path::default(), 1).budget();
    let whole = budget(Config::default());
    assert_eq!(budget(Config { budget_percent: 50, ..Config::default() }), whole / 2);
    assert_eq!(budget(Config { adapter_sharers: 4, ..Config::default() }), whole / 4);
}

#[test]
fn a_rank_whose_budget_is_under_a_segment_keeps_to_it_on_average() {
    let config = Config { adapter_sharers: 128, least_segment: 16 << 10, ..Config::default() };
    let mut network = Network::new(config, &[HEALTHY; 7]);
    network.call(MIB);
    let took = network.call(MIB);
    assert!(network.log.iter().all(|&(_, len)| len == 16 << 10));
    let round_trip = BASE.0 + (16 << 10) * HEALTHY;
    let mean_in_flight = (7 * MIB as u64 * round_trip / took.0) as usize;
    let budget = network.flow.budget();
    assert!(budget < 8 << 10 && mean_in_flight.abs_diff(budget) < budget / 10, "{mean_in_flight}");
}

/// A warm sender whose posts take 100 us, so that a cheap segment has 160 kB.
fn costly_posts() -> Network {
    let mut network = Network::new(Config::default(), &[HEALTHY; 3]);
    (0..3).for_each(|_| network.flow.posted_probe(Nanos::micros(100)));
    network.call(16 * MIB);
    network
}

#[test]
fn rare_losses_leave_long_segments_of_whole_packets_where_posts_are_costly() {
    let mut network = costly_posts();
    for _ in 0..40 {
        network.flow.lost();
        network.call(8 * MIB);
        assert!(network.flow.budget() > 64 << 10);
    }
    assert!((0..10).any(|_| {
        network.flow.lost();
        network.call(16 * MIB);
        network.flow.budget() > MIB
    }));
    network.flow.ready(0);
    assert_eq!(network.flow.next(network.now).map(|turn| turn.most), Some(160 << 10));
}

#[test]
fn a_real_limit_is_tested_ever_more_seldom() {
    let (mut network, mut losses) = (costly_posts(), [0; 2]);
    for call in 0..2000 {
        network.call(32 << 10);
        if network.flow.budget() > 48 << 10 {
            network.flow.lost();
            losses[call / 1000] += 1;
        }
    }
    assert!(losses[0] > 3 && losses[1] <= 3, "{losses:?}");
}

#[test]
fn a_shared_counter_is_not_read_while_round_trips_are_healthy() {
    for knows_own_losses in [false, true] {
        let config = Config { knows_own_losses, ..Config::default() };
        let mut network = Network::new(config, &[HEALTHY; 7]);
        network.call(MIB);
        assert_eq!(network.flow.take_suspicion(), knows_own_losses);
    }
}

#[test]
fn a_path_that_gets_longer_is_filled_again() {
    let mut network = Network::new(Config::default(), &[HEALTHY; 4]);
    let over_bound =
        |network: &mut Network| network.call(4 * MIB).0 as f64 / (16 * MIB as u64 * HEALTHY) as f64;
    network.call(MIB);
    for (further, is_far) in [([0, 0, 20, 20], true), ([40; 4], true), ([0; 4], false)] {
        network.further = further.map(Nanos::millis).into();
        (0..17).for_each(|_| _ = network.call(MIB));
        let ratio = over_bound(&mut network);
        assert!(ratio < 1.2, "{further:?}: {ratio}");
        assert_eq!(network.flow.budget() > 200_000, is_far);
    }
}
