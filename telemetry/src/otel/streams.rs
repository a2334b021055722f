//! Top-K: the K busiest streams have series of their own, and all others share one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::histogram::{Histogram, Limits};
use crate::Time;

/// What one rank sends to another in one communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Stream {
    pub hash: u64,
    pub source: usize,
    pub destination: u32,
}

/// What is exported for a stream, since `start`.
pub(super) struct Series {
    pub start: Time,
    pub latency: Histogram,
    pub round_trip: Histogram,
    pub skips: u64,
    pub forced_sends: u64,
}

pub(super) struct Streams {
    most: usize,
    limits: Limits,
    /// The samples in each stream's life. A closed communicator's are forgotten.
    samples: BTreeMap<Stream, u64>,
    top: BTreeMap<Stream, Series>,
    rest: Series,
}

impl Series {
    fn new(limits: Limits) -> Self {
        let (latency, round_trip) = (Histogram::new(limits), Histogram::new(limits));
        Self { start: Time::now(), latency, round_trip, skips: 0, forced_sends: 0 }
    }
}

impl Streams {
    pub(super) fn new(most: usize, limits: Limits) -> Self {
        let (samples, top) = Default::default();
        Self { most, limits, samples, top, rest: Series::new(limits) }
    }

    /// Counts `samples` for the stream, and gives the series that they go to.
    #[inline]
    pub(super) fn series(&mut self, stream: Stream, samples: u64) -> &mut Series {
        if self.most == 0 {
            return &mut self.rest;
        }
        *self.samples.entry(stream).or_default() += samples;
        if self.top.len() < self.most {
            return self.top.entry(stream).or_insert_with(|| Series::new(self.limits));
        }
        self.top.get_mut(&stream).unwrap_or(&mut self.rest)
    }

    /// Every series. `None` stands for the aggregated one.
    pub(super) fn all(&self) -> impl Iterator<Item = (Option<Stream>, &Series)> {
        self.top.iter().map(|(stream, series)| (Some(*stream), series)).chain([(None, &self.rest)])
    }

    /// The streams that should be the top ones, if they are not. In a tie, one that is stays.
    pub(super) fn ranking(&self) -> Option<BTreeSet<Stream>> {
        let mut ranked: Vec<_> = self.samples.iter().collect();
        ranked.sort_by_key(|(stream, samples)| Reverse((**samples, self.top.contains_key(stream))));
        let best: BTreeSet<_> = ranked.into_iter().take(self.most).map(|(it, _)| *it).collect();
        best.iter().any(|stream| !self.top.contains_key(stream)).then_some(best)
    }

    /// Ends the series of all streams but these. Export them first.
    pub(super) fn promote(&mut self, best: &BTreeSet<Stream>) {
        self.top.retain(|stream, _| best.contains(stream));
        for &stream in best {
            self.top.entry(stream).or_insert_with(|| Series::new(self.limits));
        }
    }

    pub(super) fn close(&mut self, hash: u64, source: usize) {
        self.samples.retain(|stream, _| (stream.hash, stream.source) != (hash, source));
    }

    /// Ends the series of closed communicators, which frees their places. Export them first.
    pub(super) fn retire_closed(&mut self) {
        self.top.retain(|stream, _| self.samples.contains_key(stream));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(streams: &mut Streams, hash: u64, destination: u32, samples: u64) {
        for _ in 0..samples {
            streams.series(Stream { hash, source: 0, destination }, 1).latency.record(100);
        }
    }

    fn counts(streams: &Streams) -> Vec<(Option<u32>, u64)> {
        let count = |series: &Series| series.latency.point().map_or(0, |point| point.count);
        streams.all().map(|(it, series)| (it.map(|it| it.destination), count(series))).collect()
    }

    fn of(most: usize) -> Streams {
        Streams::new(most, Limits { size: 160, scale: 20 })
    }

    #[test]
    fn at_zero_everything_is_aggregated() {
        let mut streams = of(0);
        send(&mut streams, 1, 1, 3);
        assert_eq!((counts(&streams), streams.ranking()), (vec![(None, 3)], None));
    }

    #[test]
    fn the_first_k_are_replaced_by_the_busiest() {
        let mut streams = of(2);
        [(3, 2), (2, 5), (1, 2)].into_iter().for_each(|(to, n)| send(&mut streams, 1, to, n));
        assert_eq!(counts(&streams), [(Some(2), 5), (Some(3), 2), (None, 2)]);
        assert_eq!(streams.ranking(), None, "a tie changes nothing");

        send(&mut streams, 1, 1, 1);
        streams.promote(&streams.ranking().unwrap());
        [1, 2, 3].into_iter().for_each(|to| send(&mut streams, 1, to, 1));
        assert_eq!(counts(&streams), [(Some(1), 1), (Some(2), 6), (None, 4)]);
    }

    #[test]
    fn a_closed_communicator_is_exported_once_more_and_gives_up_its_place() {
        let mut streams = of(1);
        send(&mut streams, 1, 1, 9);
        streams.close(1, 0);
        send(&mut streams, 2, 2, 1);
        assert_eq!(counts(&streams), [(Some(1), 9), (None, 1)]);
        streams.retire_closed();
        send(&mut streams, 2, 2, 1);
        assert_eq!(counts(&streams), [(Some(2), 1), (None, 1)]);
    }
}
