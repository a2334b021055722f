//! Tells telemetry what the engine does. With no sink on, each hook is one test of a pointer.
//!
//! The short path has no hooks at all: an observed team does not take it.

use std::collections::{BTreeMap, HashSet};

use sidestep_telemetry::{
    Collective, Communicator, Identity, Recorder, Segment, Side, Ticket, TimelineFile, Transfer,
};
use sidestep_transport::Direction;
use sidestep_transport::flow::PeerStats;

use super::Engine;
use crate::args::Block;
use crate::protocol::pair::Site;
use crate::protocol::transfer::LONGEST_COPY;
use crate::schedule::Schedule;
use crate::{Context, Member};

#[derive(Default)]
pub(crate) struct Observer {
    observed: Option<Box<Observed>>,
    paused: Option<Box<Observed>>,
}

struct Observed {
    communicator: Communicator,
    recorder: Recorder,
    calls: u64,
    /// What flow control had done about each peer at its last segment, beside the endpoints.
    stats: Vec<PeerStats>,
}

impl Observer {
    pub(crate) fn new(context: &Context, hash: u64, rank: usize, members: &[Member]) -> Self {
        if context.simulated_host().is_some() {
            return Self::default();
        }
        let hosts: HashSet<_> = members.iter().map(|member| &member.host).collect();
        let world_ranks = members.iter().map(|member| member.world_rank).collect();
        let identity =
            Identity { hash, rank, size: members.len(), nodes: hosts.len(), world_ranks };
        let timeline = context.settings().trace().map(|directory| TimelineFile {
            directory: directory.into(),
            world_rank: Some(members[rank].world_rank),
            job: context.recorder().job(),
        });
        let observed = Communicator::open(identity, timeline).map(|communicator| {
            let (recorder, stats) =
                (Recorder::new(&communicator), vec![PeerStats::default(); members.len()]);
            Box::new(Observed { communicator, recorder, calls: 0, stats })
        });
        Self { observed, paused: None }
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.observed.is_some()
    }

    /// Opens a call that sends `bytes` in all, and these lengths to and from each peer.
    fn begin(
        &mut self,
        first: (Block, Block),
        bytes: usize,
        lengths: impl Iterator<Item = (usize, [usize; 2])> + Clone,
    ) {
        let Some(observed) = &mut self.observed else { return };
        let address = |block: Block| block.as_contiguous().map_or(0, |start| start.addr());
        let transfers = lengths.flat_map(|(peer, [sent, received])| {
            [(Side::Send, sent), (Side::Recv, received)].map(|(side, len)| Transfer {
                peer,
                side,
                bytes: len as u64,
                segment: LONGEST_COPY as u64,
            })
        });
        let ticket = observed.announce(Collective {
            bytes: bytes as u64,
            buffers: [address(first.0), address(first.1)],
            transfers: transfers.clone().filter(|transfer| transfer.bytes > 0).count(),
            ..Collective::default()
        });
        observed.recorder.begin(ticket, transfers);
    }

    /// What moves until [`resume`](Self::resume) is no part of the program's call.
    pub(crate) fn pause(&mut self) {
        self.paused = self.observed.take();
    }

    pub(crate) fn resume(&mut self) {
        self.observed = self.paused.take();
    }
}

impl Observed {
    #[inline]
    fn announce(&mut self, call: Collective) -> Ticket {
        self.calls += 1;
        self.communicator.enqueue(Collective { sequence: self.calls - 1, ..call })
    }
}

impl Engine {
    /// The team's sinks, if any is on.
    pub(crate) fn communicator(&self) -> Option<&Communicator> {
        self.observer.observed.as_ref().map(|observed| &observed.communicator)
    }

    /// Numbers and announces a call whose bytes this engine does not move.
    pub(crate) fn announce(&mut self, call: Collective) -> Option<Ticket> {
        self.observer.observed.as_mut().map(|observed| observed.announce(call))
    }

