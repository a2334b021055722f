//! Messages to and from one peer.

use std::ptr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sidestep_transport::shm::Heap;
use sidestep_transport::{
    self as transport, Await, Import, Key, LinkId, Mapping, Medium, ProcessId, RemoteId, Signal,
};

use super::mailbox::{Area, Farewell, Header, Slot, Window};
use super::rail::{Purpose, Rail};
use crate::args::{Block, Grid, PlacedGrid};
use crate::memory::Interface;
use crate::select::stores::Filler;

/// Where a grid lies in the room for a window's key. Shared memory's keys are far shorter.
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

/// The way to the peer's area for this rank.
#[derive(Clone, Copy)]
pub(crate) struct Wire {
    pub link: LinkId,
    pub remote: RemoteId,
    pub address: u64,
}

pub(crate) struct Endpoint {
    pub peer: usize,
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
    pub(crate) slot_filler: Filler,
    pub(crate) ring_filler: Filler,
    /// This rank's.
    pub(crate) heap: Arc<Heap>,
    wire: Option<Wire>,
    /// The parts of a mapped peer's memory that have been met.
    mappings: Vec<Mapping>,
    interface: Arc<Interface>,
}

impl Endpoint {
    /// A dormant endpoint, whose area is at `offset` in the rail's mailbox. On a network, the
    /// mailbox's second half holds the copies.
    pub(crate) fn new(
        peer: usize,
        (rail_index, rail): (usize, &Rail),
        offset: usize,
        limits: EagerLimits,
    ) -> Self {
        let is_mapped = rail.interface.is_mapped();
        let copy = if is_mapped { offset } else { rail.mailbox.len() / 2 + offset };
        // SAFETY: areas are whole lines of page-aligned memory, and the rail outlives its endpoints.
        let [incoming, outgoing] =
            [offset, copy].map(|at| unsafe { Area::new(rail.mailbox.at(at)) });
        Self {
            peer,
            rail: rail_index,
            stage: Stage::Dormant,
            incoming,
            outgoing,
            is_mapped,
            turn: 0,
            eager_limit: limits.direct,
            limits,
            slot_filler: Filler::NEW,
            ring_filler: Filler::NEW,
            heap: rail.mailbox.heap().clone(),
            wire: None,
            mappings: Vec::new(),
            interface: rail.interface.clone(),
        }
    }

    pub(crate) fn invite(&mut self, rail: &Rail, peer: ProcessId) -> transport::Result<Invite> {
        let invitation = self.interface.with(|interface| interface.invite(peer))?;
        self.stage = Stage::Invited;
        Ok(Invite {
            invitation,
            mailbox_key: rail.mailbox.export().key.as_bytes().into(),
            area_address: self.incoming.address(),
        })
    }

