//! The round of peers.

use std::collections::VecDeque;

use super::limits::Limits;
use super::path::Ack;
use super::peer::{Peer, PeerStats, State};
use super::{Ceiling, Config, Mode, Nanos, Path};

/// Each tail-loss probe doubles the wait for the next. After these, the transport's own time-out is near.
const MOST_TAIL_PROBES: u32 = 4;
/// A team's first calls all probe. Only the least round trip counts, so later ones seldom need to.
const CALLS_PER_PROBE: u64 = 16;
/// A peer's least round trip is forgotten after one or two of these, as routes change.
const CALLS_PER_WINDOW: u64 = 8;

/// Permission to send one segment. It lapses unless [`Flow::sent`] is the next call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    pub peer: usize,
    /// In bytes.
    pub most: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    peer: usize,
    len: usize,
    sent_at: Nanos,
}

/// The flow control of one rank in one team. No call's cost grows with the number of peers.
pub struct Flow {
    config: Config,
    path: Path,
    limits: Limits,
    peers: Vec<Peer>,
    round: VecDeque<usize>,
    /// Skipped peers, with the time at which each rejoins the round.
    skipped: VecDeque<(Nanos, usize)>,
    /// Peers with something in flight, with the time at which to look for an answer.
    watched: VecDeque<(Nanos, usize)>,
    /// The peers that get segments in this call, and how many of them are at it now.
    receivers: usize,
    active: usize,
    in_flight: usize,
    /// Up to here, time with something in flight has been counted.
    counted_until: Nanos,
    rests_until: Option<Nanos>,
    suspects_loss: bool,
    calls: u64,
}

impl Flow {
    /// Flow control for peers `0..peers`, starting from what `path` knows.
    pub fn new(config: Config, path: Path, peers: usize) -> Self {
        Self {
            limits: Limits::of(&path, &config),
            config,
            path,
            peers: vec![Peer::default(); peers],
            round: VecDeque::with_capacity(peers),
            skipped: VecDeque::with_capacity(peers),
            watched: VecDeque::with_capacity(peers),
            receivers: 1,
            active: 0,
            in_flight: 0,
            counted_until: Nanos(0),
            rests_until: None,
            suspects_loss: false,
            calls: 0,
        }
    }

    /// A call begins in which `receivers` peers get segments. Says whether to time an empty operation.
    pub fn begin(&mut self, receivers: usize) -> bool {
        self.receivers = receivers.max(1);
        self.calls += 1;
        self.is_paced()
            && (self.calls < CALLS_PER_PROBE || self.calls.is_multiple_of(CALLS_PER_PROBE))
    }

    /// Whether segments must be acknowledged. If not, [`acked`](Self::acked) is never called.
    #[inline]
    pub fn is_paced(&self) -> bool {
        self.config.mode != Mode::Off
    }

    /// This call has bytes for the peer at `index`. Says whether to time an empty operation at once.
    ///
    /// A far peer and a congested one both answer late, but queues are empty as a call begins. So a
    /// peer counts as far only in a call that has probed it.
    #[inline]
    pub fn wants_probe(&mut self, index: usize) -> bool {
        let peer = &mut self.peers[index];
        let (last, queue) =
            (std::mem::replace(&mut peer.call, self.calls), self.limits.budget.queue);
        if last == self.calls {
            return false;
        }
        peer.is_probed = peer.least().is_some_and(|it| self.path.detour(it, queue) > Nanos(0));
        if last / CALLS_PER_WINDOW != self.calls / CALLS_PER_WINDOW {
            peer.least = [None, peer.least[0]];
        }
        peer.is_probed
    }

    /// `peer` has sent its CTS, and there are bytes for it. Say so again after each segment.
    #[inline]
    pub fn ready(&mut self, peer: usize) {
        if self.peers[peer].state == State::Idle {
            self.active += usize::from(!self.peers[peer].is_active());
            self.enqueue(peer);
        }
    }

