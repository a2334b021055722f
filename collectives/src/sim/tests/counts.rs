//! What each algorithm asks of the network, by the network's own count.

use std::collections::HashMap;

use sidestep_transport::sim::{Model, Node, Sharing};

use crate::args::Placement;
use crate::sim::Scenario;
use crate::sim::call::{Call, Ending, Entry, Program};
use crate::sim::cluster::Cluster;
use crate::{Algorithm, Settings};

struct Team {
    model: Model,
    cluster: Cluster,
}

impl Team {
    fn new(ranks: usize, ranks_per_node: usize, algorithm: Algorithm, preconnect: u32) -> Self {
        let node = Node { sharing: Sharing::Posted, ..Model::default().node };
        let model = Model { ranks, ranks_per_node, node, ..Model::default() };
        let settings = Settings::builder().algorithm(algorithm).preconnect(preconnect);
        let (network, settings) = (model.clone(), settings.build().unwrap());
        let scenario = Scenario { network, settings, block: 2048, ..Scenario::default() };
        Self { model, cluster: scenario.cluster().unwrap() }
    }

    fn entries(&self) -> Vec<Entry> {
        vec![Entry::default(); self.model.ranks]
    }

    fn plain(&mut self, block: usize) -> HashMap<(usize, usize), u32> {
        self.run(Call::plain(Placement::Separate, self.entries(), |_| block))
    }

    /// The operations of one call, for each pair of ranks that had any.
    fn run(&mut self, call: Call) -> HashMap<(usize, usize), u32> {
        let ranks = self.model.ranks;
        let pairs = (0..ranks * ranks).map(|pair| (pair / ranks, pair % ranks));
        let network = self.cluster.network.clone();
        let before: Vec<_> = pairs.clone().map(|(from, to)| network.operations(from, to)).collect();
        self.cluster
            .run(&Program { calls: vec![call], ending: Ending::Stay }, &mut |_| {})
            .unwrap();
        let counts =
            pairs.zip(before).map(|(it, before)| (it, network.operations(it.0, it.1) - before));
        counts.filter(|&(_, count)| count > 0).collect()
    }

    fn most_links(&self) -> u64 {
        (0..self.model.ranks).map(|rank| self.cluster.network.usage(rank).links).max().unwrap()
    }
}

/// Beside those, each rank greets the two whose numbers are next to its own.
#[test]
fn gathering_sends_one_message_from_each_node_to_each_other() {
    let mut team = Team::new(34, 4, Algorithm::Node, 0);
    let (model, mut messages) = (team.model.clone(), HashMap::new());
    for ((from, to), count) in team.plain(8) {
        *messages.entry((model.node_of(from), model.node_of(to))).or_insert(0) += count;
    }
    let nodes = model.nodes();
    for (from, to) in (0..nodes * nodes).map(|pair| (pair / nodes, pair % nodes)) {
        let greets = (from + 1) % nodes == to || (to + 1) % nodes == from;
        assert!(from == to || messages[&(from, to)] == 1 + u32::from(greets), "{messages:?}");
    }
}

#[test]
fn an_empty_pair_costs_one_header() {
    let mut team = Team::new(24, 4, Algorithm::Auto, 64);
    let len = |from: usize, to: usize| if (from + 5) % 24 == to { 40 << 10 } else { 0 };
    let operations = team.run(Call::new(Placement::Separate, team.entries(), len));
    assert_eq!(operations.len(), 24 * 23);
    for ((from, to), count) in operations {
        assert_eq!(count == 1, len(from, to) + len(to, from) == 0, "{from} to {to}: {count}");
    }
}

#[test]
fn a_team_connects_only_to_those_that_its_calls_need() {
    for (ranks, ranks_per_node) in [(96, 1), (96, 8)] {
        let mut team = Team::new(ranks, ranks_per_node, Algorithm::Auto, 64);
        for block in [8, 1, 0, 16] {
            team.plain(block);
        }
        assert!(team.most_links() < ranks as u64 / 3, "{} links", team.most_links());
        team.run(Call::new(Placement::Separate, team.entries(), |_, _| 8));
        assert_eq!(team.most_links(), (ranks - ranks_per_node) as u64);
    }
}

#[test]
fn one_node_of_up_to_32_ranks_exchanges_directly() {
    let mut team = Team::new(32, 32, Algorithm::Auto, 64);
    assert_eq!(team.plain(8).len(), 32 * 31);
    assert_eq!(team.cluster.counters().calls_relayed, 0);
}
