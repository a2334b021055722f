//! Alltoall on GPU memory.
//!
//! The engine carries a greeting between each pair: lengths, and where the peer may write. Pairs
//! whose GPUs reach each other then `push`; the others go through the `relay`. Small calls among
//! the threads of one GPU go to the `desk` instead.
//!
//! Streams wait on flags that CUDA's scheduler cannot see, and several streams may share a hardware
//! queue. So ranks meet between enqueueing a signal and enqueueing the waits for it: a wait is then
//! never ahead of its signal in any queue.

mod alone;
mod api;
mod desk;
mod flag;
mod gpu;
mod greeting;
mod links;
mod pinned;
mod plan;
mod push;
mod relay;
mod talk;
mod watch;

use sidestep_gpu::raw::{Queue, Rows, is_started};
use sidestep_gpu::{Event, Stream};

pub use self::api::{Awareness, Memory, exchange_any_memory};
use self::gpu::{Gpu, Home, Pair};
use self::greeting::{Greeting, Needs};
use self::links::Links;
use self::pinned::HostBuffer;
use self::relay::Relay;
use self::talk::{Mail, Talk};
use crate::data::Block;
use crate::engine::{Engine, Placement};
use crate::{Context, Counters, Error, Result};

/// What a call is ordered with.
#[derive(Clone, Copy)]
enum Order<'a> {
    /// It is enqueued, and every block is in memory that the GPU reaches.
    On(&'a Stream),
    /// It blocks.
    Host(Memory),
}

/// The arguments of a call.
struct Call<'a> {
    order: Order<'a>,
    placement: Placement,
    blocks: &'a dyn Fn(usize) -> (Block, Block),
}

/// One rank's state for the calls that may involve GPU memory.
pub(crate) struct DeviceSide {
    /// The open call's blocks, by peer.
    pairs: Vec<Pair>,
    /// What this rank has told each peer in the open call, and what it has been told.
    said: Vec<Greeting>,
    heard: Vec<Greeting>,
    mail: Mail,
    copies: Vec<Rows>,
    links: Links,
    relay: Option<Relay>,
    /// Holds a whole call's blocks in a team that does not greet.
    stand_in: Option<HostBuffer>,
    gpu: Option<Gpu>,
    /// Whether the desk served the last call.
    was_small: bool,
    pushed: push::Pushed,
    context: Context,
}

impl DeviceSide {
    fn new(engine: &Engine) -> Self {
        Self {
            pairs: Vec::new(),
            said: Vec::new(),
            heard: Vec::new(),
            mail: Mail::default(),
            copies: Vec::new(),
            links: Links::new(engine.size()),
            relay: None,
            stand_in: None,
            gpu: None,
            was_small: false,
            pushed: push::Pushed::default(),
            context: engine.context().clone(),
        }
    }

    pub(crate) fn add_counters(&self, counters: &mut Counters) {
        counters.add(&self.pushed.counters());
        self.relay.iter().for_each(|relay| counters.add(&relay.counters()));
    }

