//! Where an alltoall goes: to a team, to the host MPI, or to the error handler.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::time::Instant;

use crate::attribute::{ByHandle, generation};
use crate::call::{Binding, Call, Form};
use crate::communicator::{Communicator, Workspace};
use crate::error::{Failure, Fallback, Unserved, contain, contain_call, say};
use crate::host::ErrorsReturn;
use crate::host::abi::{Handle, SUCCESS};
use crate::job::Job;
use crate::next::{Next, Owner};
use crate::repeat::Repeat;
use crate::wrappers;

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
    workspace: Workspace,
    repeat: Option<Repeat>,
}

/// A blocking call by its `MPI_` name. `call` is a closure so that each entry point gets code of
/// its own, without the branches for the other spellings.
///
/// # Safety
/// The call is one to the function that `next` is named after, here and below.
#[inline(always)]
pub(crate) unsafe fn from_program<'a>(call: impl Fn() -> Call<'a>, next: &Next) -> c_int {
    // SAFETY: the arguments go on as they came.
    unsafe {
        if next.owner == Owner::Host {
            return take(call, next);
        }
        let (code, has_come_back) = wrappers::hand_down(call().words, next);
        if has_come_back { code } else { counted(Fallback::Profiler, || code) }
    }
}

/// A blocking call by its `PMPI_` name. A program that uses that name itself means the host MPI.
#[inline(always)]
pub(crate) unsafe fn from_wrapper<'a>(call: impl Fn() -> Call<'a>, next: &Next) -> c_int {
    let claim = wrappers::claim();
    // SAFETY: the arguments go on as they came.
    unsafe {
        if claim.is_some() || wrappers::is_one_ahead(call().form) {
            take(call, next)
        } else {
            next.call(call().words)
        }
    }
}

#[inline(always)]
unsafe fn take<'a>(call: impl Fn() -> Call<'a>, next: &Next) -> c_int {
    // SAFETY: MPI has the program lend its buffers and arrays for the call.
    unsafe {
        let pass = || next.call(call().words);
        let Some(job) = Job::get() else { return pass() };
        let Call { form, binding, words } = call();
        if let (Form::Plain, Binding::C, Ok(&words)) = (form, binding, words.try_into()) {
            let outcome = contain_call(move || repeat(job, words));
            match outcome.unwrap_or_else(|| Some(Err(Box::new(Failure::Panic)))) {
                Some(Ok(())) => return SUCCESS,
                Some(Err(failure)) => return fail(job, &call(), failure, &pass),
                None => {}
            }
        }
        route(job, &call, pass)
    }
}

/// Serves a plain call from C, if it is like this thread's last one.
#[inline(always)]
unsafe fn repeat(job: &Job, words: [usize; 7]) -> Option<Result<(), Box<Failure>>> {
    // SAFETY: a thread's variables outlive the calls that it is making.
    let cache = unsafe { &*CACHE.try_with(std::ptr::from_ref).ok()? };
    let Cache { generation: cached, workspace, repeat, .. } = &mut *cache.try_borrow_mut().ok()?;
    let repeat = repeat.as_ref().filter(|_| *cached == generation())?;
    // SAFETY: the caller's promise, and `communicators` holds the communicator in this generation.
    unsafe { repeat.serve(job, words, workspace) }
}

#[inline(never)]
unsafe fn route<'a>(job: &Job, call: impl Fn() -> Call<'a>, pass: impl Fn() -> c_int) -> c_int {
    let mut is_checked = false;
    loop {
        // SAFETY: the program is in the call, and only the host reads an unchecked communicator.
        unsafe {
            let outcome = contain_call(|| serve(job, &call(), is_checked, &pass));
            // No borrow or lock is held from here on: an error handler may call MPI, or never return.
            return match outcome.unwrap_or_else(|| Some(Err(Failure::Panic.into()))) {
                Some(Ok(())) => SUCCESS,
                Some(Err(Unserved::Fallback(why))) => pass_blocking(job, why, pass),
                Some(Err(Unserved::Failed(failure))) => fail(job, &call(), failure, &pass),
                Some(Err(Unserved::Host(code))) => job.host.raise(call().comm(job), code),
                Some(Err(Unserved::Unchecked)) => match job.host.check(call().comm(job)) {
                    SUCCESS => {
                        is_checked = true;
                        continue;
                    }
                    code => code,
                },
                None => pass(),
            };
        }
    }
}

