//! One tag's call in progress. The tag's next call reuses it.

use std::collections::BTreeMap;

use sidestep_telemetry::TimelineFile;
use sidestep_transport::Direction;
use sidestep_transport::flow::Nanos;

use super::connect::Connecting;
use super::group::Group;
use super::own::Own;
use super::relay::{Relay, Step};
use super::round::Round;
use super::short;
use crate::args::{Block, CollArgs, Form, Placement, StoredArgs, Stores};
use crate::memory::PinId;
use crate::observe::{Events, Meter, Watchdog};
use crate::protocol::mailbox::Scheme;
use crate::protocol::{Cause, Endpoint, LONGEST_COPY, Tag, index_of};
use crate::schedule::{self, Relaying};
use crate::select::Way;

/// The rank's own block is copied in pieces of this size, whenever the peers leave time for it.
const OWN_PIECE: usize = 32 << 10;

/// How a call is made, apart from its arguments.
#[derive(Clone, Copy, Default)]
pub(crate) struct Options {
    /// Its bytes are the library's own: they are not counted, and make no events.
    pub is_internal: bool,
    /// The caller has nothing else to do until it is over.
    pub is_blocking: bool,
    /// Keeps its memory registered.
    pub pin: Option<PinId>,
}

pub(super) struct Op {
    pub tag: Tag,
    pub round: Round,
    /// The last call that ended well.
    pub finished: u64,
    own: Own,
    pub relay: Relay,
    /// In a team of one node, the longest block with which a call is short.
    short_limit: Option<usize>,
    /// While the ranks have connected only to their partners: the room for an invitation.
    pub invite_len: Option<usize>,
    /// With the call that waits for it.
    connecting: Option<Box<(Connecting, StoredArgs, Way, Options)>>,
    /// Since the last [`settle`](Self::settle).
    pub has_moved: bool,
    pub meter: Meter,
    pub stall: Stall,
}

/// What is kept while a call waits.
#[derive(Default)]
pub(super) struct Stall {
    pub next_check: Option<Nanos>,
    /// Since something last moved.
    pub watchdog: Option<Watchdog>,
    /// Whether the report shows a wait.
    pub is_noted: bool,
}

impl Op {
    pub(super) fn new(group: &Group, tag: Tag, endpoints: Vec<Endpoint>) -> Self {
        let (context, rank) = (&group.context, group.rank());
        let events = context.platform().has_events.then(|| {
            let timeline = context.settings().trace().map(|directory| TimelineFile {
                directory: directory.into(),
                world_rank: Some(group.member(rank).world_rank),
                job: context.recorder().job(),
            });
            // Telemetry takes one call at a time, so each tag is a communicator to it.
            let hash = (group.roster.hash ^ u64::from(tag.0) << 56).max(1);
            Events::open(hash, rank, &group.roster.members, timeline)
        });
        let events = events.unwrap_or_default();
        let eager_limit = endpoints.first().map_or(usize::MAX, |peer| peer.limits.direct);
        let stats = group.stats.as_ref().map(|(stats, _)| stats.clone());
        let answers_by_cpu = group.rails.iter().any(|rail| !rail.interface.limits.passive_target);
        let mut meter = Meter::new(stats, context.platform().clock.clone(), answers_by_cpu);
        meter.is_counting &= tag == Tag::DEFAULT;
        Self {
            tag,
            short_limit: (!group.has_network && events.communicator().is_none())
                .then_some(eager_limit),
            round: Round::new(group, endpoints, events),
            finished: 0,
            own: Own::NONE,
            relay: Relay::default(),
            invite_len: None,
            connecting: None,
            has_moved: false,
            meter,
            stall: Stall::default(),
        }
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.finished != self.round.call.seq
    }

