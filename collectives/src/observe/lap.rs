//! The time in one call, from as few readings of the clock as will do.

use sidestep_transport::flow::Nanos;

/// Reading the clock twice would add a fifth to a short call. So only the first few of those, and
/// then one in each period, are timed from their start.
const FIRST_CALLS: u64 = 64;
/// Prime, so that it falls in step with no loop of the program's.
const PERIOD: u32 = 31;
/// A short call that took longer without waiting was interrupted, and is no guide to the others.
const LONGEST_SAMPLE: Nanos = Nanos::micros(100);

#[derive(Default)]
pub(super) struct Lap {
    /// The start, and how many calls this one stands for.
    start: Option<(Nanos, u32)>,
    /// Waiting for a late peer is timed in every call, as a sample could miss it.
    waiting_since: Option<Nanos>,
}

impl Lap {
    /// How many calls the one after `earlier_calls` is timed for.
    #[inline(always)]
    pub(super) fn weight(earlier_calls: u64, is_short: bool) -> u32 {
        if !is_short || earlier_calls < FIRST_CALLS {
            1
        } else if earlier_calls.is_multiple_of(PERIOD.into()) {
            PERIOD
        } else {
            0
        }
    }

    pub(super) fn started(now: Nanos, weight: u32) -> Self {
        Self { start: Some((now, weight)), waiting_since: None }
    }

    /// Whether it stands for one call, and so needs no [`note_waiting`](Self::note_waiting).
    pub(super) fn is_exact(&self) -> bool {
        matches!(self.start, Some((_, 1)))
    }

    pub(super) fn note_waiting(&mut self, now: Nanos) {
        self.waiting_since.get_or_insert(now);
    }

    pub(super) fn time(&self, end: Nanos) -> Nanos {
        let waiting_since = self.waiting_since.unwrap_or(end);
        let working = self.start.map_or(Nanos(0), |(start, weight)| {
            let working = waiting_since - start;
            working + Nanos(working.min(LONGEST_SAMPLE).0 * u64::from(weight - 1))
        });
        working + (end - waiting_since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sampling_adds_up_to_the_time_spent() {
        let (work, wait) = (Nanos(200), Nanos::millis(3));
        let (mut measured, mut spent) = (Nanos(0), Nanos(0));
        for call in 0..100_000 {
            let (weight, late) = (Lap::weight(call, true), call % 10_000 == 7);
            let lap = Lap {
                start: (weight > 0).then_some((Nanos(0), weight)),
                waiting_since: late.then_some(work),
            };
            let length = if late { work + wait } else { work };
            measured += lap.time(length);
            spent += length;
        }
        assert!(measured.0.abs_diff(spent.0) <= work.0 * u64::from(PERIOD), "{measured:?}");
    }

    #[test]
    fn an_interrupted_sample_is_not_multiplied() {
        let pause = Nanos::millis(1000);
        let time = Lap::started(Nanos(0), PERIOD).time(pause);
        assert!(time <= pause + Nanos(LONGEST_SAMPLE.0 * u64::from(PERIOD)));
    }
}
