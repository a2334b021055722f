//! A call on one node in which every block travels with its header.
//!
//! Such a call takes about as long as one cache line needs between two cores, so the bookkeeping
//! of the general loop would double it. Where ranks share cores it finds the caches cold, and each
//! page of code or data that it touches costs more than that. The messages are the same: a peer may
//! be in either loop, and whatever is not on time here is left to the general one.
//!
//! It uses no floating point, as guarding the program's traps and flags would add a tenth.

use super::failure::Cause;
use super::own::Own;
use super::wait::{Pause, YIELDS_PER_HOST_CALL};
use super::{Engine, Oversubscription, Progress};
use crate::args::{Block, Stores};
use crate::protocol::mailbox::{Header, Notes};

/// How often a call looks for headers before it counts as waiting: a few microseconds.
const LOOKS: u32 = 256;
/// The most payload per peer whose lines are claimed ahead for the next call.
const CLAIMED: usize = 1024;

/// Whether the caller has anything else to do until the call is over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Blocks,
    GoesOn,
}

impl Engine {
    #[inline(always)]
    pub(crate) unsafe fn enter_short(
        &mut self,
        caller: Caller,
        mut blocks: impl FnMut(usize) -> (Block, Block),
    ) -> Result<Progress, Cause> {
        let (call, endpoints) = (self.call, &mut self.wiring.endpoints[..]);
        let peers = endpoints.len();
        let notes = Notes { takes_less: call.takes_less, ..Notes::default() };
        let header_for = |(send, recv): (Block, Block)| Header::new(send.len(), recv.len(), notes);
        let mut own = Own::new(&call, blocks(call.rank))?;
        // From the next rank on, so that the ranks do not all start on the same peer.
        let index_at = |nth: usize| {
            let index = call.rank + nth;
            if index < peers { index } else { index - peers }
        };

        let is_crowded = self.oversubscription == Oversubscription::SharedCores;
        if is_crowded {
            // Each peer's area is on a page of its own. This way the misses overlap.
            for endpoint in &*endpoints {
                let slot = endpoint.next_header_slot();
                endpoint.outgoing.claim(slot, 0);
                endpoint.incoming.warm(slot);
            }
        }
        let mut sent = 0;
        for nth in 0..peers {
            let endpoint = &mut endpoints[index_at(nth)];
            let pair = blocks(endpoint.peer);
            // SAFETY: the caller's promise.
            let (slot, len) = unsafe { endpoint.write_header(header_for(pair), pair.0) };
            endpoint.outgoing.show(slot, endpoint.turn);
            sent += len;
        }
        if let Some(traffic) = self.traffic.first_mut() {
            traffic.sent.eager += sent as u64;
        }
        // SAFETY: the caller's promise.
        unsafe { own.copy(usize::MAX, Stores::Cached) };

        let mut looks = match caller {
            _ if !is_crowded => LOOKS,
            Caller::Blocks if !self.meter.times_peers() => YIELDS_PER_HOST_CALL,
            _ => 0,
        };
        let mut progress = Progress::Done;
        for index in (0..peers).rev().map(index_at) {
            let pair = blocks(self.wiring.endpoints[index].peer);
            loop {
                let endpoint = &self.wiring.endpoints[index];
                let mut recv = pair.1;
                if endpoint.read_header((call.rank, header_for(pair)), &mut recv)?.is_some() {
                    // SAFETY: the call is short. In place, the block has gone out with our header.
                    unsafe { endpoint.read_payload(&recv) };
                    if !is_crowded {
                        let payload = match pair.0.len() {
                            len @ ..=CLAIMED => len,
                            _ if endpoint.slot_filler.streams() => 0,
                            _ => CLAIMED,
                        };
                        endpoint.outgoing.claim(endpoint.next_header_slot(), payload);
                    }
                    break;
                } else if looks == 0 {
                    self.pairs[index].resume(pair, header_for(pair));
                    self.pending.push_back(index);
                    progress = Progress::Busy;
                    break;
                }
                looks -= 1;
                if is_crowded {
                    self.measure_look();
                    Pause::Yield.take();
                } else {
                    std::hint::spin_loop();
                }
            }
        }
        if progress == Progress::Done {
            self.finished = call.number;
        }
        Ok(progress)
    }
}
