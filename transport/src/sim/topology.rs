//! Which links a packet takes, how fast each is at any time, and the bound that follows.

use std::fmt;

use super::event_queue::{Picos, SECOND, nanos, picos};
use super::model::{Model, Place};
use crate::flow::Nanos;

/// One direction of a cable, with the queue before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    /// From this node to its switch.
    Adapter(usize),
    /// From this rack to the spine.
    Uplink(usize),
    /// From the spine to this rack.
    Downlink(usize),
    /// From the switch to this node.
    Port(usize),
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Adapter(node) => write!(f, "from node {node}"),
            Self::Uplink(rack) => write!(f, "from rack {rack}"),
            Self::Downlink(rack) => write!(f, "to rack {rack}"),
            Self::Port(node) => write!(f, "to node {node}"),
        }
    }
}

pub(super) struct Topology {
    pub model: Model,
    nodes: usize,
    racks: usize,
    /// The node and rack of each rank.
    homes: Vec<(usize, usize)>,
    /// How many links may be hot, and by how many the hot spots move.
    places: usize,
    stride: usize,
}

impl Topology {
    pub(super) fn new(model: Model) -> Self {
        let (nodes, racks) = (model.nodes(), model.racks());
        let homes = (0..model.ranks).map(|rank| model.node_of(rank));
        let homes = homes.map(|node| (node, node / model.rack_size())).collect();
        let places = if model.hot.place == Place::Port { nodes } else { racks };
        // A prime that does not divide the places visits them all.
        let stride = [3, 5, 7, 11, 13].into_iter().find(|prime| places % prime != 0).unwrap_or(1);
        Self { model, nodes, racks, homes, places, stride }
    }

    /// Every hop, in the order of [`index`](Self::index).
    pub(super) fn hops(&self) -> impl Iterator<Item = Hop> + use<> {
        let (nodes, racks) = (0..self.nodes, 0..self.racks);
        let edge = nodes.clone().map(Hop::Adapter).chain(nodes.map(Hop::Port));
        edge.chain(racks.clone().map(Hop::Uplink)).chain(racks.map(Hop::Downlink))
    }

    pub(super) fn index(&self, hop: Hop) -> usize {
        match hop {
            Hop::Adapter(node) => node,
            Hop::Port(node) => self.nodes + node,
            Hop::Uplink(rack) => 2 * self.nodes + rack,
            Hop::Downlink(rack) => 2 * self.nodes + self.racks + rack,
        }
    }

    /// Ranks of one node need no hop.
    pub(super) fn first_hop(&self, from: usize, to: usize) -> Option<Hop> {
        let node = self.homes[from].0;
        (node != self.homes[to].0).then_some(Hop::Adapter(node))
    }

    pub(super) fn hop_after(&self, hop: Hop, from: usize, to: usize) -> Option<Hop> {
        let (node, rack) = self.homes[to];
        match hop {
            Hop::Adapter(_) if self.crosses_racks(from, to) => {
                Some(Hop::Uplink(self.homes[from].1))
            }
            Hop::Uplink(_) => Some(Hop::Downlink(rack)),
            Hop::Adapter(_) | Hop::Downlink(_) => Some(Hop::Port(node)),
            Hop::Port(_) => None,
        }
    }

    pub(super) fn crosses_racks(&self, from: usize, to: usize) -> bool {
        self.homes[from].1 != self.homes[to].1
    }

    /// A healthy hop's rate over a port's.
    pub(super) fn width(&self, hop: Hop) -> f64 {
        match hop {
            Hop::Adapter(_) => self.model.adapter_speed,
            Hop::Port(_) => 1.0,
            Hop::Uplink(_) | Hop::Downlink(_) => {
                self.model.rack_size() as f64 / self.model.oversubscription
            }
        }
    }

    /// Bytes per picosecond at `time`.
    pub(super) fn rate(&self, hop: Hop, time: Picos) -> f64 {
        let speed = if self.is_hot(hop, time) { self.model.hot.speed } else { 1.0 };
        self.port_rate() * self.width(hop) * speed
    }

