//! The cache, over an adapter that holds on to real pages, so that stale ones show.

use std::ffi::c_void;
use std::io::{PipeReader, Read};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{io, slice, thread};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, MREMAP_FIXED, MREMAP_MAYMOVE};
use proptest::prelude::*;
use rustix::param::page_size;
use sidestep_transport::{
    Access, Completion, Error, Import, Key, Kind, Limits, Link, LinkId, LocalId, MemoryHandle,
    Operation, ProcessId, RemoteId, Result, Transport,
};
use sidestep_util::lock;
use slab::Slab;

use super::maps;
use super::sightings::Sightings;
use super::store::Cache;
use super::userfaultfd::{MADV_GUARD_INSTALL, Status, Userfaultfd, has_guard_pages};
use crate::memory::{Interface, MemoryRegion};

/// In a buffer. A pipe holds 16.
const PAGES: usize = 8;
const MADV_GUARD_REMOVE: i32 = 103;
const NEVER: Duration = Duration::from_secs(3600);

/// For each registration, its start and a pipe that refers to its pages.
type Pins = Arc<Mutex<Slab<(usize, PipeReader)>>>;

struct Adapter(Pins);

impl Transport for Adapter {
    fn limits(&self) -> Limits {
        Limits { largest_payload: 0, zero_copy_threshold: 1, passive_target: true }
    }

    fn pins_pages(&self) -> bool {
        true
    }

    unsafe fn register(&mut self, at: NonNull<u8>, len: usize, _: Access) -> Result<MemoryHandle> {
        let (reader, writer) = io::pipe().unwrap();
        let part = libc::iovec { iov_base: at.as_ptr().cast(), iov_len: len };
        // SAFETY: the kernel checks the range, and neither call changes its content.
        let pinned = unsafe {
            libc::madvise(part.iov_base, len, libc::MADV_POPULATE_WRITE);
            libc::vmsplice(writer.as_raw_fd(), &part, 1, 0)
        };
        if pinned != len as isize {
            return Err(Error::Unavailable("it is not mapped".into()));
        }
        let id = LocalId(lock(&self.0).insert((at.addr().get(), reader)));
        Ok(MemoryHandle { id, key: Key::new(&[]).unwrap() })
    }

    fn deregister(&mut self, local: LocalId) {
        lock(&self.0).remove(local.0);
    }

    fn describe(&self) -> String {
        String::new()
    }

    fn adapter(&self) -> String {
        String::new()
    }

    fn invite(&mut self, _: ProcessId) -> Result<Vec<u8>> {
        unreachable!()
    }

    fn connect(&mut self, _: ProcessId, _: &[u8]) -> Result<Link> {
        unreachable!()
    }

    fn import(&mut self, _: LinkId, _: &Key) -> Result<Import> {
        unreachable!()
    }

    fn unimport(&mut self, _: RemoteId) {}

    unsafe fn post(&mut self, _: Operation) {}

    fn poll(&mut self, _: &mut Vec<Completion>) {}

    fn check(&mut self, _: LinkId) -> Result<()> {
        Ok(())
    }
}

/// A cache and one buffer.
struct Bench {
    cache: &'static Cache,
    interface: Arc<Interface>,
    pins: Pins,
    buffer: Range<usize>,
    /// Each cache would take another's `userfaultfd` for the program's.
    _alone: MutexGuard<'static, ()>,
}

impl Bench {
    /// As on a kernel without guard pages.
    fn new() -> Self {
        Self::with(NEVER, || false)
    }

    fn with(period: Duration, is_blind: fn() -> bool) -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let (_alone, buffer, pins) = (lock(&ALONE), fresh_buffer(), Pins::default());
        Userfaultfd::open(&buffer).expect("this test needs userfaultfd");
        let interface =
            Arc::new(Interface::new(Kind::Verbs, Box::new(Adapter(pins.clone())), false));
        let cache =
            Box::leak(Box::new(Cache::new(period, is_blind, || (2 * PAGES * page_size()) as u64)));
        Self { cache, interface, pins, buffer, _alone }
    }

    fn acquire(&self, addresses: &Range<usize>) -> Option<Arc<MemoryRegion>> {
        self.cache.acquire(&self.interface, (addresses, addresses.len()), Access::ReadWrite)
    }

    /// Writes the buffer anew, and requires the adapter to see that through whatever is cached.
    fn call(&self) -> Option<Arc<MemoryRegion>> {
        static CALLS: AtomicUsize = AtomicUsize::new(1);
        let (start, len) = (self.buffer.start, self.buffer.len());
        // SAFETY: the buffer is mapped, and no other thread uses it now.
        let words = unsafe { slice::from_raw_parts_mut(at(start).cast::<usize>(), len / 8) };
        let region = self.acquire(&self.buffer)?;
        words.fill(CALLS.fetch_add(1, SeqCst));
        let (pins, (mut copy, writer)) = (lock(&self.pins), io::pipe().unwrap());
        let ((first, pinned), mut seen) = (&pins[region.handle.id.0], vec![0; len]);
        // SAFETY: both are open pipes.
        unsafe { libc::tee(pinned.as_raw_fd(), writer.as_raw_fd(), len, 0) };
        copy.read_exact(&mut seen).unwrap();
        assert!(*first == start && seen == bytemuck::cast_slice::<_, u8>(words), "stale pages");
        Some(region)
    }

    /// Calls until the buffer has been cached long enough to pay.
    fn warm(&self) {
        assert_eq!((0..10_000).filter_map(|_| self.call()).take(6).count(), 6);
    }

    fn is_never_cached(&self) -> bool {
        (0..20).all(|_| self.call().is_none())
    }

    fn await_unpinned(&self) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !lock(&self.pins).is_empty() || userfaultfds() > 0 {
            assert!(Instant::now() < deadline, "it stays pinned or watched");
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        self.cache.close();
        unmap(&self.buffer);
    }
}

