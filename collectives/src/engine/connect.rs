//! Connects endpoints after set-up: a new tag's, and those that a large team has left out.
//!
//! A large team starts with links to each rank's partners only. Bruck's algorithm carries the other
//! invitations over those, so connecting needs no help from the bootstrap, and does not block.
//! Every rank makes the same choice, so all of them do this in the same call.

use sidestep_transport::Error::Malformed;
use sidestep_util::StdioGuard;

use super::group::Group;
use super::shuffle::Shuffle;
use crate::Result;
use crate::args::Block;
use crate::protocol::{Cause, Endpoint, Invite, Stage};
use crate::schedule::Relaying;

/// Invites the peer of each dormant endpoint, and has `send` take the invitation.
pub(super) fn invite(
    group: &Group,
    endpoints: &mut [Endpoint],
    mut send: impl FnMut(usize, &Invite) -> std::result::Result<(), String>,
) -> Result<()> {
    for endpoint in endpoints.iter_mut().filter(|it| it.stage == Stage::Dormant) {
        let invite = endpoint.invite(group.roster.ids[endpoint.peer]).map_err(|it| it.to_string());
        let sent = invite.and_then(|invite| send(endpoint.peer, &invite));
        sent.map_err(|cause| group.unreachable(endpoint, &cause))?;
    }
    Ok(())
}

/// Connects this side of each invited endpoint, by its peer's invitation.
pub(super) fn accept<'a>(
    group: &mut Group,
    endpoints: &mut [Endpoint],
    letter: impl Fn(usize) -> &'a [u8],
) -> Result<()> {
    for endpoint in endpoints.iter_mut().filter(|it| it.stage == Stage::Invited) {
        let (rail, id) = (&mut group.rails[endpoint.rail], group.roster.ids[endpoint.peer]);
        let invite = postcard::from_bytes(letter(endpoint.peer)).or(Err(Malformed("invitation")));
        let connected = invite.and_then(|invite| endpoint.connect(rail, id, &invite));
        connected.map_err(|cause| group.unreachable(endpoint, &cause.to_string()))?;
    }
    Ok(())
}

/// Every rank is known to have accepted, so the links may be used.
pub(super) fn open(endpoints: &mut [Endpoint]) {
    endpoints.iter_mut().for_each(|endpoint| endpoint.stage = Stage::Open);
}

/// Two relays: one of invitations, and an empty one that proves that every rank has accepted.
pub(super) struct Connecting {
    /// Those that go out, then those that come. Empty in the second relay.
    letters: Vec<u8>,
    _guard: StdioGuard,
}

impl Connecting {
    /// `len` is the room for an invitation.
    pub(super) fn new(group: &Group, endpoints: &mut [Endpoint], len: usize) -> Result<Self> {
        let (mut letters, _guard) = (vec![0; 2 * group.size() * len], StdioGuard::hold());
        invite(group, endpoints, |peer, invite| {
            postcard::to_slice(invite, &mut letters[peer * len..][..len]).map(drop).map_err(|_| {
                format!(
                    "this rank's address is longer than set-up allowed for; \
                     SIDESTEP_PRECONNECT={} connects every pair there",
                    group.size()
                )
            })
        })?;
        Ok(Self { letters, _guard })
    }

    /// Begins the next of its relays.
    pub(super) fn relay(
        &mut self,
        group: &Group,
        shuffle: &mut Shuffle,
    ) -> std::result::Result<(), Cause> {
        let size = group.size();
        let (start, len) = (self.letters.as_mut_ptr(), self.letters.len() / (2 * size));
        let letter = move |nth: usize| Block::contiguous(start.wrapping_add(nth * len), len);
        let letters = (0..size).map(|peer| (letter(peer), letter(size + peer)));
        // SAFETY: the letters stay until `advance`, which comes when the relay has ended.
        unsafe { shuffle.begin(group, Relaying::Bruck, len, letters) }.map(drop)
    }

    /// A relay has ended. Says whether it was the last.
    pub(super) fn advance(
        &mut self,
        group: &mut Group,
        endpoints: &mut [Endpoint],
    ) -> Result<bool> {
        let (letters, size) = (std::mem::take(&mut self.letters), group.size());
        if letters.is_empty() {
            open(endpoints);
            return Ok(true);
        }
        let len = letters.len() / (2 * size);
        accept(group, endpoints, |peer| &letters[(size + peer) * len..][..len]).and(Ok(false))
    }
}
