//! CoMMA's metrics and Sidestep's own: cumulative, and exported periodically.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{self as otlp, Metric, NumberDataPoint};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;

use super::attributes::{flag, number, scope, text};
use super::config;
use super::exporter::{Counts, Exporter};
use super::histogram::Histogram;
use super::streams::{Series, Stream, Streams};
use crate::event::{Identity, Mark, Side, Time, hex};
use crate::queue::{Batch, Flushing, Sink, Source};

const CUMULATIVE: i32 = otlp::AggregationTemporality::Cumulative as i32;
/// A stalled collector is not sent more. The next export says all that the skipped ones would have.
const MOST_WAITING: usize = 2;
/// More closed communicators bring the next export forward, so that they can be forgotten.
const MOST_CLOSED: usize = 1024;

pub(super) struct Metrics {
    config: &'static config::Metrics,
    resource: Resource,
    exporter: Exporter,
    span_counts: Arc<Counts>,
    streams: Streams,
    /// By hash and rank.
    communicators: BTreeMap<(u64, usize), Gauges>,
    closed: Vec<(u64, usize)>,
    host: KeyValue,
    start: Time,
    last_export: Instant,
    last_ranking: Instant,
}

struct Gauges {
    source: Arc<Source>,
    budget: Option<u64>,
}

impl Metrics {
    pub(super) fn start(
        config: &'static config::Metrics,
        resource: Resource,
        span_counts: Arc<Counts>,
    ) -> std::io::Result<Self> {
        Ok(Self {
            config,
            resource,
            span_counts,
            exporter: Exporter::start("metrics", config.collector.clone())?,
            streams: Streams::new(config.most_streams, config.limits),
            communicators: BTreeMap::new(),
            closed: Vec::new(),
            host: text("nccl.hostname", sidestep_util::hostname()),
            start: Time::now(),
            last_export: Instant::now(),
            last_ranking: Instant::now(),
        })
    }

    fn forget_closed(&mut self) {
        self.streams.retire_closed();
        self.closed.drain(..).for_each(|key| drop(self.communicators.remove(&key)));
    }

    fn export(&self, dropped: u64) {
        let now = Time::now();
        let latency = self.histogram(now, |series| &series.latency);
        let round_trip = self.histogram(now, |series| &series.round_trip);
        let skips = self.counter(now, |series| series.skips);
        let forced = self.counter(now, |series| series.forced_sends);
        let total = |attributes, value| point(attributes, self.start, now, value);
        let dropped = dropped + self.span_counts.lost.load(Relaxed);
        let dropped = sum(vec![total(vec![self.host.clone()], dropped)]);
        let signals = [("spans", &self.span_counts), ("metrics", &self.exporter.counts)];
        let rejected = signals.into_iter().filter_map(|(signal, counts)| {
            let count = Some(counts.rejected.load(Relaxed)).filter(|&count| count > 0)?;
            Some(total(vec![text("sidestep.signal", signal), self.host.clone()], count))
        });
        let (mut sequences, mut budgets) = (Vec::new(), Vec::new());
        for (&(hash, rank), Gauges { source, budget }) in &self.communicators {
            let whose =
                [text("nccl.comm.hash", hex(hash)), number("nccl.rank", rank), self.host.clone()];
            budgets.extend(budget.map(|bytes| total(whose.to_vec(), bytes)));
            for (function, sequence) in source.sequences() {
                let attributes = [&whose[..], &[text("nccl.collective.name", function.name())]];
                sequences.push(total(attributes.concat(), sequence));
            }
        }
        let scopes = [
            ("CoMMA", vec![("nccl.net.send.latency", "ns", latency)]),
            ("nccl", vec![("nccl.collective.seq_num", "", gauge(sequences))]),
            (
                "sidestep",
                vec![
                    ("sidestep.flow.rtt", "ns", round_trip),
                    ("sidestep.flow.skips", "{skip}", skips),
                    ("sidestep.flow.forced_sends", "{send}", forced),
                    ("sidestep.flow.budget", "By", gauge(budgets)),
                    ("sidestep.telemetry.dropped", "{operation}", dropped),
                    ("sidestep.telemetry.rejected", "{item}", sum(rejected.collect())),
                ],
            ),
        ];
        let scopes = scopes.into_iter().filter_map(|(name, metrics)| {
            let metrics = metrics.into_iter().filter(|(.., data)| data.is_some());
            let metrics = metrics.map(|(name, unit, data)| Metric {
                name: name.into(),
                unit: unit.into(),
                data,
                ..Default::default()
            });
            let metrics = Some(metrics.collect::<Vec<_>>()).filter(|all| !all.is_empty())?;
            Some(otlp::ScopeMetrics { scope: scope(name), metrics, ..Default::default() })
        });
        let resource_metrics = vec![otlp::ResourceMetrics {
            resource: Some(self.resource.clone()),
            scope_metrics: scopes.collect(),
            ..Default::default()
        }];
        self.exporter.send(ExportMetricsServiceRequest { resource_metrics }.encode_to_vec(), 1);
    }

