//! What lasts from `MPI_Init` to `MPI_Finalize`.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use sidestep::raw::report::{self, Recorder};
use sidestep::raw::util::{ForkCheck, warn};
use sidestep::{Context, SettingError};

use crate::attribute::Key;
use crate::bootstrap::HostComm;
use crate::error::{Failure, contain};
use crate::gpu::Runtimes;
use crate::host::Host;
use crate::host::abi::Handle;
use crate::progress::Progress;

/// `None` if it could not start, and every call is passed on.
pub(crate) static JOB: OnceLock<Option<Job>> = OnceLock::new();

/// This process's part in the job.
pub(crate) struct Job {
    pub(crate) host: &'static Host,
    pub(crate) context: Context,
    pub(crate) world: HostComm,
    /// A communicator of this process alone, on which errors return.
    pub(crate) private: Handle,
    pub(crate) communicator_key: Key,
    pub(crate) datatype_key: Key,
    /// For communicators that have requests of ours.
    pub(crate) member_key: Key,
    pub(crate) progress: Progress,
    pub(crate) gpu: Runtimes,
    pub(crate) bad_setting: Option<SettingError>,
    pub(crate) fork: ForkCheck,
    /// Whether anyone will read the time spent in alltoall.
    pub(crate) is_timed: bool,
    pub(crate) compares: bool,
    pub(crate) has_voted: AtomicBool,
    pub(crate) is_finished: AtomicBool,
}

impl Job {
    #[inline]
    pub(crate) fn started() -> Option<&'static Self> {
        JOB.get()?.as_ref()
    }

    /// Whether this process is a forked child. It shares its parent's teams, and must leave them be.
    pub(crate) fn is_inherited() -> bool {
        Self::started().is_some_and(|job| job.fork.is_child())
    }

    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        self.is_finished.load(Ordering::Relaxed)
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        report::recorder(&self.context)
    }

    /// Tells the user, and gives the class for the error handler.
    #[cold]
    pub(crate) fn report(&self, failure: Failure) -> c_int {
        contain(|| {
            self.recorder().fail(&failure);
            warn(&failure);
            // The default handler ends the job, and runs no exit handlers.
            sidestep::raw::flush_telemetry();
        });
        failure.code(&self.host.integers)
    }

    /// What a call does while it waits.
    pub(crate) fn idle(&self) {
        self.progress.drive(self.host);
        sidestep::raw::help_all_teams();
    }
}
