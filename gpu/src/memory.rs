//! Memory on a GPU.

use std::marker::PhantomData;
use std::ops::Range;

use crate::driver::{cuda, output};
use crate::{Device, Error, Result, Stream};

/// Bytes on a GPU, of the kind that other processes can write straight into.
///
/// Dropping it waits for this process's work on that GPU, as `cudaFree` does.
#[derive(Debug)]
pub struct DeviceBuffer {
    address: u64,
    len: usize,
    device: Device,
}

impl DeviceBuffer {
    /// `len` bytes that hold anything.
    ///
    /// # Errors
    /// If the GPU has no room.
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let _current = device.enter()?;
        // SAFETY: the only pointer is to the output.
        let address = unsafe { output(|address| cuda!(cuMemAlloc_v2(address, len.max(1)))) }?;
        Ok(Self { address, len, device: device.clone() })
    }

    /// All of it.
    pub fn as_slice(&self) -> DeviceSlice<'_> {
        DeviceSlice { address: self.address, len: self.len, _memory: PhantomData }
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if let Some(_current) = self.device.enter_to_release() {
            let _ = self.device.synchronize();
            // SAFETY: it is ours, and no work that uses it is left.
            let _ = unsafe { cuda!(cuMemFree_v2(self.address)) };
        }
    }
}

/// Some bytes that a GPU can reach. Streams, not borrows, order its reads and writes.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSlice<'a> {
    address: u64,
    len: usize,
    _memory: PhantomData<&'a DeviceBuffer>,
}

impl DeviceSlice<'_> {
    /// `len` bytes at a `CUdeviceptr`, in memory of any kind that CUDA has allocated or pinned.
    ///
    /// # Safety
    /// They must stay allocated until the work that is given this slice has ended, and the host
    /// must not touch them during that work.
    pub unsafe fn from_raw(address: u64, len: usize) -> Self {
        Self { address, len, _memory: PhantomData }
    }

    /// Its `CUdeviceptr`.
    pub fn address(self) -> u64 {
        self.address
    }

    /// How many bytes it has.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The part in `range`.
    ///
    /// # Errors
    /// If the range is not within it.
    pub fn slice(self, Range { start, end }: Range<usize>) -> Result<Self> {
        if start > end || end > self.len {
            return Err(Error::OutOfBounds { start, end, len: self.len });
        }
        Ok(Self { address: self.address + start as u64, len: end - start, ..self })
    }
}

impl Stream {
    /// Copies `from` to the start of `to` after the work in this stream, and waits for that.
    ///
    /// # Errors
    /// If `to` is shorter, or the driver fails.
    pub fn upload(&self, from: &[u8], to: DeviceSlice<'_>) -> Result<()> {
        let (to, _current) = (to.slice(0..from.len())?, self.device().enter()?);
        let from = from.as_ptr().cast();
        // SAFETY: both have that many bytes, and are borrowed until the copy has ended.
        unsafe { cuda!(cuMemcpyHtoDAsync_v2(to.address, from, to.len, self.handle())) }?;
        self.synchronize()
    }

    /// Fills `to` from the start of `from` after the work in this stream, and waits for that.
    ///
    /// # Errors
    /// If `from` is shorter, or the driver fails.
    pub fn download(&self, from: DeviceSlice<'_>, to: &mut [u8]) -> Result<()> {
        let (from, _current) = (from.slice(0..to.len())?, self.device().enter()?);
        let to = to.as_mut_ptr().cast();
        // SAFETY: both have that many bytes, and are borrowed until the copy has ended.
        unsafe { cuda!(cuMemcpyDtoHAsync_v2(to, from.address, from.len, self.handle())) }?;
        self.synchronize()
    }

    /// Enqueues the driver's own copy of `from` to the start of `to`.
    ///
    /// # Errors
    /// If `to` is shorter, or the driver fails.
    pub fn copy(&self, from: DeviceSlice<'_>, to: DeviceSlice<'_>) -> Result<()> {
        let (to, _current) = (to.slice(0..from.len)?, self.device().enter()?);
        // SAFETY: both have that many bytes, which stay allocated until the copy has ended.
        unsafe { cuda!(cuMemcpyDtoDAsync_v2(to.address, from.address, to.len, self.handle())) }
    }
}