/// `None` if the host MPI makes this call from inside one that we are serving.
#[inline(always)]
unsafe fn serve(
    job: &Job,
    call: &Call,
    is_checked: bool,
    pass: &dyn Fn() -> c_int,
) -> Option<Result<(), Unserved>> {
    // An exit handler runs after the thread's own variables have gone.
    let spare;
    let cache = match CACHE.try_with(std::ptr::from_ref) {
        // SAFETY: a thread's variables outlive the calls that it is making.
        Ok(cache) => unsafe { &*cache },
        Err(_) => {
            spare = RefCell::default();
            &spare
        }
    };
    // SAFETY: the caller's promise.
    Some(unsafe { cache.try_borrow_mut().ok()?.serve(job, call, is_checked, pass) })
}

impl Cache {
    #[inline(always)]
    unsafe fn serve(
        &mut self,
        job: &Job,
        call: &Call,
        is_checked: bool,
        pass: &dyn Fn() -> c_int,
    ) -> Result<(), Unserved> {
        if job.is_finished() {
            return Err(Fallback::Finalized.into());
        }
        self.repeat = None;
        let generation = generation();
        if self.generation != generation {
            self.generation = generation;
            self.communicators.clear();
            self.workspace.datatypes.clear();
            self.workspace.plan.forget();
        }
        // SAFETY: the caller's promise.
        unsafe {
            let comm = call.comm(job);
            let communicator = self.communicators.get(comm, || match comm {
                _ if comm == Handle(0) || comm == job.host.handles.comm_null => {
                    Err(Fallback::InvalidArguments.into())
                }
                _ if is_checked => Communicator::of(job, comm),
                _ => Err(Unserved::Unchecked),
            })?;
            if let Some(comparison) = &job.comparison {
                return communicator.compare(job, comparison, call, &mut self.workspace, pass);
            }
            communicator.alltoall(job, call, &mut self.workspace)?;
            self.repeat = Repeat::of(call, communicator, &self.workspace);
            Ok(())
        }
    }
}

#[inline(never)]
fn pass_blocking(job: &Job, why: Fallback, pass: impl FnOnce() -> c_int) -> c_int {
    let start = (job.is_timed && !PASSING.get()).then(Instant::now);
    let code = counted(why, pass);
    if let Some(start) = start {
        contain(|| job.recorder().add_passed_time(start.elapsed()));
    }
    code
}

/// Counts a call that `pass` leaves to the host MPI.
pub(crate) fn counted(why: Fallback, pass: impl FnOnce() -> c_int) -> c_int {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            PASSING.set(self.0);
        }
    }

    let outer = Restore(PASSING.replace(true));
    if !outer.0 {
        contain(|| Job::get().inspect(|job| job.recorder().pass(why.name())));
    }
    pass()
}

#[cold]
unsafe fn fail(job: &Job, call: &Call, failure: Box<Failure>, pass: &dyn Fn() -> c_int) -> c_int {
    let (code, comm) = (failure.code(&job.host.integers), call.comm(job));
    // The error handler may call MPI, or never return.
    let _claim = wrappers::claim();
    // SAFETY: the host has accepted the communicator, and the program is in a call on it.
    unsafe {
        let is_split = contain(|| {
            job.recorder().fail(&failure);
            say(&failure);
            // The default handler ends the job, and runs no exit handlers.
            static FLUSHED: std::sync::Once = std::sync::Once::new();
            FLUSHED.call_once(sidestep::raw::flush_telemetry);
            Communicator::of(job, comm).is_ok_and(|it| it.abandon(job, call, *failure))
        });
        // No error of ours reaches peers that wait in the host MPI. This ends the call for them as
        // it would have ended without Sidestep.
        if is_split == Some(true)
            && let Ok(muted) = ErrorsReturn::new(job.host, comm)
            && !muted.was_fatal()
        {
            pass();
        }
        job.host.raise(comm, code)
    }
}
