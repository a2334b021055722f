//! `MPI_Ialltoall` and `MPI_Alltoall_init`, in every spelling.
//!
//! Whether a call is taken rests only on what the ranks have agreed, never on its buffers.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::{Arc, Weak};

use sidestep::raw;

use super::agreement::{self, Served};
use super::channel::{Channel, OF_REQUESTS};
use super::exchange::{self, Exchange};
use super::member::Member;
use super::table;
use crate::args::{Args, Reader};
use crate::attribute::{ByHandle, generation};
use crate::call::{Call, Form};
use crate::error::{Failure, Fallback, Unserved, contain, contain_call};
use crate::host::abi::{Family, Handle, SUCCESS};
use crate::job::Job;
use crate::repeat::Repeat;
use crate::{alltoall, wrappers};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Nonblocking,
    Persistent,
}

/// Where this thread's call from Fortran is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fortran {
    Elsewhere,
    InTheBinding,
    /// It has been taken, and the binding has been told that it failed.
    Withheld(Handle),
}

thread_local! {
    static FORTRAN: Cell<Fortran> = const { Cell::new(Fortran::Elsewhere) };
    /// A call takes it, so a nested one makes its own.
    static CACHE: Cell<Option<Box<Cache>>> = const { Cell::new(None) };
}

#[derive(Default)]
struct Cache {
    generation: u64,
    reader: Reader,
    /// The last call, if it was nonblocking and was taken.
    repeat: Option<(Repeat, Weak<Member>)>,
}

impl Kind {
    fn fallback(self) -> Fallback {
        if self == Self::Nonblocking { Fallback::Nonblocking } else { Fallback::Persistent }
    }
}

/// A call by its `MPI_` name.
///
/// # Safety
/// The call is of that kind, here and below.
#[inline(never)]
pub(crate) unsafe fn from_program(call: Call, kind: Kind, forward: &dyn Fn() -> c_int) -> c_int {
    FORTRAN.set(Fortran::Elsewhere);
    let (request, needed) = (
        call.last_word(),
        match kind {
            Kind::Nonblocking => Served::All,
            Kind::Persistent => Served::Persistent,
        },
    );
    let pass = || alltoall::pass(call, kind.fallback(), forward);
    let is_served =
        |job: &&Job| agreement::served() >= needed && !job.is_finished() && request != 0;
    let Some(job) = Job::started().filter(is_served) else { return pass() };
    let (host, comm) = (job.host, call.comm(job.host.family));
    // SAFETY: the call's last argument has room for a request.
    let end = |handle| unsafe { host.set_handle_at(request, 0, handle) };
    let fail = |member: &Member, failure| {
        end(host.handles.request_null);
        member.raise(job.report(failure))
    };
    if kind == Kind::Nonblocking {
        // SAFETY: the call is of that kind.
        match contain_call(|| with_cache(|cache| unsafe { cache.repeat(job, call) })) {
            Some(None) => {}
            Some(Some(Ok(handle))) => {
                end(handle);
                return SUCCESS;
            }
            failed => {
                let failure = failed.flatten().and_then(Result::err).unwrap_or(Failure::Panic);
                return Member::find(comm).map_or_else(pass, |member| fail(&member, failure));
            }
        }
    }
    let member = match Member::find(comm) {
        // Its `mpi_f08` bindings of this form keep their arrays in the request, even after a failure.
        _ if host.is_open_mpi_6 && call.form() == Form::W => return pass(),
        Some(member) if kind == Kind::Persistent || member.channel.is_some() => member,
        None if kind == Kind::Persistent && comm != Handle(0) && comm != host.handles.comm_null => {
            // SAFETY: the handle is the program's, and the host accepts it before it is used.
            match unsafe { host.check(comm) } {
                SUCCESS => {}
                code => return code,
            }
            // SAFETY: as above.
            let enrol = || unsafe { Member::new(job, comm) }.ok()??.enrol().ok();
            let Some(member) = contain(enrol).flatten() else { return pass() };
            member
        }
        _ => return pass(),
    };
    // SAFETY: the call is on the member's communicator.
    let outcome =
        contain(|| with_cache(|it| unsafe { it.read_and_take(job, &member, call, kind) }));
    match outcome.unwrap_or(Err(Failure::Panic)) {
        Ok(Some(handle)) => end(handle),
        Ok(None) => return pass(),
        Err(failure) => return fail(&member, failure),
    }
    SUCCESS
}

/// A call by its `PMPI_` name, which means the host MPI unless a Fortran binding makes it for us.
///
/// Open MPI's bindings take what they get for one of its collectives' requests, and write into it.
/// So they hear of a failure, and [`from_fortran`] puts that right.
#[inline(never)]
pub(crate) unsafe fn from_wrapper(call: Call, kind: Kind, forward: &dyn Fn() -> c_int) -> c_int {
    if FORTRAN.get() != Fortran::InTheBinding {
        let is_programs = wrappers::is_one_ahead(call.form());
        return if is_programs { alltoall::counted(kind.fallback(), forward) } else { forward() };
    }
    let is_passed = Cell::new(false);
    let forward = || {
        is_passed.set(true);
        forward()
    };
    // SAFETY: the call is of that kind, and so ends in a request.
    unsafe {
        let (code, request) = (from_program(call, kind, &forward), call.last_word());
        let is_withheld = |job: &&Job| job.host.family == Family::OpenMpi && code == SUCCESS;
        let Some(Job { host, .. }) =
            Job::started().filter(is_withheld).filter(|_| !is_passed.get())
        else {
            return code;
        };
        FORTRAN.set(Fortran::Withheld(host.handle_at(request, 0)));
        host.set_handle_at(request, 0, host.handles.request_null);
        host.integers.err_other
    }
}

