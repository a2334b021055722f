//! A TCP sender's congestion window and timers, after CUBIC (RFC 9438) and RACK-TLP (RFC 8985).

use super::event_queue::{MILLISECOND, Picos, SECOND};

const FIRST_WINDOW: f64 = 10.0;
/// What is left of the window after a loss, and how fast it then grows.
const BETA: f64 = 0.7;
const CUBIC: f64 = 0.4;
const RENO_GROWTH: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
/// Linux's least time-out, which is also how long it allows for a delayed acknowledgement.
const LEAST_TIMEOUT: Picos = 200 * MILLISECOND;
const MOST_DOUBLINGS: u32 = 6;

#[derive(Default)]
pub(super) struct Window {
    /// In frames.
    size: f64,
    threshold: f64,
    /// The size before the last loss, and when that was.
    peak: (f64, Picos),
    round_trip: Picos,
    /// Losses before this frame belong to the last cut.
    recovery_end: u32,
    timeouts: u32,
    has_probed: bool,
}

/// What to do when no acknowledgement has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Expiry {
    /// Send the last frame again, for its acknowledgement to show what is missing.
    Probe,
    /// Count everything in flight as lost.
    Timeout,
}

impl Window {
    pub(super) fn new() -> Self {
        Self { size: FIRST_WINDOW, threshold: f64::INFINITY, ..Self::default() }
    }

    pub(super) fn allows(&self, in_flight: usize) -> bool {
        in_flight < self.size as usize
    }

    /// A frame arrived, one of `in_flight`.
    pub(super) fn on_ack(&mut self, in_flight: usize, round_trip: Picos, now: Picos) {
        self.round_trip =
            if self.round_trip == 0 { round_trip } else { (7 * self.round_trip + round_trip) / 8 };
        (self.timeouts, self.has_probed) = (0, false);
        // A window grows only while it is what holds the sender back.
        if self.size < self.threshold {
            self.size += f64::from(self.size < 2.0 * in_flight as f64);
        } else if !self.allows(in_flight) {
            let (peak, since) = self.peak;
            let back_at_peak = (peak * (1.0 - BETA) / CUBIC).cbrt();
            let target =
                peak + CUBIC * ((now - since) as f64 / SECOND as f64 - back_at_peak).powi(3);
            self.size += (target - self.size).min(self.size / 2.0).max(RENO_GROWTH) / self.size;
        }
    }

    /// Frame `lost` is missing, and `next` is the first that was never sent.
    pub(super) fn on_loss(&mut self, lost: u32, next: u32, now: Picos) {
        if lost >= self.recovery_end {
            self.peak = (self.size, now);
            self.threshold = (self.size * BETA).max(2.0);
            (self.size, self.recovery_end) = (self.threshold, next);
        }
    }

    /// How long to wait for an acknowledgement, and what to do then.
    pub(super) fn timeout(&self, acked: u32, in_flight: usize) -> (Picos, Expiry) {
        let timeout = (self.round_trip + LEAST_TIMEOUT) << self.timeouts.min(MOST_DOUBLINGS);
        if self.has_probed || acked < self.recovery_end {
            return (timeout, Expiry::Timeout);
        }
        let slack = if in_flight == 1 { LEAST_TIMEOUT } else { 2 * MILLISECOND };
        (timeout.min(2 * self.round_trip + slack), Expiry::Probe)
    }

    pub(super) fn on_probe(&mut self) {
        self.has_probed = true;
    }

    pub(super) fn on_timeout(&mut self, acked: u32, next: u32, now: Picos) {
        self.on_loss(acked, next, now);
        (self.size, self.recovery_end) = (1.0, next);
        self.timeouts += 1;
    }
}
