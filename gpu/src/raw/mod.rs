//! What Sidestep's collectives build on. None of it is stable.

mod allocation;
mod capture;
mod ipc;
mod ipc_cache;
mod pinned;
mod queue;

pub use allocation::{Allocation, MemoryKind, is_started};
pub use capture::RelaxedCapture;
pub use ipc::{Export, Import, Importer, ProcessToken, open_peer, time_shared_id};
pub use pinned::Pinned;
pub use queue::{Queue, new_event};

pub use crate::copy::Rows;
