//! Forms a team over an rsmpi communicator.

use mpi::collective::{CommunicatorCollectives, SystemOperation};
use mpi::environment::{self, Threading};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Source};

use super::join::Bootstrap;
use crate::engine::Engine;
use crate::observe::Place;
use crate::select::Candidate;
use crate::{Context, Error, Result};

/// A probe that finds a message at once need not make progress. Every MPI has this tag.
const UNLIKELY_TAG: mpi::Tag = 32_749;

struct MpiBootstrap<'a, C>(pub &'a C);

impl<C: Communicator> Bootstrap for MpiBootstrap<'_, C> {
    fn rank(&self) -> usize {
        self.0.rank() as usize
    }

    fn size(&self) -> usize {
        self.0.size() as usize
    }

    /// Pads every message to the longest, so that one plain alltoall carries them. A reader
    /// ignores what follows a message.
    fn exchange(&mut self, mut outgoing: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let own_longest = outgoing.iter().map(Vec::len).max().unwrap_or(0).max(1) as u64;
        let mut longest = 0u64;
        self.0.all_reduce_into(&own_longest, &mut longest, SystemOperation::max());
        outgoing.iter_mut().for_each(|message| message.resize(longest as usize, 0));
        let padded = outgoing.concat();
        let mut incoming = vec![0u8; padded.len()];
        self.0.all_to_all_into(&padded[..], &mut incoming[..]);
        Ok(incoming.chunks(longest as usize).map(Into::into).collect())
    }
}

pub(crate) fn join(comm: &impl Communicator, context: &Context) -> Result<Box<Engine>> {
    if comm.test_inter() {
        return Err(Error::InvalidArgument("a team needs an intracommunicator".into()));
    }
    let world = SimpleCommunicator::world();
    let (world_rank, size) = (world.rank() as usize, world.size() as usize);
    let place = Place { rank: world_rank, size, job: None, folder: None, outlasts_teams: false };
    context.recorder().begin(place);
    let candidate = Candidate { world_rank, ..Candidate::default() };
    super::join::join(context, &mut MpiBootstrap(comm), candidate, false)
}

/// Lets MPI move its other messages, where the thread level makes that safe on this thread.
pub(crate) fn drive() {
    if environment::is_finalized() {
        return;
    }
    let mut is_main = 0;
    // SAFETY: any thread may ask this, and the flag is valid.
    unsafe { mpi::ffi::MPI_Is_thread_main(&raw mut is_main) };
    let may_call = match environment::threading_support() {
        Threading::Multiple => true,
        Threading::Single | Threading::Funneled => is_main != 0,
        // Only the program knows whether another thread is inside MPI.
        Threading::Serialized => false,
    };
    if may_call {
        // A probe takes no message, so the program still gets whatever it finds.
        let world = SimpleCommunicator::world();
        world.any_process().immediate_probe_with_tag(UNLIKELY_TAG);
    }
}
