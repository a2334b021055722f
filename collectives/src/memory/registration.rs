//! User memory that stays exported between calls, as its owner has promised to keep it mapped.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use sidestep_transport::{Access, Kind, MemoryHandle};

use super::Interface;
use crate::Context;
use crate::args::Block;

type Exported = (Arc<Interface>, MemoryHandle);

/// Each network exports it on first use, so a job on one node pins nothing.
pub(crate) struct Registration {
    addresses: Range<usize>,
    access: Access,
    /// By kind of interface. A refusal is not tried again.
    exports: [OnceLock<Option<Exported>>; Kind::ALL.len()],
    pid: u32,
}

impl Registration {
    /// # Safety
    /// Whatever a call uses of this memory must have been mapped all along. It serves one context.
    unsafe fn new(addresses: Range<usize>, access: Access) -> Self {
        Self { addresses, access, exports: Default::default(), pid: std::process::id() }
    }

    /// From the first block to the last, unless that would pin mostly gaps.
    ///
    /// # Safety
    /// The blocks must stay mapped, and only calls on them, in one context, may be offered this.
    pub(crate) unsafe fn of_blocks(blocks: &[Block], access: Access) -> Option<Self> {
        let runs = blocks.iter().filter(|block| block.len() > 0);
        let runs = runs.filter_map(|block| Some((block.as_contiguous()?.addr(), block.len())));
        let low = runs.clone().map(|(start, _)| start).min()?;
        let high = runs.clone().map(|(start, len)| start + len).max()?;
        let used = runs.fold(0usize, |sum, (_, len)| sum.saturating_add(len));
        // SAFETY: the caller's promise.
        (used >= (high - low) / 4).then(|| unsafe { Self::new(low..high, access) })
    }

    pub(crate) fn holds(&self, start: *mut u8, len: usize, access: Access) -> bool {
        (self.access == Access::ReadWrite || access == Access::Read)
            && self.addresses.start <= start.addr()
            && start.addr() + len <= self.addresses.end
    }

    pub(crate) fn export(
        &self,
        context: &Context,
        interface: &Arc<Interface>,
    ) -> Option<MemoryHandle> {
        let export = self.exports[interface.kind as usize].get_or_init(|| {
            let start = NonNull::new(ptr::with_exposed_provenance_mut(self.addresses.start))?;
            let (len, access) = (self.addresses.len(), self.access);
            // SAFETY: the promise to `new`. A gap that is not mapped makes the export fail.
            let outcome =
                interface.with(|transport| unsafe { transport.register(start, len, access) });
            let export = outcome.inspect_err(|cause| context.notice_memlock(cause)).ok()?;
            Some((interface.clone(), export))
        });
        export.as_ref().map(|(_, export)| *export)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let exports = self.exports.iter_mut().filter_map(OnceLock::take).flatten();
        for (interface, export) in exports {
            if self.pid == std::process::id() {
                interface.deregister(export.id);
            } else {
                // The connections are the parent's.
                std::mem::forget(interface);
            }
        }
    }
}

/// Memory that every call in a context may use without registering it, until this is dropped.
pub struct Registered {
    registration: Arc<Registration>,
    context: Context,
}

impl Registered {
    /// # Safety
    /// The memory must stay mapped, and writable, until this is dropped.
    pub unsafe fn new(context: &Context, start: NonNull<u8>, len: usize) -> Self {
        let start = start.as_ptr().expose_provenance();
        // SAFETY: the caller's promise.
        let registration = unsafe { Registration::new(start..start + len, Access::ReadWrite) };
        let registration = Arc::new(registration);
        context.registrations().push(registration.clone());
        Self { registration, context: context.clone() }
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if !self.context.is_inherited() {
            self.context.registrations().retain(|other| !Arc::ptr_eq(other, &self.registration));
        }
    }
}
