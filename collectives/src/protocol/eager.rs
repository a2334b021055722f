//! The message with which each side of a pair enters a round, and the payload that rides on it.

use super::endpoint::Endpoint;
use super::mailbox::{Header, Slot};
use crate::args::{Block, Stores};
use crate::engine::failure::Cause;

impl Endpoint {
    #[inline(always)]
    pub(crate) fn header_slot(&self, turn: u64) -> Slot {
        Slot::header(turn, self.limits.relayed)
    }

    #[inline(always)]
    pub(crate) fn next_header_slot(&self) -> Slot {
        self.header_slot(self.turn + 1)
    }

    /// Begins the next turn, and writes its header but not the signal. Returns the slot, and how
    /// much payload is in it.
    ///
    /// # Safety
    /// `send` must be valid.
    #[inline(always)]
    pub(crate) unsafe fn write_header(&mut self, header: Header, send: Block) -> (Slot, usize) {
        self.turn += 1;
        let slot = self.header_slot(self.turn);
        let eager = if send.len() <= self.eager_limit { send.len() } else { 0 };
        let payload = self.outgoing.after::<Header>(slot);
        // A copy for the network is read by this machine, so there is nothing to choose.
        self.slot_filler.fill(
            if self.is_mapped { eager } else { 0 },
            #[inline(always)]
            |stores| {
                // SAFETY: the caller's promise; the slot has room up to the limit.
                unsafe { send.pack(0..eager, payload, stores) }
            },
        );
        self.outgoing.write(slot, header);
        (slot, eager)
    }

    /// Takes the peer's answer to `ours`, the header of this `rank`, if it has come. Cuts `recv` to
    /// what the peer sends.
    #[inline(always)]
    pub(crate) fn read_header(
        &self,
        (rank, ours): (usize, Header),
        recv: &mut Block,
    ) -> Result<Option<Header>, Cause> {
        let slot = self.header_slot(self.turn);
        let Some(theirs) = self.incoming.read::<Header>(slot, self.turn) else {
            return Ok(None);
        };
        if theirs.sends() != ours.expects() || ours.sends() != theirs.expects() {
            recv.truncate(self.reconcile((rank, ours), theirs)?);
        }
        if !theirs.has_scheme_of(ours) {
            return Err(Cause::Diverged { ranks: [self.peer, rank] });
        }
        Ok(Some(theirs))
    }

    /// Lengths that differ are an error, unless a receiver takes less. Gives what to receive at most.
    #[inline(never)]
    fn reconcile(&self, (rank, ours): (usize, Header), theirs: Header) -> Result<usize, Cause> {
        Cause::compare((self.peer, theirs.sends()), (rank, ours.expects()), ours.takes_less())?;
        Cause::compare((rank, ours.sends()), (self.peer, theirs.expects()), theirs.takes_less())?;
        Ok(if ours.is_direct() { theirs.sends() as usize } else { usize::MAX })
    }

    /// Copies out the payload that came with the peer's header.
    ///
    /// # Safety
    /// `recv` must be valid, within the eager limit, and as [`read_header`](Self::read_header) left it.
    #[inline(always)]
    pub(crate) unsafe fn read_payload(&self, recv: &Block) {
        let payload = self.incoming.after::<Header>(self.header_slot(self.turn));
        // SAFETY: the lengths agree, and the peer leaves the slot alone until our next header.
        unsafe { recv.unpack(0..recv.len(), payload, Stores::Cached) };
    }
}
