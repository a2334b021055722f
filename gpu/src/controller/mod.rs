//! Moves work between partitions as a trace says.

mod error;
mod log;
#[cfg(test)]
mod model;
mod options;
mod schedule;
mod streams;
mod switcher;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::Write;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

pub use error::ControllerError;
use error::Result;
use log::Lines;
pub use options::{ControllerOptions, Placement, SwitchSync};
use schedule::{Moment, Schedule};
use sidestep_util::warn;
use streams::Bundle;
use switcher::{Saved, Switcher};

use crate::{Clock, Current, Device, Partition, Role, Share, Stream};

/// Hands out streams whose SM count follows a [`Trace`](crate::Trace).
///
/// Every context and stream is made at the start. Each role acts as one ordered stream, whichever
/// partition it is in at the moment.
///
/// ```no_run
/// use sidestep_gpu::{Controller, ControllerOptions, Device, Role, Trace};
///
/// # fn launch(_stream: *mut std::ffi::c_void) {}
/// let trace = Some(Trace::parse("step,num_sms\n0,16\n100,64\n")?);
/// let options = ControllerOptions { trace, ..ControllerOptions::default() };
/// let mut controller = Controller::new(&Device::open(0)?, &options)?;
/// controller.log_operations(std::fs::File::create("operations.jsonl")?)?;
/// for step in 0..200 {
///     let mut scope = controller.step_scope(step)?;
///     scope.run(Role::Compute, "forward", &[512, 512, 64], |stream| launch(stream.as_raw()))?;
/// }
/// controller.close()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Controller(Switcher<Bundle>);

impl Controller {
    /// Makes a partition for each SM count in the trace, and one for the whole share.
    ///
    /// Unless the options are strict, a count that cannot be had is rounded up, at most to the whole
    /// share, and a driver without green contexts gets the off backend. Either warns on stderr.
    ///
    /// # Errors
    /// If there is no such share, the options and the trace name different clocks, the options are
    /// strict and cannot be met, or the driver fails.
    pub fn new(device: &Device, options: &ControllerOptions) -> Result<Self> {
        let share = options.enabled.then(|| Share::new(device, options.share)).transpose()?;
        let Some(share) = share.filter(Share::is_green) else {
            let traced = Partition::ordinary(device, options.share.priority)?;
            let levels = vec![Bundle { compute: traced.clone(), traced }];
            return Ok(Self(Switcher::new(Schedule::fixed(), levels, options.switch_sync)));
        };
        let (schedule, warning) = Schedule::new(options, &share.sm_counts())?;
        warning.into_iter().for_each(warn);
        let bundle = |(level, &sms): (usize, &u32)| {
            let traced = share.communication(sms)?;
            let apart = options.placement == Placement::ComputeApart && level != schedule.whole();
            let compute = if apart { share.compute(sms)? } else { traced.clone() };
            Ok(Bundle { traced, compute })
        };
        let levels = schedule.sm_counts().iter().enumerate().map(bundle).collect::<Result<_>>()?;
        Ok(Self(Switcher::new(schedule, levels, options.switch_sync)))
    }

    /// The clock that it follows, or `None` if it follows no trace.
    pub fn clock(&self) -> Option<Clock> {
        self.0.clock()
    }

    /// The SM count that a scope or an activation chose, or else the whole share's.
    /// It is 0 on the off backend, and once closed.
    pub fn sm_count(&self) -> u32 {
        self.0.sm_count()
    }

    /// How often work has moved to another SM count. It starts on the whole share.
    pub fn switch_count(&self) -> u64 {
        self.0.switch_count
    }

    /// How long the host has spent in those switches.
    pub fn switch_time(&self) -> Duration {
        self.0.switch_time
    }

    /// The stream for `role` at [`sm_count`](Self::sm_count). Ask again after a switch: work put
    /// into an earlier stream is not ordered with the rest.
    ///
    /// # Errors
    /// If the controller is closed, or the driver fails.
    pub fn stream(&mut self, role: Role) -> Result<&Stream> {
        Ok(self.0.streams()?.stream(role))
    }

