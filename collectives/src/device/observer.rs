//! Tells telemetry of calls on GPU memory. One kernel serves all peers, so each block is one step
//! that lasts as long as the call. Relayed blocks are told of by the relay's own engine.
//!
//! A stream marks the start and the end of a call in pinned memory, where a thread follows it.
//! Asking the driver instead would end any graph capture in the process.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sidestep_gpu::Stream;
use sidestep_gpu::raw::Queue;
use sidestep_telemetry::{Collective, Communicator, Recorder, Segment, Side, Ticket, Transfer};
use sidestep_transport::spawn_without_signals;

use super::control::Talk;
use super::handshake::Needs;
use super::staging::HostBuffer;
use super::{DeviceSide, Order};
use crate::{Context, Result};

/// How many calls the thread may be behind. Each has a word for its start and one for its end.
const SLOTS: usize = 1024;
const NAP: Duration = Duration::from_micros(20);
/// How long a team that is dropped waits for its last marks.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Observer {
    communicator: Communicator,
    /// For blocking calls.
    recorder: Recorder,
    transfers: Vec<Transfer>,
    follower: Option<Follower>,
    /// The open call on a stream: the mark of its start, and its ticket.
    start: Option<Mark>,
    ticket: Option<Ticket>,
}

impl Observer {
    pub(super) fn new(talk: &Talk<'_>) -> Option<Self> {
        let communicator = talk.communicator()?;
        let (recorder, transfers) = (Recorder::new(&communicator), Vec::new());
        Some(Self { communicator, recorder, transfers, follower: None, start: None, ticket: None })
    }

    /// Comes before the greeting, after which rank 0's desk may add to this stream.
    pub(super) fn mark_start(&mut self, context: &Context, stream: &Stream) {
        if self.follower.is_none() {
            self.follower = Follower::start(context, &self.communicator).ok();
        }
        self.start = self.follower.as_mut().and_then(|follower| follower.mark(stream).ok());
    }

    /// A blocking call is over, or one on a stream has been enqueued.
    pub(super) fn end(&mut self, order: Order<'_>, has_failed: bool) {
        let Order::On(stream) = order else {
            return end_steps(&mut self.recorder, &self.transfers, has_failed);
        };
        let Some(ticket) = self.ticket.take() else { return };
        let hand_over = || {
            let follower = self.follower.as_mut()?;
            let end = if has_failed { None } else { Some(follower.mark(stream).ok()?) };
            let call =
                Followed { ticket, transfers: self.transfers.clone(), start: self.start?, end };
            follower.calls.as_ref()?.try_send(call).ok()
        };
        if hand_over().is_none() {
            self.communicator.count_dropped();
        }
    }
}

impl DeviceSide {
    /// Called once the ranks have agreed that the call needs a GPU.
    pub(super) fn observe_start(&mut self, talk: &mut Talk<'_>, order: Order<'_>, needs: Needs) {
        let Some(mut observer) = self.observer.take() else { return };
        let is_pushed =
            |&peer: &usize| self.was_small || !needs.own_kernel || self.landings(peer).is_some();
        observer.transfers.clear();
        for peer in (0..self.pairs.len()).filter(|&peer| peer != talk.rank()).filter(is_pushed) {
            let pair = &self.pairs[peer];
            for (side, block) in [(Side::Send, pair.send.block), (Side::Recv, pair.recv.block)] {
                let bytes = block.len() as u64;
                observer.transfers.extend((bytes > 0).then_some(Transfer {
                    peer,
                    side,
                    bytes,
                    segment: bytes,
                }));
            }
        }
        let first = [self.pairs[0].send.block, self.pairs[0].recv.block];
        let ticket = talk.announce(Collective {
            sequence: 0,
            bytes: self.pairs.iter().map(|pair| pair.send.block.len() as u64).sum(),
            buffers: first.map(|block| block.as_contiguous().map_or(0, |start| start.addr())),
            stream: if let Order::On(stream) = order { stream.as_raw().addr() } else { 0 },
            transfers: observer.transfers.len(),
        });
        match (order, ticket) {
            (Order::Host(_), Some(it)) => {
                begin_steps(&mut observer.recorder, it, &observer.transfers)
            }
            (_, ticket) => observer.ticket = ticket,
        }
        self.observer = Some(observer);
    }
}

