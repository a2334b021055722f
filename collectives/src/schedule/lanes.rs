//! Gathering by node for long blocks: every rank carries its share, over a link to each other node.
//!
//! A rank sends all its blocks for another node to the rank that has its own place there, which
//! hands them out. Places wrap round on the smaller of two nodes.

use std::collections::{BTreeMap, BTreeSet};

use super::nodes::Nodes;
use super::rounds::{Builder, Load, Schedule, Source};

pub(super) fn schedule(rank: usize, nodes: &Nodes) -> Schedule {
    let (home, size) = (nodes.around(rank), nodes.ranks());
    let (mut builder, mut arrivals) = (Builder::default(), Vec::with_capacity(size));

    // Where the blocks of each rank whose lane leads here begin: one for each rank of this node.
    let mut carried = BTreeMap::new();
    let mut beside = BTreeSet::from([(rank + 1) % size, (rank + size - 1) % size, rank]);
    for peer in peers(rank, nodes) {
        let there = nodes.around(peer);
        let sends = if lane(rank, there, nodes) == peer { there } else { &[] };
        let receives = if lane(peer, home, nodes) == rank { home.len() } else { 0 };
        let places = builder.transfer(peer, sends.iter().copied().map(Source::User), receives);
        carried.extend((receives > 0).then_some((peer, places.start)));
        beside.remove(&peer);
    }
    for peer in beside.into_iter().filter(|&peer| peer != rank) {
        builder.transfer(peer, [], 0);
    }
    builder.end_round();

    let mut senders = vec![Vec::new(); home.len()];
    for sender in (0..size).filter(|&sender| nodes.of(sender) != nodes.of(rank)) {
        senders[nodes.place_of(sender) % home.len()].push(sender);
    }
    let blocks_for = |place| carried.values().map(move |first| Source::Scratch(first + place));
    let own = nodes.place_of(rank);
    arrivals.extend(carried.keys().copied().zip(blocks_for(own)));
    for place in (own + 1..home.len()).chain(0..own) {
        let (peer, senders) = (home[place], &senders[place]);
        let sends = blocks_for(place).chain([Source::User(peer)]);
        let places = builder.transfer(peer, sends, senders.len() + 1).map(Source::Scratch);
        arrivals.extend(senders.iter().copied().chain([peer]).zip(places));
    }
    builder.end_round();

    builder.finish(arrivals.into_iter(), most_scratch(nodes))
}

/// The ranks of other nodes that `rank` sends to or receives from, from the next node on.
pub(super) fn peers(rank: usize, nodes: &Nodes) -> impl Iterator<Item = usize> {
    (1..nodes.count()).flat_map(move |ahead| {
        let there = nodes.members((nodes.of(rank) + ahead) % nodes.count());
        let lanes = there.len().min(nodes.around(rank).len());
        there.iter().copied().skip(nodes.place_of(rank) % lanes).step_by(lanes)
    })
}

/// Its rounds for the rank that carries most.
pub(super) fn loads(nodes: &Nodes) -> Vec<Load> {
    let (home, far) = (nodes.largest() as f64, most_peers(nodes) as f64);
    let (gathered, crossing) = (nodes.ranks(), home * (nodes.count() - 1) as f64);
    vec![
        Load { gathered, near: 0.0, far, crossing, blocks: home },
        Load { gathered, near: home - 1.0, blocks: far + 1.0, ..Load::default() },
    ]
}

/// A rank's own blocks take two places each, and so do those that it carries.
pub(super) fn most_scratch(nodes: &Nodes) -> usize {
    2 * nodes.ranks() + 2 * (nodes.count() - 1) * carried_from_a_node(nodes)
}

fn most_peers(nodes: &Nodes) -> usize {
    (nodes.count() - 1) * nodes.largest().div_ceil(nodes.smallest())
}

fn carried_from_a_node(nodes: &Nodes) -> usize {
    let sizes = (0..nodes.count()).map(|node| nodes.members(node).len());
    sizes.map(|size| nodes.largest().next_multiple_of(size)).max().unwrap_or(0)
}

/// Which of the ranks `there` carries the blocks of `sender`.
fn lane(sender: usize, there: &[usize], nodes: &Nodes) -> usize {
    there[nodes.place_of(sender) % there.len()]
}
