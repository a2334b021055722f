//! Copies to, from and between bytes that are not adjacent.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::copy::Stores;
use super::packer::Packer;
use super::strip::{Runs, Strip, Transfer};
use super::walk::Visitor;

/// Finding two strips takes about as long as copying this much.
const LEAST_STRAIGHT: usize = 512;
/// It is on the program's stack, which may have 32 KiB in all.
const BUFFER: usize = 4 << 10;

/// A sequence of bytes at known addresses. Every `range` lies within it.
///
/// The copies are unsafe for one reason: the bytes must be as [`Transfer`] needs them.
pub(super) trait Spread {
    /// `range` is not empty, here and in `walk`.
    fn first_strip(&self, range: &Range<usize>) -> Strip;

    fn walk(&self, range: Range<usize>, visitor: &mut impl Visitor);

    /// Copies positions `range` to `packed` if it `GATHERS`, and otherwise from there.
    #[inline(never)]
    unsafe fn copy_packed<const GATHERS: bool>(
        &self,
        range: Range<usize>,
        packed: *mut u8,
        stores: Stores,
    ) {
        if !range.is_empty() {
            // SAFETY: the walk visits just the bytes of `range`, and `packed` has as many.
            self.walk(range, &mut unsafe { Packer::<GATHERS>::new(packed, stores) });
            stores.fence();
        }
    }

    /// Copies straight from one layout to another for as long as their strips line up, as those of
    /// subarrays do. Where they do not, the two meet in a buffer.
    #[inline(never)]
    unsafe fn copy_to(&self, to: &impl Spread, mut range: Range<usize>, stores: Stores) {
        let mut buffer = MaybeUninit::<[u8; BUFFER]>::uninit();
        // The end of a run, where the range starts within one, says nothing about those that follow.
        let mut was_short = false;
        while !range.is_empty() {
            let (ours, theirs) = (self.first_strip(&range), to.first_strip(&range));
            let len = ours.len.min(theirs.len);
            let (ours, theirs) = (ours.cut_to(len), theirs.cut_to(len));
            let count = ours.count.min(theirs.count);
            let is_short = len * count < LEAST_STRAIGHT;
            if is_short && was_short {
                let piece = range.start..range.start + range.len().min(BUFFER);
                let buffer = buffer.as_mut_ptr().cast();
                range.start = piece.end;
                // SAFETY: the piece lies in `range` and fits the buffer, which is written first.
                unsafe {
                    self.copy_packed::<true>(piece.clone(), buffer, Stores::Cached);
                    to.copy_packed::<false>(piece, buffer, stores);
                }
            } else {
                let (from, to) = (Runs::of(ours), Runs::of(theirs));
                // SAFETY: both strips start `range`, and are cut to what lies within it.
                unsafe { Transfer { from, to, len, count }.perform(stores) };
                range.start += len * count;
            }
            was_short = is_short && !was_short;
        }
        stores.fence();
    }
}
