//! A rank's GPU, and which of a call's blocks are on it.

use std::ptr;

use sidestep_gpu::raw::{Allocation, MemoryKind, new_event};
use sidestep_gpu::{Device, DeviceBuffer, Event, Stream};

use super::chunks::STAGING;
use super::{Call, Order};
use crate::args::Block;
use crate::{Error, Result};

/// Where a block is.
#[derive(Clone, Copy)]
pub(super) enum Home {
    /// It has no bytes.
    Nowhere,
    /// Only the CPU touches it.
    Host,
    /// Only the GPU touches it.
    Gpu(Allocation),
}

impl Home {
    pub(super) fn allocation(self) -> Option<Allocation> {
        match self {
            Self::Gpu(allocation) => Some(allocation),
            _ => None,
        }
    }

    pub(super) fn is_host(self) -> bool {
        matches!(self, Self::Host)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Located {
    pub block: Block,
    pub home: Home,
}

/// What goes to one peer, and what comes from it.
#[derive(Clone, Copy)]
pub(super) struct Pair {
    pub send: Located,
    pub recv: Located,
}

impl Pair {
    pub(super) fn longest(&self) -> usize {
        self.send.block.len().max(self.recv.block.len())
    }

    pub(super) fn has_host_block(&self) -> bool {
        self.send.home.is_host() || self.recv.home.is_host()
    }
}

/// Fills `pairs`. A block is taken to be wholly where its first byte is.
///
/// # Safety
/// The blocks' elements are alive.
pub(super) unsafe fn locate(
    call: &Call<'_>,
    size: usize,
    has_cuda: bool,
    pairs: &mut Vec<Pair>,
) -> Result<()> {
    // A side's blocks are mostly in one allocation, so the driver is asked once.
    let (mut sent_from, mut received_in) = (None, None);
    let find = |block: Block, recent: &mut Option<Allocation>| {
        let mut address = 0;
        // SAFETY: the caller's promise.
        unsafe { block.strips(0..block.len().min(1), |strip| address = strip.start as u64) };
        let home = match block.len() {
            0 => Home::Nowhere,
            _ if !has_cuda => Home::Host,
            _ => {
                if !recent.is_some_and(|known| known.holds(address, 1)) {
                    *recent = Allocation::around(address)?;
                }
                home_of(call.order, &block, address, *recent)?
            }
        };
        Ok::<_, Error>(Located { block, home })
    };
    pairs.clear();
    for (send, recv) in (0..size).map(|peer| call.args.pair(peer)) {
        pairs.push(Pair { send: find(send, &mut sent_from)?, recv: find(recv, &mut received_in)? });
    }
    Ok(())
}

fn home_of(
    order: Order<'_>,
    block: &Block,
    address: u64,
    allocation: Option<Allocation>,
) -> Result<Home> {
    let len = block.len() as u64;
    let problem = match (order, allocation) {
        (Order::Host(_), None | Some(Allocation { kind: MemoryKind::Host, .. })) => {
            return Ok(Home::Host);
        }
        (Order::On(_), None) => "is not in memory that CUDA has allocated or pinned",
        // Other kinds may be several mappings side by side.
        (_, Some(allocation @ Allocation { kind: MemoryKind::Exportable, .. }))
            if block.as_contiguous().is_some() && !allocation.holds(address, len) =>
        {
            "runs past the end of its GPU allocation"
        }
        (_, Some(allocation)) => return Ok(Home::Gpu(allocation)),
    };
    Err(Error::InvalidArgument(format!("the block of {len} bytes at {address:#x} {problem}")))
}

/// The one GPU that a rank uses in a team.
pub(super) struct Gpu {
    /// The end of the last call that used the flags or the staging.
    pub last_call: Event,
    staging: Option<(DeviceBuffer, Allocation)>,
    /// For blocking calls: a stream of the library's, and the program's default stream.
    streams: Option<[Stream; 2]>,
    pub device: Device,
}

impl Gpu {
    pub(super) fn new(device: Device) -> Result<Self> {
        Ok(Self { last_call: new_event(&device)?, staging: None, streams: None, device })
    }

    pub(super) fn open(ordinal: usize) -> Result<Self> {
        Self::new(Device::open(ordinal)?)
    }

    pub(super) fn check_reaches(&self, home: Home) -> Result<()> {
        match home.allocation() {
            None | Some(Allocation { kind: MemoryKind::Host | MemoryKind::Managed, .. }) => Ok(()),
            Some(allocation) => self.check_is("a block", allocation.ordinal),
        }
    }

    pub(super) fn stream_for(&mut self, order: Order<'_>) -> Result<Stream> {
        if let Order::On(stream) = order {
            self.check_is("the stream", stream.device().ordinal())?;
            return Ok(stream.clone());
        }
        if !self.device.is_intact() {
            return Err(sidestep_gpu::Error::Reset.into());
        }
        let [own, default] = match &mut self.streams {
            Some(streams) => streams,
            none => {
                // SAFETY: the default stream lives as long as the context.
                let default = unsafe { Stream::borrow_raw(&self.device, ptr::null_mut()) }?;
                none.insert([self.device.stream()?, default])
            }
        };
        // Programs take `cudaMemcpy` and `cudaMemset` to have ended when they return.
        own.wait_for(default)?;
        Ok(own.clone())
    }

    /// Where peers put the blocks that they cannot put in place.
    pub(super) fn staging(&mut self) -> Result<Allocation> {
        match &mut self.staging {
            Some((_, allocation)) => Ok(*allocation),
            none => Ok(none.insert(allocate(&self.device, STAGING)?).1),
        }
    }

    fn check_is(&self, what: &str, ordinal: usize) -> Result<()> {
        let own = self.device.ordinal();
        if ordinal == own {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!(
            "{what} is on GPU {ordinal}, but this rank uses GPU {own} in this team"
        )))
    }
}

pub(super) fn allocate(device: &Device, len: usize) -> Result<(DeviceBuffer, Allocation)> {
    let buffer = DeviceBuffer::new(device, len)?;
    let allocation = Allocation::around(buffer.as_slice().address())?;
    Ok((buffer, allocation.ok_or(sidestep_gpu::Error::Reset)?))
}
