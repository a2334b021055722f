//! What a rank's processor does, and how long that takes: posting, noticing and copying.
//!
//! A rank's code runs in no time. What it costs is added to the rank's backlog, and each operation
//! is issued only when the backlog ahead of it has been worked off.

use std::collections::VecDeque;

use super::event_queue::{Picos, picos};
use super::hosts::{Alarm, Flight, Hosts, Via, loss};

#[derive(Default)]
pub(super) struct Processor {
    pub busy_until: Picos,
    /// The work that arrivals will cause once the rank looks.
    pub unseen: Picos,
    /// Operations that have been posted, with the time at which each is issued.
    pub backlog: VecDeque<(Picos, Flight)>,
}

impl Hosts {
    /// Keeps `rank` busy for `time` longer, and says until when.
    pub(super) fn occupy(&mut self, rank: usize, time: Picos) -> Picos {
        let processor = &mut self.hosts[rank].processor;
        processor.busy_until = processor.busy_until.max(self.fabric.now()) + time;
        processor.busy_until
    }

    pub(super) fn post(&mut self, flight: Flight) {
        if !self.has_started {
            return self.issue(flight);
        }
        let rank = flight.ends.0;
        let node = self.fabric.model().node;
        let work = match flight.via {
            Via::Memory => node.copying(1, flight.transfer.map_or(0, |it| it.len as u64)),
            Via::Adapter => picos(node.post_time) + node.copying(0, flight.message_len()),
        };
        let due = self.occupy(rank as usize, work);
        let backlog = &mut self.hosts[rank as usize].processor.backlog;
        if backlog.is_empty() {
            if due == self.fabric.now() {
                return self.issue(flight);
            }
            self.fabric.alarm(due, Alarm::Issue(rank));
        }
        backlog.push_back((due, flight));
    }

    /// Sends the oldest operation in the backlog of `rank` on its way.
    pub(super) fn issue_next(&mut self, rank: u32) {
        let backlog = &mut self.hosts[rank as usize].processor.backlog;
        let Some((_, flight)) = backlog.pop_front() else { return };
        if let Some(&(due, _)) = backlog.front() {
            self.fabric.alarm(due, Alarm::Issue(rank));
        }
        self.issue(flight);
    }

    /// Starts an operation between two ranks of one node.
    pub(super) fn cross_node(&mut self, flight: Flight) {
        self.within_nodes.push_back(flight);
        self.fabric.alarm_within_node(Alarm::CrossedNode);
    }

    /// Ends the oldest such operation.
    pub(super) fn on_crossed_node(&mut self) {
        let Some(flight) = self.within_nodes.pop_front() else { return };
        let (rank, peer) = flight.ends;
        if self.hosts[rank as usize].is_dead {
            return;
        }
        if self.hosts[peer as usize].is_dead {
            self.hosts[rank as usize].lost.push(peer);
            return self.report(flight.name(), Err(loss()));
        }
        self.last_arrival = self.fabric.now();
        self.land(&flight);
        self.wake(peer);
        self.complete(flight.name());
    }

    /// What it takes to notice the signal of `flight`, and to copy its message out.
    pub(super) fn noticing(&self, flight: &Flight) -> Picos {
        let node = self.fabric.model().node;
        picos(node.notice_time) + node.copying(0, flight.message_len())
    }
}
