//! How a tag fails: telling the peers why, and taking the open call's memory back.

use std::collections::BTreeSet;
use std::time::Duration;

use sidestep_transport::flow::Nanos;
use sidestep_util::QuietFloats;

use super::op::Op;
use super::state::TeamState;
use crate::protocol::mailbox::Slot;
use crate::protocol::message::Close;
use crate::protocol::{Cause, Stage};

/// How long messages may take to leave. Only a broken link takes more than a few round trips.
pub(super) const FLUSH_PATIENCE: Nanos = Nanos::millis(1000);

#[cold]
pub(super) fn fail(team: &TeamState, op: &mut Op, cause: Cause) {
    if op.health.has_failed() {
        return;
    }
    let _quiet = QuietFloats::enter();
    if op.is_open() {
        (op.health.must_drain, op.stall.watchdog) = (true, None);
        op.end_measuring(team);
    }
    op.health.cause = Some(cause);
    op.health.report =
        op.health.error(team).and_then(|it| team.context.recorder().start_failing(&it));
}

/// Sends the close messages, and says whether that was still to do. Nothing that touches a peer's
/// buffers may be in flight.
pub(super) fn close(team: &mut TeamState, op: &mut Op) -> bool {
    if op.health.closed_at.is_some() {
        return false;
    }
    let (_quiet, rank) = (QuietFloats::enter(), team.rank());
    let cause = op.health.cause.as_ref().unwrap_or(&Cause::Left { rank }).encode(rank);
    for endpoint in op.round.endpoints.iter().filter(|it| it.stage == Stage::Open) {
        endpoint.outgoing.write(Slot::CLOSE, Close { finished: op.finished, cause });
        endpoint.publish(&mut team.rails[endpoint.rail], Slot::CLOSE, size_of::<Close>(), 1);
    }
    op.health.closed_at = Some(team.context.now());
    true
}

/// Steps a failed call towards its end, at which this rank touches no peer's memory, and no peer
/// touches the call's. Says whether anything moved.
///
/// Buffers are exposed only to peers that have entered the call, so each of them soon finishes,
/// sees the close message and answers it, or is lost.
#[cold]
pub(super) fn wind_down(team: &mut TeamState, op: &mut Op) -> bool {
    let (health, is_posting) = (&mut op.health, team.has_in_flight(op.tag));
    health.report = health.report.take().and_then(|report| report.wait(Duration::ZERO));
    if health.is_wound_down || health.report.is_some() {
        return false;
    }
    let Some(closed_at) = health.closed_at else {
        return !(is_posting && health.must_drain) && close(team, op);
    };
    // What an adapter has no room for moves only when it is polled, and this rank may never call again.
    let is_flushing = is_posting && team.context.now() < closed_at + FLUSH_PATIENCE;
    if is_flushing || exposed(op).next().is_some() {
        return false;
    }
    for index in 0..op.round.pairs.len() {
        let (pair, cx) = op.round.pair(index, &mut team.rails);
        pair.abandon(&cx);
    }
    op.end(team, true);
    op.health.is_wound_down = true;
    true
}

/// The peers that may yet touch the memory of a failed call, by their endpoints' index.
fn exposed(op: &Op) -> impl Iterator<Item = usize> {
    let pairs = op.round.pairs.iter().zip(&op.round.endpoints).filter(|_| !op.health.has_leaked);
    let exposed = pairs.filter(|(pair, it)| pair.is_exposed(it) && it.peer_close().is_none());
    exposed.map(|(_, endpoint)| endpoint.index).filter(|index| !op.health.lost.contains_key(index))
}

/// The peers that a failed call waits for.
pub(super) fn awaited(team: &TeamState, op: &Op) -> BTreeSet<usize> {
    let in_flight = team.rails.iter().flat_map(|rail| rail.awaited(op.tag));
    in_flight.filter(|_| op.health.closed_at.is_none()).chain(exposed(op)).collect()
}

/// Lets a failed call end without its peers, if they hold nothing of the user's: only rings, or
/// a relay's scratch.
pub(super) fn leak(op: &mut Op) -> bool {
    let is_relayed = op.relay.shuffle.is_running();
    let is_ours = |index: usize| is_relayed || op.round.pairs[index].exposes_only_a_ring();
    let is_safe = op.health.closed_at.is_some() && exposed(op).all(is_ours);
    if is_safe {
        if is_relayed {
            op.relay.shuffle.scratch.leak();
        }
        op.round.staging.iter_mut().for_each(|staging| staging.leak());
        op.health.has_leaked = true;
    }
    is_safe
}
