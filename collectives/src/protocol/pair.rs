//! The protocol between this rank and one peer in one round.
//!
//! Both send a header on entering. A block within the eager limit travels with it. For a longer
//! one, once each has the other's header, one side exposes a window and the other moves the bytes:
//! the receiver reads the sender's buffer if both headers allow it, and otherwise the sender
//! writes into the receiver's buffer, or into a ring that the receiver drains. A header may also
//! lend its block, which the receiver then reads without a window, if it likes: see `loan`.
//!
//! A window that cannot be mapped is refused. The receiver then grants a ring in place of a buffer,
//! and the header slot in place of a ring.

use sidestep_transport::{self as transport, Direction, Key, Kind, MemoryHandle};

use super::cma::{self, Borrowing, Lender, Reading};
use super::endpoint::Endpoint;
use super::mailbox::{Grant, Header, Notes, Slot, Window};
use super::pacer::Pacer;
use super::rail::Rail;
use super::ring::Lane;
use super::staging::{Supplies, in_heap};
use super::transfer::Mover;
use crate::Context;
use crate::args::Block;
use crate::engine::failure::Cause;
use crate::engine::observer::Observer;
use crate::engine::{Call, Placement};
use crate::select::cma::Leg;

/// What a pair works with.
pub(crate) struct Site<'a> {
    pub context: &'a Context,
    pub call: &'a Call,
    /// The pair's place among the endpoints.
    pub index: usize,
    pub endpoint: &'a mut Endpoint,
    pub rail: &'a mut Rail,
    pub supplies: &'a mut Supplies,
    pub pacer: &'a mut Pacer,
    pub sent: &'a mut Sent,
    pub observer: &'a mut Observer,
}

/// Payload bytes sent, by path, each counted as it is handed over.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sent {
    pub eager: u64,
    pub staged: u64,
    pub direct: u64,
    pub attached: u64,
}

impl Sent {
    pub(crate) fn by_path(self) -> [u64; 4] {
        [self.eager, self.staged, self.direct, self.attached]
    }
}

enum Outbound {
    Done,
    AwaitsGrant(Grant),
    /// The peer either reads the block by cross-memory attach, or grants.
    Lent,
    Offered,
    Writing(Mover),
}

enum Inbound {
    Done,
    /// The payload is in the peer's header slot.
    Eager,
    AwaitsOffer,
    Reading(Mover),
    Borrowing(Borrowing),
    NeedsLane,
    /// The peer writes the user's buffer.
    Granted,
    /// The peer fills a ring, of which `drained` chunks have been copied out.
    Staged {
        lane: Lane,
        drained: usize,
    },
}

pub(crate) struct Pair {
    pub send: Block,
    pub recv: Block,
    /// The lengths of the user's blocks, which are not `send` and `recv` in a relayed call.
    pub stated: (usize, usize),
    /// This rank's header, until the peer's has come.
    unanswered: Option<Header>,
    outbound: Outbound,
    inbound: Inbound,
    /// The one that `inbound` has made, or will make.
    grant: Grant,
    lender: Lender,
    /// The bytes of `recv` that telemetry has heard of, from reads that were given up.
    reported: usize,
    /// Granted chunks in all earlier calls, which makes every chunk's signal a new value.
    chunks_written: u64,
    chunks_received: u64,
}

impl Pair {
    pub(crate) fn new() -> Self {
        Self {
            send: Block::EMPTY,
            recv: Block::EMPTY,
            stated: (0, 0),
            unanswered: None,
            outbound: Outbound::Done,
            inbound: Inbound::Done,
            grant: Grant::default(),
            lender: Lender::Unknown,
            reported: 0,
            chunks_written: 0,
            chunks_received: 0,
        }
    }

    pub(crate) fn awaits_header(&self) -> bool {
        self.unanswered.is_some()
    }

    /// What this rank's header says that it expects, while that is unanswered.
    pub(crate) fn expects(&self) -> Option<u64> {
        self.unanswered.map(Header::expects)
    }

