//! When a wait in which nothing moves is worth a note, a warning or an error.

use std::time::Duration;

use sidestep_transport::flow::Nanos;

use crate::Settings;

/// From here on a wait is in the report.
const NOTED_AFTER: Duration = Duration::from_millis(500);
/// A longer time between two checks was not spent waiting: the job was suspended, say.
const LONGEST_STEP: Duration = Duration::from_secs(1);

/// What a wait calls for. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Due {
    Nothing,
    Note,
    Warning,
    TimeOut,
}

/// One wait.
#[derive(Default)]
pub(crate) struct Watchdog {
    pub waited: Duration,
    last_check: Option<Nanos>,
    warned_at: Duration,
}

impl Watchdog {
    /// How often a waiting rank checks.
    pub(crate) const INTERVAL: Nanos = Nanos::millis(50);

    /// Nothing has moved since the last check.
    pub(crate) fn check(&mut self, now: Nanos, settings: &Settings) -> Due {
        let last = self.last_check.replace(now).unwrap_or(now);
        self.waited += Duration::from_nanos((now - last).0).min(LONGEST_STEP);
        let is_past = |limit: Option<Duration>| limit.is_some_and(|limit| self.waited >= limit);
        if is_past(settings.timeout()) {
            Due::TimeOut
        } else if is_past(settings.stall_warning()) && self.waited >= 2 * self.warned_at {
            self.warned_at = self.waited;
            Due::Warning
        } else if is_past(Some(NOTED_AFTER)) || !self.warned_at.is_zero() {
            Due::Note
        } else {
            Due::Nothing
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dues(warning: u64, timeout: u64, seconds: impl Iterator<Item = u64>) -> Vec<(u64, Due)> {
        let [warning, timeout] =
            [warning, timeout].map(|it| (it > 0).then(|| Duration::from_secs(it)));
        let settings = Settings::builder().stall_warning(warning).timeout(timeout).build().unwrap();
        let mut watchdog = Watchdog::default();
        let dues = seconds.map(|at| (at, watchdog.check(Nanos::millis(1000 * at), &settings)));
        dues.filter(|(_, due)| *due > Due::Note).collect()
    }

    #[test]
    fn warnings_come_at_doubling_waits_until_the_time_out() {
        let warning = |at| (at, Due::Warning);
        assert_eq!(dues(3, 20, 0..=20), [warning(3), warning(6), warning(12), (20, Due::TimeOut)]);
        assert_eq!(dues(0, 0, 0..1000), []);
    }

    #[test]
    fn a_suspended_job_has_not_waited() {
        assert_eq!(dues(5, 10, [0, 1, 7200, 7201].into_iter()), []);
    }
}
