//! Events in the shape of NCCL's profiler, and their sinks. None of this is stable.
//!
//! A [`Recorder`] is told what one rank does in one [`Communicator`]. It calls hosted NCCL
//! plugins inline, and queues each finished operation for Sidestep's own sinks: OpenTelemetry and
//! a timeline. Those run on threads that exist only if one of them is on.

#![allow(missing_docs)]
#![cfg_attr(not(feature = "otlp"), allow(dead_code, reason = "only the export reads some of it"))]

pub mod abi;
mod communicator;
mod event;
mod host;
#[cfg_attr(not(feature = "otlp"), path = "otel/absent.rs")]
mod otel;
mod process;
mod queue;
mod recorder;
pub mod runs;
mod sinks;
mod variables;

pub use communicator::{Communicator, Ticket, finish, open_queue};
pub use event::{
    Collective, Function, Identity, Mark, Operation, Segment, Shape, Side, Time, Transfer,
};
pub use queue::{Queue, TimelineFile};
pub use recorder::Recorder;
pub use sinks::flush;
