//! Sidestep's own sinks, which share one thread in a process.

mod timeline;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use sidestep_util::{spawn_unshared, warn};

use self::worker::{Command, Worker};
use crate::event::Identity;
use crate::otel::{self, Config};
use crate::process::is_forked;
use crate::queue::{Queue, Source, TimelineFile};
use crate::variables::Variables;

/// How long a flush waits. A process may flush twice, for MPI and for NCCL.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
/// How long it waits when the last one was not seen out.
const SHORT_FLUSH_TIMEOUT: Duration = Duration::from_millis(100);

static THREAD: OnceLock<Option<SinkThread>> = OnceLock::new();

static OTEL: LazyLock<Option<Config>> = LazyLock::new(|| {
    let mut variables = Variables::of_process();
    let config = Config::read(&mut variables);
    variables.warnings.iter().for_each(warn);
    config
});

struct SinkThread {
    commands: Sender<Command>,
    has_spans: bool,
    is_stalled: AtomicBool,
}

impl SinkThread {
    /// Starts the thread, if some sink is on.
    fn get(has_timeline: bool) -> Option<&'static Self> {
        if is_forked() || OTEL.is_none() && !has_timeline {
            return None;
        }
        let complain = |cause: &_| warn(format_args!("cannot start telemetry's threads: {cause}"));
        THREAD.get_or_init(|| Self::start().inspect_err(complain).ok()).as_ref()
    }

    fn start() -> std::io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let sinks = OTEL.as_ref().map_or(Ok(Vec::new()), otel::start)?;
        spawn_unshared("sidestep-events", move || Worker::run(sinks, &inbox))?;
        let has_spans = OTEL.as_ref().is_some_and(|config| config.traces.is_some());
        Ok(Self { commands, has_spans, is_stalled: AtomicBool::new(false) })
    }
}

/// `None` if neither OpenTelemetry nor a timeline is on.
pub(crate) fn open(identity: Identity, timeline: Option<TimelineFile>) -> Option<Queue> {
    let thread = SinkThread::get(timeline.is_some())?;
    let queue = Queue::new(Source { identity, timeline, ..Source::default() }, thread.has_spans);
    let _ = thread.commands.send(Command::Watch(queue.source.clone()));
    Some(queue)
}

/// Writes and exports all that has been queued. It waits for 2 s at most.
pub fn flush() {
    let Some(Some(thread)) = THREAD.get().filter(|_| !is_forked()) else { return };
    let (flushing, done) = mpsc::channel();
    let _ = thread.commands.send(Command::Flush(flushing));
    let was_stalled = thread.is_stalled.load(Ordering::Relaxed);
    let timeout = if was_stalled { SHORT_FLUSH_TIMEOUT } else { FLUSH_TIMEOUT };
    let is_stalled = done.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Timeout);
    thread.is_stalled.store(is_stalled, Ordering::Relaxed);
    if is_stalled && !was_stalled {
        let cause = otel::retry_cause().map(|it| format!(": {it}")).unwrap_or_default();
        warn(format_args!(
            "the last telemetry was not delivered within {} s, and is not waited for{cause}",
            FLUSH_TIMEOUT.as_secs()
        ));
    }
}
