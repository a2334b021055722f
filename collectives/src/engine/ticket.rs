//! Names one started call, without its buffers.

use std::sync::Arc;
use std::task::{Poll, Waker};

use super::drivers::start_thread;
use super::queue::{Queue, RequestId};
use crate::{Error, Result};

/// A call that has been started. Dropping this neither waits for the call nor stops it.
#[derive(Clone)]
pub struct Ticket(State);

#[derive(Clone)]
enum State {
    Done,
    Failed(Box<Error>),
    /// With what its waiter calls to keep a host MPI moving.
    Queued(Arc<Queue>, RequestId, fn()),
}

impl Ticket {
    /// A call that has ended well.
    pub const DONE: Self = Self(State::Done);

    pub(crate) fn failed(error: Error) -> Self {
        Self(State::Failed(Box::new(error)))
    }

    pub(super) fn queued(queue: &Arc<Queue>, id: RequestId, drive_host: fn()) -> Self {
        if queue.wants_thread && start_thread(queue) {
            queue.thread.notice_job();
        }
        Self(State::Queued(queue.clone(), id, drive_host))
    }

    /// Whether the call is known to have ended well, as a short one does in its start.
    #[inline]
    pub fn is_done(&self) -> bool {
        matches!(self.0, State::Done)
    }

    /// Does what can be done without waiting, and gives the outcome if the call is over.
    #[inline]
    pub fn test(&mut self) -> Option<Result<()>> {
        self.end_step(|queue, id, drive_host| queue.test(id, drive_host))
    }

    /// Waits for the outcome.
    #[inline]
    pub fn wait(&mut self) -> Result<()> {
        self.end_step(|queue, id, mut idle| Some(queue.wait(id, &mut idle)))
            .expect("waiting ends with an outcome")
    }

    /// Like [`wait`](Self::wait), but a forked child leaves its parent's call alone.
    pub fn see_out(&mut self) -> Result<()> {
        if matches!(&self.0, State::Queued(queue, ..) if queue.fork.is_child()) {
            return Err(Error::InvalidArgument("the request is the parent process's".into()));
        }
        self.wait()
    }

    /// Leaves the work to the progress thread, so that no executor is held up by a long copy.
    pub(crate) fn poll(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let outcome = self.end_step(|queue, id, drive_host| {
            let waker = waker.clone();
            if !start_thread(queue) {
                // The executor stands in for the thread.
                waker.wake();
                return queue.test(id, drive_host);
            }
            let mut locked = queue.lock();
            let outcome = locked.outcome(id);
            if outcome.is_none() {
                locked.wake_at_end(id, waker);
            }
            outcome
        });
        outcome.map_or(Poll::Pending, Poll::Ready)
    }

    /// Drops `buffers` once the call is over, without waiting for that.
    pub fn abandon(&self, buffers: impl Send + 'static) {
        let State::Queued(queue, id, _) = &self.0 else { return };
        if queue.fork.is_child() {
            // The lock may have been held at the fork.
            return std::mem::forget(buffers);
        }
        let mut locked = queue.lock();
        if locked.outcome(*id).is_none() {
            locked.keep_until_end(*id, Box::new(buffers));
        }
    }

    #[inline]
    fn end_step(
        &mut self,
        ask: impl FnOnce(&Arc<Queue>, RequestId, fn()) -> Option<Result<()>>,
    ) -> Option<Result<()>> {
        match &self.0 {
            State::Done => Some(Ok(())),
            State::Failed(error) => Some(Err(Error::clone(error))),
            State::Queued(queue, id, drive_host) => {
                let outcome = ask(queue, *id, *drive_host)?;
                *self = outcome.clone().map_or_else(Self::failed, |()| Self::DONE);
                Some(outcome)
            }
        }
    }
}