    #[inline]
    pub(crate) fn has_received(&self) -> bool {
        self.unanswered.is_none() && matches!(self.inbound, Inbound::Done)
    }

    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.has_received() && matches!(self.outbound, Outbound::Done)
    }

    /// Sends the header.
    ///
    /// # Safety
    /// The blocks must be valid, here and in every later method, until the call ends.
    pub(crate) unsafe fn enter(&mut self, site: &mut Site<'_>) {
        let is_short = self.send.len().max(self.recv.len()) <= site.endpoint.eager_limit;
        let flags = if is_short { 0 } else { self.flags(site) };
        let notes = Notes {
            scheme: site.call.scheme,
            takes_less: site.call.takes_less,
            flags,
            ceiling: site.pacer.announcement,
        };
        let header = Header::new(self.stated.0, self.stated.1, notes);
        if self.send.len() <= site.endpoint.eager_limit {
            site.step_began(Direction::Put, self.send.len());
        }
        // SAFETY: the caller's promise.
        let (slot, eager) = unsafe { site.endpoint.write_header(header, self.send) };
        site.endpoint.publish(site.rail, slot, size_of::<Header>() + eager, site.endpoint.turn);
        if site.endpoint.is_mapped {
            site.step_ended(Direction::Put);
        }
        site.sent.eager += eager as u64;
        self.unanswered = Some(header);
    }

    /// Takes over a pair of short blocks, whose `header` has gone out.
    pub(crate) fn resume(&mut self, blocks: (Block, Block), header: Header) {
        (self.send, self.recv) = blocks;
        self.unanswered = Some(header);
    }

    /// Does what can be done now, and says whether that was anything.
    #[inline]
    pub(crate) unsafe fn advance(&mut self, site: &mut Site<'_>) -> Result<bool, Cause> {
        let mut changed = false;
        if let Some(ours) = self.unanswered {
            let theirs = site.endpoint.read_header((site.call.rank, ours), &mut self.recv)?;
            let Some(theirs) = theirs else { return Ok(false) };
            self.unanswered = None;
            if let Some(ceiling) = theirs.ceiling() {
                site.pacer.flow.heed(ceiling);
            }
            if self.send.len() > site.endpoint.eager_limit {
                self.open_outbound(site, ours, theirs);
            }
            if self.recv.len() > site.endpoint.eager_limit {
                self.open_inbound(site, ours, theirs);
            } else {
                self.inbound = Inbound::Eager;
            }
            changed = true;
        }
        if !self.is_done() {
            // SAFETY: the caller's promise.
            changed |= unsafe { self.receive(site)? | self.transmit(site)? };
        }
        Ok(changed)
    }

    pub(crate) fn mover(&mut self, direction: Direction) -> Option<&mut Mover> {
        match (direction, &mut self.outbound, &mut self.inbound) {
            (Direction::Put, Outbound::Writing(mover), _)
            | (Direction::Get, _, Inbound::Reading(mover)) => Some(mover),
            _ => None,
        }
    }

    /// A mover that has bytes left, and room for them.
    pub(crate) fn movable(&mut self, endpoint: &Endpoint) -> Option<&mut Mover> {
        match (&mut self.outbound, &mut self.inbound) {
            (Outbound::Writing(mover), _) if mover.can_move(endpoint) => Some(mover),
            (_, Inbound::Reading(mover)) if mover.can_move(endpoint) => Some(mover),
            _ => None,
        }
    }

    /// Whether the peer may yet touch memory that this rank has exposed to it.
    pub(crate) fn is_exposed(&self, endpoint: &Endpoint) -> bool {
        let last_chunk = match self.inbound {
            Inbound::Granted => Some(0),
            Inbound::Staged { lane, .. } => Some((self.recv.len() - 1) / lane.chunk_len),
            _ => None,
        };
        last_chunk.is_some_and(|chunk| !self.is_filled(endpoint, chunk))
            || matches!(self.outbound, Outbound::Offered)
                && !endpoint.incoming.shows(Slot::READ, endpoint.turn)
    }

    /// Whether all that the peer may touch is a ring of the library's.
    pub(crate) fn lends_only_a_ring(&self) -> bool {
        matches!(self.inbound, Inbound::Staged { .. })
            && !matches!(self.outbound, Outbound::Offered)
    }

    /// Gives the call up. Nothing of this pair may be in flight.
    pub(crate) fn abandon(&mut self, site: &Site<'_>) {
        for direction in [Direction::Put, Direction::Get] {
            if let Some(mover) = self.mover(direction) {
                mover.close(site);
            }
        }
        cma::revoke();
        (self.outbound, self.inbound) = (Outbound::Done, Inbound::Done);
    }

    /// What the header says of the ways that long blocks could take.
    fn flags(&self, site: &Site<'_>) -> u64 {
        // Reading wins within a machine, as the bytes land in the cache that will use them.
        let prefers_reads = match site.call.direction {
            Some(direction) => direction == Direction::Get,
            None => site.rail.interface.kind == Kind::Shm,
        };
        if !prefers_reads || site.call.placement == Placement::InPlace {
            return 0;
        }
        let offers = exposable(site.endpoint, &self.send, site.supplies, Side::Send);
        let reads = site.endpoint.is_mapped || site.supplies.exported_recv(&self.recv).is_some();
        let sending = match offers {
            Some(_) => Header::OFFERS,
            None if self.send.len() > site.endpoint.eager_limit && cma::lend(site, &self.send) => {
                Header::LENDS
            }
            None => 0,
        };
        sending | (Header::READS * u64::from(reads))
    }

    fn open_outbound(&mut self, site: &mut Site<'_>, ours: Header, theirs: Header) {
        self.outbound = if ours.has(Header::LENDS) {
            Outbound::Lent
        } else {
            Outbound::AwaitsGrant(Grant::default())
        };
        if ours.has(Header::OFFERS)
            && theirs.has(Header::READS)
            && let Some(place) = exposable(site.endpoint, &self.send, site.supplies, Side::Send)
        {
            site.endpoint.expose_block(site.rail, Slot::OFFER, &self.send, place);
            site.step_began(Direction::Put, self.send.len());
            self.outbound = Outbound::Offered;
        }
    }

    fn open_inbound(&mut self, site: &mut Site<'_>, ours: Header, theirs: Header) {
        let reads = ours.has(Header::READS);
        self.grant = Grant::default();
        let direct = exposable(site.endpoint, &self.recv, site.supplies, Side::Recv)
            .filter(|_| site.call.placement == Placement::Separate);
        self.inbound = match direct {
            _ if reads && theirs.has(Header::OFFERS) => Inbound::AwaitsOffer,
            Some(place) => {
                site.endpoint.expose_block(site.rail, Slot::GRANT, &self.recv, place);
                site.step_began(Direction::Get, self.recv.len());
                Inbound::Granted
            }
            None if reads && theirs.has(Header::LENDS) => {
                self.lender.borrow(site, &self.recv).map_or(Inbound::NeedsLane, Inbound::Borrowing)
            }
            None => Inbound::NeedsLane,
        };
    }

    unsafe fn transmit(&mut self, site: &mut Site<'_>) -> Result<bool, Cause> {
        match &mut self.outbound {
            Outbound::Done => return Ok(false),
            Outbound::Lent if site.endpoint.incoming.shows(Slot::READ, site.endpoint.turn) => {
                site.step_began(Direction::Put, self.send.len());
                site.step_ended(Direction::Put);
                site.sent.attached += self.send.len() as u64;
                self.outbound = Outbound::Done;
            }
            Outbound::Lent => return self.take_up(site, Grant::default()),
            &mut Outbound::AwaitsGrant(grant) => return self.take_up(site, grant),
            Outbound::Offered => {
                let shows = |slot| site.endpoint.incoming.shows(slot, site.endpoint.turn);
                if shows(Slot::READ) {
                    site.sent.direct += self.send.len() as u64;
                    self.outbound = Outbound::Done;
                } else if shows(Slot::GRANT) {
                    self.outbound = Outbound::AwaitsGrant(Grant::default());
                } else {
                    return Ok(false);
                }
                site.step_ended(Direction::Put);
            }
            Outbound::Writing(mover) => {
                // SAFETY: the caller's promise.
                let changed = unsafe { mover.advance(site) };
                if !mover.is_finished() {
                    return Ok(changed);
                }
                mover.close(site);
                self.outbound = Outbound::Done;
            }
        }
        Ok(true)
    }

    /// Starts to write through `grant` if that has come, or refuses it.
    fn take_up(&mut self, site: &mut Site<'_>, grant: Grant) -> Result<bool, Cause> {
        let (turn, first_signal) = (site.endpoint.turn, self.chunks_written + 1);
        match Mover::start(site, (Direction::Put, grant.signal(turn)), self.send, first_signal) {
            Ok(None) => return Ok(false),
            Ok(Some(mover)) => {
                self.chunks_written += mover.chunks_in_all();
                self.outbound = Outbound::Writing(mover);
            }
            Err(transport::Error::System { .. }) if site.endpoint.is_mapped => {
                site.endpoint.publish(site.rail, Slot::filled(0), 0, grant.refusal(turn));
                self.outbound = Outbound::AwaitsGrant(grant.next());
            }
            Err(cause) => return Err(cause.into()),
        }
        Ok(true)
    }

    fn is_refused(&self, endpoint: &Endpoint) -> bool {
        endpoint.is_mapped
            && endpoint.incoming.shows(Slot::filled(0), self.grant.refusal(endpoint.turn))
    }

    fn grant_ring(&mut self, site: &mut Site<'_>, lane: Lane) {
        let (start, export) = ring(site.endpoint, site.rail, site.supplies, lane);
        let (window, key) = (Window::ring(start, lane.chunk_len, lane.chunks), export.key);
        let signal = self.grant.signal(site.endpoint.turn);
        site.endpoint.expose(site.rail, (Slot::GRANT, signal), window, &key);
        self.inbound = Inbound::Staged { lane, drained: 0 };
    }

    unsafe fn receive(&mut self, site: &mut Site<'_>) -> Result<bool, Cause> {
        match &mut self.inbound {
            Inbound::Done => return Ok(false),
            Inbound::Eager => {
                // In place, a longer block may still have to leave.
                if site.call.placement == Placement::InPlace
                    && !matches!(self.outbound, Outbound::Done)
                {
                    return Ok(false);
                }
                site.step_began(Direction::Get, self.recv.len());
                // SAFETY: `recv` is valid until the call ends, and is within the limit.
                unsafe { site.endpoint.read_payload(&self.recv) };
                site.step_ended(Direction::Get);
                self.inbound = Inbound::Done;
            }
            Inbound::AwaitsOffer => {
                let turn = site.endpoint.turn;
                self.inbound = match Mover::start(site, (Direction::Get, turn), self.recv, turn) {
                    Ok(None) => return Ok(false),
                    Ok(Some(mover)) => Inbound::Reading(mover),
                    Err(transport::Error::System { .. }) if site.endpoint.is_mapped => {
                        Inbound::NeedsLane
                    }
                    Err(cause) => return Err(cause.into()),
                };
            }
            Inbound::Reading(mover) => {
                // SAFETY: the caller's promise.
                let changed = unsafe { mover.advance(site) };
                if !mover.is_finished() {
                    return Ok(changed);
                }
                mover.close(site);
                self.inbound = Inbound::Done;
            }
            Inbound::Borrowing(borrowing) => {
                // SAFETY: the caller's promise.
                match unsafe { self.lender.read(site, &self.recv, borrowing) } {
                    Reading::Unfinished => {}
                    Reading::Finished => self.inbound = Inbound::Done,
                    Reading::Declined(begun) => {
                        (self.reported, self.inbound) = (begun, Inbound::NeedsLane)
                    }
                }
            }
            Inbound::NeedsLane if !site.supplies.has_staging() => {
                self.grant_ring(site, Lane::in_slot(site.endpoint.limits.relayed));
            }
            Inbound::NeedsLane => {
                let Some(lane) = site.supplies.take_lane(site.index) else { return Ok(false) };
                // SAFETY: the caller's promise.
                let origin = unsafe { self.recv.origin() };
                let lane = if site.endpoint.is_mapped { lane.in_step_with(origin) } else { lane };
                self.grant_ring(site, lane);
            }
            Inbound::Granted => {
                if self.is_filled(site.endpoint, 0) {
                    self.chunks_received += 1;
                    self.inbound = Inbound::Done;
                } else if self.is_refused(site.endpoint) {
                    (self.grant, self.reported) = (self.grant.next(), self.recv.len());
                    self.inbound = Inbound::NeedsLane;
                } else {
                    return Ok(false);
                }
                site.step_ended(Direction::Get);
            }
            &mut Inbound::Staged { lane, drained } => {
                if drained == 0 && self.is_refused(site.endpoint) {
                    site.supplies.free_lane(lane);
                    self.grant = self.grant.next();
                    self.grant_ring(site, Lane::in_slot(site.endpoint.limits.relayed));
                    return Ok(true);
                }
                // SAFETY: the caller's promise.
                return Ok(unsafe { self.drain(site, lane, drained) });
            }
        }
        Ok(true)
    }

    /// Copies `chunk` out of the ring, if it is there and its place is free.
    unsafe fn drain(&mut self, site: &mut Site<'_>, lane: Lane, chunk: usize) -> bool {
        let start = chunk * lane.chunk_len;
        let end = self.recv.len().min(start + lane.chunk_len);
        let is_unsent = site.call.placement == Placement::InPlace
            && match &self.outbound {
                Outbound::Done => false,
                Outbound::Writing(mover) => mover.moved < end,
                Outbound::AwaitsGrant(_) | Outbound::Lent | Outbound::Offered => true,
            };
        if is_unsent || !self.is_filled(site.endpoint, chunk) {
            return false;
        }
        let (from, _) = ring(site.endpoint, site.rail, site.supplies, lane);
        let from = from.wrapping_add(chunk % lane.chunks * lane.chunk_len);
        site.step_began(Direction::Get, end - self.reported.clamp(start, end));
        let began = site.supplies.heat.start(&self.recv);
        // SAFETY: the caller's promise; the peer leaves the chunk alone until it is freed.
        unsafe { self.recv.unpack(start..end, from, site.call.stores) };
        site.supplies.heat.stop(began, Leg::Drain, end - start);
        site.step_ended(Direction::Get);

        self.inbound = Inbound::Staged { lane, drained: chunk + 1 };
        if end == self.recv.len() {
            self.chunks_received += chunk as u64 + 1;
            self.reported = 0;
            site.supplies.free_lane(lane);
            self.inbound = Inbound::Done;
        } else if (chunk + lane.chunks) * lane.chunk_len < self.recv.len() {
            site.endpoint.publish(site.rail, Slot::freed(chunk), 0, self.signal_of(chunk));
        }
        true
    }

    fn signal_of(&self, chunk: usize) -> u64 {
        self.chunks_received + 1 + chunk as u64
    }

    fn is_filled(&self, endpoint: &Endpoint, chunk: usize) -> bool {
        endpoint.incoming.shows(Slot::filled(chunk), self.signal_of(chunk))
    }
}

#[derive(Clone, Copy)]
enum Side {
    Send,
    Recv,
}

/// The start of a lane, and the export that holds it.
fn ring<'a>(
    endpoint: &Endpoint,
    rail: &'a Rail,
    supplies: &'a Supplies,
    lane: Lane,
) -> (*mut u8, &'a MemoryHandle) {
    match lane.is_in_slot() {
        true => (endpoint.payload_room(endpoint.incoming), rail.mailbox.export()),
        false => supplies.staged(lane.offset),
    }
}

/// The start and key of a user's block, if the peer can reach it directly.
fn exposable<'a>(
    endpoint: &'a Endpoint,
    block: &Block,
    supplies: &'a Supplies,
    side: Side,
) -> Option<(*mut u8, &'a Key)> {
    let (start, export) = match side {
        _ if endpoint.is_mapped => return in_heap(&endpoint.heap, block),
        Side::Send => supplies.exported_send(block)?,
        Side::Recv => supplies.exported_recv(block)?,
    };
    Some((start, &export.key))
}
