//! One transport as one team uses it: its mailbox, and the operations in flight.

use std::sync::Arc;

use sidestep_transport::flow::{Nanos, Segment};
use sidestep_transport::{
    self as transport, Await, Completion, Direction, Operation, Payload, Signal,
};
use slab::Slab;

use super::endpoint::Endpoint;
use super::mailbox::{SIGNAL, Slot};
use crate::memory::{InboxId, Interface, Region};

pub(crate) struct Rail {
    pub interface: Arc<Interface>,
    /// An area for each peer to write; on a network, also a copy of each area that this rank writes.
    pub mailbox: Region,
    /// The team's ranks on this rank's adapter, itself included.
    pub adapter_sharers: u32,
    pub uses_tcp: bool,
    inbox: InboxId,
    pub(crate) in_flight: Slab<Posted>,
}

/// An operation in flight.
#[derive(Clone, Copy)]
pub(crate) struct Posted {
    pub peer: usize,
    pub purpose: Purpose,
}

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Message,
    Probe { direction: Direction, sent_at: Nanos },
    Segment { direction: Direction, segment: Segment, sent_at: Nanos, bounce: Option<usize> },
}

impl Rail {
    pub(crate) fn new(interface: Arc<Interface>, mailbox: Region) -> Self {
        let inbox = interface.open_inbox();
        Self {
            interface,
            mailbox,
            adapter_sharers: 1,
            uses_tcp: false,
            inbox,
            in_flight: Slab::new(),
        }
    }

    /// Appends the completions of this team's operations. [`retire`](Self::retire) each.
    pub(crate) fn poll(&self, completions: &mut Vec<Completion>) {
        self.interface.poll(self.inbox, completions);
    }

    pub(crate) fn retire(&mut self, completion: &Completion) -> Posted {
        self.in_flight.remove(InboxId::operation(completion.token))
    }

    /// Polls only to learn which peers' operations ended how. Says whether none is left.
    pub(crate) fn drain(&mut self, mut ended: impl FnMut(usize, transport::Result<()>)) -> bool {
        let mut completions = Vec::new();
        self.poll(&mut completions);
        for completion in completions {
            ended(self.retire(&completion).peer, completion.result);
        }
        self.in_flight.is_empty()
    }

    /// Tries the path to a peer with an empty put.
    pub(crate) fn knock(&mut self, endpoint: &Endpoint) {
        self.probe(endpoint, Purpose::Message);
    }

    pub(crate) fn probe(&mut self, endpoint: &Endpoint, purpose: Purpose) {
        let nothing = self.copy_of(endpoint, Slot::READ, 0);
        // SAFETY: it moves no bytes.
        unsafe { self.post(endpoint, purpose, Some(nothing), None, Await::Remote) }
    }

    /// # Safety
    /// As for [`Transport::post`](transport::Transport::post).
    pub(crate) unsafe fn post(
        &mut self,
        endpoint: &Endpoint,
        purpose: Purpose,
        payload: Option<Payload>,
        signal: Option<Signal>,
        completion: Await,
    ) {
        let token =
            self.inbox.token(self.in_flight.insert(Posted { peer: endpoint.peer, purpose }));
        let operation =
            Operation { link: endpoint.wire().link, payload, signal, completion, token };
        // SAFETY: the caller's promise.
        unsafe { self.interface.post(operation) }
    }

    /// The put that takes a slot's body from this rank's copy to the peer.
    pub(crate) fn copy_of(&self, endpoint: &Endpoint, slot: Slot, len: usize) -> Payload {
        Payload {
            direction: Direction::Put,
            local: self.mailbox.export().id,
            local_address: endpoint.outgoing.body(slot),
            remote: endpoint.wire().remote,
            remote_address: endpoint.wire().address + (slot.0 + SIGNAL) as u64,
            len,
        }
    }
}

impl Drop for Rail {
    fn drop(&mut self) {
        self.interface.close_inbox(self.inbox);
    }
}
