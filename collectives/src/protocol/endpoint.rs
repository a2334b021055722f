//! Messages to and from one peer, on one tag.

use std::ptr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sidestep_transport::{
    self as transport, Await, Direction, Import, Key, LinkId, Mapping, Medium, Operation, Payload,
    ProcessId, RemoteId, Signal,
};

use super::close::Cause;
use super::mailbox::{Area, Close, Header, RemoteBuffer, SIGNAL, Slot};
use super::rail::{Posted, Purpose, Rail, Tag};
use crate::args::{Block, Grid, PlacedGrid, Stores};
use crate::memory::RegisteredBuffer;
use crate::select::StoreTrial;

/// Where a grid lies in the room for a remote buffer's key. Shared memory's keys are far shorter.
const GRID_OFFSET: usize = Key::CAPACITY - size_of::<Grid>();

/// How one peer connects to this rank, and where it writes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Invite {
    invitation: Vec<u8>,
    mailbox_key: Vec<u8>,
    area_address: u64,
}

/// The longest payloads that travel with a header. Both sides of a pair have the same.
#[derive(Clone, Copy)]
pub(crate) struct EagerLimits {
    pub direct: usize,
    /// No less than `direct`, so it is also the room in a header's slot.
    pub relayed: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// The peer does not know where to write.
    Dormant,
    /// It may know, but writes nothing before this side has connected.
    Invited,
    /// This side has. Whether the peer has is not known, so the link must not be used.
    Connected,
    /// Both sides have connected.
    Open,
}

/// Where a peer finds a block of the user's.
pub(super) struct Place<'a> {
    /// Its lowest byte.
    pub start: *mut u8,
    pub grid: Option<Grid>,
    pub key: &'a Key,
}

/// The way to the peer's area for this rank.
#[derive(Clone, Copy)]
pub(crate) struct Wire {
    pub link: LinkId,
    pub remote: RemoteId,
    pub address: u64,
}

/// The place of `peer` among the ranks other than `rank`, which is that of its endpoint.
#[inline]
pub(crate) fn index_of(peer: usize, rank: usize) -> usize {
    peer - usize::from(peer > rank)
}

pub(crate) struct Endpoint {
    pub peer: usize,
    pub tag: Tag,
    /// See [`index_of`].
    pub index: usize,
    /// An index into the team's rails.
    pub rail: usize,
    pub stage: Stage,
    /// What the peer writes.
    pub(crate) incoming: Area,
    /// What this rank writes: the peer's own area if that is mapped, or else a copy of it.
    pub(crate) outgoing: Area,
    pub(crate) is_mapped: bool,
    /// Numbers the pair's exchanges, from 1, so that zeroed memory holds no signal.
    pub(crate) turn: u64,
    /// The one of `limits` that holds in this turn.
    pub(crate) eager_limit: usize,
    pub(crate) limits: EagerLimits,
    /// For a mapped peer.
    pub(crate) slot_stores: StoreTrial,
    pub(crate) ring_stores: StoreTrial,
    /// This rank's, on this rail and tag.
    pub mailbox: Arc<RegisteredBuffer>,
    wire: Option<Wire>,
    /// The parts of a mapped peer's memory that have been met.
    mappings: Vec<Mapping>,
}

impl Endpoint {
    /// Dormant endpoints of `rank` for `peers`, which share a new mailbox on the rail.
    pub(crate) fn create(
        (rank, tag): (usize, Tag),
        (rail_index, rail): (usize, &Rail),
        peers: impl Iterator<Item = (usize, EagerLimits)> + Clone,
    ) -> transport::Result<Vec<Self>> {
        let is_mapped = rail.is_mapped();
        let areas: usize = peers.clone().map(|(_, limits)| Area::len(limits.relayed)).sum();
        // On a network, the second half holds the copies of the areas that this rank writes.
        let copies = if is_mapped { 0 } else { areas };
        let (mailbox, mut offset) = (Arc::new(rail.pool.allocate(areas + copies)?), 0);
        let endpoint = |(peer, limits): (usize, EagerLimits)| {
            // SAFETY: areas are whole lines of page-aligned memory, which the endpoint keeps.
            let [incoming, outgoing] =
                [offset, copies + offset].map(|at| unsafe { Area::new(mailbox.at(at)) });
            offset += Area::len(limits.relayed);
            Self {
                peer,
                tag,
                index: index_of(peer, rank),
                rail: rail_index,
                stage: Stage::Dormant,
                incoming,
                outgoing,
                is_mapped,
                turn: 0,
                eager_limit: limits.direct,
                limits,
                slot_stores: StoreTrial::NEW,
                ring_stores: StoreTrial::NEW,
                mailbox: mailbox.clone(),
                wire: None,
                mappings: Vec::new(),
            }
        };
        Ok(peers.map(endpoint).collect())
    }

