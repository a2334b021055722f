//! The meeting in `MPI_Finalize` at which the ranks add up their tables.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sidestep::raw::util::units::Seconds;

use super::{Comparison, Table};
use crate::bootstrap::HostComm;
use crate::error::{HostError, print_line, say};
use crate::host::pmpi;
use crate::job::Job;
use crate::lock;
use crate::roll_call::BARRIERS;

impl Comparison {
    /// Prints the job's table on rank 0. Collective over the world.
    pub(crate) fn finish(&self, job: &Job) -> Result<(), HostError> {
        if self.is_called_off.load(Ordering::Relaxed) {
            return Ok(());
        }
        let (host, comm) = (job.host, job.host.handles.comm_world);
        let world = HostComm { host, comm, rank: job.world_rank, size: job.world_size };
        // After a vote of the whole world, a missing rank is only late.
        if self.widest.load(Ordering::Relaxed) < world.size {
            for _ in 0..BARRIERS {
                if !have_all_come(job, &world)? {
                    return Ok(());
                }
            }
        }
        let (ours, mut all) = (lock(&self.table), Table::default());
        let (from, to, len) = (ours.0.as_ptr().cast(), all.0.as_mut_ptr().cast(), all.0.len());
        let (long, sum) = (host.handles.long, host.handles.sum);
        // SAFETY: both tables hold `len` of `long`.
        unsafe { pmpi!(host, allreduce(from, to, len as c_int, long, sum, comm)) }?;
        let [slowest] = world.max([self.preparation.load(Ordering::Relaxed)])?;
        all.add_setup(slowest);
        if world.rank == 0 {
            print_line(&all.to_string());
        }
        Ok(())
    }
}

/// Waits in a barrier, which a rank that does not compare never enters, until the time-out.
fn have_all_come(job: &Job, world: &HostComm) -> Result<bool, HostError> {
    const HINT: &str = "for all ranks to end the comparison; each needs --compare";
    let (settings, start) = (job.context.settings(), Instant::now());
    let (mut request, mut warning) = (None, settings.stall_warning());
    while !world.barrier(&mut request)? {
        let (rank, waited) = (world.rank, start.elapsed());
        if settings.timeout().is_some_and(|limit| waited >= limit) {
            warn(format_args!("rank {rank} has given up waiting {HINT}"));
            return Ok(false);
        } else if warning.take_if(|after| waited >= *after).is_some() {
            warn(format_args!("rank {rank} has waited {} {HINT}", Seconds(waited.as_secs_f64())));
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(true)
}
