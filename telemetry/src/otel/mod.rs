//! Exports over OTLP, to the contract that CoMMA's dashboards read.

mod attributes;
mod collector;
mod config;
mod exporter;
mod histogram;
mod metrics;
mod response;
mod socket;
mod spans;
mod streams;
mod tls;
mod wire;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use self::config::Config;
pub(crate) use self::exporter::retry_cause;
use self::metrics::{Losses, Metrics};
use self::spans::Spans;
use crate::event::Identity;
use crate::queue::{Batch, Flushing, Source};

/// The signals that are on. Only the sinks' thread uses this.
pub(crate) struct Pipeline {
    metrics: Option<Metrics>,
    spans: Option<Spans>,
}

impl Pipeline {
    pub(crate) fn start(config: &'static Config) -> std::io::Result<Self> {
        let resource = attributes::resource(config.has_service_name);
        let metrics = config.metrics.as_ref().map(|it| Metrics::start(it, resource.clone()));
        let spans = config.traces.as_ref().map(|it| Spans::start(it, resource));
        Ok(Self { metrics: metrics.transpose()?, spans: spans.transpose()? })
    }

    pub(crate) fn open(&mut self, source: &Arc<Source>) {
        self.metrics.iter_mut().for_each(|metrics| metrics.open(source));
    }

    pub(crate) fn close(&mut self, identity: &Identity) {
        self.metrics.iter_mut().for_each(|metrics| metrics.close(identity));
    }

    /// Returns how many operations got no spans, for want of room.
    pub(crate) fn add(&mut self, identity: &Identity, batch: &Batch) -> u64 {
        self.metrics.iter_mut().for_each(|metrics| metrics.add(identity, &batch.marks));
        self.spans.as_mut().map_or(0, |spans| spans.add(identity, &batch.operations))
    }

    /// Exports what is due. `dropped` counts the operations that found a queue full.
    pub(crate) fn tick(&mut self, now: Instant, dropped: u64) {
        let losses = self.losses(dropped);
        self.metrics.iter_mut().for_each(|metrics| metrics.tick(now, losses));
        self.spans.iter_mut().for_each(|spans| spans.tick(now));
    }

    pub(crate) fn flush(&mut self, flushing: &Flushing, dropped: u64) {
        let losses = self.losses(dropped);
        self.metrics.iter_mut().for_each(|metrics| metrics.flush(flushing, losses));
        self.spans.iter_mut().for_each(|spans| spans.flush(flushing));
    }

    fn losses(&self, dropped: u64) -> Losses {
        let exporter = self.spans.as_ref().map(|spans| &spans.exporter);
        let (lost, rejected_spans) = exporter.map_or((0, 0), |it| (it.lost(), it.rejected()));
        Losses { dropped: dropped + lost, rejected_spans }
    }
}
