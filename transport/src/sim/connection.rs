//! Delivers one rank's messages to another, once each and in order, whatever the fabric drops.
//!
//! One value holds both the sender's and the receiver's side.

use std::collections::VecDeque;

use super::event_queue::{MILLISECOND, Picos, picos};
use super::fabric::Fabric;
use super::model::Recovery;
use super::packet::{Alarm, Body, Ends, Packet};
use super::window::{Expiry, Window};

/// The frames that Linux lets one socket have in a device's queue.
const TCP_DEPTH: u8 = 3;
/// An RDMA adapter takes one frame from each busy connection in turn.
const RDMA_DEPTH: u8 = 1;

/// The layer above's name for a message.
pub(super) type MessageId = u32;

/// Which end of a message's journey the layer above is told of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Receipt {
    Arrival,
    ArrivalAndAck,
}

#[derive(Clone, Copy)]
struct Frame {
    len: u32,
    /// Set in the last frame of a message.
    ends: Option<(MessageId, Receipt)>,
    is_first: bool,
    has_left: bool,
    has_arrived: bool,
}

#[derive(Default)]
pub(super) struct Connection {
    /// From `acked` on.
    frames: VecDeque<Frame>,
    acked: u32,
    received: u32,
    next: u32,
    in_adapter: u8,
    /// Only where packets can be lost.
    repair: Option<Box<Repair>>,
}

#[derive(Default)]
struct Repair {
    /// TCP has one, go-back-N none.
    window: Option<Window>,
    in_flight: VecDeque<Transmission>,
    lost: VecDeque<u32>,
    serial: u32,
    last_activity: Picos,
    /// A timer runs only after a drop, which saves an event for each frame.
    timer: Option<Picos>,
    /// A go-back-N receiver reports each gap once.
    has_reported_gap: bool,
}

#[derive(Clone, Copy)]
struct Transmission {
    sequence: u32,
    serial: u32,
    at: Picos,
}

impl Connection {
    pub(super) fn write(
        &mut self,
        ends: Ends,
        len: usize,
        message: (MessageId, Receipt),
        fabric: &mut Fabric,
    ) {
        let (most, recovery) = (fabric.model().frame(), fabric.model().recovery);
        if recovery != Recovery::Pause && self.repair.is_none() {
            let window = (recovery == Recovery::Tcp).then(Window::new);
            self.repair = Some(Box::new(Repair { window, ..Repair::default() }));
        }
        let count = len.div_ceil(most).max(1);
        self.frames.extend((0..count).map(|nth| Frame {
            len: most.min(len - nth * most) as u32,
            ends: (nth + 1 == count).then_some(message),
            is_first: nth == 0,
            has_left: false,
            has_arrived: false,
        }));
        self.pump(ends, fabric);
    }

    pub(super) fn on_left(&mut self, ends: Ends, fabric: &mut Fabric) {
        self.in_adapter -= 1;
        self.pump(ends, fabric);
    }

    /// Whether the receiver needs this frame next.
    pub(super) fn awaits(&self, sequence: u32) -> bool {
        sequence == self.received
    }

    /// Appends the messages that are now whole.
    pub(super) fn on_data(
        &mut self,
        (from, to): Ends,
        (sequence, serial): (u32, u32),
        fabric: &mut Fabric,
        arrived: &mut Vec<MessageId>,
    ) {
        let is_tcp = fabric.model().recovery == Recovery::Tcp;
        let mut answers = is_tcp || sequence < self.received;
        if sequence == self.received || is_tcp && sequence > self.received {
            self.frames[(sequence - self.acked) as usize].has_arrived = true;
        }
        if let Some(repair) = self.repair.as_mut().filter(|_| sequence >= self.received) {
            let is_gap = sequence > self.received;
            answers |= is_gap && !repair.has_reported_gap;
            repair.has_reported_gap = is_gap;
        }
        while let Some(frame) = self.frames.get((self.received - self.acked) as usize)
            && frame.has_arrived
        {
            self.received += 1;
            answers |= frame.ends.is_some();
            arrived.extend(frame.ends.map(|(message, _)| message));
        }
        if answers {
            let body = Body::Ack { received: self.received, serial };
            let bytes = fabric.model().packet_header as u32;
            fabric.send(Packet { from: to, to: from, bytes, body });
        }
    }

