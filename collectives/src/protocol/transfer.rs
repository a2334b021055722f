//! Moves one block through a window that the peer has exposed, in either direction.

use std::ops::Range;

use sidestep_transport::flow::{Nanos, Turn};
use sidestep_transport::{self as transport, Await, Direction, Payload, RemoteId};

use super::endpoint::Endpoint;
use super::mailbox::{MAX_CHUNKS, Slot, Window};
use super::pair::{Sent, Site};
use super::rail::Purpose;
use crate::args::{Block, PlacedGrid, Stores};
use crate::select::cma::Leg;

/// The most that is copied for one peer before the others get a look.
pub(crate) const LONGEST_COPY: usize = 256 << 10;

#[derive(Clone, Copy)]
enum Reach {
    Mapped(Mapped),
    Imported(RemoteId),
}

#[derive(Clone, Copy)]
enum Mapped {
    Chunks(usize),
    Grid(PlacedGrid),
}

pub(crate) struct Mover {
    direction: Direction,
    block: Block,
    window: Window,
    reach: Reach,
    /// The signal that ends chunk 0. Each later chunk's is one more.
    first_signal: u64,
    /// The bytes copied or posted. In place, those of the block that may be overwritten.
    pub moved: usize,
    /// Segments and probes that have not completed.
    pub in_flight: usize,
    has_signalled_end: bool,
}

impl Mover {
    /// Starts on the peer's grant (to put) or offer (to get), if its `signal` has come.
    pub(crate) fn start(
        site: &mut Site<'_>,
        (direction, signal): (Direction, u64),
        block: Block,
        first_signal: u64,
    ) -> transport::Result<Option<Self>> {
        let slot = match direction {
            Direction::Put => Slot::GRANT,
            Direction::Get => Slot::OFFER,
        };
        let Some(window) = site.endpoint.incoming.read::<Window>(slot, signal) else {
            return Ok(None);
        };
        if window.chunk_len == 0 || !(1..=MAX_CHUNKS).contains(&(window.chunks as usize)) {
            return Err(transport::Error::Malformed("window"));
        }
        let reach = if site.endpoint.is_mapped && window.has_grid != 0 {
            Reach::Mapped(Mapped::Grid(site.endpoint.map_grid(slot, &window, block.len())?))
        } else if site.endpoint.is_mapped {
            Reach::Mapped(Mapped::Chunks(site.endpoint.map(slot, &window)?.expose_provenance()))
        } else {
            Reach::Imported(site.endpoint.import(slot, &window)?.id)
        };
        Ok(Some(Self {
            direction,
            block,
            window,
            reach,
            first_signal,
            moved: 0,
            in_flight: 0,
            has_signalled_end: false,
        }))
    }

    pub(crate) fn chunks_in_all(&self) -> u64 {
        (self.block.len() as u64).div_ceil(self.window.chunk_len)
    }

    fn is_staged(&self) -> bool {
        self.window.is_staged != 0
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.has_signalled_end && self.in_flight == 0
    }

    /// Whether there are bytes left, and room for them.
    pub(crate) fn can_move(&self, endpoint: &Endpoint) -> bool {
        let reused = self.chunk().checked_sub(self.window.chunks as usize);
        self.moved < self.block.len()
            && reused.is_none_or(|chunk| {
                endpoint.incoming.shows(Slot::freed(chunk), self.first_signal + chunk as u64)
            })
    }

    /// Copies a piece, or asks flow control for a turn. Says whether anything changed.
    ///
    /// # Safety
    /// The block must be valid.
    pub(crate) unsafe fn advance(&mut self, site: &mut Site<'_>) -> bool {
        if !self.can_move(site.endpoint) {
            return self.signal_end_if_due(site);
        }
        let Reach::Mapped(window) = self.reach else {
            site.pacer.ready(site.index);
            return false;
        };
        let (chunk, (range, offset)) = (self.chunk(), self.take(LONGEST_COPY, site.sent));
        let at = |start: usize| std::ptr::with_exposed_provenance_mut(start + offset);
        let (len, stores) = (range.len(), site.call.stores);
        site.step_began(self.direction, len);
        let began = site.supplies.heat.start(&self.block).filter(|_| self.is_staged());
        // SAFETY: the window is mapped, and this chunk of it is ours until it is signalled.
        unsafe {
            match (self.direction, window) {
                (Direction::Put, Mapped::Chunks(start)) if self.is_staged() => site
                    .endpoint
                    .ring_filler
                    .fill(len, |how| self.block.pack(range, at(start), how)),
                (Direction::Put, Mapped::Chunks(start)) => {
                    self.block.pack(range, at(start), stores)
                }
                (Direction::Get, Mapped::Chunks(start)) => {
                    self.block.unpack(range, at(start), stores)
                }
                (Direction::Put, Mapped::Grid(to)) => self.block.copy_to_grid(&to, range, stores),
                (Direction::Get, Mapped::Grid(from)) => {
                    self.block.copy_from_grid(&from, range, stores)
                }
            }
        }
        site.supplies.heat.stop(began, Leg::Fill, len);
        if self.is_past(chunk) {
            let (slot, value) = self.signal_for(chunk);
            site.endpoint.publish(site.rail, slot, 0, value);
        }
        site.step_ended(self.direction);
        true
    }

