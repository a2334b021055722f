//! What Sidestep keeps for each communicator.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sidestep::raw::util::QuietFloats;
use sidestep::raw::{self, Awareness, Blocks, CollArgs, Placement, Reason};
use sidestep::{Error, Team};

use crate::args::Args;
use crate::attribute::{Attributes, forget_handles};
use crate::bootstrap::{HostComm, is_within_world};
use crate::call::{Call, Form};
use crate::compare::{Comparison, Snapshot, Trial, Turns};
use crate::datatype::Datatypes;
use crate::error::{Failure, Fallback, Unserved, contain};
use crate::gpu::HostBuffers;
use crate::host::abi::{Handle, SUCCESS};
use crate::host::pmpi;
use crate::job::Job;
use crate::{by_size, cuda, freeing, stack};

static COMMUNICATORS: Attributes<Communicator> = Attributes::new();

/// A communicator's team, or the reason why it has none.
pub(crate) struct Communicator {
    handle: Handle,
    rank: usize,
    size: usize,
    route: UnsafeCell<Status>,
    turns: UnsafeCell<Turns>,
    has_failed: Cell<bool>,
    /// Whether our attribute is sure to be deleted, so that the handle may be remembered. It is not if
    /// a delete callback had it set, and MPICH puts those off until the last request has ended.
    is_sure: Cell<bool>,
}

// SAFETY: the cells are used only in an alltoall on the communicator, when it is freed, and at
// finalize. MPI has the program keep all of those apart, whichever threads it uses.
unsafe impl Sync for Communicator {}

enum Status {
    /// The first valid call will hold the vote.
    Undecided,
    Taken(Box<Team>),
    /// Some rank had loaded CUDA by the vote, so in each call the ranks tell where their blocks are.
    TakenWithCuda(Box<Team>),
    Stopped(Unserved),
}

/// What a thread reuses from one call to the next.
#[derive(Default)]
pub(crate) struct Workspace {
    pub(crate) datatypes: Datatypes,
    pub(crate) plan: Args,
    pub(crate) host_buffers: HostBuffers,
    pub(crate) snapshot: Snapshot,
}

impl Communicator {
    /// The state of the communicator `handle`, made if need be. This involves no other rank.
    ///
    /// # Safety
    /// `handle` is a communicator.
    pub(crate) unsafe fn of(job: &Job, handle: Handle) -> Result<Arc<Self>, Unserved> {
        let (host, key) = (job.host, &job.communicator_key);
        let dying = freeing::if_dying(handle, |kept| kept.clone());
        // SAFETY: the host has accepted the handle.
        unsafe {
            let known = match &dying {
                Some(kept) => kept.clone().or_else(|| COMMUNICATORS.find(|it| it.handle == handle)),
                None => COMMUNICATORS.get(key, handle)?,
            };
            if let Some(known) = known {
                // Walking the stack is slow, so communicators that serve one call are spared it.
                known.is_sure.set(known.is_sure.get() || !host.is_calling_back());
                if !known.is_sure.get() {
                    forget_handles();
                }
                return Ok(known);
            }
            let (mut inter, mut rank, mut size) = (0, 0, 0);
            pmpi!(host, comm_test_inter(handle, &mut inter))?;
            pmpi!(host, comm_rank(handle, &mut rank))?;
            pmpi!(host, comm_size(handle, &mut size))?;
            let route = if inter != 0 {
                Status::Stopped(Fallback::Intercommunicator.into())
            } else if !is_within_world(host, handle, size)? {
                Status::Stopped(Fallback::CANNOT_SET_UP.into())
            } else {
                Status::Undecided
            };
            if matches!(route, Status::Stopped(_)) {
                stack::with_room(|| raw::step_aside(&job.context));
            }
            let (route, (turns, has_failed, is_sure)) =
                (UnsafeCell::new(route), Default::default());
            let (rank, size) = (rank as usize, size as usize);
            let new = Self { handle, rank, size, route, turns, has_failed, is_sure };
            forget_handles();
            if dying.is_none() {
                return Ok(COMMUNICATORS.attach(key, handle, new)?);
            }
            let new = Arc::new(new);
            freeing::if_dying(handle, |kept| *kept = Some(new.clone()));
            Ok(new)
        }
    }

    /// Serves one call.
    ///
    /// # Safety
    /// `call` is a program's call on this communicator.
    #[inline(always)]
    pub(crate) unsafe fn alltoall(
        &self,
        job: &Job,
        call: &Call,
        workspace: &mut Workspace,
    ) -> Result<(), Unserved> {
        // SAFETY: the caller's promise, and see `Sync` above.
        unsafe {
            let route = &mut *self.route.get();
            self.read(job, route, call, workspace)?;
            if is_nothing(job, &workspace.plan) {
                return Ok(());
            }
            let (team, awareness) = self.team(job, route, &workspace.plan)?;
            // Where the ranks expect CUDA memory, the host's times on host memory say nothing.
            if call.form == Form::Plain && awareness == Awareness::Alone {
                let (send, receive) = workspace.plan.blocks(self.rank);
                if send.len() == receive.len() && raw::leaves_to_host(team, send.len()) {
                    let ranks = &self.ranks(job);
                    return by_size::leave_to_host(job, (ranks, team), call, workspace, send.len());
                }
            }
            exchange(job, (team, awareness), call, workspace)
        }
    }

