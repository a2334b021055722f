//! The calls on GPU memory.

use std::ops::Range;
use std::ptr;

use sidestep_gpu::{DeviceSlice, Stream};

use crate::api::team::nth;
use crate::args::Block;
use crate::device::talk::Talk;
use crate::device::{Call, DeviceSide, Memory, Order};
use crate::engine::{Form, Placement};
use crate::{Result, Team};

/// Calls on GPU memory, in bytes.
///
/// Each enqueues on a stream and returns: it runs after that stream's earlier work, and later work
/// sees its result. The host waits for the peers to make the call, but not for their GPUs or its
/// own. Every rank makes such a call at the same turn, and uses one GPU for the life of the team.
/// Dropping such a team waits for this process's work on that GPU.
impl Team {
    /// [`alltoall`](Self::alltoall) on a stream.
    ///
    /// # Errors
    /// As for [`alltoall`](Self::alltoall); if the slices overlap, the stream is capturing a graph,
    /// or the GPU refuses something.
    pub fn alltoall_on(
        &mut self,
        stream: &Stream,
        send: DeviceSlice<'_>,
        recv: DeviceSlice<'_>,
    ) -> Result<()> {
        let send_len = self.block_len("send", send.len())?;
        let recv_len = self.block_len("recv", recv.len())?;
        self.check_apart(send, recv)?;
        self.run_on(stream, Placement::Separate, &|peer| {
            (block(send, &nth(peer, send_len)), block(recv, &nth(peer, recv_len)))
        })
    }

    /// [`alltoall_in_place`](Self::alltoall_in_place) on a stream.
    ///
    /// # Errors
    /// As for [`alltoall_on`](Self::alltoall_on).
    pub fn alltoall_in_place_on(&mut self, stream: &Stream, data: DeviceSlice<'_>) -> Result<()> {
        let len = self.block_len("data", data.len())?;
        self.run_on(stream, Placement::InPlace, &|peer| [block(data, &nth(peer, len)); 2].into())
    }

    /// [`alltoallv`](Self::alltoallv) on a stream.
    ///
    /// # Errors
    /// As for [`alltoallv`](Self::alltoallv) and [`alltoall_on`](Self::alltoall_on).
    pub fn alltoallv_on(
        &mut self,
        stream: &Stream,
        send: DeviceSlice<'_>,
        send_blocks: &[Range<usize>],
        recv: DeviceSlice<'_>,
        recv_blocks: &[Range<usize>],
    ) -> Result<()> {
        self.check_bounds("send_blocks", send_blocks, send.len())?;
        self.check_bounds("recv_blocks", recv_blocks, recv.len())?;
        self.check_disjoint("recv_blocks", recv_blocks)?;
        self.check_apart(send, recv)?;
        self.run_on(stream, Placement::Separate, &|peer| {
            (block(send, &send_blocks[peer]), block(recv, &recv_blocks[peer]))
        })
    }

    /// [`alltoallv_in_place`](Self::alltoallv_in_place) on a stream.
    ///
    /// # Errors
    /// As for [`alltoallv_on`](Self::alltoallv_on).
    pub fn alltoallv_in_place_on(
        &mut self,
        stream: &Stream,
        data: DeviceSlice<'_>,
        blocks: &[Range<usize>],
    ) -> Result<()> {
        self.check_bounds("blocks", blocks, data.len())?;
        self.check_disjoint("blocks", blocks)?;
        self.run_on(stream, Placement::InPlace, &|peer| [block(data, &blocks[peer]); 2].into())
    }

    /// Waits for this rank's last call on a stream to end. Not collective.
    ///
    /// A peer that dies after a call was enqueued releases the stream, and leaves any bytes in the
    /// receive blocks. Only this, or the next call, reports that.
    ///
    /// It also unmaps the buffers that peers have freed, which waits for this process's GPU work.
    ///
    /// # Errors
    /// If a call failed after it was enqueued, or the GPU did.
    pub fn synchronize(&mut self) -> Result<()> {
        let Self { device: Some(device), engine, drive_host, .. } = self else { return Ok(()) };
        device.finish(&mut Talk { engine: engine.own(), idle: drive_host })
    }

    fn check_apart(&mut self, send: DeviceSlice<'_>, recv: DeviceSlice<'_>) -> Result<()> {
        let end = |slice: DeviceSlice<'_>| slice.address().saturating_add(slice.len() as u64);
        if send.address().max(recv.address()) < end(send).min(end(recv)) {
            return self.refuse("`send` and `recv` overlap; use an in-place call".into());
        }
        Ok(())
    }

    fn run_on(
        &mut self,
        stream: &Stream,
        placement: Placement,
        blocks: &dyn Fn(usize) -> (Block, Block),
    ) -> Result<()> {
        let Self { device, engine, drive_host, .. } = self;
        let engine = engine.own();
        let device = device.get_or_insert_with(|| Box::new(DeviceSide::new(engine)));
        let call = Call { order: Order::On(stream), form: Form::Listed, placement, blocks };
        // SAFETY: the blocks lie in slices, whose memory outlasts the work that is given them.
        unsafe { device.exchange(&mut Talk { engine, idle: drive_host }, &call) }
    }
}

fn block(slice: DeviceSlice<'_>, range: &Range<usize>) -> Block {
    let start = (slice.address() as usize).wrapping_add(range.start);
    Block::contiguous(ptr::without_provenance_mut(start), range.len())
}

/// What a team's ranks have agreed about GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awareness {
    /// Every rank makes every call by [`exchange_any_memory`].
    Shared,
    /// The other ranks may make ordinary calls, so GPU blocks go through host memory.
    Alone,
}

/// Like [`exchange`](crate::raw::exchange), but each block may be in host or in CUDA memory.
///
/// # Safety
/// The blocks must be valid until it returns.
pub unsafe fn exchange_any_memory(
    Team { device, engine, .. }: &mut Team,
    (awareness, memory): (Awareness, Memory),
    (form, placement): (Form, Placement),
    blocks: &dyn Fn(usize) -> (Block, Block),
    idle: &mut dyn FnMut(),
) -> Result<()> {
    let engine = engine.own();
    let device = device.get_or_insert_with(|| Box::new(DeviceSide::new(engine)));
    let (talk, call) =
        (&mut Talk { engine, idle }, &Call { order: Order::Host(memory), form, placement, blocks });
    // SAFETY: the caller's promise.
    unsafe {
        match awareness {
            Awareness::Shared => device.exchange(talk, call),
            Awareness::Alone => device.exchange_alone(talk, call, |talk, blocks| {
                talk.engine.run(form, placement, blocks, talk.idle)
            }),
        }
    }
}

/// Has `exchange` make a call by its own means, with host memory standing in for CUDA blocks.
///
/// # Safety
/// The blocks must be valid until it returns.
pub unsafe fn with_host_blocks(
    Team { device, engine, .. }: &mut Team,
    placement: Placement,
    blocks: &dyn Fn(usize) -> (Block, Block),
    idle: &mut dyn FnMut(),
    exchange: impl FnOnce(&dyn Fn(usize) -> (Block, Block)),
) -> Result<()> {
    let engine = engine.own();
    let device = device.get_or_insert_with(|| Box::new(DeviceSide::new(engine)));
    let call = Call { order: Order::Host(Memory::HostOrCuda), form: Form::Even, placement, blocks };
    // SAFETY: the caller's promise.
    unsafe {
        device.exchange_alone(&mut Talk { engine, idle }, &call, |_, blocks| {
            exchange(blocks);
            Ok(())
        })
    }
}
