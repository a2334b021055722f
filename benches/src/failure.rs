//! Why the benchmark does not start, or does not finish.

use std::fmt::Display;
use std::io;

use sidestep_util::units::Bytes;

use crate::destination::Unwritable;

/// Found before the timing begins, and told once for the whole job.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    /// Also `--help` and `--version`.
    #[error(transparent)]
    Arguments(clap::Error),
    #[error("the ranks were given different options")]
    OptionsDiffer,
    #[error(
        "an alltoall needs at least 2 ranks: try `mpirun -np 2 sidestep-bench`. If you did, that \
         mpirun belongs to another MPI; this program uses {0}"
    )]
    OneRank(String),
    #[error("an alltoall needs at least 2 ranks, and the launcher started 1")]
    Alone,
    #[error(transparent)]
    Setting(sidestep::SettingError),
    #[error(
        "the buffers need {needed} on one machine, where {limit} is {available}; use smaller --sizes"
    )]
    Memory { needed: Bytes, limit: &'static str, available: Bytes },
    #[error("cannot allocate a buffer of {0}: {1}; use smaller --sizes")]
    Allocation(Bytes, Box<dyn std::error::Error>),
    #[error("the host MPI counts bytes in an int, and {0} is too many; use smaller --sizes")]
    Counts(Bytes),
    #[error(transparent)]
    Unwritable(Unwritable),
    #[error("--packets reads soft-RoCE's counters, and rank 0's machine has no such device")]
    NoPacketCounter,
    #[error("cannot start Sidestep: {0}")]
    Team(sidestep::Error),
    #[error("{0}")]
    Gpu(Box<dyn std::error::Error>),
}

impl Refusal {
    pub(crate) fn status(&self) -> u8 {
        match self {
            Self::Arguments(error) if !error.use_stderr() => 0,
            _ => 2,
        }
    }

    pub(crate) fn print(&self) {
        match self {
            Self::Arguments(error) => drop(error.print()),
            other => warn(other),
        }
    }
}

/// Found by one rank during the sweep. It aborts the job.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{side} delivered wrong data from rank {from}, at byte {offset} of {length}")]
    WrongData { side: String, from: usize, offset: usize, length: usize },
    #[cfg(feature = "mpi")]
    #[error("the host MPI failed with error code {0}")]
    Host(i32),
    #[error(transparent)]
    Sidestep(#[from] sidestep::Error),
    #[error(transparent)]
    Gpu(#[from] sidestep::gpu::Error),
    #[error(transparent)]
    Controller(#[from] sidestep::gpu::ControllerError),
    #[error(transparent)]
    Setting(#[from] sidestep::SettingError),
    #[error(transparent)]
    Unwritable(#[from] Unwritable),
    #[error("cannot write the results: {0}")]
    Output(#[from] io::Error),
}

pub(crate) fn warn(message: impl Display) {
    sidestep_util::print(&format!("sidestep-bench: {message}\n"));
}
