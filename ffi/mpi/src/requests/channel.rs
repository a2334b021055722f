//! A team that serves only requests.
//!
//! The blocking calls' team would not do, as its pool and its race wait for other ranks. Nor can two
//! persistent requests share one, as ranks may start them in different orders.

use std::cell::UnsafeCell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use sidestep::raw;
use sidestep::raw::util::{hostname, warn};
use sidestep::{Error, Team};

use crate::bootstrap::HostComm;
use crate::job::Job;
use crate::pool::{self, Seat};
use crate::{gpu, sessions, stack, team};

/// How many channels of one kind a process has, and may have.
pub(super) struct Quota {
    open: AtomicUsize,
    most: usize,
}

pub(super) static OF_COMMUNICATORS: Quota = Quota { open: AtomicUsize::new(0), most: 32 };
pub(super) static OF_REQUESTS: Quota = Quota { open: AtomicUsize::new(0), most: 64 };

pub(super) struct Channel {
    /// `None` only while it is dropped.
    team: UnsafeCell<Option<Box<Team>>>,
    seat: Seat,
    quota: &'static Quota,
    job: &'static Job,
}

// SAFETY: the team is used only to start a call on its communicator, or its persistent request. MPI
// has the program keep those apart, and a lock would add a fifth to a short call.
unsafe impl Sync for Channel {}

impl Channel {
    /// Collective. There is none if any rank `objects`, or has used up its quota.
    ///
    /// # Errors
    /// If a rank has not come within the time-out.
    pub(super) fn open(
        job: &'static Job,
        (comm, group): (HostComm, u64),
        quota: &'static Quota,
        objects: bool,
    ) -> Result<Option<Self>, Error> {
        let settings = job.context.settings();
        // Requests have no path for GPU memory. A host that has one must keep it, if CUDA may yet be loaded.
        let may_use_gpu = job.gpu.loaded().any()
            || settings.races() && gpu::has_nvidia_gpu() && gpu::is_cuda_aware(job.host);
        let is_full = quota.open.load(Relaxed) >= quota.most;
        let objects = objects || may_use_gpu || is_full || sessions::are_in_use();
        // Requests do not race, and are known to win only on a node.
        let node = settings.races().then(|| (hostname(), settings.node()));
        let node = (BuildHasherDefault::<DefaultHasher>::new().hash_one(node) >> 1) as i64;
        stack::with_room(|| {
            let [objects, most, least] =
                team::meet(job, (comm, &comm.name()), [objects.into(), node, -node])?;
            if objects != 0 || most != -least {
                return Ok(None);
            }
            let seat = Seat::new(group);
            let joined = team::join(job, comm, &seat).inspect_err(|error| {
                static SAID: Once = Once::new();
                pool::trim(job);
                if comm.rank == 0 && !matches!(error, Error::Declined(_)) {
                    SAID.call_once(|| warn(format_args!("requests go to the host MPI: {error}")));
                }
            });
            Ok(joined.ok().map(|mut team| {
                raw::set_idle(&mut team, || Job::started().into_iter().for_each(Job::idle));
                quota.open.fetch_add(1, Relaxed);
                Self { team: Some(team).into(), seat, quota, job }
            }))
        })
    }

    /// `work` must not call MPI.
    #[inline]
    pub(super) fn with_team<T>(&self, work: impl FnOnce(&mut Team) -> T) -> T {
        // SAFETY: no other thread has it, for the reason that makes this `Sync`.
        work(unsafe { &mut *self.team.get() }.as_mut().expect("it has not been dropped"))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let (job, mut team) = (self.job, self.team.get_mut().take());
        self.quota.open.fetch_sub(1, Relaxed);
        stack::with_room(|| {
            if let Some(Err(error)) = team.as_deref_mut().map(raw::check_skipped) {
                job.report(error.into());
            }
            self.seat.leave(job, team);
        });
    }
}
