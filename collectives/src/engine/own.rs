//! The block that a rank sends to itself.

use super::failure::Cause;
use super::{Call, Placement};
use crate::args::{Block, Stores};

pub(crate) struct Own {
    send: Block,
    recv: Block,
    copied: usize,
}

impl Own {
    pub(crate) const NONE: Self = Self { send: Block::EMPTY, recv: Block::EMPTY, copied: 0 };

    #[inline(always)]
    pub(crate) fn new(
        &Call { rank, placement, takes_less, .. }: &Call,
        (send, recv): (Block, Block),
    ) -> Result<Self, Cause> {
        Cause::compare((rank, send.len() as u64), (rank, recv.len() as u64), takes_less)?;
        let copied = if placement == Placement::InPlace { send.len() } else { 0 };
        Ok(Self { send, recv, copied })
    }

    #[inline(always)]
    pub(crate) fn left(&self) -> usize {
        self.send.len() - self.copied
    }

    /// Copies up to `most` more bytes, and says whether any were left.
    ///
    /// # Safety
    /// The blocks must be valid.
    #[inline(always)]
    pub(crate) unsafe fn copy(&mut self, most: usize, stores: Stores) -> bool {
        let piece = self.copied..self.copied + most.min(self.left());
        if piece.is_empty() {
            return false;
        }
        self.copied = piece.end;
        // SAFETY: the caller's promise, and `recv` is no shorter than `send`.
        unsafe { self.send.copy_to(&self.recv, piece, stores) };
        true
    }
}
