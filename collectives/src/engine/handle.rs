//! A team's hold on its engine, which goes to the queue while requests are in flight.
//!
//! So a blocking call takes no lock, and neither does a request that ends as it starts. A team with
//! a second tag leaves its engine in the queue for good.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sidestep_transport::Access;
use sidestep_util::QuietFloats;

use super::drivers;
use super::queue::{Job, Queue, RequestId};
use super::round::Options;
use super::team::Engine;
use super::ticket::Ticket;
use super::wait::{self, AbortOnUnwind};
use crate::args::{Block, Blocks, CollArgs, Form, Placement, StoredArgs};
use crate::memory::{Pin, Span};
use crate::protocol::{Cause, Tag};
use crate::select::Selection;
use crate::{Context, Error, Result};

pub(crate) struct EngineHandle {
    /// `None` while the queue has it.
    engine: Option<Box<Engine>>,
    /// Made by the first request, or the second tag.
    queue: Option<Arc<Queue>>,
    /// Tells this team from every other in the process.
    pub id: u64,
    pub rank: usize,
    pub size: usize,
    takes_all: bool,
    pub context: Context,
    /// Called by those who wait for a request, to keep other teams and a host MPI moving.
    pub drive_host: fn(),
}

/// Makes calls on a tag of its own, from any thread. Dropping it closes the tag.
pub(crate) struct TagHandle {
    queue: Arc<Queue>,
    tag: Tag,
}

/// The arguments of a call that is made many times, with its memory's registrations.
pub struct Persistent {
    args: StoredArgs,
    pin: Pin,
}

