//! Sidestep under unmodified MPI programs: `libsidestep_mpi.so`.
//!
//! A call enters through `exports`. `alltoall` decides where it goes, `plan` turns its arguments
//! into blocks, and `communicator` owns the team that exchanges them. `host` is the MPI that the
//! program brought, and `run` is what lasts from `MPI_Init` to `MPI_Finalize`.

// One set of entry points serves every MPI because there each argument, be it an `int` or a
// pointer, travels in a word of its own, low bytes first.
#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("libsidestep_mpi.so needs 64-bit little-endian Linux");

mod alloc_mem;
mod alltoall;
mod args;
mod attribute;
mod bootstrap;
mod by_size;
mod call;
mod communicator;
mod compare;
mod cuda;
mod datatype;
mod error;
mod exports;
mod freeing;
mod gpu;
mod host;
mod job;
mod loader;
mod next;
mod progress;
mod repeat;
mod resolve;
mod roll_call;
mod stack;
mod staging;
mod wrappers;

use sidestep::raw::util::lock;
