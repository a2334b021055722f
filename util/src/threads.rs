//! Threads that take none of the program's signals, and inherit none of its floating-point traps.

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::{io, ptr};

use crate::signals::Blocked;

/// Room for a `fenv_t`, which takes 32 bytes on x86-64 and 8 on AArch64.
pub(crate) type FloatEnvironment = [u64; 8];

const FE_DFL_ENV: *const FloatEnvironment = ptr::without_provenance(usize::MAX);

#[link(name = "m")]
unsafe extern "C" {
    fn fegetenv(environment: *mut FloatEnvironment) -> c_int;
    pub(crate) fn fesetenv(environment: *const FloatEnvironment) -> c_int;
}

/// Until it is dropped, this thread takes no signal and has the default floating-point
/// environment. Threads that start meanwhile, a library's too, stay so.
#[must_use]
pub struct SpawnGuard {
    before: FloatEnvironment,
    _blocked: Blocked,
}

impl SpawnGuard {
    pub fn enter() -> Self {
        let (_blocked, mut before) = (Blocked::all(), FloatEnvironment::default());
        // SAFETY: `before` has room, and Rust code assumes the default environment.
        unsafe {
            fegetenv(&mut before);
            fesetenv(FE_DFL_ENV);
        }
        Self { before, _blocked }
    }
}

impl Drop for SpawnGuard {
    fn drop(&mut self) {
        // SAFETY: `fegetenv` filled it on this thread.
        unsafe { fesetenv(&self.before) };
    }
}

/// Starts a thread under a [`SpawnGuard`].
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let _spawning = SpawnGuard::enter();
    Builder::new().name(name.into()).spawn(work)
}

/// For a mutex under which no update can be left half done, so that poison means nothing.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Asks that this thread get its core as soon as it wakes, for a short turn. Linux heeds that from 6.12.
pub fn prefer_short_turns() {
    const SIZE: usize = size_of::<libc::sched_attr>();
    // SAFETY: zeros are valid, and both calls are given the structure with its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn a_thread_inherits_neither_signals_nor_flags() {
        unsafe extern "C" {
            safe fn fetestexcept(flags: c_int) -> c_int;
        }
        let state = || {
            let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
            let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
            (u64::from_str_radix(mask, 16).unwrap().count_ones(), fetestexcept(-1))
        };
        black_box(black_box(1.0) / black_box(0.0));
        let before = state();
        assert_ne!(before.1, 0);
        // All but SIGKILL, SIGSTOP and glibc's own two.
        assert_eq!(spawn("test", state).unwrap().join().unwrap(), (60, 0));
        assert_eq!(state(), before);
    }
}
