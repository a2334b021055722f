//! Locks on a heap's file that tell peers whether its owner lives, and who it is.
//!
//! Unlike a pidfd they cost no second descriptor, and work on the 4.18 kernels that clusters still
//! run. A forked child has neither lock.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{io, ptr};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::Pid;

use crate::mapped::Mapped;

/// The byte under a POSIX lock, which names its holder but goes if the program closes our descriptor.
const PID_LOCK: libc::off_t = 0;
/// The byte under a lock that only a mapping holds, and so lasts as long as the address space.
const MAPPING_LOCK: libc::off_t = 1;

/// Takes both locks, and gives the mapping that holds the second. That one needs `/proc`.
pub(super) fn lock(file: BorrowedFd<'_>) -> io::Result<Option<Mapped>> {
    // First, as closing its descriptor would drop the other lock.
    let lock_mapping = lock_by_mapping(file).ok();
    control(file, libc::F_SETLK, libc::F_RDLCK, (PID_LOCK, 1))?;
    Ok(lock_mapping)
}

fn lock_by_mapping(file: BorrowedFd<'_>) -> io::Result<Mapped> {
    // Peers share the first open file description, so a lock on that would outlive this process.
    let own = sidestep_util::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    control(own.as_fd(), libc::F_OFD_SETLK, libc::F_RDLCK, (MAPPING_LOCK, 1))?;
    let len = rustix::param::page_size();
    // SAFETY: the kernel picks the address, and nothing touches the page.
    unsafe {
        let start = mm::mmap(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE, own, 0)?;
        let lock_mapping = Mapped { start: start.expose_provenance(), len };
        mm::madvise(start, len, Advice::LinuxDontFork)?;
        Ok(lock_mapping)
    }
}

pub(super) fn has_ended(file: BorrowedFd<'_>) -> bool {
    control(file, libc::F_GETLK, libc::F_WRLCK, (PID_LOCK, 2)).is_ok_and(|lock| !is_held(&lock))
}

/// The owner's pid in this process's namespace, if it has one there.
pub(super) fn owner(file: BorrowedFd<'_>) -> Option<Pid> {
    let lock = control(file, libc::F_GETLK, libc::F_WRLCK, (PID_LOCK, 1)).ok().filter(is_held)?;
    Pid::from_raw(lock.l_pid.max(0))
}

fn control(
    file: BorrowedFd<'_>,
    command: c_int,
    kind: c_int,
    bytes: (libc::off_t, libc::off_t),
) -> io::Result<libc::flock> {
    // SAFETY: all zeros is a valid `flock`.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, (lock.l_start, lock.l_len)) = (kind as _, bytes);
    // SAFETY: each of the commands takes a `flock`, and the descriptor is open.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
    if status == 0 { Ok(lock) } else { Err(io::Error::last_os_error()) }
}

fn is_held(lock: &libc::flock) -> bool {
    lock.l_type != libc::F_UNLCK as libc::c_short
}
