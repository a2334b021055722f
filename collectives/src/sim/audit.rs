//! The promises that every simulated run is held to, and the checks of flow control.

use sidestep_transport::flow::{Flow, Nanos, PeerStats};
use sidestep_transport::sim::{Awaited, Misuse};

use super::call::{Call, Program};
use crate::Error;

/// Why a simulation has no result. All but the first are bugs in Sidestep.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Violation {
    #[error("cannot set the simulation up: {0}")]
    Setup(Error),
    #[error(transparent)]
    Misuse(#[from] Misuse),
    #[error("rank {rank} failed, and not by naming a death or a mismatch: {error}")]
    Failed { rank: usize, error: Error },
    #[error("rank {rank} had no error from a call whose ranks disagree on the block's length")]
    Unwarned { rank: usize },
    #[error("rank {rank} has bytes written past its last block")]
    Overrun { rank: usize },
    #[error("rank {rank} still waits, though nothing has arrived since {} ns", since.0)]
    Stuck { rank: usize, since: Nanos },
    #[error("rank {sender} wrote to the buffer of rank {receiver} outside a call")]
    OutsideCall { sender: usize, receiver: usize },
    #[error("bytes from rank {sender} landed in the wrong place on rank {receiver}")]
    Misplaced { sender: usize, receiver: usize },
    #[error("bytes from rank {sender} landed twice, or never, on rank {receiver}")]
    NotOnce { sender: usize, receiver: usize },
    #[error("the block from rank {sender} to rank {receiver} holds wrong bytes")]
    WrongBytes { sender: usize, receiver: usize },
    #[error("the ranks sent {sent} bytes where {expected} were due")]
    WrongTotal { sent: u64, expected: u64 },
    #[error("rank {rank} posted until {in_flight} bytes were in flight, on a budget of {budget}")]
    OverBudget { rank: usize, in_flight: u64, budget: usize },
    #[error("rank {rank} skipped a peer {skips} times without sending to it")]
    Starved { rank: usize, skips: u64 },
}

/// Bytes so far, over all ranks.
#[derive(Clone, Copy)]
pub(super) struct Totals {
    /// By the engines' own counts, which cover what landings cannot: eager and staged blocks.
    pub sent: u64,
    pub direct: u64,
    /// By the network's count.
    pub landed: u64,
    pub relayed_calls: u64,
}

impl Totals {
    /// Checks what a program that ended well has added.
    pub(super) fn check_since(self, before: Self, program: &Program) -> Result<(), Violation> {
        let traffic: u64 = program.calls.iter().map(Call::traffic).sum();
        // A relayed block is sent more than once, and lands in the library's memory.
        let has_relayed = self.relayed_calls > before.relayed_calls;
        let (landed, direct) = (self.landed - before.landed, self.direct - before.direct);
        for (sent, expected) in [(self.sent - before.sent, traffic), (direct, landed)] {
            if sent < expected || sent > expected && !has_relayed {
                return Err(Violation::WrongTotal { sent, expected });
            }
        }
        Ok(())
    }
}

/// Follows one rank's flow control from outside.
#[derive(Clone)]
pub(super) struct FlowAudit {
    posted: u64,
    /// For each peer, what was last seen, and the skips since its last segment.
    peers: Vec<(PeerStats, u64)>,
}

impl FlowAudit {
    pub(super) fn new(peers: usize) -> Self {
        Self { posted: 0, peers: vec![Default::default(); peers] }
    }

    /// Call it after every step. The clock stands still in one, and its completions come before
    /// its posts, so the budget afterwards is the one that those posts had.
    pub(super) fn check_budget(
        &mut self,
        rank: usize,
        flow: &Flow,
        awaited: Awaited,
    ) -> Result<(), Violation> {
        let has_posted = std::mem::replace(&mut self.posted, awaited.posted) < awaited.posted;
        let (in_flight, budget) = (awaited.posted - awaited.completed, flow.budget());
        if has_posted && in_flight > budget.saturating_add(flow.overdraft()) as u64 {
            return Err(Violation::OverBudget { rank, in_flight, budget });
        }
        Ok(())
    }

    /// Call it after every step. The order within a step is unknown, so each segment in it
    /// accounts for as many skips as it may.
    pub(super) fn check_skips(
        &mut self,
        rank: usize,
        flow: &Flow,
        most: u32,
    ) -> Result<(), Violation> {
        for (index, (seen, skips)) in self.peers.iter_mut().enumerate() {
            let stats = flow.stats(index);
            let excused = (stats.segments - seen.segments) * u64::from(most);
            (*skips, *seen) = ((*skips + stats.skips - seen.skips).saturating_sub(excused), stats);
            if *skips > most.into() {
                return Err(Violation::Starved { rank, skips: *skips });
            }
        }
        Ok(())
    }
}
