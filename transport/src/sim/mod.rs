//! A simulated network on a virtual clock: one thread runs every rank, and one seed gives one run.
//!
//! From the bottom: `fabric` carries packets through queues, `connection` repairs what it drops,
//! `hosts` turns operations into messages and charges the ranks for their own work, and `endpoint`
//! is the [`Transport`](crate::Transport). The clock moves only in [`Network::advance`].

mod connection;
mod endpoint;
mod event_queue;
mod fabric;
mod host;
mod hosts;
mod memory;
mod model;
mod packet;
mod queue;
mod random;
#[cfg(test)]
mod tests;
mod topology;
mod window;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

pub use self::endpoint::Endpoint;
use self::event_queue::{nanos, picos};
pub use self::host::{Awaited, Usage};
use self::hosts::Hosts;
pub use self::hosts::{Event, Landing};
pub use self::memory::{Misuse, UserMemory};
pub use self::model::{
    CrossTraffic, HotSpots, Model, Node, Place, Quirks, Recovery, Sharing, Target,
};
use self::packet::{Alarm, Via};
pub use self::queue::QueueDelay;
pub use self::random::Random;
pub use self::topology::Hop;
use crate::flow::Nanos;

/// The virtual time of one [`Network`].
#[derive(Clone, Default)]
pub struct Clock(Arc<AtomicU64>);

impl Clock {
    pub fn now(&self) -> Nanos {
        Nanos(self.0.load(Ordering::Relaxed))
    }
}

/// A handle on one simulated network. Clones share it.
#[derive(Clone)]
pub struct Network {
    hosts: Arc<Mutex<Hosts>>,
    clock: Clock,
}

impl Network {
    /// A network on which, until [`start`](Self::start), operations complete at once.
    pub fn new(model: Model, seed: u64) -> Self {
        Self { hosts: Arc::new(Mutex::new(Hosts::new(model, seed))), clock: Clock::default() }
    }

    /// The transport of `rank` through its adapter. Ask once for each.
    pub fn endpoint(&self, rank: usize) -> Endpoint {
        Endpoint::new(self.hosts.clone(), rank, Via::Adapter)
    }

    /// Its transport to the other ranks of its node. Ask once for each.
    pub fn shared_memory(&self, rank: usize) -> Endpoint {
        Endpoint::new(self.hosts.clone(), rank, Via::Memory)
    }

    pub fn sharing(&self) -> Sharing {
        self.hosts().fabric.model().node.sharing
    }

    pub fn post_time(&self) -> Nanos {
        self.hosts().fabric.model().node.post_time
    }

    pub fn clock(&self) -> Clock {
        self.clock.clone()
    }

    /// From now on operations travel.
    pub fn start(&self) {
        self.hosts().has_started = true;
    }

    /// Runs the clock to the next event, if there is one, and appends what has landed.
    pub fn advance(&self, landings: &mut Vec<Landing>) -> Result<Option<Event>, Misuse> {
        let mut hosts = self.hosts();
        let event = hosts.next();
        self.clock.0.store(nanos(hosts.fabric.now()).0, Ordering::Relaxed);
        landings.append(&mut hosts.landings);
        hosts.misuse.map_or(Ok(event), Err)
    }

    /// Asks for [`Event::Alarm`] at `time`.
    pub fn set_alarm(&self, time: Nanos, tag: u64) {
        self.hosts().fabric.alarm(picos(time), Alarm::Driver(tag));
    }

    /// Asks for [`Event::News`] of `rank`, whose application has these buffers.
    pub fn listen(&self, rank: usize, memory: UserMemory) {
        let host = &mut self.hosts().hosts[rank];
        (host.is_listening, host.memory.user) = (true, memory);
    }

    pub fn stop_listening(&self, rank: usize) {
        self.hosts().hosts[rank].is_listening = false;
    }

    /// Lets `rank` serve what waits for its CPU. Appends what has landed, and the peers that have
    /// signalled or completed something since the last look.
    pub fn look(&self, rank: usize, landings: &mut Vec<Landing>, peers: &mut Vec<usize>) {
        let mut hosts = self.hosts();
        hosts.read(rank);
        landings.append(&mut hosts.landings);
        peers.append(&mut hosts.hosts[rank].touched);
        let work = std::mem::take(&mut hosts.hosts[rank].processor.unseen);
        hosts.occupy(rank, work);
    }

    /// `rank` has made `copies` of `bytes` in all, which delays all that it does next.
    pub fn charge_copies(&self, rank: usize, copies: u64, bytes: u64) {
        let mut hosts = self.hosts();
        let time = hosts.fabric.model().node.copying(copies, bytes);
        hosts.occupy(rank, time);
    }

    /// When `rank` will have done all that it has been charged for.
    pub fn idle_at(&self, rank: usize) -> Nanos {
        nanos(self.hosts().occupy(rank, 0))
    }

    /// `rank` may have stored to memory that the others on its node have mapped.
    pub fn wake_neighbours(&self, rank: usize) {
        let mut hosts = self.hosts();
        let &Model { ranks, ranks_per_node, .. } = hosts.fabric.model();
        let first = rank - rank % ranks_per_node;
        for other in (first..ranks.min(first + ranks_per_node)).filter(|&other| other != rank) {
            hosts.wake(other as u32);
        }
    }

    pub fn usage(&self, rank: usize) -> Usage {
        self.hosts().hosts[rank].usage
    }

    /// The bytes of the library's own memory that the peers of `rank` can reach now.
    pub fn library_bytes(&self, rank: usize) -> usize {
        self.hosts().hosts[rank].memory.library_bytes()
    }

    pub fn operations(&self, rank: usize, peer: usize) -> u32 {
        self.hosts().hosts[rank].links[peer].operations
    }

    /// Cuts `rank` off, with all that is under way to and from it. Its peers learn of it later.
    pub fn kill(&self, rank: usize) {
        self.hosts().kill(rank);
    }

    /// What `rank` has had in flight.
    pub fn awaited(&self, rank: usize) -> Awaited {
        self.hosts().hosts[rank].awaited
    }

    /// When new bytes last arrived, and how many operations are under way.
    pub fn activity(&self) -> (Nanos, usize) {
        let hosts = self.hosts();
        (nanos(hosts.last_arrival), hosts.under_way())
    }

    /// The earliest time by which the links could carry `bytes(from, to)` for every pair of ranks,
    /// if each rank were ready at `start(rank)`.
    pub fn earliest_end(
        &self,
        bytes: impl Fn(usize, usize) -> usize,
        start: impl Fn(usize) -> Nanos,
    ) -> Nanos {
        self.hosts().fabric.topology.earliest_end(bytes, start)
    }

    /// While it is on, drops and queueing delay are added to what was counted before.
    pub fn set_recording(&self, is_on: bool) {
        self.hosts().fabric.set_recording(is_on);
    }

    /// The ranks' packets that were dropped, a train counting as one.
    pub fn drops(&self) -> u64 {
        self.hosts().fabric.drops
    }

    /// The delay at the switch queue whose mean was longest.
    pub fn longest_delay(&self) -> Option<QueueDelay> {
        self.hosts().fabric.longest_delay()
    }

    fn hosts(&self) -> MutexGuard<'_, Hosts> {
        sidestep_util::lock(&self.hosts)
    }
}
