//! A team's channels to its peers, and the transports under them.

use std::ptr;
use std::sync::Arc;

use sidestep_transport::flow::{Nanos, Segment};
use sidestep_transport::{
    self as transport, Await, Completion, Direction, Import, Key, LinkId, Mapping, Operation,
    Payload, RemoteId, Signal,
};
use slab::Slab;

use super::area::{Area, Farewell, SIGNAL, Slot, Window};
use crate::context::{InboxId, Port, Region};

/// One transport as one team uses it.
pub(crate) struct Route {
    pub port: Arc<Port>,
    /// An area for each peer to write; on a network, also a copy of each area that this rank writes.
    pub mailbox: Region,
    /// The longest payload that travels with a header.
    pub eager_limit: usize,
    /// The team's ranks on this rank's adapter, itself included.
    pub adapter_sharers: u32,
    pub uses_tcp: bool,
    inbox: InboxId,
    pub(super) in_flight: Slab<Posted>,
}

/// An operation in flight.
#[derive(Clone, Copy)]
pub(super) struct Posted {
    pub peer: usize,
    pub purpose: Purpose,
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Message,
    Probe { direction: Direction, sent_at: Nanos },
    Segment { direction: Direction, segment: Segment, sent_at: Nanos, bounce: Option<usize> },
}

impl Route {
    pub(crate) fn new(port: Arc<Port>, mailbox: Region, eager_limit: usize) -> Self {
        let inbox = port.open_inbox();
        Self {
            port,
            mailbox,
            eager_limit,
            adapter_sharers: 1,
            uses_tcp: false,
            inbox,
            in_flight: Slab::new(),
        }
    }

    /// Appends the completions of this team's operations. [`retire`](Self::retire) each.
    pub(super) fn poll(&self, completions: &mut Vec<Completion>) {
        self.port.poll(self.inbox, completions);
    }

    pub(super) fn retire(&mut self, completion: &Completion) -> Posted {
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
    pub(crate) fn knock(&mut self, channel: &Channel) {
        self.probe(channel, Purpose::Message);
    }

    pub(super) fn probe(&mut self, channel: &Channel, purpose: Purpose) {
        let nothing = self.copy_of(channel, Slot::READ, 0);
        // SAFETY: it moves no bytes.
        unsafe { self.post(channel, purpose, Some(nothing), None, Await::Remote) }
    }

    /// # Safety
    /// As for [`Transport::post`](transport::Transport::post).
    pub(super) unsafe fn post(
        &mut self,
        channel: &Channel,
        purpose: Purpose,
        payload: Option<Payload>,
        signal: Option<Signal>,
        completion: Await,
    ) {
        let token = self.inbox.token(self.in_flight.insert(Posted { peer: channel.peer, purpose }));
        let operation = Operation { link: channel.link, payload, signal, completion, token };
        // SAFETY: the caller's promise.
        unsafe { self.port.post(operation) }
    }

    /// The put that takes a slot's body from this rank's copy to the peer.
    fn copy_of(&self, channel: &Channel, slot: Slot, len: usize) -> Payload {
        Payload {
            direction: Direction::Put,
            local: self.mailbox.export().id,
            local_address: channel.outgoing.body(slot),
            remote: channel.remote,
            remote_address: channel.remote_address + (slot.0 + SIGNAL) as u64,
            len,
        }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.port.close_inbox(self.inbox);
    }
}

/// Messages to and from one peer.
pub(crate) struct Channel {
    pub peer: usize,
    /// An index into the team's routes.
    pub route: usize,
    pub(super) link: LinkId,
    /// What the peer writes.
    pub(super) incoming: Area,
    /// What this rank writes: the peer's own area if that is mapped, or else a copy of it.
    pub(super) outgoing: Area,
    pub(super) is_mapped: bool,
    pub(super) eager_limit: usize,
    remote: RemoteId,
    remote_address: u64,
    /// The parts of a mapped peer's memory that have been met.
    mappings: Vec<Mapping>,
    port: Arc<Port>,
}

impl Channel {
    /// Joins area `index` of the route's mailbox, which has `areas`, to the peer's area for this rank.
    pub(crate) fn open(
        peer: usize,
        (route_index, route): (usize, &Route),
        (index, areas): (usize, usize),
        link: LinkId,
        (key, remote_address): (&Key, u64),
    ) -> transport::Result<Self> {
        let area_len = Area::len(route.eager_limit);
        let is_mapped = route.port.is_mapped();
        let Import { id: remote, mapping } = route.port.with(|port| port.import(link, key))?;
        let outgoing = if is_mapped {
            mapping.and_then(|mapping| mapping.translate(remote_address, area_len))
        } else {
            Some(route.mailbox.at((areas + index) * area_len))
        };
        let Some(outgoing) = outgoing else {
            route.port.with(|port| port.unimport(remote));
            return Err(transport::Error::Malformed("mailbox address"));
        };
        // SAFETY: areas are whole lines of page-aligned memory. The route outlives its channels,
        // and a peer keeps its mailbox until it has this rank's farewell.
        let (incoming, outgoing) =
            unsafe { (Area::new(route.mailbox.at(index * area_len)), Area::new(outgoing)) };
        Ok(Self {
            peer,
            route: route_index,
            link,
            incoming,
            outgoing,
            is_mapped,
            eager_limit: route.eager_limit,
            remote,
            remote_address,
            mappings: mapping.into_iter().collect(),
            port: route.port.clone(),
        })
    }

