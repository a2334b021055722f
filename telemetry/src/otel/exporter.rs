//! A thread that takes one signal's requests to the collector, so that only it ever waits.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, Once};
use std::time::{Duration, Instant};

use bytes::Bytes;
use rustls::ClientConfig;
use sidestep_util::lock;

use super::attributes::random;
use super::collector::Collector;
use super::response::{Failure, PartialSuccess};
use super::tls::Tls;
use super::wire;
use crate::process::warn_once;
use crate::queue::Flushing;

/// The back-off doubles from the first to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// The most that a collector can ask for.
const LONGEST_THROTTLE: Duration = Duration::from_secs(3600);
/// A request that still fails after this long is dropped.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

/// For each exporter's signal, why the request in hand has not been delivered yet.
static RETRY_CAUSES: Mutex<Vec<(&str, String)>> = Mutex::new(Vec::new());
static HAS_WARNED: Once = Once::new();

enum Job {
    Send { body: Bytes, items: usize },
    Flush(#[expect(dead_code, reason = "dropping it is the answer")] Flushing),
}

#[derive(Default)]
pub(super) struct Counts {
    waiting: AtomicUsize,
    /// The items of the requests that the collector has not taken.
    pub lost: AtomicU64,
    /// The spans or data points that it has rejected from the others.
    pub rejected: AtomicU64,
}

pub(super) struct Exporter {
    jobs: Sender<Job>,
    pub counts: Arc<Counts>,
}

impl Exporter {
    /// `signal` is `metrics` or `spans`.
    pub(super) fn start(signal: &'static str, collector: Collector) -> std::io::Result<Self> {
        let ((jobs, inbox), counts) = (mpsc::channel(), Arc::<Counts>::default());
        let exporter = Self { jobs, counts: counts.clone() };
        sidestep_util::spawn_unshared(&format!("sidestep-{signal}"), move || {
            let (backlog, backoff) = (VecDeque::new(), Backoff::new(Instant::now()));
            ExportThread { signal, collector, tls: None, inbox, backlog, backoff }.run(&counts);
        })?;
        Ok(exporter)
    }

    /// The items that have been handed over and not dealt with. The caller bounds them.
    pub(super) fn waiting(&self) -> usize {
        self.counts.waiting.load(Ordering::Relaxed)
    }

    pub(super) fn send(&self, body: Vec<u8>, items: usize) {
        self.counts.waiting.fetch_add(items, Ordering::Relaxed);
        let _ = self.jobs.send(Job::Send { body: body.into(), items });
    }

    pub(super) fn flush(&self, flushing: &Flushing) {
        let _ = self.jobs.send(Job::Flush(flushing.clone()));
    }
}

/// Why a flush may be held up.
pub(crate) fn retry_cause() -> Option<String> {
    lock(&RETRY_CAUSES).first().map(|(_, cause)| cause.clone())
}

/// When the next request may go.
struct Backoff {
    pause: Duration,
    /// What the collector has asked for.
    earliest: Instant,
    next: Instant,
}

impl Backoff {
    fn new(now: Instant) -> Self {
        Self { pause: FIRST_PAUSE, earliest: now, next: now }
    }

    /// The jitter grows with what is asked, so that a job's ranks do not all come back together.
    fn extend(&mut self, now: Instant, asked: Duration) {
        let asked = asked.min(LONGEST_THROTTLE);
        let spread = self.pause.max(asked / 4);
        let jitter = Duration::from_nanos(random() % spread.as_nanos() as u64);
        self.next = now + asked.max(self.pause / 2) + jitter;
        self.earliest = if asked.is_zero() { now } else { self.next };
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
    }
}

struct ExportThread {
    signal: &'static str,
    collector: Collector,
    /// Read again after a failure, as certificates are renewed.
    tls: Option<ClientConfig>,
    inbox: Receiver<Job>,
    /// What has come during a pause.
    backlog: VecDeque<Job>,
    backoff: Backoff,
}

impl ExportThread {
    fn run(mut self, counts: &Counts) {
        let remarked = Once::new();
        while let Some(job) = self.backlog.pop_front().or_else(|| self.inbox.recv().ok()) {
            let Job::Send { body, items } = job else { continue };
            match self.deliver(&body) {
                Ok(partial_success) if partial_success == PartialSuccess::default() => {}
                Ok(PartialSuccess { rejected, remark }) => {
                    counts.rejected.fetch_add(rejected, Ordering::Relaxed);
                    let (address, remark) =
                        (&self.collector.address, self.collector.quote(&remark));
                    let what = if self.signal == "metrics" { "data points" } else { self.signal };
                    warn_once(
                        &remarked,
                        format_args!(
                            "the OpenTelemetry collector at {address} rejected {rejected} {what} \
                             of an export: {remark}; sidestep.telemetry.rejected counts them all"
                        ),
                    );
                }
                Err(cause) => {
                    let failure = self.describe_failure(&cause);
                    warn_once(
                        &HAS_WARNED,
                        format_args!("{failure}; later exports are still tried"),
                    );
                    counts.lost.fetch_add(items as u64, Ordering::Relaxed);
                    self.tls = None;
                }
            }
            lock(&RETRY_CAUSES).retain(|(signal, _)| *signal != self.signal);
            counts.waiting.fetch_sub(items, Ordering::Relaxed);
        }
    }

