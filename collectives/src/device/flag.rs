//! The word by which a rank's stream tells its peers how far it has come.
//!
//! It is in shared host memory, so that a CPU can release the streams that wait for a dead rank.
//! It only ever rises: a slow peer may look at it after its team has gone, so its page is never
//! freed, and the next team counts on from there.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{self, MremapFlags};
use rustix::param::page_size;
use sidestep_gpu::Device;
use sidestep_gpu::raw::Pinned;

use crate::{Context, Result};

/// Above every step: the rank will write no more, to its flag or to a peer's memory.
const GONE: u64 = 1 << 62;
/// The word that streams write and wait for.
const LATEST: usize = 0;
/// Its value at the first release. A dying rank's GPU may still write a step, but by then the
/// released streams have gone on without that step's data.
const FINAL: usize = 1;

/// One rank's flag, as this rank's CPU and GPU see it.
pub(super) struct Flag {
    pinned: Pinned,
    page: Alias,
}

impl Flag {
    /// # Safety
    /// `page` is a mapped page of some rank's heap, and holds nothing but that rank's flag.
    pub(super) unsafe fn open(device: &Device, page: *mut u8) -> Result<Self> {
        // SAFETY: with an old length of zero, the old mapping stays as it is.
        let alias = unsafe { mm::mremap(page.cast(), 0, page_size(), MremapFlags::MAYMOVE) };
        let page = Alias(alias.map_err(|cause| {
            sidestep_transport::Error::Unavailable(format!("cannot map a GPU flag: {cause}"))
        })?);
        // SAFETY: the alias outlives the pin, and a team is dropped only after its last call.
        Ok(Self { pinned: unsafe { Pinned::new(device, page.0.cast(), page_size()) }?, page })
    }

    /// Where the GPU finds it.
    pub(super) fn address(&self) -> u64 {
        self.pinned.address()
    }

    /// The last step that it was set to, or had been when it was first released.
    pub(super) fn step(&self) -> u64 {
        let latest = self.word(LATEST).load(Ordering::SeqCst);
        match self.word(FINAL).load(Ordering::SeqCst) {
            0 => latest,
            last => last & !GONE,
        }
    }

    pub(super) fn is_gone(&self) -> bool {
        self.word(FINAL).load(Ordering::SeqCst) != 0
    }

    /// Ends every wait for it.
    pub(super) fn release(&self) {
        let last = self.step() | GONE;
        let _ = self.word(FINAL).compare_exchange(0, last, Ordering::SeqCst, Ordering::SeqCst);
        self.word(LATEST).fetch_or(GONE, Ordering::SeqCst);
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: the page is mapped, and its words are only accessed whole.
        unsafe { AtomicU64::from_ptr(self.page.0.cast::<u64>().add(index)) }
    }
}

/// A second mapping of a shared page. CUDA pins an address once, and threads share addresses.
struct Alias(*mut c_void);

// SAFETY: it is only a mapping.
unsafe impl Send for Alias {}
// SAFETY: as for `Send`.
unsafe impl Sync for Alias {}

impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours alone.
        let _ = unsafe { mm::munmap(self.0, page_size()) };
    }
}

/// This rank's flag.
pub(super) struct OwnFlag {
    pub flag: Flag,
    /// Its page in the heap.
    pub page: usize,
    context: Context,
}

impl OwnFlag {
    pub(super) fn new(context: &Context, device: &Device) -> Result<Self> {
        let page = match context.spare_flags().pop() {
            Some(page) => page,
            None => context.registry().allocate(page_size())?.as_ptr().expose_provenance(),
        };
        // SAFETY: it is a page of the heap that is never used for anything else.
        let flag = unsafe { Flag::open(device, ptr::with_exposed_provenance_mut(page)) };
        let flag = flag.inspect_err(|_| context.spare_flags().push(page))?;
        Ok(Self { flag, page, context: context.clone() })
    }
}

impl Drop for OwnFlag {
    fn drop(&mut self) {
        if !self.flag.is_gone() {
            self.context.spare_flags().push(self.page);
        }
    }
}
