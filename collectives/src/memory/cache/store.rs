//! The cached registrations, and the thread that ends those that are stale or idle.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, ptr};

use rustix::mm::{Advice, madvise};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use sidestep_transport::Access;
use sidestep_transport::shm::is_filtered;
use sidestep_transport::ucx::unless_exiting;
use sidestep_util::{ForkCheck, lock, log};

use super::changes::{Changes, SLOTS};
use super::maps::{self, overlap, pages_of};
use super::sightings::Sightings;
use super::userfaultfd::has_guard_pages;
use super::watcher::{Watch, Watcher};
use crate::memory::interface::Interface;
use crate::memory::region::{MemoryRegion, place};

/// A hit takes four system calls, which cost about as much as copying this many bytes.
const LEAST_CACHED: usize = 16 << 10;
/// After this many hits, an entry has paid for its watch.
const PAYING_HITS: u32 = 4;

/// One for the process, as are its mappings and its limit on pinned memory.
pub(crate) static CACHE: Cache = Cache::new(Duration::from_secs(5), has_guard_pages, budget);

pub(crate) struct Cache {
    /// An entry ends once a whole period has passed without a hit.
    period: Duration,
    /// Whether the kernel can replace pages without an event.
    is_blind: fn() -> bool,
    /// The most bytes that it may pin.
    budget: fn() -> u64,
    owner: OnceLock<ForkCheck>,
    changes: Changes,
    state: Mutex<State>,
}

struct State {
    is_off: bool,
    sightings: Sightings,
    entries: Vec<Entry>,
    /// Only while there are entries.
    watcher: Option<Watcher>,
    reaper: Option<JoinHandle<()>>,
    /// Whether the reaper may still take the lock.
    is_reaping: bool,
    /// Whether registering keeps pages out of forked children, as after `ibv_fork_init`.
    hides_pages: bool,
}

struct Entry {
    addresses: Range<usize>,
    access: Access,
    region: Arc<MemoryRegion>,
    watch: Watch,
    hits: u32,
    is_idle: bool,
}

impl Cache {
    pub(super) const fn new(period: Duration, is_blind: fn() -> bool, budget: fn() -> u64) -> Self {
        let state = Mutex::new(State {
            is_off: false,
            sightings: Sightings::new(),
            entries: Vec::new(),
            watcher: None,
            reaper: None,
            is_reaping: false,
            hides_pages: false,
        });
        Self { period, is_blind, budget, owner: OnceLock::new(), changes: Changes::new(), state }
    }

    /// A registration of the pages that are now at `addresses`, of which a call uses `used` bytes,
    /// if they recur and can be watched.
    pub(crate) fn acquire(
        &'static self,
        on: &Arc<Interface>,
        (addresses, used): (&Range<usize>, usize),
        access: Access,
    ) -> Option<Arc<MemoryRegion>> {
        if !on.pins_pages || used < LEAST_CACHED {
            return None;
        }
        self.owner.get_or_init(ForkCheck::new);
        let state = &mut *self.state()?;
        if state.is_off {
            return None;
        }
        // A seccomp filter may kill at a call that it does not expect, and may come at any time.
        if let Some(index) = state.entries.iter().rposition(|it| it.holds(on, addresses, access)) {
            let watcher = state.watcher.as_ref().filter(|_| !is_filtered())?;
            let entry = &mut state.entries[index];
            if watcher.is_unchanged(&entry.watch)? {
                (entry.hits, entry.is_idle) = (entry.hits.saturating_add(1), false);
                if entry.hits == PAYING_HITS {
                    state.sightings.forget(&entry.addresses);
                }
                return Some(entry.region.clone());
            }
            state.entries.remove(index);
        }
        if !state.sightings.is_due(addresses, used, on.limits.zero_copy_threshold) || is_filtered()
        {
            return None;
        }
        let admitted = self.admit(state, on, addresses, access);
        if state.entries.is_empty() {
            state.clear();
        }
        admitted.inspect_err(|cause| log!(Debug, "{addresses:#x?} is not cached: {cause}")).ok()
    }

    /// Runs `pin`, and if it is refused, again with the memory that the cache had pinned.
    pub(crate) fn giving_way<T, E>(&self, mut pin: impl FnMut() -> Result<T, E>) -> Result<T, E> {
        pin().or_else(|cause| if self.clear() { pin() } else { Err(cause) })
    }

    /// Stops watching, and ends each registration once no call uses it. Says whether there was one.
    pub(crate) fn clear(&self) -> bool {
        self.state().is_some_and(|mut state| state.clear())
    }

    /// Clears it, and waits for both threads to end.
    pub(crate) fn close(&self) {
        let reaper = self.state().and_then(|mut state| {
            state.clear();
            state.is_reaping = false;
            state.reaper.take()
        });
        let _ = reaper.map(JoinHandle::join);
    }

