//! Lets a thread that waits in one team drive the requests of all others.
//!
//! A peer may need this process's part in another team's request before it comes to the call that
//! is being waited for.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use super::queue::{ALL, Queue};
use crate::engine::Spin;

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
            && !queue.is_inherited()
            && let Some(mut locked) = queue.try_lock()
        {
            locked.drive(ALL, Spin::NONE);
        }
    }
}

pub(crate) fn enrol(queue: &Arc<Queue>) {
    change(|queues| queues.push(queue.clone()));
}

pub(crate) fn dismiss(queue: &Arc<Queue>) {
    change(|queues| queues.retain(|other| !Arc::ptr_eq(other, queue)));
}

fn change(edit: impl FnOnce(&mut Vec<Arc<Queue>>)) {
    let mut current = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
    let mut queues = current.as_deref().unwrap_or_default().to_vec();
    edit(&mut queues);
    ANY.store(!queues.is_empty(), Relaxed);
    *current = (!queues.is_empty()).then(|| queues.into());
}
