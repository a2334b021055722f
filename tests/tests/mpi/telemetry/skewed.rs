//! The job of `skewed.c`.

use std::thread;
use std::time::Duration;

use sidestep_tests::*;

/// How many calls `skewed.c` makes that reach every rank. The even ones have blocks of 8 bytes,
/// and the odd ones of 256 KiB.
pub(super) const CALLS: u64 = 10;

/// It provokes skips, where there is flow control.
pub(crate) fn skewed(site: Site) -> Result<Job> {
    let program = Program::c("skewed", &["support", "telemetry/skewed.c"]).build(site.mpi)?;
    Ok(Job::new(site, program).env("SIDESTEP_RTT_THRESHOLD", "0").env("SIDESTEP_MAX_SKIPS", "1"))
}

/// Keeps such a job calling until `is_done`, and requires success.
pub(super) fn run_until(job: Job, is_done: impl Fn() -> bool) -> Result<Outcome> {
    let folder = tempfile::tempdir()?;
    let stop = folder.path().join("stop");
    let job = job.args([&stop]);
    let running = thread::spawn(|| job.run_to_success());
    while !running.is_finished() && !is_done() {
        thread::sleep(Duration::from_millis(10));
    }
    std::fs::write(&stop, "")?;
    running.join().expect("a job does not panic")
}

pub(super) fn block_len(call: u64) -> u64 {
    if call.is_multiple_of(2) { 8 } else { 256 << 10 }
}
