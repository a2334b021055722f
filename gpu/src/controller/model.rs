//! A GPU on a virtual clock: a stream is the time at which its work will end.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::error::{ControllerError, Result};
use super::log::Mark;
use super::streams::Streams;
use crate::Role;

#[derive(Default)]
pub(super) struct Gpu {
    /// The host's time in microseconds. Only waiting, or the test, moves it.
    pub(super) now: Cell<u64>,
    /// The thread's stack of current contexts, by SM count.
    pub(super) contexts: RefCell<Vec<u32>>,
    pub(super) capturing: Cell<bool>,
    pub(super) was_reset: Cell<bool>,
}

pub(super) struct Level {
    pub(super) gpu: Rc<Gpu>,
    pub(super) sms: u32,
    pub(super) ends: [Cell<u64>; 4],
}

pub(super) struct Point(Rc<Gpu>, u64);

pub(super) struct Entered(Rc<Gpu>);

impl Gpu {
    fn wait_until(&self, time: u64) {
        self.now.set(self.now.get().max(time));
    }
}

impl Level {
    /// Enqueues a kernel, and returns when it starts.
    pub(super) fn launch(&self, role: Role, micros: u64) -> u64 {
        let end = &self.ends[role as usize];
        let start = end.get().max(self.gpu.now.get());
        end.set(start + micros);
        start
    }
}

impl Streams for Level {
    type Mark = Point;
    type Guard = Entered;

    fn sm_count(&self, _: Role) -> Option<u32> {
        (self.sms > 0).then_some(self.sms)
    }

    fn is_intact(&self) -> bool {
        !self.gpu.was_reset.get()
    }

    fn enter(&self, _: Role) -> Result<Entered> {
        self.gpu.contexts.borrow_mut().push(self.sms);
        Ok(Entered(self.gpu.clone()))
    }

    fn mark(&self, role: Role) -> Result<Point> {
        if self.gpu.capturing.get() {
            return Err(ControllerError::Capturing);
        }
        Ok(Point(self.gpu.clone(), self.launch(role, 0)))
    }

    fn wait(&self, role: Role, mark: &Point) -> Result<()> {
        let end = &self.ends[role as usize];
        end.set(end.get().max(mark.1));
        Ok(())
    }

    fn synchronize(&self, role: Role) -> Result<()> {
        self.mark(role)?.wait()
    }
}

impl Mark for Point {
    fn is_passed(&self) -> Result<bool> {
        Ok(self.1 <= self.0.now.get())
    }

    fn wait(&self) -> Result<()> {
        self.0.wait_until(self.1);
        Ok(())
    }

    /// As coarse as the driver's answer.
    fn micros_after(&self, other: &Self) -> Result<f64> {
        assert!(self.is_passed()? && other.is_passed()?, "the driver would say NOT_READY");
        Ok(f64::from(((self.1 as f64 - other.1 as f64) / 1e3) as f32) * 1e3)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.contexts.borrow_mut().pop();
    }
}