    /// One collective call. After an error no peer touches its blocks any more.
    ///
    /// # Safety
    /// The blocks must be valid until the call has ended, on its stream if it has one.
    unsafe fn exchange(&mut self, talk: &mut Talk<'_>, call: &Call<'_>) -> Result<()> {
        talk.engine.begin_steps(call.blocks);
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.take_steps(talk, call) };
        talk.engine.end_steps();
        outcome
    }

    unsafe fn take_steps(&mut self, talk: &mut Talk<'_>, call: &Call<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let stream = unsafe { self.admit(talk.engine, call) };
        let stream = stream.map_err(|error| self.abandon(talk, None, error))?;
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.enqueue(talk, call, stream.as_ref()) };
        self.links.desk.iter().for_each(|desk| desk.clear(talk.engine.rank()));
        match (outcome, call.order) {
            (Err(error), _) => Err(self.abandon(talk, stream.as_ref(), error)),
            (Ok(()), Order::On(_)) => Ok(()),
            (Ok(()), Order::Host(_)) => self.finish(talk),
        }
    }

    /// Finds out where the blocks are, and gives the stream for the call if it needs one.
    unsafe fn admit(&mut self, engine: &Engine, call: &Call<'_>) -> Result<Option<Stream>> {
        engine.check()?;
        let has_cuda = match call.order {
            Order::On(_) => true,
            Order::Host(memory) => memory == Memory::HostOrCuda && is_started(),
        };
        // SAFETY: the caller's promise.
        unsafe { gpu::locate(call, engine.size(), has_cuda, &mut self.pairs) }?;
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
            // SAFETY: the caller's promise, and every block is in host memory.
            return unsafe { talk.engine.run(call.placement, call.blocks, talk.idle) };
        }
        self.compare_lengths(talk.engine)?;
        self.was_small = !needs.own_streams;
        // SAFETY: the caller's promise.
        unsafe {
            match (queue, &self.links.desk) {
                (Some(queue), Some(desk)) if self.was_small => {
                    self.pushed.add_direct(&self.pairs, talk.engine.rank());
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
            let relayed = self.relayed_peers(talk.engine.rank(), placement);
            let longest = relayed.iter().map(|&peer| self.pairs[peer].longest()).max();
            let longest = self.push(talk, queue, needs.rounds, longest.unwrap_or(0))?;
            if longest > 0 {
                let relay = match &mut self.relay {
                    Some(relay) => relay,
                    none => none.insert(Relay::start(talk)?),
                };
                relay.enqueue(talk, queue, (&self.pairs, &relayed), longest, &mut self.copies)?;
            }
        }
        if let Some((queue, gpu)) = queue.zip(self.gpu.as_ref()) {
            queue.record(queue.stream(), &gpu.last_call)?;
        }
        Ok(())
    }

    fn relayed_peers(&self, rank: usize, placement: Placement) -> Vec<usize> {
        let stays = |peer| peer == rank && placement == Placement::InPlace;
        let is_relayed = |&peer: &usize| {
            self.pairs[peer].longest() > 0 && !stays(peer) && self.landings(peer).is_none()
        };
        (0..self.pairs.len()).filter(is_relayed).collect()
    }

    /// Waits for the last call to end, and says whether it failed after it was enqueued.
    fn finish(&mut self, talk: &mut Talk<'_>) -> Result<()> {
        talk.engine.check()?;
        let has_ended = |side: &Self| {
            let is_relayed = side.relay.as_ref().is_none_or(Relay::is_idle);
            Ok(is_relayed && side.last_call().map_or(Ok(true), Event::is_done)?)
        };
        let outcome = talk.wait_until(|| has_ended(self)).and_then(|()| {
            self.links.check(talk.engine)?;
            self.relay.as_ref().map_or(Ok(()), Relay::check)
        });
        outcome.map_err(|error| self.abandon(talk, None, error))
    }

    fn last_call(&self) -> Option<&Event> {
        // After a reset, calls on host memory go on.
        let gpu = self.gpu.as_ref().filter(|gpu| gpu.device.is_intact())?;
        let desk = self.links.desk.as_ref().filter(|_| self.was_small);
        Some(desk.map_or(&gpu.last_call, |desk| &desk.done))
    }

    /// Fails the team, and returns once neither this rank nor a peer works on the call.
    #[cold]
    fn abandon(&mut self, talk: &mut Talk<'_>, stream: Option<&Stream>, error: Error) -> Error {
        // Waiting for a stream would end its capture, and it has been given nothing.
        let stream =
            stream.filter(|_| !matches!(error, Error::Gpu(sidestep_gpu::Error::Capturing)));
        let error = talk.engine.refuse(error);
        self.wind_down(stream);
        self.links.give_up();
        let _ = talk.wait_until(|| Ok(self.links.have_stopped()));
        error
    }

    /// Sees out all that has been enqueued. Each wait in it has its signal coming, or a watcher.
    /// Says whether that work ended well.
    fn wind_down(&mut self, stream: Option<&Stream>) -> bool {
        self.relay.iter_mut().for_each(Relay::close);
        let gpu = self.gpu.as_ref().filter(|gpu| gpu.device.is_intact());
        let is_well = gpu.is_some_and(|gpu| {
            gpu.last_call.synchronize().is_ok() & stream.is_none_or(|it| it.synchronize().is_ok())
        });
        self.relay.iter_mut().for_each(Relay::join);
        is_well
    }
}

impl Drop for DeviceSide {
    fn drop(&mut self) {
        if self.context.is_inherited() {
            // The threads, the flags and the GPU are the parent's.
            let links = std::mem::replace(&mut self.links, Links::new(0));
            return std::mem::forget((
                links,
                self.relay.take(),
                self.stand_in.take(),
                self.gpu.take(),
            ));
        }
        if !self.wind_down(None) {
            self.links.give_up();
        }
        self.context.count(&self.pushed.counters());
    }
}