    fn deliver(&mut self, body: &Bytes) -> Result<PartialSuccess, String> {
        if self.tls.is_none() {
            self.tls = self.collector.tls.as_ref().map(Tls::load).transpose()?;
        }
        let start = Instant::now();
        loop {
            self.pause();
            let (cause, asked) = match self.send(body) {
                Ok(partial_success) => {
                    self.backoff = Backoff::new(start);
                    return Ok(partial_success);
                }
                Err(Failure::Permanent(cause)) => return Err(cause),
                Err(Failure::Protocol(cause)) => (cause, Duration::ZERO),
                Err(Failure::Retryable(cause, asked)) => (cause, asked),
            };
            self.backoff.extend(Instant::now(), asked);
            if start.elapsed() >= RETRY_TIMEOUT {
                return Err(cause);
            }
            let mut causes = lock(&RETRY_CAUSES);
            causes.retain(|(signal, _)| *signal != self.signal);
            causes.push((self.signal, self.describe_failure(&cause)));
        }
    }

    /// Tries each protocol that the collector may speak, and keeps the one that works.
    fn send(&mut self, body: &Bytes) -> Result<PartialSuccess, Failure> {
        let mut first_failure = None;
        for _ in 0..self.collector.protocols.len() {
            match wire::send(&self.collector, self.tls.as_ref(), body) {
                Err(broken @ Failure::Protocol(_)) => drop(first_failure.get_or_insert(broken)),
                outcome => return outcome.inspect(|_| self.collector.protocols.truncate(1)),
            }
            self.collector.protocols.rotate_left(1);
        }
        Err(first_failure.expect("there is a protocol"))
    }

    /// A flush is the last chance, so it cuts a back-off short, but not what the collector asked for.
    fn pause(&mut self) {
        while let Some(left) = self.backoff.next.checked_duration_since(Instant::now()) {
            match self.inbox.recv_timeout(left) {
                Ok(job) => {
                    if matches!(job, Job::Flush(_)) && self.backoff.pause > 2 * FIRST_PAUSE {
                        self.backoff = Backoff::new(self.backoff.earliest);
                    }
                    self.backlog.push_back(job);
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => std::thread::sleep(left),
            }
        }
    }

    fn describe_failure(&self, cause: &str) -> String {
        let (address, cause) = (&self.collector.address, self.collector.quote(cause));
        format!("cannot export to the OpenTelemetry collector at {address}: {cause}")
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn pauses(asked: Duration) -> Vec<Duration> {
        let now = Instant::now();
        let mut backoff = Backoff::new(now);
        let pause = |_| {
            backoff.extend(now, asked);
            backoff.next - now
        };
        (0..12).map(pause).collect()
    }

    #[test]
    fn pauses_grow_to_a_bound_differ_between_ranks_and_are_never_less_than_asked() {
        for (count, pause) in pauses(Duration::ZERO).into_iter().enumerate() {
            let usual = LONGEST_PAUSE.min(FIRST_PAUSE * (1 << count));
            assert!((usual / 2..usual * 3 / 2).contains(&pause), "{count}: {pause:?}");
        }
        for asked in [0, 3].map(Duration::from_secs) {
            let ranks: Vec<_> = (0..50).map(|_| pauses(asked)).collect();
            assert!(ranks.iter().flatten().all(|pause| *pause >= asked));
            let firsts: BTreeSet<_> = ranks.iter().map(|it| it[0].as_millis() / 20).collect();
            assert!(firsts.len() > 4, "{firsts:?}");
        }
        assert!(pauses(Duration::MAX)[0] < 2 * LONGEST_THROTTLE);
    }
}
