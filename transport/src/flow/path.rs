//! What acknowledgements and losses have taught about the network, and the budget that follows.

use std::num::NonZeroU8;

use super::{Config, Nanos};

/// A budget has at least this many segments, or half as many that are short.
pub(super) const LEAST_TOKENS: usize = 8;
/// Sending this much more than the pipe holds is what lets the measured rate rise.
const PIPE_GAIN: f64 = 1.25;
/// A segment is long enough once it takes this many times what an operation costs. Longer ones
/// would mean fewer tokens, and more bytes stuck behind each congested peer.
const COSTS_PER_SEGMENT: u64 = 32;
/// Posting that takes longer than this is done by the kernel, and the peer's side costs as much again.
const SLOW_POST: Nanos = Nanos::micros(5);
const POSTS_TO_TRUST: u8 = 3;
/// The queue stops growing at this much, in time or in bytes, on top of one pipe. More would
/// only delay acknowledgements, and spread pauses through a lossless fabric.
const QUEUE_TIME: Nanos = Nanos::millis(4);
const QUEUE_BYTES: f64 = 393216.0;
/// What may be queued before anything is known.
const FIRST_QUEUE: f64 = 32768.0;
/// Whatever is lost, this much may be queued, or else posting would cost more than sending.
const LEAST_QUEUE: f64 = 16384.0;
const LEAST_QUEUE_TIME: Nanos = Nanos::micros(50);
const LEAST_QUEUE_BYTES: f64 = 131072.0;
/// The queue's growth per acknowledged budget: until the first loss, and after it.
const EARLY_GROWTH: f64 = 0.08;
const LATE_GROWTH: f64 = 0.0003;
/// Early growth passes this in one sample, as does a floor that follows a rising rate.
const JUMP: f64 = 1.0625;
/// What a loss leaves of the queue. By the first one, fast growth has overshot.
const FIRST_BACKOFF: f64 = 0.5;
const BACKOFF: f64 = 0.65;
/// A loss shows a round trip or two after its cause, so this many budgets must pass between cuts.
const BUDGETS_PER_CUT: usize = 3;
const BUDGETS_PER_SAMPLE: usize = 2;

/// The estimates behind the budget. They outlast a call, and seed a new team.
#[derive(Clone, Copy, Debug, Default)]
pub struct Path {
    /// The least round trip. Segments count too, as the first probes may all meet queues.
    base: Option<Nanos>,
    /// The least time that posting an empty operation has taken, and how often it was timed.
    posting: Nanos,
    posts: u8,
    /// A moving average of acknowledged bytes per nanosecond.
    rate: Option<f64>,
    /// The bytes that the network is trusted to queue. Delay cannot reveal this; only loss can.
    queue: Option<f64>,
    /// The bytes acknowledged since the queue was last cut, if it ever was.
    since_cut: Option<usize>,
    /// The queue at the first loss that the team has not been told of.
    unannounced_loss_at: Option<f64>,
    sample: Sample,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sample {
    bytes: usize,
    time: Nanos,
    /// The bytes that were acknowledged while at least half of the budget was in use.
    saturated: usize,
}

/// An acknowledgement, as the path sees it.
pub(super) struct Ack {
    pub bytes: usize,
    /// The time with something in flight since the last one.
    pub busy: Nanos,
    /// What was in flight just before it.
    pub in_flight: usize,
}

/// What an acknowledgement has done to the estimates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Update {
    None,
    /// They may have changed.
    Adjusted,
    /// The queue has grown by so much that it may have overshot.
    Jumped,
}

/// The bytes that may be in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    /// Those on their way, which wait nowhere.
    pub pipe: usize,
    /// Those that may wait at a port.
    pub queue: usize,
}

impl Budget {
    pub(super) fn total(self) -> usize {
        self.pipe + self.queue
    }
}

/// The queue that a rank has backed off to, in one byte: eighths of a doubling, from 256 bytes.
///
/// Ranks pass these round, because they must agree. Acknowledgements wait behind the data of the
/// rank that gives them, so one that queues more than its peers starves them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ceiling(pub NonZeroU8);

impl Ceiling {
    fn of(bytes: f64) -> Option<Self> {
        NonZeroU8::new(((bytes / 256.0).log2() * 8.0).round().max(1.0) as u8).map(Self)
    }

    fn bytes(self) -> f64 {
        256.0 * (f64::from(self.0.get()) / 8.0).exp2()
    }
}

impl Path {
    #[inline]
    pub(super) fn on_round_trip(&mut self, round_trip: Nanos) {
        self.base = Some(self.base.map_or(round_trip, |base| base.min(round_trip)));
    }

    /// A post that was descheduled looks costly. A rank that believed it would queue far more than its
    /// peers and starve them, so a few posts must agree, and a much quicker one takes the queue back.
    pub(super) fn on_empty_post(&mut self, took: Nanos, config: &Config) {
        let was_misled = self.posts >= POSTS_TO_TRUST && took.0 < self.posting.0 / 2;
        self.posting = if self.posts == 0 { took } else { self.posting.min(took) };
        self.posts = self.posts.saturating_add(1);
        if was_misled {
            self.queue = self.queue.map(|queue| queue.min(self.longest_queue(config)));
        }
    }

