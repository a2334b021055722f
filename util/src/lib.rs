//! Sidestep is a guest in a program's process. Its threads, descriptors and writes go through
//! here, so that the program notices none of them. None of this is stable.

mod bare;
mod descriptors;
mod floats;
pub mod search;
mod signals;
mod threads;
mod unshared;

pub use bare::BareThread;
pub use descriptors::{CheckedFd, StdioGuard, open, peer_of, read_to_string};
pub use floats::QuietFloats;
pub use signals::{print, warn, without_write_signals};
pub use threads::{SpawnGuard, spawn};
pub use unshared::spawn_unshared;
