//! A program's own kernels.

use std::ffi::CStr;
use std::ptr;

use crate::module::Function;
use crate::{Device, Result, Stream};

/// A kernel whose parameters all have 64 bits, for programs with no other way to launch one.
#[derive(Debug)]
pub struct Kernel {
    function: Function,
    device: Device,
}

impl Kernel {
    /// Loads the kernel `name` from `ptx`. That waits for this process's work on the device.
    ///
    /// # Errors
    /// If the driver refuses the text, or it has no such kernel.
    pub fn load(device: &Device, ptx: &str, name: &CStr) -> Result<Self> {
        let _current = device.enter()?;
        Ok(Self { function: Function::load(ptx, name)?, device: device.clone() })
    }

    /// Enqueues `blocks` blocks of `threads` threads.
    ///
    /// # Safety
    /// There must be one argument for each parameter, and the kernel must be sound with them.
    ///
    /// # Errors
    /// If the driver refuses the launch.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        blocks: u32,
        threads: u32,
        arguments: &[u64],
    ) -> Result<()> {
        let _current = self.device.enter()?;
        let mut pointers: Vec<_> =
            arguments.iter().map(|argument| ptr::from_ref(argument).cast_mut().cast()).collect();
        // SAFETY: each parameter has a pointer to its 64 bits, which the driver only reads.
        unsafe { self.function.launch(stream.handle(), (blocks, threads), &mut pointers) }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        if let Some(_current) = self.device.enter_to_release() {
            // SAFETY: this is its last use.
            let _ = unsafe { self.function.unload() };
        }
    }
}
