//! The choice among the copy loops.

use std::ptr;

use super::strip::{SHORT, Transfer, copy_short};
#[cfg(target_arch = "x86_64")]
use super::x86;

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
            // SAFETY: both have `len` bytes, which are few enough.
            return unsafe { copy_short(from, to, len) };
        }
        #[cfg(target_arch = "x86_64")]
        // SAFETY: both have `len` bytes, which are enough.
        if len >= x86::LONG && unsafe { x86::copy_long(from, to, len, self == Self::Streaming) } {
            return self.fence();
        }
        // SAFETY: both have `len` bytes, and do not overlap.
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

impl Transfer {
    /// Copies the runs. [`Stores::fence`] has to follow before anyone else reads them.
    #[inline(always)]
    pub(super) unsafe fn perform(self, stores: Stores) {
        // SAFETY: the runs may be copied, and a short one starts at `start`.
        unsafe {
            match (self.count, self.len) {
                (1, ..=SHORT) => copy_short(self.from.start, self.to.start, self.len),
                _ => self.perform_in_a_loop(stores),
            }
        }
    }

    #[inline(never)]
    unsafe fn perform_in_a_loop(self, stores: Stores) {
        // SAFETY: the runs may be copied, and only those longer than a line go to the x86 loops.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            if self.len > SHORT && x86::copy_runs(self, stores == Stores::Streaming) {
                return;
            }
            #[cfg(not(target_arch = "x86_64"))]
            let _ = stores;
            self.perform_portably();
        }
    }
}