    /// Appends the messages whose senders wanted to know that they have arrived.
    pub(super) fn on_ack(
        &mut self,
        ends: Ends,
        (received, serial): (u32, u32),
        fabric: &mut Fabric,
        acknowledged: &mut Vec<MessageId>,
    ) {
        while self.acked < received {
            self.acked += 1;
            let frame = self.frames.pop_front();
            if let Some(Frame { ends: Some((message, Receipt::ArrivalAndAck)), .. }) = frame {
                acknowledged.push(message);
            }
        }
        self.next = self.next.max(self.acked);
        let Some(repair) = &mut self.repair else { return };
        let now = fabric.now();
        repair.last_activity = now;
        // Paths keep order, so whatever was sent before `serial` has arrived or never will.
        while let Some(&sent) = repair.in_flight.front().filter(|sent| sent.serial <= serial) {
            let in_flight = repair.in_flight.len();
            repair.in_flight.pop_front();
            let place = sent.sequence.checked_sub(self.acked);
            let is_missing = place.is_some_and(|place| !self.frames[place as usize].has_arrived);
            match &mut repair.window {
                Some(window) if is_missing => {
                    window.on_loss(sent.sequence, self.next, now);
                    repair.lost.push_back(sent.sequence);
                }
                Some(window) => window.on_ack(in_flight, now - sent.at, now),
                None if is_missing => {
                    repair.in_flight.clear();
                    self.next = self.acked;
                }
                None => {}
            }
        }
        self.pump(ends, fabric);
        if self.repair.as_ref().is_some_and(|repair| repair.timer.is_some()) {
            self.watch(ends, fabric);
        }
    }

    /// Makes sure that the timer fires by the deadline, while anything is unacknowledged.
    pub(super) fn watch(&mut self, ends: Ends, fabric: &mut Fabric) {
        let Some(repair) = self.repair.as_mut().filter(|_| !self.frames.is_empty()) else { return };
        let (deadline, _) = repair.deadline(self.acked, fabric);
        let deadline = deadline.max(fabric.now());
        if repair.timer.is_none_or(|timer| deadline < timer) {
            repair.timer = Some(deadline);
            fabric.alarm(deadline, Alarm::Resend(ends));
        }
    }

    pub(super) fn on_timer(&mut self, ends: Ends, fabric: &mut Fabric) {
        let now = fabric.now();
        let Some(repair) = self.repair.as_mut().filter(|repair| repair.timer == Some(now)) else {
            return;
        };
        repair.timer = None;
        let (deadline, expiry) = repair.deadline(self.acked, fabric);
        if deadline <= now && !self.frames.is_empty() {
            // Real timers are coarse, and senders that share a loss must not stay in step.
            repair.last_activity = now + fabric.random.up_to(MILLISECOND);
            match (&mut repair.window, expiry) {
                (Some(window), Expiry::Probe) => {
                    window.on_probe();
                    self.transmit(ends, self.next.max(self.acked + 1) - 1, fabric);
                }
                (Some(window), Expiry::Timeout) => {
                    window.on_timeout(self.acked, self.next, now);
                    repair.in_flight.clear();
                    let missing = |&sequence: &u32| {
                        let place = (sequence - self.acked) as usize;
                        place == 0 || !self.frames[place].has_arrived
                    };
                    repair.lost = (self.acked..self.next).filter(missing).collect();
                }
                (None, _) => {
                    repair.in_flight.clear();
                    self.next = self.acked;
                }
            }
            self.pump(ends, fabric);
        }
        self.watch(ends, fabric);
    }

    fn pump(&mut self, ends: Ends, fabric: &mut Fabric) {
        let depth = if fabric.model().recovery == Recovery::Tcp { TCP_DEPTH } else { RDMA_DEPTH };
        while self.in_adapter < depth && self.repair.as_deref().is_none_or(Repair::has_room) {
            match self.repair.as_mut().and_then(|repair| repair.lost.pop_front()) {
                Some(sequence) if sequence < self.acked => {}
                Some(sequence) => self.transmit(ends, sequence, fabric),
                None if ((self.next - self.acked) as usize) < self.frames.len() => {
                    self.transmit(ends, self.next, fabric);
                }
                None => break,
            }
        }
    }

    fn transmit(&mut self, (from, to): Ends, sequence: u32, fabric: &mut Fabric) {
        let frame = &mut self.frames[(sequence - self.acked) as usize];
        if std::mem::replace(&mut frame.has_left, true) {
            let node = fabric.model().node_of(from as usize);
            fabric.resends[node] += 1;
        }
        let frame = *frame;
        let serial = self.repair.as_mut().map_or(0, |repair| {
            let at = fabric.now();
            repair.serial += 1;
            repair.last_activity = repair.last_activity.max(at);
            repair.in_flight.push_back(Transmission { sequence, serial: repair.serial, at });
            repair.serial
        });
        let header = if frame.is_first { fabric.model().operation_header } else { 0 };
        let bytes = (fabric.model().on_the_wire(frame.len as usize) + header) as u32;
        self.next = self.next.max(sequence + 1);
        self.in_adapter += 1;
        let body = Body::Data { sequence, serial, starts_operation: frame.is_first };
        fabric.send(Packet { from, to, bytes, body });
    }
}

impl Repair {
    fn has_room(&self) -> bool {
        self.window.as_ref().is_none_or(|window| window.allows(self.in_flight.len()))
    }

    fn deadline(&self, acked: u32, fabric: &Fabric) -> (Picos, Expiry) {
        let (timeout, expiry) = match &self.window {
            Some(window) => window.timeout(acked, self.in_flight.len()),
            None => (picos(fabric.model().timeout), Expiry::Timeout),
        };
        (self.last_activity + timeout, expiry)
    }
}