impl EngineHandle {
    pub(crate) fn new(engine: Box<Engine>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            queue: None,
            id: NEXT_ID.fetch_add(1, Relaxed),
            rank: engine.team.rank(),
            size: engine.team.size(),
            takes_all: engine.team.selector.takes_all(),
            context: engine.team.context.clone(),
            drive_host: drivers::help_all_teams,
            engine: Some(engine),
        }
    }

    /// Makes a whole call, after the requests in flight. `idle` is called now and then after a short spin.
    #[inline(always)]
    pub(crate) fn run(&mut self, args: CollArgs<'_>, idle: &mut dyn FnMut()) -> Result<()> {
        self.run_with(args, Options::BLOCKING, idle)
    }

    /// Likewise, for bytes of the library's own.
    pub(crate) fn run_internal(
        &mut self,
        args: CollArgs<'_>,
        idle: &mut dyn FnMut(),
    ) -> Result<()> {
        self.run_with(args, Options { is_internal: true, ..Options::BLOCKING }, idle)
    }

    #[inline(always)]
    fn run_with(
        &mut self,
        args: CollArgs<'_>,
        options: Options,
        idle: &mut dyn FnMut(),
    ) -> Result<()> {
        match self.own() {
            Some(engine) => wait::run(engine, args, options, idle),
            None => self.run_queued(Job::Waiting(StoredArgs::new(args), options), idle),
        }
    }

    /// Sends `outgoing[p]` to each rank `p`, and gives what each has sent here.
    pub(crate) fn exchange_bytes(
        &mut self,
        outgoing: &[Vec<u8>],
        idle: &mut dyn FnMut(),
    ) -> Result<Vec<Vec<u8>>> {
        assert_eq!(outgoing.len(), self.size, "one message for each rank");
        let mut lengths: Vec<_> = outgoing.iter().map(Vec::len).collect();
        let blocks = Blocks::dense(lengths.as_mut_ptr().cast(), size_of::<usize>());
        // SAFETY: there is a length for each rank, and the call is over before they are read.
        let args = unsafe { CollArgs::new(Form::Listed, Placement::InPlace, blocks, blocks) };
        self.run_internal(args, idle)?;
        let mut incoming: Vec<_> = lengths.into_iter().map(|len| vec![0; len]).collect();
        let pairs = outgoing.iter().zip(&mut incoming).map(|(from, to)| {
            (
                Block::contiguous(from.as_ptr().cast_mut(), from.len()),
                Block::contiguous(to.as_mut_ptr(), to.len()),
            )
        });
        // SAFETY: each block is a whole vector, which outlasts the call.
        let args = unsafe { StoredArgs::listed(Form::Listed, Placement::Separate, pairs) };
        self.run_internal(args.get(), idle).and(Ok(incoming))
    }

    /// Starts a call, or queues it.
    #[inline]
    pub(crate) fn start(&mut self, args: CollArgs<'_>) -> Ticket {
        self.start_with(args, Options::default())
    }

    #[inline]
    pub(crate) fn start_persistent(&mut self, call: &Persistent) -> Ticket {
        self.start_with(call.args.get(), Options { pin: Some(call.pin.id), ..Options::default() })
    }

    /// # Safety
    /// The blocks must stay mapped until the result is dropped, and no other team may start it.
    pub(crate) unsafe fn persist(&self, args: CollArgs<'_>) -> Persistent {
        let (mut sent, mut received) = (Span::default(), Span::default());
        for (send, recv) in (0..self.size).map(|peer| args.pair(peer)) {
            sent.add(&send);
            received.add(&recv);
        }
        let spans = [(received, Access::ReadWrite), (sent, Access::Read)];
        // SAFETY: only this call names the pin, and it uses only the blocks.
        let pin = unsafe { self.context.registry().pin(&spans, false) };
        Persistent { args: StoredArgs::new(args), pin }
    }

    #[inline]
    fn start_with(&mut self, args: CollArgs<'_>, options: Options) -> Ticket {
        if self.queue.is_none() {
            self.open_queue();
        }
        if self.engine.is_none()
            && let Some(ticket) =
                self.enqueue_if_busy(move || Job::Waiting(StoredArgs::new(args), options))
        {
            return ticket;
        }
        let (guard, engine) =
            (AbortOnUnwind, self.engine.as_mut().expect("the queue has given it back"));
        let ticket =
            if engine.start(Tag::DEFAULT, args, options) { Ticket::DONE } else { self.hand_over() };
        std::mem::forget(guard);
        ticket
    }

    /// Fails the team in place of its next call, and gives the error. The requests in flight end first.
    #[cold]
    pub(crate) fn refuse(&mut self, error: Error) -> Error {
        if let Some(mut locked) = self.queue.as_ref().map(|queue| queue.lock())
            && locked.outcome(RequestId::LAST).is_none()
        {
            locked.push(Tag::DEFAULT, Job::Refusal(error.clone().into()));
            return error;
        }
        self.fail(error.into())
    }

    /// Like [`refuse`](Self::refuse), but it waits for the requests, and every rank gets `cause`.
    #[cold]
    pub(crate) fn fail(&mut self, cause: Cause) -> Error {
        let outcome = match self.own() {
            Some(engine) => {
                engine.refuse(Tag::DEFAULT, cause);
                wait::finish(engine, &mut || {})
            }
            None => self.run_queued(Job::Refusal(cause), &mut || {}),
        };
        outcome.expect_err("the team has failed")
    }

    /// Who serves the next call of an MPI program. One that goes to the host MPI counts as made.
    #[inline(always)]
    pub(crate) fn select(&mut self, args: &CollArgs<'_>) -> Selection {
        if self.takes_all { Selection::Sidestep } else { self.select_slowly(&{ *args }) }
    }

    /// Whether a request is Sidestep's. It waits for nothing, and counts nothing as made. A request
    /// cannot wait for a new team, so it makes any links that this one lacks.
    #[inline]
    pub(crate) fn serves(&self, args: &CollArgs<'_>) -> bool {
        self.takes_all || self.peek(|engine| engine.select(args)) != Selection::Host
    }

    #[inline(never)]
    fn select_slowly(&mut self, args: &CollArgs<'_>) -> Selection {
        let rank = self.rank;
        self.with(|engine| {
            let selection = engine.select(args);
            if selection == Selection::Host {
                let _quiet = QuietFloats::enter();
                engine.fall_back(args.pair(rank).0.len());
                wait::flush(engine, Tag::DEFAULT);
            }
            selection
        })
    }

    /// Adds a tag. Collective.
    pub(crate) fn open_tag(&mut self, idle: &mut dyn FnMut()) -> Result<TagHandle> {
        self.connect_tag(idle).map_err(|error| self.refuse(error))
    }

    fn connect_tag(&mut self, idle: &mut dyn FnMut()) -> Result<TagHandle> {
        self.open_queue();
        // This makes the links that set-up has left out.
        self.run_internal(CollArgs::EMPTY, idle)?;
        let (tag, invites) = self.with(Engine::invite_to_tag)?;
        let invites = self.exchange_bytes(&invites, idle)?;
        self.with(|engine| engine.accept_tag(tag, &invites))?;
        // A rank that fails before it has accepted frees its mailbox.
        self.run_internal(CollArgs::EMPTY, idle)?;
        self.with(|engine| engine.open_tag(tag));
        let queue = self.queue().clone();
        self.engine.take().into_iter().for_each(|engine| queue.lock().adopt(engine));
        Ok(TagHandle { queue, tag })
    }

    /// Uses the engine briefly, once the requests in flight have ended.
    pub(crate) fn with<T>(&mut self, work: impl FnOnce(&mut Engine) -> T) -> T {
        match self.own() {
            Some(engine) => work(engine),
            None => work(self.queue().lock().engine()),
        }
    }

    /// Reads the engine without waiting for any request.
    pub(crate) fn peek<T>(&self, read: impl FnOnce(&Engine) -> T) -> T {
        match &self.engine {
            Some(engine) => read(engine),
            None => read(self.queue().lock().engine()),
        }
    }

    /// Waits for the requests in flight, and gives the engine unless it stays in the queue.
    #[inline(always)]
    fn own(&mut self) -> Option<&mut Engine> {
        if self.engine.is_none() {
            self.take_back();
        }
        self.engine.as_deref_mut()
    }

    #[cold]
    fn take_back(&mut self) {
        // The engine remembers a failure.
        let _ = self.queue().wait(RequestId::LAST, &mut { self.drive_host });
        let engine = self.queue().lock().take_idle_engine();
        self.engine = engine;
    }

    #[cold]
    fn run_queued(&self, job: Job, idle: &mut dyn FnMut()) -> Result<()> {
        submit(self.queue(), Tag::DEFAULT, job, idle)
    }

    #[cold]
    fn open_queue(&mut self) {
        let wants_thread = self.context.settings().progress_thread();
        self.queue.get_or_insert_with(|| drivers::new_queue(wants_thread));
    }

    /// Queues behind the requests in flight. If there are none, takes the engine back instead.
    fn enqueue_if_busy(&mut self, job: impl FnOnce() -> Job) -> Option<Ticket> {
        let queue = self.queue.as_ref()?;
        let mut locked = queue.lock();
        self.engine = locked.take_idle_engine();
        self.engine
            .is_none()
            .then(|| Ticket::queued(queue, locked.push(Tag::DEFAULT, job()), self.drive_host))
    }

    /// Leaves the open call to the queue.
    fn hand_over(&mut self) -> Ticket {
        let engine = self.engine.take().expect("the call was started on it");
        let mut locked = self.queue().lock();
        locked.adopt(engine);
        Ticket::queued(self.queue(), locked.push(Tag::DEFAULT, Job::Open), self.drive_host)
    }

    fn queue(&self) -> &Arc<Queue> {
        self.queue.as_ref().expect("only a queue is given the engine")
    }
}

