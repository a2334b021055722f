//! Lets the processes of one machine, and the GPUs of one process, write each other's memory.
//!
//! Mapping an allocation is slow, so mappings are kept, by the allocation's id and never by its
//! address. A kept mapping holds on to memory that its owner has freed. So whenever the owner
//! exports something new it looks for such memory, and starts a new generation if there is any.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use serde::{Deserialize, Serialize};

use super::Allocation;
use crate::driver::{cuda, output, sys};
use crate::{Device, Result, lock};

/// A generation also ends at this many exports, which bounds what peers keep mapped.
const MOST_EXPORTS: usize = 256;

static EXPORTS: LazyLock<Mutex<Exports>> = LazyLock::new(Mutex::default);
static IMPORTERS: Mutex<Vec<Weak<Importer>>> = Mutex::new(Vec::new());

/// Tells this process from every other, whatever their pid namespaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessToken([u64; 2]);

impl ProcessToken {
    /// This process's.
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
    id: u64,
    generation: u64,
    handle: [[u8; 32]; 2],
}

#[derive(Default)]
struct Exports {
    generation: u64,
    by_id: HashMap<u64, Export>,
}

impl Export {
    /// Exports an allocation of the exportable kind. Its device must be current.
    pub fn of(&Allocation { start, id, .. }: &Allocation) -> Result<Self> {
        let mut exports = lock(&EXPORTS);
        if let Some(&known) = exports.by_id.get(&id) {
            return Ok(known);
        }
        let is_freed = |old: &Self| !matches!(Allocation::around(old.start), Ok(Some(there)) if there.id == old.id);
        if exports.by_id.len() >= MOST_EXPORTS || exports.by_id.values().any(is_freed) {
            exports.by_id.clear();
            exports.generation += 1;
        }
        // SAFETY: the driver checks the address, and a handle is 64 plain bytes.
        let handle = unsafe {
            let handle = output(|handle| cuda!(cuIpcGetMemHandle(handle, start)))?;
            std::mem::transmute::<sys::CUipcMemHandle, [[u8; 32]; 2]>(handle)
        };
        let export = Self { start, id, generation: exports.generation, handle };
        exports.by_id.insert(id, export);
        Ok(export)
    }
}

/// What one GPU of this process has mapped of one other process. All teams share it.
#[derive(Debug)]
pub struct Importer {
    owner: ProcessToken,
    device: Device,
    kept: Mutex<Kept>,
}

#[derive(Debug, Default)]
struct Kept {
    generation: u64,
    by_id: HashMap<u64, Arc<Import>>,
}

impl Importer {
    /// The importer of `owner`'s memory to `device`.
    pub fn new(owner: ProcessToken, device: &Device) -> Arc<Self> {
        let mut importers = lock(&IMPORTERS);
        importers.retain(|importer| importer.strong_count() > 0);
        let known = importers.iter().filter_map(Weak::upgrade).find(|known| {
            (known.owner, known.device.ordinal()) == (owner, device.ordinal())
                && known.device.is_intact()
        });
        known.unwrap_or_else(|| {
            let new = Arc::new(Self { owner, device: device.clone(), kept: Mutex::default() });
            importers.push(Arc::downgrade(&new));
            new
        })
    }

    /// Maps an allocation. Keep the result until the work that uses it has been enqueued.
    pub fn import(&self, export: &Export) -> Result<Arc<Import>> {
        let mut kept = lock(&self.kept);
        if export.generation > kept.generation {
            *kept = Kept { generation: export.generation, by_id: HashMap::new() };
        }
        if let Some(known) = kept.by_id.get(&export.id) {
            return Ok(known.clone());
        }
        let _current = self.device.enter()?;
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: a handle is 64 plain bytes, which the driver checks.
        let start = unsafe {
            let handle = std::mem::transmute::<[[u8; 32]; 2], sys::CUipcMemHandle>(export.handle);
            output(|start| cuda!(cuIpcOpenMemHandle_v2(start, handle, flags)))
        }?;
        let import = Arc::new(Import { start, device: self.device.clone() });
        kept.by_id.insert(export.id, import.clone());
        Ok(import)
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
