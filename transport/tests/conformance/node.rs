//! A transport under test, with its memory and a ledger of what it has posted.

use std::collections::HashSet;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{slice, thread};

use sidestep_transport::*;

/// Only a hang takes this long, even under emulation.
const PATIENCE: Duration = Duration::from_secs(90);

/// Gives zeroed, 8-byte-aligned memory that the transport can register, and never takes it back.
pub(crate) type Allocator = Box<dyn Fn(usize) -> NonNull<u8> + Send + Sync>;

/// A transport in one configuration.
pub(crate) struct Subject {
    /// Set in each test's process.
    pub(crate) environment: &'static [(&'static str, &'static str)],
    /// What links within one machine should report.
    pub(crate) medium: Medium,
    pub(crate) open: fn() -> (Box<dyn Transport>, Allocator),
}

/// The allocator of a transport that registers any memory.
pub(crate) fn ordinary_memory() -> Allocator {
    Box::new(|len| NonNull::from(vec![0_u64; len.div_ceil(8)].leak()).cast())
}

pub(crate) struct Node {
    pub(crate) id: ProcessId,
    pub(crate) transport: Box<dyn Transport>,
    allocate: &'static Allocator,
    next_token: u64,
    unfinished: HashSet<u64>,
    completions: Vec<Completion>,
    /// Whether a failed completion is counted in `failures`, instead of failing the test.
    pub(crate) expects_failures: bool,
    pub(crate) failures: usize,
}

impl Node {
    pub(crate) fn open(subject: &Subject) -> Self {
        let (transport, allocate) = (subject.open)();
        Self {
            id: ProcessId::fresh().unwrap(),
            transport,
            // Tests look at a node's memory after it has gone.
            allocate: Box::leak(Box::new(allocate)),
            next_token: 0,
            unfinished: HashSet::with_capacity(1024),
            completions: Vec::with_capacity(1024),
            expects_failures: false,
            failures: 0,
        }
    }

    /// Returns this node's link, and the other's.
    pub(crate) fn join(&mut self, other: &mut Self) -> (LinkId, LinkId) {
        let mine = self.transport.invite(other.id).unwrap();
        let theirs = other.transport.invite(self.id).unwrap();
        let link = self.transport.connect(other.id, &theirs).unwrap();
        (link.id, other.transport.connect(self.id, &mine).unwrap().id)
    }

    /// New zeroed memory, registered.
    pub(crate) fn area(&mut self, len: usize) -> Area {
        self.register((self.allocate)(len).as_ptr(), len, Access::ReadWrite)
    }

    pub(crate) fn register(&mut self, start: *mut u8, len: usize, access: Access) -> Area {
        // SAFETY: tests keep their memory mapped for as long as it is registered.
        let handle = unsafe { self.transport.register(NonNull::new(start).unwrap(), len, access) };
        Area { address: start.expose_provenance(), len, handle: handle.unwrap() }
    }

    pub(crate) fn window(&mut self, link: LinkId, area: &Area) -> Window {
        self.import(link, &area.handle.key, area.address as u64)
    }

    pub(crate) fn import(&mut self, link: LinkId, key: &Key, address: u64) -> Window {
        Window { link, import: self.transport.import(link, key).unwrap(), address }
    }

    pub(crate) fn post(
        &mut self,
        link: LinkId,
        payload: Option<Payload>,
        signal: Option<Signal>,
        completion: Await,
    ) {
        self.next_token += 1;
        self.unfinished.insert(self.next_token);
        let token = Token(self.next_token);
        // SAFETY: tests stay inside their areas, and leave them alone until the completion.
        unsafe { self.transport.post(Operation { link, payload, signal, completion, token }) };
    }