impl Drop for EngineHandle {
    fn drop(&mut self) {
        match self.queue.take() {
            // The thread and the calls are the parent's.
            Some(queue) if queue.fork.is_child() => return std::mem::forget(queue),
            Some(queue) => {
                self.engine = queue.close(&mut self.drive_host).or(self.engine.take());
                drivers::dismiss(&queue);
            }
            None => {}
        }
        if let Some(engine) = self.engine.as_mut().filter(|_| !self.context.is_inherited()) {
            engine.tags().for_each(|tag| wait::close(engine, tag));
        }
    }
}

impl TagHandle {
    /// Makes a whole call, and meanwhile advances those of the other tags.
    pub(crate) fn run(&self, args: CollArgs<'_>) -> Result<()> {
        let job = Job::Waiting(StoredArgs::new(args), Options::default());
        submit(&self.queue, self.tag, job, &mut || {})
    }
}

impl Drop for TagHandle {
    fn drop(&mut self) {
        if let Some(engine) = self.queue.lock().engine_if_here() {
            wait::close(engine, self.tag);
        }
    }
}

fn submit(queue: &Queue, tag: Tag, job: Job, idle: &mut dyn FnMut()) -> Result<()> {
    let guard = AbortOnUnwind;
    let id = queue.lock().push(tag, job);
    let outcome = queue.wait(id, idle);
    std::mem::forget(guard);
    outcome
}
