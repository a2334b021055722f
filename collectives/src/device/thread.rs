//! A thread that releases the streams that wait for a dead process.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use sidestep_transport::spawn_without_signals;

use super::control::Lifeline;
use super::flag::Flag;
use crate::Result;

const INTERVAL: Duration = Duration::from_millis(50);

/// It never calls the driver, in which the program may be waiting for just such a stream.
pub(super) struct Watcher(Option<(Sender<()>, JoinHandle<()>)>);

impl Watcher {
    pub(super) fn start(peers: Vec<(Lifeline, Arc<Flag>)>) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let thread = spawn_without_signals("sidestep-watch", move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let dead = peers.iter().filter(|(lifeline, _)| lifeline.check().is_err());
                dead.for_each(|(_, flag)| flag.release());
            }
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
