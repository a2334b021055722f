//! Copies between a layout and adjacent bytes.

use super::copy::Stores;
use super::strip::{Runs, Strip, Transfer, step};
use super::walk::{Copies, Visitor};

/// An item up to this size, such as a struct, costs more to walk than to copy.
const SMALL_ITEM: usize = 256;
/// So many small items stay in L1 while each of their runs has its turn.
const SMALL_TILE: usize = 32;
/// Items that start this close, such as a matrix's columns, share their cache lines.
const INTERLEAVED: usize = 32;
/// Their packed copies may all fall in one set of the cache, which has this many ways.
const INTERLEAVED_TILE: usize = 8;

/// Copies what it visits to consecutive bytes if it `GATHERS`, and otherwise from them.
pub(super) struct Packer<const GATHERS: bool> {
    packed: *mut u8,
    stores: Stores,
}

impl<const GATHERS: bool> Packer<GATHERS> {
    /// # Safety
    /// All that it visits, and as many bytes at `packed`, must be as [`Transfer`] needs them.
    pub(super) unsafe fn new(packed: *mut u8, stores: Stores) -> Self {
        Self { packed, stores }
    }

    /// Copies a strip whose runs are `pitch` apart on the packed side.
    #[inline(always)]
    fn copy(&self, strip: Strip, pitch: usize) {
        let (spread, packed) =
            (Runs::of(strip), Runs { start: self.packed, stride: pitch as isize });
        let (from, to) = if GATHERS { (spread, packed) } else { (packed, spread) };
        // SAFETY: the strip is one that it visits, and `packed` has advanced only past earlier ones.
        unsafe { Transfer { from, to, len: strip.len, count: strip.count }.perform(self.stores) };
    }

    #[inline(always)]
    fn advance(&mut self, len: usize) {
        self.packed = self.packed.wrapping_add(len);
    }
}

impl<const GATHERS: bool> Visitor for Packer<GATHERS> {
    #[inline(always)]
    fn strip(&mut self, strip: Strip) {
        self.copy(strip, strip.len);
        self.advance(strip.len * strip.count);
    }

    /// Where it pays, walks the item once for a tile of copies, and takes each run from all of them.
    fn copies(&mut self, copies: Copies<'_>) {
        let Copies { item, start, count, stride } = copies;
        let tile = match item.size {
            _ if count == 1 => return copies.walk(self),
            ..=SMALL_ITEM => SMALL_TILE,
            _ if stride.unsigned_abs() <= INTERLEAVED => INTERLEAVED_TILE,
            _ => return copies.walk(self),
        };
        for first in (0..count).step_by(tile) {
            let count = tile.min(count - first);
            item.walk(step(start, first, stride), 0..item.size, &mut |strip: Strip| {
                for start in strip.starts() {
                    self.copy(Strip { start, len: strip.len, count, stride }, item.size);
                    self.advance(strip.len);
                }
            });
            self.advance((count - 1) * item.size);
        }
    }
}
