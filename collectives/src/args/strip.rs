//! Evenly spaced runs of bytes, and the copy loops for them that every processor has.

use std::mem::MaybeUninit;
use std::ptr;

/// Up to here a run is copied with a few moves and no loop.
pub(super) const SHORT: usize = 128;

/// `count` runs of `len` bytes, `stride` apart: what the innermost copy loop works on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Strip {
    pub start: isize,
    pub len: usize,
    pub count: usize,
    pub stride: isize,
}

impl Strip {
    pub(super) fn run(start: isize, len: usize) -> Self {
        Self { start, len, count: 1, stride: 0 }
    }

    pub(crate) fn starts(self) -> impl Iterator<Item = isize> {
        (0..self.count).map(move |index| step(self.start, index, self.stride))
    }

    /// As many of its first bytes as make a strip with runs of `len`, which is at most its own.
    pub(super) fn cut_to(self, len: usize) -> Self {
        if len == self.len {
            return self;
        }
        Self { start: self.start, len, count: self.len / len, stride: len as isize }
    }
}

// Offsets wrap as addresses do: MPI lets a type hold absolute addresses.
pub(super) fn step(start: isize, index: usize, stride: isize) -> isize {
    start.wrapping_add((index as isize).wrapping_mul(stride))
}

/// Runs that begin at `start`, `stride` apart.
#[derive(Clone, Copy)]
pub(super) struct Runs {
    pub start: *mut u8,
    pub stride: isize,
}

impl Runs {
    #[inline(always)]
    pub(super) fn of(strip: Strip) -> Self {
        Self { start: ptr::with_exposed_provenance_mut(strip.start as usize), stride: strip.stride }
    }

    #[inline(always)]
    pub(super) fn at(self, index: usize) -> *mut u8 {
        self.start.wrapping_offset(self.stride.wrapping_mul(index as isize))
    }
}

/// `count` runs of `len` bytes, to be copied.
///
/// The methods are unsafe for one reason: the runs of `from` must be readable, those of `to`
/// writable, and the two disjoint.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub from: Runs,
    pub to: Runs,
    pub len: usize,
    pub count: usize,
}

impl Transfer {
    /// A length that is known outside the loop turns a call to `memcpy` into one or two moves.
    pub(super) unsafe fn perform_portably(self) {
        let len = self.len;
        let pairs = (0..self.count).map(|index| (self.from.at(index), self.to.at(index)));
        // SAFETY: each pair is a run of `len` bytes that may be copied, and each arm's size fits `len`.
        unsafe {
            match len {
                1 => pairs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 1)),
                4 => pairs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 4)),
                8 => pairs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 8)),
                16 => pairs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 16)),
                2..4 => pairs.for_each(|(from, to)| copy_ends::<2>(from, to, len)),
                5..8 => pairs.for_each(|(from, to)| copy_ends::<4>(from, to, len)),
                9..16 => pairs.for_each(|(from, to)| copy_ends::<8>(from, to, len)),
                17..=32 => pairs.for_each(|(from, to)| copy_ends::<16>(from, to, len)),
                33..=64 => pairs.for_each(|(from, to)| copy_ends::<32>(from, to, len)),
                65..=SHORT => pairs.for_each(|(from, to)| copy_ends::<64>(from, to, len)),
                _ => pairs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, len)),
            }
        }
    }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`], and `len` is at most [`SHORT`].
#[inline(always)]
pub(super) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: each arm stays within the `len` bytes.
    unsafe {
        match len {
            8..=16 => copy_ends::<8>(from, to, len),
            17..=32 => copy_ends::<16>(from, to, len),
            33..=64 => copy_ends::<32>(from, to, len),
            65.. => copy_ends::<64>(from, to, len),
            4..8 => copy_ends::<4>(from, to, len),
            1..4 => {
                for at in [0, len / 2, len - 1] {
                    copy_bytes::<1>(from.add(at), to.add(at));
                }
            }
            0 => {}
        }
    }
}

/// Copies the first and the last `N` bytes, which are all if `len` is from `N` to twice that.
#[inline(always)]
unsafe fn copy_ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
    debug_assert!((N..=2 * N).contains(&len));
    // SAFETY: both parts lie within the `len` bytes.
    unsafe {
        copy_bytes::<N>(from, to);
        copy_bytes::<N>(from.add(len - N), to.add(len - N));
    }
}

#[inline(always)]
pub(super) unsafe fn copy_bytes<const N: usize>(from: *const u8, to: *mut u8) {
    // SAFETY: there are `N` bytes at each, and they are copied as if they were padding.
    unsafe { *to.cast::<MaybeUninit<[u8; N]>>() = *from.cast() }
}

/// Hints that the line at `address` will be read.
#[inline(always)]
pub(crate) fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing, and never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Hints that the line at `address` will be written.
#[inline(always)]
pub(crate) fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing, and never faults.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
