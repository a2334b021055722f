//! The copy loops that every processor has, and the choice among all of them.

use std::mem::MaybeUninit;
use std::ptr;

use super::walk::Strip;
#[cfg(target_arch = "x86_64")]
use super::x86;

/// Up to here a run is copied with a few moves and no loop.
const SHORT: usize = 128;

/// How a copy treats the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// The destination ends up in the cache.
    Cached,
    /// The destination is not read first and goes straight to memory: for more than caches hold.
    Streaming,
}

impl Stores {
    /// The better kind for a call that receives `bytes` in all, of which `cached` could stay cached.
    pub(crate) fn for_total(bytes: usize, cached: usize) -> Self {
        if bytes >= cached { Self::Streaming } else { Self::Cached }
    }

    /// Copies `len` bytes. A later release store publishes them, whichever the kind.
    ///
    /// # Safety
    /// As for [`ptr::copy_nonoverlapping`].
    #[inline]
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, len: usize) {
        #[cfg(test)]
        crate::engine::model::shadow::note_copy(from, to);
        if len <= SHORT {
            // SAFETY: the caller's promise.
            return unsafe { copy_short(from, to, len) };
        }
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the caller's promise.
        if len >= x86::LONG && unsafe { x86::copy_long(from, to, len, self) } {
            return self.fence();
        }
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(from, to, len) }
    }

    /// Orders this thread's copies before its later stores.
    #[inline]
    pub(super) fn fence(self) {
        #[cfg(target_arch = "x86_64")]
        if self == Self::Streaming {
            // SAFETY: every x86-64 has it.
            unsafe { std::arch::x86_64::_mm_sfence() };
        }
    }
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
    /// Copies the runs. [`Stores::fence`] has to follow before anyone else reads them.
    #[inline(always)]
    pub(super) unsafe fn perform(self, stores: Stores) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.count, self.len) {
                (1, ..=SHORT) => copy_short(self.from.start, self.to.start, self.len),
                _ => self.perform_in_a_loop(stores),
            }
        }
    }

    #[inline(never)]
    unsafe fn perform_in_a_loop(self, stores: Stores) {
        // SAFETY: the caller's promise.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if self.len > SHORT && x86::copy_runs(self, stores) {
                return;
            }
            #[cfg(not(target_arch = "x86_64"))]
            let _ = stores;
            self.perform_portably();
        }
    }

    /// A length that is known outside the loop turns a call to `memcpy` into one or two moves.
    pub(super) unsafe fn perform_portably(self) {
        let len = self.len;
        let pairs = (0..self.count).map(|index| (self.from.at(index), self.to.at(index)));
        // SAFETY: the caller's promise, run by run.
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
    // SAFETY: the caller's promise.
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
    // SAFETY: both parts lie within the caller's `len` bytes.
    unsafe {
        copy_bytes::<N>(from, to);
        copy_bytes::<N>(from.add(len - N), to.add(len - N));
    }
}

#[inline(always)]
pub(super) unsafe fn copy_bytes<const N: usize>(from: *const u8, to: *mut u8) {
    // SAFETY: the caller has `N` bytes at each, which may be padding.
    unsafe { *to.cast::<MaybeUninit<[u8; N]>>() = *from.cast() }
}
