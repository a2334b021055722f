//! Measures a team's calls and peers, if anyone will read the figures.

use std::sync::Arc;

use sidestep_transport::flow::Nanos;

use super::lap::Lap;
use super::{Engine, Progress, Wiring};
use crate::args::Block;
use crate::observe::{PeerTotals, RailTotals, Stats};
use crate::{Context, Member};

#[derive(Default)]
pub(crate) struct Meter {
    /// With its key in the recorder.
    stats: Option<(Arc<Stats>, usize)>,
    /// Whether the engine's next call is one of the program's, and is measured.
    pub is_counting: bool,
    /// The program's call that the engine's calls are steps of.
    outer_call: Option<u64>,
    /// How far such steps have put the engine's numbers ahead of the program's.
    steps: u64,
    counted: u64,
    class: usize,
    lap: Option<Lap>,
    entry: Entry,
}

/// The looks at the open call, and who has yet to enter it.
#[derive(Default)]
struct Entry {
    call: u64,
    first_look: Nanos,
    last_look: Nanos,
    /// The peers whose headers had not come at `absent_at`, by their place among the endpoints.
    absent: Vec<usize>,
    absent_at: Nanos,
    /// Whether the peers' round trips include the time until this rank looks.
    answers_by_cpu: bool,
}

impl Meter {
    pub(crate) fn new(context: &Context, members: &[Member], wiring: &Wiring) -> Self {
        let settings = context.settings();
        if settings.report().is_none() && !settings.summary() {
            return Self::default();
        }
        let rails = wiring.rails.iter().map(|rail| RailTotals {
            kind: rail.interface.kind,
            uses_tcp: rail.uses_tcp,
            // UCX's name for an adapter ends with its network namespace.
            device: rail.interface.adapter.split(" in net:").next().unwrap_or_default().into(),
            sent: Default::default(),
        });
        let endpoints = wiring.endpoints.iter().filter(|_| settings.report().is_some());
        let peers = endpoints.map(|endpoint| PeerTotals {
            world_rank: members[endpoint.peer].world_rank,
            ..PeerTotals::default()
        });
        let stats = Arc::new(Stats::new(members.len(), rails.collect(), peers.collect()));
        let entry = Entry {
            absent: Vec::with_capacity(stats.peers.len()),
            answers_by_cpu: wiring.rails.iter().any(|rail| !rail.interface.limits.passive_target),
            ..Entry::default()
        };
        let key = context.recorder().open(stats.clone());
        Self { stats: Some((stats, key)), is_counting: true, entry, ..Self::default() }
    }

    #[inline]
    pub(crate) fn stats(&self) -> Option<&Stats> {
        self.stats.as_ref().map(|(stats, _)| &**stats)
    }

    pub(crate) fn key(&self) -> Option<usize> {
        self.stats.as_ref().map(|(_, key)| *key)
    }

    #[inline]
    pub(crate) fn is_timing(&self) -> bool {
        self.lap.is_some()
    }

    /// Whether the wait for each peer is booked, which takes a look at all of them.
    #[inline]
    pub(crate) fn times_peers(&self) -> bool {
        self.stats().is_some_and(|stats| !stats.peers.is_empty())
    }

    /// The next round of the call waits for other peers.
    pub(crate) fn end_round(&mut self) {
        if let Some((stats, _)) = &self.stats {
            self.entry.settle(stats, |_| false);
            self.entry.call = 0;
        }
    }

    #[inline]
    pub(crate) fn round_trip(&self, index: usize, time: Nanos) {
        if let Some(peer) = self.stats().and_then(|stats| stats.peers.get(index)) {
            peer.round_trips.add(1);
            peer.round_trip_time.add(time.0);
        }
    }
}

impl Engine {
    /// Counts a call of the program's.
    #[inline(always)]
    pub(crate) fn count_call(&mut self, longest_block: usize, is_short: bool) {
        let meter = &mut self.meter;
        let Some((stats, _)) = &meter.stats else { return };
        meter.class = Stats::class_of(longest_block);
        stats.classes[meter.class].calls.add(1);
        let weight = Lap::weight(meter.counted, is_short);
        meter.counted += 1;
        if weight > 0 {
            self.start_lap(weight);
        }
    }

    #[inline(never)]
    fn start_lap(&mut self, weight: u32) {
        if self.meter.counted == 1 {
            self.context.recorder().first_call(self.context.now());
        }
        self.meter.lap = Some(Lap::started(self.context.now(), weight));
    }

    /// Comes before each look at the open call.
    #[inline]
    pub(crate) fn measure_look(&mut self) {
        if self.meter.stats.is_some() {
            self.time_look();
        }
    }

