//! Streams, and the events that order them.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use crate::context::{Context, sms_of_green};
use crate::driver::{Handle, cuda, output, sys};
use crate::{Device, Result};

/// A queue of work for some of a GPU's SMs. Clones name the same queue.
///
/// Dropping the last clone waits for the work in it, unless it is [borrowed](Self::borrow_raw).
#[derive(Clone, Debug)]
pub struct Stream(Arc<Queue>);

#[derive(Debug)]
struct Queue {
    handle: Handle<sys::CUstream_st>,
    context: Context,
    sm_count: u32,
    is_borrowed: bool,
}

impl Device {
    /// A new stream that may use every SM.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(&Context::primary(self), 0)
    }
}

impl Stream {
    pub(crate) fn new(context: &Context, priority: i32) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let _current = context.device.enter()?;
        // SAFETY: the context is alive, and the other pointer is to the output.
        let handle = unsafe {
            output(|out| match context.green_handle() {
                Some(green) => cuda!(cuGreenCtxStreamCreate(out, green, flags, priority)),
                None => cuda!(cuStreamCreateWithPriority(out, flags, priority)),
            })
        }?;
        let (handle, sm_count) = (Handle(handle), context.sm_count());
        Ok(Self(Arc::new(Queue { handle, context: context.clone(), sm_count, is_borrowed: false })))
    }

    /// A `CUstream` or `cudaStream_t` that the program owns. Null is the primary context's legacy
    /// default stream.
    ///
    /// # Safety
    /// It must belong to the device's primary context or to a green one, and be alive whenever
    /// this is used.
    ///
    /// # Errors
    /// If the driver fails.
    pub unsafe fn borrow_raw(device: &Device, raw: *mut c_void) -> Result<Self> {
        let _current = device.enter()?;
        // SAFETY: `raw` is a live stream of this device, and its green context outlives it.
        let sm_count = unsafe {
            match output(|green| cuda!(cuStreamGetGreenCtx(raw.cast(), green))) {
                Ok(green) if !green.is_null() => sms_of_green(green)?,
                _ => device.sm_count(),
            }
        };
        let (handle, context) = (Handle(raw.cast()), Context::primary(device));
        Ok(Self(Arc::new(Queue { handle, context, sm_count, is_borrowed: true })))
    }

    /// Its `CUstream`, which is also a `cudaStream_t`, to launch kernels on.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle().cast()
    }

    /// The GPU that runs it.
    pub fn device(&self) -> &Device {
        &self.0.context.device
    }

    /// How many SMs its kernels may use.
    pub fn sm_count(&self) -> u32 {
        self.0.sm_count
    }

    /// Waits for all the work in it.
    ///
    /// # Errors
    /// If that work, or the driver, failed.
    pub fn synchronize(&self) -> Result<()> {
        let _current = self.device().enter()?;
        // SAFETY: the stream is alive.
        unsafe { cuda!(cuStreamSynchronize(self.handle())) }
    }

    /// Marks the end of the work that is in it now.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn record(&self) -> Result<Event> {
        let _current = self.device().enter()?;
        let event = Event::new(&self.0.context, sys::CUevent_flags::CU_EVENT_DEFAULT)?;
        // SAFETY: both are alive.
        unsafe { cuda!(cuEventRecord(event.handle(), self.handle())) }?;
        Ok(event)
    }

    /// Makes its later work wait for `event`. The host does not wait.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let _current = self.device().enter()?;
        // SAFETY: both are alive.
        unsafe { cuda!(cuStreamWaitEvent(self.handle(), event.handle.0, 0)) }
    }

    /// Makes its later work wait for the work that is in `other` now. The host does not wait.
    ///
    /// # Errors
    /// If the driver fails.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        if self == other { Ok(()) } else { self.wait(&other.record()?) }
    }

    /// Whether it is capturing a graph. Its device must be current.
    pub(crate) fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is alive, and the other pointer is to the output.
        let status = unsafe { output(|out| cuda!(cuStreamIsCapturing(self.handle(), out))) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    pub(crate) fn handle(&self) -> sys::CUstream {
        self.0.handle.0
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.handle() == other.handle()
    }
}

impl Eq for Stream {}

impl Drop for Queue {
    fn drop(&mut self) {
        if self.is_borrowed {
            return;
        }
        let Some(_current) = self.context.device.enter_to_release() else { return };
        // SAFETY: the stream is ours. Its work ends before its context can.
        unsafe {
            let _ = cuda!(cuStreamSynchronize(self.handle.0));
            let _ = cuda!(cuStreamDestroy_v2(self.handle.0));
        }
    }
}

/// A point in a stream, with the time at which the GPU passed it.
#[derive(Debug)]
pub struct Event {
    handle: Handle<sys::CUevent_st>,
    context: Context,
}

impl Event {
    /// The device must be current.
    pub(crate) fn new(context: &Context, flags: sys::CUevent_flags) -> Result<Self> {
        // SAFETY: the only pointer is to the output.
        let handle = Handle(unsafe { output(|out| cuda!(cuEventCreate(out, flags as u32))) }?);
        Ok(Self { handle, context: context.clone() })
    }

    pub(crate) fn handle(&self) -> sys::CUevent {
        self.handle.0
    }

    /// Whether the GPU has passed it.
    ///
    /// # Errors
    /// If earlier work, or the driver, failed.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { cuda!(cuEventQuery(self.handle.0)) } {
            Err(error) if error.is(sys::CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Waits until the GPU has passed it.
    ///
    /// # Errors
    /// If earlier work, or the driver, failed.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { cuda!(cuEventSynchronize(self.handle.0)) }
    }

    /// The GPU's time from `earlier` to this, or zero if it came later.
    ///
    /// # Errors
    /// If either is not done.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        let (start, end) = (earlier.handle.0, self.handle.0);
        // SAFETY: both are alive, and the other pointer is to the output.
        let millis: f32 = unsafe { output(|out| cuda!(cuEventElapsedTime(out, start, end))) }?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let Some(_current) = self.context.device.enter_to_release() else { return };
        // SAFETY: the event is ours. The driver keeps it until the waits on it are over.
        let _ = unsafe { cuda!(cuEventDestroy_v2(self.handle.0)) };
    }
}
