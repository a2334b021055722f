//! The copy loops.

use std::ptr;

use super::layout::Strip;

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
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the caller's promise.
        if len >= LONG && unsafe { self.copy_long(from, to, len) } {
            return;
        }
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(from, to, len) }
    }
}

/// From here on, `memcpy` is not always the fastest way.
#[cfg(target_arch = "x86_64")]
const LONG: usize = 4096;

#[cfg(target_arch = "x86_64")]
impl Stores {
    /// Says whether this processor has a better way than `memcpy`.
    #[inline(never)]
    unsafe fn copy_long(self, from: *const u8, to: *mut u8, len: usize) -> bool {
        // SAFETY: the caller's promise, and each way's instructions are there.
        unsafe {
            match self {
                Self::Streaming if is_x86_feature_detected!("avx") => stream(from, to, len),
                // Unlike vector stores, this takes whole lines without first reading them from
                // the peer's cache. glibc gives it up at sizes where that still pays.
                Self::Cached if len >= 32 << 10 && is_x86_feature_detected!("ermsb") => {
                    std::arch::asm!(
                        "rep movsb",
                        inout("rsi") from => _, inout("rdi") to => _, inout("rcx") len => _,
                        options(nostack, preserves_flags),
                    );
                }
                _ => return false,
            }
        }
        true
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    const LINE: usize = 64;

    let head = to.addr().wrapping_neg() % LINE;
    let tail = len - (len - head) % LINE;
    // SAFETY: every access is below `len`, and the streaming stores start on a line of `to`.
    unsafe {
        ptr::copy_nonoverlapping(from, to, head);
        for at in (head..tail).step_by(LINE) {
            let low = _mm256_loadu_si256(from.add(at).cast());
            let high = _mm256_loadu_si256(from.add(at + 32).cast());
            _mm256_stream_si256(to.add(at).cast(), low);
            _mm256_stream_si256(to.add(at + 32).cast(), high);
        }
        // Streaming stores are outside x86's store order.
        _mm_sfence();
        ptr::copy_nonoverlapping(from.add(tail), to.add(tail), len - tail);
    }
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

/// `count` runs at `start`, `stride` apart.
#[derive(Clone, Copy)]
pub(super) struct Runs {
    start: *mut u8,
    stride: isize,
}

impl Runs {
    pub(super) fn of(strip: Strip) -> Self {
        Self { start: ptr::with_exposed_provenance_mut(strip.start as usize), stride: strip.stride }
    }

    pub(super) fn packed(start: *mut u8, len: usize) -> Self {
        Self { start, stride: len as isize }
    }
}

/// Copies as many runs as `strip` has, of its length.
///
/// # Safety
/// The runs of `from` must be readable, those of `to` writable, and the two disjoint.
#[inline]
pub(super) unsafe fn copy_runs(from: Runs, to: Runs, strip: Strip, stores: Stores) {
    let pairs = (0..strip.count as isize).map(|index| {
        let at = |runs: Runs| runs.start.wrapping_offset(index.wrapping_mul(runs.stride));
        (at(from).cast_const(), at(to))
    });
    // SAFETY: the caller's promise, run by run.
    unsafe {
        // A constant length turns a call to memcpy into one or two moves.
        match strip.len {
            4 => pairs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 4)),
            8 => pairs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 8)),
            16 => pairs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 16)),
            32 => pairs.for_each(|(from, to)| ptr::copy_nonoverlapping(from, to, 32)),
            len => pairs.for_each(|(from, to)| stores.copy(from, to, len)),
        }
    }
}
