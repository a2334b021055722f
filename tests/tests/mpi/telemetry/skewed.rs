//! The job of `skewed.c`.

use sidestep_tests::{Job, Program, Result, Site};

/// How many calls `skewed.c` makes that reach every rank. The even ones have blocks of 8 bytes,
/// and the odd ones of 256 KiB.
pub(super) const CALLS: u64 = 10;

/// It provokes skips, where there is flow control.
pub(super) fn skewed(site: Site) -> Result<Job> {
    let program = Program::c("skewed", &["support", "telemetry/skewed.c"]).build(site.mpi)?;
    Ok(Job::new(site, program).env("SIDESTEP_RTT_THRESHOLD", "0").env("SIDESTEP_MAX_SKIPS", "1"))
}

pub(super) fn block_len(call: u64) -> u64 {
    if call.is_multiple_of(2) { 8 } else { 256 << 10 }
}