    /// Serves one call, and has `by_host` make it too.
    ///
    /// # Safety
    /// As for [`alltoall`](Self::alltoall).
    #[inline(never)]
    pub(crate) unsafe fn compare(
        &self,
        job: &Job,
        comparison: &Comparison,
        call: &Call,
        workspace: &mut Workspace,
        by_host: &dyn Fn() -> c_int,
    ) -> Result<(), Unserved> {
        let _quiet = QuietFloats::enter();
        // SAFETY: the caller's promise, and see `Sync` above.
        unsafe {
            let (route, turns) = (&mut *self.route.get(), &mut *self.turns.get());
            let (is_first, start) = (matches!(route, Status::Undecided), Instant::now());
            self.read(job, route, call, workspace)?;
            if is_nothing(job, &workspace.plan) {
                return Ok(());
            }
            let reading = start.elapsed();
            let (team, awareness) = self.team(job, route, &workspace.plan)?;
            let setup = if is_first { start.elapsed() - reading } else { Duration::ZERO };
            let trial = Trial { ranks: self.ranks(job), call, turns, reading, setup };
            let by_sidestep = |it: &mut Workspace| exchange(job, (team, awareness), call, it);
            stack::with_room(|| comparison.make(job, trial, workspace, by_sidestep, by_host))
        }
    }

    /// Puts the plan of `call` in the workspace.
    #[inline(always)]
    unsafe fn read(
        &self,
        job: &Job,
        route: &mut Status,
        call: &Call,
        Workspace { datatypes, plan, .. }: &mut Workspace,
    ) -> Result<(), Unserved> {
        if let Status::Stopped(stop) = route {
            return Err(stop.clone());
        }
        // SAFETY: the caller's promise.
        if let Err(stop) = unsafe { plan.fill(job, call, self.size, datatypes) } {
            // The peers are on their way to the vote, and can hear of a failure only after it.
            if matches!((&stop, &route), (Unserved::Failed(_), Status::Undecided)) {
                self.vote(job, route);
            }
            return Err(if let Status::Stopped(outcome) = route { outcome.clone() } else { stop });
        }
        Ok(())
    }

