//! A communicator's team: finding or forming it, and making calls on it.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sidestep::raw::race::Turn;
use sidestep::raw::util::QuietFloats;
use sidestep::raw::{self, Awareness, Candidate, CollArgs, Reason, Selection};
use sidestep::{Error, Team};

use crate::args::{Args, Reader};
use crate::bootstrap::HostComm;
use crate::call::{Call, Form};
use crate::compare::totals;
use crate::compare::trial::{Trial, Turns};
use crate::error::{Failure, Fallback, HostError, Unserved};
use crate::ethernet::Approach;
use crate::job::Job;
use crate::late_cuda::LateCuda;
use crate::pool::{self, Seat};
use crate::{gpu, race, stack, staging, to_host};

/// Ranks that are on time meet within these, and are spared the clock and the yields of a watched wait.
const UNWATCHED_LOOKS: u32 = 64;

/// A communicator's team, or the reason why it has none.
pub(crate) struct CommTeam {
    comm: HostComm,
    seat: Seat,
    state: State,
    turns: Turns,
    late_cuda: LateCuda,
    has_failed: bool,
}

enum State {
    /// The next valid call will take a team from the pool, or hold the vote.
    Unformed,
    Active(Box<Team>, Awareness),
    /// The host MPI serves it, while its ranks try the host's Ethernet.
    Approaching(Box<Approach>),
    Inactive(Unserved),
}

impl CommTeam {
    pub(crate) fn new(job: &Job, comm: HostComm) -> Result<Self, HostError> {
        let group = match comm.is_inter()? {
            true => Err(Fallback::Intercommunicator),
            false => comm.group()?.ok_or(Fallback::Declined(Reason::CannotSetUp)),
        };
        let state = group.map_or_else(|why| State::Inactive(why.into()), |_| State::Unformed);
        if group.is_err() {
            stack::with_room(|| {
                raw::fall_back(&job.context);
                pool::trim(job);
            });
        }
        let seat = Seat::new(group.unwrap_or(0));
        Ok(Self {
            comm,
            seat,
            state,
            turns: Turns::default(),
            late_cuda: LateCuda::default(),
            has_failed: false,
        })
    }

    /// Serves one call. Under `--compare`, `by_host` makes it too.
    ///
    /// # Safety
    /// The call is on this communicator.
    #[inline(always)]
    pub(crate) unsafe fn alltoall(
        &mut self,
        job: &Job,
        call: Call,
        cached: (&mut Reader, &mut Vec<u8>),
        by_host: &dyn Fn() -> c_int,
    ) -> Result<(), Unserved> {
        // SAFETY: the call is on this communicator.
        unsafe {
            match self.state {
                State::Active(..) => self.serve(job, call, cached, by_host),
                _ => self.serve_from_pool(job, call, cached, by_host),
            }
        }
    }

    /// For a communicator that keeps no team.
    ///
    /// # Safety
    /// As for [`alltoall`](Self::alltoall), here and below.
    #[inline(never)]
    unsafe fn serve_from_pool(
        &mut self,
        job: &Job,
        call: Call,
        cached: (&mut Reader, &mut Vec<u8>),
        by_host: &dyn Fn() -> c_int,
    ) -> Result<(), Unserved> {
        if let State::Inactive(why) = &self.state {
            return Err(why.clone());
        }
        // SAFETY: the call is on this communicator.
        let outcome = unsafe { self.serve(job, call, cached, by_host) };
        let has_failed = matches!(outcome, Err(Unserved::Failed(_)));
        self.state = match std::mem::replace(&mut self.state, State::Unformed) {
            State::Active(team, _) => self.seat.put_down(team, has_failed).into(),
            state => state,
        };
        outcome
    }

