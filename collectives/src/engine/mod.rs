//! The exchange engine: one rank's side of one team.
//!
//! [`Engine::start`] and [`Engine::progress`] never block, so one thread can step many ranks.
//! Waiting is a layer above, in `wait`.

mod area;
mod control;
mod crowding;
mod failure;
mod header;
mod lap;
mod meter;
mod mover;
mod network;
mod observer;
mod own;
mod pacer;
mod pair;
mod polling;
mod short;
mod stall;
mod stepping;
mod supplies;
mod wait;
mod wiring;

use std::collections::VecDeque;
use std::sync::Arc;

use sidestep_transport::Completion;
use sidestep_transport::flow::PeerStats;

pub(crate) use self::area::Area;
use self::area::Header;
pub(crate) use self::control::Lifeline;
pub(crate) use self::crowding::Crowding;
use self::failure::{Cause, Health};
use self::meter::{Meter, longest_block};
use self::observer::Observer;
use self::own::Own;
use self::pacer::Pacer;
use self::pair::{Pair, Sent, Site};
pub(crate) use self::polling::Spin;
use self::stall::Stall;
use self::supplies::Supplies;
pub(crate) use self::wait::{AbortOnUnwind, Pause};
use self::wiring::index_of;
pub(crate) use self::wiring::{Channel, Route, Wiring};
use crate::context::Registration;
use crate::data::{Block, Stores};
use crate::{Context, Counters, Error, Member, Result};

/// How many peers are looked at between two polls of the network.
const PEERS_PER_POLL: usize = 32;
/// The rank's own block is copied in pieces of this size, whenever the peers leave time for it.
const OWN_PIECE: usize = 32 << 10;

/// Whether a call receives into the blocks that it sends from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// What is sent and what is received do not overlap.
    Separate,
    /// Each peer's block is replaced by that peer's.
    InPlace,
}

/// What one look at a call found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// The call is over.
    Done,
    /// Something moved.
    Busy,
    /// Nothing can move until a peer or the network does.
    Idle,
}

/// What all pairs of the open call share.
#[derive(Clone, Copy)]
struct Call {
    rank: usize,
    /// Counts from 1, so that zeroed memory holds no signal.
    number: u64,
    placement: Placement,
    stores: Stores,
}

/// What the engine keeps for each route.
struct Traffic {
    supplies: Supplies,
    pacer: Pacer,
    sent: Sent,
}

pub(crate) struct Engine {
    members: Vec<Member>,
    crowding: Crowding,
    wiring: Wiring,
    traffic: Vec<Traffic>,
    has_network: bool,
    /// In a team of one node, the longest block with which a call is short.
    short_limit: Option<usize>,
    call: Call,
    /// Beside the channels.
    pairs: Vec<Pair>,
    /// The pairs that are not done, the next to look at first.
    pending: VecDeque<usize>,
    own: Own,
    /// Those of the plan whose call is being entered.
    registrations: Vec<Arc<Registration>>,
    /// The last call that ended well.
    finished: u64,
    health: Health,
    meter: Meter,
    stall: Stall,
    completions: Vec<Completion>,
    observer: Observer,
    context: Context,
}

