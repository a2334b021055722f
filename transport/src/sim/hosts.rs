//! The ranks' side of the network: operations become messages, land, and complete.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr;

use slab::Slab;

use super::connection::{Connection, MessageId, Receipt};
use super::event_queue::{Picos, picos};
use super::fabric::{Fabric, News};
use super::host::{Host, LinkEnd, Op, Stage, Transfer};
use super::memory::{Location, Misuse, Owner};
use super::model::{Model, Target};
use super::packet::{Alarm, Body, Ends, Name, Packet, Via};
use crate::{Access, Await, Completion, Direction, Error};

/// The survivors learn of a death in this many groups, each at a time of its own.
const DETECTION_GROUPS: u32 = 4;

/// Why the clock has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// This rank listens, and has something to look at.
    News(usize),
    /// The alarm with this tag is due.
    Alarm(u64),
}

/// Bytes that have reached a rank's [`UserMemory`].
#[derive(Clone, Debug)]
pub struct Landing {
    pub sender: usize,
    pub receiver: usize,
    /// Where they began, if that was in the sender's own [`UserMemory`].
    pub source: Option<usize>,
    pub addresses: Range<usize>,
}

pub(super) struct Hosts {
    pub fabric: Fabric,
    pub hosts: Vec<Host>,
    ops: Slab<Op>,
    /// Those through shared memory, the oldest first.
    within_nodes: VecDeque<Op>,
    pub landings: Vec<Landing>,
    pub misuse: Option<Misuse>,
    pub last_arrival: Picos,
    /// Until then operations complete at once, so that forming a team costs no events.
    pub has_started: bool,
    connections: Vec<Connection>,
    scratch: Vec<MessageId>,
}

impl Hosts {
    pub(super) fn new(model: Model, seed: u64) -> Self {
        let host = |_| Host { links: vec![LinkEnd::default(); model.ranks], ..Host::default() };
        Self {
            hosts: (0..model.ranks).map(host).collect(),
            connections: (0..model.ranks * model.ranks).map(|_| Connection::default()).collect(),
            fabric: Fabric::new(model, seed),
            ops: Slab::new(),
            within_nodes: VecDeque::new(),
            landings: Vec::new(),
            misuse: None,
            last_arrival: 0,
            has_started: false,
            scratch: Vec::new(),
        }
    }

    /// Runs until a rank or the driver has something to do.
    pub(super) fn next(&mut self) -> Option<Event> {
        loop {
            match self.fabric.next()? {
                News::Left(packet) => self.on(ends_of(&packet), Connection::on_left),
                News::Dropped(packet) => self.on(ends_of(&packet), Connection::watch),
                News::Arrived(packet) => self.on_packet(packet),
                News::Alarm(Alarm::Resend(ends)) => self.on(ends, Connection::on_timer),
                News::Alarm(Alarm::Issue(rank)) => self.issue_next(rank),
                News::Alarm(Alarm::CrossedNode) => self.on_crossed_node(),
                News::Alarm(Alarm::Complete(name)) => self.report(name, Ok(())),
                News::Alarm(Alarm::Detect { dead, group }) => self.detect(dead, group),
                News::Alarm(Alarm::Driver(tag)) => return Some(Event::Alarm(tag)),
                News::Alarm(Alarm::Wake(rank)) => {
                    let host = &mut self.hosts[rank as usize];
                    if host.processor.busy_until > self.fabric.now() {
                        self.fabric.alarm(host.processor.busy_until, Alarm::Wake(rank));
                        continue;
                    }
                    host.is_waking = false;
                    if host.is_listening {
                        return Some(Event::News(rank as usize));
                    }
                }
            }
        }
    }

    /// How many operations are under way.
    pub(super) fn under_way(&self) -> usize {
        let backlogs = self.hosts.iter().map(|host| host.processor.backlog.len());
        self.ops.len() + self.within_nodes.len() + backlogs.sum::<usize>()
    }

    /// Keeps `rank` busy for `time` longer, and says until when.
    pub(super) fn occupy(&mut self, rank: usize, time: Picos) -> Picos {
        let processor = &mut self.hosts[rank].processor;
        processor.busy_until = processor.busy_until.max(self.fabric.now()) + time;
        processor.busy_until
    }

