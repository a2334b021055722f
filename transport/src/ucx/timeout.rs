//! Times how long a link has waited with nothing ending. UCX has timers only for what is in flight,
//! so it never notices a peer that acknowledged a question and died before answering.

use std::time::{Duration, Instant};

/// As long as UCX itself waits for a datagram's acknowledgement.
pub(super) const LIMIT: Duration = Duration::from_secs(30);

/// A longer gap between two looks is this process's own absence, as when a whole job is suspended.
const LONGEST_GAP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Timeout {
    pub(super) lasted: Duration,
    looked: Option<Instant>,
    /// Whether anything has ever ended, which proves that wire-up did.
    pub(super) was_ever_reset: bool,
}

impl Timeout {
    pub(super) fn reset(&mut self) {
        *self = Self { was_ever_reset: true, ..Self::default() };
    }

    /// Looks at a link that is waiting, and says whether its silence has reached the limit.
    pub(super) fn has_expired(&mut self, now: Instant) -> bool {
        self.lasted +=
            self.looked.replace(now).map_or(Duration::ZERO, |then| LONGEST_GAP.min(now - then));
        self.lasted >= LIMIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unbroken_time_that_was_watched_counts() {
        let (mut timeout, start) = (Timeout::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(!(0..30).any(|second| timeout.has_expired(at(second))));
        timeout.reset();
        assert!(!timeout.has_expired(at(30)));
        assert_eq!((3600..).find(|&second| timeout.has_expired(at(second))), Some(3628));
    }
}
