//! A trace once it is read: its rows, its clock and its unit.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

/// What a trace's timestamps count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Clock {
    /// Elapsed time.
    Wall,
    /// Steps of the program, such as training steps.
    Step,
}

/// The unit of timestamps on the wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum TimeUnit {
    /// `us`
    #[serde(rename = "us")]
    Microseconds,
    /// `ms`
    #[serde(rename = "ms")]
    Milliseconds,
    /// `s`
    #[serde(rename = "s")]
    Seconds,
}

/// One row of a trace. It holds from its timestamp until the next row's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TraceRow {
    /// The row's line in the file, counted from 1.
    pub line: usize,
    /// As written: a step number, or a time in the trace's unit.
    pub timestamp: i64,
    /// How many SMs to use. Never 0.
    pub sm_count: u32,
    /// The row's free text.
    pub tag: Option<String>,
}

/// A checked trace with at least one row.
///
/// ```
/// use std::time::Duration;
/// use sidestep_gpu::Trace;
///
/// let trace = Trace::parse("# time_unit=ms\n5,16\n20,40\n")?;
/// assert_eq!(trace.at_time(Duration::from_micros(4999)), None);
/// assert_eq!(trace.at_time(Duration::from_micros(5000)), Some(16));
/// assert_eq!(trace.at_time(Duration::from_secs(60)), Some(40));
/// # Ok::<(), sidestep_gpu::TraceError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    pub(super) version: u32,
    pub(crate) stated_clock: Option<Clock>,
    pub(super) unit: TimeUnit,
    pub(super) rows: Vec<TraceRow>,
    pub(super) warnings: Vec<String>,
}

impl Trace {
    /// The format's version, 1 or 2.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The clock that the file names, or else the wall clock.
    pub fn clock(&self) -> Clock {
        self.stated_clock.unwrap_or(Clock::Wall)
    }

    /// The unit of the timestamps. It does not apply to steps.
    pub fn time_unit(&self) -> TimeUnit {
        self.unit
    }

    /// The rows, in the order of their timestamps.
    pub fn rows(&self) -> &[TraceRow] {
        &self.rows
    }

    /// What the file holds that has no effect, though its author may expect one.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The SM count at a step, or `None` before the first row.
    pub fn at_step(&self, step: u64) -> Option<u32> {
        self.at(step.into())
    }

    /// The SM count at a time, or `None` before the first row.
    pub fn at_time(&self, elapsed: Duration) -> Option<u32> {
        self.at(match self.unit {
            TimeUnit::Microseconds => elapsed.as_micros(),
            TimeUnit::Milliseconds => elapsed.as_millis(),
            TimeUnit::Seconds => elapsed.as_secs().into(),
        })
    }

    fn at(&self, timestamp: u128) -> Option<u32> {
        let timestamp = i64::try_from(timestamp).unwrap_or(i64::MAX);
        let reached = self.rows.partition_point(|row| row.timestamp <= timestamp);
        self.rows[..reached].last().map(|row| row.sm_count)
    }
}

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for TimeUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

pub(super) fn time_unit(lower: &str) -> Option<TimeUnit> {
    match lower {
        "us" | "\u{b5}s" | "\u{3bc}s" | "usec" | "microsecond" | "microseconds" => {
            Some(TimeUnit::Microseconds)
        }
        "ms" | "msec" | "millisecond" | "milliseconds" => Some(TimeUnit::Milliseconds),
        "s" | "sec" | "second" | "seconds" => Some(TimeUnit::Seconds),
        _ => None,
    }
}
