//! Which ranks share a node.

use std::collections::HashMap;
use std::hash::Hash;

/// A team's nodes, in the order of their first ranks. Every rank has the same.
#[derive(Clone, Debug)]
pub(crate) struct Nodes {
    members: Vec<Vec<usize>>,
    node_of: Vec<usize>,
    smallest: usize,
    largest: usize,
}

impl Nodes {
    /// Ranks with equal `names` share a node.
    pub(crate) fn new<T: Eq + Hash>(names: impl IntoIterator<Item = T>) -> Self {
        let (mut numbers, mut members) = (HashMap::new(), Vec::<Vec<usize>>::new());
        let place = |(rank, name)| {
            let node = *numbers.entry(name).or_insert(members.len());
            members.resize_with(members.len().max(node + 1), Vec::new);
            members[node].push(rank);
            node
        };
        let node_of = names.into_iter().enumerate().map(place).collect();
        let sizes = || members.iter().map(Vec::len);
        let (smallest, largest) = (sizes().min().unwrap_or(1), sizes().max().unwrap_or(1));
        Self { members, node_of, smallest, largest }
    }

    pub(crate) fn ranks(&self) -> usize {
        self.node_of.len()
    }

    pub(crate) fn count(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn of(&self, rank: usize) -> usize {
        self.node_of[rank]
    }

    /// In rank order.
    pub(crate) fn members(&self, node: usize) -> &[usize] {
        &self.members[node]
    }

    /// The ranks of `rank`'s node, itself included.
    pub(crate) fn around(&self, rank: usize) -> &[usize] {
        self.members(self.of(rank))
    }

    /// Where `rank` comes among the ranks of its node.
    pub(crate) fn place_of(&self, rank: usize) -> usize {
        self.around(rank).partition_point(|&other| other < rank)
    }

    /// The most ranks on one node.
    pub(crate) fn largest(&self) -> usize {
        self.largest
    }

    /// The fewest ranks on one node.
    pub(crate) fn smallest(&self) -> usize {
        self.smallest
    }
}
