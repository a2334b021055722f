//! Host memory that a GPU can reach.

use std::ffi::c_void;

use crate::driver::{Handle, cuda, output, sys};
use crate::{Device, Result};

/// A registration of someone else's host memory.
#[derive(Debug)]
pub struct Pinned {
    start: Handle<c_void>,
    address: u64,
    device: Device,
}

impl Pinned {
    /// Pins `len` bytes at `start`.
    ///
    /// # Safety
    /// They must stay mapped while this lives, and this must outlive the work that uses them.
    pub unsafe fn new(device: &Device, start: *mut u8, len: usize) -> Result<Self> {
        let (_current, start) = (device.enter()?, start.cast());
        // SAFETY: the bytes stay mapped until the drop that unregisters them.
        unsafe {
            cuda!(cuMemHostRegister_v2(start, len, sys::CU_MEMHOSTREGISTER_DEVICEMAP))?;
            let mut pinned = Self { start: Handle(start), address: 0, device: device.clone() };
            pinned.address = output(|out| cuda!(cuMemHostGetDevicePointer_v2(out, start, 0)))?;
            Ok(pinned)
        }
    }

    /// Where the GPU finds the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(_current) = self.device.enter_to_release() {
            // SAFETY: it was registered once.
            let _ = unsafe { cuda!(cuMemHostUnregister(self.start.0)) };
        }
    }
}