    #[inline]
    pub(super) fn on_ack(&mut self, ack: Ack, budget: usize, config: &Config) -> Update {
        let sample = &mut self.sample;
        sample.bytes += ack.bytes;
        sample.time += ack.busy;
        sample.saturated += if 2 * ack.in_flight >= budget { ack.bytes } else { 0 };
        let is_due = sample.bytes >= BUDGETS_PER_SAMPLE * budget && sample.time.0 > 0;
        if is_due { self.take_sample(config) } else { Update::None }
    }

    /// The network has dropped something.
    pub(super) fn on_loss(&mut self, budget: usize, config: &Config) {
        if self.since_cut.is_none_or(|bytes| bytes >= BUDGETS_PER_CUT * budget) {
            let queue = self.queue(config);
            self.unannounced_loss_at.get_or_insert(queue);
            let kept = if self.since_cut.is_some() { BACKOFF } else { FIRST_BACKOFF };
            self.queue = Some(queue * kept);
            self.since_cut = Some(0);
        }
    }

    /// What to tell the team, if there has been a loss since the last time.
    pub(super) fn take_ceiling(&mut self, config: &Config) -> Option<Ceiling> {
        // Cuts beyond the second mostly paid for peers that had not cut yet.
        let least = self.unannounced_loss_at.take()? * BACKOFF.powi(2);
        Ceiling::of(self.queue(config).max(least))
    }

    /// Takes the queue that the team has backed off to.
    pub(super) fn adopt(&mut self, ceiling: Ceiling) {
        self.queue = Some(ceiling.bytes());
        self.since_cut = Some(0);
    }

    /// Whether `ceiling` is below the queue.
    pub(super) fn exceeds(&self, ceiling: Ceiling, config: &Config) -> bool {
        self.queue(config) > ceiling.bytes()
    }

    pub(super) fn budget(&self, config: &Config) -> Budget {
        let scaled = |bytes: f64| (bytes * f64::from(config.budget_percent) / 100.0) as usize;
        Budget { pipe: scaled(PIPE_GAIN * self.pipe()), queue: scaled(self.queue(config)) }
    }

    /// The round trip of a segment on a healthy path, the sender's own queue included.
    pub(super) fn estimate(&self, budget: usize) -> Option<Nanos> {
        Some(self.base.unwrap_or_default() + Nanos((budget as f64 / self.rate?) as u64))
    }

    /// The shortest segment whose own cost hardly counts.
    pub(super) fn cheap_segment(&self, config: &Config) -> f64 {
        let is_slow = self.posts >= POSTS_TO_TRUST && self.posting > SLOW_POST;
        let cost = config.operation_cost.0.max(if is_slow { 2 * self.posting.0 } else { 0 });
        self.bytes_in(Nanos(cost * COSTS_PER_SEGMENT))
    }

    /// What this rank sends in `time`.
    fn bytes_in(&self, time: Nanos) -> f64 {
        self.rate.unwrap_or(0.0) * time.0 as f64
    }

    fn take_sample(&mut self, config: &Config) -> Update {
        let before = self.queue(config);
        let Sample { bytes, time, saturated } = std::mem::take(&mut self.sample);
        self.since_cut = self.since_cut.map(|before| before.saturating_add(bytes));
        // With few peers left the budget lies idle. The rate then measures those peers, and would
        // make a slow one look normal.
        let is_saturated = 4 * saturated >= 3 * bytes;
        let sample = bytes as f64 / time.0 as f64;
        self.rate = Some(match self.rate {
            None => sample,
            // On a long path the budget itself holds the rate down, so good news counts more.
            Some(rate) if sample > rate => rate + (sample - rate) / 2.0,
            Some(rate) if is_saturated => rate + (sample - rate) / 8.0,
            Some(rate) => rate,
        });

        let most = self.longest_queue(config);
        let growth = if self.since_cut.is_some() { LATE_GROWTH } else { EARLY_GROWTH };
        let queue = self.queue(config);
        if is_saturated && queue < most {
            self.queue = Some(most.min(queue * (1.0 + growth * BUDGETS_PER_SAMPLE as f64)));
        }
        if self.queue(config) > before * JUMP { Update::Jumped } else { Update::Adjusted }
    }

    /// Where operations are costly, the queue grows further, until it holds enough cheap segments.
    fn longest_queue(&self, config: &Config) -> f64 {
        let ample = self.bytes_in(QUEUE_TIME).min(config.own_part(QUEUE_BYTES));
        ample.max(self.cheap_segment(config) * LEAST_TOKENS as f64) + self.pipe()
    }

    fn pipe(&self) -> f64 {
        self.bytes_in(self.base.unwrap_or_default())
    }

    fn queue(&self, config: &Config) -> f64 {
        let [least, most] = [LEAST_QUEUE, LEAST_QUEUE_BYTES].map(|bytes| config.own_part(bytes));
        // A kernel that plays an adapter reorders now and then, which looks like a loss.
        let cheap = if config.is_rdma() { self.cheap_segment(config) } else { 0.0 };
        let floor =
            self.bytes_in(LEAST_QUEUE_TIME).max(cheap * LEAST_TOKENS as f64).clamp(least, most);
        self.queue.unwrap_or(config.own_part(FIRST_QUEUE)).max(floor)
    }
}
