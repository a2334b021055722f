//! The controller's logic. It calls no driver, and the time is passed in.

use std::time::{Duration, Instant};

use super::SwitchSync;
use super::error::{ControllerError, Result};
use super::log::{Description, Lines, OperationLog, Switch};
use super::schedule::{Moment, Schedule};
use super::streams::Streams;
use crate::{Clock, Error, Role};

/// A *level* is an index into the schedule's SM counts, and into `levels`.
pub(super) struct Switcher<S: Streams> {
    schedule: Schedule,
    sync: SwitchSync,
    operation_log: Option<OperationLog<S::Mark>>,
    switch_log: Option<Lines>,
    /// Empty once closed.
    levels: Vec<S>,
    /// Where the latest work went. The next switch orders its streams after this level's.
    latest: usize,
    /// The level that the caller chose. While there is none, operations follow the clock.
    chosen: Option<usize>,
    created: Instant,
    first_operation: Option<Instant>,
    operations: u64,
    pub(super) switch_count: u64,
    pub(super) switch_time: Duration,
    /// A failure to order work at the end of a scope, which the next call reports.
    deferred: Option<ControllerError>,
}

/// What a scope puts back.
#[derive(Debug)]
pub(super) struct Saved<G> {
    chosen: Option<usize>,
    _context: G,
}

impl<S: Streams> Switcher<S> {
    pub(super) fn new(schedule: Schedule, levels: Vec<S>, sync: SwitchSync) -> Self {
        Self {
            latest: schedule.whole(),
            schedule,
            sync,
            operation_log: None,
            switch_log: None,
            levels,
            chosen: None,
            created: Instant::now(),
            first_operation: None,
            operations: 0,
            switch_count: 0,
            switch_time: Duration::ZERO,
            deferred: None,
        }
    }

    pub(super) fn clock(&self) -> Option<Clock> {
        self.schedule.clock()
    }

    /// The SM count of the caller's choice, or else of the whole share. 0 if there is none.
    pub(super) fn sm_count(&self) -> u32 {
        self.sms_at(self.chosen.unwrap_or(self.schedule.whole()))
    }

    fn sms_at(&self, level: usize) -> u32 {
        self.levels.get(level).and_then(|streams| streams.sm_count(Role::Send)).unwrap_or(0)
    }

    /// The streams that `sm_count` describes, ordered after all earlier work.
    pub(super) fn streams(&mut self) -> Result<&S> {
        self.switch_to(self.chosen.unwrap_or(self.schedule.whole()))
    }

    pub(super) fn activate(&mut self, moment: Moment) -> Result<()> {
        let level = self.schedule.level(moment)?;
        self.switch_to(level)?;
        self.chosen = Some(level);
        Ok(())
    }

    pub(super) fn deactivate(&mut self) {
        self.chosen = None;
    }

    pub(super) fn enter(&mut self, moment: Moment) -> Result<Saved<S::Guard>> {
        let level = self.schedule.level(moment)?;
        let _context = self.switch_to(level)?.enter(Role::Compute)?;
        Ok(Saved { chosen: self.chosen.replace(level), _context })
    }

    pub(super) fn leave(&mut self, saved: Saved<S::Guard>) {
        self.chosen = saved.chosen;
        // The caller may still hold the outer level's streams, so they are ordered at once. With no
        // outer level, staying put saves two switches between steps that have the same count.
        if let Some(outer) = saved.chosen.filter(|_| !self.levels.is_empty()) {
            self.deferred = self.switch_to(outer).err();
        }
    }

    pub(super) fn run<T>(
        &mut self,
        now: Instant,
        (role, phase, shape): (Role, &str, &[u64]),
        work: impl FnOnce(&S) -> T,
    ) -> Result<T> {
        let elapsed = now.saturating_duration_since(*self.first_operation.get_or_insert(now));
        let level = match (self.chosen, self.clock()) {
            (Some(level), _) => level,
            (None, Some(Clock::Step)) => self.schedule.level(Moment::Step(self.operations))?,
            (None, _) => self.schedule.level(Moment::Time(elapsed))?,
        };
        self.switch_to(level)?;
        let streams = &self.levels[level];
        let _context = streams.enter(role)?;
        let start = self.operation_log.as_ref().map(|_| streams.mark(role)).transpose()?;
        let index = self.operations;
        self.operations += 1;
        let outcome = work(streams);
        if let (Some(log), Some(start)) = (&mut self.operation_log, start) {
            let description =
                Description::new(index, (role, phase, shape), streams.sm_count(role), elapsed);
            log.add(description, start, streams.mark(role)?)?;
        }
        Ok(outcome)
    }

    fn switch_to(&mut self, level: usize) -> Result<&S> {
        self.deferred.take().map_or(Ok(()), Err)?;
        let new = self.levels.get(level).ok_or(ControllerError::Closed)?;
        if level == self.latest {
            return Ok(new);
        }
        let (old, began) = (&self.levels[self.latest], Instant::now());
        for role in Role::ALL {
            match self.sync {
                // Role by role: a barrier over all four could hold a receive behind the very send
                // that waits for it.
                SwitchSync::EventChain => new.wait(role, &old.mark(role)?)?,
                SwitchSync::StreamSync => old.synchronize(role)?,
                SwitchSync::None => {}
            }
        }
        let overhead = began.elapsed();
        let counts = (self.sms_at(self.latest), self.sms_at(level));
        if let Some(log) = &mut self.switch_log {
            log.write(&Switch::new(self.switch_count, counts, began - self.created, overhead));
        }
        self.latest = level;
        self.switch_count += 1;
        self.switch_time += overhead;
        Ok(new)
    }

    pub(super) fn log_operations(&mut self, lines: Lines) -> Result<()> {
        self.flush_open()?;
        self.operation_log = Some(OperationLog::new(lines));
        (self.operations, self.first_operation) = (0, None);
        Ok(())
    }

    pub(super) fn log_switches(&mut self, lines: Lines) -> Result<()> {
        self.flush_open()?;
        self.switch_log = Some(lines);
        Ok(())
    }

    fn flush_open(&mut self) -> Result<()> {
        if self.levels.is_empty() { Err(ControllerError::Closed) } else { self.flush() }
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        let operations = self.operation_log.as_mut().map_or(Ok(()), OperationLog::flush);
        operations.and(self.switch_log.as_mut().map_or(Ok(()), Lines::flush))
    }

    /// Releases everything even after a failure, and returns the first.
    pub(super) fn close(&mut self) -> Result<()> {
        let intact = self.levels.first().is_none_or(S::is_intact);
        let outcome = if intact { self.finish() } else { Err(Error::Reset.into()) };
        (self.operation_log, self.switch_log, self.deferred) = (None, None, None);
        self.levels.clear();
        outcome
    }

    fn finish(&mut self) -> Result<()> {
        let mut outcome = self.deferred.take().map_or(Ok(()), Err);
        for streams in &self.levels {
            for role in Role::ALL {
                outcome = outcome.and(streams.synchronize(role));
            }
        }
        outcome.and(self.flush())
    }
}
