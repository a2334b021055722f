//! Alltoall on GPU memory.
//!
//! The engine carries a greeting between each pair: lengths, and where the peer may write. Pairs
//! whose GPUs reach each other then `push`; the others go through the `relay`. Small calls among
//! the threads of one GPU go to the `desk` instead, and calls among its processes to a `leader`.
//!
//! Streams wait on flags that CUDA's scheduler cannot see, and several streams may share a hardware
//! queue. So ranks meet between enqueueing a signal and enqueueing the waits for it: a wait is then
//! never ahead of its signal in any queue.

mod alone;
mod chunks;
pub(crate) mod control;
mod desk;
mod ending;
mod flag;
mod gpu;
mod handshake;
mod leader;
mod observer;
mod p2p;
mod peers;
mod proxy;
mod staging;
mod thread;

use sidestep_gpu::Stream;
use sidestep_gpu::raw::{Queue, Rows, is_started};

use self::control::{Mail, Talk};
use self::gpu::{Gpu, Home, Pair};
use self::handshake::{Greeting, Needs};
use self::leader::Manifest;
use self::observer::Observer;
use self::peers::Links;
use self::proxy::Relay;
use self::staging::HostBuffer;
use crate::args::{CollArgs, Form, Placement};
use crate::{Context, Counters, Result};

/// Where a rank's blocks may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The process has not loaded CUDA, and the call does not load it either.
    Host,
    /// The driver is asked about each block.
    HostOrCuda,
}

/// What a call is ordered with.
#[derive(Clone, Copy)]
pub(crate) enum Order<'a> {
    /// It is enqueued, and every block is in memory that the GPU reaches.
    On(&'a Stream),
    /// It blocks.
    Host(Memory),
}

/// The arguments of a call.
pub(crate) struct Call<'a> {
    pub order: Order<'a>,
    pub form: Form,
    pub placement: Placement,
    pub args: CollArgs<'a>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(args: CollArgs<'a>, memory: Memory) -> Self {
        let order = args.stream().map_or(Order::Host(memory), Order::On);
        Self { order, form: args.form(), placement: args.placement(), args }
    }
}

/// One rank's state for the calls that may involve GPU memory.
pub(crate) struct DeviceSide {
    /// The open call's blocks, by peer.
    pairs: Vec<Pair>,
    /// What this rank has told each peer in the open call, and what it has been told.
    said: Vec<Greeting>,
    heard: Vec<Greeting>,
    mail: Mail,
    /// The open call's blocks, if a leader could copy them.
    manifest: Option<Manifest>,
    copies: Vec<Rows>,
    links: Links,
    relay: Option<Relay>,
    /// Holds a whole call's blocks in a team that does not greet.
    stand_in: Option<HostBuffer>,
    gpu: Option<Gpu>,
    /// Whether the desk served the last call.
    was_small: bool,
    pushed: p2p::Pushed,
    observer: Option<Observer>,
    context: Context,
}

impl DeviceSide {
    pub(crate) fn new(talk: &Talk<'_>) -> Self {
        Self {
            pairs: Vec::new(),
            said: Vec::new(),
            heard: Vec::new(),
            mail: Mail::default(),
            manifest: None,
            copies: Vec::new(),
            links: Links::new(talk.size()),
            relay: None,
            stand_in: None,
            gpu: None,
            was_small: false,
            pushed: p2p::Pushed::default(),
            observer: Observer::new(talk),
            context: talk.context().clone(),
        }
    }

    pub(crate) fn add_counters(&self, counters: &mut Counters) {
        counters.add(&self.pushed.counters());
    }

    /// One collective call. After an error no peer touches its blocks any more.
    ///
    /// # Safety
    /// The blocks must be valid until the call has ended, on its stream if it has one.
    pub(crate) unsafe fn exchange(&mut self, talk: &mut Talk<'_>, call: &Call<'_>) -> Result<()> {
        // SAFETY: `CollArgs` keeps its blocks alive.
        talk.as_one_call(&call.args, |talk| unsafe { self.take_steps(talk, call) })
    }

