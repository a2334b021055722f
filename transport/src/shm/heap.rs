//! Memory that the peers on this machine can map.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, OnceLock};

use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode};
use rustix::process::{self, Resource};
use sidestep_util::{CheckedFd, ForkCheck, StdioGuard, lock};

use super::extent::Extent;
use super::free_list::FreeList;
use super::liveness;
use crate::mapped::Mapped;
use crate::{Error, Key, Result};

pub(super) const FIRST_EXTENT: u64 = 16 << 20;
/// From the third, each is at least twice what the last had to be, so these outlast any machine's memory.
const MAX_EXTENTS: usize = 32;
/// Older kernels undo a whole `fallocate` at any signal, so a long one never ends under a
/// profiler's timer. This much fits between two ticks.
const RESERVED_AT_ONCE: usize = 256 << 10;

/// An allocator of whole pages over one anonymous file.
///
/// The file grows by extents, and an extent stays mapped at its address for good. A peer's
/// mapping therefore cannot go stale, and an allocation costs no descriptor or mapping. Freed
/// pages go back to the kernel. The file has no name, so nothing outlives its last user.
pub struct Heap {
    file: CheckedFd,
    lock_mapping: Option<Mapped>,
    fork: ForkCheck,
    /// Under strict overcommit, touching a page that the kernel cannot back is a SIGBUS.
    reserve_pages: bool,
    extents: [OnceLock<(Mapped, Key)>; MAX_EXTENTS],
    allocator: Mutex<Allocator>,
}

#[derive(Default)]
struct Allocator {
    file_len: u64,
    /// Per extent, as neighbours in address need not be neighbours in the file.
    free: Vec<(u64, FreeList)>,
    allocations: BTreeMap<usize, Allocation>,
}

#[derive(Clone, Copy)]
struct Allocation {
    extent: usize,
    file_offset: u64,
    len: usize,
}

impl Heap {
    pub fn new() -> Result<Self> {
        let _guard = StdioGuard::hold();
        let file = fs::memfd_create("sidestep", MemfdFlags::CLOEXEC);
        let file = (file.map_err(io::Error::from).and_then(CheckedFd::new))
            .map_err(Error::during("create shared memory"))?;
        let lock_mapping = file.get().and_then(|file| {
            fs::fchmod(file, Mode::RUSR | Mode::WUSR)?;
            liveness::lock(file.as_fd())
        });
        let overcommit = std::fs::read("/proc/sys/vm/overcommit_memory");
        Ok(Self {
            lock_mapping: lock_mapping.map_err(Error::during("lock shared memory"))?,
            file,
            fork: ForkCheck::new(),
            reserve_pages: overcommit.is_ok_and(|mode| mode.starts_with(b"2")),
            extents: [const { OnceLock::new() }; MAX_EXTENTS],
            allocator: Mutex::default(),
        })
    }

    /// At least `len` zeroed bytes, starting on a page.
    pub fn allocate(&self, len: usize) -> Result<NonNull<u8>> {
        if self.is_inherited() {
            return Err(Error::Unavailable("a forked child cannot allocate shared memory".into()));
        }
        if len > machine_memory() {
            return Err(Error::Unavailable(format!(
                "{len} bytes of shared memory are more than this machine has"
            )));
        }
        let len = len.max(1).next_multiple_of(rustix::param::page_size());
        let mut allocator = lock(&self.allocator);
        let (start, allocation) = loop {
            match self.take(&mut allocator, len) {
                Some(found) => break found,
                None => self.grow(&mut allocator, len)?,
            }
        };
        allocator.allocations.insert(start, allocation);
        drop(allocator);

        let start = ptr::with_exposed_provenance_mut(start);
        if self.reserve_pages
            && let Err(cause) = self.reserve(allocation)
        {
            // SAFETY: nobody else has seen the allocation.
            unsafe { self.release(start) };
            return Err(Error::during("reserve shared memory (vm.overcommit_memory is 2)")(cause));
        }
        Ok(NonNull::new(start).expect("the kernel maps nothing at address 0"))
    }

    /// Frees the allocation that starts at `start`, and says whether there was one.
    ///
    /// # Safety
    /// Nothing may use that allocation any more, here or in a peer.
    pub unsafe fn release(&self, start: *mut u8) -> bool {
        if self.key(start, 1).is_none() {
            return false;
        }
        // A forked child shares its parent's pages, and may have inherited the lock held.
        if self.is_inherited() {
            return true;
        }
        let Some(allocation) = lock(&self.allocator).allocations.remove(&start.addr()) else {
            return false;
        };
        // A host MPI may have cached a registration of these pages. It cannot see a hole being
        // punched, but it hooks libc's `madvise`. If that fails, the pages must stay.
        // SAFETY: the allocation is mapped and unused.
        let is_announced =
            unsafe { libc::madvise(start.cast(), allocation.len, libc::MADV_DONTNEED) } == 0;
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if !is_announced || self.fallocate(punch, allocation).is_err() {
            // SAFETY: the allocation is mapped and unused.
            unsafe { start.write_bytes(0, allocation.len) };
        }
        lock(&self.allocator).free[allocation.extent]
            .1
            .give(start.addr()..start.addr() + allocation.len);
        true
    }

    /// The key by which peers map these bytes, if they lie in the heap. It takes no lock.
    #[inline]
    pub fn key(&self, start: *const u8, len: usize) -> Option<&Key> {
        self.extents.iter().map_while(OnceLock::get).find_map(|(mapped, key)| {
            let offset = start.addr().wrapping_sub(mapped.start);
            (offset < mapped.len && len <= mapped.len - offset).then_some(key)
        })
    }

