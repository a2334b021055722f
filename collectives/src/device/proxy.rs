//! Pairs that go through host staging: those on other nodes, and those with a host block.
//!
//! A chunk of each block goes in each round. The stream packs round `r + 1` and unpacks round
//! `r - 1` while the proxy thread moves round `r`, as an ordinary call on a tag of its own. All of
//! the GPU's part is enqueued by the caller, so the thread never needs the driver.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use sidestep_gpu::raw::Queue;

use super::chunks::Direction::{self, Pack, Unpack};
use super::chunks::{PROXY_SLOT, chunk_of, proxy_chunk};
use super::control::Control;
use super::handshake::Handshake;
use super::location::Pair;
use super::staging::{Chunk, HostBuffer};
use super::thread::Thread;
use crate::Result;
use crate::args::{Blocks, CollArgs, Form, Placement};
use crate::engine::TagHandle;

/// The buffer starts with words that hold the last round that the stream has packed and that has
/// arrived, and one that says that no more will be packed.
const PACKED: usize = 0;
const ARRIVED: usize = 128;
const STOPPED: usize = 256;
/// Four slots follow.
const SLOTS: usize = 4096;
/// Above every round's number.
const NEVER: u64 = 1 << 62;
/// The thread waits this long for the GPU before it starts to nap.
const SPIN: Duration = Duration::from_micros(500);
const NAP: Duration = Duration::from_micros(20);

/// One round of one call.
#[derive(Clone)]
struct Round {
    /// Counts from 1, over all calls.
    number: u64,
    /// Counts from 0, in its call.
    index: usize,
    chunk: usize,
    has_gpu: bool,
    pairs: Arc<[Pair]>,
}

impl Round {
    /// What goes to each rank, or what comes from it. Rounds take turns in two pairs of slots.
    fn chunks(&self, way: Direction) -> impl Iterator<Item = Chunk> {
        let slot = SLOTS + (self.number as usize % 2 * 2 + way as usize) * PROXY_SLOT;
        self.pairs.iter().enumerate().map(move |(peer, pair)| {
            let of = if way == Pack { pair.send } else { pair.recv };
            let range = chunk_of(of.len(), self.chunk, self.index);
            Chunk { of, range, offset: slot + peer * self.chunk }
        })
    }

    /// Says whether the stream has packed it. If not, it never will.
    fn await_packed(&self, buffer: &HostBuffer) -> bool {
        let is_packed = || !self.has_gpu || buffer.word(PACKED).load(Acquire) >= self.number;
        let since = Instant::now();
        while !is_packed() && buffer.word(STOPPED).load(Acquire) == 0 {
            if since.elapsed() < SPIN { std::thread::yield_now() } else { std::thread::sleep(NAP) }
        }
        is_packed()
    }

    /// The thread's part, once it is packed.
    fn exchange(&self, tag: &TagHandle, buffer: &HostBuffer) -> Result<()> {
        let places = |way| self.chunks(way).map(|chunk| buffer.block(&chunk)).collect::<Vec<_>>();
        let lists = [Pack, Unpack].map(places);
        let [from, to] = lists.each_ref().map(|list| Blocks::Listed(list));
        // SAFETY: the stream has left this round's slots, and comes back only once it has arrived.
        // A call with host blocks blocks until then.
        unsafe {
            buffer.copy_on_cpu(Pack, self.chunks(Pack));
            tag.run(CollArgs::new(Form::Listed, Placement::Separate, from, to))?;
            buffer.copy_on_cpu(Unpack, self.chunks(Unpack));
        }
        buffer.word(ARRIVED).store(self.number, Release);
        Ok(())
    }
}

pub(super) struct Proxy {
    thread: Option<(Sender<Round>, Thread)>,
    /// The last round of the last call that was enqueued whole.
    last_round: u64,
    buffer: Arc<HostBuffer>,
}

impl Proxy {
    /// Collective.
    #[cold]
    pub(super) fn start(control: &mut Control<'_>) -> Result<Self> {
        let buffer = Arc::new(HostBuffer::new(control.context(), SLOTS + 4 * PROXY_SLOT)?);
        let tag = control.open_tag()?;
        let ((rounds, inbox), shared) = (mpsc::channel::<Round>(), buffer.clone());
        let thread = Thread::spawn("sidestep-proxy", move || {
            for round in inbox {
                // The team keeps the error.
                if !round.await_packed(&shared) || round.exchange(&tag, &shared).is_err() {
                    break;
                }
            }
            shared.word(ARRIVED).store(NEVER, Release);
        })?;
        Ok(Self { thread: Some((rounds, thread)), last_round: 0, buffer })
    }

    /// Enqueues the rounds for a team whose longest proxied block has `longest` bytes. Collective.
    pub(super) fn enqueue(
        &mut self,
        control: &mut Control<'_>,
        queue: Option<&Queue<'_>>,
        handshake: &Handshake,
        longest: usize,
    ) -> Result<()> {
        let pairs: Arc<[Pair]> = handshake.proxied(control.rank()).copied().collect();
        let queue = queue.filter(|_| pairs.iter().any(|pair| pair.longest() > 0));
        let copy = |way, round: &Round| {
            let Some(queue) = queue else { return Ok(()) };
            if way == Unpack {
                self.buffer.wait(queue, ARRIVED, round.number)?;
            }
            // SAFETY: the thread touches a round's slots only between `PACKED` and `ARRIVED`. The
            // round that had them before was unpacked earlier in the stream.
            unsafe { self.buffer.copy_on_gpu(queue, way, round.chunks(way)) }?;
            if way == Pack { self.buffer.signal(queue, PACKED, round.number) } else { Ok(()) }
        };
        let (chunk, has_gpu, mut earlier) =
            (proxy_chunk(pairs.len(), longest), queue.is_some(), None);
        let count = longest.div_ceil(chunk);
        for (index, number) in (0..count).zip(self.last_round + 1..) {
            let round = Round { number, index, chunk, has_gpu, pairs: pairs.clone() };
            copy(Pack, &round)?;
            control.barrier()?;
            // A thread that has ended has closed its tag, and released the stream.
            self.thread.iter().for_each(|(rounds, _)| drop(rounds.send(round.clone())));
            earlier.replace(round).map_or(Ok(()), |earlier| copy(Unpack, &earlier))?;
        }
        earlier.map_or(Ok(()), |last| copy(Unpack, &last))?;
        self.last_round += count as u64;
        Ok(())
    }

    /// Whether the thread has finished every call that was enqueued whole, or has failed.
    pub(super) fn is_idle(&self) -> bool {
        self.buffer.word(ARRIVED).load(Acquire) >= self.last_round
    }

    /// Ends the thread, after the rounds that were packed. The GPU must have finished, or failed.
    pub(super) fn stop(&mut self) {
        self.buffer.word(STOPPED).store(1, Release);
        self.thread = None;
    }
}