    /// Connects this side.
    pub(crate) fn connect(
        &mut self,
        rail: &mut Rail,
        peer: ProcessId,
        invite: &Invite,
    ) -> transport::Result<Medium> {
        let key =
            Key::new(&invite.mailbox_key).ok_or(transport::Error::Malformed("mailbox key"))?;
        let link = self.interface.with(|interface| interface.connect(peer, &invite.invitation))?;
        let Import { id: remote, mapping } =
            self.interface.with(|interface| interface.import(link.id, &key))?;
        self.wire = Some(Wire { link: link.id, remote, address: invite.area_address });
        if self.is_mapped {
            let len = Area::len(self.limits.relayed);
            let area = mapping.and_then(|mapping| mapping.translate(invite.area_address, len));
            let area = area.ok_or(transport::Error::Malformed("mailbox address"))?;
            // SAFETY: a peer keeps its mailbox until it has this rank's farewell.
            self.outgoing = unsafe { Area::new(area) };
            self.mappings.extend(mapping);
        }
        self.stage = Stage::Connected;
        rail.uses_tcp |= link.medium == Medium::Tcp;
        Ok(link.medium)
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
            self.post(rail, slot, len, value);
        }
    }

    fn post(&self, rail: &mut Rail, slot: Slot, len: usize, value: u64) {
        let payload = (len > 0).then(|| rail.copy_of(self, slot, len));
        // SAFETY: both areas outlive the operation, and a slot is not written again in one turn.
        unsafe {
            rail.post(self, Purpose::Message, payload, Some(self.signal(slot, value)), Await::Local)
        }
    }

    pub(crate) fn signal(&self, slot: Slot, value: u64) -> Signal {
        let &Wire { remote, address, .. } = self.wire();
        Signal { remote, address: address + slot.0 as u64, value }
    }

    /// Lets the peer use `window` in this turn.
    pub(crate) fn expose(
        &self,
        rail: &mut Rail,
        (slot, signal): (Slot, u64),
        window: Window,
        key: &Key,
    ) {
        let key = key.as_bytes();
        self.outgoing.write(slot, Window { key_len: key.len() as u16, ..window });
        // SAFETY: a window's slot has room for any key.
        unsafe {
            ptr::copy_nonoverlapping(key.as_ptr(), self.outgoing.after::<Window>(slot), key.len());
        }
        self.publish(rail, slot, size_of::<Window>() + key.len(), signal);
    }

    /// Lets the peer use the user's own block in this turn. `start` is its lowest byte.
    pub(crate) fn expose_block(
        &self,
        rail: &mut Rail,
        slot: Slot,
        block: &Block,
        (start, key): (*mut u8, &Key),
    ) {
        let mut window = Window::direct(start, block.len());
        // SAFETY: a call's blocks are valid until it ends, and the slot has room for the grid.
        unsafe {
            if let Some((_, grid)) = block.as_grid() {
                debug_assert!(self.is_mapped && key.as_bytes().len() <= GRID_OFFSET);
                self.outgoing.after::<Window>(slot).add(GRID_OFFSET).cast::<Grid>().write(grid);
                window.has_grid = 1;
            }
        }
        self.expose(rail, (slot, self.turn), window, key);
    }

    /// Opens the window that the peer has put in `slot`.
    pub(crate) fn import(&self, slot: Slot, window: &Window) -> transport::Result<Import> {
        let len = (window.key_len as usize).min(Key::CAPACITY);
        // SAFETY: the slot has room for that many bytes, and its signal has shown.
        let bytes = unsafe { std::slice::from_raw_parts(self.incoming.after::<Window>(slot), len) };
        let key = Key::new(bytes).expect("the length was capped");
        self.interface.with(|interface| interface.import(self.wire().link, &key))
    }

    /// Where a mapped peer's window is in this process. Once warm it takes no lock.
    pub(crate) fn map(&mut self, slot: Slot, window: &Window) -> transport::Result<*mut u8> {
        let len = (window.chunk_len as usize).saturating_mul(window.chunks as usize);
        let translate = |mapping: &Mapping| mapping.translate(window.address, len);
        if let Some(start) = self.mappings.iter().find_map(translate) {
            return Ok(start);
        }
        let import = self.import(slot, window)?;
        self.interface.unimport(import.id);
        self.mappings.extend(import.mapping);
        import.mapping.as_ref().and_then(translate).ok_or(transport::Error::Malformed("window"))
    }

    /// Where a mapped peer's strided block of `len` bytes is in this process.
    pub(crate) fn map_grid(
        &mut self,
        slot: Slot,
        window: &Window,
        len: usize,
    ) -> transport::Result<PlacedGrid> {
        let place = self.incoming.after::<Window>(slot).wrapping_add(GRID_OFFSET);
        // SAFETY: the slot's signal has shown, and any bits are a grid.
        let grid = unsafe { place.cast::<Grid>().read() };
        let span = grid.span(len).ok_or(transport::Error::Malformed("grid"))?;
        Ok(grid.at(self.map(slot, &Window { chunk_len: span as u64, ..*window })?))
    }

    /// The room for this turn's eager payload in `area`, which is one of this endpoint's two.
    pub(crate) fn payload_room(&self, area: Area) -> *mut u8 {
        area.after::<Header>(self.header_slot(self.turn))
    }

    pub(crate) fn farewell(&self) -> Option<Farewell> {
        self.incoming.read(Slot::FAREWELL, 1)
    }

    /// Whether the peer will never write here again.
    pub(crate) fn is_quiet(&self) -> bool {
        match self.stage {
            Stage::Dormant | Stage::Invited => true,
            // A check may probe, and a probe that finds nobody loses the link for every team.
            Stage::Connected => self.farewell().is_some(),
            Stage::Open => self.farewell().is_some() || self.check().is_err(),
        }
    }

    pub(crate) fn lose_if_unanswered(&self) {
        self.wire.inspect(|wire| {
            self.interface.with(|interface| interface.lose_if_unanswered(wire.link))
        });
    }

    pub(crate) fn check(&self) -> transport::Result<()> {
        self.wire.map_or(Ok(()), |wire| self.interface.with(|interface| interface.check(wire.link)))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.wire.inspect(|wire| self.interface.unimport(wire.remote));
    }
}
