//! What a simulation needs beyond `progress`: cheap steps, and a view of what they cost.

use sidestep_transport::Kind;
use sidestep_transport::flow::Flow;

use super::failure::Cause;
use super::{Engine, Progress, Shuffled};
use crate::Result;
use crate::protocol::wiring::index_of;

impl Engine {
    /// Like [`progress`](Self::progress), for a caller that knows which peers have written or
    /// completed something since the last step. Its cost does not grow with the other peers.
    ///
    /// It misses a pair that waits for another pair, as staged ones do for a lane.
    pub(crate) fn progress_with(&mut self, peers: &[usize]) -> Result<Progress> {
        if !self.health.has_failed() {
            // SAFETY: `start` has the promise for the blocks.
            match unsafe { self.advance_with(peers) } {
                Ok(()) if !self.pending.is_empty() => return Ok(Progress::Idle),
                Ok(()) => {}
                Err(cause) => self.fail(cause),
            }
        }
        self.progress()
    }

    pub(crate) fn shuffled(&self) -> Shuffled {
        self.rounds.shuffled
    }

    /// The flow control of the rail between nodes.
    pub(crate) fn flow(&self) -> Option<&Flow> {
        let rail = self.wiring.rails.iter().position(|rail| rail.interface.kind != Kind::Shm)?;
        Some(&self.traffic[rail].pacer.flow)
    }

    unsafe fn advance_with(&mut self, peers: &[usize]) -> std::result::Result<(), Cause> {
        // SAFETY: the caller's promise.
        unsafe {
            self.drive_network()?;
            for &peer in peers {
                let (pair, mut site) = self.site(index_of(peer, self.call.rank));
                while pair.advance(&mut site)? {}
            }
            while self.drive_network()? {}
        }
        while self.pending.front().is_some_and(|&index| self.pairs[index].is_done()) {
            self.pending.pop_front();
        }
        Ok(())
    }
}
