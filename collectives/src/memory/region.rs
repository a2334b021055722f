//! Library memory that one interface's peers can reach.

use std::ptr::NonNull;
use std::sync::Arc;

use sidestep_transport::shm::Heap;
use sidestep_transport::{Access, MemoryHandle, Result};

use super::Interface;

/// Zeroed, page-aligned and exported until it is dropped.
pub(crate) struct Region {
    start: NonNull<u8>,
    len: usize,
    export: MemoryHandle,
    heap: Arc<Heap>,
    interface: Arc<Interface>,
}

// SAFETY: a region owns its allocation, and hands out only raw pointers.
unsafe impl Send for Region {}

impl Region {
    pub(crate) fn new(heap: &Arc<Heap>, interface: &Arc<Interface>, len: usize) -> Result<Self> {
        let start = heap.allocate(len)?;
        // SAFETY: the allocation lasts until `drop` has ended the export.
        match interface
            .with(|transport| unsafe { transport.register(start, len, Access::ReadWrite) })
        {
            Ok(export) => {
                Ok(Self { start, len, export, heap: heap.clone(), interface: interface.clone() })
            }
            Err(cause) => {
                // SAFETY: nobody has seen the allocation.
                unsafe { heap.release(start.as_ptr()) };
                Err(cause)
            }
        }
    }

    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        debug_assert!(offset <= self.len);
        self.start.as_ptr().wrapping_add(offset)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn heap(&self) -> &Arc<Heap> {
        &self.heap
    }

    pub(crate) fn export(&self) -> &MemoryHandle {
        &self.export
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.interface.deregister(self.export.id);
        // SAFETY: a region is dropped only once no peer will touch it.
        unsafe { self.heap.release(self.start.as_ptr()) };
    }
}
