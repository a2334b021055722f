//! A team's hold on its engine, which goes to the queue while requests are in flight.
//!
//! So a blocking call takes no lock, and neither does a request that ends as it starts.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::queue::{Entry, Queue};
use super::{Persistent, Ticket, helping};
use crate::args::{CollArgs, StoredArgs};
use crate::engine::{AbortOnUnwind, Engine, Progress};
use crate::memory::Registration;
use crate::{Context, Error, Result};

pub(crate) struct Lender {
    /// `None` while the queue has it.
    engine: Option<Box<Engine>>,
    /// Made by the first request.
    queue: Option<Arc<Queue>>,
    id: u64,
    rank: usize,
    size: usize,
    has_network: bool,
    context: Context,
}

impl Lender {
    pub(crate) fn new(engine: Box<Engine>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            queue: None,
            id: NEXT_ID.fetch_add(1, Relaxed),
            rank: engine.rank(),
            size: engine.size(),
            has_network: engine.has_network(),
            context: engine.context().clone(),
            engine: Some(engine),
        }
    }

    /// Tells this team from every other in the process.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn has_network(&self) -> bool {
        self.has_network
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    /// The engine, once the requests in flight have ended.
    #[inline(always)]
    pub(crate) fn own(&mut self) -> &mut Engine {
        match &mut self.engine {
            Some(engine) => engine,
            lent => lent.insert(borrower(&self.queue).take_engine_back()),
        }
    }

    /// Reads the engine without waiting for any request.
    pub(crate) fn peek<T>(&self, read: impl FnOnce(&Engine) -> T) -> T {
        match &self.engine {
            Some(engine) => read(engine),
            None => read(borrower(&self.queue).lock().engine()),
        }
    }

    /// Fails the team in place of its next call. The requests in flight end first.
    #[cold]
    pub(crate) fn refuse(&mut self, error: Error) -> Error {
        match self.enqueue_if_busy(|| Entry::Refusal(error.clone())) {
            Some(_) => error,
            None => self.own().refuse(error),
        }
    }

    /// Starts a call, or queues it. `idle` is called now and then by whoever waits for a request.
    #[inline]
    pub(crate) fn start(
        &mut self,
        args: CollArgs<'_>,
        registrations: &[Arc<Registration>],
        idle: fn(),
    ) -> Ticket {
        if self.queue.is_none()
            && let Err(error) = self.open_queue(idle)
        {
            return Ticket::failed(self.refuse(error));
        }
        if self.engine.is_none()
            && let Some(ticket) = self.enqueue_if_busy(|| {
                Entry::Waiting(Persistent {
                    args: StoredArgs::new(&args),
                    registrations: registrations.into(),
                })
            })
        {
            return ticket;
        }
        let guard = AbortOnUnwind;
        let ticket = match self.own().with_registrations(registrations, |engine| engine.start(args))
        {
            Progress::Done => Ticket::DONE,
            _ => self.lend(),
        };
        std::mem::forget(guard);
        ticket
    }

    #[inline]
    pub(crate) fn start_persistent(&mut self, call: &Persistent, idle: fn()) -> Ticket {
        self.start(call.args.get(), &call.registrations, idle)
    }

    pub(crate) unsafe fn persist(&self, args: CollArgs<'_>) -> Persistent {
        // SAFETY: both functions have one contract.
        unsafe { Persistent::new(&args, if self.has_network { self.size } else { 0 }) }
    }

    #[cold]
    fn open_queue(&mut self, idle: fn()) -> Result<()> {
        let queue = Queue::new(self.context.settings().progress_thread(), idle)?;
        helping::enrol(&queue);
        self.queue = Some(queue);
        Ok(())
    }

    /// Queues behind the requests in flight. If there are none, takes the engine back instead.
    fn enqueue_if_busy(&mut self, entry: impl FnOnce() -> Entry) -> Option<Ticket> {
        let queue = self.queue.as_ref().filter(|_| self.engine.is_none())?;
        let mut locked = queue.lock();
        self.engine = locked.take_idle_engine();
        self.engine.is_none().then(|| Ticket::queued(queue, locked.push(entry())))
    }

    fn lend(&mut self) -> Ticket {
        let queue = borrower(&self.queue);
        let engine = self.engine.take().expect("the call was started on it");
        let number = queue.lock().adopt(engine);
        Ticket::queued(queue, number)
    }
}

fn borrower(queue: &Option<Arc<Queue>>) -> &Arc<Queue> {
    queue.as_ref().expect("only a queue is lent the engine")
}

impl Drop for Lender {
    fn drop(&mut self) {
        let Some(queue) = self.queue.take() else { return };
        if queue.is_inherited() {
            // The thread and the calls are the parent's.
            return std::mem::forget(queue);
        }
        queue.close();
        helping::dismiss(&queue);
    }
}
