//! The wait for all ranks in a communicator's first call.
//!
//! The vote blocks in the host MPI, where a rank could neither say that it is stuck nor time out.
//! So the ranks meet before it, in barriers that they can watch.

use std::ffi::CStr;
use std::sync::Once;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sidestep::{Error, raw};

use crate::bootstrap::HostComm;
use crate::error::{HostError, say};
use crate::host::abi::{Handle, Status};
use crate::host::pmpi;
use crate::job::Job;

/// A rank that comes after another has given up passes the first barrier, but not the second. So it
/// never goes on to a vote that the program's next collective could be taken for.
pub(crate) const BARRIERS: usize = 2;
/// A process without Sidestep never comes, and nothing else tells it from a late one.
const SUSPICIOUS: Duration = Duration::from_secs(20);
/// Above `MPI_MAX_OBJECT_NAME` in every MPI.
const NAME_ROOM: usize = 1024;

impl HostComm<'_> {
    /// What the program has called the communicator, if anything.
    pub(crate) fn name(&self) -> String {
        let mut name = [0u8; NAME_ROOM];
        // SAFETY: the communicator is live, and any name fits. If this fails the name stays empty.
        unsafe { (self.host.functions.comm_get_name)(self.comm, name.as_mut_ptr().cast(), &mut 0) };
        CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Returns once every rank has come here. After a time-out a request stays open for good.
    pub(crate) fn call_the_roll(&self, job: &Job, name: &str) -> Result<(), Error> {
        let start = Instant::now();
        let may_warn = !job.has_met_the_world.load(Ordering::Relaxed)
            && job.context.settings().stall_warning().is_some();
        // Each has a time-out of its own. A rank that gave up just after entering the last one
        // would let the others through.
        for _ in 0..BARRIERS {
            let mut request = None;
            let mut have_come = || {
                if may_warn && start.elapsed() >= SUSPICIOUS {
                    warn_of_missing_preload(job);
                }
                self.barrier(&mut request).map_err(|it| Error::Bootstrap(it.to_string()))
            };
            let (place, names) = ((self.rank, self.size), (job.world_rank, name));
            raw::report::await_joiners(&job.context, place, names, &mut have_come)?;
        }
        job.has_met_the_world.fetch_or(self.size == job.world_size, Ordering::Relaxed);
        Ok(())
    }

    /// Tests the open barrier, or a new one, and says whether it is over.
    pub(crate) fn barrier(&self, request: &mut Option<Handle>) -> Result<bool, HostError> {
        let (host, mut is_over) = (self.host, 0);
        // SAFETY: all ranks of the communicator are, or will be, in the same call.
        unsafe {
            let open = match request {
                Some(open) => open,
                None => {
                    let mut new = 0;
                    pmpi!(host, ibarrier(self.comm, &mut new))?;
                    request.insert(host.family.handle(new))
                }
            };
            pmpi!(host, test(open, &mut is_over, &mut Status::default()))?;
        }
        Ok(request.take_if(|_| is_over != 0).is_some())
    }
}

fn warn_of_missing_preload(job: &Job) {
    static SAID: Once = Once::new();
    SAID.call_once(|| {
        warn(format_args!(
            "warning: rank {} has waited {} s for the other ranks in a first alltoall. Unless they \
             are late, the likely cause is a rank that lacks the preload: start every rank with \
             `sidestep run`, or with libsidestep_mpi.so in LD_PRELOAD",
            job.world_rank,
            SUSPICIOUS.as_secs(),
        ));
    });
}
