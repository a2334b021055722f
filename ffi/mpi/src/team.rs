//! A communicator's team: forming it in the first call, and making calls on it.

use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sidestep::raw::util::{QuietFloats, warn};
use sidestep::raw::{self, Awareness, Candidate, Reason, Selection};
use sidestep::{Error, Team};

use crate::args::{Args, Reader};
use crate::bootstrap::{BARRIERS, HostComm};
use crate::call::{Call, Form};
use crate::compare::totals;
use crate::compare::trial::{Trial, Turns};
use crate::error::{Failure, Fallback, HostError, Unserved};
use crate::job::Job;
use crate::{by_size, gpu, stack, staging};

/// A process without Sidestep never comes to the vote, and nothing else tells it from a late one.
const SUSPICIOUS: Duration = Duration::from_secs(20);

/// A communicator's team, or the reason why it has none.
pub(crate) struct CommTeam {
    comm: HostComm,
    state: State,
    turns: Turns,
    has_failed: bool,
}

enum State {
    /// The first valid call will hold the vote.
    Unformed,
    Active(Box<Team>, Awareness),
    Inactive(Unserved),
}

impl CommTeam {
    pub(crate) fn new(job: &Job, comm: HostComm) -> Result<Self, HostError> {
        let state = if comm.is_inter()? {
            State::Inactive(Fallback::Intercommunicator.into())
        } else if !comm.is_within_world()? {
            State::Inactive(Fallback::Declined(Reason::CannotSetUp).into())
        } else {
            State::Unformed
        };
        if matches!(state, State::Inactive(_)) {
            stack::with_room(|| raw::fall_back(&job.context));
        }
        Ok(Self { comm, state, turns: Turns::default(), has_failed: false })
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
        (reader, snapshot): (&mut Reader, &mut Vec<u8>),
        by_host: &dyn Fn() -> c_int,
    ) -> Result<(), Unserved> {
        if let State::Inactive(why) = &self.state {
            return Err(why.clone());
        }
        let start = job.compares.then(Instant::now);
        // SAFETY: that is the size of the call's communicator.
        let args = match unsafe { reader.read(job, call, self.comm.size) } {
            Ok(args) => args,
            Err(why) => return Err(self.after_bad_arguments(job, why)),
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
        }

        // SAFETY: selecting reads only the lengths.
        let (coll, mut selection) = (unsafe { args.coll() }, Selection::Rejoin);
        let team = self.state.team(job, self.comm, |team| {
            selection = raw::select(team, &coll);
            selection == Selection::Rejoin
        })?;
        match selection {
            Selection::Host => by_size::leave_to_host(job, (self.comm, team.0), &args),
            _ => exchange(job, team, &args),
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.comm.size
    }

    /// The team, if there is one whose ranks make ordinary calls on host memory.
    #[inline(always)]
    pub(crate) fn if_for_host_memory(&mut self) -> Option<&mut Team> {
        let State::Active(team, Awareness::Alone) = &mut self.state else { return None };
        Some(team)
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
        let (team, awareness) = self.state.team(job, comm, must_rejoin)?;
        let setup = if is_first { start.elapsed() - reading } else { Duration::ZERO };
        let trial = Trial { comm, args, turns: &mut self.turns, snapshot, reading, setup };
        stack::with_room(|| trial.run(job, || exchange(job, (team, awareness), args), by_host))
    }

    /// The peers may be on their way to the vote, and can hear of a failure only after it.
    #[cold]
    fn after_bad_arguments(&mut self, job: &Job, why: Unserved) -> Unserved {
        match why {
            Unserved::Failed(_) => self.state.team(job, self.comm, |_| false).err().unwrap_or(why),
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

    /// Drops the team. Threads' caches may keep the rest for a while.
    pub(crate) fn retire(&mut self) {
        self.state = State::Inactive(Fallback::Finalized.into());
    }
}

impl State {
    /// The team, formed first if there is none yet, and again for as long as it `must_rejoin`.
    #[inline(always)]
    fn team(
        &mut self,
        job: &Job,
        comm: HostComm,
        mut must_rejoin: impl FnMut(&mut Team) -> bool,
    ) -> Result<(&mut Team, Awareness), Unserved> {
        while match self {
            Self::Unformed => true,
            Self::Active(team, _) => must_rejoin(team),
            Self::Inactive(_) => false,
        } {
            self.join(job, comm);
        }
        match self {
            Self::Active(team, awareness) => Ok((team, *awareness)),
            Self::Inactive(why) => Err(why.clone()),
            Self::Unformed => unreachable!("the vote has been held"),
        }
    }

    #[cold]
    fn join(&mut self, job: &Job, comm: HostComm) {
        let (_quiet, start) = (QuietFloats::enter(), Instant::now());
        let joined = stack::with_room(|| join(job, comm));
        job.recorder().add_setup_time(start.elapsed());
        if let Err(Error::SettingsDiffer { variable, .. }) = &joined {
            totals::get().is_called_off |= variable == "SIDESTEP_COMPARE";
        }
        *self = match joined {
            Ok((awareness, team)) => Self::Active(team, awareness),
            Err(Error::Declined(reason)) => Self::Inactive(Fallback::Declined(reason).into()),
            Err(error) => Self::Inactive(error.into()),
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

/// Gives the vote this rank's facts. Collective.
fn join(job: &Job, mut comm: HostComm) -> Result<(Awareness, Box<Team>), Error> {
    let name = comm.name();
    wait_for_all(job, comm, &name)?;
    job.has_voted.store(true, Ordering::Relaxed);
    let gpus = job.gpu.loaded();
    let candidate = Candidate {
        world_rank: job.world.rank,
        bad_setting: job.bad_setting.as_ref().map(ToString::to_string),
        has_cuda: gpus.cuda,
        has_other_gpu_runtime: gpus.other,
        host_is_cuda_aware: gpus.cuda && gpu::is_cuda_aware(job.host),
    };
    let mut team = raw::join(&job.context, &mut comm, candidate)?;
    raw::report::name(&mut team, &name);
    Ok((raw::awareness(&team), Box::new(team)))
}

/// The vote blocks in the host MPI, where a rank could neither say that it is stuck nor time out. So
/// the ranks meet before it, in barriers that they can watch. After a time-out one stays open.
fn wait_for_all(job: &Job, comm: HostComm, name: &str) -> Result<(), Error> {
    static WARNED: Once = Once::new();
    let warn_of_missing_preload = || {
        warn(format_args!(
            "warning: rank {} has waited {} s for the other ranks in a first alltoall. Unless they \
             are late, the likely cause is a rank that lacks the preload: start every rank with \
             `sidestep run`, or with libsidestep_mpi.so in LD_PRELOAD",
            job.world.rank,
            SUSPICIOUS.as_secs(),
        ));
    };
    let start = Instant::now();
    let may_warn = !job.has_met_the_world.load(Ordering::Relaxed)
        && job.context.settings().stall_warning().is_some();
    // Each has a time-out of its own. A rank that gave up just after entering the last one would
    // let the others through.
    for _ in 0..BARRIERS {
        let mut request = None;
        let mut have_come = || {
            if may_warn && start.elapsed() >= SUSPICIOUS {
                WARNED.call_once(warn_of_missing_preload);
            }
            comm.barrier(&mut request).map_err(|error| Error::Bootstrap(error.to_string()))
        };
        let (place, names) = ((comm.rank, comm.size), (job.world.rank, name));
        raw::report::await_joiners(&job.context, place, names, &mut have_come)?;
    }
    job.has_met_the_world.fetch_or(comm.size == job.world.size, Ordering::Relaxed);
    Ok(())
}
