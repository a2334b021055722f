//! The nonblocking calls.

use std::ops::Range;

use bytemuck::Pod;

use super::owned::{OwnedSlice, slice};
use super::request::Request;
use super::team::Team;
use crate::Result;
use crate::args::CollArgs;
use crate::engine::{EngineHandle, Ticket};

/// Calls that return at once. The [`Request`] has the outcome, and any error in the arguments.
///
/// Each counts as one of the calls that every rank makes in the same order, and it meets a peer's
/// blocking call as well as another request.
impl Team {
    /// Starts [`alltoall`](Self::alltoall).
    pub fn start_alltoall<T: Pod, S: OwnedSlice<T>, R: OwnedSlice<T>>(
        &mut self,
        mut send: S,
        mut recv: R,
    ) -> Request<(S, R)> {
        let (sent, received) = (slice(&mut send), slice(&mut recv));
        // SAFETY: the request hides the buffers until the call has ended.
        let args = unsafe { self.checker.even(Some(sent), received) };
        Request::new(start(&mut self.engine, args), (send, recv))
    }

    /// Starts [`alltoall_in_place`](Self::alltoall_in_place).
    pub fn start_alltoall_in_place<T: Pod, D: OwnedSlice<T>>(&mut self, mut data: D) -> Request<D> {
        let all = slice(&mut data);
        // SAFETY: the request hides the buffers until the call has ended.
        let args = unsafe { self.checker.even(None, all) };
        Request::new(start(&mut self.engine, args), data)
    }

    /// Starts [`alltoallv`](Self::alltoallv).
    pub fn start_alltoallv<T: Pod, S: OwnedSlice<T>, R: OwnedSlice<T>>(
        &mut self,
        mut send: S,
        send_blocks: &[Range<usize>],
        mut recv: R,
        recv_blocks: &[Range<usize>],
    ) -> Request<(S, R)> {
        let (sent, received) = (slice(&mut send), slice(&mut recv));
        // SAFETY: the request hides the buffers until the call has ended.
        let args =
            unsafe { self.checker.listed(Some((sent, send_blocks)), (received, recv_blocks)) };
        Request::new(start(&mut self.engine, args), (send, recv))
    }

    /// Starts [`alltoallv_in_place`](Self::alltoallv_in_place).
    pub fn start_alltoallv_in_place<T: Pod, D: OwnedSlice<T>>(
        &mut self,
        mut data: D,
        blocks: &[Range<usize>],
    ) -> Request<D> {
        let all = slice(&mut data);
        // SAFETY: the request hides the buffers until the call has ended.
        let args = unsafe { self.checker.listed(None, (all, blocks)) };
        Request::new(start(&mut self.engine, args), data)
    }
}

#[inline]
fn start(engine: &mut EngineHandle, args: Result<CollArgs<'_>>) -> Ticket {
    match args {
        Ok(args) => engine.start(args),
        Err(error) => Ticket::failed(engine.refuse(error)),
    }
}