    pub(crate) fn invite(&mut self, peer: ProcessId) -> transport::Result<Invite> {
        let invitation = self.mailbox.interface().with(|transport| transport.invite(peer))?;
        self.stage = Stage::Invited;
        let mailbox_key = self.mailbox.handle().key.as_bytes().into();
        Ok(Invite { invitation, mailbox_key, area_address: self.incoming.address() })
    }

    /// Connects this side.
    pub(crate) fn connect(
        &mut self,
        rail: &mut Rail,
        peer: ProcessId,
        invite: &Invite,
    ) -> transport::Result<()> {
        let key =
            Key::new(&invite.mailbox_key).ok_or(transport::Error::Malformed("mailbox key"))?;
        let link = self
            .mailbox
            .interface()
            .with(|transport| transport.connect(peer, &invite.invitation))?;
        let Import { id: remote, mapping } =
            self.mailbox.interface().with(|transport| transport.import(link.id, &key))?;
        self.wire = Some(Wire { link: link.id, remote, address: invite.area_address });
        if self.is_mapped {
            let len = Area::len(self.limits.relayed);
            let area = mapping.and_then(|mapping| mapping.translate(invite.area_address, len));
            let area = area.ok_or(transport::Error::Malformed("mailbox address"))?;
            // SAFETY: a peer keeps its mailbox until it has this rank's close message.
            self.outgoing = unsafe { Area::new(area) };
            self.mappings.extend(mapping);
        }
        self.stage = Stage::Connected;
        rail.uses_tcp |= link.medium == Medium::Tcp;
        Ok(())
    }

    #[inline]
    pub(crate) fn wire(&self) -> &Wire {
        self.wire.as_ref().expect("a call connects the endpoints that it uses")
    }

    /// Sets a slot's signal at the peer, after the `len` bytes that were written to its body.
    #[inline]
    pub(crate) fn publish(&self, rail: &mut Rail, slot: Slot, len: usize, value: u64) {
        if self.is_mapped {
            self.outgoing.show(slot, value);
        } else {
            self.post_message(rail, slot, len, value);
        }
    }

    fn post_message(&self, rail: &mut Rail, slot: Slot, len: usize, value: u64) {
        let (payload, signal) = ((len > 0).then(|| self.body(slot, len)), self.signal(slot, value));
        // SAFETY: both areas outlive the operation, and a slot is not written again in one turn.
        unsafe { self.post(rail, Purpose::Message, payload, Some(signal), Await::Local) }
    }

    /// Makes a round trip with an empty put.
    pub(crate) fn probe(&self, rail: &mut Rail, purpose: Purpose) {
        // SAFETY: it moves no bytes.
        unsafe { self.post(rail, purpose, Some(self.body(Slot::READ, 0)), None, Await::Remote) }
    }

    /// # Safety
    /// The payload's ranges must be registered, and left to the operation until it completes.
    pub(super) unsafe fn post(
        &self,
        rail: &mut Rail,
        purpose: Purpose,
        payload: Option<Payload>,
        signal: Option<Signal>,
        completion: Await,
    ) {
        let (posted, link) =
            (Posted { tag: self.tag, index: self.index, purpose }, self.wire().link);
        // SAFETY: so they are, and a signal lies in the peer's mailbox, which outlasts the team.
        unsafe { rail.post(posted, |token| Operation { link, payload, signal, completion, token }) }
    }

    /// The put that takes a slot's body from this rank's copy to the peer.
    fn body(&self, slot: Slot, len: usize) -> Payload {
        Payload {
            direction: Direction::Put,
            local: self.mailbox.handle().id,
            local_address: self.outgoing.body(slot),
            remote: self.wire().remote,
            remote_address: self.wire().address + (slot.0 + SIGNAL) as u64,
            len,
        }
    }