    /// The start and length of the live allocation that holds these bytes.
    pub fn allocation_around(&self, start: *const u8, len: usize) -> Option<(NonNull<u8>, usize)> {
        self.key(start, len)?;
        let allocator = lock(&self.allocator);
        let (&first, allocation) = allocator.allocations.range(..=start.addr()).next_back()?;
        let first_byte = NonNull::new(ptr::with_exposed_provenance_mut(first))?;
        (start.addr() + len <= first + allocation.len).then_some((first_byte, allocation.len))
    }

    /// Whether this process is a fork of the one that made the heap.
    pub fn is_inherited(&self) -> bool {
        self.fork.is_child()
    }

    pub(super) fn file(&self) -> io::Result<&OwnedFd> {
        self.file.get()
    }

    fn reserve(&self, pages: Allocation) -> io::Result<()> {
        (0..pages.len).step_by(RESERVED_AT_ONCE).try_for_each(|done| {
            let file_offset = pages.file_offset + done as u64;
            let len = RESERVED_AT_ONCE.min(pages.len - done);
            self.fallocate(FallocateFlags::empty(), Allocation { file_offset, len, ..pages })
        })
    }

    fn fallocate(&self, mode: FallocateFlags, pages: Allocation) -> io::Result<()> {
        let (file, len) = (self.file()?, pages.len as u64);
        Ok(rustix::io::retry_on_intr(|| fs::fallocate(file, mode, pages.file_offset, len))?)
    }

    fn take(&self, allocator: &mut Allocator, len: usize) -> Option<(usize, Allocation)> {
        allocator.free.iter_mut().enumerate().find_map(|(extent, (extent_offset, free))| {
            let start = free.take(len)?;
            let file_offset = *extent_offset + (start - self.extents[extent].get()?.0.start) as u64;
            Some((start, Allocation { extent, file_offset, len }))
        })
    }

    fn grow(&self, allocator: &mut Allocator, needed: usize) -> Result<()> {
        // Growing a file past this limit would end the process with SIGXFSZ.
        let limit = process::getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let page = rustix::param::page_size() as u64;
        let room = limit.saturating_sub(allocator.file_len) / page * page;
        let usual = FIRST_EXTENT << allocator.free.len().saturating_sub(1);
        let len = (needed as u64).max(usual).min(room) as usize;
        let Some(slot) = self.extents.get(allocator.free.len()).filter(|_| len >= needed) else {
            return Err(Error::Unavailable(format!(
                "{needed} more bytes of shared memory would pass the file size limit of \
                 {limit} bytes; raise it with `ulimit -f unlimited`"
            )));
        };
        let file_offset = allocator.file_len;
        let file = self.file().map_err(Error::during("grow shared memory"))?;
        rustix::io::retry_on_intr(|| fs::ftruncate(file, file_offset + len as u64))
            .map_err(Error::during("grow shared memory"))?;
        let mapped = Mapped::shared(file.as_fd(), file_offset, len)?;
        let mut free = FreeList::default();
        free.give(mapped.start..mapped.start + len);
        let key = Extent { owner_address: mapped.start as u64, file_offset, len }.to_key();
        slot.get_or_init(|| (mapped, key));
        allocator.free.push((file_offset, free));
        allocator.file_len += len as u64;
        Ok(())
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // A forked child lacks that mapping, and may have another in its place.
        if self.is_inherited() {
            std::mem::forget(self.lock_mapping.take());
        }
    }
}

/// A sparse file would grant any size, and leave the refusal to the out-of-memory killer.
fn machine_memory() -> usize {
    let machine = rustix::system::sysinfo();
    (machine.totalram as usize + machine.totalswap as usize) * machine.mem_unit as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_pages_go_back_and_return_zeroed() {
        let heap = Heap::new().unwrap();
        let first = heap.allocate(1 << 20).unwrap().as_ptr();
        // SAFETY: the bytes were just allocated, and are not used after their release.
        unsafe {
            first.write_bytes(7, 1 << 20);
            assert!(!heap.release(first.add(8)));
            assert!(heap.release(first));
            assert!(!heap.release(first));
        }
        assert_eq!(fs::fstat(heap.file().unwrap()).unwrap().st_blocks, 0);
        let second = heap.allocate(1 << 20).unwrap().as_ptr();
        assert_eq!(second, first);
        // SAFETY: the bytes were just allocated.
        assert!(unsafe { std::slice::from_raw_parts(second, 1 << 20) }.iter().all(|&b| b == 0));
    }

    #[test]
    fn strict_overcommit_reserves_every_page() {
        let mut heap = Heap::new().unwrap();
        heap.reserve_pages = true;
        let len = 9 * RESERVED_AT_ONCE + rustix::param::page_size();
        heap.allocate(len).unwrap();
        assert!(fs::fstat(heap.file().unwrap()).unwrap().st_blocks as usize * 512 >= len);
    }

    #[test]
    fn only_its_own_memory_has_a_key() {
        let heap = Heap::new().unwrap();
        let len = 3 * FIRST_EXTENT as usize;
        let large = heap.allocate(len).unwrap();
        assert!(heap.key(large.as_ptr(), len).is_some());
        assert!(heap.key(large.as_ptr(), len + 1).is_none());
        assert!(heap.key([0u8; 8].as_ptr(), 8).is_none());
        assert_eq!(heap.allocation_around(large.as_ptr().wrapping_add(9), 9), Some((large, len)));
    }

    #[test]
    fn an_impossible_size_is_refused() {
        let error = Heap::new().unwrap().allocate(usize::MAX).unwrap_err();
        assert!(error.to_string().contains("more than this machine has"), "{error}");
    }
}
