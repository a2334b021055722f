//! Host memory that both the peers and this rank's GPU reach.

use sidestep_gpu::Device;
use sidestep_gpu::raw::Pinned;

use crate::{Buffer, Context, Result};

pub(super) struct HostBuffer {
    /// Declared first, as it must go before the memory.
    pinned: Option<Pinned>,
    start: usize,
    memory: Buffer<u8>,
}

impl HostBuffer {
    pub(super) fn new(context: &Context, len: usize) -> Result<Self> {
        let mut memory = Buffer::<u8>::zeroed(context, len)?;
        Ok(Self { pinned: None, start: memory.as_mut_ptr().expose_provenance(), memory })
    }

    pub(super) fn len(&self) -> usize {
        self.memory.len()
    }

    /// Where the CPU finds it.
    pub(super) fn start(&self) -> usize {
        self.start
    }

    /// Where the GPU finds it. It is pinned on first use, as a rank may have no GPU.
    pub(super) fn address(&mut self, device: &Device) -> Result<u64> {
        let (start, len) = (std::ptr::with_exposed_provenance_mut(self.start), self.len());
        let pinned = match &mut self.pinned {
            Some(pinned) => pinned,
            // SAFETY: the memory outlives the pin, and a team sees its work out before it goes.
            none => none.insert(unsafe { Pinned::new(device, start, len) }?),
        };
        Ok(pinned.address())
    }
}
