//! Runs plain MPI programs under the release build of Sidestep, and holds Sidestep's reports
//! against the programs' own counts. `docs/testing.md` shows how to add a test.

#![allow(missing_docs)]

mod artifacts;
mod cluster;
mod job;
mod ledger;
pub mod needs;
mod outcome;
mod process;
mod program;
mod report;
mod result;
mod site;
pub mod suites;

use std::num::NonZero;
use std::process::ExitCode;
use std::thread;

pub use artifacts::{PREBUILT, artifact, build_folder, repository};
pub use cluster::Cluster;
pub use job::{Job, Loading};
use libtest_mimic::Arguments;
pub use libtest_mimic::{Failed, Trial};
pub use outcome::Outcome;
pub use process::output;
pub use program::Program;
pub use report::Report;
pub use result::Result;
pub use site::{Machine, Mpi, Route, Site};

/// The `main` of a test binary.
pub fn run(trials: Vec<Trial>) -> ExitCode {
    let mut arguments = Arguments::from_args();
    // A job has up to 8 busy ranks.
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    arguments.test_threads.get_or_insert(cores.div_ceil(8));
    if !arguments.list {
        // Built now, so that cargo's progress does not appear in the middle of a test's line.
        if let Err(failure) = artifact("sidestep") {
            eprintln!("{}", failure.message().unwrap_or_default());
            return ExitCode::FAILURE;
        }
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