    pub(super) fn post(&mut self, op: Op) {
        if !self.has_started {
            return self.issue(op);
        }
        let rank = op.ends.0;
        let node = self.fabric.model().node;
        let work = match op.via {
            Via::Memory => node.copying(1, op.transfer.map_or(0, |it| it.len as u64)),
            Via::Adapter => picos(node.post_time) + node.copying(0, op.message_len()),
        };
        let due = self.occupy(rank as usize, work);
        let backlog = &mut self.hosts[rank as usize].processor.backlog;
        if backlog.is_empty() {
            if due == self.fabric.now() {
                return self.issue(op);
            }
            self.fabric.alarm(due, Alarm::Issue(rank));
        }
        backlog.push_back((due, op));
    }

    /// Sends the oldest operation in the backlog of `rank` on its way.
    fn issue_next(&mut self, rank: u32) {
        let backlog = &mut self.hosts[rank as usize].processor.backlog;
        let Some((_, op)) = backlog.pop_front() else { return };
        if let Some(&(due, _)) = backlog.front() {
            self.fabric.alarm(due, Alarm::Issue(rank));
        }
        self.issue(op);
    }

    /// Ends the oldest operation between two ranks of one node.
    fn on_crossed_node(&mut self) {
        let Some(op) = self.within_nodes.pop_front() else { return };
        let (rank, peer) = op.ends;
        if self.hosts[rank as usize].is_dead {
            return;
        }
        if self.hosts[peer as usize].is_dead {
            self.hosts[rank as usize].lost.push(peer);
            return self.report(op.name(), Err(loss()));
        }
        self.last_arrival = self.fabric.now();
        self.land(&op);
        self.wake(peer);
        self.complete(op.name());
    }

    /// What it takes to notice the signal of `op`, and to copy its message out.
    fn noticing(&self, op: &Op) -> Picos {
        let node = self.fabric.model().node;
        picos(node.notice_time) + node.copying(0, op.message_len())
    }

    fn issue(&mut self, mut op: Op) {
        let Op { ends: ends @ (rank, peer), via, token, transfer, .. } = op;
        if self.hosts[rank as usize].lost.contains(&peer) {
            return self.report(op.name(), Err(loss()));
        }
        if !self.has_started {
            self.land(&op);
            let completed = &mut self.hosts[rank as usize].completed[via as usize];
            return completed.push(Completion { token, result: Ok(()) });
        }
        if via == Via::Memory {
            self.within_nodes.push_back(op);
            return self.fabric.alarm_within_node(Alarm::CrossedNode);
        }
        let put = transfer.filter(|transfer| transfer.direction == Direction::Put);
        if self.fabric.model().quirks.reorders && !self.hosts[peer as usize].is_dead {
            self.overtake(&mut op);
        }
        let receipt = match self.fabric.model().target {
            _ if op.is_get() => Receipt::Arrival,
            Target::Adapter => Receipt::ArrivalAndAck,
            Target::Cpu => {
                if op.awaits == Await::Local {
                    op.stage = self.buffer(rank, op.transfer);
                    self.complete(op.name());
                }
                Receipt::Arrival
            }
        };
        let len = put.map_or(0, |put| put.len) + op.signal.map_or(0, |_| size_of::<u64>());
        let message = (self.ops.insert(op) as MessageId, receipt);
        self.on(ends, |connection, ends, fabric| connection.write(ends, len, message, fabric));
    }

    /// Lands the start or the end of a transfer now, and leaves the rest for when it arrives.
    fn overtake(&mut self, op: &mut Op) {
        let Some(whole) = op.transfer else { return };
        let random = &mut self.fabric.random;
        let cut = if random.one_in(2) { whole.len } else { random.within(0..=whole.len) };
        let [from, to] =
            [whole.from, whole.to].map(|it| Location { address: it.address + cut, ..it });
        let mut parts =
            [Transfer { len: cut, ..whole }, Transfer { from, to, len: whole.len - cut, ..whole }];
        parts.rotate_left(random.within(0..=1));
        self.land(&Op { transfer: Some(parts[0]), signal: None, stage: Stage::Asking, ..*op });
        op.transfer = Some(parts[1]);
    }

