//! A call that the settings leave to the host MPI.
//!
//! That choice rests on the block length. If the ranks' lengths differ, some would wait here and
//! the others in the host. So each rank that goes tells the next one, which fails if it has stayed.

use super::Engine;
use super::failure::Cause;
use crate::protocol::mailbox::{Aside, Slot};
use crate::protocol::wiring::index_of;

impl Engine {
    /// Whether the host MPI is to make this plain alltoall. If so, it counts as made.
    #[inline]
    pub(crate) fn leaves_to_host(&mut self, block_len: usize) -> bool {
        let leaves = self.selector.prefers_host(block_len);
        // Peers that have not heard of a failure go all the same.
        if leaves && !self.health.has_failed() {
            self.stand_aside(block_len);
        }
        leaves
    }

    /// Whether peers may have left the call that has just failed to the host MPI. They have not if
    /// it failed for an earlier one, which this rank left there itself.
    pub(crate) fn may_be_split(&self) -> bool {
        let mut farewells = self.wiring.endpoints.iter().filter_map(|peer| peer.farewell());
        self.selector.ever_prefers_host() && farewells.all(|it| it.finished + 1 >= self.call.number)
    }

    #[inline(never)]
    fn stand_aside(&mut self, block_len: usize) {
        let _quiet = sidestep_util::QuietFloats::enter();
        self.call.number += 1;
        self.finished = self.call.number;
        let (rank, next) = (self.rank(), (self.rank() + 1) % self.size());
        if next != rank {
            let endpoint = &self.wiring.endpoints[index_of(next, rank)];
            endpoint.outgoing.write(Slot::ASIDE, Aside { block_len: block_len as u64 });
            let rail = &mut self.wiring.rails[endpoint.rail];
            endpoint.publish(rail, Slot::ASIDE, size_of::<Aside>(), self.call.number);
            self.see_messages_off();
        }
    }

    /// The cause to fail with, if the peer at `index` has left the open call to the host MPI.
    pub(crate) fn stood_aside(&self, index: usize) -> Option<Cause> {
        let endpoint = &self.wiring.endpoints[index];
        let Aside { block_len } = endpoint.incoming.read(Slot::ASIDE, self.call.number)?;
        let expected = (self.rank(), self.pairs[index].expects()?);
        let differs = Cause::compare((endpoint.peer, block_len), expected, false).err();
        differs.or(Some(Cause::Diverged { ranks: [endpoint.peer, self.rank()] }))
    }
}
