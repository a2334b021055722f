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

pub(crate) use self::config::Config;
pub(crate) use self::exporter::retry_cause;
use self::metrics::Metrics;
use self::spans::Spans;
use crate::queue::Sink;

/// A sink for each signal that is on.
pub(crate) fn start(config: &'static Config) -> std::io::Result<Vec<Box<dyn Sink>>> {
    let resource = attributes::resource(config.has_service_name);
    let spans = config.traces.as_ref().map(|it| Spans::start(it, resource.clone())).transpose()?;
    let span_counts = spans.as_ref().map(|it| it.exporter.counts.clone()).unwrap_or_default();
    let metrics = config.metrics.as_ref().map(|it| Metrics::start(it, resource, span_counts));
    let metrics = metrics.transpose()?.map(|it| Box::new(it) as Box<dyn Sink>);
    Ok(metrics.into_iter().chain(spans.map(|it| Box::new(it) as _)).collect())
}
