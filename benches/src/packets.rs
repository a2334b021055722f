//! Counts the packets that soft-RoCE devices send. Under emulation that is steadier than any time.

use std::time::Duration;
use std::{fs, thread};

use crate::job::Job;

const COUNTERS: &str = "/sys/class/infiniband/*/ports/*/hw_counters/sent_pkts";
/// The kernel serves a cached count for 10 ms.
const LIFESPAN: Duration = Duration::from_millis(30);

/// Per call, on rank 0's machine, with acknowledgements.
#[derive(Clone, Copy, serde::Serialize)]
pub(crate) struct Packets {
    pub(crate) host: Option<f64>,
    pub(crate) sidestep: f64,
}

pub(crate) fn are_counted() -> bool {
    counts().next().is_some()
}

/// Collective. What rank 0's machine has sent so far.
pub(crate) fn sent(job: &Job) -> i64 {
    job.max(0);
    thread::sleep(LIFESPAN);
    job.max(if job.rank() == 0 { counts().sum() } else { 0 })
}

fn counts() -> impl Iterator<Item = i64> {
    let files = glob::glob(COUNTERS).expect("the pattern is valid").flatten();
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok())
}
