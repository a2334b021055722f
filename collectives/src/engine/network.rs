//! Drives the rails that post: completions feed flow control, which hands out the next turns.

use sidestep_transport::flow::Nanos;
use sidestep_transport::{Completion, Direction};

use super::Engine;
use super::failure::Cause;
use crate::protocol::rail::{Posted, Purpose};
use crate::protocol::wiring::index_of;

/// Bounds what is posted between two polls when nothing else does.
const SEGMENTS_PER_POLL: usize = 64;

impl Engine {
    /// Says whether anything completed or was posted.
    pub(crate) unsafe fn drive_network(&mut self) -> Result<bool, Cause> {
        let mut changed = false;
        for rail in 0..self.wiring.rails.len() {
            if self.wiring.rails[rail].interface.is_mapped() {
                continue;
            }
            let mut completions = std::mem::take(&mut self.completions);
            self.wiring.rails[rail].poll(&mut completions);
            changed |= !completions.is_empty();
            let now = self.context.now();
            // Every completion is retired, or winding down would wait for it.
            let mut outcome = Ok(());
            for completion in completions.drain(..) {
                outcome = outcome.and(self.complete(rail, completion, now));
            }
            self.completions = completions;
            outcome?;
            self.watch_for_loss(rail, now);
            // SAFETY: the caller's promise.
            changed |= unsafe { self.post_segments(rail, now) };
        }
        Ok(changed)
    }

    fn complete(&mut self, rail: usize, completion: Completion, now: Nanos) -> Result<(), Cause> {
        let Posted { peer, purpose } = self.wiring.rails[rail].retire(&completion);
        let index = index_of(peer, self.call.rank);
        if let Purpose::Segment { sent_at, .. } = purpose
            && self.traffic[rail].pacer.is_paced()
        {
            self.meter.round_trip(index, now - sent_at);
        }
        let (pair, mut site) = self.site(index);
        if let Err(cause) = completion.result {
            // A peer that has finished the call got everything, and only its answer was lost.
            if site.endpoint.farewell().is_none_or(|last| last.finished < site.call.number) {
                return Err(Cause::lost(site.endpoint, cause));
            }
        }
        let direction = match purpose {
            Purpose::Message => {
                // The header is a pair's first message, and an eager block has gone with it.
                if pair.send.len() <= site.endpoint.eager_limit {
                    site.step_ended(Direction::Put);
                }
                return Ok(());
            }
            Purpose::Probe { direction, sent_at } => {
                site.pacer.flow.probed(now - sent_at);
                direction
            }
            Purpose::Segment { direction, segment, bounce, .. } => {
                site.step_ended(direction);
                if site.pacer.is_paced() {
                    site.pacer.flow.acked(segment, now);
                }
                if let Some(bounce) = bounce {
                    site.supplies.free_bounce(bounce);
                }
                direction
            }
        };
        if let Some(mover) = pair.mover(direction) {
            mover.in_flight -= 1;
            mover.signal_end_if_due(&mut site);
        }
        Ok(())
    }

    fn watch_for_loss(&mut self, rail: usize, now: Nanos) {
        let flow = &mut self.traffic[rail].pacer.flow;
        let interface = &self.wiring.rails[rail].interface;
        if flow.take_suspicion() && interface.with(|transport| transport.has_seen_loss()) {
            flow.lost();
        }
        while let Some(index) = self.traffic[rail].pacer.flow.overdue(now) {
            let (pair, mut site) = self.site(index);
            for direction in [Direction::Put, Direction::Get] {
                if let Some(mover) = pair.mover(direction).filter(|mover| mover.in_flight > 0) {
                    mover.probe(&mut site);
                    break;
                }
            }
        }
    }

    unsafe fn post_segments(&mut self, rail: usize, now: Nanos) -> bool {
        let mut posted = false;
        for _ in 0..SEGMENTS_PER_POLL {
            let Some(turn) = self.traffic[rail].pacer.flow.next(now) else { break };
            let (pair, mut site) = self.site(turn.peer);
            let Some(mover) = pair.movable(site.endpoint) else { continue };
            // SAFETY: the caller's promise.
            let had_buffer = unsafe { mover.post_segment(&mut site, turn, now) };
            if pair.movable(site.endpoint).is_some() {
                site.pacer.ready(turn.peer);
            }
            if !had_buffer {
                break;
            }
            posted = true;
        }
        posted
    }
}
