//! Ranks that met without MPI. They keep in step through a team of their own, so that the timed
//! team's counters hold only the timed calls.

use std::cell::RefCell;
use std::process;

use sidestep::{Context, Pod, Rendezvous, Settings, Team};

use crate::failure::{Refusal, warn};
use crate::job::World;
use crate::options::Options;

pub(super) struct Tcp {
    rendezvous: Rendezvous,
    team: RefCell<Team>,
}

impl Tcp {
    pub(super) fn start() -> Result<Self, Refusal> {
        // Nobody should wait for the other ranks to see the help, or a mistake.
        Options::read().map_err(Refusal::Arguments)?;
        let unreported =
            Settings::from_env().and_then(|it| it.into_builder().report(None).trace(None).build());
        let context = Context::new(unreported.map_err(Refusal::Setting)?);
        let rendezvous = Rendezvous::from_env().map_err(Refusal::Team)?;
        let team = Team::from_rendezvous(&rendezvous, &context).map_err(Refusal::Team)?;
        Ok(Self { rendezvous, team: team.into() })
    }

    fn all_gather<T: Pod>(&self, own: &[T], all: &mut [T]) {
        if let Err(error) = self.team.borrow_mut().alltoall(&own.repeat(self.size()), all) {
            warn(format_args!("rank {}: {error}", self.rank()));
            self.abort();
        }
    }
}

impl World for Tcp {
    fn rank(&self) -> usize {
        self.rendezvous.rank()
    }

    fn size(&self) -> usize {
        self.rendezvous.size()
    }

    /// A team yields by itself where ranks share cores.
    fn max(&self, value: i64, _idle: Option<fn()>) -> i64 {
        let mut all = vec![0; self.size()];
        self.all_gather(&[value], &mut all);
        all.into_iter().fold(value, i64::max)
    }

    fn gather(&self, words: &[u64], all: &mut [u64]) {
        self.all_gather(words, all);
    }

    fn team(&self, context: &Context) -> sidestep::Result<Team> {
        Team::from_rendezvous(&self.rendezvous, context)
    }

    fn host(&self) -> Option<String> {
        None
    }

    /// The other ranks learn of it as of any death.
    fn abort(&self) -> ! {
        process::exit(1)
    }
}
