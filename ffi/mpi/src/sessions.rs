//! Programs that use MPI Sessions without `MPI_Init`. The host MPI makes all their calls, which are
//! only counted here.
//!
//! `MPI_Session_init` is not exported, as programs test for it to learn whether the host has Sessions.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use sidestep::Context;
use sidestep::raw::Environment;
use sidestep::raw::report::{self, Place, Recorder};
use sidestep::raw::util::{ForkCheck, lock, print};

use crate::error::contain;
use crate::host::abi::SUCCESS;
use crate::host::{Host, pmpi};

/// From the first call until the end of a session, or until `MPI_Init`.
static RUN: Mutex<Option<(Context, ForkCheck)>> = Mutex::new(None);

static HAS_GROUP: AtomicBool = AtomicBool::new(false);

/// `MPI_Group_from_session_pset`.
pub(crate) fn note_group(forward: impl FnOnce() -> c_int) -> c_int {
    HAS_GROUP.store(true, Relaxed);
    forward()
}

/// Whether a communicator may be a session's, and so outlast `MPI_Finalize` with its requests.
pub(crate) fn are_in_use() -> bool {
    HAS_GROUP.load(Relaxed)
}

/// Has `note` write in the run's report. For a call that has found no job.
pub(crate) fn record(note: impl FnOnce(&Recorder)) {
    if lock(&RUN).is_none() {
        let Some((rank, size)) = Host::get().filter(|host| !host.is_running()).and_then(place)
        else {
            return;
        };
        let mut run = lock(&RUN);
        let (context, _) = run
            .get_or_insert_with(|| (Context::new(Environment::read().settings), ForkCheck::new()));
        report::recorder(context).begin(Place {
            rank,
            size,
            job: None,
            folder: None,
            outlasts_teams: true,
        });
    }
    lock(&RUN).as_ref().map(|(context, _)| report::recorder(context)).map(note);
}

/// This process's rank and the job's size, from a session of its own.
fn place(host: &Host) -> Option<(usize, usize)> {
    let (f, handles) = (&host.functions, &host.handles);
    let (open, of_set, close) = (f.session_init?, f.group_from_session_pset?, f.session_finalize?);
    let (mut session, mut group, mut rank, mut size) = (0, 0, 0, 0);
    // SAFETY: any number of sessions may be open, and each has that set.
    unsafe {
        let code = open(handles.info_null, handles.errors_return, &mut session);
        let mut session = (code == SUCCESS).then(|| host.family.handle(session))?;
        let is_known = of_set(session, c"mpi://WORLD".as_ptr(), &mut group) == SUCCESS && {
            let mut group = host.family.handle(group);
            let asked = pmpi!(host, group_rank(group, &mut rank))
                .and(pmpi!(host, group_size(group, &mut size)));
            asked.and(pmpi!(host, group_free(&mut group))).is_ok()
        };
        close(&mut session);
        is_known.then_some((rank as usize, size as usize))
    }
}

/// Comes after `MPI_Session_finalize`, and gives its `code`.
pub(crate) fn note_end(code: c_int) -> c_int {
    contain(|| {
        let Some((context, _)) = lock(&RUN).take_if(|(_, fork)| !fork.is_child()) else { return };
        let report = report::recorder(&context).finish();
        if report.identity.rank == 0 && context.settings().summary() {
            print(&format!("{}\n", report.summary()));
        }
    });
    code
}

/// Lets the job go on with the run.
pub(crate) fn hand_over() -> Option<Context> {
    lock(&RUN).take().map(|(context, _)| context)
}