    #[inline(always)]
    unsafe fn serve(
        &mut self,
        job: &Job,
        call: Call,
        (reader, snapshot): (&mut Reader, &mut Vec<u8>),
        by_host: &dyn Fn() -> c_int,
    ) -> Result<(), Unserved> {
        let start = job.compares.then(Instant::now);
        // SAFETY: that is the size of the call's communicator.
        let args = match unsafe { reader.read(job, call, self.comm.size) } {
            Ok(args) => args,
            Err(why) => return Err(self.after_bad_arguments(job, call.form(), why)),
        };
        // Hosts return from this at once, so programs get away with making it on some ranks only.
        if args.is_empty && call.form() == Form::Plain {
            if job.context.settings().disable() {
                job.recorder().pass(Reason::Disabled.name());
            } else {
                job.recorder().take_empty();
            }
            return Ok(());
        } else if let Some(start) = start {
            return self.compare(job, &args, start, snapshot, by_host);
        } else if let State::Approaching(_) = self.state {
            self.approach(job, call.form(), Some(&args));
        }

        // SAFETY: selecting reads only the lengths.
        let (coll, mut selection) = (unsafe { args.coll() }, Selection::Rejoin);
        let team = self.state.team(job, (&self.comm, &self.seat), |team| {
            if self.late_cuda.is_due() && self.late_cuda.has_come(job, team, &args) {
                return true;
            }
            selection = raw::select(team, &coll);
            selection == Selection::Rejoin
        })?;
        self.late_cuda.count();
        if selection == Selection::Host {
            return to_host::leave((job, Fallback::BySize), (self.comm, team.0), &args);
        }
        match raw::race::turn(team.0, &coll, call.form() == Form::W) {
            Turn::Sidestep => exchange(job, team, &args),
            turn => {
                let by_sidestep = |it: &mut Team| exchange(job, (it, Awareness::Alone), &args);
                race::serve((job, turn), (self.comm, team.0), &args, &by_sidestep, by_host)
            }
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.comm.size
    }

    /// Serves a call like the last one, on host memory. `None` leaves it to be read in full.
    #[inline(always)]
    pub(crate) fn repeat(&mut self, job: &Job, args: CollArgs) -> Option<Result<(), Unserved>> {
        let State::Active(team, Awareness::Alone) = &mut self.state else { return None };
        if self.late_cuda.is_due() {
            return None;
        }
        let outcome = match raw::select(team, &args) {
            Selection::Sidestep => match raw::race::turn(team, &args, false) {
                Turn::Sidestep => {
                    Some(raw::exchange(team, args, || job.idle()).map_err(Into::into))
                }
                Turn::Host | Turn::HostUnannounced => Some(Err(Fallback::Slower.into())),
                Turn::Trial => None,
            },
            Selection::Host => Some(Err(Fallback::BySize.into())),
            Selection::Rejoin => None,
        };
        outcome.inspect(|_| self.late_cuda.count())
    }

    #[inline(never)]
    fn compare(
        &mut self,
        job: &Job,
        args: &Args,
        start: Instant,
        snapshot: &mut Vec<u8>,
        by_host: &dyn Fn() -> c_int,
    ) -> Result<(), Unserved> {
        let (_quiet, reading) = (QuietFloats::enter(), start.elapsed());
        let (is_first, comm) = (matches!(self.state, State::Unformed), self.comm);
        // SAFETY: only the lengths are read.
        let must_rejoin = |team: &mut Team| raw::must_rejoin(team, &unsafe { args.coll() });
        let (team, awareness) = self.state.team(job, (&comm, &self.seat), must_rejoin)?;
        let setup = if is_first { start.elapsed() - reading } else { Duration::ZERO };
        let trial = Trial { comm, args, turns: &mut self.turns, snapshot, reading, setup };
        stack::with_room(|| trial.run(job, || exchange(job, (team, awareness), args), by_host))
    }

    /// Counts a call of the host's on the way to Ethernet, and takes the next step if one is due.
    #[inline(never)]
    fn approach(&mut self, job: &Job, form: Form, args: Option<&Args>) {
        let Self { state: State::Approaching(approach), comm, seat, .. } = self else { return };
        if !approach.is_due(form) {
            return;
        }
        let (_quiet, start) = (QuietFloats::enter(), Instant::now());
        let mut step = || {
            let Some(links) = approach.advance(job, *comm, (form, args))? else { return Ok(None) };
            let mut team = raw::join_linked(&job.context, comm, (candidate(job), links))?;
            raw::assign(&mut team, &comm.name(), seat.calls);
            Ok(Some(Box::new(team)))
        };
        let joined = stack::with_room(|| step().inspect_err(|_| pool::trim(job)));
        job.recorder().add_setup_time(start.elapsed());
        if let Some(joined) = joined.transpose() {
            self.state = joined.into();
        }
    }

    /// The peers may be on their way to the vote, and can hear of a failure only after it.
    #[cold]
    fn after_bad_arguments(&mut self, job: &Job, form: Form, why: Unserved) -> Unserved {
        match why {
            Unserved::Failed(_) => {
                self.approach(job, form, None);
                self.state.team(job, (&self.comm, &self.seat), |_| false).err().unwrap_or(why)
            }
            _ => why,
        }
    }

    /// Fails the team, so that the peers get an error instead of waiting. Says whether some of them
    /// may have left the call to the host MPI.
    pub(crate) fn abandon(&mut self, job: &Job, form: Form, failure: Failure) -> bool {
        let is_first = !std::mem::replace(&mut self.has_failed, true);
        match (&mut self.state, failure) {
            (
                State::Active(team, Awareness::Alone),
                Failure::Team(Error::LengthMismatch { .. }),
            ) => {
                return is_first && form == Form::Plain && !job.compares && raw::may_be_split(team);
            }
            (_, Failure::Team(_)) => {}
            (State::Active(team, _), failure) => {
                raw::refuse(team, Error::InvalidArgument(failure.to_string()));
            }
            (state, failure) => *state = State::Inactive(failure.into()),
        }
        false
    }

    /// Reports a block that was sent to this rank after it had left the call, and gives the error class.
    pub(crate) fn check_skipped(&mut self, job: &Job) -> Option<c_int> {
        let outcome = match &mut self.state {
            State::Active(team, _) => raw::check_skipped(team),
            _ => self.seat.with_idle_team(raw::check_skipped)?,
        };
        Some(job.report(outcome.err()?.into()))
    }

    /// Gives the team up. Threads' caches may keep the rest for a while.
    pub(crate) fn retire(&mut self, job: &Job) {
        self.check_skipped(job);
        let state = std::mem::replace(&mut self.state, State::Inactive(Fallback::Finalized.into()));
        let team = match state {
            State::Active(team, _) => Some(team),
            State::Approaching(approach) => {
                stack::with_room(|| approach.abandon(job));
                None
            }
            State::Unformed | State::Inactive(_) => None,
        };
        self.seat.leave(job, team);
    }
}

impl From<Option<Box<Team>>> for State {
    fn from(team: Option<Box<Team>>) -> Self {
        let awareness = team.as_deref().map(raw::awareness);
        team.zip(awareness).map_or(Self::Unformed, |(team, it)| Self::Active(team, it))
    }
}

impl From<Result<Box<Team>, Error>> for State {
    fn from(joined: Result<Box<Team>, Error>) -> Self {
        match joined {
            Ok(team) => Some(team).into(),
            Err(Error::Declined(reason)) => Self::Inactive(Fallback::Declined(reason).into()),
            Err(error) => Self::Inactive(error.into()),
        }
    }
}

impl State {
    /// The team, formed first if there is none yet, and again for as long as it `must_rejoin`.
    #[inline(always)]
    fn team(
        &mut self,
        job: &Job,
        place: (&HostComm, &Seat),
        mut must_rejoin: impl FnMut(&mut Team) -> bool,
    ) -> Result<(&mut Team, Awareness), Unserved> {
        while match self {
            Self::Unformed => true,
            Self::Active(team, _) => must_rejoin(team),
            Self::Approaching(_) => return Err(Fallback::Declined(Reason::OnlyTcp).into()),
            Self::Inactive(_) => false,
        } {
            self.join(job, place);
        }
        match self {
            Self::Active(team, awareness) => Ok((team, *awareness)),
            Self::Inactive(why) => Err(why.clone()),
            Self::Unformed | Self::Approaching(_) => unreachable!("the vote has been held"),
        }
    }

