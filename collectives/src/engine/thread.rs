//! The progress thread, which drives a team's requests while the program does something else.
//!
//! It often shares a core with the computation that it is there to overlap. So it spins only just
//! after something has moved, which keeps up with a fast link, and otherwise naps. On a slow link
//! waking costs more than the work, so it naps for a part of what flow control has queued.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use sidestep_transport::flow::Nanos;
use sidestep_transport::{spawn_without_signals, ucx};

use super::help_all_teams;
use super::queue::{ALL, Queue};
use crate::Result;
use crate::engine::Spin;

const SPIN: Nanos = Nanos::micros(10);
/// A nap is a quarter of the time for which nothing has moved, within these bounds.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A round trip spans a nap at each end, and the two must not let the link run dry.
const NAPS_PER_QUEUE: u32 = 4;

thread_local! {
    /// Tells which progress thread this is. `thread::current` would leak on a C program's threads.
    static SERVED: Cell<*const ProgressThread> = const { Cell::new(ptr::null()) };
}

pub(crate) struct ProgressThread {
    /// Otherwise it works only from when a request is awaited until none is left.
    serves_all: bool,
    is_awaited: AtomicBool,
    is_stopping: AtomicBool,
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl ProgressThread {
    pub(crate) fn new(serves_all: bool) -> Self {
        Self {
            serves_all,
            is_awaited: AtomicBool::new(false),
            is_stopping: AtomicBool::new(false),
            thread: OnceLock::new(),
            handle: Mutex::new(None),
        }
    }

    /// Starts the queue's thread, once.
    pub(crate) fn start(queue: &Arc<Queue>) -> Result<()> {
        let this = &queue.thread;
        let mut handle = this.handle.lock().unwrap_or_else(PoisonError::into_inner);
        if handle.is_none() && !this.is_stopping.load(Relaxed) {
            let queue = queue.clone();
            let started = spawn_without_signals("sidestep-progress", move || serve(&queue))?;
            this.thread.get_or_init(|| started.thread().clone());
            *handle = Some(started);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn notice_job(&self) {
        if self.serves_all {
            self.wake();
        }
    }

    /// Called under the queue's lock.
    pub(crate) fn set_awaited(&self, is_awaited: bool) {
        self.is_awaited.store(is_awaited, Relaxed);
        if is_awaited {
            self.wake();
        }
    }

    pub(crate) fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        let handle = self.handle.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.wake();
        // A waker may drop the team on the thread itself.
        if let Some(handle) = handle.filter(|_| !ptr::eq(SERVED.get(), self)) {
            let _ = handle.join();
        }
    }

    /// Unparking also shows the thread the flags that were set before.
    fn wake(&self) {
        self.thread.get().into_iter().for_each(Thread::unpark);
    }
}

fn serve(queue: &Queue) {
    let this = &queue.thread;
    SERVED.set(this);
    let has_work = || queue.has_jobs() && (this.serves_all || this.is_awaited.load(Relaxed));
    let (mut woken_at, mut moved_at) = (Instant::now(), Instant::now());
    while !this.is_stopping.load(Relaxed) {
        if !has_work() {
            thread::park();
            (woken_at, moved_at) = (Instant::now(), Instant::now());
            continue;
        }
        let Some((has_moved, slack)) = ucx::unless_exiting(|| take_turn(queue)) else { return };
        if has_moved {
            moved_at = Instant::now();
        }
        if !has_moved || slack.is_some() {
            // A call opens with a handshake, which each nap would hold up.
            let slack = slack.unwrap_or_default().min(woken_at.elapsed() / 4);
            let nap = slack.max(moved_at.elapsed() / 4).clamp(SHORTEST_NAP, LONGEST_NAP);
            thread::park_timeout(nap);
        }
    }
}

/// Says whether anything moved, and for how long a slow link can be left to itself.
fn take_turn(queue: &Queue) -> (bool, Option<Duration>) {
    // Whoever else holds the lock is driving already.
    let (has_moved, slack) = queue.try_lock().map_or((false, None), |mut locked| {
        let slack = locked.queued_time().map(|queued| queued / NAPS_PER_QUEUE);
        let slack = slack.filter(|&slack| slack >= 2 * SHORTEST_NAP);
        let spin = if slack.is_some() { Spin::NONE } else { Spin::after_progress(SPIN) };
        (locked.drive(ALL, spin), slack)
    });
    if !has_moved {
        help_all_teams();
    }
    (has_moved, slack)
}
