//! One GPU, through its primary context.

use std::ffi::CStr;
use std::sync::Arc;

use crate::context::{Context, Current};
use crate::driver::sys::{self, CUdevice_attribute as Attribute};
use crate::driver::{Handle, cuda, output};
use crate::{Error, Result, Stream};

/// A GPU. It holds the primary context, which the CUDA runtime and PyTorch use too.
#[derive(Clone, Debug)]
pub struct Device(Arc<Primary>);

#[derive(Debug)]
struct Primary {
    ordinal: usize,
    id: sys::CUdevice,
    sm_count: u32,
    context: Handle<sys::CUctx_st>,
}

impl Device {
    /// How many GPUs the driver sees.
    ///
    /// # Errors
    /// If there is no driver, or it does not start.
    pub fn count() -> Result<usize> {
        // SAFETY: the only pointer is to the output.
        unsafe {
            match cuda!(cuInit(0)) {
                Err(error) if error.is(sys::CUresult::CUDA_ERROR_NO_DEVICE) => return Ok(0),
                started => started?,
            }
            Ok(output(|count| cuda!(cuDeviceGetCount(count)))? as usize)
        }
    }

    /// Opens a GPU by the number that CUDA gives it.
    ///
    /// # Errors
    /// If there is no driver, or no such GPU.
    pub fn open(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(Error::NoDevice { ordinal, count });
        }
        let sms = Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        // SAFETY: the only pointers are to the outputs.
        unsafe {
            let id = output(|id| cuda!(cuDeviceGet(id, ordinal as i32)))?;
            let sm_count = output(|count| cuda!(cuDeviceGetAttribute(count, sms, id)))? as u32;
            let context = Handle(output(|context| cuda!(cuDevicePrimaryCtxRetain(context, id)))?);
            Ok(Self(Arc::new(Primary { ordinal, id, sm_count, context })))
        }
    }

    /// The number that CUDA gives it in this process.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// How many SMs it has.
    pub fn sm_count(&self) -> u32 {
        self.0.sm_count
    }

    /// Its product name.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.id())) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// A new stream that may use every SM.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(&Context::primary(self), 0)
    }

    /// Makes the primary context current on this thread, until the guard is dropped.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn enter(&self) -> Result<Current> {
        Context::primary(self).enter()
    }

    pub(crate) fn id(&self) -> sys::CUdevice {
        self.0.id
    }

    pub(crate) fn context(&self) -> sys::CUcontext {
        self.0.context.0
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and all that was made in it holds a `Device`.
        let _ = unsafe { cuda!(cuDevicePrimaryCtxRelease_v2(self.id)) };
    }
}
