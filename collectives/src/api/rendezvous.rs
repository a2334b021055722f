//! Teams without MPI.

use crate::select::Candidate;
use crate::setup;
use crate::{Context, Rendezvous, Result, Team};

impl Team {
    /// This rank's handle on a team of the ranks that come to `rendezvous`, in any order.
    /// Collective. Once it has returned, the same rendezvous can form another team of them.
    ///
    /// It blocks, and needs no tokio runtime; in one, call it through `spawn_blocking`.
    ///
    /// # Errors
    /// [`RanksMissing`](crate::Error::RanksMissing) if time runs out.
    /// [`Bootstrap`](crate::Error::Bootstrap) if there is neither a secret nor a usable
    /// `~/.sidestep-key`, rank 0 cannot listen or turns this rank away, or a rank leaves. On every
    /// rank, if shared settings differ or some pair of ranks cannot connect.
    pub fn from_rendezvous(rendezvous: &Rendezvous, context: &Context) -> Result<Self> {
        let engine = rendezvous.run(context.settings(), |bootstrap| {
            let candidate = Candidate { world_rank: rendezvous.rank(), ..Candidate::default() };
            setup::join(context, bootstrap, candidate, false)
        });
        engine.map(Self::new)
    }
}