impl Engine {
    pub(crate) fn new(
        context: &Context,
        hash: u64,
        rank: usize,
        members: Vec<Member>,
        wiring: Wiring,
        crowding: Crowding,
    ) -> Self {
        let peers = wiring.channels.len();
        let traffic = wiring.routes.iter().map(|route| Traffic {
            supplies: Supplies::default(),
            pacer: Pacer::new(context.settings(), route, peers),
            sent: Sent::default(),
        });
        let has_network = wiring.routes.iter().any(|route| !route.port.is_mapped());
        let eager_limit = wiring.routes.first().map_or(usize::MAX, |route| route.eager_limit);
        let observer = Observer::new(context, hash, rank, &members);
        context.team_formed();
        Self {
            meter: Meter::new(context, &members, &wiring),
            stall: Stall::default(),
            members,
            crowding,
            traffic: traffic.collect(),
            has_network,
            short_limit: (!has_network && !observer.is_on()).then_some(eager_limit),
            wiring,
            call: Call { rank, number: 0, placement: Placement::Separate, stores: Stores::Cached },
            pairs: (0..peers).map(|_| Pair::new()).collect(),
            pending: VecDeque::with_capacity(peers),
            own: Own::NONE,
            registrations: Vec::new(),
            finished: 0,
            health: Health::default(),
            completions: Vec::new(),
            observer,
            context: context.clone(),
        }
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn rank(&self) -> usize {
        self.call.rank
    }

    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// Enters a call in which `blocks(peer)` are what goes to, and comes from, each rank.
    /// `blocks` may be asked more than once for a rank.
    ///
    /// It is `Done` already if it is short and the peers are on time.
    ///
    /// # Safety
    /// The last call must be over. The blocks must be valid (see [`Block`]) until
    /// [`progress`](Self::progress) says that this one is, with `Done` or an error.
    #[inline(always)]
    pub(crate) unsafe fn start(
        &mut self,
        placement: Placement,
        mut blocks: impl FnMut(usize) -> (Block, Block),
    ) -> Progress {
        if self.health.has_failed() {
            return Progress::Busy;
        }
        self.call.number += 1;
        self.call.placement = placement;
        let size = self.size();
        let is_short = self.short_limit.is_some_and(|limit| {
            (0..size).map(&mut blocks).all(|(send, recv)| send.len().max(recv.len()) <= limit)
        });
        if self.meter.is_counting {
            self.count_call(longest_block(size, &mut blocks), is_short);
        }
        // SAFETY: the caller's promise.
        let entered = unsafe {
            if is_short {
                self.enter_short(placement, blocks)
            } else {
                self.enter(blocks).map(|()| Progress::Busy)
            }
        };
        if self.meter.is_timing() && matches!(entered, Ok(Progress::Done)) {
            self.measure_end();
        }
        entered.unwrap_or_else(|cause| {
            self.fail(cause);
            Progress::Busy
        })
    }

    /// Advances the open call. After an error no peer touches the call's memory any more.
    #[inline]
    pub(crate) fn progress(&mut self) -> Result<Progress> {
        if !self.health.has_failed() {
            self.measure_look();
            // SAFETY: `start` has the promise for the blocks.
            match unsafe { self.advance() } {
                Ok(progress) => return Ok(self.note_progress(progress)),
                Err(cause) => self.fail(cause),
            }
        }
        self.wind_down()
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut counters = Counters::default();
        for (route, Traffic { sent, .. }) in self.wiring.routes.iter().zip(&self.traffic) {
            counters.add_sent(route.port.kind, route.uses_tcp, sent.by_path());
        }
        for (index, stats) in self.flow_stats() {
            counters.add_flow(self.members[self.wiring.channels[index].peer].world_rank, stats);
        }
        counters
    }

    /// For each peer on a network, by its place among the channels.
    fn flow_stats(&self) -> impl Iterator<Item = (usize, PeerStats)> {
        let channels = self.wiring.channels.iter().enumerate().filter(|(_, it)| !it.is_mapped);
        channels.map(|(index, channel)| (index, self.traffic[channel.route].pacer.stats(index)))
    }

    #[inline(never)]
    unsafe fn enter(
        &mut self,
        mut blocks: impl FnMut(usize) -> (Block, Block),
    ) -> std::result::Result<(), Cause> {
        let (rank, size) = (self.call.rank, self.size());
        self.own = Own::new(rank, self.call.placement, blocks(rank))?;
        let mut received = self.own.left();

        // In place, ranks whose numbers have the same sum come at the same turn on both sides.
        let mut peer = match self.call.placement {
            Placement::Separate => rank,
            Placement::InPlace => size - rank,
        };
        for _ in 0..size {
            peer = if peer >= size { 0 } else { peer };
            if peer != rank {
                received =
                    received.saturating_add(self.enlist(index_of(peer, rank), blocks(peer))?);
            }
            peer += 1;
        }
        self.call.stores = Stores::for_total(received, self.crowding.cached_bytes());

        for (route, traffic) in self.wiring.routes.iter().zip(&mut self.traffic) {
            let Traffic { supplies, pacer, .. } = traffic;
            pacer.announcement = None;
            if supplies.is_needed() {
                supplies.stage(&self.context, &route.port, self.crowding)?;
                if !route.port.is_mapped() {
                    pacer.begin(supplies.outgoing.blocks);
                    if self.call.placement == Placement::Separate {
                        // SAFETY: the caller's promise.
                        unsafe { supplies.export(&self.context, &route.port, &self.registrations) };
                    }
                }
            }
        }
        self.observe_start(&mut blocks);
        for turn in 0..self.pending.len() {
            let (pair, mut site) = self.site(self.pending[turn]);
            // SAFETY: the caller's promise.
            unsafe { pair.enter(&mut site) };
        }
        Ok(())
    }

    /// Notes what a pair will need, and returns the bytes that it receives.
    #[inline]
    fn enlist(
        &mut self,
        index: usize,
        blocks: (Block, Block),
    ) -> std::result::Result<usize, Cause> {
        let (Pair { send, recv, .. }, channel) =
            (&mut self.pairs[index], &self.wiring.channels[index]);
        (*send, *recv) = blocks;
        self.pending.push_back(index);
        let longer = send.len().max(recv.len());
        if longer > channel.eager_limit {
            if longer as u64 > Header::MAX_LEN {
                let problem = format!("a block of {longer} bytes is longer than any memory");
                return Err(Cause::Own(Box::new(Error::InvalidArgument(problem))));
            }
            let supplies = &mut self.traffic[channel.route].supplies;
            if send.len() > channel.eager_limit {
                supplies.outgoing.add(send);
            }
            if recv.len() > channel.eager_limit {
                supplies.incoming.add(recv);
                if self.call.placement == Placement::InPlace {
                    supplies.swap_order.push_back(index);
                }
            }
        }
        Ok(recv.len())
    }

    unsafe fn advance(&mut self) -> std::result::Result<Progress, Cause> {
        let mut unseen = self.pending.len();
        let mut changed = false;
        loop {
            let batch = unseen.min(PEERS_PER_POLL);
            for _ in 0..batch {
                // SAFETY: the caller's promise.
                changed |= unsafe { self.visit_next() }?;
            }
            unseen -= batch;
            if self.has_network {
                // SAFETY: the caller's promise.
                changed |= unsafe { self.drive_network() }?;
            }
            if changed || unseen == 0 {
                break;
            }
        }
        if !changed || self.pending.is_empty() {
            let is_last = self.pending.is_empty() && !self.has_network;
            let most = if is_last { usize::MAX } else { OWN_PIECE };
            // SAFETY: the caller's promise.
            changed |= unsafe { self.own.copy(most, self.call.stores) };
        }
        let is_over = self.pending.is_empty()
            && self.own.left() == 0
            && self.wiring.routes.iter().all(|route| route.in_flight.is_empty());
        if is_over {
            self.finished = self.call.number;
            self.observe_end();
            self.give_back_supplies();
            return Ok(Progress::Done);
        }
        Ok(if changed { Progress::Busy } else { Progress::Idle })
    }

    #[inline]
    unsafe fn visit_next(&mut self) -> std::result::Result<bool, Cause> {
        let Some(&index) = self.pending.front() else { return Ok(false) };
        let (pair, mut site) = self.site(index);
        // SAFETY: the caller's promise.
        let changed = unsafe { pair.advance(&mut site) }?;
        let route = site.channel.route;
        let is_done = pair.is_done();
        self.pending.pop_front();
        if !is_done {
            self.pending.push_back(index);
        }
        if changed && self.call.placement == Placement::InPlace {
            let order = &mut self.traffic[route].supplies.swap_order;
            while order.front().is_some_and(|&earliest| self.pairs[earliest].has_received()) {
                order.pop_front();
            }
        }
        Ok(changed)
    }

    #[inline]
    fn give_back_supplies(&mut self) {
        for (route, traffic) in self.wiring.routes.iter().zip(&mut self.traffic) {
            if traffic.supplies.is_needed() {
                traffic.supplies.give_back(&route.port);
                if !route.port.is_mapped() {
                    route.port.remember(traffic.pacer.flow.path());
                }
            }
        }
    }

    #[inline]
    fn site(&mut self, index: usize) -> (&mut Pair, Site<'_>) {
        let channel = &mut self.wiring.channels[index];
        let Traffic { supplies, pacer, sent } = &mut self.traffic[channel.route];
        let route = &mut self.wiring.routes[channel.route];
        let (context, call, observer) = (&self.context, &self.call, &mut self.observer);
        (
            &mut self.pairs[index],
            Site { context, call, index, channel, route, supplies, pacer, sent, observer },
        )
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.context.is_inherited() {
            // The mailboxes and connections are the parent's.
            return std::mem::forget(std::mem::take(&mut self.wiring));
        }
        self.leave();
        self.context.recorder().close(self.meter.key(), &self.counters());
        self.context.team_dropped(std::mem::take(&mut self.wiring));
    }
}
