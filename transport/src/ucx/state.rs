//! All that one UCX transport owns. The caller and the standby thread take turns with it.

use std::collections::HashMap;
use std::mem::{self, ManuallyDrop};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use slab::Slab;

use super::connection::Connection;
use super::endpoint::{RemoteKey, Target, Transfer};
use super::exports::{NO_TICKET, Ticket};
use super::invitation::Invitation;
use super::lifeline::Anchor;
use super::log::Caller;
use super::messages::{Place, Switchboard};
use super::route::Resource;
use super::seal::{self, Content};
use super::steps::Work;
use super::worker::{Region, Worker};
use crate::{
    Access, Completion, Error, Import, Key, Link, LinkId, LocalId, MemoryHandle, Operation,
    ProcessId, RemoteId, Result,
};

/// Peers beyond this many share word 0, so their goodbyes go unheard and leaving is slower.
const MAILBOX_WORDS: usize = 8192;

/// How long closing waits for what was posted to arrive.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// How long it then waits for an adapter to deliver the goodbyes.
const GOODBYE_TIMEOUT: Duration = Duration::from_millis(200);

struct Peer {
    connection: Connection,
    /// Its number in its messages, and its word in our mailbox.
    seat: usize,
    /// Whether it is in `State::busy`.
    listed: bool,
}

pub(super) struct State {
    /// Destroyed by hand: after its keys and requests, but before the memory that it points to.
    worker: ManuallyDrop<Worker>,
    address: Vec<u8>,
    identity: u64,
    /// A word for each peer, which it reads as a probe and sets when it leaves. Without that, an
    /// adapter would retry for seconds before it learnt that a peer has closed.
    mailbox: Box<[AtomicU64]>,
    mailbox_key: Vec<u8>,
    switchboard: Switchboard,
    anchor: Anchor,
    /// Each invited peer's number and password.
    seats: HashMap<ProcessId, (usize, Ticket)>,
    links: HashMap<ProcessId, LinkId>,
    peers: Vec<Peer>,
    /// The peers that polling must visit.
    busy: Vec<usize>,
    exports: Slab<(Ticket, Region)>,
    imports: Slab<(Ticket, Option<RemoteKey>)>,
    pub(super) done: Vec<Completion>,
}

// SAFETY: the worker is in UCP's serialised mode, and its handles and every `Rc` are reached only
// from here.
unsafe impl Send for State {}

impl State {
    pub(super) fn new() -> Result<Self> {
        let identity = crate::os::random()? as u64;
        let mailbox: Box<[_]> = (0..MAILBOX_WORDS).map(|_| AtomicU64::new(0)).collect();
        let mut worker = Worker::new(&[])?;
        let switchboard = Switchboard::attach(&mut worker)?;
        let address = worker.address()?;
        let (start, len) = (NonNull::from(&*mailbox).cast(), size_of_val(&*mailbox));
        // SAFETY: the mailbox outlives the worker.
        let (region, mailbox_key) = unsafe { worker.register(start, len, Access::ReadWrite) }?;
        let mut exports = Slab::new();
        exports.insert((NO_TICKET, region));
        Ok(Self {
            worker: ManuallyDrop::new(worker),
            address,
            identity,
            mailbox,
            mailbox_key,
            switchboard,
            anchor: Anchor::default(),
            seats: HashMap::new(),
            links: HashMap::new(),
            peers: Vec::new(),
            busy: Vec::new(),
            exports,
            imports: Slab::new(),
            done: Vec::new(),
        })
    }

    pub(super) fn resources(&self) -> &[Resource] {
        &self.worker.resources
    }

    fn word(&self, seat: usize) -> &AtomicU64 {
        self.mailbox.get(seat).unwrap_or(&self.mailbox[0])
    }

    fn seat_for(&mut self, peer: ProcessId) -> Result<(usize, Ticket)> {
        if !self.seats.contains_key(&peer) {
            let seat = self.seats.len() + 1;
            let word = NonNull::from(self.word(seat)).cast();
            // SAFETY: the mailbox outlives the worker, which alone delivers messages.
            let password = unsafe { self.switchboard.exports().add(word, 8, Access::ReadWrite) }?;
            self.seats.insert(peer, (seat, password));
        }
        Ok(self.seats[&peer])
    }

    pub(super) fn invite(&mut self, peer: ProcessId) -> Result<Vec<u8>> {
        let (seat, password) = self.seat_for(peer)?;
        let invitation = Invitation {
            identity: self.identity,
            seat: seat as u32,
            mailbox: self.word(seat).as_ptr().expose_provenance() as u64,
            password,
            mailbox_key: &self.mailbox_key,
            address: &self.address,
        };
        Ok(invitation.encode())
    }

    pub(super) fn connect(&mut self, peer: ProcessId, invitation: &[u8]) -> Result<Link> {
        if !self.links.contains_key(&peer) {
            let invitation =
                Invitation::decode(invitation).ok_or(Error::Malformed("invitation"))?;
            let (seat, password) = self.seat_for(peer)?;
            let connection = Connection::new(&mut self.worker, &invitation)?;
            self.switchboard.seat(seat, password, self.peers.len(), Rc::clone(&connection.inbox));
            self.links.insert(peer, LinkId(self.peers.len()));
            self.peers.push(Peer { connection, seat, listed: false });
        }
        let id = self.links[&peer];
        Ok(Link { id, medium: self.peers[id.0].connection.route.medium })
    }