    pub(super) fn port_rate(&self) -> f64 {
        self.model.rate / 8.0 / SECOND as f64
    }

    pub(super) fn hot_hops(&self, time: Picos) -> impl Iterator<Item = Hop> + use<> {
        let hop = if self.model.hot.place == Place::Port { Hop::Port } else { Hop::Downlink };
        let (shift, places) = (self.shift(time), self.places);
        spaced(self.model.hot.count, places).map(move |place| hop((place + shift) % places))
    }

    pub(super) fn crossed_nodes(&self) -> impl Iterator<Item = usize> + use<> {
        spaced(self.model.cross.ports, self.nodes)
    }

    pub(super) fn is_cross_flowing(&self, time: Picos) -> bool {
        time.checked_div(picos(self.model.cross.spell)).is_none_or(|spell| spell % 2 == 0)
    }

    /// When the busiest hop could have carried `bytes(from, to)` for every pair, if each node's
    /// hops began at `start(rank)` of its earliest rank.
    pub(super) fn earliest_end(
        &self,
        bytes: impl Fn(usize, usize) -> usize,
        start: impl Fn(usize) -> Nanos,
    ) -> Nanos {
        let mut loads: Vec<_> = self.hops().map(|hop| (hop, 0, Picos::MAX)).collect();
        for from in 0..self.model.ranks {
            for to in 0..self.model.ranks {
                let (len, begins) = (bytes(from, to), picos(start(from).max(start(to))));
                let mut next = self.first_hop(from, to).filter(|_| len > 0);
                while let Some(hop) = next {
                    let (_, load, earliest) = &mut loads[self.index(hop)];
                    (*load, *earliest) = (*load + len, begins.min(*earliest));
                    next = self.hop_after(hop, from, to);
                }
            }
        }
        let framing = self.model.on_the_wire(self.model.packet) as f64 / self.model.packet as f64;
        let loaded = loads.into_iter().filter(|&(_, load, _)| load > 0);
        let ends =
            loaded.map(|(hop, load, from)| self.carried_by(hop, load as f64 * framing, from));
        nanos(ends.max().unwrap_or(0))
    }

    fn carried_by(&self, hop: Hop, mut bytes: f64, mut time: Picos) -> Picos {
        let (hot, cross) = (self.model.hot, self.model.cross);
        let is_crossed = matches!(hop, Hop::Port(node) if is_spaced(node, cross.ports, self.nodes));
        loop {
            let mut rate = self.rate(hop, time);
            if is_crossed && self.is_cross_flowing(time) {
                // Where the other jobs alone overfill the port, this one still wins some of it.
                rate = (rate - cross.load * self.port_rate()).max(rate / 10.0);
            }
            let end = time.saturating_add((bytes / rate) as Picos);
            let periods = [hot.dwell, cross.spell].map(picos).into_iter().filter(|&span| span > 0);
            match periods.map(|span| (time / span + 1) * span).min() {
                Some(change) if change < end => {
                    bytes -= (change - time) as f64 * rate;
                    time = change;
                }
                _ => return end,
            }
        }
    }

    fn is_hot(&self, hop: Hop, time: Picos) -> bool {
        match (hop, self.model.hot.place) {
            (Hop::Port(place), Place::Port) | (Hop::Downlink(place), Place::Rack) => {
                let unshifted = (place + self.places - self.shift(time)) % self.places;
                is_spaced(unshifted, self.model.hot.count, self.places)
            }
            _ => false,
        }
    }

    fn shift(&self, time: Picos) -> usize {
        let moves = time.checked_div(picos(self.model.hot.dwell)).unwrap_or(0);
        (moves % self.places as u64) as usize * self.stride % self.places
    }
}

/// `count` of `0..all`, evenly spaced.
fn spaced(count: usize, all: usize) -> impl Iterator<Item = usize> {
    (0..count.min(all)).map(move |nth| nth * (all / count.min(all)))
}

fn is_spaced(place: usize, count: usize, all: usize) -> bool {
    let spacing = all.checked_div(count.min(all));
    spacing.is_some_and(|spacing| place.is_multiple_of(spacing) && place / spacing < count)
}
