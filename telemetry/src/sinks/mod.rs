//! Sidestep's own sinks, which share one thread in a process.

mod queue;
mod timeline;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use sidestep_util::spawn_apart;

pub use self::queue::Queue;
pub(crate) use self::queue::{Batch, Source};
pub use self::timeline::TimelineFile;
use self::worker::{Command, Worker};
use crate::otel::{Config, Export};
use crate::variables::Variables;
use crate::warn;

/// How long a flush waits. A process may flush twice, for MPI and for NCCL.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long it waits when the last one was not seen out.
const SHORT_PATIENCE: Duration = Duration::from_millis(100);

static HUB: OnceLock<Option<Hub>> = OnceLock::new();

static OTEL: LazyLock<Option<Config>> = LazyLock::new(|| {
    let mut variables = Variables::of_process();
    let config = Config::read(&mut variables);
    variables.warnings().iter().for_each(warn);
    config
});

struct Hub {
    commands: Sender<Command>,
    has_spans: bool,
    is_stalled: AtomicBool,
}

impl Hub {
    /// Starts the thread, if some sink is on.
    fn get(has_timeline: bool) -> Option<&'static Self> {
        if crate::is_forked() || OTEL.is_none() && !has_timeline {
            return None;
        }
        let complain = |cause: &_| warn(format_args!("cannot start telemetry's threads: {cause}"));
        HUB.get_or_init(|| Self::start().inspect_err(complain).ok()).as_ref()
    }

    fn start() -> std::io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let worker = Worker::new(OTEL.as_ref().map(Export::start).transpose()?);
        spawn_apart("sidestep-events", move || worker.run(&inbox))?;
        crate::finish_at_exit();
        let has_spans = OTEL.as_ref().is_some_and(|config| config.traces.is_some());
        Ok(Self { commands, has_spans, is_stalled: AtomicBool::new(false) })
    }

    fn watch(&self, source: Arc<Source>) {
        let _ = self.commands.send(Command::Watch(source));
    }
}

/// Held by each thread that has work left for a flush, which ends when all have dropped theirs.
pub(crate) type Flushing = Sender<()>;

/// Writes and exports all that has been queued. It waits for 2 s at most.
pub fn flush() {
    let Some(Some(hub)) = HUB.get().filter(|_| !crate::is_forked()) else { return };
    let (flushing, done) = mpsc::channel();
    let _ = hub.commands.send(Command::Flush(flushing));
    let was_stalled = hub.is_stalled.load(Ordering::Relaxed);
    let patience = if was_stalled { SHORT_PATIENCE } else { PATIENCE };
    let is_stalled = done.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout);
    hub.is_stalled.store(is_stalled, Ordering::Relaxed);
    if is_stalled && !was_stalled {
        let trouble = crate::otel::trouble().map(|it| format!(": {it}")).unwrap_or_default();
        warn(format_args!(
            "the last telemetry was not delivered within {} s, and is not waited for{trouble}",
            PATIENCE.as_secs()
        ));
    }
}