/// A Fortran subroutine, which the host's binding turns into one of the calls above.
#[inline(never)]
pub(crate) unsafe fn from_fortran(
    words: &[usize],
    kind: Kind,
    forward: &dyn Fn() -> c_int,
) -> c_int {
    FORTRAN.set(Fortran::InTheBinding);
    forward();
    match (FORTRAN.replace(Fortran::Elsewhere), words) {
        (Fortran::InTheBinding, _) => alltoall::counted(kind.fallback(), || SUCCESS),
        (Fortran::Withheld(handle), &[.., request, ierror]) => {
            let convert = Job::started().and_then(|job| job.host.functions.request_c2f);
            // SAFETY: the request is open, and both are integers. Only `mpi_f08` may omit `ierror`.
            unsafe {
                *(request as *mut c_int) = convert.expect("Open MPI has that function")(handle);
                (ierror as *mut c_int).as_mut().into_iter().for_each(|it| *it = SUCCESS);
            }
            SUCCESS
        }
        _ => SUCCESS,
    }
}

#[inline(always)]
fn with_cache<T>(work: impl FnOnce(&mut Cache) -> T) -> T {
    let mut cache = CACHE.try_with(Cell::take).ok().flatten().unwrap_or_default();
    if std::mem::replace(&mut cache.generation, generation()) != cache.generation {
        cache.reader.datatypes.iter_mut().for_each(ByHandle::clear);
        cache.repeat = None;
    }
    let outcome = work(&mut cache);
    let _ = CACHE.try_with(|it| it.set(Some(cache)));
    outcome
}

impl Cache {
    /// Starts a call that is like the last one. If it ends at once, it takes no lock.
    ///
    /// # Safety
    /// The call is nonblocking.
    #[inline(always)]
    unsafe fn repeat(&mut self, job: &Job, call: Call) -> Option<Result<Handle, Failure>> {
        let (repeat, member) = self.repeat.as_ref()?;
        // SAFETY: no handle has been freed, so the call is on the member's communicator, and it lives.
        let (args, channel) = unsafe {
            let args = repeat.args(job, call.as_plain()?, &mut self.reader.host_buffers)?;
            (args, (*member.as_ptr()).channel.as_ref()?)
        };
        let ticket = channel.with_team(|team| raw::start(team, args));
        Some(match ticket.is_done() {
            true => table::ended_handle(job).map_err(Into::into),
            false => enter(job, Exchange::running(member.upgrade().expect("it lives"), ticket)),
        })
    }

    /// `None` leaves the call to the host.
    ///
    /// # Safety
    /// The call is on the member's communicator.
    unsafe fn read_and_take(
        &mut self,
        job: &'static Job,
        member: &Arc<Member>,
        call: Call,
        kind: Kind,
    ) -> Result<Option<Handle>, Failure> {
        // SAFETY: that is the size of the call's communicator.
        let outcome = match unsafe { self.reader.read(job, call, member.comm.size) } {
            Ok(args) => take(job, member, Ok(&args), kind),
            Err(Unserved::Failed(failure)) => take(job, member, Err(*failure), kind),
            Err(_) => Ok(None),
        };
        let is_taken = kind == Kind::Nonblocking && matches!(outcome, Ok(Some(_)));
        let repeat = Repeat::of(call, &self.reader, member.comm.size).filter(|_| is_taken);
        self.repeat = repeat.map(|repeat| (repeat, Arc::downgrade(member)));
        outcome
    }
}

fn take(
    job: &'static Job,
    member: &Arc<Member>,
    args: Result<&Args, Failure>,
    kind: Kind,
) -> Result<Option<Handle>, Failure> {
    // SAFETY: MPI has the program lend the blocks to the request.
    let prepare = |args| Ok((args, unsafe { Exchange::new(job, member.clone(), args) }?));
    let serves = |channel: &Channel, args: &Args| {
        // SAFETY: selecting reads only the lengths.
        channel.with_team(|it| raw::serves(it, &unsafe { args.coll() }))
    };
    let exchange = match (kind, &member.channel) {
        (Kind::Nonblocking, Some(channel)) => {
            if args.as_ref().is_ok_and(|args| !serves(channel, args)) {
                return Ok(None);
            }
            let start = |(args, mut it): (_, Exchange)| it.start(job, args).map(|()| it);
            let started = args.and_then(prepare).and_then(start);
            started.inspect_err(|failure| exchange::refuse(channel, failure))?
        }
        // What fails on one rank here is the host's to try, on all.
        _ => {
            let (prepared, place) = (args.and_then(prepare).ok(), (member.comm, member.group));
            let channel = Channel::open(job, place, &OF_REQUESTS, prepared.is_none())?;
            let agreed = prepared.zip(channel).filter(|((args, _), it)| serves(it, args));
            let Some(((args, mut exchange), channel)) = agreed else { return Ok(None) };
            exchange.make_persistent(args, channel);
            exchange
        }
    };
    enter(job, exchange).map(Some)
}

/// Gives the request that stands for `exchange`.
fn enter(job: &Job, mut exchange: Exchange) -> Result<Handle, Failure> {
    if exchange.is_done() {
        return Ok(table::ended_handle(job)?);
    }
    // Without a request the program could not tell when its blocks are free again.
    let handle = table::new_handle(job).inspect_err(|_| _ = exchange.advance(job, true))?;
    table::insert(handle, exchange);
    Ok(handle)
}
