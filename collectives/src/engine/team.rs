//! One rank's side of one team.

use sidestep_transport::flow::Nanos;

use super::failure::Health;
use super::network::Network;
use super::op::Op;
use super::round::Options;
use super::state::TeamState;
use super::watchdog;
use crate::args::CollArgs;
use crate::observe::Watchdog;
use crate::protocol::{Cause, Rail, Tag, Wireup};
use crate::select::Roster;
use crate::{Context, Counters, Result};

pub(crate) struct Engine {
    pub(super) team: TeamState,
    /// By tag.
    pub(super) ops: Vec<Op>,
    pub(super) network: Network,
    pub(super) health: Health,
}

impl Engine {
    /// `invite_len` is the room for an invitation, if set-up has left links out.
    pub(crate) fn new(
        context: &Context,
        roster: Roster,
        wireup: Wireup,
        invite_len: Option<usize>,
    ) -> Self {
        let (team, endpoints) = TeamState::new(context, roster, wireup, invite_len.is_some());
        let mut op = Op::new(&team, Tag::DEFAULT, endpoints);
        op.relay.invite_len = invite_len;
        context.team_formed();
        Self { team, ops: vec![op], network: Network::default(), health: Health::default() }
    }

    pub(crate) fn roster(&self) -> &Roster {
        &self.team.roster
    }

    pub(crate) fn counters(&self) -> Counters {
        self.team.counters(&self.ops[0].round.endpoints)
    }

    /// Enters a call, once the tag's last one is over. Says whether it has ended well already, as it
    /// does if it is short and the peers are on time.
    #[inline(always)]
    pub(crate) fn start(&mut self, tag: Tag, args: CollArgs<'_>, options: Options) -> bool {
        let op = &mut self.ops[tag.index()];
        debug_assert!(!op.is_open() || self.health.has_failed());
        op.round.call.seq += 1;
        !self.health.has_failed()
            && op.start(&mut self.team, args, options).unwrap_or_else(|cause| {
                self.health.fail(&self.team, &mut self.ops, cause);
                false
            })
    }

    /// Fails the team in place of the tag's next call, so that the peers do not wait for this rank.
    #[cold]
    pub(crate) fn refuse(&mut self, tag: Tag, cause: Cause) {
        self.fail(cause);
        self.ops[tag.index()].round.call.seq += 1;
    }

    pub(super) fn fail(&mut self, cause: Cause) {
        self.health.fail(&self.team, &mut self.ops, cause);
    }

    /// Advances every open call. Says whether anything moved: if not, nothing can until a peer or
    /// the network does.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        if !self.health.has_failed() {
            match self.advance() {
                Ok(has_moved) => return has_moved,
                Err(cause) => self.fail(cause),
            }
        }
        self.health.wind_down(&mut self.team, &mut self.ops)
    }

    #[inline]
    fn advance(&mut self) -> std::result::Result<bool, Cause> {
        let Self { team, ops, network, .. } = self;
        let mut has_moved = team.has_network && network.step_pairs(team, ops)?;
        for op in ops.iter_mut().filter(|op| op.is_open()) {
            if !team.has_network {
                op.step_pairs(team, 0, usize::MAX)?;
            }
            has_moved |= op.end_step(team)?;
        }
        Ok(has_moved)
    }

    /// The outcome of the tag's last call, if that is over. After an error no peer touches the
    /// call's memory any more.
    #[inline]
    pub(crate) fn test(&self, tag: Tag) -> Option<Result<()>> {
        match self.ops[tag.index()].is_open() {
            false => Some(Ok(())),
            true => self.health.outcome(&self.team).map(Err),
        }
    }

    /// Asks after the peers of each call for which that is due. Call it now and then, when idle.
    pub(crate) fn watch_peers(&mut self, now: Nanos) {
        for nth in 0..self.ops.len() {
            let (op, next) = (&mut self.ops[nth], now + Watchdog::INTERVAL);
            if op.is_open() && now >= *op.stall.next_check.get_or_insert(next) {
                op.stall.next_check = Some(next);
                let cause = watchdog::check(&self.team, op, &mut self.health, now);
                cause.into_iter().for_each(|cause| self.fail(cause));
            }
        }
    }

    /// Tells the peers that this rank makes no further call. No call may be open.
    pub(super) fn close(&mut self) {
        self.health.close(&mut self.team, &self.ops);
    }

    /// Polls for the messages that belong to no call. Says whether they have all left.
    pub(super) fn poll_messages(&mut self) -> bool {
        if self.health.has_failed() || !self.ops.iter().any(Op::is_open) {
            return Rail::drain_all(&mut self.team.rails);
        }
        self.progress();
        !self.team.rails.iter().any(|rail| rail.has_in_flight(Tag::DEFAULT))
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let context = self.team.context.clone();
        let is_inherited = context.is_inherited();
        if !is_inherited {
            self.close();
            context.recorder().close(self.team.stats.as_ref().map(|it| it.1), &self.counters());
        }
        let mut wireup =
            Wireup { endpoints: Vec::new(), rails: std::mem::take(&mut self.team.rails) };
        for op in &mut self.ops {
            wireup.endpoints.append(&mut op.round.endpoints);
            op.relay.shuffle.scratch = Default::default();
        }
        // In a child, the mailboxes and connections are the parent's.
        if is_inherited { std::mem::forget(wireup) } else { context.team_dropped(wireup) }
    }
}
