//! Times one collective call across all ranks.

use std::{hint, thread};

use rustix::time::{ClockId, clock_gettime};

use crate::job::Job;

const TRIALS: usize = 15;
const LEAST_NOTICE_NS: i64 = 10_000;

/// A sleeping rank must wake, and get a core, before the start.
const LEAST_OVERSUBSCRIBED_NOTICE_NS: i64 = 1_000_000;

#[derive(Clone, Copy)]
pub(crate) enum Stopwatch {
    /// From an agreed instant to the last rank's return. This leaves out a barrier's skew, which
    /// is as long as a small call.
    SharedClock { notice_ns: i64 },
    /// The longest that any rank spends in the call after a barrier, each by its own clock.
    Barrier,
}

impl Stopwatch {
    /// Collective.
    pub(crate) fn new(job: &Job, machines: usize) -> Self {
        if machines > 1 || !clocks_agree(job) {
            return Self::Barrier;
        }
        let mut delays = [0; TRIALS].map(|_| {
            let latest = job.max(now_ns());
            job.max(now_ns() - latest)
        });
        delays.sort_unstable();
        let least =
            if job.oversubscribed { LEAST_OVERSUBSCRIBED_NOTICE_NS } else { LEAST_NOTICE_NS };
        Self::SharedClock { notice_ns: least + 2 * delays[TRIALS / 2] }
    }

    /// Collective. Every rank gets the same number of nanoseconds. An error returns at once, as
    /// peers may still be in the call.
    pub(crate) fn time<E>(self, job: &Job, call: impl FnOnce() -> Result<(), E>) -> Result<i64, E> {
        // Ranks finish filling their buffers at different times.
        job.max(0);
        let start = match self {
            Self::SharedClock { notice_ns } => {
                let start = job.max(now_ns()) + notice_ns;
                while now_ns() < start {
                    if job.oversubscribed { thread::yield_now() } else { hint::spin_loop() }
                }
                start
            }
            Self::Barrier => {
                job.line_up();
                now_ns()
            }
        };
        call()?;
        Ok(job.max(now_ns() - start))
    }
}

/// A time namespace shifts the clock. Then some rank reads a time that is earlier than one that
/// another rank has already sent it.
fn clocks_agree(job: &Job) -> bool {
    let mut agree = true;
    for _ in 0..TRIALS {
        let latest = job.max(now_ns());
        agree &= now_ns() >= latest;
    }
    !job.any(!agree)
}

fn now_ns() -> i64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec * 1_000_000_000 + now.tv_nsec
}
