//! The device side's threads.

use std::thread::JoinHandle;

use sidestep_transport::spawn_without_signals;

use crate::Result;

/// Dropping it joins the thread, so declare it after the channel whose closing ends the thread.
pub(super) struct Thread(Option<JoinHandle<()>>);

impl Thread {
    pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<Self> {
        Ok(Self(Some(spawn_without_signals(name, work)?)))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}
