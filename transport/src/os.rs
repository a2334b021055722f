//! Small services of the operating system that several transports need.

use std::mem::MaybeUninit;
use std::ptr;
use std::thread::{self, JoinHandle};

use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Error, Result};

/// A number that no other process will draw or guess.
pub(crate) fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    // Up to 256 bytes come whole.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(Error::during("draw a random number"))?;
    Ok(u128::from_ne_bytes(bytes))
}

/// Starts a thread that leaves every signal to the application's threads.
pub fn spawn_without_signals(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are written before they are read. The new thread inherits the mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = thread::Builder::new().name(name.into()).spawn(work);
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread.map_err(Error::during("start a thread"))
}