    #[inline(never)]
    fn time_look(&mut self) {
        let Meter { stats: Some((stats, _)), entry, lap, is_counting, .. } = &mut self.meter else {
            return;
        };
        let has_peers = !stats.peers.is_empty();
        if entry.call != self.call.number && (has_peers || !lap.as_ref().is_some_and(Lap::is_exact))
        {
            let now = self.context.now();
            (entry.call, entry.first_look, entry.last_look) = (self.call.number, now, now);
            entry.absent_at = now;
            entry.absent.extend(self.pending.iter().filter(|_| has_peers));
            if *is_counting {
                lap.get_or_insert_default().note_waiting(now);
            }
        } else if has_peers && (entry.answers_by_cpu || !entry.absent.is_empty()) {
            let now = self.context.now();
            entry.settle(stats, |index| self.pairs[index].awaits_header());
            if entry.answers_by_cpu {
                stats.add_gap(now - entry.last_look);
            }
            entry.last_look = now;
        }
    }

    /// Comes after each look that found no fault.
    #[inline]
    pub(crate) fn note_progress(&mut self, progress: Progress) -> Progress {
        if progress != Progress::Idle {
            self.note_movement();
        }
        if progress == Progress::Done && self.meter.stats.is_some() {
            self.measure_end();
        }
        progress
    }

    /// The engine's call is over.
    #[inline(never)]
    pub(crate) fn measure_end(&mut self) {
        let Meter { stats: Some((stats, _)), entry, .. } = &mut self.meter else { return };
        if !entry.absent.is_empty() {
            entry.settle(stats, |_| false);
        }
        if self.meter.outer_call.is_none() {
            self.end_lap();
        }
    }

    fn end_lap(&mut self) {
        if let (Some(lap), Some(stats)) = (self.meter.lap.take(), self.meter.stats()) {
            let now = self.context.now();
            stats.classes[self.meter.class].time.add(lap.time(now).0);
            stats.last_end.set(now.0);
        }
        self.publish_counters();
    }

    pub(crate) fn publish_counters(&self) {
        let Some(stats) = self.meter.stats().filter(|it| !it.peers.is_empty()) else { return };
        for (rail, traffic) in stats.rails.iter().zip(&self.traffic) {
            rail.sent.iter().zip(traffic.sent.by_path()).for_each(|(to, bytes)| to.set(bytes));
        }
        if self.has_network {
            self.flow_stats().for_each(|(index, flow)| stats.peers[index].set_flow(flow));
        }
    }

    /// The number of the open call, as the program would count.
    pub(crate) fn programs_call(&self) -> u64 {
        self.meter.outer_call.unwrap_or(self.call.number.wrapping_sub(self.meter.steps))
    }

    /// The engine's calls from here to [`end_steps`](Self::end_steps) are one of the program's.
    pub(crate) fn begin_steps(&mut self, blocks: &dyn Fn(usize) -> (Block, Block)) {
        if self.meter.is_counting {
            self.count_call(longest_block(self.size(), &mut { blocks }), false);
        }
        self.meter.outer_call = Some(self.programs_call() + 1);
        self.meter.is_counting = false;
    }

    pub(crate) fn end_steps(&mut self) {
        self.meter.steps = self.call.number.wrapping_sub(self.programs_call());
        (self.meter.outer_call, self.meter.is_counting) = (None, self.meter.stats.is_some());
        self.end_lap();
    }

    /// This engine only carries bytes for another, which counts the calls.
    pub(crate) fn count_no_calls(&mut self) {
        self.meter.is_counting = false;
    }
}

#[inline(always)]
pub(crate) fn longest_block(
    size: usize,
    blocks: &mut impl FnMut(usize) -> (Block, Block),
) -> usize {
    let mut longest = 0;
    for peer in 0..size {
        let (send, recv) = blocks(peer);
        longest = longest.max(send.len()).max(recv.len());
    }
    longest
}

impl Entry {
    /// Books the waits for the peers that the last look found. A wait ends with the last look that
    /// missed the peer, so time in which this rank did not look is held against nobody.
    fn settle(&mut self, stats: &Stats, is_absent: impl Fn(usize) -> bool) {
        let (wait, was_waiting) = (self.absent_at - self.first_look, !self.absent.is_empty());
        self.absent.retain(|&index| {
            let stays = is_absent(index);
            if !stays {
                stats.peers[index].add_wait(wait);
            }
            stays
        });
        if was_waiting && self.absent.is_empty() {
            stats.wait.add(wait.0);
        }
        self.absent_at = self.last_look;
    }
}
