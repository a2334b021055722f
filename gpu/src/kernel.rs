//! Kernels, loaded from PTX.

use std::ffi::{CStr, CString, c_void};
use std::ptr;

use crate::driver::{Handle, cuda, output, sys};
use crate::{Device, Result, Stream};

/// A kernel and its module. The device must be current for each method.
#[derive(Debug)]
pub(crate) struct Function {
    module: Handle<sys::CUmod_st>,
    entry: Handle<sys::CUfunc_st>,
}

impl Function {
    pub(crate) fn load(ptx: &str, name: &CStr) -> Result<Self> {
        // The driver refuses the empty text that stands in for one with a null byte.
        let ptx = CString::new(ptx).unwrap_or_default();
        // SAFETY: both are C strings, and the other pointers are to the outputs.
        unsafe {
            let module = output(|module| cuda!(cuModuleLoadData(module, ptx.as_ptr().cast())))?;
            let entry = output(|entry| cuda!(cuModuleGetFunction(entry, module, name.as_ptr())))
                .inspect_err(|_| drop(cuda!(cuModuleUnload(module))))?;
            Ok(Self { module: Handle(module), entry: Handle(entry) })
        }
    }

    /// # Safety
    /// `arguments` point at values that suit the kernel.
    pub(crate) unsafe fn launch(
        &self,
        stream: &Stream,
        (blocks, threads): (u32, u32),
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        let (entry, stream, arguments) = (self.entry.0, stream.handle(), arguments.as_mut_ptr());
        let no_extra = ptr::null_mut();
        // SAFETY: the caller's promise.
        unsafe {
            cuda!(cuLaunchKernel(
                entry, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, no_extra
            ))
        }
    }

    /// # Safety
    /// It is not used again.
    pub(crate) unsafe fn unload(&self) -> Result<()> {
        // SAFETY: the caller's promise. The driver waits for its launches.
        unsafe { cuda!(cuModuleUnload(self.module.0)) }
    }
}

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
        // SAFETY: the caller's promise. The driver only reads the arguments.
        unsafe { self.function.launch(stream, (blocks, threads), &mut pointers) }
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
