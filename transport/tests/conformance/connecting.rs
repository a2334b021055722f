//! Invitations, links, registrations and imports.

use std::ptr::{self, NonNull};
use std::thread;

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use sidestep_transport::{Access, Await, Error, Key};

use crate::node::{Node, Pair, Subject, pattern};

const LEN: usize = 128 << 10;

/// Puts fresh bytes through the pair's window, and sees them arrive.
#[track_caller]
pub(crate) fn assert_works(pair: &mut Pair, seed: u64) {
    let Pair { origin, target, local, remote, window } = pair;
    let bytes = pattern(seed, local.len.min(remote.len));
    local.write(0, &bytes);
    origin.post(window.link, window.put(0, local, 0, bytes.len()), None, Await::Remote);
    origin.finish_with(target);
    assert!(remote.holds(0, &bytes));
}

pub(crate) fn it_describes_itself(subject: &Subject) {
    let mut pair = Pair::new(subject, LEN);
    assert_works(&mut pair, 1);
    let Pair { origin, target, remote, window, .. } = &mut pair;
    assert!(!origin.transport.describe().is_empty());
    assert_eq!(origin.transport.adapter(), target.transport.adapter());
    assert!(origin.transport.limits().largest_payload >= 1 << 20);
    origin.transport.check(window.link).unwrap();

    if let Some(mapping) = window.import.mapping {
        origin.transport.unimport(window.import.id);
        let last = mapping.translate(window.address + LEN as u64 - 1, 1).unwrap();
        // SAFETY: a mapping stays true for as long as the transport lives.
        unsafe { last.write_volatile(0) };
        assert!(remote.holds(LEN - 1, &[0]));
    }
}

pub(crate) fn inviting_and_connecting_again_change_nothing(subject: &Subject) {
    let [mut origin, mut target, mut third] = [(); 3].map(|()| Node::open(subject));
    let invitation = target.transport.invite(origin.id).unwrap();
    let (other_link, _) = origin.join(&mut third);
    target.join(&mut third);
    let mut pair = Pair::between(origin, target, LEN);
    let link = pair.window.link;
    assert_ne!(link, other_link);
    for round in 0..2 {
        assert_eq!(pair.target.transport.invite(pair.origin.id).unwrap(), invitation);
        let again = pair.origin.transport.connect(pair.target.id, &invitation).unwrap();
        assert_eq!((again.id, again.medium), (link, subject.medium));
        assert_works(&mut pair, round);
    }
}

/// Every truncation of `good`, and two kinds of rubbish.
fn corruptions(good: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let truncations = (0..good.len()).map(|len| good[..len].to_vec());
    truncations.chain([vec![0xff; 3], pattern(7, Key::CAPACITY)])
}

pub(crate) fn malformed_invitations_are_refused(subject: &Subject) {
    let (mut origin, mut target) = (Node::open(subject), Node::open(subject));
    for bad in corruptions(&target.transport.invite(origin.id).unwrap()) {
        let outcome = origin.transport.connect(target.id, &bad);
        assert!(matches!(outcome, Err(Error::Malformed(_))), "{} bytes: {outcome:?}", bad.len());
    }
    assert_works(&mut Pair::between(origin, target, LEN), 1);
}

pub(crate) fn malformed_keys_are_refused(subject: &Subject) {
    let mut pair = Pair::new(subject, LEN);
    let key = pair.remote.handle.key;
    for bad in corruptions(key.as_bytes()) {
        let outcome = pair.origin.transport.import(pair.window.link, &Key::new(&bad).unwrap());
        assert!(matches!(outcome, Err(Error::Malformed(_))), "{} bytes: {outcome:?}", bad.len());
    }
    assert_works(&mut pair, 1);
}

pub(crate) fn registrations_may_overlap(subject: &Subject) {
    let mut whole = Pair::new(subject, LEN);
    let outer = (whole.local, whole.remote, whole.window);
    // The same range, an odd one inside it, and one that is ended while the others live on.
    for (seed, (offset, len)) in (0..).zip([(0, LEN), (4099, LEN / 2), (1, 1)]) {
        whole.local = whole.origin.register(outer.0.at(offset), len, Access::Read);
        whole.remote = whole.target.register(outer.1.at(offset), len, Access::ReadWrite);
        whole.window = whole.origin.window(outer.2.link, &whole.remote);
        assert_works(&mut whole, seed);
    }
    end_areas(&mut whole);
    (whole.local, whole.remote, whole.window) = outer;
    assert_works(&mut whole, 9);
}

