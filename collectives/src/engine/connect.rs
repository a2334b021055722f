//! Connects endpoints after set-up: a new tag's, and those that a large team has left out.
//!
//! A large team starts with links to each rank's partners only. Bruck's algorithm carries the other
//! invitations over those, so connecting needs no help from the bootstrap, and does not block.
//! Every rank makes the same choice, so all of them do this in the same call.

use sidestep_transport::Error::Malformed;
use sidestep_util::StdioGuard;

use super::shuffle::{Cargo, Shuffle};
use super::state::TeamState;
use crate::Result;
use crate::args::Block;
use crate::protocol::{Cause, Endpoint, Invite, Stage};
use crate::schedule::Relaying;

/// Invites the peer of each dormant one of `endpoints`, and has `send` take the invitation.
pub(super) fn invite<'a>(
    team: &TeamState,
    endpoints: impl IntoIterator<Item = &'a mut Endpoint>,
    mut send: impl FnMut(usize, &Invite) -> std::result::Result<(), String>,
) -> Result<()> {
    for endpoint in endpoints.into_iter().filter(|it| it.stage == Stage::Dormant) {
        let invite = endpoint.invite(team.roster.ids[endpoint.peer]).map_err(|it| it.to_string());
        let sent = invite.and_then(|invite| send(endpoint.peer, &invite));
        sent.map_err(|cause| team.unreachable(endpoint, &cause))?;
    }
    Ok(())
}

/// Connects this side of each invited endpoint, by its peer's invitation.
pub(super) fn accept<'a>(
    team: &mut TeamState,
    endpoints: &mut [Endpoint],
    invite_of: impl Fn(usize) -> &'a [u8],
) -> Result<()> {
    for endpoint in endpoints.iter_mut().filter(|it| it.stage == Stage::Invited) {
        let (rail, id) = (&mut team.rails[endpoint.rail], team.roster.ids[endpoint.peer]);
        let invite =
            postcard::from_bytes(invite_of(endpoint.peer)).or(Err(Malformed("invitation")));
        let connected = invite.and_then(|invite| endpoint.connect(rail, id, &invite));
        connected.map_err(|cause| team.unreachable(endpoint, &cause.to_string()))?;
    }
    Ok(())
}

/// Both sides are known to have the links, so they may be used.
pub(super) fn open(endpoints: &mut [Endpoint]) {
    let connected = endpoints.iter_mut().filter(|it| it.stage == Stage::Connected);
    connected.for_each(|endpoint| endpoint.stage = Stage::Open);
}

/// Two relays: one of invitations, and an empty one that proves that every rank has accepted.
pub(super) struct Connecting {
    /// Those that go out, then those that come. Empty in the second relay.
    invites: Vec<u8>,
    _guard: StdioGuard,
}

impl Connecting {
    /// `len` is the room for an invitation.
    pub(super) fn new(team: &TeamState, endpoints: &mut [Endpoint], len: usize) -> Result<Self> {
        let (mut invites, _guard) = (vec![0; 2 * team.size() * len], StdioGuard::hold());
        invite(team, endpoints, |peer, invite| {
            postcard::to_slice(invite, &mut invites[peer * len..][..len]).map(drop).map_err(|_| {
                format!(
                    "this rank's address is longer than set-up allowed for; \
                     SIDESTEP_PRECONNECT={} connects every pair there",
                    team.size()
                )
            })
        })?;
        Ok(Self { invites, _guard })
    }

    /// Begins the next of its relays.
    pub(super) fn relay(
        &mut self,
        team: &TeamState,
        shuffle: &mut Shuffle,
    ) -> std::result::Result<(), Cause> {
        let size = team.size();
        let (start, len) = (self.invites.as_mut_ptr(), self.invites.len() / (2 * size));
        let invite_of = move |nth: usize| Block::contiguous(start.wrapping_add(nth * len), len);
        shuffle.load((0..size).map(|peer| (invite_of(peer), invite_of(size + peer))));
        // SAFETY: the invites stay until `advance`, which comes when the relay has ended.
        unsafe { shuffle.begin(team, Relaying::Bruck, Cargo::Even(len)) }.map(drop)
    }

    /// A relay has ended. Says whether it was the last.
    pub(super) fn advance(
        &mut self,
        team: &mut TeamState,
        endpoints: &mut [Endpoint],
    ) -> Result<bool> {
        let (invites, size) = (std::mem::take(&mut self.invites), team.size());
        if invites.is_empty() {
            open(endpoints);
            return Ok(true);
        }
        let len = invites.len() / (2 * size);
        accept(team, endpoints, |peer| &invites[(size + peer) * len..][..len]).and(Ok(false))
    }
}
