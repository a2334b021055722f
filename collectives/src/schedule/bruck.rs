//! Bruck's algorithm: a block covers the distance to its receiver one digit in each round.
//!
//! Every pair that talks exchanges a header each way, so the digits are signed and the radix is
//! odd: then both headers carry blocks.

use std::collections::{BTreeMap, BTreeSet};

use super::nodes::Nodes;
use super::rounds::{Builder, Load, Schedule, Source};

/// Posting and noticing 16 messages takes about as long as one more round would.
const LARGEST_RADIX: usize = 17;
/// Up to this many ranks, a large radix would be direct exchange under another name.
const FEW_RANKS: usize = 27;

/// The least radix that needs no more rounds than the largest. A round has one peer fewer.
pub(super) fn radix(size: usize) -> usize {
    let rounds = |radix| weights(size, radix).count();
    let suffices = |&radix: &usize| size <= FEW_RANKS || rounds(radix) == rounds(LARGEST_RADIX);
    (3..LARGEST_RADIX).step_by(2).find(suffices).unwrap_or(LARGEST_RADIX)
}

pub(super) fn schedule(rank: usize, size: usize, radix: usize) -> Schedule {
    let mut builder = Builder::default();
    // A rank always holds one block of each distance from sender to receiver.
    let mut held: Vec<_> = (0..size).map(|ahead| Source::User((rank + ahead) % size)).collect();
    for weight in weights(size, radix) {
        // For each hop, the distances of the blocks that take it, and of those that come back by it.
        // In the order of hops, no two ranks send to the same peer at once.
        let mut pairs = BTreeMap::<usize, (Vec<usize>, Vec<usize>)>::new();
        for ahead in 1..size {
            if let Some(hop) = hop(ahead, size, radix, weight) {
                pairs.entry(hop).or_default().0.push(ahead);
                pairs.entry(size - hop).or_default().1.push(ahead);
            }
        }
        let before = held.clone();
        for (hop, (going, coming)) in pairs {
            let peer = (rank + hop) % size;
            let sends = going.iter().map(|&ahead| before[ahead]);
            for (place, ahead) in builder.transfer(peer, sends, coming.len()).zip(coming) {
                held[ahead] = Source::Scratch(place);
            }
        }
        builder.end_round();
    }
    let arrivals = (1..size).map(|ahead| ((rank + size - ahead) % size, held[ahead]));
    let scratch = builder.scratch;
    builder.finish(arrivals, scratch)
}

/// The peers in `rank`'s schedule.
pub(super) fn peers(rank: usize, size: usize, radix: usize) -> BTreeSet<usize> {
    let hops: BTreeSet<_> = weights(size, radix)
        .flat_map(|weight| (1..size).filter_map(move |ahead| hop(ahead, size, radix, weight)))
        .collect();
    hops.iter().flat_map(|hop| [(rank + hop) % size, (rank + size - hop) % size]).collect()
}

/// Its rounds on the first node, which stands for all.
pub(super) fn loads(nodes: &Nodes) -> Vec<Load> {
    let (size, radix, home) = (nodes.ranks(), radix(nodes.ranks()), nodes.members(0));
    let load = |weight| {
        let moves: Vec<_> = (1..size).filter_map(|ahead| hop(ahead, size, radix, weight)).collect();
        let hops: BTreeSet<_> = moves.iter().copied().collect();
        let peers = home.iter().flat_map(|rank| hops.iter().map(move |hop| (rank + hop) % size));
        let crossing = peers.filter(|&peer| nodes.of(peer) != 0).count() as f64;
        let (far, peers) = (crossing / home.len() as f64, hops.len() as f64);
        let gathered = moves.len();
        Load { gathered, near: peers - far, far, crossing, blocks: gathered as f64 / peers }
    };
    weights(size, radix).map(load).collect()
}

/// What a digit is worth in each round.
fn weights(size: usize, radix: usize) -> impl Iterator<Item = usize> {
    debug_assert!(radix >= 3 && radix % 2 == 1);
    std::iter::successors(Some(1), move |weight| Some(weight * radix))
        .take_while(move |&weight| weight < size)
}

/// How many ranks on a block goes in the round of `weight`, if it moves. It takes the shorter way
/// round to the rank that is `ahead` of its sender.
fn hop(ahead: usize, size: usize, radix: usize, weight: usize) -> Option<usize> {
    let [ahead, size, radix, weight] = [ahead, size, radix, weight].map(|n| n as isize);
    let distance = if ahead <= size / 2 { ahead } else { ahead - size };
    let rest = (distance + weight / 2).div_euclid(weight);
    let digit = (rest + radix / 2).rem_euclid(radix) - radix / 2;
    (digit != 0).then(|| (digit * weight).rem_euclid(size) as usize)
}
