//! How a team fails: telling the peers why, and taking the open calls' memory back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sidestep_transport::flow::Nanos;
use sidestep_util::QuietFloats;

use super::op::Op;
use super::state::TeamState;
use crate::Error;
use crate::observe::PendingWrite;
use crate::protocol::mailbox::Slot;
use crate::protocol::message::Close;
use crate::protocol::{Cause, Rail, Stage};

/// How long messages may take to leave. Only a broken link takes more than a few round trips.
pub(super) const FLUSH_PATIENCE: Nanos = Nanos::millis(1000);

/// A failure in any call fails them all.
#[derive(Default)]
pub(super) struct Health {
    cause: Option<Cause>,
    /// Peers hear of a failure only once it is in the report, as they may have the job killed.
    report: Option<PendingWrite>,
    /// A call was open at the failure, so an operation in flight may touch a peer's buffer.
    must_drain: bool,
    closed_at: Option<Nanos>,
    /// Every open call has its memory back.
    is_wound_down: bool,
    /// The ops whose exposed memory has been leaked, so that nobody need be waited for.
    leaked: BTreeSet<usize>,
    /// Peers whose links are lost, by their endpoints' index, and since when.
    pub lost: BTreeMap<usize, Nanos>,
}

impl Health {
    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.cause.is_some()
    }

    pub(super) fn is_reporting(&self) -> bool {
        self.report.is_some()
    }

    pub(super) fn error(&self, team: &TeamState) -> Option<Error> {
        Some(self.cause.as_ref()?.error(&team.roster.members, team.rank()))
    }

    /// The error, once the open calls may return it.
    #[inline]
    pub(super) fn outcome(&self, team: &TeamState) -> Option<Error> {
        self.is_wound_down.then(|| self.error(team))?
    }

    #[cold]
    pub(super) fn fail(&mut self, team: &TeamState, ops: &mut [Op], cause: Cause) {
        if self.has_failed() {
            return;
        }
        let _quiet = QuietFloats::enter();
        for op in ops.iter_mut().filter(|op| op.is_open()) {
            (self.must_drain, op.stall.watchdog) = (true, None);
            op.end_measuring(team);
        }
        self.cause = Some(cause);
        self.report = self.error(team).and_then(|it| team.context.recorder().start_failing(&it));
    }

    /// Sends the close messages, once. Nothing that touches a peer's buffers may be in flight.
    pub(super) fn close(&mut self, team: &mut TeamState, ops: &[Op]) -> Nanos {
        *self.closed_at.get_or_insert_with(|| {
            let (_quiet, rank) = (QuietFloats::enter(), team.rank());
            let cause = self.cause.as_ref().unwrap_or(&Cause::Left { rank }).encode(rank);
            // A peer keeps all of its mailboxes until the default tag's message, so that goes last.
            for op in ops.iter().rev() {
                for endpoint in op.round.endpoints.iter().filter(|it| it.stage == Stage::Open) {
                    endpoint.outgoing.write(Slot::CLOSE, Close { finished: op.finished, cause });
                    endpoint.publish(
                        &mut team.rails[endpoint.rail],
                        Slot::CLOSE,
                        size_of::<Close>(),
                        1,
                    );
                }
            }
            team.context.now()
        })
    }

    /// Says whether this step has ended the open calls: this rank touches no peer's memory, and no
    /// peer touches theirs.
    ///
    /// Buffers are exposed only to peers that have entered the call, so each of them soon finishes,
    /// sees the close message and answers it, or is lost.
    #[cold]
    pub(super) fn wind_down(&mut self, team: &mut TeamState, ops: &mut [Op]) -> bool {
        self.report = self.report.take().and_then(|report| report.wait(Duration::ZERO));
        let is_busy =
            !Rail::drain_all(&mut team.rails) && self.must_drain && self.closed_at.is_none();
        if self.is_wound_down || self.is_reporting() || is_busy {
            return false;
        }
        // What an adapter has no room for moves only when it is polled, and this rank may never call again.
        let deadline = self.close(team, ops) + FLUSH_PATIENCE;
        let is_flushing = !Rail::drain_all(&mut team.rails) && team.context.now() < deadline;
        if is_flushing || ops.iter().any(|op| self.exposed(op).next().is_some()) {
            return false;
        }
        for op in ops {
            for index in 0..op.round.pairs.len() {
                let (pair, cx) = op.round.pair(index, &mut team.rails);
                pair.abandon(&cx);
            }
            op.end(team, true);
        }
        self.is_wound_down = true;
        true
    }

    /// The peers that may yet touch the memory of a failed call, by their endpoints' index.
    fn exposed(&self, op: &Op) -> impl Iterator<Item = usize> {
        let pairs = op.round.pairs.iter().zip(&op.round.endpoints);
        let pairs = pairs.filter(|_| !self.leaked.contains(&op.tag.index()));
        let exposed = pairs.filter(|(pair, it)| pair.is_exposed(it) && it.peer_close().is_none());
        exposed.map(|(_, endpoint)| endpoint.index).filter(|index| !self.lost.contains_key(index))
    }

    /// The peers that a failed call waits for.
    pub(super) fn awaited(&self, team: &TeamState, op: &Op) -> BTreeSet<usize> {
        let in_flight = team.rails.iter().flat_map(|rail| rail.awaited(op.tag));
        in_flight.filter(|_| self.closed_at.is_none()).chain(self.exposed(op)).collect()
    }

    /// Lets a failed call end without its peers, if they hold nothing of the user's: only rings, or
    /// a relay's scratch.
    pub(super) fn leak(&mut self, op: &mut Op) -> bool {
        let is_relayed = op.relay.shuffle.is_running();
        let is_ours = |index: usize| is_relayed || op.round.pairs[index].exposes_only_a_ring();
        let is_safe = self.closed_at.is_some() && self.exposed(op).all(is_ours);
        if is_safe {
            if is_relayed {
                op.relay.shuffle.scratch.leak();
            }
            op.round.staging.iter_mut().for_each(|staging| staging.leak());
            self.leaked.insert(op.tag.index());
        }
        is_safe
    }
}
