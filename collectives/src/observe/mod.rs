//! What a rank says about its run: a JSON file, a closing line, and a line when it is stuck.
//!
//! Each team's engine writes a `stats`. The context's `recorder` adds them up in a [`Report`] at
//! any moment, and on any thread, which the `writer` puts in a `file`.

mod counters;
mod file;
mod format;
mod process;
mod recorder;
mod stats;
mod summary;
mod waiting;
mod watchdog;
mod writer;

pub use self::counters::Counters;
pub use self::file::Places;
pub use self::format::{
    Awaited, Communicator, FORMAT, Identity, Peer, Report, Size, State, Waiting,
};
pub use self::recorder::{Place, Recorder};
pub(crate) use self::stats::{PeerTotals, RailTotals, Stats};
pub use self::watchdog::await_joiners;
pub(crate) use self::watchdog::{Due, Watchdog};
