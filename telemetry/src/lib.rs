//! Events in the shape of NCCL's profiler, and their sinks. None of this is stable.
//!
//! A [`Recorder`] is told what one rank does in one [`Communicator`]. It calls hosted NCCL
//! plugins inline, and queues each finished operation for Sidestep's own sinks: OpenTelemetry and
//! a timeline. Those run on threads that exist only if one of them is on.

pub mod abi;
mod communicator;
mod event;
mod host;
mod otel;
mod recorder;
pub mod runs;
mod sinks;
mod variables;

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError};

pub use communicator::{Collective, Communicator, Ticket};
pub use event::{Function, Identity, Mark, Operation, Shape, Side, Time};
pub use recorder::{Recorder, Segment, Transfer};
pub use sidestep_util::warn;
pub use sinks::{Queue, TimelineFile, flush};

/// Ends each hosted plugin's last communicator, and flushes the sinks. It also runs at exit.
pub fn finish() {
    if !is_forked() {
        host::finish();
        flush();
    }
}

static OWNER: OnceLock<u32> = OnceLock::new();

/// Whether the threads and the plugin's state are a parent's.
fn is_forked() -> bool {
    OWNER.get().is_some_and(|&owner| owner != std::process::id())
}

fn finish_at_exit() {
    extern "C" fn on_exit() {
        // The exiting thread has lost its thread-locals by now, and plugins use theirs.
        if !is_forked()
            && let Ok(thread) = sidestep_util::spawn("sidestep-finish", finish)
        {
            let _ = thread.join();
        }
    }
    OWNER.get_or_init(|| {
        // SAFETY: the handler takes no arguments, and the libraries that hold it never unload.
        unsafe { libc::atexit(on_exit) };
        std::process::id()
    });
}

fn warn_once(once: &Once, message: impl Display) {
    once.call_once(|| warn(message));
}

/// This machine's name.
pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// No update under this crate's locks can be left half done, so poison means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
