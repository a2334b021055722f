//! Linux's `userfaultfd`, used only to hear of changes to mappings. No page is ever protected, so
//! no fault waits for it.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::{fs, io, ptr};

use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use sidestep_util::{CheckedFd, StdioGuard};

const UFFDIO: u8 = 0xaa;
const UFFDIO_API: Opcode = opcode::read_write::<[u64; 3]>(UFFDIO, 0x3f);
const UFFDIO_REGISTER: Opcode = opcode::read_write::<[u64; 4]>(UFFDIO, 0);
const UFFDIO_UNREGISTER: Opcode = opcode::read::<[u64; 2]>(UFFDIO, 1);
const UFFDIO_CONTINUE: Opcode = opcode::read_write::<[u64; 4]>(UFFDIO, 7);
const UFFD_API: u64 = 0xaa;
const UFFD_USER_MODE_ONLY: i32 = 1;
const UFFDIO_REGISTER_MODE_WP: u64 = 1 << 1;
const UFFD_FEATURE_EVENT_REMAP: u64 = 1 << 2;
const UFFD_FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const UFFD_FEATURE_EVENT_UNMAP: u64 = 1 << 6;
/// Unused, but it came in Linux 5.19, from which a pinned page is never copied on write. Pending
/// events have been counted since 5.15, and before that one could hide another.
const UFFD_FEATURE_WP_HUGETLBFS_SHMEM: u64 = 1 << 12;
const UFFD_EVENT_REMAP: u8 = 0x14;
const UFFD_EVENT_REMOVE: u8 = 0x15;
const UFFD_EVENT_UNMAP: u8 = 0x16;
pub(super) const MADV_GUARD_INSTALL: i32 = 102;

pub(super) struct Userfaultfd(CheckedFd);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    /// The pages lie in one mapping that this or another watches, and every event has been read.
    Watched,
    Unwatched,
    /// An event, perhaps for other pages, is yet to be read.
    Pending,
}

pub(super) enum Event {
    Unmapped(Range<usize>),
    /// From the first range to the second.
    Moved(Range<usize>, Range<usize>),
    Discarding(Range<usize>),
}

/// Whether `MADV_GUARD_INSTALL` exists. It discards pinned pages with no event, and once the guard
/// is removed nothing that an unprivileged process can read tells the new pages from the old.
pub(super) fn has_guard_pages() -> bool {
    // SAFETY: with no length, the kernel only checks that it knows the advice.
    let status = unsafe { libc::madvise(ptr::null_mut(), 0, MADV_GUARD_INSTALL) };
    status == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EINVAL)
}

impl Userfaultfd {
    /// Tries it on `scratch`, a private anonymous mapping.
    pub(super) fn open(scratch: &Range<usize>) -> io::Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY;
        let _guard = StdioGuard::hold();
        // SAFETY: it never fills or protects a page.
        let file = unsafe { userfaultfd(UserfaultfdFlags::from_bits_retain(flags as _)) }?;
        let this = Self(CheckedFd::<OwnedFd>::new(file)?);
        let features = UFFD_FEATURE_EVENT_REMAP
            | UFFD_FEATURE_EVENT_REMOVE
            | UFFD_FEATURE_EVENT_UNMAP
            | UFFD_FEATURE_WP_HUGETLBFS_SHMEM;
        this.control::<UFFDIO_API, 3>([UFFD_API, features, 0])?;
        this.register(scratch)?;
        let during = this.status(scratch);
        this.unregister(scratch)?;
        if (during, this.status(scratch)) != (Status::Watched, Status::Unwatched) {
            return Err(io::Error::other("it does not tell which mappings it watches"));
        }
        Ok(this)
    }

    pub(super) fn as_raw_fd(&self) -> io::Result<RawFd> {
        Ok(self.0.get()?.as_raw_fd())
    }

    /// Whether the process has another one.
    pub(super) fn has_rival(&self) -> io::Result<bool> {
        let (own, _guard) = (self.as_raw_fd()?.to_string(), StdioGuard::hold());
        let mut files = fs::read_dir("/proc/thread-self/fd")?.flatten();
        Ok(files.any(|file| {
            file.file_name() != *own
                && fs::read_link(file.path())
                    .is_ok_and(|it| it.as_os_str() == "anon_inode:[userfaultfd]")
        }))
    }

    /// From now on a thread that changes `pages` sleeps until its event is read.
    pub(super) fn register(&self, pages: &Range<usize>) -> io::Result<()> {
        let (start, len) = (pages.start as u64, pages.len() as u64);
        self.control::<UFFDIO_REGISTER, 4>([start, len, UFFDIO_REGISTER_MODE_WP, 0])
    }

    pub(super) fn unregister(&self, pages: &Range<usize>) -> io::Result<()> {
        self.control::<UFFDIO_UNREGISTER, 2>([pages.start as u64, pages.len() as u64])
    }

    /// Anonymous memory refuses `UFFDIO_CONTINUE`, but only after the checks that we are after.
    /// `UFFDIO_WRITEPROTECT` makes them too, and then rewrites every page's entry.
    pub(super) fn status(&self, pages: &Range<usize>) -> Status {
        let outcome =
            self.control::<UFFDIO_CONTINUE, 4>([pages.start as u64, pages.len() as u64, 0, 0]);
        match outcome.err().as_ref().and_then(Errno::from_io_error) {
            Some(Errno::INVAL) => Status::Watched,
            Some(Errno::AGAIN) => Status::Pending,
            _ => Status::Unwatched,
        }
    }

    fn control<const CODE: Opcode, const WORDS: usize>(
        &self,
        mut argument: [u64; WORDS],
    ) -> io::Result<()> {
        // SAFETY: each code's structure is that many 64-bit words, and none changes memory's content.
        Ok(unsafe { ioctl(self.0.get()?.as_fd(), Updater::<CODE, _>::new(&mut argument)) }?)
    }
}

/// Sleeps until there is an event. This and [`read`] bypass libc's wrappers, which a profiler may
/// have replaced with its own that allocate.
pub(super) fn wait(file: BorrowedFd<'_>) {
    let mut wanted = libc::pollfd { fd: file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: there is one entry, and neither a time-out nor a signal mask.
    unsafe { libc::syscall(libc::SYS_ppoll, &raw mut wanted, 1usize, 0usize, 0usize, 0usize) };
}

pub(super) fn read(file: BorrowedFd<'_>) -> Option<Event> {
    let mut message = [0u64; 4];
    rustix::io::read(file, bytemuck::bytes_of_mut(&mut message)).ok()?;
    let [_, first, second, len] = message.map(|word| word as usize);
    match message[0].to_ne_bytes()[0] {
        UFFD_EVENT_UNMAP => Some(Event::Unmapped(first..second)),
        UFFD_EVENT_REMAP => Some(Event::Moved(first..first + len, second..second + len)),
        UFFD_EVENT_REMOVE => Some(Event::Discarding(first..second)),
        _ => None,
    }
}
