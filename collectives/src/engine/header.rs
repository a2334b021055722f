//! The message with which each side of a pair enters a call, and the payload that rides on it.

use super::Call;
use super::area::{Header, Notes, Slot};
use super::failure::Cause;
use super::wiring::Channel;
use crate::data::{Block, Stores};

impl Channel {
    /// Writes the header but not its signal. Returns its slot, and how much payload is with it.
    ///
    /// # Safety
    /// `send` must be valid.
    #[inline(always)]
    pub(super) unsafe fn write_header(
        &self,
        call: &Call,
        (send, recv): (Block, Block),
        notes: Notes,
    ) -> (Slot, usize) {
        let slot = Slot::header(call.number, self.eager_limit);
        let eager = if send.len() <= self.eager_limit { send.len() } else { 0 };
        // SAFETY: the caller's promise; the slot has room up to the limit.
        unsafe { send.pack(0..eager, self.outgoing.after::<Header>(slot), Stores::Cached) };
        self.outgoing.write(slot, Header::new(send.len(), recv.len(), notes));
        (slot, eager)
    }

    /// Takes the peer's header, if it has come, and the payload that is with it.
    ///
    /// # Safety
    /// `recv` must be valid, and this rank's own header written.
    #[inline(always)]
    pub(super) unsafe fn read_header(
        &self,
        call: &Call,
        (send, recv): (Block, Block),
    ) -> Result<Option<Header>, Cause> {
        let slot = Slot::header(call.number, self.eager_limit);
        let Some(theirs) = self.incoming.read::<Header>(slot, call.number) else {
            return Ok(None);
        };
        Cause::compare((self.peer, theirs.sends()), (call.rank, recv.len() as u64))?;
        Cause::compare((call.rank, send.len() as u64), (self.peer, theirs.expects()))?;
        if recv.len() <= self.eager_limit {
            let payload = self.incoming.after::<Header>(slot);
            // SAFETY: the lengths agree. In place, the block has gone out with our own header.
            unsafe { recv.unpack(0..recv.len(), payload, Stores::Cached) };
        }
        Ok(Some(theirs))
    }
}
