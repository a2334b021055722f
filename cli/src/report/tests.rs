//! The rules of blame, on jobs whose ranks follow a simple model.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sidestep::raw::report::{Identity, Peer, Size};

use super::blame::Blame;
use super::job::Job;
use super::read::Report;

const CALLS: u64 = 100;

/// What a rank does in each round, in seconds.
#[derive(Clone, Copy)]
struct Rank {
    work: f64,
    without_core: f64,
    rtt: f64,
    reaction: f64,
}

const USUAL: Rank = Rank { work: 0.002, without_core: 0.0, rtt: 0.001, reaction: 0.000_01 };

/// All ranks work, enter, and leave together once the last has come and the data has moved.
fn job(ranks: &[Rank]) -> Job {
    let (calls, moving) = (CALLS as f64, 0.001);
    let entry = |rank: usize| ranks[rank].work + ranks[rank].without_core;
    let round = (0..ranks.len()).map(entry).fold(0.0, f64::max) + moving;
    let report = |rank: usize| {
        let peers = (0..ranks.len()).filter(|&peer| peer != rank).map(|peer| {
            let wait = (entry(peer) - entry(rank)).max(0.0);
            Peer {
                rank: peer,
                calls: CALLS,
                wait_seconds: wait * calls,
                longest_wait_seconds: wait,
                rtt_samples: CALLS,
                // An acknowledgement passes both ranks' links.
                rtt_total_seconds: ranks[peer].rtt.max(ranks[rank].rtt) * calls,
                ..Peer::default()
            }
        });
        Report {
            identity: Identity { rank, size: ranks.len(), ..Identity::default() },
            active_seconds: round * calls,
            core_wait_seconds: Some(ranks[rank].without_core * calls),
            reaction_seconds: Some(ranks[rank].reaction),
            sizes: vec![Size { up_to: 8, calls: CALLS, seconds: (round - entry(rank)) * calls }],
            peers: peers.collect(),
            ..Report::default()
        }
    };
    let reports = (0..ranks.len()).map(|rank| (rank, report(rank))).collect();
    Job { size: ranks.len(), reports, unreadable: Vec::new(), number: 1, all: Vec::new() }
}

/// The late and the congested.
fn named(job: &Job) -> (Vec<usize>, Vec<usize>) {
    let Blame { late, congested, .. } = Blame::of(job);
    (late.iter().map(|it| it.rank).collect(), congested.iter().map(|it| it.rank).collect())
}

fn with_rank_1(odd: Rank) -> Job {
    job(&[USUAL, odd, USUAL, USUAL])
}

#[test]
fn a_rank_without_a_core_is_neither_late_nor_congested() {
    let job = with_rank_1(Rank { without_core: 0.02, rtt: 0.008, reaction: 0.002, ..USUAL });
    assert_eq!(named(&job), (vec![], vec![]));
    assert!(Blame::of(&job).busy_machine);
}

#[test]
fn the_rush_at_a_late_rank_is_no_congestion_but_a_slow_link_still_is() {
    let late = Rank { work: 0.02, ..USUAL };
    assert_eq!(named(&with_rank_1(Rank { rtt: 0.003, ..late })), (vec![1], vec![]));
    assert_eq!(named(&with_rank_1(Rank { rtt: 0.01, ..late })), (vec![1], vec![1]));
}

#[test]
fn a_rank_that_its_link_held_in_the_last_call_is_not_late() {
    let mut job = with_rank_1(Rank { work: 0.02, rtt: 0.003, ..USUAL });
    job.reports.get_mut(&1).unwrap().sizes = job.reports[&0].sizes.clone();
    assert_eq!(named(&job), (vec![], vec![1]));
}

#[test]
fn one_short_delay_is_a_hiccup_and_one_long_delay_is_lateness() {
    for (delay, late) in [(0.5, vec![]), (5.0, vec![1])] {
        let mut job = with_rank_1(Rank { work: USUAL.work + delay / CALLS as f64, ..USUAL });
        for peer in job.reports.values_mut().flat_map(|report| &mut report.peers) {
            peer.longest_wait_seconds = peer.wait_seconds;
        }
        assert_eq!(named(&job).0, late);
    }
}

#[test]
fn one_idle_rank_does_not_make_the_others_late() {
    assert_eq!(named(&with_rank_1(Rank { work: 0.0, ..USUAL })), (vec![], vec![]));
}

#[test]
fn a_rank_is_named_by_its_peers_when_its_own_report_is_gone() {
    let (late, slow) = (Rank { work: 0.02, ..USUAL }, Rank { rtt: 0.003, ..USUAL });
    for (odd, expected) in
        [(late, (vec![1], vec![])), (slow, (vec![], vec![1])), (USUAL, (vec![], vec![]))]
    {
        let mut job = with_rank_1(odd);
        job.reports.remove(&1);
        assert_eq!(named(&job), expected);
    }
}

#[test]
fn two_ranks_cannot_tell_whose_link_is_slow() {
    let blame = Blame::of(&job(&[USUAL, Rank { rtt: 0.1, ..USUAL }]));
    assert!(blame.congested.is_empty() && !blame.links_compared);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn exactly_the_culprits_are_named_among_uneven_ranks(
        noise in prop::collection::vec((0.85..1.15, 0.0..0.002, 0.8..1.2), 4..24),
        (late, slow) in any::<(Option<prop::sample::Index>, Option<prop::sample::Index>)>(),
    ) {
        let uneven = |&(speed, without_core, path): &(f64, f64, f64)| {
            Rank { work: USUAL.work * speed, without_core, rtt: USUAL.rtt * path, ..USUAL }
        };
        let mut ranks: Vec<_> = noise.iter().map(uneven).collect();
        let [late, slow] = [late, slow].map(|it| Vec::from_iter(it.map(|it| it.index(noise.len()))));
        late.iter().for_each(|&rank| ranks[rank].work += 0.01);
        slow.iter().for_each(|&rank| ranks[rank].rtt *= 8.0);
        prop_assert_eq!(named(&job(&ranks)), (late, slow));
    }
}
