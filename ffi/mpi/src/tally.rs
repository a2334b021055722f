//! Counting calls, and the time in them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::error::Pass;
use crate::lock;
use crate::run::Run;

/// Reading the clock twice would add a fifth to a small call. So of the calls up to this size,
/// only the first few and then one in each period are timed from their start.
const SMALL_CALL: usize = 32 << 10;
const FIRST_CALLS: u64 = 64;
/// Prime, so that it falls in step with no loop of the program's.
const PERIOD: u32 = 31;
/// A small call that took longer without waiting was interrupted, and is no guide to the others.
const LONGEST_SAMPLE: Duration = Duration::from_micros(100);

/// The process's totals. A communicator's own figures join them when it goes.
#[derive(Clone)]
pub(crate) struct Totals {
    pub(crate) taken: u64,
    pub(crate) passed: BTreeMap<&'static str, u64>,
    pub(crate) time: Duration,
}

static TOTALS: Mutex<Totals> =
    Mutex::new(Totals { taken: 0, passed: BTreeMap::new(), time: Duration::ZERO });

pub(crate) fn totals() -> Totals {
    lock(&TOTALS).clone()
}

pub(crate) fn add_passed(why: Pass) {
    *lock(&TOTALS).passed.entry(why.name()).or_default() += 1;
}

pub(crate) fn add_time(time: Duration) {
    lock(&TOTALS).time += time;
}

/// The calls taken on one communicator.
#[derive(Default)]
pub(crate) struct Meter {
    calls: u64,
    time: Duration,
}

/// One call's clock readings.
pub(crate) struct Lap {
    /// The start, and how many calls this one stands for.
    start: Option<(Instant, u32)>,
    /// Waiting for a late peer is timed in every call, as a sample could miss it.
    waiting_since: Option<Instant>,
}

impl Meter {
    #[inline(always)]
    pub(crate) fn start(&self, run: &Run, bytes: usize) -> Lap {
        let weight = if run.is_timed { self.weight(bytes) } else { 0 };
        Lap { start: (weight > 0).then(|| (Instant::now(), weight)), waiting_since: None }
    }

    #[inline(always)]
    fn weight(&self, bytes: usize) -> u32 {
        if bytes > SMALL_CALL || self.calls < FIRST_CALLS {
            1
        } else if self.calls.is_multiple_of(PERIOD.into()) {
            PERIOD
        } else {
            0
        }
    }

    #[inline(always)]
    pub(crate) fn finish(&mut self, lap: Lap) {
        self.calls += 1;
        if lap.start.is_some() || lap.waiting_since.is_some() {
            self.time += lap.time(Instant::now());
        }
    }

    pub(crate) fn add_to_totals(self) {
        let mut totals = lock(&TOTALS);
        totals.taken += self.calls;
        totals.time += self.time;
    }
}

impl Lap {
    #[inline]
    pub(crate) fn note_waiting(&mut self) {
        self.waiting_since.get_or_insert_with(Instant::now);
    }

    #[inline(never)]
    fn time(&self, end: Instant) -> Duration {
        let waiting_since = self.waiting_since.unwrap_or(end);
        let working = self.start.map_or(Duration::ZERO, |(start, weight)| {
            let working = waiting_since - start;
            working + working.min(LONGEST_SAMPLE) * (weight - 1)
        });
        working + (end - waiting_since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sampling_adds_up_to_the_time_spent() {
        let (work, wait) = (Duration::from_nanos(200), Duration::from_millis(3));
        let (mut meter, start) = (Meter::default(), Instant::now());
        let mut spent = Duration::ZERO;
        for call in 0..100_000 {
            let (weight, late) = (meter.weight(16), call % 10_000 == 7);
            let lap = Lap {
                start: (weight > 0).then_some((start, weight)),
                waiting_since: late.then_some(start + work),
            };
            let length = if late { work + wait } else { work };
            meter.time += lap.time(start + length);
            meter.calls += 1;
            spent += length;
        }
        assert!(meter.time.abs_diff(spent) <= work * PERIOD, "{:?} for {spent:?}", meter.time);
    }

    #[test]
    fn an_interrupted_sample_is_not_multiplied() {
        let (start, pause) = (Instant::now(), Duration::from_secs(1));
        let lap = Lap { start: Some((start, PERIOD)), waiting_since: None };
        assert!(lap.time(start + pause) <= pause + LONGEST_SAMPLE * PERIOD);
    }
}
