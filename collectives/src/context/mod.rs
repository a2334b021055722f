//! What the teams of one process share: settings, memory, transports and their connections.

mod aside;
mod buffer;
mod stand_in;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::time::Instant;

use crossbeam_queue::SegQueue;
use sidestep_transport::flow::Nanos;
use sidestep_transport::shm::Heap;
use sidestep_transport::{self as transport, Kind, ProcessId};

pub(crate) use self::aside::Forming;
pub use self::buffer::Buffer;
use self::stand_in::StandIn;
use crate::memory::lazy::Lazy;
use crate::memory::{Interface, Registration, open};
use crate::observe::Recorder;
use crate::protocol::Wiring;
use crate::{Counters, Reason, Settings};

/// How many retired teams are looked at whenever a team comes or goes.
const REAPED_AT_ONCE: usize = 4;

/// Settings, memory and transports that teams borrow. One per process is enough.
///
/// Clones share everything. Transports open when a team first needs them, and close when the last
/// clone, team and buffer is gone.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    settings: Settings,
    recorder: Recorder,
    started: Instant,
    id: Lazy<ProcessId>,
    heap: Lazy<Arc<Heap>>,
    interfaces: [Lazy<Arc<Interface>>; Kind::ALL.len()],
    /// Those of [`Context::allocate`] that have not been released.
    allocations: AtomicUsize,
    rdma_objection: OnceLock<Reason>,
    needs_all_links: AtomicBool,
    teams: Mutex<Teams>,
    registrations: Mutex<Vec<Arc<Registration>>>,
    memlock_notice: Once,
    stand_in: Option<StandIn>,
    spare_flags: SegQueue<usize>,
}

#[derive(Default)]
struct Teams {
    live: usize,
    forming: usize,
    is_aside: bool,
    spurned_rdma: Option<Reason>,
    /// Dropped teams whose mailboxes a peer may still write to.
    retired: VecDeque<Wiring>,
}

impl Context {
    /// A context that has opened nothing yet.
    pub fn new(settings: Settings) -> Self {
        Self::with(settings, None)
    }

    fn with(settings: Settings, stand_in: Option<StandIn>) -> Self {
        Self(Arc::new(Shared {
            recorder: Recorder::new(&settings),
            settings,
            started: Instant::now(),
            id: Lazy::default(),
            heap: Lazy::default(),
            allocations: AtomicUsize::new(0),
            rdma_objection: OnceLock::new(),
            needs_all_links: AtomicBool::new(false),
            interfaces: Default::default(),
            teams: Mutex::default(),
            registrations: Mutex::default(),
            memlock_notice: Once::new(),
            stand_in,
            spare_flags: SegQueue::new(),
        }))
    }

    /// The settings that it was made with.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// The sum over its teams that have been dropped.
    pub fn counters(&self) -> Counters {
        self.0.recorder.counters()
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        &self.0.recorder
    }

    pub(crate) fn now(&self) -> Nanos {
        match &self.0.stand_in {
            None => Nanos(self.0.started.elapsed().as_nanos() as u64),
            Some(stand_in) => stand_in.clock.now(),
        }
    }

    pub(crate) fn id(&self) -> transport::Result<ProcessId> {
        self.0.id.get_or_init(ProcessId::fresh)
    }

    pub(crate) fn heap(&self) -> transport::Result<Arc<Heap>> {
        self.0.heap.get_or_init(|| Heap::new().map(Arc::new))
    }

    pub(crate) fn interface(&self, kind: Kind) -> transport::Result<Arc<Interface>> {
        self.0.interfaces[kind as usize].get_or_init(|| {
            let _guard = sidestep_util::StdioGuard::hold();
            Ok(Arc::new(Interface::new(kind, open::open(kind, self.settings(), &self.heap()?)?)))
        })
    }

    /// Fails if reaching `peers` through the interface would bring the process near one of its limits.
    pub(crate) fn check_room(
        &self,
        kind: Kind,
        peers: impl Iterator<Item = ProcessId>,
    ) -> transport::Result<()> {
        let interface = self.0.interfaces[kind as usize].get();
        let is_new = |&peer: &_| match &interface {
            Some(interface) => !interface.with(|transport| transport.has_met(peer)),
            None => kind == Kind::Shm,
        };
        transport::shm::check_room(peers.filter(is_new).count(), interface.is_none())
    }