    /// Posts the next segment over a network. Says whether there was a buffer for it.
    ///
    /// # Safety
    /// The block must be valid until the segment completes, and [`can_move`](Self::can_move) hold.
    pub(crate) unsafe fn post_segment(
        &mut self,
        site: &mut Site<'_>,
        turn: Turn,
        now: Nanos,
    ) -> bool {
        let Reach::Imported(remote) = self.reach else { return false };
        let (direction, chunk, limits) = (self.direction, self.chunk(), site.rail.interface.limits);
        let most = turn.most.min(limits.largest_payload);
        let exported = match direction {
            Direction::Put => site.supplies.exported_send(&self.block),
            Direction::Get => site.supplies.exported_recv(&self.block),
        };
        let (local_address, local, (range, offset), bounce) = match exported {
            Some((start, export)) => {
                (start.wrapping_add(self.moved), export.id, self.take(most, site.sent), None)
            }
            // Only puts come here: a rank reads only into memory that it has exported.
            None => {
                let ((start, export), room, bounce) = match site.supplies.take_bounce() {
                    Some((bounce, room)) => (site.supplies.staged(bounce), room, Some(bounce)),
                    None if site.supplies.has_staging() || self.in_flight > 0 => return false,
                    // This rank's copy of the header slot has room for one segment at a time.
                    None => {
                        let start = site.endpoint.payload_room(site.endpoint.outgoing);
                        ((start, site.rail.mailbox.export()), site.endpoint.limits.relayed, None)
                    }
                };
                let (range, offset) = self.take(most.min(room), site.sent);
                // SAFETY: the caller's promise, and the buffer has room.
                unsafe { self.block.pack(range.clone(), start, Stores::Cached) };
                (start, export.id, (range, offset), bounce)
            }
        };
        let remote_address = self.window.address + offset as u64;
        let len = range.len();
        let payload = Payload { direction, local, local_address, remote, remote_address, len };

        if site.pacer.take_probe() {
            self.probe(site);
        }
        let completion = if site.pacer.is_paced() { Await::Remote } else { Await::Local };
        // The last signal lets the peer leave. If acknowledging takes its CPU, hold that signal
        // back until it has acknowledged everything.
        let may_leave = completion == Await::Local || limits.passive_target;
        let carries_signal = direction == Direction::Put
            && self.is_past(chunk)
            && (self.moved < self.block.len() || may_leave);
        let signal = carries_signal.then(|| {
            let (slot, value) = self.signal_for(chunk);
            site.endpoint.signal(slot, value)
        });
        let segment = site.pacer.sent(turn, len, now);
        site.paced_step_began(direction, len);
        self.in_flight += 1;
        let purpose = Purpose::Segment { direction, segment, sent_at: now, bounce };
        // SAFETY: the ranges lie in the export and in the window, which last until the call ends.
        unsafe { site.rail.post(site.endpoint, purpose, Some(payload), signal, completion) };
        true
    }

    /// Times an empty operation, which holds back the last signal as a segment does.
    pub(crate) fn probe(&mut self, site: &mut Site<'_>) {
        self.in_flight += 1;
        let sent_at = site.context.now();
        site.rail.probe(site.endpoint, Purpose::Probe { direction: self.direction, sent_at });
        site.pacer.flow.posted_probe(site.context.now() - sent_at);
    }

    /// Ends the import. Nothing of this mover may be in flight.
    pub(crate) fn close(&self, site: &Site<'_>) {
        if let Reach::Imported(remote) = self.reach {
            site.rail.interface.unimport(remote);
        }
    }

    pub(crate) fn signal_end_if_due(&mut self, site: &mut Site<'_>) -> bool {
        let is_due =
            self.moved == self.block.len() && self.in_flight == 0 && !self.has_signalled_end;
        if is_due {
            let (slot, value) = self.signal_for(self.chunks_in_all() as usize - 1);
            site.endpoint.publish(site.rail, slot, 0, value);
        }
        is_due
    }

    fn chunk(&self) -> usize {
        self.moved / self.window.chunk_len as usize
    }

    fn is_past(&self, chunk: usize) -> bool {
        self.moved == self.block.len() || self.chunk() > chunk
    }

    /// The next positions to move, within one chunk, and their offset in the window.
    fn take(&mut self, most: usize, sent: &mut Sent) -> (Range<usize>, usize) {
        let chunk_len = self.window.chunk_len as usize;
        let (start, within) = (self.moved, self.moved % chunk_len);
        let offset = self.chunk() % self.window.chunks as usize * chunk_len + within;
        let left = (chunk_len - within).min(self.block.len() - start);
        // Equal pieces of whole lines, so that no runt pays for a round trip of its own.
        self.moved += left.div_ceil(left.div_ceil(most)).next_multiple_of(64).min(most).min(left);
        if self.direction == Direction::Put {
            let path = if self.is_staged() { &mut sent.staged } else { &mut sent.direct };
            *path += (self.moved - start) as u64;
        }
        (start..self.moved, offset)
    }

    /// The signal that says `chunk` is done, which the caller now sends.
    fn signal_for(&mut self, chunk: usize) -> (Slot, u64) {
        self.has_signalled_end = self.moved == self.block.len();
        let slot = match self.direction {
            Direction::Put => Slot::filled(chunk),
            Direction::Get => Slot::READ,
        };
        (slot, self.first_signal + chunk as u64)
    }
}
