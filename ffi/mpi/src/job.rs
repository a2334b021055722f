//! What lasts from `MPI_Init` to `MPI_Finalize`.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Once, OnceLock};
use std::time::Instant;

use sidestep::raw::report::{self, Place, Recorder, Report};
use sidestep::raw::util::ForkCheck;
use sidestep::raw::{self, Environment, Reason, Vote};
use sidestep::{Context, SettingError};

use crate::attribute::Key;
use crate::compare::Comparison;
use crate::error::{HostError, contain, print_line, warn};
use crate::host::abi::{Handle, SUCCESS};
use crate::host::{Host, pmpi};
use crate::next::Next;
use crate::progress::Progress;
use crate::{communicator, datatype, gpu, stack};

static JOB: OnceLock<Option<Job>> = OnceLock::new();

/// This process's part in the job.
pub(crate) struct Job {
    pub(crate) host: &'static Host,
    pub(crate) context: Context,
    pub(crate) world_rank: usize,
    pub(crate) world_size: usize,
    /// Whether anyone will read the time spent in alltoall.
    pub(crate) is_timed: bool,
    pub(crate) communicator_key: Key,
    pub(crate) datatype_key: Key,
    /// A communicator of this process alone, on which errors return.
    pub(crate) private: Handle,
    pub(crate) progress: Progress,
    pub(crate) gpu: gpu::Runtimes,
    pub(crate) bad_setting: Option<SettingError>,
    pub(crate) comparison: Option<Comparison>,
    fork: ForkCheck,
    has_voted: AtomicBool,
    /// Whether every process of the world is known to have Sidestep.
    pub(crate) has_met_the_world: AtomicBool,
    is_finished: AtomicBool,
}

/// Passes on any spelling of `MPI_Init`, and starts the run.
///
/// # Safety
/// `words` are the arguments of the function that `next` is named after.
pub(crate) unsafe fn init(words: &[usize], next: &Next) -> c_int {
    contain(gpu::note_runtimes_before_init);
    // SAFETY: the caller's promise.
    let code = unsafe { next.call(words) };
    if code == SUCCESS {
        Job::get();
    }
    code
}