fn begin_steps(recorder: &mut Recorder, ticket: Ticket, transfers: &[Transfer]) {
    recorder.begin(ticket, transfers.iter().copied());
    for &Transfer { peer, side, bytes, .. } in transfers {
        recorder.post(peer, side, Segment { bytes, ..Segment::default() });
    }
}

fn end_steps(recorder: &mut Recorder, transfers: &[Transfer], has_failed: bool) {
    if !has_failed {
        transfers.iter().for_each(|transfer| recorder.complete(transfer.peer, transfer.side));
    }
    recorder.end(has_failed);
}

/// A number that a stream writes to a word when it gets there.
#[derive(Clone, Copy)]
struct Mark {
    word: usize,
    number: u64,
}

impl Mark {
    /// Says whether it was written before the deadline, which may be set meanwhile.
    fn wait(self, deadline: &OnceLock<Instant>) -> bool {
        // SAFETY: the word is in the follower's buffer, aligned, and only accessed whole.
        let word = unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(self.word)) };
        while word.load(Ordering::Acquire) < self.number {
            if deadline.get().is_some_and(|&deadline| Instant::now() > deadline) {
                return false;
            }
            thread::sleep(NAP);
        }
        true
    }
}

struct Followed {
    ticket: Ticket,
    transfers: Vec<Transfer>,
    start: Mark,
    /// `None` if the call has failed.
    end: Option<Mark>,
}

struct Follower {
    calls: Option<SyncSender<Followed>>,
    thread: Option<JoinHandle<()>>,
    deadline: Arc<OnceLock<Instant>>,
    words: Option<HostBuffer>,
    marks: u64,
}

impl Follower {
    fn start(context: &Context, communicator: &Communicator) -> Result<Self> {
        let words = Some(HostBuffer::new(context, 2 * SLOTS * size_of::<u64>())?);
        let ((calls, inbox), deadline) = (mpsc::sync_channel(SLOTS), Arc::new(OnceLock::new()));
        let (mut recorder, theirs) = (Recorder::new(communicator), deadline.clone());
        let thread = spawn_without_signals("sidestep-follow", move || {
            for Followed { ticket, transfers, start, end } in inbox {
                let end = end.filter(|_| start.wait(&theirs));
                begin_steps(&mut recorder, ticket, &transfers);
                end_steps(&mut recorder, &transfers, !end.is_some_and(|end| end.wait(&theirs)));
            }
        })?;
        Ok(Self { calls: Some(calls), thread: Some(thread), deadline, words, marks: 0 })
    }

    fn mark(&mut self, stream: &Stream) -> Result<Mark> {
        let words = self.words.as_mut().expect("only dropping takes the words");
        let (number, offset) = (self.marks + 1, Self::offset(self.marks + 1));
        let address = words.address(stream.device())? + offset as u64;
        // SAFETY: the words stay pinned until every mark has been written.
        unsafe { Queue::new(stream)?.signal(address, number) }?;
        self.marks = number;
        Ok(Mark { word: words.start() + offset, number })
    }

    fn offset(number: u64) -> usize {
        number as usize % (2 * SLOTS) * size_of::<u64>()
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.deadline.get_or_init(|| Instant::now() + PATIENCE);
        self.calls = None;
        let _ = self.thread.take().map(JoinHandle::join);
        let Some(start) = self.words.as_ref().map(HostBuffer::start) else { return };
        let mut last = (1..=self.marks).rev().take(2 * SLOTS);
        if !last
            .all(|number| Mark { word: start + Self::offset(number), number }.wait(&self.deadline))
        {
            std::mem::forget(self.words.take());
        }
    }
}
