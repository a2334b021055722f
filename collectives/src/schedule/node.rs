//! Gathering by node: all the blocks between two nodes cross the network as one message.
//!
//! The ranks of a node take turns to be its envoy to the other nodes. They hand their blocks to the
//! envoys, the envoys swap them, and then each envoy hands out what it got.

use std::collections::BTreeSet;

use super::nodes::Nodes;
use super::rounds::{Builder, Load, Schedule, Source};

/// A team that only ever gathers or exchanges directly need not greet: both meet the envoys.
pub(super) fn schedule(rank: usize, nodes: &Nodes, greets: bool) -> Schedule {
    let (home, size) = (nodes.around(rank), nodes.ranks());
    let neighbours = || home.iter().copied().enumerate().filter(|&(_, peer)| peer != rank);
    // For each rank of this node, the ranks elsewhere to whose nodes it is the envoy.
    let served: Vec<Vec<usize>> = (0..home.len())
        .map(|local_rank| {
            remote_nodes(nodes, nodes.of(rank), local_rank).flat_map(|node| nodes.members(node))
        })
        .map(|ranks| ranks.copied().collect())
        .collect();
    let own_seat = nodes.place_of(rank);
    let own = &served[own_seat];
    let (mut builder, mut arrivals) = (Builder::default(), Vec::with_capacity(size));

    // `outbound[local_rank][n]` is the block from that local_rank's rank to `own[n]`.
    let mut outbound = vec![Vec::new(); home.len()];
    outbound[own_seat] = own.iter().copied().map(Source::User).collect();
    for (local_rank, peer) in neighbours() {
        let sends = [&peer].into_iter().chain(&served[local_rank]).copied().map(Source::User);
        let mut places = builder.transfer(peer, sends, 1 + own.len()).map(Source::Scratch);
        arrivals.extend(places.next().map(|place| (peer, place)));
        outbound[local_rank] = places.collect();
    }
    let beside = BTreeSet::from([(rank + 1) % size, (rank + size - 1) % size]);
    for peer in beside.into_iter().filter(|&peer| greets && nodes.of(peer) != nodes.of(rank)) {
        builder.transfer(peer, [], 0);
    }
    builder.end_round();

    // `inbound[local_rank][n]` is the block from `own[n]` to that local_rank's rank.
    let mut inbound = vec![Vec::new(); home.len()];
    let mut done = 0;
    for (node, envoy) in remote_peers(rank, nodes) {
        let count = nodes.members(node).len();
        let sends = (done..done + count).flat_map(|n| outbound.iter().map(move |from| from[n]));
        let mut places = builder.transfer(envoy, sends, home.len() * count).map(Source::Scratch);
        inbound.iter_mut().for_each(|to| to.extend(places.by_ref().take(count)));
        done += count;
    }
    builder.end_round();

    arrivals.extend(own.iter().copied().zip(inbound[own_seat].iter().copied()));
    for (local_rank, peer) in
        neighbours().filter(|&(local_rank, _)| own.len() + served[local_rank].len() > 0)
    {
        let places =
            builder.transfer(peer, inbound[local_rank].iter().copied(), served[local_rank].len());
        arrivals.extend(served[local_rank].iter().copied().zip(places.map(Source::Scratch)));
    }
    builder.end_round();

    builder.finish(arrivals.into_iter(), most_scratch(nodes))
}

/// Its rounds for the envoy that carries most.
pub(super) fn loads(nodes: &Nodes, greets: bool) -> Vec<Load> {
    let (home, others) = (nodes.largest(), nodes.count() - 1);
    let (remote_nodes, near) = (others.div_ceil(home), (home - 1) as f64);
    let (gathered, blocks) = (remote_nodes * home * home, (remote_nodes * home) as f64);
    let handing = Load { gathered, near, blocks, ..Load::default() };
    // The envoy of the smallest node has the most peers.
    let (far, crossing) = (most_remote_peers(nodes) as f64, others as f64);
    let blocks = (home * home) as f64;
    // The greeting to the next rank, on the next node.
    let mut loads =
        Vec::from_iter(greets.then(|| Load { far: 1.0, crossing: 2.0, ..Load::default() }));
    loads.extend([
        Load { gathered: nodes.ranks(), blocks: handing.blocks + 1.0, ..handing },
        Load { gathered, near: 0.0, far, crossing, blocks },
        handing,
    ]);
    loads
}

/// A rank's own blocks take two places each, and those that it carries four.
pub(super) fn most_scratch(nodes: &Nodes) -> usize {
    let carried = |ranks: usize| (nodes.count() - 1).div_ceil(ranks) * ranks * nodes.largest();
    let each = (0..nodes.count()).map(|node| carried(nodes.members(node).len()));
    2 * nodes.ranks() + 4 * each.max().unwrap_or(0)
}

/// The nodes to which `rank` is the envoy, each with that node's envoy to this one.
pub(super) fn remote_peers(rank: usize, nodes: &Nodes) -> impl Iterator<Item = (usize, usize)> {
    let (home, count) = (nodes.of(rank), nodes.count());
    remote_nodes(nodes, home, nodes.place_of(rank)).map(move |node| {
        let (there, turn) = (nodes.members(node), (home + count - node) % count - 1);
        (node, there[turn % there.len()])
    })
}

pub(super) fn most_remote_peers(nodes: &Nodes) -> usize {
    (nodes.count() - 1).div_ceil(nodes.smallest())
}

fn remote_nodes(nodes: &Nodes, home: usize, local_rank: usize) -> impl Iterator<Item = usize> {
    let count = nodes.count();
    (1 + local_rank..count)
        .step_by(nodes.members(home).len())
        .map(move |ahead| (home + ahead) % count)
}
