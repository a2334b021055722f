//! Unmodified MPI programs over soft-RoCE. The tests are ignored unless asked for; then this
//! program builds what they need, and runs itself again in one guest of `scripts/rxe`.

mod aside;
mod correctness;
mod fabric;
mod faults;
mod guest;
mod memlock;

use std::env;
use std::process::{Command, ExitCode};

use libtest_mimic::Arguments;
use sidestep_tests::*;

/// Enough for the tests that only wait to overlap those that work.
const JOBS_AT_ONCE: usize = 3;

fn main() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(JOBS_AT_ONCE);
    let tests = [faults::tests, fabric::tests, correctness::tests, memlock::tests, aside::tests]
        .map(|tests| tests());
    let tests = tests.into_iter().flatten();
    let tests: Vec<_> =
        tests.map(|test| test.with_ignored_flag(true).with_kind("needs scripts/rxe")).collect();

    let will_run = |test| !arguments.is_ignored(test) && !arguments.is_filtered_out(test);
    if arguments.list || env::var_os(PREBUILT).is_some() || !tests.iter().any(will_run) {
        return libtest_mimic::run(&arguments, tests).exit_code();
    }
    run_in_guest().unwrap_or_else(|failure| {
        eprintln!("{}", failure.message().unwrap_or_default());
        ExitCode::FAILURE
    })
}

fn run_in_guest() -> Result<ExitCode> {
    Program::cases().build(Mpi::Open)?;
    Program::aside().build(Mpi::Open)?;
    // The guest caches every file but those under its current directory.
    let elsewhere = tempfile::tempdir()?;
    let status = Command::new(repository().join("scripts/rxe"))
        .args(["--ranks", &guest::DEVICES.to_string(), "--", "env"])
        .arg([PREBUILT.as_ref(), build_folder()?.as_os_str()].join("=".as_ref()))
        .args(env::var("TEST_SEED").map(|seed| format!("TEST_SEED={seed}")))
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env_remove("LD_LIBRARY_PATH")
        .current_dir(&elsewhere)
        .status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
