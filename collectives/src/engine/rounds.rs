//! Takes a call through its rounds: one for direct exchange, and a schedule's for a relayed call.

use std::ops::Range;
use std::sync::Arc;

use super::failure::Cause;
use super::own::Own;
use super::scratch::Scratch;
use super::{Engine, Placement, Progress};
use crate::args::{Block, Stores};
use crate::protocol::mailbox::Scheme;
use crate::protocol::wiring::index_of;
use crate::schedule::{Move, Relaying, Round, Schedule, Source};
use crate::select::Way;

/// What a team keeps for calls of several rounds. It holds no memory until there is one.
#[derive(Default)]
pub(crate) struct Rounds {
    /// The user's blocks in such a call, by rank.
    pub blocks: Vec<(Block, Block)>,
    /// By [`Relaying`].
    schedules: [Option<Arc<Schedule>>; 2],
    pub scratch: Scratch,
    pub relay: Option<Relay>,
    pub shuffled: Shuffled,
    /// The calls that have been relayed.
    pub relayed: u64,
}

/// What schedules have copied within this rank.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shuffled {
    pub copies: u64,
    pub bytes: u64,
}

/// A schedule that is being run.
pub(crate) struct Relay {
    schedule: Arc<Schedule>,
    scheme: Scheme,
    block_len: usize,
    /// The part of every block that is on its way.
    slice: Range<usize>,
    next: Next,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Gather(usize),
    Transfer(usize),
    End,
}

impl Relay {
    /// Whether a peer's header comes as soon as it enters the call.
    pub(crate) fn is_in_first_round(&self) -> bool {
        self.slice.start == 0 && self.next == Next::Gather(1)
    }
}

impl Engine {
    /// Enters a call that is relayed, or that must connect first.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline(never)]
    pub(crate) unsafe fn enter_rounds(
        &mut self,
        way: Way,
        blocks: impl FnMut(usize) -> (Block, Block),
    ) -> Result<(), Cause> {
        self.rounds.blocks.clear();
        self.rounds.blocks.extend((0..self.size()).map(blocks));
        if self.must_connect(way) {
            return self.begin_connecting(way);
        }
        // SAFETY: the caller's promise.
        unsafe { self.begin_way(way) }
    }

    /// Starts to move the user's blocks.
    pub(crate) unsafe fn begin_way(&mut self, way: Way) -> Result<(), Cause> {
        let relaying = match way {
            Way::Relayed(relaying) => relaying,
            Way::Direct(direction) => {
                let blocks = std::mem::take(&mut self.rounds.blocks);
                // SAFETY: the caller's promise.
                return unsafe { self.enter_direct(direction, |peer| blocks[peer]) };
            }
        };
        self.own = Own::new(&self.call, self.rounds.blocks[self.rank()])?;
        let block_len = self.rounds.blocks[self.rank()].0.len();
        let schedule = self.begin_relay(relaying, Scheme::of(relaying), block_len)?;
        self.rounds.relayed += 1;
        self.observe_relay(&schedule, block_len);
        Ok(())
    }

    pub(crate) fn begin_relay(
        &mut self,
        relaying: Relaying,
        scheme: Scheme,
        block_len: usize,
    ) -> Result<Arc<Schedule>, Cause> {
        let Rounds { schedules, scratch, relay, .. } = &mut self.rounds;
        let schedule = schedules[relaying as usize]
            .get_or_insert_with(|| Arc::new(relaying.schedule(self.call.rank, &self.nodes)));
        let slice_len = block_len.min(schedule.longest_slice);
        scratch.fit(&self.context, schedule.scratch * slice_len)?;
        let (slice, next) = (0..slice_len, Next::Gather(0));
        *relay = Some(Relay { schedule: schedule.clone(), scheme, block_len, slice, next });
        Ok(schedule.clone())
    }