    /// Called once every pair has its blocks, and before any byte moves.
    #[inline]
    pub(crate) fn observe_start(&mut self, blocks: &mut impl FnMut(usize) -> (Block, Block)) {
        if self.observer.is_on() {
            self.report_start(blocks(0), blocks(self.call.rank).0.len());
        }
    }

    #[inline]
    pub(crate) fn observe_end(&mut self) {
        if self.observer.is_on() {
            self.report_end();
        }
    }

    /// In a relayed call a peer's transfer is all that the schedule moves to it, or from it.
    pub(crate) fn observe_relay(&mut self, schedule: &Schedule, block_len: usize) {
        if self.observer.is_on() {
            let mut totals = BTreeMap::<_, [usize; 2]>::new();
            for transfer in schedule.rounds.iter().flat_map(|round| &round.transfers) {
                let [sent, received] = totals.entry(transfer.peer).or_default();
                *sent += transfer.send.len() * block_len;
                *received += transfer.recv.len() * block_len;
            }
            let bytes = block_len * self.size();
            self.observer.begin(
                self.rounds.blocks[0],
                bytes,
                totals.iter().map(|(&peer, &it)| (peer, it)),
            );
        }
    }

    #[inline(never)]
    fn report_start(&mut self, first: (Block, Block), own_len: usize) {
        let lengths = self.pending.iter().map(|&index| {
            let (pair, peer) = (&self.pairs[index], self.wiring.endpoints[index].peer);
            (peer, [pair.send.len(), pair.recv.len()])
        });
        let bytes = own_len + lengths.clone().map(|(_, [sent, _])| sent).sum::<usize>();
        self.observer.begin(first, bytes, lengths);
    }

    #[inline(never)]
    fn report_end(&mut self) {
        let Some(observed) = &mut self.observer.observed else { return };
        let mut rails = self.wiring.rails.iter().zip(&self.traffic);
        if let Some((_, traffic)) = rails.find(|(rail, traffic)| {
            !rail.interface.is_mapped() && traffic.pacer.is_paced() && traffic.supplies.is_needed()
        }) {
            observed.recorder.note_budget(traffic.pacer.flow.budget() as u64);
        }
        observed.recorder.end(self.health.has_failed());
    }
}

/// A put sends and a get receives, so a direction names one of a pair's two blocks.
fn side(direction: Direction) -> Side {
    match direction {
        Direction::Put => Side::Send,
        Direction::Get => Side::Recv,
    }
}

impl Site<'_> {
    /// `len` bytes of the block start to move, by this rank's hand or the peer's.
    #[inline]
    pub(crate) fn step_began(&mut self, direction: Direction, len: usize) {
        if let Some(observed) = &mut self.observer.observed
            && len > 0
        {
            let segment = Segment { bytes: len as u64, ..Segment::default() };
            observed.recorder.post(self.endpoint.peer, side(direction), segment);
        }
    }

    /// Like [`step_began`](Self::step_began), for a segment that flow control has let go.
    #[inline]
    pub(crate) fn paced_step_began(&mut self, direction: Direction, len: usize) {
        if let Some(observed) = &mut self.observer.observed {
            let stats = self.pacer.stats(self.index);
            let earlier = std::mem::replace(&mut observed.stats[self.index], stats);
            let segment = Segment {
                bytes: len as u64,
                is_round_trip: self.pacer.is_paced(),
                skips: (stats.skips - earlier.skips) as u32,
                is_forced: stats.forced_sends > earlier.forced_sends,
            };
            observed.recorder.post(self.endpoint.peer, side(direction), segment);
        }
    }

    /// The block's oldest step, if it has one, is over.
    #[inline]
    pub(crate) fn step_ended(&mut self, direction: Direction) {
        if let Some(observed) = &mut self.observer.observed {
            observed.recorder.complete(self.endpoint.peer, side(direction));
        }
    }
}
