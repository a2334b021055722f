//! What joins the ranks: MPI, or Sidestep's own rendezvous.

#[cfg(feature = "mpi")]
mod mpi;
mod rendezvous;

use crate::failure::Refusal;
use crate::job::World;

pub(crate) fn start() -> Result<Box<dyn World>, Refusal> {
    #[cfg(feature = "mpi")]
    if mpi::is_wanted() {
        return Ok(Box::new(mpi::Mpi::start()));
    }
    Ok(Box::new(rendezvous::Tcp::start()?))
}
