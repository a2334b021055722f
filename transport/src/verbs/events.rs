//! The thread that sleeps on the device's events.
//!
//! A signal takes a receive, and a sender waits while there is none. Nothing bounds what the peers
//! of many teams may send to a rank that is computing, so this polls for it when receives run low.

use std::ffi::c_int;
use std::mem;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::sync::{Arc, Mutex};

use sidestep_util::{BareThread, CheckedFd, ForkCheck, StdioGuard, lock};

use super::device::Device;
use super::receiver::Receiver;
use crate::{Error, Result};

/// How often it polls for an adapter that cannot say when receives run low.
const UNARMED_MILLISECONDS: c_int = 10;

pub(super) struct EventThread {
    thread: Option<BareThread>,
    /// Shutting it down ends the thread.
    stop: CheckedFd<UnixDatagram>,
    fork: ForkCheck,
}

impl EventThread {
    /// `device` is the receiver's, which keeps it open.
    pub(super) fn start(device: &Device, receiver: Arc<Mutex<Receiver>>) -> Result<Self> {
        let _guard = StdioGuard::hold();
        let stop = UnixDatagram::unbound().and_then(CheckedFd::new);
        let stop = stop.map_err(Error::during("open a socket"))?;
        let socket = stop.get().map_err(Error::during("open a socket"))?;
        let descriptors = [device.event_descriptor(), socket.as_raw_fd()];
        let thread = BareThread::spawn(c"sidestep-verbs", move || serve(&receiver, descriptors))
            .map_err(Error::during("start a thread (see `ulimit -u`)"))?;
        Ok(Self { thread: Some(thread), stop, fork: ForkCheck::new() })
    }
}

fn serve(receiver: &Mutex<Receiver>, descriptors: [c_int; 2]) {
    let mut waits = descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
    while waits[1].revents == 0 {
        let timeout = if lock(receiver).handle_events() { -1 } else { UNARMED_MILLISECONDS };
        // A device that has been removed reports an error for ever, after its last event.
        if waits[0].revents & !libc::POLLIN != 0 {
            return;
        }
        // SAFETY: the array is as long as is said.
        unsafe { libc::poll(waits.as_mut_ptr(), waits.len() as libc::nfds_t, timeout) };
    }
}

impl Drop for EventThread {
    fn drop(&mut self) {
        // A forked child has no such thread, and shares the socket with its parent.
        let stop = || self.stop.get().and_then(|socket| socket.shutdown(Shutdown::Both));
        if self.fork.is_child() || stop().is_err() {
            mem::forget(self.thread.take());
        }
    }
}