    /// The next segment to send, if one may go now.
    #[inline]
    pub fn next(&mut self, now: Nanos) -> Option<Turn> {
        while let Some(&(_, peer)) = self.skipped.front().filter(|(until, _)| *until <= now) {
            self.skipped.pop_front();
            self.round.push_back(peer);
        }
        self.rests_until.take_if(|until| *until <= now);
        let Limits { token, segment: most, .. } = self.limits;
        if self.is_paced() && (self.in_flight + token > self.budget() || self.rests_until.is_some())
        {
            return None;
        }
        loop {
            let peer = self.round.pop_front().or_else(|| self.end_idle_skip())?;
            match self.skip_for(peer, now) {
                Some(pause) => self.skipped.push_back((now + pause, peer)),
                None => {
                    self.peers[peer].state = State::Idle;
                    self.active -= usize::from(!self.peers[peer].is_active());
                    return Some(Turn { peer, most });
                }
            }
        }
    }

    /// `len` bytes went out in `turn`.
    #[inline]
    pub fn sent(&mut self, turn: Turn, len: usize, now: Nanos) -> Segment {
        debug_assert!(0 < len && len <= turn.most);
        let peer = &mut self.peers[turn.peer];
        peer.stats.segments += 1;
        // Here and not with the turn, which may lapse.
        peer.stats.forced_sends += u64::from(peer.is_forced);
        peer.skips_in_a_row = 0;
        if self.config.mode != Mode::Off {
            if self.in_flight == 0 {
                self.counted_until = now;
            }
            if peer.in_flight == 0 {
                self.active += usize::from(!peer.is_active());
                peer.round_trip = peer.delay(now);
                peer.heard_at = now;
            }
            if !std::mem::replace(&mut peer.is_watched, true) {
                self.watched.push_back((now + self.limits.probe_timeout, turn.peer));
            }
            self.in_flight += len;
            peer.in_flight += len;
        }
        Segment { peer: turn.peer, len, sent_at: now }
    }

    /// `segment` has been acknowledged.
    #[inline]
    pub fn acked(&mut self, segment: Segment, now: Nanos) {
        self.timed(segment.peer, now - segment.sent_at);
        let detour = self.peers[segment.peer].detour;
        let round_trip = now - segment.sent_at - detour;
        let (rest, busy) = (self.limits.rest(self.in_flight, round_trip), now - self.counted_until);
        let mut ack = Ack { bytes: segment.len, busy, detour, in_flight: self.in_flight };
        self.in_flight -= segment.len;
        self.rests_until = self.rests_until.max((rest.0 > 0).then(|| now + rest));
        if let Some(until) = self.rests_until.filter(|_| self.in_flight == 0) {
            ack.busy += until - now;
        }
        if self.path.on_ack(ack, self.budget(), &self.config) {
            let before = self.budget();
            self.update_limits();
            // While the queue grows fast, a loss must be noticed before it leads to time-outs.
            let has_jumped = self.path.grows_quickly() && self.budget() > before;
            self.suspects_loss |= has_jumped && self.config.knows_own_losses;
        }
        self.counted_until = now;

        let peer = &mut self.peers[segment.peer];
        peer.in_flight -= segment.len;
        (peer.round_trip, peer.heard_at, peer.tail_probes) = (round_trip, now, 0);
        peer.stats.rtt_samples += 1;
        self.active -= usize::from(!peer.is_active());
        self.suspects_loss |= peer.round_trip > self.limits.tolerated;
        if peer.state == State::Full {
            self.enqueue(segment.peer);
        }
    }

    /// A peer that has been silent for too long, and should be sent an empty operation.
    ///
    /// If the last packet on a link is dropped, nothing follows to show the gap, and the transport
    /// waits out a time-out of many round trips. A tail-loss probe is that following packet.
    pub fn overdue(&mut self, now: Nanos) -> Option<usize> {
        let probe_timeout = self.limits.probe_timeout;
        while let Some(&(_, index)) = self.watched.front().filter(|(due, _)| *due <= now) {
            self.watched.pop_front();
            let peer = &mut self.peers[index];
            peer.is_watched = peer.in_flight > 0 && peer.tail_probes < MOST_TAIL_PROBES;
            if peer.is_watched {
                self.watched.push_back((now + Nanos(probe_timeout.0 / 2), index));
                if (now - peer.heard_at - peer.detour).0 >> peer.tail_probes >= probe_timeout.0 {
                    peer.tail_probes += 1;
                    return Some(index);
                }
            }
        }
        None
    }