    /// # Safety
    /// As for [`Transport::export`](crate::Transport::export).
    pub(super) unsafe fn register(
        &mut self,
        start: NonNull<u8>,
        len: usize,
        access: Access,
    ) -> Result<MemoryHandle> {
        // SAFETY: the memory stays mapped until `deregister`, which ends the ticket.
        let ticket = unsafe { self.switchboard.exports().add(start, len, access) }?;
        // SAFETY: it ends the region too.
        let (region, mut packed) = unsafe { self.worker.register(start, len, access) }
            .inspect_err(|_| self.switchboard.exports().remove(ticket))?;
        let id = LocalId(self.exports.insert((ticket, region)));
        packed.extend(ticket.to_le_bytes());
        let Some(key) = Key::new(&seal::seal(Content::Key { owner: self.identity }, packed)) else {
            self.deregister(id);
            return Err(Error::Unavailable(
                "UCX's keys are too long with so many devices; name fewer in UCX_NET_DEVICES"
                    .into(),
            ));
        };
        Ok(MemoryHandle { id, key })
    }

    pub(super) fn deregister(&mut self, local: LocalId) {
        if let Some((ticket, region)) = self.exports.try_remove(local.0) {
            self.switchboard.exports().remove(ticket);
            for &index in &self.busy {
                self.peers[index].connection.revoke(ticket, &mut self.done);
            }
            self.worker.unregister(region);
        }
    }

    pub(super) fn import(&mut self, link: LinkId, key: &Key) -> Result<Import> {
        let connection = &self.peers[link.0].connection;
        let (packed, &ticket) = seal::open(Content::Key { owner: connection.peer }, key.as_bytes())
            .and_then(<[u8]>::split_last_chunk)
            .ok_or(Error::Malformed("key"))?;
        if let Some(cause) = connection.cause() {
            return Err(cause.clone());
        }
        // SAFETY: the checksum says that this peer made the key, and that it is whole.
        let key = unsafe { connection.endpoint.unpack(connection.route, packed) }?;
        let id = RemoteId(self.imports.insert((Ticket::from_le_bytes(ticket), key)));
        Ok(Import { id, mapping: None })
    }

    pub(super) fn unimport(&mut self, remote: RemoteId) {
        self.imports.try_remove(remote.0);
    }

    /// # Safety
    /// As for [`Transport::post`](crate::Transport::post).
    pub(super) unsafe fn post(&mut self, operation: Operation) {
        let Operation { link, payload, signal, completion, token } = operation;
        let target = |id: RemoteId, address| {
            let (ticket, key) = &self.imports[id.0];
            Target::new(key.as_ref(), Place { ticket: *ticket, address })
        };
        let transfer = payload.map(|payload| Transfer {
            direction: payload.direction,
            local: payload.local_address,
            region: self.exports[payload.local.0].1.handle,
            len: payload.len,
            target: target(payload.remote, payload.remote_address),
        });
        let signal = signal.map(|signal| (target(signal.remote, signal.address), signal.value));
        // SAFETY: the caller keeps the ranges, exports and imports until the completion.
        unsafe { self.peers[link.0].connection.post(Work { transfer, signal, completion }, token) };
        self.advance(link.0);
    }

    fn advance(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        peer.connection.advance(&mut self.done);
        if peer.connection.is_busy() && !mem::replace(&mut peer.listed, true) {
            self.busy.push(index);
        }
    }

    /// Whether anything happened.
    pub(super) fn progress(&mut self) -> bool {
        let happened = self.worker.progress();
        while let Some(index) = self.switchboard.next_owing() {
            self.advance(index);
        }
        self.busy.retain(|&index| {
            let peer = &mut self.peers[index];
            peer.connection.advance(&mut self.done);
            peer.listed = peer.connection.is_busy();
            peer.listed
        });
        happened
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    pub(super) fn check(&mut self, link: LinkId) -> Result<()> {
        self.heed_goodbye(link.0);
        self.peers[link.0].connection.beat(&mut self.anchor);
        self.advance(link.0);
        self.peers[link.0].connection.status()
    }

    fn heed_goodbye(&mut self, index: usize) {
        let Peer { connection, seat, .. } = &self.peers[index];
        let said = self.mailbox.get(*seat).is_some_and(|word| word.load(Ordering::Acquire) != 0);
        if said && connection.cause().is_none() {
            // What the peer answered before it left still counts.
            self.progress();
            self.peers[index].connection.close(Error::Lost("it closed its UCX connection".into()));
        }
    }

    /// Does `act` to every link, and drives them until they are idle or the time is up.
    fn settle(&mut self, timeout: Duration, act: impl Fn(&mut Connection)) {
        let start = Instant::now();
        for index in 0..self.peers.len() {
            self.heed_goodbye(index);
            act(&mut self.peers[index].connection);
            self.advance(index);
        }
        while self.is_busy() && start.elapsed() < timeout {
            if !self.progress() {
                (0..self.peers.len()).for_each(|index| self.heed_goodbye(index));
                thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // UCX opens descriptors even as it closes.
        let (_ours, _guard) = (Caller::Sidestep.enter(), sidestep_util::StdioGuard::hold());
        self.settle(DRAIN_TIMEOUT, Connection::say_goodbye);
        self.settle(GOODBYE_TIMEOUT, Connection::flush_adapter);
        // A closing link has its own deadline.
        let cause = Error::Lost("this process closed its UCX connection".into());
        self.settle(Duration::MAX, |connection| connection.close(cause.clone()));

        self.imports.clear();
        for (_, region) in self.exports.drain() {
            self.worker.unregister(region);
        }
        // SAFETY: every link is lost by now, so holds no request or key; nothing uses it again.
        unsafe { ManuallyDrop::drop(&mut self.worker) };
    }
}
