//! One registration.

use std::ptr::NonNull;
use std::sync::Arc;

use sidestep_transport::{Access, MemoryHandle, Result};

use super::interface::Interface;

/// Memory that one interface's peers can reach until this is dropped.
pub(crate) struct MemoryRegion {
    pub handle: MemoryHandle,
    pub interface: Arc<Interface>,
}

impl MemoryRegion {
    /// # Safety
    /// Whatever part of the memory an operation uses must stay mapped until this is dropped.
    pub(super) unsafe fn new(
        interface: &Arc<Interface>,
        (start, len): (NonNull<u8>, usize),
        access: Access,
    ) -> Result<Self> {
        // SAFETY: `drop` deregisters before the memory goes. A gap that is not mapped is an error.
        let handle =
            interface.with(|transport| unsafe { transport.register(start, len, access) })?;
        Ok(Self { handle, interface: interface.clone() })
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        self.interface.unless_closed(|transport| transport.deregister(self.handle.id));
    }
}
