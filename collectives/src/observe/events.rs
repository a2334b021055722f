//! Tells telemetry what one tag's calls do. With no sink on, each hook is one test of a flag.
//!
//! The short path has no hooks at all: an observed team does not take it.

use std::collections::HashSet;

use sidestep_telemetry::{
    Collective, Communicator, Identity, Recorder, Segment, Side, Ticket, TimelineFile, Transfer,
};
use sidestep_transport::Direction;

use crate::Member;
use crate::args::Block;

#[derive(Default)]
pub(crate) struct Events {
    observed: Option<Box<Observed>>,
    /// From [`begin`](Self::begin) to [`end`](Self::end). What moves otherwise is not the program's.
    is_recording: bool,
}

struct Observed {
    communicator: Communicator,
    recorder: Recorder,
    calls: u64,
}

impl Events {
    /// Opens the communicator `hash` with every sink that is on.
    pub(crate) fn open(
        hash: u64,
        rank: usize,
        members: &[Member],
        timeline: Option<TimelineFile>,
    ) -> Self {
        let hosts: HashSet<_> = members.iter().map(|member| &member.host).collect();
        let (size, world_ranks) = (members.len(), members.iter().map(|it| it.world_rank).collect());
        let identity = Identity { hash, rank, size, nodes: hosts.len(), world_ranks };
        let observed = Communicator::open(identity, timeline).map(|communicator| {
            Box::new(Observed { recorder: Recorder::new(&communicator), communicator, calls: 0 })
        });
        Self { observed, is_recording: false }
    }

    /// The sinks, if any is on.
    #[inline]
    pub(crate) fn communicator(&self) -> Option<&Communicator> {
        self.observed.as_ref().map(|observed| &observed.communicator)
    }

    /// Numbers and announces a call, whoever moves its bytes.
    pub(crate) fn announce(&mut self, call: Collective) -> Option<Ticket> {
        let Observed { communicator, calls, .. } = &mut **self.observed.as_mut()?;
        *calls += 1;
        Some(communicator.enqueue(Collective { sequence: *calls - 1, ..call }))
    }

    /// Opens a call that sends `bytes` in all, and these lengths to and from each peer, in steps of
    /// at most `segment`. `first` are rank 0's blocks. A call that changes its way is opened once.
    #[inline(never)]
    pub(crate) fn begin(
        &mut self,
        first: (Block, Block),
        (bytes, segment): (usize, usize),
        lengths: impl Iterator<Item = (usize, [usize; 2])> + Clone,
    ) {
        if self.is_recording {
            return;
        }
        let address = |block: Block| block.as_contiguous().map_or(0, |start| start.addr());
        let transfers = lengths.flat_map(|(peer, [sent, received])| {
            let transfer =
                |(side, len)| Transfer { peer, side, bytes: len as u64, segment: segment as u64 };
            [(Side::Send, sent), (Side::Recv, received)].map(transfer)
        });
        let ticket = self.announce(Collective {
            bytes: bytes as u64,
            buffers: [address(first.0), address(first.1)],
            transfers: transfers.clone().filter(|transfer| transfer.bytes > 0).count(),
            ..Collective::default()
        });
        if let Some((observed, ticket)) = self.observed.as_mut().zip(ticket) {
            observed.recorder.begin(ticket, transfers);
            self.is_recording = true;
        }
    }

    /// `len` bytes of one of `peer`'s blocks start to move, by this rank's hand or the peer's.
    #[inline]
    pub(crate) fn step_began(&mut self, peer: usize, direction: Direction, len: usize) {
        if let Some(observed) = self.recording().filter(|_| len > 0) {
            let segment = Segment { bytes: len as u64, ..Segment::default() };
            observed.recorder.post(peer, side(direction), segment);
        }
    }

    /// Likewise, for a segment that flow control has let go.
    #[inline]
    pub(crate) fn segment_began(
        &mut self,
        peer: usize,
        direction: Direction,
        segment: impl FnOnce() -> Segment,
    ) {
        if let Some(observed) = self.recording() {
            observed.recorder.post(peer, side(direction), segment());
        }
    }

    /// The block's oldest step, if it has one, is over.
    #[inline]
    pub(crate) fn step_ended(&mut self, peer: usize, direction: Direction) {
        if let Some(observed) = self.recording() {
            observed.recorder.complete(peer, side(direction));
        }
    }

    /// `budget` is that of the flow control that paced the call, if any did.
    #[inline]
    pub(crate) fn end(&mut self, has_failed: bool, budget: impl FnOnce() -> Option<usize>) {
        if let Some(Observed { recorder, .. }) = self.recording() {
            budget().into_iter().for_each(|budget| recorder.note_budget(budget as u64));
            recorder.end(has_failed);
            self.is_recording = false;
        }
    }

    #[inline]
    fn recording(&mut self) -> Option<&mut Observed> {
        self.is_recording.then_some(self.observed.as_deref_mut())?
    }
}

/// A put sends and a get receives, so a direction names one of a pair's two blocks.
fn side(direction: Direction) -> Side {
    match direction {
        Direction::Put => Side::Send,
        Direction::Get => Side::Recv,
    }
}
