//! The virtual clock, and what is due on it.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use crate::flow::Nanos;

/// Picoseconds, as a small packet takes about a nanosecond on a fast link.
pub(super) type Picos = u64;

pub(super) const SECOND: Picos = 1_000_000_000_000;
pub(super) const MILLISECOND: Picos = SECOND / 1000;

pub(super) fn picos(time: Nanos) -> Picos {
    time.0.saturating_mul(1000)
}

pub(super) fn nanos(time: Picos) -> Nanos {
    Nanos(time / 1000)
}

/// Events that all have the same delay come due in order, so they need no heap.
#[derive(Clone, Copy)]
pub(super) enum Fifo {
    Now,
    WithinNode,
    WithinRack,
    AcrossRacks,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry<E> {
    /// The time, and among equal times the order of scheduling. No two are equal.
    due: (Picos, u64),
    event: E,
}

pub(super) struct EventQueue<E> {
    pub now: Picos,
    scheduled: u64,
    heap: BinaryHeap<Reverse<Entry<E>>>,
    fifos: [VecDeque<Entry<E>>; 4],
}

impl<E: Ord> EventQueue<E> {
    pub(super) fn new() -> Self {
        Self { now: 0, scheduled: 0, heap: BinaryHeap::new(), fifos: Default::default() }
    }

    pub(super) fn at(&mut self, time: Picos, event: E) {
        if time <= self.now {
            return self.after(Fifo::Now, 0, event);
        }
        self.scheduled += 1;
        self.heap.push(Reverse(Entry { due: (time, self.scheduled), event }));
    }

    /// `delay` must be the same for every event of `fifo`.
    pub(super) fn after(&mut self, fifo: Fifo, delay: Picos, event: E) {
        self.scheduled += 1;
        let due = (self.now + delay, self.scheduled);
        self.fifos[fifo as usize].push_back(Entry { due, event });
    }

    /// Moves the clock to the earliest event.
    pub(super) fn pop(&mut self) -> Option<E> {
        let heads = self.fifos.iter().enumerate();
        let first = heads.filter_map(|(fifo, entries)| Some((entries.front()?.due, fifo))).min();
        let entry = match first {
            Some((due, fifo)) if self.heap.peek().is_none_or(|other| due < other.0.due) => {
                self.fifos[fifo].pop_front()?
            }
            _ => self.heap.pop()?.0,
        };
        self.now = entry.due.0;
        Some(entry.event)
    }
}