    /// Switches to the SM count of `step`, and makes the compute stream's context current on this
    /// thread. Dropping the scope restores the earlier count and context.
    ///
    /// # Errors
    /// If the trace runs on the wall clock, the controller is closed, or the driver fails.
    pub fn step_scope(&mut self, step: u64) -> Result<Scope<'_>> {
        self.scope(Moment::Step(step))
    }

    /// As [`step_scope`](Self::step_scope), for a time on the caller's clock.
    ///
    /// # Errors
    /// If the trace runs on the step clock, the controller is closed, or the driver fails.
    pub fn time_scope(&mut self, elapsed: Duration) -> Result<Scope<'_>> {
        self.scope(Moment::Time(elapsed))
    }

    fn scope(&mut self, moment: Moment) -> Result<Scope<'_>> {
        Ok(Scope { saved: Some(self.0.enter(moment)?), controller: self })
    }

    /// Switches to the SM count of `step` until further notice, and returns that count.
    /// The thread's current context stays as it is.
    ///
    /// # Errors
    /// As for [`step_scope`](Self::step_scope).
    pub fn activate_for_step(&mut self, step: u64) -> Result<u32> {
        self.0.activate(Moment::Step(step)).map(|()| self.sm_count())
    }

    /// As [`activate_for_step`](Self::activate_for_step), for a time on the caller's clock.
    ///
    /// # Errors
    /// As for [`time_scope`](Self::time_scope).
    pub fn activate_for_time(&mut self, elapsed: Duration) -> Result<u32> {
        self.0.activate(Moment::Time(elapsed)).map(|()| self.sm_count())
    }

    /// Ends an activation, so that [`run`](Self::run) follows the controller's own clock again.
    pub fn deactivate(&mut self) {
        self.0.deactivate();
    }

    /// Runs one operation, such as a kernel or a collective: `work` enqueues it on the stream that it
    /// is given, whose context is current meanwhile. `phase` and `shape` only go to the log.
    ///
    /// It uses the SM count that a scope or an activation chose. Without one it looks the count up:
    /// each operation is a step, and the wall clock starts at the first.
    ///
    /// # Errors
    /// If the controller is closed, or the driver fails.
    pub fn run<T>(
        &mut self,
        role: Role,
        phase: &str,
        shape: &[u64],
        work: impl FnOnce(&Stream) -> T,
    ) -> Result<T> {
        self.0.run(Instant::now(), (role, phase, shape), |bundle| work(bundle.stream(role)))
    }

    /// Writes a JSON line with GPU times for each later [`run`](Self::run), once the GPU has done it.
    /// The operations' index and the controller's own clock start again.
    ///
    /// # Errors
    /// If the controller is closed, or as for [`flush`](Self::flush), which it does first.
    pub fn log_operations(&mut self, writer: impl Write + Send + 'static) -> Result<()> {
        self.0.log_operations(Lines::new(writer))
    }

    /// Writes a JSON line with host times for each later switch.
    ///
    /// # Errors
    /// As for [`log_operations`](Self::log_operations).
    pub fn log_switches(&mut self, writer: impl Write + Send + 'static) -> Result<()> {
        self.0.log_switches(Lines::new(writer))
    }

    /// Waits for the operations that are not logged yet, and writes the logs out.
    ///
    /// # Errors
    /// If an operation failed, or a write did. A failed write never fails an operation.
    pub fn flush(&mut self) -> Result<()> {
        self.0.flush()
    }

    /// Waits for all work, finishes the logs, and releases the streams and contexts. Closing again
    /// does nothing. Dropping the controller closes it, and prints any error.
    ///
    /// # Errors
    /// If work on the GPU failed, or a log could not be written. It is closed all the same.
    pub fn close(&mut self) -> Result<()> {
        self.0.close()
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.close().unwrap_or_else(warn);
    }
}

impl fmt::Debug for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Controller")
            .field("clock", &self.clock())
            .field("sm_count", &self.sm_count())
            .field("switch_count", &self.switch_count())
            .finish_non_exhaustive()
    }
}

/// A [`Controller`] that is held at one SM count until this is dropped. Scopes nest.
#[derive(Debug)]
#[must_use = "the SM count holds only while the scope lives"]
pub struct Scope<'a> {
    controller: &'a mut Controller,
    saved: Option<Saved<Current>>,
}

impl Deref for Scope<'_> {
    type Target = Controller;

    fn deref(&self) -> &Controller {
        self.controller
    }
}

impl DerefMut for Scope<'_> {
    fn deref_mut(&mut self) -> &mut Controller {
        self.controller
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        if let Some(saved) = self.saved.take() {
            self.controller.0.leave(saved);
        }
    }
}
