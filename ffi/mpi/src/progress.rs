//! Driving the host MPI while a call waits, so that the program's own messages keep moving.
//!
//! Testing a receive that nothing matches does so in every MPI. A probe does not: on a
//! communicator of one process, MPICH 5 only looks at its own queue.

use std::ffi::c_int;
use std::ptr;
use std::sync::Mutex;

use sidestep::raw::util::lock;

use crate::error::HostError;
use crate::host::abi::{Handle, Status};
use crate::host::{Host, pmpi};

/// No other message on the private communicator has this tag.
const TAG: c_int = 0;

/// A receive that stays open until finalize.
pub(crate) struct Progress {
    request: Mutex<Handle>,
}

impl Progress {
    /// # Safety
    /// `private` is a live communicator of this process alone.
    pub(crate) unsafe fn start(host: &Host, private: Handle) -> Result<Self, HostError> {
        let (mut request, byte) = (0, host.handles.byte);
        // SAFETY: the communicator is live, and an empty message needs no buffer.
        unsafe { pmpi!(host, irecv(ptr::null_mut(), 0, byte, 0, TAG, private, &mut request)) }?;
        Ok(Self { request: Mutex::new(host.family.handle(request)) })
    }

    /// One thread at a time may test a request, and one is enough.
    pub(crate) fn drive(&self, host: &Host) {
        if let Ok(mut request) = self.request.try_lock() {
            // SAFETY: the request is open or null. This crate runs only within the program's MPI
            // calls, so this thread may make one.
            unsafe { (host.functions.test)(&mut *request, &mut 0, &mut Status::default()) };
        }
    }

    /// Completes the receive.
    ///
    /// # Safety
    /// Called once, with the communicator given to `start`.
    pub(crate) unsafe fn finish(&self, host: &Host, private: Handle) -> Result<(), HostError> {
        // SAFETY: the empty message matches the open receive, so the wait ends.
        unsafe {
            pmpi!(host, send(ptr::null(), 0, host.handles.byte, 0, TAG, private))?;
            pmpi!(host, wait(&mut *lock(&self.request), &mut Status::default()))
        }
    }
}