    /// Sets a slot's signal at the peer, after the `len` bytes that were written to its body.
    #[inline]
    pub(super) fn publish(&self, route: &mut Route, slot: Slot, len: usize, value: u64) {
        if self.is_mapped {
            self.outgoing.show(slot, value);
        } else {
            self.post(route, slot, len, value);
        }
    }

    fn post(&self, route: &mut Route, slot: Slot, len: usize, value: u64) {
        let payload = (len > 0).then(|| route.copy_of(self, slot, len));
        // SAFETY: both areas outlive the operation, and a slot is not written again in one call.
        unsafe {
            route.post(
                self,
                Purpose::Message,
                payload,
                Some(self.signal(slot, value)),
                Await::Local,
            )
        }
    }

    pub(super) fn signal(&self, slot: Slot, value: u64) -> Signal {
        Signal { remote: self.remote, address: self.remote_address + slot.0 as u64, value }
    }

    /// Lets the peer use `window` in call number `call`.
    pub(super) fn expose(
        &self,
        route: &mut Route,
        slot: Slot,
        call: u64,
        window: Window,
        key: &Key,
    ) {
        let key = key.as_bytes();
        self.outgoing.write(slot, Window { key_len: key.len() as u32, ..window });
        // SAFETY: a window's slot has room for any key.
        unsafe {
            ptr::copy_nonoverlapping(key.as_ptr(), self.outgoing.after::<Window>(slot), key.len());
        }
        self.publish(route, slot, size_of::<Window>() + key.len(), call);
    }

    /// Opens the window that the peer has put in `slot`.
    pub(super) fn import(&self, slot: Slot, window: &Window) -> transport::Result<Import> {
        let len = (window.key_len as usize).min(Key::CAPACITY);
        // SAFETY: the slot has room for that many bytes, and its signal has shown.
        let bytes = unsafe { std::slice::from_raw_parts(self.incoming.after::<Window>(slot), len) };
        let key = Key::new(bytes).expect("the length was capped");
        self.port.with(|port| port.import(self.link, &key))
    }

    /// Where a mapped peer's window is in this process. Once warm it takes no lock.
    pub(super) fn map(&mut self, slot: Slot, window: &Window) -> transport::Result<*mut u8> {
        let len = (window.chunk_len as usize).saturating_mul(window.chunks as usize);
        let translate = |mapping: &Mapping| mapping.translate(window.address, len);
        if let Some(start) = self.mappings.iter().find_map(translate) {
            return Ok(start);
        }
        let import = self.import(slot, window)?;
        self.port.unimport(import.id);
        self.mappings.extend(import.mapping);
        import.mapping.as_ref().and_then(translate).ok_or(transport::Error::Malformed("window"))
    }

    pub(super) fn farewell(&self) -> Option<Farewell> {
        self.incoming.read(Slot::FAREWELL, 1)
    }

    pub(super) fn check(&self) -> transport::Result<()> {
        self.port.with(|port| port.check(self.link))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.port.unimport(self.remote);
    }
}

/// All that must outlive a team until every peer has said farewell or died.
#[derive(Default)]
pub(crate) struct Wiring {
    /// One for each other rank, in rank order: see [`index_of`].
    pub channels: Vec<Channel>,
    pub routes: Vec<Route>,
}

impl Wiring {
    pub(super) fn say_farewell(&mut self, farewell: Farewell) {
        for channel in &self.channels {
            channel.outgoing.write(Slot::FAREWELL, farewell);
            let route = &mut self.routes[channel.route];
            channel.publish(route, Slot::FAREWELL, size_of::<Farewell>(), 1);
        }
    }

    /// Polls every route and discards what has completed. Says whether nothing is left.
    pub(super) fn drain(&mut self) -> bool {
        let mut is_drained = true;
        for route in &mut self.routes {
            is_drained &= route.drain(|_, _| {});
        }
        is_drained
    }

    /// Whether nothing will touch the mailboxes again.
    pub(crate) fn is_quiet(&mut self) -> bool {
        self.drain()
            && self.channels.iter().all(|peer| peer.farewell().is_some() || peer.check().is_err())
    }
}

/// The place of `peer` among the ranks other than `rank`.
#[inline]
pub(super) fn index_of(peer: usize, rank: usize) -> usize {
    peer - usize::from(peer > rank)
}
