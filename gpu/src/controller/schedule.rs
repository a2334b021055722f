//! A trace, fitted to the SM counts that a GPU offers.

use std::collections::BTreeSet;
use std::time::Duration;

use super::ControllerOptions;
use super::error::{ControllerError, Result};
use crate::{Clock, Trace};

/// A point on either clock.
#[derive(Clone, Copy, Debug)]
pub(super) enum Moment {
    Step(u64),
    Time(Duration),
}

#[derive(Debug)]
pub(super) struct Schedule {
    trace: Option<(Trace, Clock)>,
    /// The counts that are ever used, ascending. The last is the whole share.
    sm_counts: Vec<u32>,
}

impl Schedule {
    /// One level, whatever the moment.
    pub(super) fn fixed() -> Self {
        Self { trace: None, sm_counts: vec![0] }
    }

    /// `available` is ascending. Also returns a warning if a count had to be changed.
    pub(super) fn new(
        options: &ControllerOptions,
        available: &[u32],
    ) -> Result<(Self, Option<String>)> {
        let mut used: BTreeSet<u32> = available.last().copied().into_iter().collect();
        let mut warning = None;
        for row in options.trace.iter().flat_map(Trace::rows) {
            let granted = available[fit(available, row.sm_count)];
            used.insert(granted);
            if granted != row.sm_count && warning.is_none() {
                let error = ControllerError::Unavailable {
                    line: row.line,
                    requested: row.sm_count,
                    available: available.to_vec(),
                };
                if options.share.strict {
                    return Err(error);
                }
                warning = Some(format!("{error}; using {granted}, and rounding other rows alike"));
            }
        }
        let trace = options.trace.clone().zip(clock_of(options)?);
        Ok((Self { trace, sm_counts: used.into_iter().collect() }, warning))
    }

    pub(super) fn sm_counts(&self) -> &[u32] {
        &self.sm_counts
    }

    pub(super) fn clock(&self) -> Option<Clock> {
        self.trace.as_ref().map(|&(_, clock)| clock)
    }

    /// The level of the whole share.
    pub(super) fn whole(&self) -> usize {
        self.sm_counts.len() - 1
    }

    /// Which of `sm_counts` holds at `moment`.
    pub(super) fn level(&self, moment: Moment) -> Result<usize> {
        let Some((trace, actual)) = &self.trace else { return Ok(self.whole()) };
        let (asked, sm_count) = match moment {
            Moment::Step(step) => (Clock::Step, trace.at_step(step)),
            Moment::Time(elapsed) => (Clock::Wall, trace.at_time(elapsed)),
        };
        if asked != *actual {
            return Err(ControllerError::WrongClock { asked, actual: *actual });
        }
        Ok(sm_count.map_or(self.whole(), |sm_count| fit(&self.sm_counts, sm_count)))
    }
}

fn clock_of(options: &ControllerOptions) -> Result<Option<Clock>> {
    let Some(trace) = &options.trace else { return Ok(None) };
    match (options.clock, trace.stated_clock) {
        (Some(asked), Some(actual)) if asked != actual => {
            Err(ControllerError::WrongClock { asked, actual })
        }
        (asked, _) => Ok(Some(asked.unwrap_or(trace.clock()))),
    }
}

/// The index of the least count that is enough, or else of the greatest.
fn fit(counts: &[u32], wanted: u32) -> usize {
    counts.partition_point(|&count| count < wanted).min(counts.len() - 1)
}