    pub(crate) fn allocate(&self, len: usize) -> transport::Result<NonNull<u8>> {
        // First, so that the heap is not shed meanwhile.
        self.0.allocations.fetch_add(1, Ordering::Relaxed);
        self.heap().and_then(|heap| heap.allocate(len)).inspect_err(|_| {
            self.0.allocations.fetch_sub(1, Ordering::Relaxed);
        })
    }

    /// Frees what [`allocate`](Self::allocate) gave, and says whether it was that.
    ///
    /// # Safety
    /// Nothing may use the allocation any more.
    pub(crate) unsafe fn release(&self, start: *mut u8) -> bool {
        let Some(heap) = self.0.heap.get().filter(|heap| heap.key(start, 1).is_some()) else {
            return false;
        };
        if !heap.is_inherited() {
            self.0
                .open_interfaces()
                .for_each(|interface| interface.forget_allocation(start.addr()));
        }
        // SAFETY: the caller's promise.
        let is_released = unsafe { heap.release(start) };
        self.0.allocations.fetch_sub(is_released.into(), Ordering::Release);
        is_released
    }

    /// Says once that user buffers are being staged, if the cause is the limit on pinned memory.
    pub(crate) fn notice_memlock(&self, cause: &transport::Error) {
        if !matches!(cause, transport::Error::Memlock { .. }) {
            return;
        }
        self.0.memlock_notice.call_once(|| {
            sidestep_util::warn(format_args!("buffers are staged, which costs a copy: {cause}"));
        });
    }

    /// The pages of the GPU flags of dropped teams, which a peer's stream may still read.
    pub(crate) fn spare_flags(&self) -> &SegQueue<usize> {
        &self.0.spare_flags
    }

    /// Whether its later teams are to connect every pair as they form.
    pub(crate) fn needs_all_links(&self) -> &AtomicBool {
        &self.0.needs_all_links
    }

    pub(crate) fn count(&self, counters: &Counters) {
        self.0.recorder.count(counters);
    }

    pub(crate) fn team_formed(&self) {
        let mut teams = self.0.teams();
        teams.live += 1;
        teams.reap();
    }

    pub(crate) fn team_dropped(&self, wiring: Wiring) {
        let mut teams = self.0.teams();
        teams.live -= 1;
        teams.retired.push_back(wiring);
        teams.reap();
        self.0.shed(&mut teams);
    }

    /// Whether this process is a fork of the one that used the context.
    pub(crate) fn is_inherited(&self) -> bool {
        self.0.heap.get().is_some_and(|heap| heap.is_inherited())
    }

    /// Closes the transports, unless a team still needs them. Allocations stay valid.
    pub(crate) fn close(&self) {
        self.0.close();
    }
}

impl Context {
    /// Those that any call may use.
    pub(crate) fn registrations(&self) -> MutexGuard<'_, Vec<Arc<Registration>>> {
        self.0.registrations.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Teams {
    fn reap(&mut self) {
        for _ in 0..self.retired.len().min(REAPED_AT_ONCE) {
            if let Some(mut wiring) = self.retired.pop_front()
                && !wiring.is_quiet()
            {
                self.retired.push_back(wiring);
            }
        }
    }
}

impl Shared {
    fn teams(&self) -> MutexGuard<'_, Teams> {
        self.teams.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn open_interfaces(&self) -> impl Iterator<Item = Arc<Interface>> {
        self.interfaces.iter().filter_map(Lazy::get)
    }

    fn close(&self) {
        let mut teams = self.teams();
        if teams.live > 0 {
            return;
        }
        for interface in &self.interfaces {
            // An interface that was never opened must not open afterwards.
            if let Ok(interface) = interface.get_or_init(|| Err(closed())) {
                interface.close();
            }
        }
        teams.retired.clear();
        teams.is_aside = false;
    }
}

fn closed() -> transport::Error {
    transport::Error::Unavailable("the transport is closed".into())
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.heap.get().is_some_and(|heap| heap.is_inherited()) {
            // The connections are the parent's.
            std::mem::forget(std::mem::take(&mut self.interfaces));
            std::mem::forget(std::mem::take(&mut self.teams));
        } else {
            self.close();
        }
    }
}
