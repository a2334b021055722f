//! A call on one node in which every block travels with its header.
//!
//! Such a call takes about as long as one cache line needs between two cores, so the bookkeeping
//! of the general loop would double it. The messages are the same: a peer may be in either loop,
//! and whatever is not on time here is left to the general one.

use super::area::Slot;
use super::failure::Cause;
use super::{Crowding, Engine, Progress};
use crate::data::Stores;

/// How often a call looks for headers before it counts as waiting: a few microseconds.
const LOOKS: u32 = 256;
/// The most payload per peer whose lines are claimed ahead for the next call.
const CLAIMED: usize = 1024;

impl Engine {
    #[inline(always)]
    pub(super) unsafe fn enter_short(&mut self) -> Result<Progress, Cause> {
        let Self { pairs, wiring, call, own, .. } = self;
        own.compare_lengths(call.rank)?;
        let channels = &wiring.channels[..pairs.len()];
        // From the next rank on, so that the ranks do not all start on the same peer.
        let in_turn = || (call.rank..channels.len()).chain(0..call.rank);

        let mut sent = 0;
        for index in in_turn() {
            // SAFETY: the caller's promise.
            let (slot, len) = unsafe { pairs[index].write_header(&channels[index], call, 0) };
            channels[index].outgoing.show(slot, call.number);
            sent += len;
        }
        if let Some(traffic) = self.traffic.first_mut() {
            traffic.sent.eager += sent as u64;
        }
        // SAFETY: the caller's promise, and the lengths are equal.
        unsafe { own.copy(usize::MAX, Stores::Cached) };

        let mut looks = if self.crowding == Crowding::OwnCores { LOOKS } else { 0 };
        for index in in_turn().rev() {
            let (pair, channel) = (&mut pairs[index], &channels[index]);
            // SAFETY: the caller's promise.
            while unsafe { pair.read_header(channel, call) }?.is_none() {
                if looks == 0 {
                    self.pending.push_back(index);
                    break;
                }
                looks -= 1;
                std::hint::spin_loop();
            }
            if pair.has_received() {
                let next = Slot::header(call.number + 1, channel.eager_limit);
                channel.outgoing.claim(next, pair.send.len().min(CLAIMED));
            }
        }
        if !self.pending.is_empty() {
            return Ok(Progress::Busy);
        }
        self.finished = call.number;
        Ok(Progress::Done)
    }
}