impl Job {
    /// The run, started now if `MPI_Init` went unseen. `None` means that every call is passed on.
    #[inline]
    pub(crate) fn get() -> Option<&'static Self> {
        match JOB.get() {
            Some(job) => job.as_ref(),
            None => Self::try_to_start(),
        }
    }

    /// The run, if it has started.
    pub(crate) fn started() -> Option<&'static Self> {
        JOB.get()?.as_ref()
    }

    #[cold]
    fn try_to_start() -> Option<&'static Self> {
        contain(|| {
            let host = Host::get()?;
            if !host.is_running() {
                static SAID: Once = Once::new();
                SAID.call_once(|| {
                    warn("calls made without MPI_Init, as under MPI Sessions, go to the host MPI");
                });
                return None;
            }
            let complain = |error: &HostError| warn(format_args!("cannot start: {error}"));
            // SAFETY: MPI is running.
            JOB.get_or_init(|| unsafe { Self::start(host) }.inspect_err(complain).ok()).as_ref()
        })?
    }

    unsafe fn start(host: &'static Host) -> Result<Self, HostError> {
        let handles = &host.handles;
        let (mut rank, mut size, mut parent, mut private) = (0, 0, 0, 0);
        // SAFETY: MPI is running, and the communicators are predefined or new.
        unsafe {
            pmpi!(host, comm_rank(handles.comm_world, &mut rank))?;
            pmpi!(host, comm_size(handles.comm_world, &mut size))?;
            pmpi!(host, comm_get_parent(&mut parent))?;
            // Unlike a duplicate, a split runs none of the program's copy callbacks.
            pmpi!(host, comm_split(handles.comm_self, 0, 0, &mut private))?;
            pmpi!(host, comm_set_errhandler(host.family.handle(private), handles.errors_return))?;
            // Finalize starts by deleting these attributes, however it is spelled. The first one
            // set goes last, so the program's own callbacks still find us at work.
            let finalize = Key::for_communicators(host, on_finalize)?;
            finalize.set(handles.comm_self, 0)?;
            finalize.free();
        }

        let Environment { settings, errors, unknown, .. } = Environment::read();
        if rank == 0 {
            unknown.iter().for_each(warn);
        }
        let job = Self {
            host,
            world_rank: rank as usize,
            world_size: size as usize,
            is_timed: settings.summary() || settings.report().is_some(),
            comparison: settings.compare().then(Comparison::default),
            context: Context::new(settings),
            communicator_key: Key::for_communicators(host, communicator::on_free)?,
            datatype_key: Key::for_datatypes(host, datatype::on_free)?,
            private: host.family.handle(private),
            // SAFETY: the communicator was split from MPI_COMM_SELF.
            progress: unsafe { Progress::start(host, host.family.handle(private)) }?,
            gpu: gpu::Runtimes::after_init(host),
            bad_setting: errors.into_iter().next(),
            fork: ForkCheck::new(),
            has_voted: AtomicBool::new(false),
            has_met_the_world: AtomicBool::new(false),
            is_finished: AtomicBool::new(false),
        };
        // A spawned job numbers its ranks from 0 again.
        let folder = (host.family.handle(parent) != handles.comm_null).then_some("spawned");
        let (rank, size) = (job.world_rank, job.world_size);
        job.recorder().begin(Place { rank, size, job: None, folder, outlasts_teams: true });
        // These would be over half of the first call.
        if size > 1 && !job.context.settings().disable() {
            let start = Instant::now();
            raw::prepare(&job.context);
            stack::of_this_thread();
            job.comparison.iter().for_each(|it| it.note_preparation(start.elapsed()));
        }
        Ok(job)
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        report::recorder(&self.context)
    }

    /// Whether this process is a forked child. It shares its parent's teams, and must leave them be.
    pub(crate) fn is_inherited() -> bool {
        Self::started().is_some_and(|job| job.process != std::process::id())
    }

    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        self.is_finished.load(Ordering::Relaxed)
    }

    /// How this rank votes on a new communicator.
    pub(crate) fn vote(&self) -> Vote {
        self.has_voted.store(true, Ordering::Relaxed);
        let settings = self.context.settings();
        if settings.disable() {
            Vote::Decline(Reason::Disabled)
        } else if let Some(error) = &self.bad_setting {
            Vote::Fail(error.to_string())
        } else if settings.transports().is_auto() && self.gpu.loaded().other {
            Vote::Decline(Reason::GpuRuntime)
        } else {
            Vote::Join
        }
    }

    unsafe fn finish(&self) {
        self.is_finished.store(true, Ordering::Relaxed);
        // SAFETY: MPI is being finalized, and `is_finished` keeps later calls from all of this.
        unsafe {
            communicator::retire_all();
            datatype::forget_all();
            self.communicator_key.free();
            self.datatype_key.free();
            self.progress.finish(self.host, self.private).unwrap_or_else(warn);
            (self.host.functions.comm_free)(&mut { self.private });
        }
        let report = self.recorder().finish();
        raw::close(&self.context);
        raw::finish_telemetry();

        if self.world_rank == 0 {
            self.sum_up(&report);
        }
        if let Some(comparison) = &self.comparison {
            comparison.finish(self).unwrap_or_else(warn);
        }
    }

    fn sum_up(&self, report: &Report) {
        if !self.has_voted.load(Ordering::Relaxed) {
            self.bad_setting.iter().for_each(warn);
        }
        if self.context.settings().summary() {
            print_line(&report.summary());
        }
    }
}

extern "C" fn on_finalize(_comm: usize, _key: c_int, _value: usize, _extra: usize) -> c_int {
    if let Some(job) = Job::started().filter(|_| !Job::is_inherited()) {
        // SAFETY: MPI is being finalized.
        contain(|| stack::with_room(|| unsafe { job.finish() }));
    }
    SUCCESS
}
