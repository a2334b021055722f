//! Nonblocking and persistent alltoalls.
//!
//! A call enters through `start`, and becomes an `exchange`, which the `table` knows by a handle of
//! the host's. Waits and tests come through `complete`. Starting may not wait for a peer, so the
//! team, a `channel`, has been formed before: with its communicator (`member`), or in the `_init`.

pub(crate) mod agreement;
mod channel;
pub(crate) mod complete;
mod exchange;
pub(crate) mod look;
pub(crate) mod member;
pub(crate) mod start;
pub(crate) mod table;
