//! Whether a tag has failed or closed, and how far its last call has wound down.

use std::collections::BTreeMap;

use sidestep_transport::flow::Nanos;

use super::state::TeamState;
use crate::Error;
use crate::observe::PendingWrite;
use crate::protocol::Cause;

#[derive(Default)]
pub(super) struct Health {
    pub cause: Option<Cause>,
    /// Peers hear of a failure only once it is in the report, as they may have the job killed.
    pub report: Option<PendingWrite>,
    /// A call was open at the failure, so an operation in flight may touch a peer's buffer.
    pub must_drain: bool,
    pub closed_at: Option<Nanos>,
    /// The failed call has its memory back.
    pub is_wound_down: bool,
    /// Its exposed memory has been leaked, so that nobody need be waited for.
    pub has_leaked: bool,
    /// Peers whose links are lost, by their endpoints' index, and since when.
    pub lost: BTreeMap<usize, Nanos>,
}

impl Health {
    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.cause.is_some()
    }

    pub(super) fn error(&self, team: &TeamState) -> Option<Error> {
        Some(self.cause.as_ref()?.error(&team.roster.members, team.rank()))
    }

    /// The error, once the call may return it.
    #[inline]
    pub(super) fn outcome(&self, team: &TeamState) -> Option<Error> {
        self.is_wound_down.then(|| self.error(team))?
    }
}
