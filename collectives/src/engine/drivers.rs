//! Who drives a team's requests beside their own waiter: a thread that waits in any other team, as a
//! peer may need this process's part here first; and the progress thread.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use sidestep_transport::flow::Nanos;
use sidestep_transport::ucx;
use sidestep_util::lock;

use super::queue::Queue;
use super::thread::ProgressThread;
use super::wait::Backoff;

const SPIN: Nanos = Nanos::micros(10);
/// A nap is a quarter of the time for which nothing has moved, within these bounds.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A request that nobody has touched for so long has been left alone.
const GRACE: Duration = Duration::from_micros(20);
/// After so many looks with no new request, the thread sleeps until the next.
const LULL: u32 = 100;
/// A round trip spans a nap at each end, and the two must not let the link run dry.
const NAPS_PER_QUEUE: u32 = 4;

/// Replaced whole, so that it is read without the lock: a waker may add or drop a team.
static QUEUES: Mutex<Option<Arc<[Arc<Queue>]>>> = Mutex::new(None);
static ANY: AtomicBool = AtomicBool::new(false);
/// Spares the progress thread that lock, which a forked child would otherwise find held.
static CHANGES: AtomicUsize = AtomicUsize::new(0);

/// Advances every request in this process that no other thread is advancing. It does not wait.
pub fn help_all_teams() {
    if !ANY.load(Relaxed) {
        return;
    }
    let queues = QUEUES.try_lock().ok().and_then(|queues| queues.clone());
    for queue in queues.iter().flat_map(|queues| queues.iter()) {
        if queue.has_jobs()
            && !queue.fork.is_child()
            && let Some(mut locked) = queue.try_lock()
        {
            locked.drive(None, &mut Backoff::polling(Nanos(0)));
        }
    }
}

pub(super) fn new_queue(wants_thread: bool) -> Arc<Queue> {
    change(|queues| {
        let thread = queues.iter().find(|it| !it.fork.is_child()).map(|it| it.thread.clone());
        let queue = Arc::new(Queue::new(wants_thread, thread.unwrap_or_default()));
        queues.push(queue.clone());
        queue
    })
}

/// The thread ends with the last queue, so that the library can be unloaded.
pub(super) fn dismiss(queue: &Arc<Queue>) {
    let is_last = change(|queues| {
        queues.retain(|other| !Arc::ptr_eq(other, queue));
        !queues.iter().any(|other| Arc::ptr_eq(&other.thread, &queue.thread))
    });
    if is_last {
        queue.thread.stop();
    }
}

fn change<T>(edit: impl FnOnce(&mut Vec<Arc<Queue>>) -> T) -> T {
    let mut current = lock(&QUEUES);
    let mut queues = current.as_deref().unwrap_or_default().to_vec();
    let outcome = edit(&mut queues);
    ANY.store(!queues.is_empty(), Relaxed);
    CHANGES.fetch_add(1, Relaxed);
    *current = (!queues.is_empty()).then(|| queues.into());
    outcome
}

/// Says whether there is a progress thread.
#[inline]
pub(super) fn start_thread(queue: &Queue) -> bool {
    queue.thread.start(|| {
        let mut server = Server { thread: queue.thread.clone(), changes: 0, queues: Vec::new() };
        move || _ = server.serve()
    })
}

/// The progress thread's own state.
struct Server {
    thread: Arc<ProgressThread>,
    changes: usize,
    /// Each with its touches at the last look.
    queues: Vec<(Arc<Queue>, u32)>,
}

impl Server {
    /// Waking the thread costs more than a short call takes. So a start wakes it only if the last
    /// request that it saw had been left alone, or after a lull. Otherwise it looks now and then.
    fn serve(&mut self) -> Option<()> {
        let (mut was_needed, mut quiet_looks) = (false, 0);
        while !self.thread.is_stopping() {
            quiet_looks = if self.thread.take_news() { 0 } else { LULL.min(quiet_looks + 1) };
            self.refresh();
            if self.has_jobs() {
                was_needed = self.see_through()?;
                continue;
            }
            match was_needed || quiet_looks == LULL {
                true => self.thread.listen(None),
                false => thread::park_timeout(LONGEST_NAP),
            }
            was_needed = false;
        }
        None
    }

    fn refresh(&mut self) {
        if std::mem::replace(&mut self.changes, CHANGES.load(Relaxed)) != self.changes {
            let all = lock(&QUEUES).clone().unwrap_or_default();
            let ours = all.iter().filter(|it| Arc::ptr_eq(&it.thread, &self.thread));
            self.queues = ours.map(|it| (it.clone(), it.touches())).collect();
        }
    }

    fn has_jobs(&self) -> bool {
        self.queues.iter().any(|(it, _)| it.has_jobs() && (it.wants_thread || it.is_awaited()))
    }

    /// Drives the requests that nobody else does, and says whether there were any. `None` means that
    /// the process is exiting.
    ///
    /// The thread often shares a core with the computation that it is there to overlap. So it spins only
    /// just after something has moved, which keeps up with a fast link, and otherwise naps. On a slow
    /// link waking costs more than the work, so it naps for a part of what flow control has queued.
    fn see_through(&mut self) -> Option<bool> {
        self.queues.iter_mut().for_each(|(queue, seen)| *seen = queue.touches());
        if !self.queues.iter().any(|(queue, _)| queue.is_awaited()) {
            thread::park_timeout(GRACE);
        }
        let (woken_at, mut moved_at, mut was_needed) = (Instant::now(), Instant::now(), false);
        loop {
            let mut turns = None;
            for (queue, seen) in self.queues.iter_mut().filter(|(queue, _)| queue.has_jobs()) {
                if (queue.is_awaited() || queue.wants_thread && queue.touches() == *seen)
                    && let Some((has_moved, slack)) = ucx::unless_exiting(|| take_turn(queue))?
                {
                    let (has_any, least) = turns.unwrap_or((false, slack));
                    turns = Some((has_any || has_moved, least.min(slack)));
                }
                *seen = queue.touches();
            }
            let Some((has_moved, slack)) = turns else { break };
            was_needed = true;
            if has_moved {
                moved_at = Instant::now();
            }
            if self.has_jobs() && (!has_moved || slack.is_some()) {
                // A call opens with a handshake, which each nap would hold up.
                let slack = slack.unwrap_or_default().min(woken_at.elapsed() / 4);
                let nap = slack.max(moved_at.elapsed() / 4).clamp(SHORTEST_NAP, LONGEST_NAP);
                thread::park_timeout(nap);
            }
            self.refresh();
        }
        // Those who drive the rest may leave some of it.
        self.thread.take_news();
        match (self.has_jobs(), was_needed) {
            (true, true) => self.thread.listen(Some(LONGEST_NAP)),
            (_, false) => thread::park_timeout(LONGEST_NAP),
            (false, true) => {}
        }
        Some(was_needed)
    }
}

/// Says whether anything moved, and for how long a slow link can be left to itself. `None` means that
/// the program is in the middle of a long copy, which each look would interrupt.
fn take_turn(queue: &Queue) -> Option<(bool, Option<Duration>)> {
    let Some(mut locked) = queue.try_lock() else {
        return queue.is_awaited().then_some((false, None));
    };
    let slack = locked.queued_time().map(|queued| queued / NAPS_PER_QUEUE);
    let slack = slack.filter(|&slack| slack >= 2 * SHORTEST_NAP);
    let spin = if slack.is_some() { Nanos(0) } else { SPIN };
    Some((locked.drive(None, &mut Backoff::polling(spin)).0, slack))
}
