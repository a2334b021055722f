//! A plain alltoall from C that differs from the thread's last one at most in its buffers.
//!
//! Reading the arguments anew would take a third of a small call.

use std::ptr::NonNull;

use crate::call::{Binding, Call, Form};
use crate::communicator::{Communicator, Workspace};
use crate::error::Failure;
use crate::job::Job;

/// A call that was served, and whose datatypes were dense.
pub(crate) struct Repeat {
    counts: [u32; 2],
    /// The two datatypes and the communicator.
    handles: [usize; 3],
    communicator: NonNull<Communicator>,
    block_len: usize,
    buffer_len: usize,
}

impl Repeat {
    /// # Safety
    /// `call` has just been served with `workspace`.
    #[inline]
    pub(crate) unsafe fn of(
        call: &Call,
        communicator: &Communicator,
        workspace: &Workspace,
    ) -> Option<Self> {
        let (Form::Plain, Binding::C, &[_, sent, send_type, _, received, receive_type, comm]) =
            (call.form, call.binding, call.words)
        else {
            return None;
        };
        // SAFETY: the workspace still holds the call's datatypes.
        let block_len = unsafe { workspace.plan.dense_len() }?;
        Some(Self {
            counts: [sent as u32, received as u32],
            handles: [send_type, receive_type, comm],
            communicator: communicator.into(),
            block_len,
            buffer_len: workspace.plan.bytes() / 2,
        })
    }

    /// `None` leaves the call to be read in full.
    ///
    /// # Safety
    /// `words` are a program's arguments, and no handle has been freed since [`of`](Self::of).
    #[inline(always)]
    pub(crate) unsafe fn serve(
        &self,
        job: &Job,
        [send, sent, send_type, receive, received, receive_type, comm]: [usize; 7],
        workspace: &mut Workspace,
    ) -> Option<Result<(), Box<Failure>>> {
        let in_place = job.host.family.in_place();
        let is_buffer = |buffer| buffer != 0 && buffer != in_place;
        let is_repeat = sent as u32 == self.counts[0]
            && received as u32 == self.counts[1]
            && send_type == self.handles[0]
            && receive_type == self.handles[1]
            && comm == self.handles[2]
            && is_buffer(send)
            && is_buffer(receive)
            && send.abs_diff(receive) >= self.buffer_len
            && workspace.host_buffers.cover(job, [send, receive]);
        if !is_repeat {
            return None;
        }
        // SAFETY: the caller's promise keeps the communicator alive, and the blocks what they were.
        unsafe { self.communicator.as_ref().alltoall_bytes(job, [send, receive], self.block_len) }
    }
}
