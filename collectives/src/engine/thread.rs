//! Starts, wakes and stops a team's progress thread.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::thread::{JoinHandle, Thread};

use sidestep_transport::spawn_without_signals;
use sidestep_util::lock;

use crate::Result;

thread_local! {
    /// Tells which progress thread this is. `thread::current` would leak on a C program's threads.
    static SERVED: Cell<usize> = const { Cell::new(0) };
}

pub(super) struct ProgressThread {
    /// Otherwise it works only from when a request is awaited until none is left.
    serves_all: bool,
    is_awaited: AtomicBool,
    is_stopping: AtomicBool,
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl ProgressThread {
    pub(super) fn new(serves_all: bool) -> Self {
        Self {
            serves_all,
            is_awaited: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
            thread: OnceLock::new(),
            handle: Mutex::new(None),
        }
    }

    /// Starts the thread, once.
    pub(super) fn start(&self, serve: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut handle = lock(&self.handle);
        if handle.is_none() && !self.is_stopping() {
            let address = ptr::from_ref(self).addr();
            let started = spawn_without_signals("sidestep-progress", move || {
                SERVED.set(address);
                serve();
            })?;
            self.thread.get_or_init(|| started.thread().clone());
            *handle = Some(started);
        }
        Ok(())
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.serves_all || self.is_awaited.load(Relaxed)
    }

    #[inline]
    pub(super) fn notice_job(&self) {
        if self.serves_all {
            self.wake();
        }
    }

    /// Called under the queue's lock.
    pub(super) fn set_awaited(&self, is_awaited: bool) {
        self.is_awaited.store(is_awaited, Relaxed);
        if is_awaited {
            self.wake();
        }
    }

    pub(super) fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        let handle = lock(&self.handle).take();
        self.wake();
        // A waker may drop the team on the thread itself.
        if let Some(handle) = handle.filter(|_| SERVED.get() != ptr::from_ref(self).addr()) {
            let _ = handle.join();
        }
    }

    /// Unparking also shows the thread the flags that were set before.
    fn wake(&self) {
        self.thread.get().into_iter().for_each(Thread::unpark);
    }
}
