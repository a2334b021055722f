//! The thread that empties the queues into the sinks. It never waits for the network.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use sidestep_util::lock;

use super::timeline::Timeline;

use crate::process::warn_once;
use crate::queue::{Batch, Flushing, Sink, Source, TimelineFile};

/// Waking is a system call for whoever wakes, so this thread looks by itself.
const TICK: Duration = Duration::from_millis(25);

pub(super) enum Command {
    Watch(Arc<Source>),
    Flush(Flushing),
}

#[derive(Default)]
pub(super) struct Worker {
    sources: Vec<Arc<Source>>,
    otlp: Vec<Box<dyn Sink>>,
    timelines: HashMap<TimelineFile, Timeline>,
    spare: Batch,
    dropped: u64,
    /// Whether a communicator has been open since the last flush.
    has_news: bool,
}

impl Worker {
    pub(super) fn run(otlp: Vec<Box<dyn Sink>>, commands: &Receiver<Command>) {
        let mut worker = Self { otlp, ..Self::default() };
        let mut next_tick = Instant::now() + TICK;
        loop {
            match commands.recv_timeout(next_tick.saturating_duration_since(Instant::now())) {
                Ok(Command::Watch(source)) => worker.watch(source),
                Ok(Command::Flush(flushing)) => worker.flush(&flushing),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let now = Instant::now();
            if now >= next_tick {
                next_tick = now + TICK;
                if worker.has_news {
                    worker.drain();
                    worker.otlp.iter_mut().for_each(|sink| sink.tick(now, worker.dropped));
                }
            }
        }
    }

    fn watch(&mut self, source: Arc<Source>) {
        if let Some(file) = &source.timeline {
            self.timelines.entry(file.clone()).or_insert_with(|| Timeline::create(file));
        }
        self.otlp.iter_mut().for_each(|sink| sink.open(&source));
        self.sources.push(source);
        self.has_news = true;
    }

    fn drain(&mut self) {
        self.sources.retain(|source| {
            // Read first: nothing is queued after it is set.
            let is_closed = source.is_closed.load(Ordering::Acquire);
            let mut queued = lock(&source.batch);
            if queued.len() > 0 {
                std::mem::swap(&mut *queued, &mut self.spare);
            }
            drop(queued);
            self.dropped += source.dropped.swap(0, Ordering::Relaxed);
            if let Some(timeline) =
                source.timeline.as_ref().and_then(|it| self.timelines.get_mut(it))
            {
                timeline.add(&source.identity, &self.spare);
            }
            for sink in &mut self.otlp {
                self.dropped += sink.add(&source.identity, &self.spare);
                if is_closed {
                    sink.close(&source.identity);
                }
            }
            self.spare.clear();
            !is_closed
        });
    }

    fn flush(&mut self, flushing: &Flushing) {
        if !self.has_news {
            return;
        }
        self.drain();
        self.has_news = !self.sources.is_empty();
        self.otlp.iter_mut().for_each(|sink| sink.flush(flushing, self.dropped));
        if self.dropped > 0 {
            static SAID: Once = Once::new();
            let text =
                format!("telemetry could not keep up, and left out {} operations", self.dropped);
            warn_once(&SAID, text);
        }
    }
}