    /// Goes on once no round is open. Copying and posting are separate steps, so that a simulation
    /// can let the time for the copies pass.
    pub(crate) unsafe fn advance_relay(&mut self) -> Result<Progress, Cause> {
        let relay = self.rounds.relay.as_mut().expect("the caller has looked");
        let (schedule, slice, scheme) = (relay.schedule.clone(), relay.slice.clone(), relay.scheme);
        // SAFETY: the caller's promise for the user's blocks, and the scratch has room for the schedule.
        unsafe {
            match relay.next {
                Next::Gather(round) if round < schedule.rounds.len() => {
                    relay.next = Next::Transfer(round);
                    self.shuffle(&schedule.rounds[round].gathering, Target::Scratch, &slice);
                }
                Next::Transfer(round) => {
                    relay.next = Next::Gather(round + 1);
                    self.enter_round(&schedule.rounds[round], scheme, slice.len())?;
                }
                Next::Gather(_) => {
                    relay.slice = slice.end..relay.block_len.min(slice.end + slice.len());
                    relay.next = if relay.slice.is_empty() { Next::End } else { Next::Gather(0) };
                    self.shuffle(&schedule.delivery, Target::User, &slice);
                }
                Next::End => {
                    self.rounds.relay = None;
                    if scheme == Scheme::Connect {
                        self.advance_connecting()?;
                    }
                }
            }
        }
        Ok(Progress::Busy)
    }

    unsafe fn enter_round(
        &mut self,
        round: &Round,
        scheme: Scheme,
        len: usize,
    ) -> Result<(), Cause> {
        // Whatever the user's buffers are, scratch blocks do not overlap.
        (self.call.placement, self.call.stores) = (Placement::Separate, Stores::Cached);
        (self.call.scheme, self.call.direction) = (scheme, None);
        for transfer in &round.transfers {
            let block = |blocks: &Range<usize>| {
                Block::contiguous(self.rounds.scratch.at(blocks.start * len), blocks.len() * len)
            };
            let blocks = (block(&transfer.send), block(&transfer.recv));
            let (send, recv) = self.rounds.blocks[transfer.peer];
            self.enlist(index_of(transfer.peer, self.rank()), blocks, (send.len(), recv.len()))?;
        }
        // SAFETY: the scratch outlasts the round.
        unsafe {
            self.supply();
            self.send_headers();
            // Peers that are ahead sent theirs long ago, and will give no other sign.
            for _ in 0..self.pending.len() {
                self.visit_next()?;
            }
        }
        Ok(())
    }

    unsafe fn shuffle(&mut self, moves: &[Move], target: Target, slice: &Range<usize>) {
        self.rounds.shuffled.copies += moves.len() as u64;
        self.rounds.shuffled.bytes += (moves.len() * slice.len()) as u64;
        // SAFETY: the caller's promise.
        unsafe {
            // With a constant length, a number's copy is one load and one store, not a call.
            match slice.len() {
                0 => {}
                4 => self.copy_each(moves, target, slice.start, 4),
                8 => self.copy_each(moves, target, slice.start, 8),
                16 => self.copy_each(moves, target, slice.start, 16),
                len => self.copy_each(moves, target, slice.start, len),
            }
        }
    }

    /// Copies `len` bytes for each move: those from `start` on, of a user's block.
    #[inline(always)]
    unsafe fn copy_each(&self, moves: &[Move], target: Target, start: usize, len: usize) {
        let ends = self.connecting.as_ref().map_or(&self.rounds.blocks, |it| &it.letters);
        let scratch = self.rounds.scratch.at(0);
        let at = |block: usize| scratch.wrapping_add(block * len);
        for &Move { from, to } in moves {
            // SAFETY: the caller's promise.
            unsafe {
                match (from, target) {
                    (Source::User(peer), Target::Scratch) => {
                        ends[peer].0.pack(start..start + len, at(to), Stores::Cached);
                    }
                    (Source::Scratch(from), Target::Scratch) => {
                        Stores::Cached.copy(at(from), at(to), len);
                    }
                    (Source::Scratch(from), Target::User) => {
                        ends[to].1.unpack(start..start + len, at(from), Stores::Cached);
                    }
                    (Source::User(_), Target::User) => unreachable!("it has not arrived"),
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Target {
    User,
    Scratch,
}
