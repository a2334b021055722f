//! Takes blocks through a schedule: the copies between its rounds, a slice of every block at a time.

use std::ops::Range;
use std::sync::Arc;

use super::scratch::Scratch;
use super::state::TeamState;
use crate::args::{Block, Stores};
use crate::protocol::Cause;
use crate::schedule::{Move, Relaying, Schedule, Source};

/// It holds no memory until a call is relayed.
#[derive(Default)]
pub(super) struct Shuffle {
    /// What goes to, and comes from, each rank.
    blocks: Vec<(Block, Block)>,
    /// By [`Relaying`].
    schedules: [Option<Arc<Schedule>>; 2],
    pub scratch: Scratch,
    cursor: Option<Cursor>,
    pub shuffled: Shuffled,
}

/// What schedules have copied within this rank.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shuffled {
    pub copies: u64,
    pub bytes: u64,
}

struct Cursor {
    schedule: Arc<Schedule>,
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

/// Copying and posting are separate steps, so that a simulation can let the time for the copies pass.
pub(super) enum Step {
    Copied,
    /// Run this round of the schedule, on scratch blocks of this length.
    Round(Arc<Schedule>, usize, usize),
    End,
}

impl Shuffle {
    /// # Safety
    /// The blocks must be valid until [`Step::End`], or until no further step is taken. Each is
    /// `block_len` bytes long.
    pub(super) unsafe fn begin(
        &mut self,
        team: &TeamState,
        relaying: Relaying,
        block_len: usize,
        blocks: impl Iterator<Item = (Block, Block)>,
    ) -> Result<Arc<Schedule>, Cause> {
        let new = || Arc::new(relaying.schedule(team.rank(), &team.roster.nodes));
        let schedule = self.schedules[relaying as usize].get_or_insert_with(new).clone();
        let slice = 0..block_len.min(schedule.longest_slice);
        self.scratch.fit(&team.context, schedule.scratch * slice.len())?;
        self.blocks.clear();
        self.blocks.extend(blocks);
        self.cursor =
            Some(Cursor { schedule: schedule.clone(), block_len, slice, next: Next::Gather(0) });
        Ok(schedule)
    }

    #[inline]
    pub(super) fn is_running(&self) -> bool {
        self.cursor.is_some()
    }

    /// Whether a peer's header comes as soon as it enters the call.
    pub(super) fn is_in_first_round(&self) -> bool {
        self.cursor.as_ref().is_none_or(|it| it.slice.start == 0 && it.next == Next::Gather(1))
    }

    pub(super) fn pair(&self, rank: usize) -> (Block, Block) {
        self.blocks[rank]
    }

    /// Goes on once no round is open.
    pub(super) fn step(&mut self) -> Step {
        let Some(cursor) = &mut self.cursor else { return Step::End };
        let (schedule, slice) = (cursor.schedule.clone(), cursor.slice.clone());
        match cursor.next {
            Next::Gather(round) if round < schedule.rounds.len() => {
                cursor.next = Next::Transfer(round);
                self.shuffle(&schedule.rounds[round].gathering, Target::Scratch, &slice);
            }
            Next::Transfer(round) => {
                cursor.next = Next::Gather(round + 1);
                return Step::Round(schedule, round, slice.len());
            }
            Next::Gather(_) => {
                cursor.slice = slice.end..cursor.block_len.min(slice.end + slice.len());
                cursor.next = if cursor.slice.is_empty() { Next::End } else { Next::Gather(0) };
                self.shuffle(&schedule.delivery, Target::User, &slice);
            }
            Next::End => {
                self.cursor = None;
                return Step::End;
            }
        }
        Step::Copied
    }

    fn shuffle(&mut self, moves: &[Move], target: Target, slice: &Range<usize>) {
        self.shuffled.copies += moves.len() as u64;
        self.shuffled.bytes += (moves.len() * slice.len()) as u64;
        // With a constant length, a number's copy is one load and one store, not a call.
        match slice.len() {
            0 => {}
            4 => self.copy_each(moves, target, slice.start, 4),
            8 => self.copy_each(moves, target, slice.start, 8),
            16 => self.copy_each(moves, target, slice.start, 16),
            len => self.copy_each(moves, target, slice.start, len),
        }
    }

    /// Copies `len` bytes for each move: those from `start` on, of a user's block.
    #[inline(always)]
    fn copy_each(&self, moves: &[Move], target: Target, start: usize, len: usize) {
        let ends = &self.blocks;
        let scratch = self.scratch.at(0);
        let at = |block: usize| scratch.wrapping_add(block * len);
        for &Move { from, to } in moves {
            // SAFETY: the slice lies in the blocks that `begin` was given, and it made room in the
            // scratch for all of the schedule's.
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
