//! Pairs that go through pinned host memory: those on other nodes, and those with a host block.
//!
//! A chunk of each block goes in each round. The stream packs round `r + 1` and unpacks round
//! `r - 1` while a thread moves round `r`, as an ordinary call on a tag of its own. All of the GPU's
//! part is enqueued by the caller, so the thread never needs the driver.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sidestep_gpu::raw::{Queue, Rows};
use sidestep_transport::spawn_without_signals;

use super::chunks::{self, RELAY_SLOT, chunk_of, relay_chunk};
use super::control::Talk;
use super::gpu::{Located, Pair};
use super::staging::HostBuffer;
use crate::args::{Block, Blocks, CollArgs, Stores};
use crate::args::{Form, Placement};
use crate::engine::TagHandle;
use crate::{Error, Member, Result};

/// The buffer starts with two words, each the number of a round. Four slots follow.
const PACKED: usize = 0;
const ARRIVED: usize = 128;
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
    /// For each rank, if it is relayed.
    pairs: Arc<Pairs>,
}

struct Pairs(Vec<Option<Pair>>);

/// One block's share of a round, and its place in the buffer.
struct Part {
    of: Located,
    range: Range<usize>,
    offset: usize,
}

impl Round {
    /// What goes to `peer`, and what comes from it. Rounds take turns in two pairs of slots.
    fn parts(&self, peer: usize) -> Option<[Part; 2]> {
        let Pair { send, recv } = self.pairs.0[peer]?;
        Some([(send, 0), (recv, 1)].map(|(of, side)| {
            let slot = (self.number % 2) as usize * 2 + side;
            let range = chunk_of(of.block.len(), self.chunk, self.index);
            Part { of, range, offset: SLOTS + slot * RELAY_SLOT + peer * self.chunk }
        }))
    }

    fn all_parts(&self) -> impl Iterator<Item = [Part; 2]> {
        (0..self.pairs.0.len()).filter_map(|peer| self.parts(peer))
    }
}

struct Shared {
    /// The buffer's address. It outlives the thread.
    start: usize,
    is_stopped: AtomicBool,
    failure: OnceLock<Error>,
    member: Member,
}

impl Shared {
    fn at(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start + offset)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the word is in the buffer, aligned, and only accessed whole.
        unsafe { AtomicU64::from_ptr(self.at(offset).cast()) }
    }
}

pub(super) struct Relay {
    rounds: Option<Sender<Round>>,
    thread: Option<JoinHandle<()>>,
    last_round: u64,
    shared: Arc<Shared>,
    buffer: HostBuffer,
}

impl Relay {
    /// Collective.
    #[cold]
    pub(super) fn start(talk: &mut Talk<'_>) -> Result<Self> {
        let context = talk.context().clone();
        let buffer = HostBuffer::new(&context, SLOTS + 4 * RELAY_SLOT)?;
        let engine = talk.open_tag()?;
        let shared = Arc::new(Shared {
            start: buffer.start(),
            is_stopped: AtomicBool::new(false),
            failure: OnceLock::new(),
            member: talk.member(talk.rank()),
        });
        let ((rounds, queue), theirs) = (mpsc::channel(), shared.clone());
        let thread =
            spawn_without_signals("sidestep-relay", move || serve(engine, &queue, &theirs))?;
        Ok(Self { rounds: Some(rounds), thread: Some(thread), last_round: 0, shared, buffer })
    }

