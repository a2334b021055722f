//! Schedules for a plain alltoall whose blocks travel through other ranks.
//!
//! A schedule is data: rounds of local copies and transfers, counted in blocks, so one schedule serves
//! every block length. Nothing here does I/O.

mod bruck;
pub(crate) mod estimate;
mod node;
mod nodes;
pub(crate) mod slots;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::Range;

pub(crate) use self::nodes::Nodes;

/// With more network partners than this, gathering by node is no schedule of few peers.
const MOST_NODE_PARTNERS: usize = 64;
/// The most scratch memory of a team, unless even the shortest slices need more.
const SCRATCH: usize = 8 << 20;
const SHORTEST_SLICE: usize = 8;

/// The algorithms that relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Relaying {
    Bruck,
    Node,
}

impl Relaying {
    pub(crate) fn schedule(self, rank: usize, nodes: &Nodes) -> Schedule {
        match self {
            Self::Bruck => bruck::schedule(rank, nodes.ranks(), bruck::radix(nodes.ranks())),
            Self::Node => node::schedule(rank, nodes),
        }
    }

    /// Whether every rank's schedule keeps to its [`Partners`].
    pub(crate) fn keeps_to_partners(self, nodes: &Nodes) -> bool {
        self == Self::Bruck
            || nodes.largest() > 1 && node::most_remote_peers(nodes) <= MOST_NODE_PARTNERS
    }
}

/// The few peers that a rank relays through. Each is a partner of its partners.
pub(crate) struct Partners {
    pub peers: BTreeSet<usize>,
    /// No rank has more of them on other nodes.
    pub most_remote: usize,
}

impl Partners {
    pub(crate) fn of(rank: usize, nodes: &Nodes) -> Self {
        let mut peers = bruck::peers(rank, nodes.ranks(), bruck::radix(nodes.ranks()));
        let mut most_remote = peers.len();
        if Relaying::Node.keeps_to_partners(nodes) {
            peers.extend(node::remote_peers(rank, nodes).map(|(_, peer)| peer));
            most_remote += node::most_remote_peers(nodes);
        }
        peers.extend(nodes.around(rank).iter().filter(|&&peer| peer != rank));
        Self { peers, most_remote }
    }
}

/// One rank's part. The user's receive blocks are written only by `delivery`, so it works in place.
///
/// The first round has both ranks whose numbers are next to this one's, whatever the algorithm. So
/// if ranks have chosen different schedules, two that differ meet before either waits for anyone else.
pub(crate) struct Schedule {
    pub rounds: Vec<Round>,
    pub delivery: Vec<Move>,
    /// The scratch blocks that this rank uses.
    pub scratch: usize,
    /// Longer blocks go through the schedule a slice at a time. It is the same on every rank.
    pub longest_slice: usize,
}

/// Blocks are gathered in scratch memory, and then each peer gets and sends one message.
#[derive(Default)]
pub(crate) struct Round {
    pub gathering: Vec<Move>,
    pub transfers: Vec<Transfer>,
}

/// Both ranges are scratch blocks. The peer's round has the same transfer, the other way.
pub(crate) struct Transfer {
    pub peer: usize,
    pub send: Range<usize>,
    pub recv: Range<usize>,
}

/// Where a block lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// It is the user's block for this rank.
    User(usize),
    Scratch(usize),
}

/// A local copy of one block.
#[derive(Clone, Copy)]
pub(crate) struct Move {
    pub from: Source,
    /// A scratch block or, in the delivery, the rank whose block this is.
    pub to: usize,
}

/// `most_scratch` is the same on every rank, and no less than the blocks that any of them uses.
fn longest_slice(most_scratch: usize) -> usize {
    (SCRATCH / most_scratch.max(1)).max(SHORTEST_SLICE)
}

/// Hands out scratch blocks. None is used twice, so a block can stay where it has arrived.
#[derive(Default)]
struct Builder {
    rounds: Vec<Round>,
    open: Round,
    scratch: usize,
}

impl Builder {
    /// Adds a transfer to the open round, and returns where the `receives` blocks will be.
    fn transfer(
        &mut self,
        peer: usize,
        sends: impl IntoIterator<Item = Source>,
        receives: usize,
    ) -> Range<usize> {
        let start = self.scratch;
        for from in sends {
            self.open.gathering.push(Move { from, to: self.scratch });
            self.scratch += 1;
        }
        let (send, recv) = (start..self.scratch, self.scratch..self.scratch + receives);
        self.scratch = recv.end;
        self.open.transfers.push(Transfer { peer, send, recv: recv.clone() });
        recv
    }

    fn end_round(&mut self) {
        if !self.open.transfers.is_empty() {
            self.rounds.push(std::mem::take(&mut self.open));
        }
    }

    /// `arrivals` say where the block from each rank is by now.
    fn finish(
        self,
        arrivals: impl Iterator<Item = (usize, Source)>,
        most_scratch: usize,
    ) -> Schedule {
        debug_assert!(self.scratch <= most_scratch);
        let longest_slice = longest_slice(most_scratch);
        let delivery = arrivals.map(|(to, from)| Move { from, to }).collect();
        Schedule { rounds: self.rounds, delivery, scratch: self.scratch, longest_slice }
    }
}
