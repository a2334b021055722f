//! Memory of each kind that CUDA has, allocated as a program would.

use std::{mem, ptr};

use cudarc::driver::sys::*;
use sidestep::gpu::{DeviceSlice, Stream};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Plain,
    Pool,
    /// Two mappings side by side, as PyTorch's expandable segments are.
    Mapped,
    Managed,
    PinnedHost,
}

impl Kind {
    pub(crate) const ALL: [Self; 5] =
        [Self::Plain, Self::Pool, Self::Mapped, Self::Managed, Self::PinnedHost];
}

pub(crate) struct Memory {
    kind: Kind,
    address: u64,
    len: usize,
    stream: Stream,
}

/// A multiple of every GPU's granularity.
const GRANULE: usize = 2 << 20;

#[track_caller]
pub(crate) fn ok(result: CUresult) {
    assert_eq!(result, CUresult::CUDA_SUCCESS);
}

impl Memory {
    pub(crate) fn new(kind: Kind, len: usize, stream: &Stream) -> Self {
        let (_current, mut address) = (stream.device().enter().unwrap(), 0);
        let out = &raw mut address;
        // SAFETY: each call is given room for its output.
        unsafe {
            match kind {
                Kind::Plain => ok(cuMemAlloc_v2(out, len)),
                Kind::Pool => ok(cuMemAllocAsync(out, len, stream.as_raw().cast())),
                Kind::Mapped => address = map_halves(len.next_multiple_of(2 * GRANULE)),
                Kind::Managed => ok(cuMemAllocManaged(out, len, 1)),
                Kind::PinnedHost => ok(cuMemAllocHost_v2(out.cast(), len)),
            }
        }
        Self { kind, address, len, stream: stream.clone() }
    }

    pub(crate) fn as_slice(&self) -> DeviceSlice<'_> {
        // SAFETY: dropping it waits for the GPU.
        unsafe { DeviceSlice::from_raw(self.address, self.len) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let _current = self.stream.device().enter().unwrap();
        self.stream.synchronize().unwrap();
        // SAFETY: each is freed as it was allocated.
        unsafe {
            match self.kind {
                Kind::Plain | Kind::Managed => ok(cuMemFree_v2(self.address)),
                Kind::Pool => ok(cuMemFreeAsync(self.address, self.stream.as_raw().cast())),
                Kind::Mapped => {
                    let len = self.len.next_multiple_of(2 * GRANULE);
                    ok(cuMemUnmap(self.address, len));
                    ok(cuMemAddressFree(self.address, len));
                }
                Kind::PinnedHost => {
                    ok(cuMemFreeHost(ptr::without_provenance_mut(self.address as usize)));
                }
            }
        }
    }
}

fn map_halves(len: usize) -> u64 {
    let location = CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let mut address = 0;
    // SAFETY: zeros are the default properties, and each call is given room for its output.
    unsafe {
        let type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        let properties = CUmemAllocationProp { type_, location, ..mem::zeroed() };
        ok(cuMemAddressReserve(&raw mut address, len, 0, 0, 0));
        for half in [address, address + len as u64 / 2] {
            let mut handle = 0;
            ok(cuMemCreate(&raw mut handle, len / 2, &raw const properties, 0));
            ok(cuMemMap(half, len / 2, 0, handle, 0));
            ok(cuMemRelease(handle));
        }
        ok(cuMemSetAccess(address, len, &CUmemAccessDesc { location, flags }, 1));
    }
    address
}
