//! A team's endpoints to its peers, and the rails under them.

use super::endpoint::{Endpoint, Stage};
use super::mailbox::{Farewell, Slot};
use super::rail::Rail;

/// All that must outlive a team until every peer has said farewell or died.
#[derive(Default)]
pub(crate) struct Wiring {
    /// One for each other rank, in rank order: see [`index_of`].
    pub endpoints: Vec<Endpoint>,
    pub rails: Vec<Rail>,
    /// While the team's ranks have connected only to their partners: the room for an invitation.
    pub invite_len: Option<usize>,
    /// Whether a host MPI would have served the calls, had set-up failed.
    pub has_host: bool,
}

impl Wiring {
    pub(crate) fn say_farewell(&mut self, farewell: Farewell) {
        for endpoint in self.endpoints.iter().filter(|endpoint| endpoint.stage == Stage::Open) {
            endpoint.outgoing.write(Slot::FAREWELL, farewell);
            let rail = &mut self.rails[endpoint.rail];
            endpoint.publish(rail, Slot::FAREWELL, size_of::<Farewell>(), 1);
        }
    }

    /// Polls every rail and discards what has completed. Says whether nothing is left.
    pub(crate) fn drain(&mut self) -> bool {
        let mut is_drained = true;
        for rail in &mut self.rails {
            is_drained &= rail.drain(|_, _| {});
        }
        is_drained
    }

    /// Whether nothing will touch the mailboxes again.
    pub(crate) fn is_quiet(&mut self) -> bool {
        self.drain() && self.endpoints.iter().all(Endpoint::is_quiet)
    }
}

/// The place of `peer` among the ranks other than `rank`.
#[inline]
pub(crate) fn index_of(peer: usize, rank: usize) -> usize {
    peer - usize::from(peer > rank)
}
