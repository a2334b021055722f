//! The controller's logs, as JSON lines.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde::Serialize;

use super::error::{ControllerError, Result};
use crate::{Event, Role};

const FORMAT: u32 = 1;

/// The driver gives milliseconds as an `f32`, which an hour from the epoch has steps of 250 µs. So
/// times are measured from an anchor that moves up whenever it is this old.
const ANCHOR_AGE_US: f64 = 1e6;

/// A point in a stream.
pub(super) trait Mark {
    fn is_passed(&self) -> Result<bool>;
    fn wait(&self) -> Result<()>;
    /// Negative if the GPU passed `other` later. It must have passed both.
    fn micros_after(&self, other: &Self) -> Result<f64>;
}

impl Mark for Event {
    fn is_passed(&self) -> Result<bool> {
        Ok(self.is_done()?)
    }

    fn wait(&self) -> Result<()> {
        Ok(self.synchronize()?)
    }

    fn micros_after(&self, other: &Self) -> Result<f64> {
        match self.since(other)? {
            Duration::ZERO => Ok(0.0 - micros(other.since(self)?)),
            later => Ok(micros(later)),
        }
    }
}

/// A writer that keeps its first error for `flush`, as a full disk must not fail a collective on
/// one rank.
pub(super) struct Lines {
    /// `None` after a failure, so that no line follows a torn one.
    writer: Option<BufWriter<Box<dyn Write + Send>>>,
    failure: Option<io::Error>,
}

impl Lines {
    pub(super) fn new(writer: impl Write + Send + 'static) -> Self {
        Self { writer: Some(BufWriter::new(Box::new(writer))), failure: None }
    }

    pub(super) fn write(&mut self, record: &impl Serialize) {
        // In one piece, so that a killed process leaves whole lines.
        self.attempt(|writer| writer.write_all((serde_json::to_string(record)? + "\n").as_bytes()));
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.attempt(|writer| writer.flush());
        self.failure.take().map(ControllerError::Log).map_or(Ok(()), Err)
    }

    fn attempt(&mut self, action: impl FnOnce(&mut dyn Write) -> io::Result<()>) {
        if let Some(Err(error)) = self.writer.as_mut().map(|writer| action(writer)) {
            (self.writer, self.failure) = (None, Some(error));
        }
    }
}

/// A line of the log of switches.
#[derive(Serialize)]
pub(super) struct Switch {
    format: u32,
    index: u64,
    from_sm_count: u32,
    to_sm_count: u32,
    host_us: f64,
    host_duration_us: f64,
}

impl Switch {
    pub(super) fn new(index: u64, counts: (u32, u32), at: Duration, took: Duration) -> Self {
        let (from_sm_count, to_sm_count) = counts;
        let (host_us, host_duration_us) = (micros(at), micros(took));
        Self { format: FORMAT, index, from_sm_count, to_sm_count, host_us, host_duration_us }
    }
}

/// What is known of an operation when it is enqueued.
#[derive(Serialize)]
pub(super) struct Description {
    index: u64,
    phase: String,
    role: Role,
    sm_count: Option<u32>,
    shape: Vec<u64>,
    host_us: f64,
}

impl Description {
    pub(super) fn new(
        index: u64,
        (role, phase, shape): (Role, &str, &[u64]),
        sm_count: Option<u32>,
        enqueued: Duration,
    ) -> Self {
        let (phase, shape) = (phase.to_owned(), shape.to_vec());
        Self { index, phase, role, sm_count, shape, host_us: micros(enqueued) }
    }
}

#[derive(Serialize)]
struct Operation {
    format: u32,
    #[serde(flatten)]
    description: Description,
    timer: &'static str,
    start_us: f64,
    end_us: f64,
    duration_us: f64,
}

/// Writes operations in the order of their indices, each once the GPU has done it.
pub(super) struct OperationLog<M> {
    lines: Lines,
    pending: VecDeque<(Description, M, M)>,
    /// An earlier start, and its time after the first.
    anchor: Option<(M, f64)>,
}

impl<M: Mark> OperationLog<M> {
    pub(super) fn new(lines: Lines) -> Self {
        Self { lines, pending: VecDeque::new(), anchor: None }
    }

    /// Never waits for the GPU.
    pub(super) fn add(&mut self, description: Description, start: M, end: M) -> Result<()> {
        self.pending.push_back((description, start, end));
        self.write_while(M::is_passed)
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        self.write_while(|end| end.wait().map(|()| true)).and(self.lines.flush())
    }

    fn write_while(&mut self, done: impl Fn(&M) -> Result<bool>) -> Result<()> {
        while self.pending.front().map_or(Ok(false), |(_, _, end)| done(end))?
            && let Some((description, start, end)) = self.pending.pop_front()
        {
            let duration_us = to_nanosecond(end.micros_after(&start)?);
            let start_us = to_nanosecond(self.time_of(start)?);
            let end_us = to_nanosecond(start_us + duration_us);
            let (format, timer) = (FORMAT, "gpu");
            let line = Operation { format, description, timer, start_us, end_us, duration_us };
            self.lines.write(&line);
        }
        Ok(())
    }

    fn time_of(&mut self, mark: M) -> Result<f64> {
        let Some((anchor, anchor_us)) = &self.anchor else {
            self.anchor = Some((mark, 0.0));
            return Ok(0.0);
        };
        let age = mark.micros_after(anchor)?;
        let time = anchor_us + age;
        if age > ANCHOR_AGE_US {
            self.anchor = Some((mark, time));
        }
        Ok(time)
    }
}

fn micros(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e3
}

fn to_nanosecond(micros: f64) -> f64 {
    (micros * 1e3).round() / 1e3
}
