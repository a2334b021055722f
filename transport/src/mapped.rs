//! Mappings that this crate owns.

use std::os::fd::BorrowedFd;
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Error, Result};

/// A mapping, undone on drop.
pub(crate) struct Mapped {
    pub start: usize,
    pub len: usize,
}

impl Mapped {
    pub(crate) fn shared(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no mapping is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset) }
                .map_err(Error::during("map shared memory (see `ulimit -v`)"))?;
        // A core dump would fill every hole of the extent. Without the advice it is only larger.
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(start, len, Advice::LinuxDontDump) };
        Ok(Self { start: start.expose_provenance(), len })
    }

    /// Zeroed pages of this process alone.
    pub(crate) fn private(len: usize, access: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so no mapping is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }?;
        Ok(Self { start: start.expose_provenance(), len })
    }

    pub(crate) fn as_ptr<T>(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.start)
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // Through libc, where a host MPI's registration cache has its hooks.
        // SAFETY: the range is this value's own mapping, and its users are gone.
        unsafe { libc::munmap(self.as_ptr(), self.len) };
    }
}