    /// Enqueues the rounds for a team whose longest relayed block has `longest` bytes. Collective.
    ///
    /// # Safety
    /// GPU blocks must be valid until the stream has passed the call, and host blocks until
    /// [`is_idle`](Self::is_idle) or [`join`](Self::join).
    pub(super) unsafe fn enqueue(
        &mut self,
        talk: &mut Talk<'_>,
        queue: Option<&Queue<'_>>,
        (pairs, relayed): (&[Pair], &[usize]),
        longest: usize,
        copies: &mut Vec<Rows>,
    ) -> Result<()> {
        self.check()?;
        let mut chosen = vec![None; pairs.len()];
        relayed.iter().for_each(|&peer| chosen[peer] = Some(pairs[peer]));
        let (pairs, chunk) = (Arc::new(Pairs(chosen)), relay_chunk(pairs.len(), longest));
        let mut gpu = match queue.filter(|_| !relayed.is_empty()) {
            Some(queue) => {
                let buffer = self.buffer.address(queue.stream().device())?;
                Some(GpuPart { queue, buffer, copies })
            }
            None => None,
        };
        let (has_gpu, mut earlier) = (gpu.is_some(), None);
        // SAFETY: the caller's promise.
        unsafe {
            for index in 0..longest.div_ceil(chunk) {
                let number = self.last_round + 1;
                let round = Round { number, index, chunk, has_gpu, pairs: pairs.clone() };
                gpu.iter_mut().try_for_each(|gpu| gpu.pack(&round))?;
                talk.meet()?;
                // A thread that has ended has left its error, and released the stream.
                self.rounds.iter().for_each(|rounds| drop(rounds.send(round.clone())));
                self.last_round = number;
                if let Some((gpu, earlier)) = gpu.as_mut().zip(earlier.replace(round)) {
                    gpu.unpack(&earlier)?;
                }
            }
            gpu.zip(earlier).map_or(Ok(()), |(mut gpu, last)| gpu.unpack(&last))
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.shared.word(ARRIVED).load(Ordering::Acquire) >= self.last_round
    }

    pub(super) fn check(&self) -> Result<()> {
        self.shared.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// The thread leaves its team after the rounds that it has, so no peer waits for more.
    pub(super) fn close(&mut self) {
        self.rounds = None;
    }

    /// Ends the thread. The GPU must have finished, or failed.
    pub(super) fn join(&mut self) {
        self.close();
        self.shared.is_stopped.store(true, Ordering::Release);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.join();
    }
}

struct GpuPart<'a> {
    queue: &'a Queue<'a>,
    buffer: u64,
    copies: &'a mut Vec<Rows>,
}

impl GpuPart<'_> {
    /// The signal also frees the round's incoming slot, which was unpacked earlier in the stream.
    unsafe fn pack(&mut self, round: &Round) -> Result<()> {
        self.copies.clear();
        // SAFETY: the caller's promise, and the parts lie in the buffer.
        unsafe {
            for [Part { of, range, offset }, _] in round.all_parts() {
                if !of.home.is_host() {
                    chunks::pack(&of.block, range, self.buffer + offset as u64, self.copies);
                }
            }
            self.queue.copy(self.copies)?;
            Ok(self.queue.signal(self.buffer + PACKED as u64, round.number)?)
        }
    }

    unsafe fn unpack(&mut self, round: &Round) -> Result<()> {
        self.copies.clear();
        // SAFETY: the caller's promise, and the parts lie in the buffer.
        unsafe {
            for [_, Part { of, range, offset }] in round.all_parts() {
                if !of.home.is_host() {
                    chunks::unpack(&of.block, range, self.buffer + offset as u64, self.copies);
                }
            }
            self.queue.await_signals(&[self.buffer + ARRIVED as u64], round.number)?;
            Ok(self.queue.copy(self.copies)?)
        }
    }
}

fn serve(engine: TagHandle, rounds: &Receiver<Round>, shared: &Shared) {
    for round in rounds {
        // SAFETY: the promise of `enqueue`'s caller.
        let outcome = unsafe { move_round(&engine, &round, shared) };
        if let Err(error) = outcome {
            shared.failure.get_or_init(|| error);
            return shared.word(ARRIVED).store(NEVER, Ordering::Release);
        }
        shared.word(ARRIVED).store(round.number, Ordering::Release);
    }
}

unsafe fn move_round(engine: &TagHandle, round: &Round, shared: &Shared) -> Result<()> {
    if round.has_gpu && !await_packed(round.number, shared) {
        let peer = shared.member.clone();
        return Err(engine.refuse(Error::PeerFailed { peer }));
    }
    let slot = |part: Part| Block::contiguous(shared.at(part.offset), part.range.len());
    let blocks = |peer| round.parts(peer).map_or([Block::EMPTY; 2], |parts| parts.map(slot)).into();
    let (sent, received): (Vec<_>, Vec<_>) =
        (0..round.pairs.0.len()).map::<(_, _), _>(blocks).unzip();
    // SAFETY: the caller's promise. The GPU has left this round's slots.
    unsafe {
        for [Part { of, range, offset }, _] in round.all_parts() {
            if of.home.is_host() {
                of.block.pack(range, shared.at(offset), Stores::Cached);
            }
        }
        engine.run(CollArgs::new(
            Form::Listed,
            Placement::Separate,
            Blocks::Listed(&sent),
            Blocks::Listed(&received),
        ))?;
        for [_, Part { of, range, offset }] in round.all_parts() {
            if of.home.is_host() {
                of.block.unpack(range, shared.at(offset), Stores::Cached);
            }
        }
    }
    Ok(())
}

/// Says whether the GPU has packed the round. If not, it never will.
fn await_packed(round: u64, shared: &Shared) -> bool {
    let (since, is_packed) =
        (Instant::now(), || shared.word(PACKED).load(Ordering::Acquire) >= round);
    while !is_packed() {
        if shared.is_stopped.load(Ordering::Acquire) {
            return is_packed();
        }
        if since.elapsed() < SPIN { thread::yield_now() } else { thread::sleep(NAP) }
    }
    true
}
