//! Ranks that an MPI launcher started.

use std::env;

use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};
use sidestep::{Context, Team};

use crate::job::World;

/// A job script may export `RANK` and then call `mpirun`, and `srun` may start a torchrun.
pub(super) fn is_wanted() -> bool {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    let has_launcher = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID"].map(is_set);
    let has_rank = is_set("RANK") && is_set("WORLD_SIZE");
    let meets = has_rank && (is_set("TORCHELASTIC_RUN_ID") || !has_launcher.contains(&true));
    !meets && !env::args_os().any(|argument| argument == "--no-mpi")
}

pub(super) struct Mpi {
    world: SimpleCommunicator,
    /// Finalizes MPI, so it is declared last.
    _universe: Universe,
}

impl Mpi {
    pub(super) fn start() -> Self {
        let universe = mpi::initialize().expect("nothing else starts MPI");
        Self { world: universe.world(), _universe: universe }
    }
}

impl World for Mpi {
    fn rank(&self) -> usize {
        self.world.rank() as usize
    }

    fn size(&self) -> usize {
        self.world.size() as usize
    }

    fn max(&self, value: i64, idle: Option<fn()>) -> i64 {
        let (mut greatest, max) = (value, SystemOperation::max());
        let Some(idle) = idle else {
            self.world.all_reduce_into(&value, &mut greatest, max);
            return greatest;
        };
        mpi::request::scope(|scope| {
            let mut request =
                self.world.immediate_all_reduce_into(scope, &value, &mut greatest, max);
            while let Err(unfinished) = request.test() {
                request = unfinished;
                idle();
            }
        });
        greatest
    }

    fn gather(&self, words: &[u64], all: &mut [u64]) {
        self.world.all_gather_into(words, all);
    }

    fn team(&self, context: &Context) -> sidestep::Result<Team> {
        Team::from_mpi(&self.world, context)
    }

    fn host(&self) -> Option<String> {
        let text = mpi::environment::library_version().unwrap_or_default();
        let start = text.split([',', '\n', '\0']).next().unwrap_or_default();
        Some(start.split_whitespace().collect::<Vec<_>>().join(" "))
    }

    fn abort(&self) -> ! {
        self.world.abort(1)
    }
}
