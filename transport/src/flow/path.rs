//! What acknowledgements have taught about the network.

use super::{Config, Nanos};

const LEAST_BUDGET: f64 = 65536.0;
/// On top of the pipe itself, the budget lets this much queue, in time and in bytes.
const QUEUE_TIME: Nanos = Nanos::millis(2);
const QUEUE_BYTES: f64 = 524288.0;
const BUDGETS_PER_SAMPLE: usize = 4;

/// The estimates behind the budget. They outlast a call, and seed a new team.
#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    /// The least round trip of an empty operation.
    base: Option<Nanos>,
    /// A moving average of acknowledged bytes per nanosecond.
    rate: Option<f64>,
    sample_bytes: usize,
    sample_time: Nanos,
}

impl Path {
    pub(super) fn on_probe(&mut self, round_trip: Nanos) {
        self.base = Some(self.base.map_or(round_trip, |base| base.min(round_trip)));
    }

    /// `bytes` were acknowledged after `busy` more time with something in flight.
    pub(super) fn on_ack(&mut self, bytes: usize, busy: Nanos, budget: usize) {
        self.sample_bytes += bytes;
        self.sample_time += busy;
        if self.sample_bytes >= BUDGETS_PER_SAMPLE * budget && self.sample_time.0 > 0 {
            let sample = self.sample_bytes as f64 / self.sample_time.0 as f64;
            self.rate = Some(self.rate.map_or(sample, |rate| rate + (sample - rate) / 4.0));
            (self.sample_bytes, self.sample_time) = (0, Nanos(0));
        }
    }

    pub(super) fn budget(&self, config: &Config) -> usize {
        let sharers = f64::from(config.adapter_sharers);
        let rate = self.rate.unwrap_or(0.0);
        let pipe = 2.0 * rate * self.base.unwrap_or_default().0 as f64;
        let queue = (rate * QUEUE_TIME.0 as f64).min(QUEUE_BYTES / sharers);
        let budget = (pipe + queue).max(LEAST_BUDGET / sharers);
        (budget * f64::from(config.budget_percent) / 100.0) as usize
    }

    /// The round trip of a segment on a healthy path, the sender's own queue included.
    pub(super) fn estimate(&self, budget: usize) -> Option<Nanos> {
        Some(self.base.unwrap_or_default() + Nanos((budget as f64 / self.rate?) as u64))
    }
}
