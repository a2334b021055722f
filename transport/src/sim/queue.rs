//! The queue before one hop: a token bucket, and a record of the delay that it causes.

use std::collections::VecDeque;

use super::event_queue::{Picos, nanos};
use super::packet::Packet;
use super::topology::Hop;
use crate::flow::Nanos;

/// Delays are counted in this many steps per doubling.
const STEPS: u64 = 8;

/// How long a bystander's packet would have waited at one hop, had it come at a random moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueDelay {
    pub hop: Hop,
    pub mean: Nanos,
    /// At most, 99% of the time.
    pub p99: Nanos,
}

pub(super) struct Queue {
    pub hop: Hop,
    /// The packet that is leaving, or is paused.
    pub head: Option<Packet>,
    /// Hops whose heads wait for room here.
    pub paused: VecDeque<usize>,
    urgent: VecDeque<Packet>,
    waiting: VecDeque<Packet>,
    bytes: usize,
    limit: usize,
    burst: usize,
    picos_per_byte: f64,
    /// When the bucket had, or will have, no token left. `None` while it has never been used.
    empty_at: Option<i128>,
    record: Record,
}

#[derive(Default)]
struct Record {
    /// Up to when it is complete, while it is kept.
    until: Option<Picos>,
    time_at_step: Vec<Picos>,
    delay_by_time: f64,
}

impl Queue {
    pub(super) fn new(hop: Hop, rate: f64, burst: usize, limit: usize) -> Self {
        Self {
            hop,
            head: None,
            paused: VecDeque::new(),
            urgent: VecDeque::new(),
            waiting: VecDeque::new(),
            bytes: 0,
            limit,
            burst,
            picos_per_byte: rate.recip(),
            empty_at: None,
            record: Record::default(),
        }
    }

    /// As with `tc qdisc change`, the bucket fills.
    pub(super) fn set_rate(&mut self, rate: f64, now: Picos) {
        self.note(now);
        (self.picos_per_byte, self.empty_at) = (rate.recip(), None);
    }

    /// An empty queue takes any packet, or one that is too short would pass nothing.
    pub(super) fn has_room(&self, packet: &Packet) -> bool {
        self.bytes == 0 || self.bytes + packet.bytes as usize <= self.limit
    }

    pub(super) fn push(&mut self, packet: Packet, now: Picos) {
        self.add(&packet, now);
        self.waiting.push_back(packet);
    }

    /// Like `push`, but ahead of all packets that are not urgent.
    pub(super) fn push_urgent(&mut self, packet: Packet, now: Picos) {
        self.add(&packet, now);
        self.urgent.push_back(packet);
    }

    /// Makes the next packet the head if there is none, and says when it leaves. That takes at
    /// least `least(packet)`.
    pub(super) fn start(&mut self, now: Picos, least: impl Fn(&Packet) -> Picos) -> Option<Picos> {
        if self.head.is_some() {
            return None;
        }
        let packet = self.urgent.pop_front().or_else(|| self.waiting.pop_front())?;
        let full = i128::from(now) - i128::from(self.time_for(self.burst));
        let cost = self.time_for(packet.bytes as usize).max(least(&packet));
        let empty_at = self.empty_at.map_or(full, |at| at.max(full)) + i128::from(cost);
        (self.head, self.empty_at) = (Some(packet), Some(empty_at));
        Some(empty_at.max(now.into()) as Picos)
    }

    pub(super) fn take_head(&mut self, now: Picos) -> Option<Packet> {
        self.note(now);
        let packet = self.head.take()?;
        self.bytes -= packet.bytes as usize;
        Some(packet)
    }

    pub(super) fn set_recording(&mut self, is_on: bool, now: Picos) {
        self.note(now);
        self.record.until = is_on.then_some(now);
    }

    pub(super) fn delay(&self) -> Option<QueueDelay> {
        let steps = &self.record.time_at_step;
        let total: Picos = steps.iter().sum();
        let mut covered = 0;
        let p99 = steps.iter().position(|time| {
            covered += time;
            covered >= total - total / 100
        })?;
        let mean = nanos((self.record.delay_by_time / total as f64) as Picos);
        Some(QueueDelay { hop: self.hop, mean, p99: middle_of_step(p99 as u64) })
    }

    fn add(&mut self, packet: &Packet, now: Picos) {
        self.note(now);
        self.bytes += packet.bytes as usize;
    }

    fn time_for(&self, bytes: usize) -> Picos {
        (bytes as f64 * self.picos_per_byte) as Picos
    }

    /// Comes before every change of the delay.
    fn note(&mut self, now: Picos) {
        let Some(since) = self.record.until.filter(|&since| since < now) else { return };
        let delay = self.time_for(self.bytes);
        let Record { until, time_at_step, delay_by_time } = &mut self.record;
        let step = step_of(nanos(delay)) as usize;
        if time_at_step.len() <= step {
            time_at_step.resize(step + 1, 0);
        }
        time_at_step[step] += now - since;
        *delay_by_time += delay as f64 * (now - since) as f64;
        *until = Some(now);
    }
}

fn step_of(Nanos(delay): Nanos) -> u64 {
    let doublings = u64::from((delay / STEPS).max(1).ilog2());
    doublings * STEPS + (delay >> doublings)
}

fn middle_of_step(step: u64) -> Nanos {
    let doublings = (step / STEPS).saturating_sub(1);
    Nanos(((2 * (step - doublings * STEPS) + 1) << doublings) / 2)
}
