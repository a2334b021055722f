//! The plumbing that all of Sidestep shares. None of it is stable.
//!
//! Sidestep runs inside another program's process. Its threads, descriptors and writes go through
//! here, so that the program notices none of them.
#![allow(missing_docs)]

pub mod address;
pub mod atomic;
mod bare;
mod binary;
pub mod cgroup;
mod descriptors;
mod floats;
pub mod log;
pub mod memory;
pub mod names;
mod process;
pub mod search;
mod signals;
pub mod sockets;
mod stderr;
pub mod syntax;
pub mod text;
mod threads;
pub mod units;
mod unshared;
pub mod words;

pub use bare::BareThread;
pub use binary::Binary;
pub use descriptors::{CheckedFd, StdioGuard, open, peer_of, read_to_string};
pub use floats::QuietFloats;
pub use process::{ForkCheck, hostname};
pub use signals::{Blocked, without_write_signals};
pub use stderr::{print, warn};
pub use threads::{SpawnGuard, lock, prefer_short_turns, spawn};
pub use unshared::spawn_unshared;
