//! The round of peers.

use std::collections::VecDeque;

use super::{Config, Mode, Nanos, Path};

const SEGMENTS_PER_BUDGET: usize = 8;
const LEAST_SEGMENT: usize = 1024;

/// Leave to send one segment. It lapses unless [`Flow::sent`] is the next call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// Who gets it.
    pub peer: usize,
    /// How long it may be.
    pub most: usize,
}

/// A segment in flight.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    peer: usize,
    len: usize,
    sent_at: Nanos,
}

/// What flow control has done about one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerStats {
    /// Segments sent.
    pub segments: u64,
    /// Segments whose round trip was timed.
    pub rtt_samples: u64,
    /// Turns withheld because the peer looked congested.
    pub skips: u64,
    /// Turns given although it still did.
    pub forced_sends: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Standing {
    /// It has nothing that can be sent.
    #[default]
    Idle,
    /// It is in the round, or waits out a skip.
    Queued,
    /// It has its share in flight.
    Full,
}

#[derive(Clone, Default)]
struct Peer {
    standing: Standing,
    in_flight: usize,
    round_trip: Nanos,
    acked_at: Nanos,
    skips_in_a_row: u32,
    stats: PeerStats,
}

impl Peer {
    /// The last round trip, less the time that the peer's queue has had to drain since.
    fn delay(&self, now: Nanos) -> Nanos {
        if self.in_flight > 0 { self.round_trip } else { self.round_trip - (now - self.acked_at) }
    }
}

/// The flow control of one rank in one team. No call's cost grows with the number of peers.
pub struct Flow {
    config: Config,
    path: Path,
    peers: Vec<Peer>,
    round: VecDeque<usize>,
    /// Skipped peers, with the time at which each rejoins the round.
    skipped: VecDeque<(Nanos, usize)>,
    budget: usize,
    /// How many peers divide the budget in this call.
    receivers: usize,
    in_flight: usize,
    /// Up to here, time with something in flight has been counted.
    counted_until: Nanos,
}

impl Flow {
    /// Flow control for peers `0..peers`, starting from what `path` knows.
    pub fn new(config: Config, path: Path, peers: usize) -> Self {
        Self {
            budget: path.budget(&config).max(LEAST_SEGMENT),
            config,
            path,
            peers: vec![Peer::default(); peers],
            round: VecDeque::with_capacity(peers),
            skipped: VecDeque::with_capacity(peers),
            receivers: 1,
            in_flight: 0,
            counted_until: Nanos(0),
        }
    }

    /// A call begins in which `receivers` peers get segments.
    pub fn begin(&mut self, receivers: usize) {
        self.receivers = receivers.max(1);
    }

    /// Whether segments must be acknowledged. If not, [`acked`](Self::acked) is never called.
    pub fn is_paced(&self) -> bool {
        self.config.mode != Mode::Off
    }

    /// `peer` has granted room, and there are bytes for it. Say so again after each segment.
    pub fn ready(&mut self, peer: usize) {
        if self.peers[peer].standing == Standing::Idle {
            self.enqueue(peer);
        }
    }

    /// The next segment to send, if one may go now.
    pub fn next(&mut self, now: Nanos) -> Option<Turn> {
        while let Some(&(_, peer)) = self.skipped.front().filter(|(until, _)| *until <= now) {
            self.skipped.pop_front();
            self.round.push_back(peer);
        }
        let most = self.segment_len();
        if self.is_paced() && self.in_flight + most > self.budget {
            return None;
        }
        loop {
            let peer = self.round.pop_front()?;
            match self.skip_for(peer, now) {
                Some(pause) => self.skipped.push_back((now + pause, peer)),
                None => {
                    self.peers[peer].standing = Standing::Idle;
                    return Some(Turn { peer, most });
                }
            }
        }
    }

    /// When [`next`](Self::next) may have an answer though nothing else has happened.
    pub fn wake_at(&self) -> Option<Nanos> {
        self.skipped.front().map(|&(until, _)| until)
    }

    /// `len` bytes went out in `turn`.
    pub fn sent(&mut self, turn: Turn, len: usize, now: Nanos) -> Segment {
        debug_assert!(len <= turn.most);
        self.peers[turn.peer].stats.segments += 1;
        if self.is_paced() {
            if self.in_flight == 0 {
                self.counted_until = now;
            }
            self.in_flight += len;
            self.peers[turn.peer].in_flight += len;
        }
        Segment { peer: turn.peer, len, sent_at: now }
    }

    /// `segment` is in its peer's memory.
    pub fn acked(&mut self, segment: Segment, now: Nanos) {
        self.in_flight -= segment.len;
        self.path.on_ack(segment.len, now - self.counted_until, self.budget);
        self.counted_until = now;
        self.budget = self.path.budget(&self.config).max(LEAST_SEGMENT);

        let peer = &mut self.peers[segment.peer];
        peer.in_flight -= segment.len;
        peer.round_trip = now - segment.sent_at;
        peer.acked_at = now;
        peer.stats.rtt_samples += 1;
        if peer.standing == Standing::Full {
            self.enqueue(segment.peer);
        }
    }

    /// An empty operation took `round_trip`.
    pub fn probed(&mut self, round_trip: Nanos) {
        self.path.on_probe(round_trip);
    }

    /// The most bytes that may be in flight now.
    pub fn budget(&self) -> usize {
        self.budget
    }

    /// The round trip expected of a segment to a healthy peer, once there is a rate.
    pub fn estimate(&self) -> Option<Nanos> {
        self.path.estimate(self.budget)
    }

    /// What has been learnt.
    pub fn path(&self) -> Path {
        self.path
    }

    /// What has been done about `peer`.
    pub fn stats(&self, peer: usize) -> PeerStats {
        self.peers[peer].stats
    }

    fn segment_len(&self) -> usize {
        if !self.is_paced() {
            return usize::MAX;
        }
        (self.budget / SEGMENTS_PER_BUDGET).max(LEAST_SEGMENT)
    }

    fn enqueue(&mut self, index: usize) {
        let share = (SEGMENTS_PER_BUDGET / self.receivers).max(1);
        // Half a segment of slack, so that a small change in the budget does not change the count.
        let room = self.segment_len().saturating_mul(2 * share - 1) / 2;
        let peer = &mut self.peers[index];
        if peer.in_flight > room {
            peer.standing = Standing::Full;
        } else {
            peer.standing = Standing::Queued;
            self.round.push_back(index);
        }
    }

    /// For how long to skip the peer whose turn it is, if at all.
    fn skip_for(&mut self, index: usize, now: Nanos) -> Option<Nanos> {
        let estimate = self.estimate().filter(|_| self.config.mode == Mode::Rtt)?;
        let tolerated = estimate.0.saturating_mul(100 + u64::from(self.config.threshold_percent));
        let peer = &mut self.peers[index];
        let congested = peer.delay(now).0 > tolerated / 100;
        if congested && peer.skips_in_a_row < self.config.max_skips {
            peer.skips_in_a_row += 1;
            peer.stats.skips += 1;
            return Some(estimate);
        }
        peer.stats.forced_sends += u64::from(congested);
        peer.skips_in_a_row = 0;
        None
    }
}