    /// Enters the call that has just been numbered. Says whether it is over already.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        group: &mut Group,
        args: CollArgs<'_>,
        options: Options,
    ) -> Result<bool, Cause> {
        let call = &mut self.round.call;
        (call.placement, call.takes_less) = (args.placement(), args.form() == Form::AtMost);
        let (way, longest) = (group.selector.way(&args, call.rank), args.longest_block());
        let is_short =
            matches!(way, Way::Direct(_)) && self.short_limit.is_some_and(|it| longest <= it);
        if self.meter.is_counting {
            self.meter.count_call(group.context.recorder(), longest, is_short);
        }
        if !is_short {
            return self.enter(group, way, &{ args }, options).map(|()| false);
        }
        let mode = (options.is_blocking, !options.is_internal);
        let is_done = short::exchange(group, &mut self.round, &mut self.meter, &args, mode)?;
        if is_done {
            self.finished = self.round.call.seq;
            if self.meter.is_timing() {
                self.end_measuring(group);
            }
        }
        Ok(is_done)
    }

    #[inline(never)]
    fn enter(
        &mut self,
        group: &mut Group,
        way: Way,
        args: &CollArgs<'_>,
        options: Options,
    ) -> Result<(), Cause> {
        let _quiet = sidestep_util::QuietFloats::enter();
        self.round.call.is_payload = !options.is_internal;
        match (way, self.invite_len) {
            (_, Some(len)) if way.needs_all_links(&group.roster.nodes) => {
                let connecting = Connecting::new(group, &mut self.round.endpoints, len)?;
                self.connecting = Some(Box::new((connecting, StoredArgs::new(args), way, options)));
                self.round.call.is_payload = false;
                self.relay_invitations(group)
            }
            (Way::Direct(direction), _) => self.enter_direct(group, direction, args, options.pin),
            (Way::Relayed(relaying), _) => self.enter_relayed(group, relaying, args),
        }
    }

    /// Direct exchange is one round, in which every pair moves the user's own blocks.
    #[inline(always)]
    fn enter_direct(
        &mut self,
        group: &mut Group,
        direction: Option<Direction>,
        args: &CollArgs<'_>,
        pin: Option<PinId>,
    ) -> Result<(), Cause> {
        let (round, rank, size) = (&mut self.round, group.rank(), group.size());
        (round.call.scheme, round.call.direction) = (Scheme::Direct, direction);
        self.own = Own::new(args, rank)?;
        let mut received = self.own.left();

        // In place, ranks whose numbers have the same sum come at the same turn on both sides.
        let mut peer = match args.placement() {
            Placement::Separate => rank,
            Placement::InPlace => size - rank,
        };
        for _ in 0..size {
            peer = if peer >= size { 0 } else { peer };
            if peer != rank {
                let (send, recv) = args.pair(peer);
                // SAFETY: the blocks of `CollArgs` are valid until the call ends.
                unsafe {
                    round.enlist(index_of(peer, rank), (send, recv), (send.len(), recv.len()))
                }?;
                received = received.saturating_add(recv.len());
            }
            peer += 1;
        }
        round.call.stores = Stores::for_total(received, group.oversubscription.cached_bytes());
        if round.events.communicator().is_some() && round.call.is_payload {
            let lengths = round
                .pending
                .iter()
                .map(|&it| (round.endpoints[it].peer, round.pairs[it].lengths()));
            let bytes = (0..size).map(|peer| args.pair(peer).0.len()).sum();
            round.events.begin(args.pair(0), (bytes, LONGEST_COPY), lengths);
        }
        round.begin(group, pin);
        Ok(())
    }

    #[inline(never)]
    fn enter_relayed(
        &mut self,
        group: &mut Group,
        relaying: Relaying,
        args: &CollArgs<'_>,
    ) -> Result<(), Cause> {
        self.own = Own::new(args, group.rank())?;
        let (len, pairs) =
            (args.pair(group.rank()).0.len(), (0..group.size()).map(|it| args.pair(it)));
        self.round.call.scheme = Scheme::of(relaying);
        // SAFETY: the blocks of `CollArgs` are valid until the call ends. Only those of a plain
        // alltoall are relayed, and `Own::new` has found both sides equally long.
        let schedule = unsafe { self.relay.begin(group, relaying, len, pairs) }?;
        group.calls_relayed += 1;
        if self.round.events.communicator().is_some() {
            // A peer's transfer is all that the schedule moves to it, or from it.
            let mut totals = BTreeMap::<_, [usize; 2]>::new();
            for transfer in schedule.rounds.iter().flat_map(|round| &round.transfers) {
                let [sent, received] = totals.entry(transfer.peer).or_default();
                *sent += transfer.send.len() * len;
                *received += transfer.recv.len() * len;
            }
            let lengths = totals.iter().map(|(&peer, &lengths)| (peer, lengths));
            self.round.events.begin(args.pair(0), (len * group.size(), LONGEST_COPY), lengths);
        }
        Ok(())
    }

    fn relay_invitations(&mut self, group: &Group) -> Result<(), Cause> {
        let (len, letters) =
            self.connecting.as_mut().expect("the call is connecting").0.letters(group.size());
        self.round.call.scheme = Scheme::Connect;
        // SAFETY: `connecting` keeps the letters until this relay has ended.
        unsafe { self.relay.begin(group, Relaying::Bruck, len, letters) }.map(drop)
    }

    /// Advances `count` pairs, after `seen` in this look. Says whether any are left to see.
    #[inline]
    pub(super) fn visit(
        &mut self,
        group: &mut Group,
        seen: usize,
        count: usize,
    ) -> Result<bool, Cause> {
        let Round { call, pairs, pending, .. } = &self.round;
        if self.meter.is_on() && seen == 0 {
            self.meter.look(call.seq, pending.iter().copied(), |it| pairs[it].awaits_header());
        }
        let unseen = pending.len().saturating_sub(seen);
        self.has_moved |= self.round.visit(&mut group.rails, unseen.min(count))?;
        Ok(unseen > count)
    }

    /// Ends a look: copies the rank's own block if there is time, and ends the round or the call if
    /// it is over. Says whether anything has moved.
    #[inline]
    pub(super) fn settle(&mut self, group: &mut Group) -> Result<bool, Cause> {
        let (mut has_moved, is_through) =
            (std::mem::take(&mut self.has_moved), self.round.pending.is_empty());
        let is_posting =
            || group.has_network && group.rails.iter().any(|it| it.has_in_flight(self.tag));
        let is_round_over = is_through && !is_posting();
        if is_round_over && self.relay.is_running() {
            self.advance_relay(group)?;
            has_moved = true;
        } else if !has_moved || is_through {
            let most = if is_through && !group.has_network { usize::MAX } else { OWN_PIECE };
            has_moved |= self.own.copy(most, self.round.call.stores);
            if is_round_over && self.own.left() == 0 {
                (self.finished, self.stall.next_check, has_moved) =
                    (self.round.call.seq, None, true);
                self.end(group, false);
            }
        }
        if has_moved {
            self.stall.watchdog = None;
            if self.stall.is_noted {
                self.stall.is_noted = false;
                group.stats().inspect(|stats| stats.set_waiting(None));
            }
        }
        Ok(has_moved)
    }

    /// No peer may touch the call's memory any more.
    #[inline]
    pub(super) fn end(&mut self, group: &Group, has_failed: bool) {
        let mut used = group.rails.iter().zip(&self.round.staging).filter(|(_, it)| it.is_needed());
        let budget =
            || used.find(|(rail, _)| rail.flow.is_paced()).map(|(rail, _)| rail.flow.budget());
        self.round.events.end(has_failed, budget);
        self.round.end(&group.rails);
        if self.meter.is_on() {
            self.end_measuring(group);
        }
    }

    #[inline(never)]
    pub(super) fn end_measuring(&mut self, group: &Group) {
        self.meter.end_call();
        group.publish_counters(&self.round.endpoints);
    }

    #[inline(never)]
    fn advance_relay(&mut self, group: &mut Group) -> Result<(), Cause> {
        self.round.end(&group.rails);
        self.meter.end_round();
        match self.relay.step() {
            Step::Copied => Ok(()),
            Step::Round(schedule, nth, len) => self.enter_round(group, &schedule.rounds[nth], len),
            Step::End => self.advance_connecting(group),
        }
    }

    /// A round of a schedule, whose scratch blocks are `len` bytes long.
    fn enter_round(
        &mut self,
        group: &mut Group,
        round: &schedule::Round,
        len: usize,
    ) -> Result<(), Cause> {
        // Whatever the user's buffers are, scratch blocks do not overlap.
        let call = &mut self.round.call;
        (call.placement, call.stores, call.direction) = (Placement::Separate, Stores::Cached, None);
        for transfer in &round.transfers {
            let block = |blocks: &std::ops::Range<usize>| {
                Block::contiguous(self.relay.scratch.at(blocks.start * len), blocks.len() * len)
            };
            let (send, recv) = match &self.connecting {
                Some(waiting) => waiting.1.get().pair(transfer.peer),
                None => self.relay.pair(transfer.peer),
            };
            let (index, blocks) = (
                index_of(transfer.peer, group.rank()),
                (block(&transfer.send), block(&transfer.recv)),
            );
            // SAFETY: the schedule's blocks lie in the scratch, which outlasts the round.
            unsafe { self.round.enlist(index, blocks, (send.len(), recv.len())) }?;
        }
        self.round.begin(group, None);
        // Peers that are ahead sent their headers long ago, and will give no other sign.
        self.round.visit(&mut group.rails, round.transfers.len()).map(drop)
    }

    /// Goes on when a relay has ended, if that was one of the two that connect.
    fn advance_connecting(&mut self, group: &mut Group) -> Result<(), Cause> {
        let Some(waiting) = &mut self.connecting else { return Ok(()) };
        if !waiting.0.advance(group, &mut self.round.endpoints)? {
            return self.relay_invitations(group);
        }
        let (_, args, way, options) = *self.connecting.take().expect("it was there");
        (self.invite_len, self.relay.scratch) = Default::default();
        self.round.call.placement = args.get().placement();
        self.enter(group, way, &args.get(), options)
    }
}