    /// When [`next`](Self::next) or [`overdue`](Self::overdue) may have an answer though nothing
    /// else has happened.
    pub fn wake_at(&self) -> Option<Nanos> {
        let watched = self.watched.front().filter(|_| self.in_flight > 0);
        let due = self.skipped.front().into_iter().chain(watched).map(|&(at, _)| at);
        due.chain(self.rests_until).min()
    }

    /// Posting an empty operation took this long.
    pub fn posted_probe(&mut self, took: Nanos) {
        self.path.on_empty_post(took, &self.config);
    }

    /// An operation to the peer at `index` took `round_trip`.
    #[inline]
    pub fn timed(&mut self, index: usize, round_trip: Nanos) {
        self.path.on_round_trip(round_trip);
        let peer = &mut self.peers[index];
        peer.least[0] = Some(peer.least[0].map_or(round_trip, |least| least.min(round_trip)));
        let least = peer.least().filter(|_| peer.is_probed);
        peer.detour =
            least.map_or(Nanos(0), |least| self.path.detour(least, self.limits.budget.queue));
    }

    /// Whether to look for a loss: since the last time of asking, a round trip was long enough to
    /// hide a resend, or the budget has jumped where no other job's loss can pass for ours.
    pub fn take_suspicion(&mut self) -> bool {
        std::mem::take(&mut self.suspects_loss)
    }

    /// The network has dropped something that this rank's adapter sent.
    pub fn lost(&mut self) {
        self.path.on_loss(self.budget(), &self.config);
        self.update_limits();
    }

    /// What to tell every peer on entering a call: where this rank has backed off to, if it has.
    pub fn announce(&mut self) -> Option<Ceiling> {
        let ceiling = self.path.take_ceiling(&self.config)?;
        self.path.adopt(ceiling);
        self.update_limits();
        Some(ceiling)
    }

    /// A peer has announced `ceiling`.
    pub fn heed(&mut self, ceiling: Ceiling) {
        if self.path.exceeds(ceiling, &self.config) {
            self.path.adopt(ceiling);
            self.update_limits();
        }
    }

    /// By how much one segment may take the bytes in flight past the budget.
    pub fn overdraft(&self) -> usize {
        self.limits.segment - self.limits.token
    }

    /// The bytes that may be in flight now.
    #[inline]
    pub fn budget(&self) -> usize {
        self.limits.budget.total()
    }

    /// The round trip expected of a segment to a healthy peer, once there is a rate.
    pub fn estimate(&self) -> Option<Nanos> {
        self.limits.estimate
    }

    pub fn path(&self) -> Path {
        self.path
    }

    pub fn stats(&self, peer: usize) -> PeerStats {
        self.peers[peer].stats
    }

    #[inline]
    fn enqueue(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if self.limits.is_share_used(peer, self.active, self.receivers) {
            peer.state = State::Full;
        } else {
            peer.state = State::Queued;
            self.round.push_back(index);
        }
    }

    /// A skip must not leave both a token and the skipped peer's port unused.
    fn end_idle_skip(&mut self) -> Option<usize> {
        let &(_, peer) =
            self.skipped.front().filter(|&&(_, peer)| self.peers[peer].in_flight == 0)?;
        self.skipped.pop_front();
        Some(peer)
    }

    /// For how long to skip the peer whose turn it is, if at all.
    #[inline]
    fn skip_for(&mut self, index: usize, now: Nanos) -> Option<Nanos> {
        // A sole peer is late because its answers wait behind its own data. A skip would idle the link.
        let is_sole = self.peers.len() == 1;
        let peer = &mut self.peers[index];
        let is_worth_skipping = self.config.mode == Mode::Rtt
            && !is_sole
            && peer.delay(now) > self.limits.tolerated
            && (peer.in_flight > 0 || !self.round.is_empty());
        if is_worth_skipping && peer.skips_in_a_row < self.config.max_skips {
            peer.skips_in_a_row += 1;
            peer.stats.skips += 1;
            return self.limits.estimate;
        }
        peer.is_forced = is_worth_skipping;
        None
    }

    fn update_limits(&mut self) {
        self.limits = Limits::of(&self.path, &self.config);
    }
}
