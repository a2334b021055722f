//! Tells telemetry of calls on GPU memory. One kernel serves all peers, so each block is one step
//! that lasts as long as the call. The engine tells of the blocks that go through the proxy.
//!
//! A stream marks the start and the end of a call in pinned memory, which a thread polls. Asking
//! the driver instead would end any graph capture in the process.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use sidestep_gpu::Stream;
use sidestep_gpu::raw::Queue;
use sidestep_telemetry::{Collective, Communicator, Recorder, Segment, Side, Ticket, Transfer};

use super::control::Control;
use super::location::Pair;
use super::staging::HostBuffer;
use super::thread::Thread;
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
    poller: Option<Poller>,
    /// The open call on a stream: the mark of its start, and its ticket.
    start: Option<u64>,
    ticket: Option<Ticket>,
}

impl Observer {
    pub(super) fn new(communicator: Communicator) -> Self {
        let (recorder, transfers) = (Recorder::new(&communicator), Vec::new());
        Self { communicator, recorder, transfers, poller: None, start: None, ticket: None }
    }

    /// Comes before the handshake, after which a leader may add to this stream.
    pub(super) fn mark_start(&mut self, context: &Context, stream: &Stream) {
        if self.poller.is_none() {
            self.poller = Poller::start(context, &self.communicator).ok();
        }
        self.start = self.poller.as_mut().and_then(|poller| poller.mark(stream).ok());
    }

    /// The ranks have agreed that the call needs a GPU, whose kernels serve `peers`.
    pub(super) fn begin(
        &mut self,
        control: &mut Control<'_>,
        stream: Option<&Stream>,
        pairs: &[Pair],
        peers: impl Iterator<Item = usize>,
    ) {
        self.transfers.clear();
        for peer in peers {
            for (side, block) in [(Side::Send, pairs[peer].send), (Side::Recv, pairs[peer].recv)] {
                let bytes = block.len() as u64;
                let transfer = Transfer { peer, side, bytes, segment: bytes };
                self.transfers.extend((bytes > 0).then_some(transfer));
            }
        }
        let ticket = control.announce(Collective {
            sequence: 0,
            bytes: pairs.iter().map(|pair| pair.send.len() as u64).sum(),
            buffers: [pairs[0].send, pairs[0].recv].map(|it| it.address().unwrap_or(0) as usize),
            stream: stream.map_or(0, |stream| stream.as_raw().addr()),
            transfers: self.transfers.len(),
        });
        match (stream, ticket) {
            (None, Some(ticket)) => begin_steps(&mut self.recorder, ticket, &self.transfers),
            (_, ticket) => self.ticket = ticket,
        }
    }

    /// A blocking call is over, or one on a stream has been enqueued.
    pub(super) fn end(&mut self, stream: Option<&Stream>, has_failed: bool) {
        let Some(stream) = stream else {
            return end_steps(&mut self.recorder, &self.transfers, has_failed);
        };
        let Some(ticket) = self.ticket.take() else { return };
        let hand_over = || {
            let poller = self.poller.as_mut()?;
            let end = if has_failed { None } else { Some(poller.mark(stream).ok()?) };
            let call =
                Pending { ticket, transfers: self.transfers.clone(), start: self.start?, end };
            poller.calls.try_send(call).ok()
        };
        if hand_over().is_none() {
            self.communicator.count_dropped();
        }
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

/// A ring of words. A stream writes a mark's number to its word when it gets there.
struct Marks {
    words: HostBuffer,
    deadline: OnceLock<Instant>,
}

impl Marks {
    fn offset(mark: u64) -> usize {
        mark as usize % (2 * SLOTS) * size_of::<u64>()
    }

    /// Says whether it was written before the deadline, which may be set meanwhile.
    fn wait(&self, mark: u64) -> bool {
        while self.words.word(Self::offset(mark)).load(Ordering::Acquire) < mark {
            if self.deadline.get().is_some_and(|&deadline| Instant::now() > deadline) {
                return false;
            }
            std::thread::sleep(NAP);
        }
        true
    }
}

struct Pending {
    ticket: Ticket,
    transfers: Vec<Transfer>,
    start: u64,
    /// `None` if the call has failed.
    end: Option<u64>,
}

struct Poller {
    calls: SyncSender<Pending>,
    _thread: Thread,
    marks: Arc<Marks>,
    last_mark: u64,
}

impl Poller {
    fn start(context: &Context, communicator: &Communicator) -> Result<Self> {
        let words = HostBuffer::new(context, 2 * SLOTS * size_of::<u64>())?;
        let marks = Arc::new(Marks { words, deadline: OnceLock::new() });
        let (calls, inbox) = mpsc::sync_channel(SLOTS);
        let (mut recorder, shared) = (Recorder::new(communicator), marks.clone());
        let _thread = Thread::spawn("sidestep-marks", move || {
            for Pending { ticket, transfers, start, end } in inbox {
                let end = end.filter(|_| shared.wait(start));
                begin_steps(&mut recorder, ticket, &transfers);
                end_steps(&mut recorder, &transfers, !end.is_some_and(|end| shared.wait(end)));
            }
        })?;
        Ok(Self { calls, _thread, marks, last_mark: 0 })
    }

    fn mark(&mut self, stream: &Stream) -> Result<u64> {
        let mark = self.last_mark + 1;
        self.marks.words.signal(&Queue::new(stream)?, Marks::offset(mark), mark)?;
        self.last_mark = mark;
        Ok(mark)
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        self.marks.deadline.get_or_init(|| Instant::now() + PATIENCE);
        if !(1..=self.last_mark).rev().take(2 * SLOTS).all(|mark| self.marks.wait(mark)) {
            // A stream may still write to the words.
            std::mem::forget(self.marks.clone());
        }
    }
}