    /// Does what waited for the CPU of `rank`.
    pub(super) fn read(&mut self, rank: usize) {
        while let Some(message) = self.hosts[rank].unread.pop_front() {
            self.serve(message);
        }
    }

    pub(super) fn kill(&mut self, rank: usize) {
        let host = &mut self.hosts[rank];
        if std::mem::replace(&mut host.is_dead, true) {
            return;
        }
        host.is_listening = false;
        host.unread.clear();
        host.processor.backlog.clear();
        for group in 0..DETECTION_GROUPS {
            let delay = self.fabric.random.up_to(picos(self.fabric.model().quirks.detection));
            self.fabric
                .alarm(self.fabric.now() + delay, Alarm::Detect { dead: rank as u32, group });
        }
    }

    /// Lets a connection act, unless one of its ends has died.
    fn on(&mut self, ends: Ends, act: impl FnOnce(&mut Connection, Ends, &mut Fabric)) {
        let (from, to) = (ends.0 as usize, ends.1 as usize);
        if !self.hosts[from].is_dead && !self.hosts[to].is_dead {
            act(&mut self.connections[from * self.hosts.len() + to], ends, &mut self.fabric);
        }
    }

    fn on_packet(&mut self, packet: Packet) {
        let mut messages = std::mem::take(&mut self.scratch);
        match packet.body {
            Body::Data { sequence, serial, .. } => {
                let mut is_progress = false;
                self.on(ends_of(&packet), |connection, ends, fabric| {
                    is_progress = connection.awaits(sequence);
                    connection.on_data(ends, (sequence, serial), fabric, &mut messages);
                });
                if is_progress {
                    self.last_arrival = self.fabric.now();
                }
                for message in messages.drain(..) {
                    match self.fabric.model().target {
                        Target::Adapter => self.serve(message),
                        Target::Cpu => self.hosts[packet.to as usize].unread.push_back(message),
                    }
                    self.wake(packet.to);
                }
            }
            Body::Ack { received, serial } => {
                self.on(ends_of(&packet), |connection, ends, fabric| {
                    connection.on_ack(ends, (received, serial), fabric, &mut messages);
                });
                for message in messages.drain(..) {
                    let op = self.ops.remove(message as usize);
                    self.complete(op.name());
                }
            }
            Body::Cross => {}
        }
        self.scratch = messages;
    }

    /// Acts on a message that has arrived: a request at the peer, or an answer at the poster.
    fn serve(&mut self, message: MessageId) {
        let op = self.ops.remove(message as usize);
        let ((rank, peer), is_get) = (op.ends, op.is_get());
        let is_answer = matches!(op.stage, Stage::Answering);
        if is_answer == is_get {
            self.land(&op);
        }
        match op.stage {
            Stage::Answering => return self.complete(op.name()),
            Stage::Buffered(..) => return,
            Stage::Asking => {}
        }
        let len = op.transfer.filter(|_| is_get).map_or(0, |get| get.len);
        // A slab gives out the slot that was freed last, so the frames still name this operation.
        self.ops.insert(Op { stage: Stage::Answering, ..op });
        if is_get || self.fabric.model().target == Target::Cpu {
            self.on((peer, rank), |connection, ends, fabric| {
                connection.write(ends, len, (message, Receipt::Arrival), fabric);
            });
        }
    }

    fn buffer(&mut self, rank: u32, put: Option<Transfer>) -> Stage {
        let owner = put.and_then(|put| self.check(rank, (put.from, put.len), Access::Read));
        let bytes = match (put, owner) {
            // SAFETY: the bytes lie in a live registration.
            (Some(put), Some(Owner::Library | Owner::User)) => unsafe {
                std::slice::from_raw_parts(ptr::with_exposed_provenance(put.from.address), put.len)
            },
            _ => &[],
        };
        Stage::Buffered(owner.unwrap_or(Owner::HollowUser), bytes.into())
    }

