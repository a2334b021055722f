//! Starts, wakes and stops the progress thread, which a process's teams share.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use sidestep_transport::{shm::is_filtered, spawn_without_signals};
use sidestep_util::{lock, prefer_short_turns, warn};

/// A request has been started since the thread last asked.
const NEWS: u8 = 1;
/// The next one is to wake it.
const LISTENING: u8 = 2;

thread_local! {
    /// Tells which progress thread this is. `thread::current` would leak on a C program's threads.
    static SERVED: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
pub(super) struct ProgressThread {
    signals: AtomicU8,
    is_stopping: AtomicBool,
    /// `None` if it could not be started.
    thread: OnceLock<Option<Thread>>,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl ProgressThread {
    /// Starts the thread, once, with the work that `serve` gives. Says whether there is one.
    #[inline]
    pub(super) fn start<F: FnOnce() + Send + 'static>(&self, serve: impl FnOnce() -> F) -> bool {
        let spawn = || {
            let mut handle = lock(&self.handle);
            let (address, serve) = (ptr::from_ref(self).addr(), serve());
            let spawned = (!self.is_stopping()).then(|| {
                spawn_without_signals("sidestep-progress", move || {
                    SERVED.set(address);
                    // A seccomp filter may kill for asking.
                    if !is_filtered() {
                        prefer_short_turns();
                    }
                    serve();
                })
            });
            let complain =
                |error| warn(format_args!("requests advance only in tests and waits: {error}"));
            *handle = spawned?.map_err(complain).ok();
            handle.as_ref().map(|it| it.thread().clone())
        };
        self.thread.get_or_init(spawn).is_some()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    /// Comes after a job has been queued. It makes a system call only if the thread has asked for that.
    #[inline]
    pub(super) fn notice_job(&self) {
        if self.signals.swap(NEWS, AcqRel) & LISTENING != 0 {
            self.wake();
        }
    }

    /// For the thread, before it looks at the queues.
    pub(super) fn take_news(&self) -> bool {
        self.signals.swap(0, AcqRel) & NEWS != 0
    }

    /// For the thread: sleeps until there is news, or for `most`.
    pub(super) fn listen(&self, most: Option<Duration>) {
        if self.signals.compare_exchange(0, LISTENING, AcqRel, Acquire).is_ok() {
            most.map_or_else(thread::park, thread::park_timeout);
        }
    }

    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        let Some(handle) = lock(&self.handle).take() else { return };
        handle.thread().unpark();
        // A waker may drop the last team on the thread itself.
        if SERVED.get() != ptr::from_ref(self).addr() {
            let _ = handle.join();
        }
    }

    /// Unparking also shows the thread the flags that were set before.
    pub(super) fn wake(&self) {
        self.thread.wait().iter().for_each(Thread::unpark);
    }
}
