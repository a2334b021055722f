//! Leaves the graphs that a program is capturing on other streams whole.

use std::marker::PhantomData;

use crate::Result;
use crate::driver::cuda;
use crate::driver::sys::CUstreamCaptureMode as Mode;

/// While it lives this thread may allocate, and ask after events, during a capture. By default
/// such calls fail, and spoil the capture.
#[derive(Debug)]
pub struct RelaxedCapture {
    earlier: Mode,
    _thread_bound: PhantomData<*mut ()>,
}

impl RelaxedCapture {
    /// CUDA must have been started.
    pub fn new() -> Result<Self> {
        let mut mode = Mode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one mode for another.
        unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) }?;
        Ok(Self { earlier: mode, _thread_bound: PhantomData })
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        // SAFETY: the pointer is to the mode that the driver gave on this thread.
        let _ = unsafe { cuda!(cuThreadExchangeStreamCaptureMode(&raw mut self.earlier)) };
    }
}
