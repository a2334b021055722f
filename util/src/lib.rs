//! Sidestep is a guest in a program's process. Its threads, descriptors and writes go through
//! here, so that the program notices none of them. None of this is stable.

mod apart;
mod bare;
mod descriptors;
mod floats;
pub mod search;
mod signals;
mod threads;

pub use apart::spawn_apart;
pub use bare::BareThread;
pub use descriptors::{Kept, StdioGuard, open, peer_of, read_to_string};
pub use floats::QuietFloats;
pub use signals::{print, say, without_write_signals};
pub use threads::{Shelter, spawn};
