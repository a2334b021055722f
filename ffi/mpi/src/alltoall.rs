//! Where an alltoall goes: to a team, to the host MPI, or to the error handler.
//!
//! `call` is a closure so that each entry point gets code of its own, without the branches for the
//! other spellings. `forward` passes the call on as it came.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::Once;
use std::time::Instant;

use sidestep::raw::{self, report::Recorder, util::warn};

use crate::args::Reader;
use crate::attribute::{ByHandle, generation};
use crate::call::Call;
use crate::communicator::Communicator;
use crate::error::{Failure, Fallback, Unserved, contain, contain_call};
use crate::host::Owner;
use crate::host::abi::{Handle, SUCCESS};
use crate::host::errors_return::ErrorsReturn;
use crate::job::Job;
use crate::repeat::Repeat;
use crate::{datatype, init, race, sessions, to_host, wrappers};

thread_local! {
    /// Borrowed while this thread serves a call, which is also the guard against re-entry.
    static CACHE: RefCell<Cache> = RefCell::default();
    /// Set while a counted call is with the next tool, which may come back through another spelling.
    static PASSING: Cell<bool> = const { Cell::new(false) };
}

/// What spares the warm path every lock and every call into MPI.
#[derive(Default)]
struct Cache {
    generation: u64,
    communicators: ByHandle<Communicator>,
    reader: Reader,
    /// For `--compare`.
    snapshot: Vec<u8>,
    /// A call that a team has served, or left to the host MPI.
    repeat: Option<(Repeat, NonNull<Communicator>)>,
}

/// A blocking call by its `MPI_` name, whose next definition is `owner`'s.
#[inline(always)]
pub(crate) fn from_program<'a>(
    call: impl Fn() -> Call<'a>,
    forward: impl Fn() -> c_int,
    owner: Owner,
) -> c_int {
    if owner == Owner::Host {
        return take(call, forward);
    }
    let (code, has_come_back) = wrappers::hand_down(forward);
    if has_come_back { code } else { counted(Fallback::Profiler, || code) }
}

/// A blocking call by its `PMPI_` name. A program that uses that name itself means the host MPI.
#[inline(always)]
pub(crate) fn from_wrapper<'a>(call: impl Fn() -> Call<'a>, forward: impl Fn() -> c_int) -> c_int {
    let claim = wrappers::claim();
    if claim.is_some() || wrappers::is_one_ahead(call().form()) {
        take(call, forward)
    } else {
        forward()
    }
}

#[inline(always)]
fn take<'a>(call: impl Fn() -> Call<'a>, forward: impl Fn() -> c_int) -> c_int {
    let Some(job) = init::job() else { return timed(Fallback::Sessions, &{ forward }) };
    match contain_call(|| repeat(job, call())).unwrap_or_else(|| Some(Err(Failure::Panic.into()))) {
        Some(Ok(())) => SUCCESS,
        Some(Err(why)) => conclude(job, call(), why, &{ forward }),
        None => read_and_serve(job, call, forward),
    }
}

/// Serves a plain call from C, if it is like this thread's last one.
#[inline(always)]
fn repeat(job: &Job, call: Call) -> Option<Result<(), Unserved>> {
    let words = call.as_plain()?;
    let Cache { generation: cached, reader, repeat, .. } = &mut *cache()?.try_borrow_mut().ok()?;
    let (repeat, communicator) = repeat.as_ref().filter(|_| *cached == generation())?;
    // SAFETY: the words come from a `Call`, and freeing a handle would have raised the generation.
    // So the open call is on that communicator.
    unsafe {
        let args = repeat.args(job, words, &mut reader.host_buffers)?;
        communicator.as_ref().team().repeat(job, args)
    }
}

#[inline(never)]
fn read_and_serve<'a>(
    job: &Job,
    call: impl Fn() -> Call<'a>,
    forward: impl Fn() -> c_int,
) -> c_int {
    let mut is_checked = false;
    loop {
        let outcome = contain_call(|| {
            let spare;
            let cache = match cache() {
                Some(cache) => cache,
                None => {
                    spare = RefCell::default();
                    &spare
                }
            };
            let mut cache = cache.try_borrow_mut().or(Err(Unserved::Nested))?;
            cache.serve(job, call(), is_checked, &forward)
        });
        // No borrow or lock is held from here on: an error handler may call MPI, or never return.
        match outcome.unwrap_or_else(|| Err(Failure::Panic.into())) {
            Ok(()) => return SUCCESS,
            Err(Unserved::Unchecked) => {
                // SAFETY: the handle is the one that the program has passed.
                match unsafe { job.host.check(call().comm(job.host.family)) } {
                    SUCCESS => is_checked = true,
                    code => return code,
                }
            }
            Err(why) => return conclude(job, call(), why, &forward),
        }
    }
}

/// `None` in an exit handler, which runs after the thread's own variables have gone.
#[inline(always)]
fn cache<'a>() -> Option<&'a RefCell<Cache>> {
    // SAFETY: it is used within one call, and a thread's variables outlive the calls that it makes.
    Some(unsafe { &*CACHE.try_with(std::ptr::from_ref).ok()? })
}

