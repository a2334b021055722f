//! Starts the job in `MPI_Init`, and ends it in `MPI_Finalize`.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use sidestep::Context;
use sidestep::raw::report::Place;
use sidestep::raw::util::{ForkCheck, print, warn};
use sidestep::raw::{self, Environment};

use crate::attribute::Key;
use crate::bootstrap::HostComm;
use crate::compare::totals;
use crate::error::{HostError, contain};
use crate::host::abi::SUCCESS;
use crate::host::{Host, pmpi};
use crate::job::{JOB, Job};
use crate::progress::Progress;
use crate::requests::{member, table};
use crate::{communicator, datatype, gpu, heap, host_network, sessions, stack};

/// Any spelling of `MPI_Init`.
pub(crate) fn init(forward: impl FnOnce() -> c_int) -> c_int {
    contain(gpu::note_runtimes_before_init);
    let code = host_network::watch(forward);
    let Some(job) = (code == SUCCESS).then(job).flatten() else { return code };
    let Some(Err(failure)) = contain(|| stack::with_room(|| member::start(job))) else {
        return code;
    };
    // SAFETY: the world is live.
    unsafe { job.host.raise(job.world.handle(), job.report(failure)) }
}

/// The job, started now if `MPI_Init` went unseen. `None` means that every call is passed on.
#[inline]
pub(crate) fn job() -> Option<&'static Job> {
    JOB.get().map_or_else(try_to_start, Option::as_ref)
}

#[cold]
fn try_to_start() -> Option<&'static Job> {
    contain(|| {
        let host = Host::get().filter(|host| host.is_running())?;
        let complain = |error: &HostError| warn(format_args!("cannot start: {error}"));
        // SAFETY: the host has just said that it is running.
        JOB.get_or_init(|| unsafe { start(host) }.inspect_err(complain).ok()).as_ref()
    })?
}

/// # Safety
/// MPI is running.
unsafe fn start(host: &'static Host) -> Result<Job, HostError> {
    let (handles, mut parent, mut private) = (&host.handles, 0, 0);
    // SAFETY: the communicators are predefined or new, and the world's collectives are used only
    // in `MPI_Init` and `MPI_Finalize`.
    let (world, private) = unsafe {
        let world = HostComm::new(host, handles.comm_world)?;
        pmpi!(host, comm_get_parent(&mut parent))?;
        // Unlike a duplicate, a split runs none of the program's copy callbacks.
        pmpi!(host, comm_split(handles.comm_self, 0, 0, &mut private))?;
        let private = host.family.handle(private);
        pmpi!(host, comm_set_errhandler(private, handles.errors_return))?;
        // Finalize starts by deleting these attributes, however it is spelled. The first one set
        // goes last, so the program's own callbacks still find us at work.
        let finalize = Key::for_communicators(host, on_finalize)?;
        finalize.set(handles.comm_self, 0)?;
        finalize.free();
        (world, private)
    };

    let Environment { settings, errors, unknown, .. } = Environment::read();
    if world.rank == 0 {
        unknown.iter().for_each(warn);
    }
    if errors.is_empty() && !settings.disable() {
        heap::start(&settings, world.rank == 0);
    }
    let job = Job {
        host,
        world,
        private,
        is_timed: settings.summary() || settings.report().is_some(),
        compares: settings.compare(),
        context: sessions::hand_over().unwrap_or_else(|| Context::new(settings)),
        communicator_key: Key::for_communicators(host, communicator::on_free)?,
        datatype_key: Key::for_datatypes(host, datatype::on_free)?,
        member_key: Key::for_communicators(host, member::on_free)?,
        // SAFETY: the communicator was split from MPI_COMM_SELF.
        progress: unsafe { Progress::start(host, private) }?,
        gpu: gpu::Runtimes::after_init(host),
        bad_setting: errors.into_iter().next(),
        fork: ForkCheck::new(),
        has_voted: AtomicBool::new(false),
        is_finished: AtomicBool::new(false),
    };
    // A spawned job numbers its ranks from 0 again.
    let folder = (host.family.handle(parent) != handles.comm_null).then_some("spawned");
    let HostComm { rank, size, .. } = world;
    job.recorder().begin(Place { rank, size, job: None, folder, outlasts_teams: true });
    // These would be over half of the first call.
    if size > 1 && !job.context.settings().disable() {
        let start = Instant::now();
        raw::prepare(&job.context);
        stack::of_this_thread();
        totals::get().preparation = start.elapsed();
    }
    Ok(job)
}

extern "C" fn on_finalize(_comm: usize, _key: c_int, _value: usize, _extra: usize) -> c_int {
    if let Some(job) = Job::started().filter(|_| !Job::is_inherited()) {
        // SAFETY: only `MPI_Finalize` deletes this attribute.
        contain(|| stack::with_room(|| unsafe { finish(job) }));
    }
    SUCCESS
}

/// # Safety
/// MPI is being finalized, so no other thread is in a call.
unsafe fn finish(job: &Job) {
    job.is_finished.store(true, Ordering::Relaxed);
    // SAFETY: no call is open, and `is_finished` keeps later ones from all of this.
    unsafe {
        table::retire_all(job);
        member::retire_all();
        communicator::retire_all();
        datatype::forget_all();
        job.communicator_key.free();
        job.datatype_key.free();
        job.member_key.free();
        job.progress.finish(job.host, job.private).unwrap_or_else(warn);
        (job.host.functions.comm_free)(&mut { job.private });
    }
    let mut report = job.recorder().finish();
    totals::correct(&mut report);
    raw::close(&job.context);
    raw::finish_telemetry();
    heap::finish();

    if job.world.rank == 0 && !job.has_voted.load(Ordering::Relaxed) {
        job.bad_setting.iter().for_each(warn);
    }
    if job.world.rank == 0 && job.context.settings().summary() {
        let would_gain = !heap::was_asked_for() && report.would_gain_from_heap();
        let advice = if would_gain { "; --shared-heap would shorten that" } else { "" };
        print(&format!("{}{advice}\n", report.summary()));
    }
    if job.compares {
        totals::finish(job, &report).unwrap_or_else(warn);
    }
}
