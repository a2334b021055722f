//! What joins the ranks: MPI, or Sidestep's own rendezvous.

#[cfg(feature = "mpi")]
mod mpi;
mod rendezvous;

use sidestep::{Context, Team};

use crate::failure::Refusal;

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

pub(crate) fn start() -> Result<Box<dyn World>, Refusal> {
    #[cfg(feature = "mpi")]
    if mpi::is_wanted() {
        return Ok(Box::new(mpi::Mpi::start()));
    }
    Ok(Box::new(rendezvous::Met::start()?))
}