    #[inline(always)]
    fn team<'a>(
        &self,
        job: &Job,
        route: &'a mut Status,
        plan: &Args,
    ) -> Result<(&'a mut Team, Awareness), Unserved> {
        while match route {
            Status::Undecided => true,
            Status::Taken(team) => {
                // SAFETY: only the block's length is read.
                raw::must_rejoin(team, plan.form(), || unsafe { plan.blocks(self.rank) }.0.len())
            }
            Status::TakenWithCuda(team) => raw::must_rejoin(team, raw::Form::Listed, || 0),
            Status::Stopped(_) => false,
        } {
            self.vote(job, route);
        }
        match route {
            Status::Taken(team) => Ok((team, Awareness::Alone)),
            Status::TakenWithCuda(team) => Ok((team, Awareness::Shared)),
            Status::Stopped(stop) => Err(stop.clone()),
            Status::Undecided => unreachable!("the vote has been held"),
        }
    }

    fn ranks(&self, job: &Job) -> HostComm<'static> {
        HostComm { host: job.host, comm: self.handle, rank: self.rank, size: self.size }
    }

    /// Serves a call whose blocks are `len` adjacent bytes each, if there is a team. It has served
    /// that length before, so no rule leaves it to the host.
    ///
    /// # Safety
    /// The buffers are host memory, and those of a program's call on this communicator.
    #[inline(always)]
    pub(crate) unsafe fn alltoall_bytes(
        &self,
        job: &Job,
        [send, receive]: [usize; 2],
        len: usize,
    ) -> Option<Result<(), Box<Failure>>> {
        // SAFETY: see `Sync` above.
        let Status::Taken(team) = (unsafe { &mut *self.route.get() }) else {
            return None;
        };
        let [send, receive] = [send, receive].map(|it| Blocks::dense(it as *mut u8, len));
        // SAFETY: the caller's promise.
        let result = unsafe {
            raw::exchange(
                team,
                CollArgs::new(raw::Form::Even, Placement::Separate, send, receive),
                || idle(job),
            )
        };
        Some(result.map_err(|error| Box::new(error.into())))
    }

    #[cold]
    fn vote(&self, job: &Job, route: &mut Status) {
        let _quiet = QuietFloats::enter();
        *route = stack::with_room(|| self.route_by_vote(job));
    }

    fn route_by_vote(&self, job: &Job) -> Status {
        let mut bootstrap = self.ranks(job);
        let (start, name) = (Instant::now(), bootstrap.name());
        let joined = (bootstrap.call_the_roll(job, &name))
            .and_then(|()| raw::join(&job.context, &mut bootstrap, job.world_rank, job.vote()))
            .and_then(|mut team| {
                raw::report::name(&mut team, &name);
                Ok((cuda::agree(job, &bootstrap, &team)?, Box::new(team)))
            });
        job.recorder().add_setup_time(start.elapsed());
        if let (Some(comparison), Err(Error::SettingsDiffer { variable, .. })) =
            (&job.comparison, &joined)
            && variable == "SIDESTEP_COMPARE"
        {
            comparison.call_off();
        }
        match joined {
            Ok((Awareness::Alone, team)) => Status::Taken(team),
            Ok((Awareness::Shared, team)) => Status::TakenWithCuda(team),
            Err(Error::Declined(reason)) => Status::Stopped(Fallback::Declined(reason).into()),
            Err(error) => Status::Stopped(error.into()),
        }
    }

    /// Fails the team with `call`, so that the peers get an error instead of waiting. Says whether
    /// some of them may have left the call to the host MPI.
    ///
    /// # Safety
    /// Called within the call that failed.
    pub(crate) unsafe fn abandon(&self, job: &Job, call: &Call, failure: Failure) -> bool {
        let is_first = !self.has_failed.replace(true);
        // SAFETY: see `Sync` above.
        match (unsafe { &mut *self.route.get() }, failure) {
            (Status::Taken(team), Failure::Team(Error::LengthMismatch { .. })) => {
                return is_first
                    && call.form == Form::Plain
                    && job.comparison.is_none()
                    && raw::may_be_split(team);
            }
            (_, Failure::Team(_)) => {}
            (Status::Taken(team) | Status::TakenWithCuda(team), failure) => {
                raw::refuse(team, Error::InvalidArgument(failure.to_string()));
            }
            (route, failure) => *route = Status::Stopped(failure.into()),
        }
        false
    }

    /// Drops the team. Threads' caches may keep the rest for a while.
    ///
    /// # Safety
    /// No call is on the communicator.
    pub(crate) unsafe fn retire(&self) {
        // SAFETY: see `Sync` above.
        unsafe { *self.route.get() = Status::Stopped(Fallback::Finalized.into()) };
    }
}

/// Counts a plain call of no bytes, and says whether this is one. Hosts return from it at once, so
/// programs get away with making it on some ranks only.
#[inline(always)]
fn is_nothing(job: &Job, plan: &Args) -> bool {
    let is_nothing = plan.bytes() == 0 && plan.is_plain();
    if is_nothing && job.context.settings().disable() {
        job.recorder().pass(Reason::Disabled.name());
    } else if is_nothing {
        job.recorder().take_empty();
    }
    is_nothing
}

/// # Safety
/// Called within the program's call.
pub(crate) unsafe fn idle(job: &Job) {
    // SAFETY: the caller's promise.
    unsafe { job.progress.drive(job.host) };
}

/// # Safety
/// The workspace holds the plan of `call`, which is in progress.
#[inline(always)]
unsafe fn exchange(
    job: &Job,
    (team, awareness): (&mut Team, Awareness),
    call: &Call,
    Workspace { plan, host_buffers, .. }: &mut Workspace,
) -> Result<(), Unserved> {
    // SAFETY: this is within the program's call.
    let mut idle = || unsafe { idle(job) };
    // SAFETY: the program lends its buffers for the call, and the workspace keeps the plan's
    // elements alive.
    unsafe {
        if awareness == Awareness::Alone
            && plan.is_direct()
            && (plan.bytes() == 0 || host_buffers.cover(job, call.buffers()))
        {
            Ok(raw::exchange(team, plan.args(), idle)?)
        } else {
            cuda::exchange(job, team, awareness, plan, &mut idle)
        }
    }
}

/// The attribute's delete callback. It waits for no peer.
pub(crate) extern "C" fn on_free(_comm: usize, _key: c_int, id: usize, _extra: usize) -> c_int {
    contain(|| {
        if !Job::is_inherited()
            && let Some(communicator) = COMMUNICATORS.remove(id)
            && freeing::if_dying(communicator.handle, |kept| *kept = Some(communicator.clone()))
                .is_none()
        {
            // SAFETY: the communicator is being freed.
            unsafe { communicator.retire() };
        }
    });
    SUCCESS
}

/// Drops every team.
///
/// # Safety
/// Called at finalize.
pub(crate) unsafe fn retire_all() {
    // SAFETY: the caller's promise.
    COMMUNICATORS.drain().for_each(|communicator| unsafe { communicator.retire() });
}