    /// Bytes are read as late as the contract allows, which shows a source that is reused too soon.
    fn land(&mut self, op: &Op) {
        let (rank, peer) = op.ends;
        if let Some(transfer) = op.transfer.filter(|transfer| transfer.len > 0) {
            let ends = if op.is_get() { (peer, rank) } else { (rank, peer) };
            self.copy(ends, transfer, &op.stage);
        }
        if let Some((word, value)) = op.signal
            && self.check(peer, (word, size_of::<u64>()), Access::ReadWrite).is_some()
        {
            // SAFETY: the word lies in a live registration, and one thread runs every rank.
            unsafe { ptr::with_exposed_provenance_mut::<u64>(word.address).write_unaligned(value) };
            let work = if self.has_started { self.noticing(op) } else { 0 };
            let host = &mut self.hosts[peer as usize];
            host.processor.unseen += work;
            host.touched.push(rank as usize);
        }
    }

    fn copy(&mut self, (sender, receiver): Ends, transfer: Transfer, stage: &Stage) -> Option<()> {
        let Transfer { from, to, len, .. } = transfer;
        let (source_owner, source) = match stage {
            Stage::Buffered(owner, bytes) => (*owner, bytes.as_ptr()),
            _ => (
                self.check(sender, (from, len), Access::Read)?,
                ptr::with_exposed_provenance(from.address),
            ),
        };
        let owner = self.check(receiver, (to, len), Access::ReadWrite)?;
        if owner != Owner::HollowUser && source_owner != Owner::HollowUser {
            // SAFETY: both ranges lie in live registrations, or the source in a buffer of that length.
            unsafe { ptr::copy(source, ptr::with_exposed_provenance_mut(to.address), len) };
        }
        if owner != Owner::Library {
            self.landings.push(Landing {
                sender: sender as usize,
                receiver: receiver as usize,
                source: (source_owner != Owner::Library).then_some(from.address),
                addresses: to.address..to.address + len,
            });
        }
        Some(())
    }

    fn check(&mut self, rank: u32, bytes: (Location, usize), access: Access) -> Option<Owner> {
        let outcome = self.hosts[rank as usize].memory.check(rank as usize, bytes, access);
        self.misuse = self.misuse.or(outcome.err());
        outcome.ok()
    }

    fn complete(&mut self, name: Name) {
        match picos(self.fabric.model().quirks.completion_jitter) {
            0 => self.report(name, Ok(())),
            jitter => {
                let time = self.fabric.now() + self.fabric.random.up_to(jitter);
                self.fabric.alarm(time, Alarm::Complete(name));
            }
        }
    }

    fn report(&mut self, ((rank, peer), via, token): Name, result: crate::Result<()>) {
        let host = &mut self.hosts[rank as usize];
        host.completed[via as usize].push(Completion { token, result });
        host.touched.push(peer as usize);
        self.wake(rank);
    }

    pub(super) fn wake(&mut self, rank: u32) {
        let host = &mut self.hosts[rank as usize];
        if host.is_listening && !std::mem::replace(&mut host.is_waking, true) {
            let mean = picos(self.fabric.model().reaction);
            let time = self.fabric.now() + self.fabric.random.up_to(2 * mean);
            self.fabric.alarm(time, Alarm::Wake(rank));
        }
    }

    /// One group of survivors gives up its links to `dead`.
    fn detect(&mut self, dead: u32, group: u32) {
        let is_cut = |&Op { ends: (rank, peer), .. }: &Op| {
            rank == dead && peer % DETECTION_GROUPS == group
                || peer == dead && rank % DETECTION_GROUPS == group
        };
        for host in self.hosts.iter_mut().skip(group as usize).step_by(DETECTION_GROUPS as usize) {
            host.lost.push(dead);
            host.unread.retain(|&message| !is_cut(&self.ops[message as usize]));
        }
        let cut: Vec<_> = self.ops.iter().filter(|(_, op)| is_cut(op)).map(|(id, _)| id).collect();
        for message in cut {
            let op = self.ops.remove(message);
            if !matches!(op.stage, Stage::Buffered(..)) {
                self.report(op.name(), Err(loss()));
            }
        }
    }
}

pub(super) fn loss() -> Error {
    Error::Lost("its simulated link is down".into())
}

/// The connection that a packet belongs to.
fn ends_of(packet: &Packet) -> Ends {
    match packet.body {
        Body::Ack { .. } => (packet.to, packet.from),
        _ => (packet.from, packet.to),
    }
}
