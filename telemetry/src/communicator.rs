//! One rank's share of a communicator, as the sinks know it.

use std::sync::Arc;

use crate::event::{Collective, Function, Identity, Time};
use crate::host::{self, Parent, Session};
use crate::process::{OWNER, is_forked};
use crate::queue::{Queue, TimelineFile};
use crate::sinks;

/// The sinks of one rank in one communicator. They are closed when the last clone goes.
#[derive(Clone)]
pub struct Communicator(pub(crate) Arc<Sinks>);

pub(crate) struct Sinks {
    pub size: usize,
    pub plugins: Vec<Session>,
    pub queue: Option<Queue>,
}

/// A call that has been announced, to be handed to a [`Recorder`](crate::Recorder).
pub struct Ticket {
    pub(crate) call: Collective,
    /// One for each plugin.
    pub(crate) parents: Vec<Option<Parent>>,
}

impl Communicator {
    /// `None` if no sink is on.
    pub fn open(identity: Identity, timeline: Option<TimelineFile>) -> Option<Self> {
        let (size, plugins) = (identity.size, Session::open_all(&identity));
        if !plugins.is_empty() {
            finish_at_exit();
        }
        let queue = open_queue(identity, timeline);
        (!plugins.is_empty() || queue.is_some())
            .then(|| Self(Arc::new(Sinks { size, plugins, queue })))
    }

    /// Announces a call, on the thread that made it. Its transfers may follow on another.
    #[inline]
    pub fn enqueue(&self, call: Collective) -> Ticket {
        if let Some(queue) = &self.0.queue {
            queue.note_sequence(Function::ALLTOALL, call.sequence);
        }
        Ticket {
            call,
            parents: self.0.plugins.iter().map(|plugin| plugin.enqueue(&call)).collect(),
        }
    }

    /// Counts a call that no recorder will see.
    pub fn count_dropped(&self) {
        self.0.queue.iter().for_each(Queue::count_dropped);
    }
}

impl Sinks {
    /// Reading the clock is most of what metrics cost, so it is read only for a sink that asks.
    #[inline]
    pub(crate) fn time_if(&self, is_wanted: impl FnOnce(&Queue) -> bool) -> Option<Time> {
        self.queue.as_ref().is_some_and(is_wanted).then(Time::now)
    }
}

/// The queue alone, for events that NCCL reports. `None` if no sink of Sidestep's own is on.
pub fn open_queue(identity: Identity, timeline: Option<TimelineFile>) -> Option<Queue> {
    sinks::open(identity, timeline).inspect(|_| finish_at_exit())
}

/// Ends each hosted plugin's last communicator, and flushes the sinks. It also runs at exit.
pub fn finish() {
    if !is_forked() {
        host::finish();
        sinks::flush();
    }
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
        sidestep_util::ForkCheck::new()
    });
}
