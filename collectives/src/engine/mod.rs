//! The exchange engine: one rank's side of one team.
//!
//! [`Engine::start`] and [`Engine::progress`] never block, so one thread can step many ranks.
//! Waiting is a layer above, in `wait`.

mod aside;
mod connecting;
mod control;
mod entering;
mod exchange;
pub(crate) mod failure;
mod helping;
mod lap;
mod lender;
mod meter;
#[cfg(test)]
pub(crate) mod model;
mod network;
pub(crate) mod observer;
mod own;
mod polling;
mod queue;
mod rounds;
mod scratch;
mod short;
mod stall;
mod stepping;
#[cfg(test)]
mod tests;
mod thread;
mod ticket;
mod wait;

use std::collections::VecDeque;
use std::sync::Arc;

use sidestep_transport::flow::PeerStats;
use sidestep_transport::{Completion, Direction, ProcessId};

use self::connecting::Connecting;
pub(crate) use self::control::Lifeline;
pub use self::exchange::Persistent;
use self::failure::{Cause, Health};
pub use self::helping::help_all_teams;
pub(crate) use self::lender::Lender;
use self::meter::{Meter, longest_block};
use self::observer::Observer;
use self::own::Own;
pub(crate) use self::polling::Spin;
use self::rounds::Rounds;
pub(crate) use self::rounds::Shuffled;
use self::short::Caller;
use self::stall::Stall;
pub use self::ticket::Ticket;
pub(crate) use self::wait::{AbortOnUnwind, Pause};
use crate::args::{Block, CollArgs, Stores};
pub(crate) use crate::args::{Form, Placement};
use crate::memory::Registration;
use crate::protocol::mailbox::Scheme;
use crate::protocol::pacer::Pacer;
use crate::protocol::pair::{Pair, Sent, Site};
use crate::protocol::staging::Supplies;
pub(crate) use crate::protocol::wiring::Wiring;
use crate::protocol::wiring::index_of;
use crate::schedule::Nodes;
pub(crate) use crate::select::Oversubscription;
use crate::select::Roster;
use crate::select::{Selector, Way};
use crate::{Context, Counters, Member, Result};

/// How many peers are looked at between two polls of the network.
const PEERS_PER_POLL: usize = 32;
/// The rank's own block is copied in pieces of this size, whenever the peers leave time for it.
const OWN_PIECE: usize = 32 << 10;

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
pub(crate) struct Call {
    pub rank: usize,
    /// Counts from 1, so that zeroed memory holds no signal.
    pub number: u64,
    /// Whether a receive block may be left partly unfilled.
    pub takes_less: bool,
    /// That of the open round, as are the fields below.
    pub placement: Placement,
    pub scheme: Scheme,
    /// The side that should move long blocks, unless that is left to each rail.
    pub direction: Option<Direction>,
    pub stores: Stores,
}

/// What the engine keeps for each rail.
struct Traffic {
    supplies: Supplies,
    pacer: Pacer,
    sent: Sent,
}