    /// `None` before the first miss, and in a forked child, which has neither thread and may have
    /// inherited the lock, held.
    fn state(&self) -> Option<MutexGuard<'_, State>> {
        (!self.owner.get()?.is_child()).then(|| lock(&self.state))
    }

    fn admit(
        &'static self,
        state: &mut State,
        on: &Arc<Interface>,
        wanted: &Range<usize>,
        access: Access,
    ) -> io::Result<Arc<MemoryRegion>> {
        state.entries.retain(|it| self.changes.is_intact(it.watch.slot));
        // An alltoallv's span shifts from call to call, so an entry grows to hold them all.
        let is_absorbed = |it: &Entry| {
            it.region.interface.id == on.id && it.access == access && overlap(&it.addresses, wanted)
        };
        let (mut addresses, mut pinned) = (wanted.clone(), 0);
        for Entry { addresses: old, .. } in state.entries.iter().filter(|it| is_absorbed(it)) {
            addresses = addresses.start.min(old.start)..addresses.end.max(old.end);
        }
        for other in state.entries.iter().filter(|it| !is_absorbed(it)) {
            pinned += pages_of(&other.addresses).len();
        }
        let pages = pages_of(&addresses);
        // Nothing is evicted for room, or buffers that take turns would evict each other for ever.
        let slot = (0..SLOTS).find(|&slot| state.entries.iter().all(|it| it.watch.slot != slot));
        let slot = slot.filter(|_| pages.len().saturating_add(pinned) as u64 <= (self.budget)());
        let slot = slot.ok_or_else(|| io::Error::other("the cache has no room"))?;

        if state.watcher.is_none() {
            self.start(state, on).inspect_err(|cause| {
                log!(Info, "registrations are not cached: {cause}");
                state.is_off = true;
            })?;
        }
        let watch = state.watcher.as_ref().expect("it has started").watch(slot, &pages)?;
        if state.entries.iter().any(is_absorbed) {
            state.entries.retain(|it| !is_absorbed(it));
            state.sightings.forget(&addresses);
        }
        let region = Arc::new(register(on, &addresses, access)?);
        if state.hides_pages {
            // A child would crash on the hole in its heap. Deregistering gives the same advice, and
            // this kernel copies pinned pages for the child.
            let start = ptr::with_exposed_provenance_mut(pages.start);
            // SAFETY: the advice changes nothing in this process.
            unsafe { madvise(start, pages.len(), Advice::LinuxDoFork) }?;
        }
        let kept = region.clone();
        state.entries.push(Entry { addresses, access, region, watch, hits: 0, is_idle: false });
        Ok(kept)
    }

    fn start(&'static self, state: &mut State, on: &Arc<Interface>) -> io::Result<()> {
        if (self.is_blind)() {
            return Err(io::Error::other("this kernel's guard pages can replace memory unseen"));
        }
        if !state.is_reaping {
            let _ = state.reaper.take().map(JoinHandle::join);
            state.reaper = Some(sidestep_util::spawn("sidestep-unpin", || self.reap())?);
            state.is_reaping = true;
        }
        let reaper = state.reaper.as_ref().expect("it is reaping").thread().clone();
        let watcher = Watcher::start(&self.changes, reaper)
            .map_err(|cause| io::Error::other(format!("cannot use userfaultfd: {cause}")))?;
        let scratch = &state.watcher.insert(watcher).scratch;
        let _probe = register(on, &(scratch.start..scratch.start + page_size()), Access::Read)?;
        // `MADV_DONTFORK` on one page splits the mapping.
        state.hides_pages = maps::within(scratch)?.len() > 1;
        Ok(())
    }

    /// Unpins freed memory without waiting for a call. The watcher cannot, as that frees and locks.
    fn reap(&self) {
        let mut period_end = Instant::now() + self.period;
        while unless_exiting(|| self.reap_once(&mut period_end)) == Some(true) {
            thread::park_timeout(period_end.saturating_duration_since(Instant::now()));
        }
    }

    /// Says whether to go on.
    fn reap_once(&self, period_end: &mut Instant) -> bool {
        let mut state = lock(&self.state);
        if state.reaper.as_ref().is_none_or(|it| it.thread().id() != thread::current().id()) {
            return false;
        }
        state.entries.retain(|it| self.changes.is_intact(it.watch.slot));
        if Instant::now() >= *period_end {
            *period_end = Instant::now() + self.period;
            let must_yield =
                is_filtered() || state.watcher.as_ref().is_some_and(Watcher::has_rival);
            state.entries.retain(|it| !it.is_idle && !must_yield);
            state.entries.iter_mut().for_each(|it| it.is_idle = Arc::strong_count(&it.region) == 1);
        }
        if state.entries.is_empty() {
            state.clear();
            state.is_reaping = false;
        }
        state.is_reaping
    }
}

impl State {
    fn clear(&mut self) -> bool {
        let had_entries = self.entries.drain(..).count() > 0;
        if let Some(Err(cause)) = self.watcher.take().map(Watcher::stop) {
            log!(Info, "registrations are no longer cached, and their watcher stays: {cause}");
            self.is_off = true;
        }
        self.reaper.iter().for_each(|reaper| reaper.thread().unpark());
        had_entries
    }
}

impl Entry {
    fn holds(&self, on: &Interface, addresses: &Range<usize>, access: Access) -> bool {
        self.region.interface.id == on.id
            && (self.access == Access::ReadWrite || access == Access::Read)
            && self.addresses.start <= addresses.start
            && addresses.end <= self.addresses.end
    }
}

fn register(on: &Arc<Interface>, range: &Range<usize>, access: Access) -> io::Result<MemoryRegion> {
    let place = place(range).ok_or(io::ErrorKind::InvalidInput)?;
    // SAFETY: the interface pins the pages, and no operation uses them once they have changed.
    unsafe { MemoryRegion::new(on, place, access) }.map_err(io::Error::other)
}

/// Most of `ulimit -l` is left to staging and the host MPI, and most of the node to its other ranks.
fn budget() -> u64 {
    let (system, limit) = (rustix::system::sysinfo(), getrlimit(Resource::Memlock).current);
    (system.totalram * u64::from(system.mem_unit) / 16).min(limit.unwrap_or(u64::MAX) / 4)
}
