//! Chooses the stores with which a rank fills one peer's ring or slot, by timing them.
//!
//! The peer's cache still holds the lines from the last time. Between cores that share a cache,
//! ordinary stores take them back quickly. Between chiplets that takes up to twenty times as long
//! as streaming to memory. A virtual machine does not tell which is the case, and ranks move.

use std::time::Instant;

use crate::args::Stores;

/// A shorter fill ends in the store buffer, so its time says nothing.
const SHORTEST: usize = 2048;
/// Streaming slows the reader too, so it must be this much faster, in percent.
const TO_WIN: u64 = 250;
/// A cost that has changed by this much, in percent, calls for a new comparison.
const CHANGE: u64 = 150;
/// The fills between two checks. A check is dear where streaming wins.
const CACHED_REST: u8 = 15;
const STREAMING_REST: u8 = 47;
/// The checks between two comparisons, so that a wrong verdict does not last.
const CHECKS: u8 = 12;

/// Picoseconds for each byte.
type Cost = u64;

/// What the next fill is for.
#[derive(Clone, Copy)]
enum Step {
    Rest(u8),
    Check,
    Stream {
        cached: Cost,
    },
    /// A second look at ordinary stores, as an interruption only adds time.
    Confirm {
        cached: Cost,
        streamed: Cost,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct StoreTrial {
    verdict: Stores,
    /// The cost of ordinary stores behind it.
    cached: Cost,
    checks_left: u8,
    step: Step,
}

impl StoreTrial {
    pub(crate) const NEW: Self =
        Self { verdict: Stores::Cached, cached: 0, checks_left: 0, step: Step::Check };

    /// Has `fill` write `len` bytes.
    #[inline(always)]
    pub(crate) fn fill(&mut self, len: usize, fill: impl FnOnce(Stores)) {
        let is_timed = len >= SHORTEST && !self.rests();
        let stores = if len < SHORTEST { Stores::Cached } else { self.stores(is_timed) };
        let began = is_timed.then(Instant::now);
        fill(stores);
        if let Some(began) = began {
            self.note(began.elapsed().as_nanos() as u64 * 1000 / len as u64);
        }
    }

    pub(crate) fn streams(&self) -> bool {
        self.verdict == Stores::Streaming
    }

    /// Counts a fill of the rest, if that is not over.
    #[inline(always)]
    fn rests(&mut self) -> bool {
        let Step::Rest(left) = self.step else { return false };
        self.step = if left > 1 { Step::Rest(left - 1) } else { Step::Check };
        true
    }

    #[inline(always)]
    fn stores(&self, is_timed: bool) -> Stores {
        match self.step {
            _ if !is_timed => self.verdict,
            Step::Stream { .. } => Stores::Streaming,
            _ => Stores::Cached,
        }
    }

    #[inline(never)]
    fn note(&mut self, cost: Cost) {
        let is_steady = cost.max(self.cached) * 100 < cost.min(self.cached) * CHANGE;
        self.step = match self.step {
            Step::Check if is_steady && self.checks_left > 0 => {
                self.checks_left -= 1;
                self.rest()
            }
            Step::Rest(_) | Step::Check => Step::Stream { cached: cost },
            Step::Stream { cached } => Step::Confirm { cached, streamed: cost },
            Step::Confirm { cached, streamed } => {
                (self.cached, self.checks_left) = (cached.min(cost), CHECKS);
                let wins = self.cached * 100 > streamed * TO_WIN;
                self.verdict = if wins { Stores::Streaming } else { Stores::Cached };
                self.rest()
            }
        };
    }

    fn rest(&self) -> Step {
        Step::Rest(if self.streams() { STREAMING_REST } else { CACHED_REST })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEAR: [Cost; 2] = [45, 70];
    const FAR: [Cost; 2] = [300, 40];

    /// How many of the next `fills` stream, given what ordinary and streaming stores cost.
    fn streamed(filler: &mut StoreTrial, fills: usize, costs: [Cost; 2]) -> usize {
        let mut fill = || {
            let is_timed = !filler.rests();
            let streams = filler.stores(is_timed) == Stores::Streaming;
            if is_timed {
                filler.note(costs[usize::from(streams)]);
            }
            streams
        };
        (0..fills).filter(|_| fill()).count()
    }

    #[test]
    fn it_follows_a_rank_that_moves_and_seldom_tries_the_loser() {
        let mut filler = StoreTrial::NEW;
        for _ in 0..3 {
            streamed(&mut filler, 51, NEAR);
            assert!(streamed(&mut filler, 1000, NEAR) <= 5);
            streamed(&mut filler, 19, FAR);
            assert!(streamed(&mut filler, 1000, FAR) >= 975);
        }
    }

    #[test]
    fn page_faults_at_first_do_not_decide() {
        let mut filler = StoreTrial::NEW;
        streamed(&mut filler, 48, FAR.map(|cost| cost + 1000));
        streamed(&mut filler, 19, FAR);
        assert!(filler.streams());
    }

    #[test]
    fn one_interrupted_fill_is_outvoted_or_outlived() {
        let mut filler = StoreTrial::NEW;
        streamed(&mut filler, 1, [50_000, 70]);
        streamed(&mut filler, 2, NEAR);
        assert!(!filler.streams());

        let mut filler = StoreTrial::NEW;
        streamed(&mut filler, 3, [300, 50_000]);
        streamed(&mut filler, 220, FAR);
        assert!(filler.streams());
    }
}