impl Cache {
    #[inline(always)]
    fn serve(
        &mut self,
        job: &Job,
        call: Call,
        is_checked: bool,
        by_host: &dyn Fn() -> c_int,
    ) -> Result<(), Unserved> {
        if job.is_finished() {
            return Err(Fallback::Finalized.into());
        }
        self.repeat = None;
        let generation = generation();
        if self.generation != generation {
            self.generation = generation;
            self.communicators.clear();
            self.reader.datatypes.iter_mut().for_each(ByHandle::clear);
        }
        let comm = call.comm(job.host.family);
        let communicator = self.communicators.get(comm, move || match comm {
            _ if comm == Handle(0) || comm == job.host.handles.comm_null => {
                Err(Fallback::InvalidArguments.into())
            }
            // SAFETY: the host has accepted the handle of this call's communicator.
            _ if is_checked => Ok(unsafe { Communicator::of(job, comm) }?),
            _ => Err(Unserved::Unchecked),
        })?;
        // SAFETY: the call is on that communicator, and the borrowed cache keeps nested calls out.
        let team = unsafe { communicator.team() };
        // SAFETY: the team was found by this call's communicator.
        let outcome =
            unsafe { team.alltoall(job, call, (&mut self.reader, &mut self.snapshot), by_host) };
        if let Ok(()) | Err(Unserved::Fallback(Fallback::BySize | Fallback::Slower)) = outcome
            && !job.compares
            // A repeat goes to the host as it is, which a dying datatype must not.
            && !datatype::has_keys()
        {
            self.repeat =
                Repeat::of(call, &self.reader, team.size()).zip(Some(communicator.into()));
        }
        outcome
    }
}

/// Ends a call that Sidestep has not completed.
#[inline(never)]
fn conclude(job: &Job, call: Call, why: Unserved, forward: &dyn Fn() -> c_int) -> c_int {
    match why {
        Unserved::Fallback(why) => with_time(|| pass(call, why, forward)),
        Unserved::Failed(failure) => fail(job, call, failure, forward),
        // SAFETY: the host has just made a call on the communicator.
        Unserved::Host(code) => unsafe { job.host.raise(call.comm(job.host.family), code) },
        Unserved::Raised(code) => code,
        Unserved::Unchecked | Unserved::Nested => forward(),
    }
}

/// Leaves a call from C to the host MPI, unless that would crash on its GPU memory.
#[inline(always)]
pub(crate) fn pass(call: Call, why: Fallback, forward: impl FnOnce() -> c_int) -> c_int {
    // The first two have had their GPU blocks copied.
    if !matches!(why, Fallback::BySize | Fallback::Slower | Fallback::InvalidArguments)
        && let Some(job) = init::job()
        && let Some(code) = contain(|| to_host::refuse_gpu_blocks(job, call, why)).flatten()
    {
        // SAFETY: the program has passed the communicator, which the host checks.
        return unsafe { job.host.raise(call.comm(job.host.family), code) };
    }
    counted(why, forward)
}

/// Counts a call that `forward` leaves to the host MPI.
pub(crate) fn counted(why: Fallback, forward: impl FnOnce() -> c_int) -> c_int {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            PASSING.set(self.0);
        }
    }

    let outer = Restore(PASSING.replace(true));
    if !outer.0 {
        contain(|| {
            record(|recorder| recorder.pass(init::job().map_or(Fallback::Sessions, |_| why).name()))
        });
    }
    forward()
}

/// Likewise, with its time.
#[inline(never)]
pub(crate) fn timed(why: Fallback, forward: &dyn Fn() -> c_int) -> c_int {
    with_time(|| counted(why, forward))
}

fn with_time(pass: impl FnOnce() -> c_int) -> c_int {
    let start = (init::job().is_none_or(|job| job.is_timed) && !PASSING.get()).then(Instant::now);
    let code = pass();
    start.and_then(|start| contain(|| record(|it| it.add_passed_time(start.elapsed()))));
    code
}

fn record(note: impl FnOnce(&Recorder)) {
    match init::job() {
        Some(job) => note(job.recorder()),
        None => sessions::record(note),
    }
}

#[cold]
fn fail(job: &Job, call: Call, failure: Box<Failure>, forward: &dyn Fn() -> c_int) -> c_int {
    let (code, comm) = (failure.code(&job.host.integers), call.comm(job.host.family));
    // The error handler may call MPI, or never return.
    let _claim = wrappers::claim();
    let is_split = contain(|| {
        let message = race::explain(&failure, call.form());
        job.recorder().fail(&message);
        warn(message);
        // The default handler ends the job, and runs no exit handlers.
        static FLUSHED: Once = Once::new();
        FLUSHED.call_once(raw::flush_telemetry);
        // SAFETY: a call fails only once the host has accepted its communicator, and serving it
        // is over.
        unsafe {
            Communicator::of(job, comm)
                .is_ok_and(|it| it.team().abandon(job, call.form(), *failure))
        }
    });
    // No error of ours reaches peers that wait in the host MPI. This ends the call for them as it
    // would have ended without Sidestep.
    if is_split == Some(true)
        // SAFETY: the communicator outlives the program's call on it.
        && let Ok(errors) = unsafe { ErrorsReturn::new(job.host, comm) }
        && !errors.was_fatal()
    {
        forward();
    }
    // SAFETY: the host has accepted the communicator.
    unsafe { job.host.raise(comm, code) }
}