    #[cold]
    fn join(&mut self, job: &Job, (&comm, seat): (&HostComm, &Seat)) {
        if let Some(team) = seat.reclaim(job) {
            return *self = Some(team).into();
        }
        let (_quiet, start) = (QuietFloats::enter(), Instant::now());
        let joined = stack::with_room(|| join(job, comm, seat).inspect_err(|_| pool::trim(job)));
        job.recorder().add_setup_time(start.elapsed());
        if let Err(Error::SettingsDiffer { variable, .. }) = &joined {
            totals::get().is_called_off |= variable == "SIDESTEP_COMPARE";
        }
        *self = match joined {
            Err(Error::Declined(Reason::OnlyTcp)) if Approach::is_allowed(job, comm) => {
                Self::Approaching(Box::new(Approach::new()))
            }
            joined => joined.into(),
        };
    }
}

#[inline(always)]
fn exchange(job: &Job, team: (&mut Team, Awareness), args: &Args) -> Result<(), Unserved> {
    if team.1 == Awareness::Alone && args.is_direct() && args.is_surely_on_host {
        // SAFETY: the blocks are direct.
        return Ok(raw::exchange(team.0, unsafe { args.coll() }, || job.idle())?);
    }
    staging::exchange(job, team, args)
}

/// Takes a team that the group has idle, or else gives the vote this rank's facts. Collective.
pub(crate) fn join(job: &Job, mut comm: HostComm, seat: &Seat) -> Result<Box<Team>, Error> {
    let (name, gpus) = (comm.name(), job.gpu.loaded());
    // What the ranks do about GPU memory is for a vote to say.
    let is_fit = |team: &Team| !gpus.any() && (team.rank(), team.size()) == (comm.rank, comm.size);
    let mut reduce = |ours| match comm.size {
        1 => Ok(ours),
        _ => meet(job, (comm, &name), ours),
    };
    let idle = seat.find_team(comm.rank == 0, is_fit, &mut reduce)?;
    let mut team = match idle {
        Some(team) => team,
        None => {
            job.has_voted.store(true, Ordering::Relaxed);
            Box::new(raw::join(&job.context, &mut comm, candidate(job))?)
        }
    };
    raw::assign(&mut team, &name, seat.calls);
    Ok(team)
}

fn candidate(job: &Job) -> Candidate {
    let gpus = job.gpu.loaded();
    Candidate {
        world_rank: job.world.rank,
        bad_setting: job.bad_setting.as_ref().map(ToString::to_string),
        has_cuda: gpus.cuda,
        has_gpu: gpu::has_nvidia_gpu(),
        has_other_gpu_runtime: gpus.other,
        host_is_cuda_aware: gpus.cuda && gpu::is_cuda_aware(job.host),
        is_on_ethernet: false,
    }
}

/// The vote blocks in the host MPI, where a rank could neither say that it is stuck nor time out. So
/// the ranks meet before it, in reductions that they can watch. After a time-out one stays open.
///
/// Each has a time-out of its own. A rank that gave up just after entering the last one would let
/// the others through.
pub(crate) fn meet(
    job: &Job,
    (comm, name): (HostComm, &str),
    ours: [i64; 3],
) -> Result<[i64; 3], Error> {
    let failed = |error: HostError| Error::Bootstrap(error.to_string());
    let (mut open, mut all) = (comm.start_max(ours).map_err(failed)?, ours);
    for _ in 0..UNWATCHED_LOOKS {
        if let Some(all) = open.test().map_err(failed)? {
            return Ok(all);
        }
    }
    let mut have_come = || Ok(open.test().map_err(failed)?.map(|result| all = result).is_some());
    let (place, names) = ((comm.rank, comm.size), (job.world.rank, name));
    raw::report::await_joiners(&job.context, place, names, &mut have_come).map(|()| all)
}
