//! Tells telemetry what the engine does. With no sink on, each hook is one test of a pointer.
//!
//! The short path has no hooks at all: an observed team does not take it.

use std::collections::HashSet;

use sidestep_telemetry::{
    Collective, Communicator, Identity, Recorder, Segment, Side, Ticket, TimelineFile, Transfer,
};
use sidestep_transport::Direction;
use sidestep_transport::flow::PeerStats;

use super::Engine;
use super::mover::LONGEST_COPY;
use super::pair::Site;
use crate::data::Block;
use crate::{Context, Member};

#[derive(Default)]
pub(super) struct Observer(Option<Box<Observed>>);

struct Observed {
    communicator: Communicator,
    recorder: Recorder,
    calls: u64,
    /// What flow control had done about each peer at its last segment, beside the channels.
    stats: Vec<PeerStats>,
}

impl Observer {
    pub(super) fn new(context: &Context, hash: u64, rank: usize, members: &[Member]) -> Self {
        if context.simulated_host().is_some() {
            return Self(None);
        }
        let hosts: HashSet<_> = members.iter().map(|member| &member.host).collect();
        let world_ranks = members.iter().map(|member| member.world_rank).collect();
        let identity =
            Identity { hash, rank, size: members.len(), nodes: hosts.len(), world_ranks };
        let timeline = context.settings().trace().map(|directory| TimelineFile {
            directory: directory.into(),
            world_rank: Some(members[rank].world_rank),
        });
        Self(Communicator::open(identity, timeline).map(|communicator| {
            let (recorder, stats) =
                (Recorder::new(&communicator), vec![PeerStats::default(); members.len()]);
            Box::new(Observed { communicator, recorder, calls: 0, stats })
        }))
    }

    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.0.is_some()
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
        self.observer.0.as_ref().map(|observed| &observed.communicator)
    }

    /// Numbers and announces a call whose bytes this engine does not move.
    pub(crate) fn announce(&mut self, call: Collective) -> Option<Ticket> {
        self.observer.0.as_mut().map(|observed| observed.announce(call))
    }

    /// Called once every pair has its blocks, and before any byte moves.
    #[inline]
    pub(super) fn observe_start(&mut self, blocks: &mut impl FnMut(usize) -> (Block, Block)) {
        if self.observer.is_on() {
            self.report_start(blocks(0), blocks(self.call.rank).0.len());
        }
    }

    #[inline]
    pub(super) fn observe_end(&mut self) {
        if self.observer.is_on() {
            self.report_end();
        }
    }

    #[inline(never)]
    fn report_start(&mut self, first: (Block, Block), own_len: usize) {
        let Some(observed) = &mut self.observer.0 else { return };
        let address = |block: Block| block.as_contiguous().map_or(0, |start| start.addr());
        let buffers = [address(first.0), address(first.1)];
        let mut call = Collective { bytes: own_len as u64, buffers, ..Collective::default() };
        for pair in &self.pairs {
            call.bytes += pair.send.len() as u64;
            call.transfers += usize::from(pair.send.len() > 0) + usize::from(pair.recv.len() > 0);
        }
        let transfers = self.pending.iter().flat_map(|&index| {
            let (pair, peer) = (&self.pairs[index], self.wiring.channels[index].peer);
            [(Side::Send, &pair.send), (Side::Recv, &pair.recv)].map(|(side, block)| Transfer {
                peer,
                side,
                bytes: block.len() as u64,
                segment: LONGEST_COPY as u64,
            })
        });
        let ticket = observed.announce(call);
        observed.recorder.begin(ticket, transfers);
    }

    #[inline(never)]
    fn report_end(&mut self) {
        let Some(observed) = &mut self.observer.0 else { return };
        let mut routes = self.wiring.routes.iter().zip(&self.traffic);
        if let Some((_, traffic)) = routes.find(|(route, traffic)| {
            !route.port.is_mapped() && traffic.pacer.is_paced() && traffic.supplies.is_needed()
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
    pub(super) fn step_began(&mut self, direction: Direction, len: usize) {
        if let Some(observed) = &mut self.observer.0
            && len > 0
        {
            let segment = Segment { bytes: len as u64, ..Segment::default() };
            observed.recorder.post(self.channel.peer, side(direction), segment);
        }
    }

    /// Like [`step_began`](Self::step_began), for a segment that flow control has let go.
    #[inline]
    pub(super) fn paced_step_began(&mut self, direction: Direction, len: usize) {
        if let Some(observed) = &mut self.observer.0 {
            let stats = self.pacer.stats(self.index);
            let earlier = std::mem::replace(&mut observed.stats[self.index], stats);
            let segment = Segment {
                bytes: len as u64,
                is_round_trip: self.pacer.is_paced(),
                skips: (stats.skips - earlier.skips) as u32,
                is_forced: stats.forced_sends > earlier.forced_sends,
            };
            observed.recorder.post(self.channel.peer, side(direction), segment);
        }
    }

    /// The block's oldest step, if it has one, is over.
    #[inline]
    pub(super) fn step_ended(&mut self, direction: Direction) {
        if let Some(observed) = &mut self.observer.0 {
            observed.recorder.complete(self.channel.peer, side(direction));
        }
    }
}
