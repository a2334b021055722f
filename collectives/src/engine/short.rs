//! A call on one node in which every block travels with its header.
//!
//! Such a call takes about as long as one cache line needs between two cores, so the bookkeeping
//! of the general loop would double it. The messages are the same: a peer may be in either loop,
//! and whatever is not on time here is left to the general one.

use super::area::{Notes, Slot};
use super::failure::Cause;
use super::own::Own;
use super::{Crowding, Engine, Placement, Progress};
use crate::data::{Block, Stores};

/// How often a call looks for headers before it counts as waiting: a few microseconds.
const LOOKS: u32 = 256;
/// The most payload per peer whose lines are claimed ahead for the next call.
const CLAIMED: usize = 1024;

impl Engine {
    #[inline(always)]
    pub(super) unsafe fn enter_short(
        &mut self,
        placement: Placement,
        mut blocks: impl FnMut(usize) -> (Block, Block),
    ) -> Result<Progress, Cause> {
        let (call, channels) = (self.call, &self.wiring.channels[..]);
        let mut own = Own::new(call.rank, placement, blocks(call.rank))?;
        // From the next rank on, so that the ranks do not all start on the same peer.
        let index_at = |turn: usize| {
            let index = call.rank + turn;
            if index < channels.len() { index } else { index - channels.len() }
        };

        let mut sent = 0;
        for turn in 0..channels.len() {
            let channel = &channels[index_at(turn)];
            // SAFETY: the caller's promise.
            let (slot, len) =
                unsafe { channel.write_header(&call, blocks(channel.peer), Notes::default()) };
            channel.outgoing.show(slot, call.number);
            sent += len;
        }
        if let Some(traffic) = self.traffic.first_mut() {
            traffic.sent.eager += sent as u64;
        }
        // SAFETY: the caller's promise.
        unsafe { own.copy(usize::MAX, Stores::Cached) };

        let mut looks = if self.crowding == Crowding::OwnCores { LOOKS } else { 0 };
        let mut progress = Progress::Done;
        for index in (0..channels.len()).rev().map(index_at) {
            let channel = &channels[index];
            let pair = blocks(channel.peer);
            loop {
                // SAFETY: the caller's promise.
                if unsafe { channel.read_header(&call, pair) }?.is_some() {
                    let next = Slot::header(call.number + 1, channel.eager_limit);
                    channel.outgoing.claim(next, pair.0.len().min(CLAIMED));
                    break;
                } else if looks == 0 {
                    self.pairs[index].resume(pair);
                    self.pending.push_back(index);
                    progress = Progress::Busy;
                    break;
                }
                looks -= 1;
                std::hint::spin_loop();
            }
        }
        if progress == Progress::Done {
            self.finished = call.number;
        }
        Ok(progress)
    }
}
