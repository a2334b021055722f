//! A packed copy of a call's receive blocks. The gaps in a datatype are neither read nor written.

use std::collections::TryReserveError;
use std::ops::Range;

use sidestep::raw::{Block, Stores};

use crate::args::Args;

const PIECE: usize = 16 << 10;

#[derive(Default)]
pub(crate) struct Snapshot {
    bytes: Vec<u8>,
    peers: usize,
}

/// The first byte in which a block is unlike its copy.
pub(super) struct Difference {
    pub(super) peer: usize,
    pub(super) position: usize,
    /// In the copy, and in the block.
    pub(super) values: [u8; 2],
}

/// All of these need the plan's blocks to be valid, in host memory, and those given to `take`.
impl Snapshot {
    pub(super) unsafe fn take(&mut self, plan: &Args, peers: usize) -> Result<(), TryReserveError> {
        // SAFETY: the caller's promise, and each piece's copy is as long as its range.
        unsafe {
            let len =
                (0..peers).map(|peer| plan.blocks(peer).1.len()).fold(0, usize::saturating_add);
            self.bytes.try_reserve_exact(len.saturating_sub(self.bytes.len()))?;
            self.bytes.resize(len, 0);
            self.peers = peers;
            self.visit(plan, |_, block, range, copy| {
                block.pack(range, copy.as_mut_ptr(), Stores::Cached);
            });
        }
        Ok(())
    }

    pub(super) unsafe fn restore(&mut self, plan: &Args) {
        // SAFETY: as in `take`.
        unsafe {
            self.visit(plan, |_, block, range, copy| {
                block.unpack(range, copy.as_ptr(), Stores::Cached);
            });
        }
    }

    /// Restores the blocks, and keeps what was in them.
    pub(super) unsafe fn swap(&mut self, plan: &Args) {
        let mut piece = vec![0; PIECE.min(self.bytes.len())];
        // SAFETY: as in `take`, and no range is longer than `piece`.
        unsafe {
            self.visit(plan, |_, block, range, copy| {
                block.pack(range.clone(), piece.as_mut_ptr(), Stores::Cached);
                block.unpack(range, copy.as_ptr(), Stores::Cached);
                copy.copy_from_slice(&piece[..copy.len()]);
            });
        }
    }

    pub(super) unsafe fn differences(&mut self, plan: &Args) -> Vec<Difference> {
        let (mut piece, mut found) =
            (vec![0; PIECE.min(self.bytes.len())], Vec::<Difference>::new());
        // SAFETY: as in `swap`.
        unsafe {
            self.visit(plan, |peer, block, range, copy| {
                block.pack(range.clone(), piece.as_mut_ptr(), Stores::Cached);
                if *copy != piece[..copy.len()] && found.last().is_none_or(|it| it.peer != peer) {
                    let at = copy.iter().zip(&piece).take_while(|(a, b)| a == b).count();
                    let (position, values) = (range.start + at, [copy[at], piece[at]]);
                    found.push(Difference { peer, position, values });
                }
            });
        }
        found
    }

    /// Gives each piece of each block, with its part of the copy.
    unsafe fn visit(
        &mut self,
        plan: &Args,
        mut visit: impl FnMut(usize, &Block, Range<usize>, &mut [u8]),
    ) {
        let mut rest = &mut self.bytes[..];
        for peer in 0..self.peers {
            // SAFETY: the caller's promise.
            let (_, block) = unsafe { plan.blocks(peer) };
            let copy;
            (copy, rest) = rest.split_at_mut(block.len());
            for (start, copy) in (0..).step_by(PIECE).zip(copy.chunks_mut(PIECE)) {
                visit(peer, &block, start..start + copy.len(), copy);
            }
        }
    }
}