    unsafe fn take_steps(&mut self, talk: &mut Talk<'_>, call: &Call<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let stream = unsafe { self.admit(talk, call) };
        let stream = stream.map_err(|error| self.abandon(talk, None, error))?;
        if let (Some(observer), Order::On(stream)) = (&mut self.observer, call.order) {
            observer.mark_start(&self.context, stream);
        }
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.enqueue(talk, call, stream.as_ref()) };
        self.links.desk.iter().for_each(|desk| desk.clear(talk.rank()));
        let outcome = match (outcome, call.order) {
            (Err(error), _) => Err(self.abandon(talk, stream.as_ref(), error)),
            (Ok(()), Order::On(_)) => Ok(()),
            (Ok(()), Order::Host(_)) => self.finish(talk),
        };
        self.observer.iter_mut().for_each(|observer| observer.end(call.order, outcome.is_err()));
        outcome
    }

    /// Finds out where the blocks are, and gives the stream for the call if it needs one.
    unsafe fn admit(&mut self, talk: &Talk<'_>, call: &Call<'_>) -> Result<Option<Stream>> {
        talk.check()?;
        let has_cuda = match call.order {
            Order::On(_) => true,
            Order::Host(memory) => memory == Memory::HostOrCuda && is_started(),
        };
        // SAFETY: the caller's promise.
        unsafe { gpu::locate(call, talk.size(), has_cuda, &mut self.pairs) }?;
        let homes = || self.pairs.iter().flat_map(|pair| [pair.send.home, pair.recv.home]);
        let gpu = match (&mut self.gpu, call.order, homes().find_map(Home::allocation)) {
            (_, Order::Host(_), None) => return Ok(None),
            (Some(gpu), ..) => gpu,
            (none, Order::On(stream), _) => none.insert(Gpu::new(stream.device().clone())?),
            (none, Order::Host(_), Some(first)) => none.insert(Gpu::open(first.ordinal)?),
        };
        homes().try_for_each(|home| gpu.check_reaches(home))?;
        gpu.stream_for(call.order).map(Some)
    }

    unsafe fn enqueue(
        &mut self,
        talk: &mut Talk<'_>,
        call: &Call<'_>,
        stream: Option<&Stream>,
    ) -> Result<()> {
        let queue = stream.map(Queue::new).transpose()?;
        let queue = queue.as_ref();
        let mut needs = self.greet(talk, call.placement, queue)?;
        if needs.links {
            self.links.connect(talk, self.gpu.as_ref())?;
            needs = self.greet(talk, call.placement, queue)?;
        }
        if !needs.gpu {
            return talk.run(call.args);
        }
        self.compare_lengths(talk, call.form == Form::AtMost)?;
        self.was_small = !needs.own_streams;
        self.observe_start(talk, call.order, needs);
        // SAFETY: the caller's promise.
        unsafe {
            match (queue, &self.links.desk) {
                (Some(queue), Some(desk)) if self.was_small => {
                    self.pushed.add_direct(&self.pairs, talk.rank());
                    desk.serve(talk, queue, &mut self.copies)
                }
                _ => self.move_blocks(talk, call.placement, queue, needs),
            }
        }
    }

    unsafe fn move_blocks(
        &mut self,
        talk: &mut Talk<'_>,
        placement: Placement,
        queue: Option<&Queue<'_>>,
        needs: Needs,
    ) -> Result<()> {
        // Calls share the flags and the staging, so they run in order whatever their streams.
        if let Some((queue, gpu)) = queue.zip(self.gpu.as_ref()) {
            queue.hold(queue.stream(), &gpu.last_call)?;
        }
        // SAFETY: the caller's promise.
        unsafe {
            match queue.filter(|_| !needs.own_kernel) {
                Some(queue) => self.lead_or_follow(talk, queue),
                None => self.push_and_relay(talk, placement, queue, needs.rounds),
            }
        }?;
        if let Some((queue, gpu)) = queue.zip(self.gpu.as_ref()) {
            queue.record(queue.stream(), &gpu.last_call)?;
        }
        Ok(())
    }

    unsafe fn push_and_relay(
        &mut self,
        talk: &mut Talk<'_>,
        placement: Placement,
        queue: Option<&Queue<'_>>,
        rounds: u64,
    ) -> Result<()> {
        let relayed = self.relayed_peers(talk.rank(), placement);
        let longest = relayed.iter().map(|&peer| self.pairs[peer].longest()).max();
        // SAFETY: the caller's promise.
        let longest = unsafe { self.push(talk, queue, rounds, longest.unwrap_or(0)) }?;
        if longest == 0 {
            return Ok(());
        }
        let relay = match &mut self.relay {
            Some(relay) => relay,
            none => none.insert(Relay::start(talk)?),
        };
        // SAFETY: the caller's promise.
        unsafe { relay.enqueue(talk, queue, (&self.pairs, &relayed), longest, &mut self.copies) }
    }

    fn relayed_peers(&self, rank: usize, placement: Placement) -> Vec<usize> {
        let stays = |peer| peer == rank && placement == Placement::InPlace;
        let is_relayed = |&peer: &usize| {
            self.pairs[peer].longest() > 0 && !stays(peer) && self.landings(peer).is_none()
        };
        (0..self.pairs.len()).filter(is_relayed).collect()
    }
}