    pub(super) fn signal(&self, slot: Slot, value: u64) -> Signal {
        let &Wire { remote, address, .. } = self.wire();
        Signal { remote, address: address + slot.0 as u64, value }
    }

    #[inline(always)]
    pub(crate) fn header_slot(&self, turn: u64) -> Slot {
        Slot::header(turn, self.limits.relayed)
    }

    #[inline(always)]
    pub(crate) fn next_header_slot(&self) -> Slot {
        self.header_slot(self.turn + 1)
    }

    /// Begins the next turn, and writes its header but not the signal. Returns the slot, and how
    /// much payload is in it.
    ///
    /// # Safety
    /// `send` must be valid.
    #[inline(always)]
    pub(crate) unsafe fn write_header(&mut self, header: Header, send: Block) -> (Slot, usize) {
        self.turn += 1;
        let slot = self.header_slot(self.turn);
        let eager = if send.len() <= self.eager_limit { send.len() } else { 0 };
        let payload = self.outgoing.after::<Header>(slot);
        // A copy for the network is read by this machine, so there is nothing to choose.
        self.slot_stores.fill(
            if self.is_mapped { eager } else { 0 },
            #[inline(always)]
            |stores| {
                // SAFETY: `send` is valid, and the slot has room up to the limit.
                unsafe { send.pack(0..eager, payload, stores) }
            },
        );
        self.outgoing.write(slot, header);
        (slot, eager)
    }

    /// Takes the peer's answer to `ours`, the header of this `rank`, if it has come. Cuts `recv` to
    /// what the peer sends.
    #[inline(always)]
    pub(crate) fn read_header(
        &self,
        (rank, ours): (usize, Header),
        recv: &mut Block,
    ) -> Result<Option<Header>, Cause> {
        let slot = self.header_slot(self.turn);
        let Some(theirs) = self.incoming.read::<Header>(slot, self.turn) else {
            return Ok(None);
        };
        if theirs.sends() != ours.expects() || ours.sends() != theirs.expects() {
            recv.truncate(self.reconcile((rank, ours), theirs)?);
        }
        if !theirs.has_scheme_of(ours) {
            return Err(Cause::Diverged { ranks: [self.peer, rank] });
        }
        Ok(Some(theirs))
    }

    /// Lengths that differ are an error, unless a receiver takes less. Gives what to receive at most.
    #[inline(never)]
    fn reconcile(&self, (rank, ours): (usize, Header), theirs: Header) -> Result<usize, Cause> {
        Cause::compare((self.peer, theirs.sends()), (rank, ours.expects()), ours.takes_less())?;
        Cause::compare((rank, ours.sends()), (self.peer, theirs.expects()), theirs.takes_less())?;
        Ok(if ours.is_direct() { theirs.sends() as usize } else { usize::MAX })
    }

    /// Copies out the payload that came with the peer's header.
    ///
    /// # Safety
    /// `recv` must be valid, within the eager limit, and as [`read_header`](Self::read_header) left it.
    #[inline(always)]
    pub(crate) unsafe fn read_payload(&self, recv: &Block) {
        let payload = self.incoming.after::<Header>(self.header_slot(self.turn));
        // SAFETY: the lengths agree, and the peer leaves the slot alone until our next header.
        unsafe { recv.unpack(0..recv.len(), payload, Stores::Cached) };
    }

    /// Lets the peer use `buffer` in this turn.
    pub(crate) fn expose(
        &self,
        rail: &mut Rail,
        (slot, signal): (Slot, u64),
        buffer: RemoteBuffer,
        key: &Key,
    ) {
        let key = key.as_bytes();
        self.outgoing.write(slot, RemoteBuffer { key_len: key.len() as u16, ..buffer });
        // SAFETY: a remote buffer's slot has room for any key.
        unsafe {
            ptr::copy_nonoverlapping(
                key.as_ptr(),
                self.outgoing.after::<RemoteBuffer>(slot),
                key.len(),
            );
        }
        self.publish(rail, slot, size_of::<RemoteBuffer>() + key.len(), signal);
    }