pub(crate) struct Engine {
    members: Vec<Member>,
    ids: Vec<ProcessId>,
    nodes: Nodes,
    selector: Selector,
    oversubscription: Oversubscription,
    wiring: Wiring,
    traffic: Vec<Traffic>,
    has_network: bool,
    /// In a team of one node, the longest block with which a call is short.
    short_limit: Option<usize>,
    call: Call,
    /// Beside the endpoints.
    pairs: Vec<Pair>,
    /// The pairs that are not done, the next to look at first.
    pending: VecDeque<usize>,
    own: Own,
    rounds: Rounds,
    connecting: Option<Connecting>,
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
    pub(crate) fn new(context: &Context, roster: Roster, wiring: Wiring) -> Self {
        let Roster { hash, rank, members, ids, nodes, ranks_per_core, .. } = roster;
        let peers = wiring.endpoints.len();
        let traffic = wiring.rails.iter().map(|rail| Traffic {
            supplies: Supplies::new(ranks_per_core),
            pacer: Pacer::new(context.settings(), rail, peers),
            sent: Sent::default(),
        });
        let has_network = wiring.rails.iter().any(|rail| !rail.interface.is_mapped());
        let eager_limit = wiring.endpoints.first().map_or(usize::MAX, |peer| peer.limits.direct);
        let observer = Observer::new(context, hash, rank, &members);
        context.team_formed();
        Self {
            meter: Meter::new(context, &members, &wiring),
            stall: Stall::default(),
            members,
            ids,
            selector: Selector::new(context.settings(), &nodes),
            nodes,
            oversubscription: Oversubscription::of(ranks_per_core),
            traffic: traffic.collect(),
            has_network,
            short_limit: (!has_network && !observer.is_on()).then_some(eager_limit),
            wiring,
            call: Call {
                rank,
                number: 0,
                takes_less: false,
                placement: Placement::Separate,
                scheme: Scheme::Direct,
                direction: None,
                stores: Stores::Cached,
            },
            pairs: (0..peers).map(|_| Pair::new()).collect(),
            pending: VecDeque::with_capacity(peers),
            own: Own::NONE,
            rounds: Rounds::default(),
            connecting: None,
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

    pub(crate) fn nodes(&self) -> &Nodes {
        &self.nodes
    }

    /// Enters a call in which `blocks(peer)` are what goes to, and comes from, each rank.
    /// `blocks` may be asked more than once for a rank.
    ///
    /// It is `Done` already if it is short and the peers are on time.
    #[inline(always)]
    pub(crate) fn start(&mut self, args: CollArgs<'_>) -> Progress {
        // SAFETY: `CollArgs` keeps its blocks alive.
        unsafe {
            self.begin(args.form(), (args.placement(), Caller::GoesOn), |peer| args.pair(peer))
        }
    }

    #[inline(always)]
    unsafe fn begin(
        &mut self,
        form: Form,
        (placement, caller): (Placement, Caller),
        mut blocks: impl FnMut(usize) -> (Block, Block),
    ) -> Progress {
        if self.health.has_failed() {
            return Progress::Busy;
        }
        self.call.number += 1;
        self.call.placement = placement;
        self.call.takes_less = form == Form::AtMost;
        let size = self.size();
        let way = match form {
            Form::Even => self.selector.for_even(blocks(self.call.rank).0.len()),
            Form::Listed | Form::AtMost => self.selector.for_listed(),
        };
        let longest = longest_block(size, &mut blocks);
        let is_short =
            matches!(way, Way::Direct(_)) && self.short_limit.is_some_and(|it| longest <= it);
        if self.meter.is_counting {
            self.count_call(longest, is_short);
        }
        // SAFETY: the caller's promise.
        let entered = unsafe {
            if is_short {
                self.enter_short(caller, blocks)
            } else {
                self.enter(way, blocks).map(|()| Progress::Busy)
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
        let mut counters = Counters { calls_relayed: self.rounds.relayed, ..Counters::default() };
        for (rail, Traffic { sent, .. }) in self.wiring.rails.iter().zip(&self.traffic) {
            counters.add_sent(rail.interface.kind, rail.uses_tcp, sent.by_path());
        }
        for (index, stats) in self.flow_stats() {
            counters.add_flow(self.members[self.wiring.endpoints[index].peer].world_rank, stats);
        }
        counters
    }

    /// For each peer on a network, by its place among the endpoints.
    fn flow_stats(&self) -> impl Iterator<Item = (usize, PeerStats)> {
        let endpoints = self.wiring.endpoints.iter().enumerate().filter(|(_, it)| !it.is_mapped);
        endpoints.map(|(index, endpoint)| (index, self.traffic[endpoint.rail].pacer.stats(index)))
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
        let is_round_over = self.pending.is_empty()
            && self.wiring.rails.iter().all(|rail| rail.in_flight.is_empty());
        if is_round_over && self.rounds.relay.is_some() {
            self.give_back_supplies();
            self.meter.end_round();
            // SAFETY: the caller's promise.
            return unsafe { self.advance_relay() };
        }
        if !changed || self.pending.is_empty() {
            let is_last = self.pending.is_empty() && !self.has_network;
            let most = if is_last { usize::MAX } else { OWN_PIECE };
            // SAFETY: the caller's promise.
            changed |= unsafe { self.own.copy(most, self.call.stores) };
        }
        if is_round_over && self.own.left() == 0 {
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
        let rail = site.endpoint.rail;
        let is_done = pair.is_done();
        self.pending.pop_front();
        if !is_done {
            self.pending.push_back(index);
        }
        if changed && self.call.placement == Placement::InPlace {
            let order = &mut self.traffic[rail].supplies.swap_order;
            while order.front().is_some_and(|&earliest| self.pairs[earliest].has_received()) {
                order.pop_front();
            }
        }
        Ok(changed)
    }

    #[inline]
    fn give_back_supplies(&mut self) {
        for (rail, traffic) in self.wiring.rails.iter().zip(&mut self.traffic) {
            if traffic.supplies.is_needed() {
                traffic.supplies.give_back(&rail.interface);
                if !rail.interface.is_mapped() {
                    rail.interface.remember(traffic.pacer.flow.path());
                }
            }
        }
    }

    #[inline]
    fn site(&mut self, index: usize) -> (&mut Pair, Site<'_>) {
        let endpoint = &mut self.wiring.endpoints[index];
        let Traffic { supplies, pacer, sent } = &mut self.traffic[endpoint.rail];
        let rail = &mut self.wiring.rails[endpoint.rail];
        let (context, call, observer) = (&self.context, &self.call, &mut self.observer);
        (
            &mut self.pairs[index],
            Site { context, call, index, endpoint, rail, supplies, pacer, sent, observer },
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
        self.rounds.scratch = Default::default();
        self.context.team_dropped(std::mem::take(&mut self.wiring));
    }
}