    fn histogram(&self, now: Time, of: fn(&Series) -> &Histogram) -> Option<Data> {
        let points = self.streams.all().filter_map(|(stream, series)| {
            Some(otlp::ExponentialHistogramDataPoint {
                attributes: self.attributes(stream),
                start_time_unix_nano: series.start.unix(),
                time_unix_nano: now.unix(),
                ..of(series).point()?
            })
        });
        let data_points = Some(points.collect::<Vec<_>>()).filter(|all| !all.is_empty())?;
        let histogram =
            otlp::ExponentialHistogram { data_points, aggregation_temporality: CUMULATIVE };
        Some(Data::ExponentialHistogram(histogram))
    }

    fn counter(&self, now: Time, of: fn(&Series) -> u64) -> Option<Data> {
        let points = self
            .streams
            .all()
            .map(|(stream, series)| point(self.attributes(stream), series.start, now, of(series)));
        sum(points.collect())
    }

    fn attributes(&self, stream: Option<Stream>) -> Vec<KeyValue> {
        match stream {
            Some(Stream { hash, source, destination }) => vec![
                text("nccl.communicator.hash", hex(hash)),
                number("nccl.source.rank", source),
                number("nccl.destination.rank", destination),
                self.host.clone(),
            ],
            None => vec![flag("nccl.metric.aggregated"), self.host.clone()],
        }
    }
}

impl Sink for Metrics {
    fn open(&mut self, source: &Arc<Source>) {
        let key = (source.identity.hash, source.identity.rank);
        self.closed.retain(|closed| *closed != key);
        self.communicators.insert(key, Gauges { source: source.clone(), budget: None });
    }

    fn close(&mut self, &Identity { hash, rank, .. }: &Identity) {
        self.streams.close(hash, rank);
        self.closed.push((hash, rank));
    }

    fn add(&mut self, &Identity { hash, rank, .. }: &Identity, batch: &Batch) -> u64 {
        let stream = |destination| Stream { hash, source: rank, destination };
        let mut budget = None;
        for &mark in &batch.marks {
            match mark {
                Mark::Step { peer, side, is_round_trip, start, end, .. }
                    if side == Side::Send || is_round_trip =>
                {
                    let series = self.streams.series(stream(peer), 1);
                    if side == Side::Send {
                        series.latency.record(end.since(start));
                    }
                    if is_round_trip {
                        series.round_trip.record(end.since(start));
                    }
                }
                Mark::Held { peer, skips, is_forced, .. } => {
                    let series = self.streams.series(stream(peer), 0);
                    series.skips += u64::from(skips);
                    series.forced_sends += u64::from(is_forced);
                }
                Mark::Budget { bytes, .. } => budget = Some(bytes),
                Mark::Step { .. } | Mark::Transfer { .. } => {}
            }
        }
        if let Some(gauges) = self.communicators.get_mut(&(hash, rank)) {
            gauges.budget = budget.or(gauges.budget);
        }
        0
    }

    fn tick(&mut self, now: Instant, dropped: u64) {
        let has_room = self.exporter.waiting() < MOST_WAITING;
        let mut ranking = None;
        if has_room && now - self.last_ranking >= self.config.grouping_interval {
            (self.last_ranking, ranking) = (now, self.streams.ranking());
        }
        let is_due = now - self.last_export >= self.config.export_interval || ranking.is_some();
        if self.closed.len() > MOST_CLOSED || is_due && has_room {
            self.last_export = now;
            if has_room {
                self.export(dropped);
            }
            self.forget_closed();
        }
        ranking.iter().for_each(|best| self.streams.promote(best));
    }

    fn flush(&mut self, flushing: &Flushing, dropped: u64) {
        if self.exporter.waiting() <= MOST_WAITING {
            self.export(dropped);
            self.forget_closed();
        }
        self.exporter.flush(flushing);
    }
}

fn point(attributes: Vec<KeyValue>, start: Time, now: Time, value: u64) -> NumberDataPoint {
    NumberDataPoint {
        attributes,
        start_time_unix_nano: start.unix(),
        time_unix_nano: now.unix(),
        value: Some(otlp::number_data_point::Value::AsInt(value as i64)),
        ..Default::default()
    }
}

fn sum(data_points: Vec<NumberDataPoint>) -> Option<Data> {
    let sum = otlp::Sum { data_points, aggregation_temporality: CUMULATIVE, is_monotonic: true };
    (!sum.data_points.is_empty()).then_some(Data::Sum(sum))
}

fn gauge(data_points: Vec<NumberDataPoint>) -> Option<Data> {
    (!data_points.is_empty()).then_some(Data::Gauge(otlp::Gauge { data_points }))
}