    /// Lets the peer use the user's own block of `len` bytes in this turn.
    pub(super) fn expose_block(&self, rail: &mut Rail, slot: Slot, len: usize, place: Place<'_>) {
        let mut buffer = RemoteBuffer::direct(place.start, len);
        if let Some(grid) = place.grid {
            debug_assert!(self.is_mapped && place.key.as_bytes().len() <= GRID_OFFSET);
            // SAFETY: the grid ends the room for a key, and its last reader is through.
            unsafe {
                self.outgoing
                    .after::<RemoteBuffer>(slot)
                    .add(GRID_OFFSET)
                    .cast::<Grid>()
                    .write(grid)
            };
            buffer.has_grid = 1;
        }
        self.expose(rail, (slot, self.turn), buffer, place.key);
    }

    /// Opens the buffer that the peer has put in `slot`.
    pub(crate) fn import(&self, slot: Slot, buffer: &RemoteBuffer) -> transport::Result<Import> {
        let len = (buffer.key_len as usize).min(Key::CAPACITY);
        // SAFETY: the slot has room for that many bytes, and its signal has shown.
        let bytes =
            unsafe { std::slice::from_raw_parts(self.incoming.after::<RemoteBuffer>(slot), len) };
        let key = Key::new(bytes).expect("the length was capped");
        self.mailbox.interface().with(|transport| transport.import(self.wire().link, &key))
    }

    pub(crate) fn unimport(&self, remote: RemoteId) {
        self.mailbox.interface().unless_closed(|transport| transport.unimport(remote));
    }

    /// Where a mapped peer's buffer is in this process. Once warm it takes no lock.
    pub(crate) fn map(&mut self, slot: Slot, buffer: &RemoteBuffer) -> transport::Result<*mut u8> {
        let len = (buffer.chunk_len as usize).saturating_mul(buffer.chunks as usize);
        let translate = |mapping: &Mapping| mapping.translate(buffer.address, len);
        if let Some(start) = self.mappings.iter().find_map(translate) {
            return Ok(start);
        }
        let import = self.import(slot, buffer)?;
        self.unimport(import.id);
        self.mappings.extend(import.mapping);
        import
            .mapping
            .as_ref()
            .and_then(translate)
            .ok_or(transport::Error::Malformed("remote buffer"))
    }

    /// Where a mapped peer's strided block of `len` bytes is in this process.
    pub(crate) fn map_grid(
        &mut self,
        slot: Slot,
        buffer: &RemoteBuffer,
        len: usize,
    ) -> transport::Result<PlacedGrid> {
        let place = self.incoming.after::<RemoteBuffer>(slot).wrapping_add(GRID_OFFSET);
        // SAFETY: the slot's signal has shown, and any bits are a grid.
        let grid = unsafe { place.cast::<Grid>().read() };
        let span = grid.span(len).ok_or(transport::Error::Malformed("grid"))?;
        Ok(grid.at(self.map(slot, &RemoteBuffer { chunk_len: span as u64, ..*buffer })?))
    }

    /// The room for this turn's eager payload in `area`, which is one of this endpoint's two.
    pub(crate) fn payload_room(&self, area: Area) -> *mut u8 {
        area.after::<Header>(self.header_slot(self.turn))
    }

    pub(crate) fn peer_close(&self) -> Option<Close> {
        self.incoming.read(Slot::CLOSE, 1)
    }

    /// A peer that said why it was going is believed over the transport.
    pub(crate) fn cause_of_loss(&self, how: transport::Error) -> Cause {
        match self.peer_close() {
            Some(close) => Cause::decode(close, self.peer),
            None => Cause::Lost { rank: self.peer, witness: None, how: Some(Box::new(how)) },
        }
    }

    /// Whether the peer will never write here again.
    pub(crate) fn is_quiet(&self) -> bool {
        match self.stage {
            Stage::Dormant | Stage::Invited => true,
            // A check may probe, and a probe that finds nobody loses the link for every team.
            Stage::Connected => self.peer_close().is_some(),
            Stage::Open => self.peer_close().is_some() || self.check().is_err(),
        }
    }

    pub(crate) fn lose_if_unanswered(&self) {
        self.wire.inspect(|wire| {
            self.mailbox.interface().with(|transport| transport.lose_if_unanswered(wire.link))
        });
    }

    pub(crate) fn check(&self) -> transport::Result<()> {
        self.wire.map_or(Ok(()), |wire| {
            self.mailbox.interface().with(|transport| transport.check(wire.link))
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.wire.inspect(|wire| self.unimport(wire.remote));
    }
}
