//! What a pair works with.

use sidestep_transport::Direction;

use super::endpoint::Endpoint;
use super::mailbox::Slot;
use super::message::Scheme;
use super::rail::Rail;
use super::staging::Staging;
use crate::args::{Placement, Stores};
use crate::observe::{Events, Sent};

/// What all pairs of one call share.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub rank: usize,
    /// Counts a tag's calls from 1, so that zeroed memory holds no signal.
    pub seq: u64,
    /// Whether a receive block may be left partly unfilled.
    pub takes_less: bool,
    /// For all of its headers.
    pub flags: u64,
    /// That of the open round, as are the fields below.
    pub placement: Placement,
    pub scheme: Scheme,
    /// The side that should move long blocks, unless that is left to each rail.
    pub direction: Option<Direction>,
    pub stores: Stores,
    /// Whether the bytes are the program's, and so are counted.
    pub is_payload: bool,
}

pub(crate) struct PairContext<'a> {
    pub call: &'a Call,
    pub endpoint: &'a mut Endpoint,
    pub rail: &'a mut Rail,
    pub staging: &'a mut Staging,
    pub events: &'a mut Events,
}

impl PairContext<'_> {
    /// Sets a slot's signal at the peer.
    #[inline]
    pub(super) fn signal(&mut self, slot: Slot, value: u64) {
        self.endpoint.publish(self.rail, slot, 0, value);
    }

    /// Whether the peer has signalled `slot` in this epoch.
    #[inline]
    pub(super) fn has_signal(&self, slot: Slot) -> bool {
        self.endpoint.incoming.shows(slot, self.endpoint.epoch)
    }

    #[inline]
    pub(super) fn count(&mut self, path: impl FnOnce(&mut Sent) -> &mut u64, len: usize) {
        if self.call.is_payload {
            *path(&mut self.rail.sent) += len as u64;
        }
    }

    #[inline]
    pub(super) fn step_began(&mut self, direction: Direction, len: usize) {
        self.events.step_began(self.endpoint.peer, direction, len);
    }

    #[inline]
    pub(super) fn step_ended(&mut self, direction: Direction) {
        self.events.step_ended(self.endpoint.peer, direction);
    }
}