fn end_areas(pair: &mut Pair) {
    pair.origin.transport.unimport(pair.window.import.id);
    pair.origin.transport.deregister(pair.local.handle.id);
    pair.target.transport.deregister(pair.remote.handle.id);
}

fn register_areas(pair: &mut Pair, local: *mut u8, remote: *mut u8) {
    pair.local = pair.origin.register(local, pair.local.len, Access::ReadWrite);
    pair.remote = pair.target.register(remote, pair.remote.len, Access::ReadWrite);
    pair.window = pair.origin.window(pair.window.link, &pair.remote);
}

pub(crate) fn registrations_and_imports_can_be_ended_and_made_again(subject: &Subject) {
    let mut pair = Pair::new(subject, 4096);
    let (local, remote) = (pair.local.at(0), pair.remote.at(0));
    for round in 0..100 {
        assert_works(&mut pair, round);
        end_areas(&mut pair);
        register_areas(&mut pair, local, remote);
    }
}

pub(crate) fn any_thread_may_call(subject: &Subject) {
    let mut pair = thread::scope(|scope| scope.spawn(|| Pair::new(subject, LEN)).join().unwrap());
    for round in 0..3 {
        thread::scope(|scope| scope.spawn(|| assert_works(&mut pair, round)).join().unwrap());
    }
}

/// New pages, in place of those at `address` unless that is null.
fn map(address: *mut u8, len: usize) -> *mut u8 {
    let place = if address.is_null() { MapFlags::empty() } else { MapFlags::FIXED };
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: it replaces only a mapping that this function made, and that is not registered now.
    unsafe { mmap_anonymous(address.cast(), len, access, MapFlags::PRIVATE | place) }
        .unwrap()
        .cast()
}

/// For transports that register any memory.
pub(crate) fn memory_mapped_again_is_registered_afresh(subject: &Subject) {
    let mut pair = Pair::new(subject, LEN);
    let (mut local, mut remote) = (ptr::null_mut(), ptr::null_mut());
    for round in 0..4 {
        end_areas(&mut pair);
        (local, remote) = (map(local, LEN), map(remote, LEN));
        register_areas(&mut pair, local, remote);
        assert_works(&mut pair, round);
    }
}

/// For transports that register any memory.
pub(crate) fn read_only_memory_can_be_sent(subject: &Subject) {
    let Pair { mut origin, mut target, remote, window, .. } = Pair::new(subject, LEN);
    let (start, bytes) = (map(ptr::null_mut(), LEN), pattern(1, LEN));
    // SAFETY: the mapping is new, and `LEN` long.
    unsafe {
        start.copy_from(bytes.as_ptr(), LEN);
        mprotect(start.cast(), LEN, MprotectFlags::READ).unwrap();
    }
    let constant = origin.register(start, LEN, Access::Read);
    origin.post(window.link, window.put(0, &constant, 0, LEN), None, Await::Remote);
    origin.finish_with(&mut target);
    assert!(remote.holds(0, &bytes));
}

/// For transports that pin memory.
pub(crate) fn a_memlock_refusal_is_named(subject: &Subject) {
    const LIMIT: u64 = 64 << 10;
    const LARGE: usize = 4 << 20;
    // First, because the kernel refuses calls on a device that was opened with other rights.
    let mut rights = capabilities(None).unwrap();
    rights.effective -= CapabilitySet::IPC_LOCK;
    set_capabilities(None, rights).unwrap();
    let mut pair = Pair::new(subject, LEN);
    assert_works(&mut pair, 1);

    let limit_before = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(LIMIT), ..limit_before }).unwrap();
    let start = NonNull::new(map(ptr::null_mut(), LARGE)).unwrap();
    for _ in 0..2 {
        // SAFETY: the mapping is never removed.
        let outcome = unsafe { pair.origin.transport.register(start, LARGE, Access::ReadWrite) };
        assert!(
            matches!(outcome, Err(Error::Memlock { bytes: LARGE, limit: LIMIT })),
            "{outcome:?}"
        );
    }
    assert_works(&mut pair, 2);

    setrlimit(Resource::Memlock, limit_before).unwrap();

    pair.local = pair.origin.register(start.as_ptr(), LARGE, Access::ReadWrite);
    assert_works(&mut pair, 3);
}
