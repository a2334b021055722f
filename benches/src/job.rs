//! What the ranks do together between the timed calls.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread;
use std::time::Duration;

use sidestep::{Context, Team};

use crate::failure::Refusal;

const NAP: Duration = Duration::from_micros(100);

/// Every rank exits with this status. The reason has been printed.
pub(crate) struct Stop(pub(crate) u8);

/// The out-of-band collectives that a job runs on.
pub(crate) trait World {
    fn rank(&self) -> usize;

    fn size(&self) -> usize;

    /// The greatest of all ranks' values. With `idle`, it calls that instead of spinning.
    fn max(&self, value: i64, idle: Option<fn()>) -> i64;

    /// Fills `all` with every rank's words, by rank.
    fn gather(&self, words: &[u64], all: &mut [u64]);

    /// Collective.
    fn team(&self, context: &Context) -> sidestep::Result<Team>;

    /// The MPI to time beside Sidestep, such as "Open MPI v4.1.4".
    fn host(&self) -> Option<String>;

    /// Ends this rank, and so the job.
    fn abort(&self) -> !;
}

pub(crate) struct Job {
    world: Box<dyn World>,
    /// Whether some machine has more ranks than cores.
    pub(crate) oversubscribed: bool,
}

impl Job {
    pub(crate) fn new(world: Box<dyn World>) -> Self {
        Self { world, oversubscribed: false }
    }

    /// Collective.
    pub(crate) fn team(&self, context: &Context) -> sidestep::Result<Team> {
        self.world.team(context)
    }

    /// The name of the MPI that is timed beside Sidestep, if there is one.
    pub(crate) fn host(&self) -> Option<String> {
        self.world.host()
    }

    pub(crate) fn rank(&self) -> usize {
        self.world.rank()
    }

    pub(crate) fn size(&self) -> usize {
        self.world.size()
    }

    /// The greatest of all ranks' values. When oversubscribed it sleeps, since a spinning rank would
    /// take the core from one that is still in a timed call.
    pub(crate) fn max(&self, value: i64) -> i64 {
        self.reduce(value, || thread::sleep(NAP))
    }

    /// Returns on all ranks as nearly together as messages allow.
    pub(crate) fn line_up(&self) {
        self.reduce(0, thread::yield_now);
    }

    fn reduce(&self, value: i64, when_oversubscribed: fn()) -> i64 {
        self.world.max(value, self.oversubscribed.then_some(when_oversubscribed))
    }

    pub(crate) fn any(&self, condition: bool) -> bool {
        self.max(condition.into()) != 0
    }

    /// Every rank's words, by rank.
    pub(crate) fn gather<const N: usize>(&self, words: [u64; N]) -> Vec<[u64; N]> {
        let mut all = vec![[0; N]; self.size()];
        self.world.gather(&words, all.as_flattened_mut());
        all
    }

    pub(crate) fn all_equal(&self, value: impl Hash) -> bool {
        let mine = fingerprint(value) as i64;
        !self.any(self.max(mine) != mine)
    }

    /// Goes on only if every rank can. Otherwise the lowest rank that cannot says why.
    pub(crate) fn agree<T>(&self, outcome: Result<T, Refusal>) -> Result<T, Stop> {
        let (rank, nobody) = (self.rank() as i64, self.size() as i64);
        let first = -self.max(-if outcome.is_err() { rank } else { nobody });
        let status = match outcome {
            Ok(value) if first == nobody => return Ok(value),
            Err(refusal) if first == rank => {
                refusal.print();
                refusal.status()
            }
            _ => 0,
        };
        // This also keeps the others from exiting, and the launcher from killing the speaker.
        Err(Stop(self.max(status.into()) as u8))
    }

    pub(crate) fn abort(&self) -> ! {
        self.world.abort()
    }
}

/// Equal for equal values, on every rank.
pub(crate) fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
