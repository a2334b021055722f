//! CUDA contexts, and which one is current.

use std::sync::Arc;

use crate::driver::{Handle, cuda, output, sys};
use crate::{Device, Result};

/// A device's primary context, or a green one. Whatever is made in it keeps a clone.
#[derive(Clone, Debug)]
pub(crate) struct Context {
    /// Declared first, so that it goes before the primary context.
    green: Option<Arc<Green>>,
    pub device: Device,
}

#[derive(Debug)]
struct Green {
    handle: Handle<sys::CUgreenCtx_st>,
    /// Lives and dies with `handle`.
    converted: Handle<sys::CUctx_st>,
    sm_count: u32,
}

impl Context {
    pub(crate) fn primary(device: &Device) -> Self {
        Self { green: None, device: device.clone() }
    }

    /// A green context on `groups`, which all come from one split of the device.
    pub(crate) fn green(device: &Device, groups: &mut [sys::CUdevResource]) -> Result<Self> {
        let flags = sys::CUgreenCtxCreate_flags::CU_GREEN_CTX_DEFAULT_STREAM as u32;
        let (start, count) = (groups.as_mut_ptr(), groups.len() as u32);
        // SAFETY: `groups` has `count` resources, and the other pointers are to the outputs.
        unsafe {
            let description = output(|out| cuda!(cuDevResourceGenerateDesc(out, start, count)))?;
            let handle =
                output(|out| cuda!(cuGreenCtxCreate(out, description, device.id(), flags)))?;
            let mut green = Green {
                handle: Handle(handle),
                converted: Handle(std::ptr::null_mut()),
                sm_count: 0,
            };
            green.converted.0 = output(|out| cuda!(cuCtxFromGreenCtx(out, handle)))?;
            green.sm_count = sms_of_green(handle)?;
            Ok(Self { green: Some(Arc::new(green)), device: device.clone() })
        }
    }

    pub(crate) fn green_handle(&self) -> Option<sys::CUgreenCtx> {
        self.green.as_ref().map(|green| green.handle.0)
    }

    pub(crate) fn sm_count(&self) -> u32 {
        self.green.as_ref().map_or(self.device.sm_count(), |green| green.sm_count)
    }

    pub(crate) fn enter(&self) -> Result<Current> {
        let wanted = self.green.as_ref().map_or(self.device.context(), |green| green.converted.0);
        // SAFETY: the guard keeps the context alive while it is on the thread's stack.
        unsafe { cuda!(cuCtxPushCurrent_v2(wanted)) }?;
        Ok(Current { _context: self.clone(), _thread_bound: std::marker::PhantomData })
    }
}

impl Drop for Green {
    fn drop(&mut self) {
        // SAFETY: its streams and guards held it, so they are gone.
        let _ = unsafe { cuda!(cuGreenCtxDestroy(self.handle.0)) };
    }
}

impl Device {
    /// Makes the primary context current on this thread, until the guard is dropped.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn enter(&self) -> Result<Current> {
        Context::primary(self).enter()
    }

    /// Makes it current, unless a reset has already released everything in it.
    pub(crate) fn enter_to_release(&self) -> Option<Current> {
        self.is_intact().then(|| self.enter().ok())?
    }

    /// Waits for all of this process's work on it.
    ///
    /// # Errors
    /// If that work, or the driver, failed.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: it takes no argument.
        unsafe { cuda!(cuCtxSynchronize()) }
    }
}

/// Keeps a context current on this thread. Dropping it restores the one that was current before.
///
/// Drop guards in the reverse of the order that they were made in.
#[derive(Debug)]
#[must_use = "the context is current only while the guard lives"]
pub struct Current {
    _context: Context,
    _thread_bound: std::marker::PhantomData<*mut ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: the only pointer is to the output.
        let _ = unsafe { output(|popped| cuda!(cuCtxPopCurrent_v2(popped))) };
    }
}

/// Room for the driver to describe some SMs in.
pub(crate) fn blank_resource() -> sys::CUdevResource {
    // SAFETY: zero is the "invalid" type, and the rest is plain bytes.
    unsafe { std::mem::zeroed() }
}

pub(crate) fn sms_in(resource: &sys::CUdevResource) -> u32 {
    // SAFETY: every bit pattern is a count.
    unsafe { resource.__bindgen_anon_1.sm.smCount }
}

/// # Safety
/// The green context must be alive.
pub(crate) unsafe fn sms_of_green(green: sys::CUgreenCtx) -> Result<u32> {
    let kind = sys::CUdevResourceType::CU_DEV_RESOURCE_TYPE_SM;
    // SAFETY: `green` is alive, and all zeros is a resource of the "invalid" type.
    Ok(sms_in(&unsafe { output(|out| cuda!(cuGreenCtxGetDevResource(green, out, kind))) }?))
}
