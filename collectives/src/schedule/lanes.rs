//! Gathering by node for long blocks: every rank carries its share, over a link to each other node.
//!
//! A rank sends all its blocks for another node to the rank that has its own place there, which
//! hands them out. Places wrap round on the smaller of two nodes.

use std::collections::{BTreeMap, BTreeSet};

use super::nodes::Nodes;
use super::rounds::{Builder, Load, Schedule, Source};

/// A rank's links take turns in so many rounds, each beside the handing out of the last. The ranks of
/// a node split theirs differently, so some keep the adapter busy while the others copy.
const TURNS: usize = 3;

pub(super) fn schedule(rank: usize, nodes: &Nodes) -> Schedule {
    let (home, size, own) = (nodes.around(rank), nodes.ranks(), nodes.place_of(rank));
    let (mut builder, mut arrivals) = (Builder::default(), Vec::with_capacity(size));
    // For each rank of this node, the ranks whose blocks it gets in each turn.
    let mut senders = vec![[const { Vec::new() }; TURNS]; home.len()];
    for sender in (0..size).filter(|&sender| nodes.of(sender) != nodes.of(rank)) {
        let place = nodes.place_of(sender) % home.len();
        senders[place][turn_of(sender, home[place], nodes)].push(sender);
    }
    // Where the blocks of each sender of the last turn begin: one for each rank of this node.
    let mut carried = BTreeMap::new();
    for turn in 0..=TURNS {
        let last = std::mem::take(&mut carried);
        let mut unmet = BTreeSet::from([(rank + 1) % size, (rank + size - 1) % size]);
        for peer in peers(rank, nodes).filter(|&peer| turn_of(rank, peer, nodes) == turn) {
            let there = nodes.around(peer);
            let sends = if lane(rank, there, nodes) == peer { there } else { &[] };
            let receives = if lane(peer, home, nodes) == rank { home.len() } else { 0 };
            let places = builder.transfer(peer, sends.iter().copied().map(Source::User), receives);
            carried.extend((receives > 0).then_some((peer, places.start)));
            unmet.remove(&peer);
        }
        for peer in unmet.into_iter().filter(|&peer| turn == 0 && peer != rank) {
            builder.transfer(peer, [], 0);
        }
        let blocks_for = |place| last.values().map(move |first| Source::Scratch(first + place));
        arrivals.extend(last.keys().copied().zip(blocks_for(own)));
        for place in (own + 1..home.len()).chain(0..own).filter(|_| turn > 0) {
            // The blocks between the two go with the first.
            let (peer, neighbour) = (home[place], (turn == 1).then_some(home[place]));
            let sends = blocks_for(place).chain(neighbour.map(Source::User));
            let senders = senders[place][turn - 1].iter().copied().chain(neighbour);
            let receives = senders.clone().count();
            if receives + last.len() > 0 {
                let places = builder.transfer(peer, sends, receives);
                arrivals.extend(senders.zip(places.map(Source::Scratch)));
            }
        }
        builder.end_round();
    }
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

/// Its work for the rank that carries most, as if nothing overlapped.
pub(super) fn loads(nodes: &Nodes) -> Vec<Load> {
    let (home, far) = (nodes.largest() as f64, most_peers(nodes) as f64);
    let (gathered, crossing) = (nodes.ranks(), home * (nodes.count() - 1) as f64);
    let turns = TURNS as f64;
    vec![
        Load { gathered, near: 0.0, far, crossing, blocks: home },
        Load {
            gathered,
            near: (home - 1.0) * turns,
            blocks: (far + 1.0) / turns,
            ..Load::default()
        },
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

/// The same for both ends of a link.
fn turn_of(one: usize, other: usize, nodes: &Nodes) -> usize {
    let apart = nodes.of(one).abs_diff(nodes.of(other));
    (apart.min(nodes.count() - apart) + nodes.place_of(one).min(nodes.place_of(other))) % TURNS
}
