//! Two calls at once on one team, started in opposite orders.

use std::sync::Arc;

use sidestep_transport::flow::{Flow, Nanos};
use sidestep_transport::shm::Heap;
use sidestep_transport::sim::{Network, Random, UserMemory};

use super::draw::{Draw, Family};
use crate::args::{Block, StoredArgs};
use crate::engine::tests::add_tag;
use crate::engine::{Engine, Options};
use crate::protocol::Tag;
use crate::sim::call::Call;
use crate::{Error, Result, setup};

const SEEDS: u64 = 40;
const TICK: Nanos = Nanos::millis(50);

/// What byte `at` of a block is.
fn byte(tag: usize, (from, to): (usize, usize), at: usize) -> u8 {
    (tag * 101 + from * 31 + to * 7 + at % 251) as u8
}

struct Rank {
    engine: Engine,
    /// Half for each tag.
    memory: Vec<u8>,
    has_started: [bool; 2],
    outcomes: [Option<Result<()>>; 2],
    wakes_at: Option<Nanos>,
}

impl Rank {
    fn start(&mut self, tag: usize, call: &Call) {
        let (rank, size) = (self.engine.roster().rank, call.entries.len());
        let half = self.memory.len() / 2;
        let start = self.memory.as_mut_ptr().wrapping_add(tag * half);
        let block = |place: std::ops::Range<usize>| {
            Block::contiguous(start.wrapping_add(place.start), place.len())
        };
        let pairs =
            (0..size).map(|it| (block(call.source(rank, it)), block(call.destination(it, rank))));
        // SAFETY: the memory outlasts the engine, and each tag has its own half.
        let args = unsafe { StoredArgs::listed(call.form, call.placement, pairs) };
        self.engine.start(Tag(tag as u8), args.get(), Options::default());
        self.has_started[tag] = true;
    }

    /// Even ranks start both calls at once. Odd ranks see the second out before they start the first,
    /// unless `is_eager`. Says whether anything moved.
    fn step(&mut self, calls: &[Call], is_eager: bool) -> bool {
        let is_odd = self.engine.roster().rank % 2 == 1;
        let mut has_moved = false;
        for tag in if is_odd { [1, 0] } else { [0, 1] } {
            if !self.has_started[tag]
                && (!is_odd || is_eager || tag == 1 || self.outcomes[1].is_some())
            {
                self.start(tag, &calls[tag]);
                has_moved = true;
            }
        }
        has_moved |= self.engine.progress();
        for tag in (0..2).filter(|&tag| self.has_started[tag]) {
            self.outcomes[tag] = self.engine.test(Tag(tag as u8));
        }
        has_moved
    }
}

/// Kills rank 0 after `death` events, if given. Says how many ranks failed in both calls.
fn run(family: Family, seed: u64, death: Option<usize>) -> usize {
    let Draw { model, settings, calls } = family.draw(&mut Random::new(seed));
    let (network, heap) = (Network::new(model.clone(), seed), Arc::new(Heap::new().unwrap()));
    let contexts =
        (0..model.ranks).map(|rank| crate::sim::context(&settings, &network, rank, &heap));
    let mut engines = setup::join_all(&contexts.collect::<Vec<_>>(), || {}).unwrap();
    add_tag(&mut engines);
    network.start();
    let half = calls[0].memory_per_rank().max(calls[1].memory_per_rank());
    let places = || (0..2).flat_map(|tag| (0..model.ranks).map(move |peer| (tag, peer)));
    let new = |(rank, engine)| {
        let mut memory = vec![0; 2 * half];
        for (tag, to) in places() {
            let block = &mut memory[tag * half..][calls[tag].source(rank, to)];
            block.iter_mut().enumerate().for_each(|(at, it)| *it = byte(tag, (rank, to), at));
        }
        let start = memory.as_ptr().addr();
        network.listen(
            rank,
            UserMemory { addresses: start..start + 2 * half, is_hollow: false, is_refused: false },
        );
        Rank { engine, memory, has_started: [false; 2], outcomes: [None, None], wakes_at: None }
    };
    let mut ranks: Vec<_> = engines.into_iter().enumerate().map(new).collect();

    let (mut first_alive, mut next_tick, mut landings) = (0, Nanos(0), Vec::new());
    for event in 0.. {
        let now = network.clock().now();
        assert!(now < Nanos::millis(600_000), "seed {seed} hangs");
        if Some(event) == death {
            network.kill(0);
            first_alive = 1;
        }
        if now >= next_tick {
            next_tick = now + TICK;
            network.set_alarm(next_tick, 0);
        }
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for (index, rank) in ranks.iter_mut().enumerate().skip(first_alive) {
                network.look(index, &mut landings, &mut Vec::new());
                for landing in landings.extract_if(.., |landing| landing.receiver == index) {
                    let tag =
                        usize::from(landing.addresses.start >= rank.memory.as_ptr().addr() + half);
                    assert!(
                        rank.has_started[tag] && rank.outcomes[tag].is_none(),
                        "seed {seed}: {landing:?}"
                    );
                }
                rank.engine.watch_peers(now);
                has_moved |= rank.step(&calls, death.is_some());
                let due = rank.engine.flow().and_then(Flow::wake_at).filter(|&time| time > now);
                if std::mem::replace(&mut rank.wakes_at, due) != due {
                    due.into_iter().for_each(|time| network.set_alarm(time, 0));
                }
            }
        }
        let is_over =
            ranks[first_alive..].iter().all(|rank| rank.outcomes.iter().all(Option::is_some));
        if is_over && network.activity().1 == 0 {
            break;
        }
        network.advance(&mut landings).unwrap();
    }

    for (index, rank) in ranks.iter().enumerate().skip(first_alive) {
        for (tag, from) in places() {
            let block = &rank.memory[tag * half..][calls[tag].destination(from, index)];
            let is_right =
                block.iter().enumerate().all(|(at, &it)| it == byte(tag, (from, index), at));
            match rank.outcomes[tag].as_ref().unwrap() {
                Ok(()) => assert!(is_right, "seed {seed}: tag {tag}, from {from} to {index}"),
                Err(Error::PeerLost { peer, .. }) if peer.rank() == 0 && first_alive == 1 => {}
                Err(error) => panic!("seed {seed}: {error}"),
            }
        }
    }
    (0..model.ranks).for_each(|rank| network.kill(rank));
    ranks.iter().filter(|rank| rank.outcomes.iter().all(|it| matches!(it, Some(Err(_))))).count()
}

#[test]
fn tags_advance_independently() {
    for seed in 0..SEEDS {
        assert_eq!(run(Family::Pairs, seed, None) + run(Family::Teams, seed, None), 0);
    }
}

#[test]
fn a_death_fails_both_open_calls_and_nothing_lands_afterwards() {
    let failed = (0..SEEDS).map(|seed| run(Family::Pairs, seed, Some(1 + seed as usize % 20)));
    assert!(failed.sum::<usize>() >= SEEDS as usize / 2);
}
