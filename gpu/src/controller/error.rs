//! Why a controller refused something.

use std::io;

use crate::{Clock, Error};

pub(super) type Result<T> = std::result::Result<T, ControllerError>;

/// What can go wrong with a [`Controller`](super::Controller).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ControllerError {
    /// The GPU or its driver failed.
    #[error(transparent)]
    Gpu(#[from] Error),
    /// The options or the call use one clock, and the trace the other.
    #[error(
        "the {asked} clock was asked for, but the trace runs on the {actual} clock; a line \
         \"# clock_mode={asked}\" in the trace changes that"
    )]
    WrongClock {
        /// The clock of the options or the call.
        asked: Clock,
        /// The trace's clock.
        actual: Clock,
    },
    /// A row's SM count cannot be had exactly, and the options are strict.
    #[error("line {line} of the trace asks for {requested} SMs, but there can be {available:?}")]
    Unavailable {
        /// The row's line.
        line: usize,
        /// Its SM count.
        requested: u32,
        /// The counts that this share of the GPU offers.
        available: Vec<u32>,
    },
    /// A stream is being captured into a graph.
    #[error("a stream that is being captured into a CUDA graph cannot be switched or timed")]
    Capturing,
    /// A log lacks lines.
    #[error("cannot write the log: {0}")]
    Log(io::Error),
    /// The controller was closed.
    #[error("the controller is closed")]
    Closed,
}