fn userfaultfds() -> usize {
    let files = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let targets = files.flat_map(|file| std::fs::read_link(file.path()));
    targets.filter(|target| target.ends_with("anon_inode:[userfaultfd]")).count()
}

fn at(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}

/// Far from where the kernel puts other threads' mappings, so that they take no hole of ours.
fn fresh_buffer() -> Range<usize> {
    static NEXT: AtomicUsize = AtomicUsize::new(0x30_0000_0000);
    let start = NEXT.fetch_add(4 * PAGES * page_size(), SeqCst);
    let buffer = start..start + PAGES * page_size();
    map(&buffer, MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE);
    buffer
}

fn try_map(pages: &Range<usize>, flags: i32) -> bool {
    let (start, rights) = (at(pages.start), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the addresses are this test's own.
    unsafe { libc::mmap(start, pages.len(), rights, flags | MAP_ANONYMOUS, -1, 0) == start }
}

fn map(pages: &Range<usize>, flags: i32) {
    assert!(try_map(pages, flags));
}

fn unmap(pages: &Range<usize>) {
    // SAFETY: the addresses are this test's own.
    assert_eq!(unsafe { libc::syscall(libc::SYS_munmap, pages.start, pages.len()) }, 0);
}

fn remap(from: &Range<usize>, to: &Range<usize>, flags: i32) -> bool {
    let target = at(to.start);
    // SAFETY: the addresses are this test's own.
    unsafe { libc::mremap(at(from.start), from.len(), to.len(), flags, target) == target }
}

fn advise(pages: &Range<usize>, advice: i32) -> bool {
    // SAFETY: the addresses are this test's own.
    unsafe { libc::madvise(at(pages.start), pages.len(), advice) == 0 }
}

/// The ways to put other pages at an address.
#[derive(Clone, Copy, Debug)]
enum Way {
    Unmap,
    MapOver,
    MoveAway,
    MoveOver,
    MoveAndKeep,
    ShrinkAndGrow,
    Attach,
    AttachAndMapOver,
    ShareAndRemove,
    Discard,
    Free,
}

impl Way {
    const ALL: [Self; 11] = [
        Self::Unmap,
        Self::MapOver,
        Self::MoveAway,
        Self::MoveOver,
        Self::MoveAndKeep,
        Self::ShrinkAndGrow,
        Self::AttachAndMapOver,
        Self::Attach,
        Self::ShareAndRemove,
        Self::Discard,
        Self::Free,
    ];

    /// Earlier ways may have left mappings that refuse this one, which then changes nothing.
    fn replace(self, pages: &Range<usize>) {
        let (spare, moving) = (fresh_buffer(), MREMAP_MAYMOVE | MREMAP_FIXED);
        let other = spare.start..spare.start + pages.len();
        match self {
            Self::Unmap => unmap(pages),
            Self::MapOver => map(pages, MAP_PRIVATE | MAP_FIXED),
            Self::MoveAway => _ = remap(pages, &other, moving),
            Self::MoveOver => assert!(remap(&other, pages, moving)),
            Self::MoveAndKeep => _ = remap(pages, &other, moving | libc::MREMAP_DONTUNMAP),
            Self::ShrinkAndGrow => {
                let first = pages.start..pages.start + page_size();
                let _ = remap(pages, &first, 0) && remap(&first, pages, 0);
            }
            Self::Attach | Self::AttachAndMapOver => {
                // SAFETY: the addresses are this test's own.
                unsafe {
                    let segment = libc::shmget(libc::IPC_PRIVATE, pages.len(), 0o600);
                    let start = libc::shmat(segment, at(pages.start), libc::SHM_REMAP);
                    libc::shmctl(segment, libc::IPC_RMID, ptr::null_mut());
                    assert_eq!(start, at(pages.start));
                }
                if matches!(self, Self::AttachAndMapOver) {
                    map(pages, MAP_PRIVATE | MAP_FIXED);
                }
            }
            Self::ShareAndRemove if advise(pages, libc::MADV_REMOVE) => {}
            Self::ShareAndRemove => map(pages, MAP_SHARED | MAP_FIXED),
            Self::Discard => assert!(advise(pages, libc::MADV_DONTNEED)),
            Self::Free => _ = advise(pages, libc::MADV_FREE) && advise(pages, libc::MADV_PAGEOUT),
        }
        for page in pages.clone().step_by(page_size()) {
            try_map(&(page..page + page_size()), MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE);
        }
        unmap(&spare);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    #[test]
    #[ignore = "needs userfaultfd"]
    fn no_way_of_replacing_memory_leaves_stale_pages(
        steps in prop::collection::vec(
            (prop::sample::select(&Way::ALL[..]), 0..PAGES, 0..PAGES, any::<bool>(), 0..12),
            1..8,
        ),
    ) {
        let bench = Bench::new();
        bench.warm();
        for (way, one, other, is_during_calls, calls) in steps {
            let address = |page| bench.buffer.start + page * page_size();
            let pages = address(one.min(other))..address(one.max(other) + 1);
            if is_during_calls {
                let replacer = thread::spawn(move || way.replace(&pages));
                while !replacer.is_finished() {
                    bench.acquire(&bench.buffer);
                }
                replacer.join().unwrap();
            } else {
                way.replace(&pages);
            }
            (0..calls).for_each(|_| drop(bench.call()));
        }
    }
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_replaced_buffer_is_cached_again_unless_it_is_shared_or_was_discarded() {
    for way in Way::ALL {
        let bench = Bench::new();
        bench.warm();
        way.replace(&bench.buffer);
        match way {
            Way::Attach | Way::ShareAndRemove | Way::Discard | Way::Free => {
                assert!(bench.is_never_cached(), "{way:?}");
            }
            _ => bench.warm(),
        }
    }
}

#[test]
#[ignore = "needs userfaultfd"]
fn an_address_that_is_reused_before_its_event_is_read_misses() {
    let bench = Bench::new();
    for _ in 0..100 {
        bench.warm();
        let pages = bench.buffer.clone();
        let unmapper = thread::spawn(move || unmap(&pages));
        while !try_map(&bench.buffer, MAP_PRIVATE | libc::MAP_FIXED_NOREPLACE) {}
        assert!(bench.call().is_none());
        unmapper.join().unwrap();
    }
}

#[test]
#[ignore = "needs userfaultfd"]
fn watching_a_neighbour_does_not_revive_what_was_replaced_without_an_event() {
    let bench = Bench::new();
    let (start, len) = (bench.buffer.start, bench.buffer.len());
    bench.warm();
    Way::Attach.replace(&bench.buffer);
    map(&(start..start + 2 * len), MAP_PRIVATE | MAP_FIXED);
    assert!((0..100).any(|_| bench.acquire(&(start + len..start + 2 * len)).is_some()));
    bench.warm();
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_kernel_with_guard_pages_caches_nothing() {
    let bench = Bench::with(NEVER, has_guard_pages);
    let is_cached = !bench.is_never_cached();
    let is_guarded = advise(&bench.buffer, MADV_GUARD_INSTALL);
    assert_eq!(advise(&bench.buffer, MADV_GUARD_REMOVE), is_guarded);
    assert_eq!((is_cached, bench.call().is_some()), (!is_guarded, !is_guarded));
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_buffer_is_registered_at_its_second_call_and_never_again() {
    let bench = Bench::new();
    assert!(bench.call().is_none());
    assert_eq!(userfaultfds(), 0);
    let first = bench.call().unwrap();
    assert!((0..100).all(|_| Arc::ptr_eq(&first, &bench.call().unwrap())));
    assert_eq!(lock(&bench.pins).len(), 1);
}

#[test]
#[ignore = "needs userfaultfd"]
fn an_entry_grows_to_hold_spans_that_shift() {
    let bench = Bench::new();
    let Range { start, end } = bench.buffer;
    let spans = [start..end - 100, start + 100..end];
    spans.iter().cycle().take(10).for_each(|span| drop(bench.acquire(span)));
    let [low, high] = spans.map(|span| bench.acquire(&span).unwrap());
    assert!(Arc::ptr_eq(&low, &high) && lock(&bench.pins).len() == 1);
}

#[test]
fn short_buffers_wait_longer_and_failed_tries_grow_rare() {
    let tries = |used| {
        let mut sightings = Sightings::new();
        (1..=128).filter(|_| sightings.is_due(&(0..used), used, 512)).collect::<Vec<_>>()
    };
    assert_eq!(tries(4096), [2, 6, 14, 30, 62, 126]);
    assert_eq!(tries(64), [16, 48, 112]);
}

#[test]
#[ignore = "needs userfaultfd"]
fn unmapped_or_idle_memory_is_unpinned_without_a_call() {
    let bench = Bench::new();
    bench.warm();
    unmap(&bench.buffer);
    bench.await_unpinned();
    drop(bench);

    let bench = Bench::with(Duration::from_millis(20), || false);
    bench.warm();
    bench.await_unpinned();
}

#[test]
#[ignore = "needs userfaultfd"]
fn it_pins_no_more_than_its_budget() {
    let bench = Bench::new();
    let buffers = [(); 3].map(|()| fresh_buffer());
    buffers.iter().cycle().take(30).for_each(|buffer| drop(bench.acquire(buffer)));
    assert_eq!(buffers.map(|buffer| bench.acquire(&buffer).is_some()), [true, true, false]);
}

#[test]
#[ignore = "needs userfaultfd"]
fn it_gives_way_to_a_refused_registration_but_not_under_a_call() {
    let bench = Bench::new();
    let pin = || lock(&bench.pins).is_empty().then_some(()).ok_or(());
    bench.warm();
    assert_eq!(bench.cache.giving_way(pin), Ok(()));
    bench.warm();
    let in_use = bench.call().unwrap();
    assert_eq!(bench.cache.giving_way(pin), Err(()));
    drop(in_use);
    assert_eq!(pin(), Ok(()));
}

#[test]
#[ignore = "needs userfaultfd"]
fn the_program_can_still_grow_the_mapping_around_a_buffer() {
    let bench = Bench::new();
    let Range { start, end } = bench.buffer;
    assert!((0..10).any(|_| bench.acquire(&(start + page_size()..end - page_size())).is_some()));
    assert!(remap(&bench.buffer, &(start..end + page_size()), 0));
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_program_with_its_own_userfaultfd_keeps_its_mappings() {
    let bench = Bench::new();
    let (theirs, their_buffer) = (Userfaultfd::open(&bench.buffer).unwrap(), fresh_buffer());
    theirs.register(&their_buffer).unwrap();
    assert!(bench.is_never_cached());
    theirs.register(&bench.buffer).unwrap();
    theirs.unregister(&bench.buffer).unwrap();
    bench.cache.clear();
    assert!(theirs.status(&their_buffer) == Status::Watched);
    theirs.unregister(&their_buffer).unwrap();
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_thread_under_a_seccomp_filter_does_not_use_it() {
    let bench = Bench::new();
    bench.warm();
    let (cache, on, buffer) = (bench.cache, bench.interface.clone(), bench.buffer.clone());
    let filtered = move || {
        let code = libc::BPF_RET as u16;
        let mut rule = libc::sock_filter { code, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
        let (filter, mode) =
            (libc::sock_fprog { len: 1, filter: &mut rule }, libc::SECCOMP_MODE_FILTER);
        rustix::thread::set_no_new_privs(true).unwrap();
        // SAFETY: the filter outlives the call.
        let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode as usize, &raw const filter) };
        assert_eq!(status, 0);
        let acquire = |span: &Range<usize>| cache.acquire(&on, (span, span.len()), Access::Read);
        let spans = [buffer, fresh_buffer()];
        spans.iter().cycle().take(20).all(|span| acquire(span).is_none())
    };
    assert!(thread::spawn(filtered).join().unwrap());
}

#[test]
#[ignore = "needs userfaultfd"]
fn a_forked_child_neither_hits_nor_keeps_its_parent_watched() {
    let bench = Bench::new();
    bench.warm();
    // The watch follows a mapping that moves and grows.
    let (moved, (mut reader, writer)) = (fresh_buffer(), io::pipe().unwrap());
    assert!((0..100).any(|_| bench.acquire(&moved).is_some()));
    let grown = moved.end..moved.end + 2 * moved.len();
    assert!(remap(&moved, &grown, MREMAP_MAYMOVE | MREMAP_FIXED));
    // SAFETY: the child neither allocates nor locks.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop(writer);
        let is_apart = bench.acquire(&bench.buffer).is_none() && !bench.cache.clear();
        let _until_the_parent_is_done = reader.read(&mut [0]);
        // SAFETY: it only ends the child.
        unsafe { libc::_exit(is_apart.into()) };
    }
    bench.cache.clear();
    assert_eq!(maps::private(&grown).unwrap(), slice::from_ref(&grown));
    // These would wait for ever for an event to be read.
    unmap(&grown);
    unmap(&bench.buffer);
    drop(writer);
    let mut status = 0;
    // SAFETY: it is our child.
    unsafe { libc::waitpid(child, &mut status, 0) };
    assert_eq!(status, 1 << 8);
}
