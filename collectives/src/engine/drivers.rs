//! Who drives a team's requests beside their own waiter: a thread that waits in any other team, as a
//! peer may need this process's part here first; and the progress thread.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use sidestep_transport::flow::Nanos;
use sidestep_transport::ucx;
use sidestep_util::lock;

use super::queue::Queue;
use super::wait::Backoff;
use crate::Result;

const SPIN: Nanos = Nanos::micros(10);
/// A nap is a quarter of the time for which nothing has moved, within these bounds.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// A round trip spans a nap at each end, and the two must not let the link run dry.
const NAPS_PER_QUEUE: u32 = 4;

/// Replaced whole, so that it is read without the lock: a waker may add or drop a team.
static QUEUES: Mutex<Option<Arc<[Arc<Queue>]>>> = Mutex::new(None);
static ANY: AtomicBool = AtomicBool::new(false);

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

pub(super) fn new_queue(has_thread: bool) -> Result<Arc<Queue>> {
    let queue = Arc::new(Queue::new(has_thread));
    if has_thread {
        start_thread(&queue)?;
    }
    change(|queues| queues.push(queue.clone()));
    Ok(queue)
}

pub(super) fn dismiss(queue: &Arc<Queue>) {
    change(|queues| queues.retain(|other| !Arc::ptr_eq(other, queue)));
}

fn change(edit: impl FnOnce(&mut Vec<Arc<Queue>>)) {
    let mut current = lock(&QUEUES);
    let mut queues = current.as_deref().unwrap_or_default().to_vec();
    edit(&mut queues);
    ANY.store(!queues.is_empty(), Relaxed);
    *current = (!queues.is_empty()).then(|| queues.into());
}

pub(super) fn start_thread(queue: &Arc<Queue>) -> Result<()> {
    let served = queue.clone();
    queue.thread.start(move || serve(&served))
}

/// The progress thread often shares a core with the computation that it is there to overlap. So it
/// spins only just after something has moved, which keeps up with a fast link, and otherwise naps. On
/// a slow link waking costs more than the work, so it naps for a part of what flow control has queued.
fn serve(queue: &Queue) {
    let (mut woken_at, mut moved_at) = (Instant::now(), Instant::now());
    while !queue.thread.is_stopping() {
        if !queue.has_jobs() || !queue.thread.is_wanted() {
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
        let spin = if slack.is_some() { Nanos(0) } else { SPIN };
        (locked.drive(None, &mut Backoff::polling(spin)).0, slack)
    });
    if !has_moved {
        help_all_teams();
    }
    (has_moved, slack)
}
