//! One mapped extent of a heap's file, and the key that describes it.

use std::os::fd::BorrowedFd;
use std::ptr;

use bytes::Buf;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::{Error, Key, Result};

/// A part of a heap's file, and where its owner has it. Neither ever changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Extent {
    pub owner_address: u64,
    pub file_offset: u64,
    pub len: usize,
}

impl Extent {
    pub(super) fn to_key(self) -> Key {
        let words = [self.owner_address, self.file_offset, self.len as u64].map(u64::to_le_bytes);
        Key::new(words.as_flattened()).expect("three words fit a key")
    }

    pub(super) fn from_key(key: &Key) -> Result<Self> {
        let mut bytes = key.as_bytes();
        if bytes.len() != 3 * size_of::<u64>() {
            return Err(Error::Malformed("shared-memory key"));
        }
        Ok(Self {
            owner_address: bytes.get_u64_le(),
            file_offset: bytes.get_u64_le(),
            len: bytes.get_u64_le() as usize,
        })
    }
}

/// A shared mapping, undone on drop.
pub(super) struct Mapped {
    pub start: usize,
    pub len: usize,
}

impl Mapped {
    pub(super) fn new(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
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
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // Through libc, where a host MPI's registration cache has its hooks.
        // SAFETY: the range is this value's own mapping, and its users are gone.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.start), self.len) };
    }
}
