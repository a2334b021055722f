//! The nonblocking calls.

use std::ops::Range;

use bytemuck::Pod;

use super::{OwnedSlice, Request};
use crate::api::team::block;
use crate::engine::Exchange;
use crate::engine::{Form, Placement};
use crate::{Result, Team};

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
        let exchange = self.describe_alltoall(&mut send, &mut recv);
        // SAFETY: the blocks lie in the buffers, and those of `recv` are disjoint.
        unsafe { self.launch(exchange, (send, recv)) }
    }

    /// Starts [`alltoall_in_place`](Self::alltoall_in_place).
    pub fn start_alltoall_in_place<T: Pod, D: OwnedSlice<T>>(&mut self, mut data: D) -> Request<D> {
        let row = self.row("data", &mut data);
        let exchange = row.map(|row| Exchange::even(Placement::InPlace, row, row));
        // SAFETY: the blocks lie in the buffer, and are disjoint.
        unsafe { self.launch(exchange, data) }
    }

    /// Starts [`alltoallv`](Self::alltoallv).
    pub fn start_alltoallv<T: Pod, S: OwnedSlice<T>, R: OwnedSlice<T>>(
        &mut self,
        mut send: S,
        send_blocks: &[Range<usize>],
        mut recv: R,
        recv_blocks: &[Range<usize>],
    ) -> Request<(S, R)> {
        let exchange = self.describe_alltoallv(&mut send, send_blocks, &mut recv, recv_blocks);
        // SAFETY: the blocks lie in the buffers, and those of `recv` are disjoint.
        unsafe { self.launch(exchange, (send, recv)) }
    }

    /// Starts [`alltoallv_in_place`](Self::alltoallv_in_place).
    pub fn start_alltoallv_in_place<T: Pod, D: OwnedSlice<T>>(
        &mut self,
        mut data: D,
        blocks: &[Range<usize>],
    ) -> Request<D> {
        let start = data.first_value();
        let pairs = blocks.iter().map(|range| [block(start, range); 2].into());
        let exchange = (self.check_bounds("blocks", blocks, data.len()))
            .and_then(|()| self.check_disjoint("blocks", blocks))
            .map(|()| Exchange::listed(Form::Listed, Placement::InPlace, pairs));
        // SAFETY: the blocks lie in the buffer, and are disjoint.
        unsafe { self.launch(exchange, data) }
    }

    pub(super) fn describe_alltoall<T: Pod>(
        &mut self,
        send: &mut impl OwnedSlice<T>,
        recv: &mut impl OwnedSlice<T>,
    ) -> Result<Exchange> {
        Ok(Exchange::even(Placement::Separate, self.row("send", send)?, self.row("recv", recv)?))
    }

    pub(super) fn describe_alltoallv<T: Pod>(
        &mut self,
        send: &mut impl OwnedSlice<T>,
        send_blocks: &[Range<usize>],
        recv: &mut impl OwnedSlice<T>,
        recv_blocks: &[Range<usize>],
    ) -> Result<Exchange> {
        self.check_bounds("send_blocks", send_blocks, send.len())?;
        self.check_bounds("recv_blocks", recv_blocks, recv.len())?;
        self.check_disjoint("recv_blocks", recv_blocks)?;
        let (send, recv) = (send.first_value(), recv.first_value());
        let pairs = send_blocks.iter().zip(recv_blocks);
        let pairs = pairs.map(|(sent, received)| (block(send, sent), block(recv, received)));
        Ok(Exchange::listed(Form::Listed, Placement::Separate, pairs))
    }

    fn row<T: Pod>(
        &mut self,
        name: &str,
        values: &mut impl OwnedSlice<T>,
    ) -> Result<(*mut u8, usize)> {
        let len = self.block_len(name, values.len())?;
        Ok((values.first_value().cast(), len * size_of::<T>()))
    }

    /// # Safety
    /// The blocks must be valid for as long as `buffers` is alive and not looked into.
    unsafe fn launch<B: Send>(&mut self, exchange: Result<Exchange>, buffers: B) -> Request<B> {
        // SAFETY: the caller's promise, and a request hides its buffers until the call is over.
        let ticket = exchange.map(|it| unsafe { self.engine.start(&it, self.drive_host) });
        Request::new(ticket, buffers)
    }
}
