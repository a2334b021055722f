//! Lets the processes of one machine, and the GPUs of one process, write each other's memory.
//!
//! Mapping an allocation is slow, so mappings are kept, by the allocation's id and never by its
//! address. A kept mapping holds on to memory that its owner has freed. So whenever the owner
//! exports something new it looks for such memory, and adds its size to a count, the *generation*,
//! that every export carries.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use serde::{Deserialize, Serialize};
use sidestep_util::lock;

use super::Allocation;
use super::ipc_cache::IpcCache;
use crate::driver::{cuda, output, sys};
use crate::{Device, Result};

/// At this many exports all count as freed, which bounds what peers keep mapped.
const MOST_EXPORTS: usize = 256;
/// The least memory that a mapping holds on to.
const MAPPING_UNIT: u64 = 2 << 20;

static EXPORTS: LazyLock<Mutex<Exports>> = LazyLock::new(Mutex::default);
static IMPORTERS: Mutex<Vec<Weak<Importer>>> = Mutex::new(Vec::new());

/// Tells this process from every other, whatever their pid namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessToken([u64; 2]);

impl ProcessToken {
    pub fn own() -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self([0, 1].map(|half| KEY.hash_one((half, std::process::id()))))
    }
}

/// What another process needs to map an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Export {
    /// The allocation's address in its owner.
    pub start: u64,
    len: u64,
    id: u64,
    generation: u64,
    handle: [[u8; 32]; 2],
}

#[derive(Default)]
struct Exports {
    generation: u64,
    by_id: HashMap<u64, (Allocation, [[u8; 32]; 2])>,
}

impl Export {
    /// Exports an allocation of the exportable kind. Its device must be current.
    pub fn of(&allocation: &Allocation) -> Result<Self> {
        let Allocation { start, len, id, .. } = allocation;
        let Exports { generation, by_id } = &mut *lock(&EXPORTS);
        if let Some(&(_, handle)) = by_id.get(&id) {
            return Ok(Self { start, len, id, generation: *generation, handle });
        }
        let is_full = by_id.len() >= MOST_EXPORTS;
        by_id.retain(|_, (old, _)| {
            let stays = !is_full
                && matches!(Allocation::around(old.start), Ok(Some(it)) if it.id == old.id);
            *generation += if stays { 0 } else { old.len.max(MAPPING_UNIT) };
            stays
        });
        // SAFETY: the driver checks the address, and a handle is 64 plain bytes.
        let handle = unsafe {
            let handle = output(|handle| cuda!(cuIpcGetMemHandle(handle, start)))?;
            std::mem::transmute::<sys::CUipcMemHandle, [[u8; 32]; 2]>(handle)
        };
        by_id.insert(id, (allocation, handle));
        Ok(Self { start, len, id, generation: *generation, handle })
    }
}

/// What one GPU of this process has mapped of one other process. All teams share it.
#[derive(Debug)]
pub struct Importer {
    owner: ProcessToken,
    device: Device,
    cache: Mutex<IpcCache<Arc<Import>>>,
}

impl Importer {
    pub fn new(owner: ProcessToken, device: &Device) -> Arc<Self> {
        let mut importers = lock(&IMPORTERS);
        importers.retain(|importer| importer.strong_count() > 0);
        let known = importers.iter().filter_map(Weak::upgrade).find(|known| {
            (known.owner, known.device.ordinal()) == (owner, device.ordinal())
                && known.device.is_intact()
        });
        known.unwrap_or_else(|| {
            let cache = Mutex::new(IpcCache::new());
            let new = Arc::new(Self { owner, device: device.clone(), cache });
            importers.push(Arc::downgrade(&new));
            new
        })
    }

    /// Maps an allocation. Keep the result until the work that uses it has been enqueued.
    pub fn import(&self, export: &Export) -> Result<Arc<Import>> {
        let Export { start, len, id, generation, .. } = *export;
        lock(&self.cache).get_or_open((id, generation), start..start + len, || self.open(export))
    }

    /// Unmaps what the owner may have freed. If there is any, that waits for this process's work.
    pub fn tidy(&self) {
        lock(&self.cache).tidy();
    }

    fn open(&self, export: &Export) -> Result<Arc<Import>> {
        let _current = self.device.enter()?;
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: a handle is 64 plain bytes, which the driver checks.
        let start = unsafe {
            let handle = std::mem::transmute::<[[u8; 32]; 2], sys::CUipcMemHandle>(export.handle);
            output(|start| cuda!(cuIpcOpenMemHandle_v2(start, handle, flags)))
        }?;
        Ok(Arc::new(Import { start, device: self.device.clone() }))
    }
}

/// Another process's allocation. Dropping it waits for this process's work on the GPU.
#[derive(Debug)]
pub struct Import {
    /// Its address here.
    pub start: u64,
    device: Device,
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some(_current) = self.device.enter_to_release() {
            let _ = self.device.synchronize();
            // SAFETY: it was opened once, and no work that uses it is left.
            let _ = unsafe { cuda!(cuIpcCloseMemHandle(self.start)) };
        }
    }
}

/// Names the GPU in every process, if its processes take turns on it. Under MPS they do not.
pub fn time_shared_id(device: &Device) -> Option<[u8; 16]> {
    let mps = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED;
    // SAFETY: the only pointers are to the outputs.
    unsafe {
        output(|is_on| cuda!(cuDeviceGetAttribute(is_on, mps, device.id())))
            .ok()
            .filter(|&on| on == 0)?;
        let uuid: sys::CUuuid = output(|uuid| cuda!(cuDeviceGetUuid_v2(uuid, device.id()))).ok()?;
        Some(uuid.bytes.map(|byte| byte.to_ne_bytes()[0]))
    }
}

/// Lets `device` write the exportable memory of this process's GPU `ordinal`, while that is open.
pub fn open_peer(device: &Device, ordinal: usize) -> Result<Device> {
    let peer = Device::open(ordinal)?;
    let _current = device.enter()?;
    // SAFETY: `peer` keeps its context alive.
    match unsafe { cuda!(cuCtxEnablePeerAccess(peer.context(), 0)) } {
        Err(error) if !error.is(sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {
            Err(error)
        }
        _ => Ok(peer),
    }
}
