//! Connects the peers that set-up left out, in the first call that needs them.
//!
//! A large team starts with links to each rank's partners only. Bruck's algorithm carries the other
//! invitations over those, so connecting needs no help from the bootstrap, and does not block.
//! Every rank makes the same choice, so all of them do this in the same call.
//!
//! A failure here fails the call. So where a host MPI could serve, the ranks form a new team instead.

use sidestep_transport::ProcessId;
use sidestep_util::StdioGuard;

use super::failure::Cause;
use super::{Engine, Form, Placement, Wiring};
use crate::Error;
use crate::args::Block;
use crate::protocol::endpoint::{Endpoint, Invite, Stage};
use crate::protocol::mailbox::Scheme;
use crate::protocol::pair::Sent;
use crate::protocol::rail::Rail;
use crate::schedule::Relaying;
use crate::select::Way;

pub(crate) struct Connecting {
    /// Those of the call that waits for this.
    way: Way,
    placement: Placement,
    /// What the open relay sends to, and receives from, each rank.
    pub letters: Vec<(Block, Block)>,
    /// The invitations that go out, then those that come. `None` once they have been taken up.
    invitations: Option<Vec<u8>>,
    /// None of this is payload.
    counted: Vec<Sent>,
    _guard: StdioGuard,
}

impl Engine {
    #[inline]
    pub(crate) fn must_connect(&self, way: Way) -> bool {
        self.wiring.invite_len.is_some()
            && !matches!(way, Way::Relayed(relaying) if relaying.keeps_to_partners(&self.nodes))
    }

    /// Whether the call needs links that set-up has left out, and a host MPI could serve it if they
    /// failed. That is so on every rank or on none.
    #[inline]
    pub(crate) fn must_rejoin(&self, form: Form, block_len: impl Fn() -> usize) -> bool {
        if self.wiring.invite_len.is_none() || !self.wiring.has_host || self.health.has_failed() {
            return false;
        }
        match form {
            Form::Even if block_len() == 0 || self.selector.prefers_host(block_len()) => false,
            Form::Even => self.must_connect(self.selector.for_even(block_len())),
            Form::Listed | Form::AtMost => true,
        }
    }

    /// Makes a round trip on each network link, by which UCX has opened all of its sockets.
    pub(crate) fn exercise_links(&mut self) {
        let Wiring { endpoints, rails, .. } = &mut self.wiring;
        for endpoint in endpoints.iter().filter(|it| it.stage == Stage::Open && !it.is_mapped) {
            rails[endpoint.rail].knock(endpoint);
        }
        self.see_messages_off();
    }

    pub(crate) fn begin_connecting(&mut self, way: Way) -> Result<(), Cause> {
        let (size, len) = (self.size(), self.wiring.invite_len.expect("the caller has looked"));
        let (mut invitations, _guard) = (vec![0; 2 * size * len], StdioGuard::hold());
        self.for_each_endpoint(Stage::Dormant, |endpoint, rail, id| {
            let invite = endpoint.invite(rail, id).map_err(|cause| cause.to_string())?;
            let room = &mut invitations[endpoint.peer * len..][..len];
            postcard::to_slice(&invite, room).map(drop).map_err(|_| {
                format!(
                    "this rank's address is longer than set-up allowed for; \
                     SIDESTEP_PRECONNECT={size} connects every pair there"
                )
            })
        })?;
        let start = invitations.as_mut_ptr();
        let letter = |nth: usize| Block::contiguous(start.wrapping_add(nth * len), len);
        self.observer.pause();
        self.connecting = Some(Connecting {
            way,
            placement: self.call.placement,
            letters: (0..size).map(|peer| (letter(peer), letter(size + peer))).collect(),
            invitations: Some(invitations),
            counted: self.traffic.iter().map(|traffic| traffic.sent).collect(),
            _guard,
        });
        self.begin_relay(Relaying::Bruck, Scheme::Connect, len).map(drop)
    }

    /// Goes on when one of its two relays has ended.
    pub(crate) unsafe fn advance_connecting(&mut self) -> Result<(), Cause> {
        let mut connecting = self.connecting.take().expect("its relay has ended");
        if let Some(invitations) = connecting.invitations.take() {
            self.take_up(&invitations[invitations.len() / 2..])?;
            // A link may be used only once both sides have it, which an empty relay proves.
            connecting.letters.fill((Block::EMPTY, Block::EMPTY));
            self.connecting = Some(connecting);
            return self.begin_relay(Relaying::Bruck, Scheme::Connect, 0).map(drop);
        }
        self.wiring.endpoints.iter_mut().for_each(|endpoint| endpoint.stage = Stage::Open);
        (self.wiring.invite_len, self.rounds.scratch) = Default::default();
        self.traffic.iter_mut().zip(connecting.counted).for_each(|(it, sent)| it.sent = sent);
        self.observer.resume();
        self.call.placement = connecting.placement;
        // SAFETY: the caller's promise.
        unsafe { self.begin_way(connecting.way) }
    }

    fn take_up(&mut self, invitations: &[u8]) -> Result<(), Cause> {
        let len = invitations.len() / self.size();
        self.for_each_endpoint(Stage::Invited, |endpoint, rail, id| {
            postcard::from_bytes::<Invite>(&invitations[endpoint.peer * len..][..len])
                .map_err(|_| sidestep_transport::Error::Malformed("invitation"))
                .and_then(|invite| endpoint.connect(rail, id, &invite).map(drop))
                .map_err(|cause| cause.to_string())
        })
    }

    /// Has each endpoint in `stage` take its next `step`. An error names the pair.
    fn for_each_endpoint(
        &mut self,
        stage: Stage,
        mut step: impl FnMut(&mut Endpoint, &mut Rail, ProcessId) -> Result<(), String>,
    ) -> Result<(), Cause> {
        for endpoint in self.wiring.endpoints.iter_mut().filter(|it| it.stage == stage) {
            let (rail, id) = (&mut self.wiring.rails[endpoint.rail], self.ids[endpoint.peer]);
            step(endpoint, rail, id).map_err(|cause| Error::Setup {
                member: self.members[self.call.rank].clone(),
                cause: format!(
                    "cannot reach {} by {}: {cause}",
                    self.members[endpoint.peer], rail.interface.kind
                ),
            })?;
        }
        Ok(())
    }
}