    /// Polls once, and checks that nothing completes twice.
    pub(crate) fn poll(&mut self) {
        // It must append, so leave it something to append to.
        self.completions.push(Completion { token: Token(0), result: Ok(()) });
        self.transport.poll(&mut self.completions);
        let mut completions = self.completions.drain(..);
        assert_eq!(completions.next().unwrap().token, Token(0));
        for Completion { token, result } in completions {
            assert!(self.unfinished.remove(&token.0), "{token:?} was not awaited");
            if let Err(error) = result {
                assert!(self.expects_failures && matches!(error, Error::Lost(_)), "{error:?}");
                self.failures += 1;
            }
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unfinished.is_empty()
    }

    /// Polls only this node, until all that it posted has completed.
    pub(crate) fn finish(&mut self) {
        until("completions", || {
            self.poll();
            self.is_idle()
        });
    }

    /// Polls until a peer has set a word of `area`.
    pub(crate) fn await_word(&mut self, area: &Area, offset: usize, value: u64) {
        until("a signal", || {
            self.poll();
            area.word(offset) == value
        });
    }

    /// As `finish`, with `peer` polling too, unless the transport says that it need not.
    pub(crate) fn finish_with(&mut self, peer: &mut Self) {
        let passive = self.transport.limits().passive_target;
        until("completions", || {
            if !passive {
                peer.poll();
            }
            self.poll();
            self.is_idle()
        });
    }
}

/// Registered memory of this process.
#[derive(Clone, Copy)]
pub(crate) struct Area {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) handle: MemoryHandle,
}

impl Area {
    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        assert!(offset <= self.len);
        ptr::with_exposed_provenance_mut(self.address + offset)
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: the range is inside the area, and no operation uses it now.
        unsafe { self.at(offset).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub(crate) fn holds(&self, offset: usize, bytes: &[u8]) -> bool {
        assert!(offset + bytes.len() <= self.len);
        // SAFETY: the range is inside the area, and by the contract nothing writes to it now.
        unsafe { slice::from_raw_parts(self.at(offset), bytes.len()) == bytes }
    }

    pub(crate) fn word(&self, offset: usize) -> u64 {
        assert!(offset + 8 <= self.len && offset.is_multiple_of(8));
        // SAFETY: the word is inside the area, and aligned.
        unsafe { AtomicU64::from_ptr(self.at(offset).cast()) }.load(Ordering::Acquire)
    }
}

/// A peer's area, imported.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    pub(crate) link: LinkId,
    pub(crate) import: Import,
    pub(crate) address: u64,
}

impl Window {
    pub(crate) fn put(&self, to: usize, local: &Area, from: usize, len: usize) -> Option<Payload> {
        Some(Payload {
            direction: Direction::Put,
            local: local.handle.id,
            local_address: local.at(from),
            remote: self.import.id,
            remote_address: self.address + to as u64,
            len,
        })
    }

    pub(crate) fn get(&self, from: usize, local: &Area, to: usize, len: usize) -> Option<Payload> {
        self.put(from, local, to, len).map(|put| Payload { direction: Direction::Get, ..put })
    }

    pub(crate) fn signal(&self, offset: usize, value: u64) -> Option<Signal> {
        Some(Signal { remote: self.import.id, address: self.address + offset as u64, value })
    }
}

/// Two connected nodes with an area each, and the first one's window on the second's.
pub(crate) struct Pair {
    pub(crate) origin: Node,
    pub(crate) target: Node,
    pub(crate) local: Area,
    pub(crate) remote: Area,
    pub(crate) window: Window,
}

impl Pair {
    pub(crate) fn new(subject: &Subject, len: usize) -> Self {
        Self::between(Node::open(subject), Node::open(subject), len)
    }

    pub(crate) fn between(mut origin: Node, mut target: Node, len: usize) -> Self {
        let (link, _) = origin.join(&mut target);
        let (local, remote) = (origin.area(len), target.area(len));
        let window = origin.window(link, &remote);
        Self { origin, target, local, remote, window }
    }
}

#[track_caller]
pub(crate) fn until(what: &str, mut reached: impl FnMut() -> bool) {
    let start = Instant::now();
    while !reached() {
        assert!(start.elapsed() < PATIENCE, "still waiting for {what}");
        thread::yield_now();
    }
}

/// Bytes that differ by seed and by place, and are never 0.
pub(crate) fn pattern(seed: u64, len: usize) -> Vec<u8> {
    // A prime period shows any misplaced piece, and repeating is quick in a debug build.
    const PERIOD: u64 = 509;
    let byte =
        |i: u64| ((seed * PERIOD + i + 1).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    let period: Vec<_> = (0..PERIOD).map(|i| byte(i).max(1)).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}
