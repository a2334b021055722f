//! A schedule as data, and how one is built.

use std::ops::Range;

/// The most scratch memory of a team, unless even the shortest slices need more.
pub(super) const SCRATCH: usize = 8 << 20;
const SHORTEST_SLICE: usize = 8;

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

impl Schedule {
    /// How many equal parts to cut blocks into, where no rank's scratch blocks hold over `load` in all.
    pub(crate) fn passes(&self, load: usize) -> usize {
        // Rounding up may add a byte to each scratch block.
        load.div_ceil(SCRATCH - SCRATCH / self.longest_slice).max(1)
    }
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
pub(super) fn longest_slice(most_scratch: usize) -> usize {
    (SCRATCH / most_scratch.max(1)).max(SHORTEST_SLICE)
}

/// Hands out scratch blocks. None is used twice, so a block can stay where it has arrived.
#[derive(Default)]
pub(super) struct Builder {
    rounds: Vec<Round>,
    open: Round,
    pub scratch: usize,
}

impl Builder {
    /// Adds a transfer to the open round, and returns where the `receives` blocks will be.
    pub(super) fn transfer(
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

    pub(super) fn end_round(&mut self) {
        if !self.open.transfers.is_empty() {
            self.rounds.push(std::mem::take(&mut self.open));
        }
    }

    /// `arrivals` say where the block from each rank is by now.
    pub(super) fn finish(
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

/// One round, as its busiest rank sees it.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    /// The blocks that it gathers first.
    pub gathered: usize,
    /// Its peers on its node, and elsewhere.
    pub near: f64,
    pub far: f64,
    /// The messages that its node sends.
    pub crossing: f64,
    /// The blocks in each message.
    pub blocks: f64,
}
