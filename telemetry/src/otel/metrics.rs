//! CoMMA's metrics and Sidestep's own: cumulative, and exported periodically.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{self as otlp, Metric, NumberDataPoint};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;

use super::attributes::{flag, number, scope, text};
use super::config;
use super::exporter::Exporter;
use super::histogram::Histogram;
use super::streams::{Series, Stream, Streams};
use crate::event::{Identity, Mark, Side, Time, hex};
use crate::queue::{Flushing, Source};

const CUMULATIVE: i32 = otlp::AggregationTemporality::Cumulative as i32;
/// A stalled collector is not sent more. The next export says all that the skipped ones would have.
const MOST_WAITING: usize = 2;
/// More closed communicators bring the next export forward, so that they can be forgotten.
const MOST_CLOSED: usize = 1024;

pub(super) struct Metrics {
    config: &'static config::Metrics,
    resource: Resource,
    exporter: Exporter,
    streams: Streams,
    /// By hash and rank.
    communicators: BTreeMap<(u64, usize), Gauges>,
    closed: Vec<(u64, usize)>,
    host: KeyValue,
    start: Time,
    last_export: Instant,
    last_ranking: Instant,
}

/// What did not reach the collector, beside metrics.
#[derive(Clone, Copy)]
pub(super) struct Losses {
    /// Operations.
    pub dropped: u64,
    pub rejected_spans: u64,
}

struct Gauges {
    source: Arc<Source>,
    budget: Option<u64>,
}

impl Metrics {
    pub(super) fn start(
        config: &'static config::Metrics,
        resource: Resource,
    ) -> std::io::Result<Self> {
        Ok(Self {
            config,
            resource,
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

    pub(super) fn open(&mut self, source: &Arc<Source>) {
        let key = (source.identity.hash, source.identity.rank);
        self.closed.retain(|closed| *closed != key);
        self.communicators.insert(key, Gauges { source: source.clone(), budget: None });
    }

    pub(super) fn close(&mut self, &Identity { hash, rank, .. }: &Identity) {
        self.streams.close(hash, rank);
        self.closed.push((hash, rank));
    }

    pub(super) fn add(&mut self, &Identity { hash, rank, .. }: &Identity, marks: &[Mark]) {
        let stream = |destination| Stream { hash, source: rank, destination };
        let mut budget = None;
        for &mark in marks {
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
    }

    pub(super) fn tick(&mut self, now: Instant, losses: Losses) {
        let has_room = self.exporter.waiting() < MOST_WAITING;
        let mut ranking = None;
        if has_room && now - self.last_ranking >= self.config.grouping_interval {
            (self.last_ranking, ranking) = (now, self.streams.ranking());
        }
        let is_due = now - self.last_export >= self.config.export_interval || ranking.is_some();
        if self.closed.len() > MOST_CLOSED || is_due && has_room {
            self.last_export = now;
            if has_room {
                self.export(losses);
            }
            self.forget_closed();
        }
        ranking.iter().for_each(|best| self.streams.promote(best));
    }

    pub(super) fn flush(&mut self, flushing: &Flushing, losses: Losses) {
        if self.exporter.waiting() <= MOST_WAITING {
            self.export(losses);
            self.forget_closed();
        }
        self.exporter.flush(flushing);
    }

    fn forget_closed(&mut self) {
        self.streams.retire_closed();
        self.closed.drain(..).for_each(|key| drop(self.communicators.remove(&key)));
    }

    fn export(&self, Losses { dropped, rejected_spans }: Losses) {
        let now = Time::now();
        let latency = self.histogram(now, |series| &series.latency);
        let round_trip = self.histogram(now, |series| &series.round_trip);
        let skips = self.counter(now, |series| series.skips);
        let forced = self.counter(now, |series| series.forced_sends);
        let dropped = sum(vec![point(vec![self.host.clone()], self.start, now, dropped)]);
        let rejected = [("spans", rejected_spans), ("metrics", self.exporter.rejected())];
        let rejected =
            rejected.into_iter().filter(|(_, count)| *count > 0).map(|(signal, count)| {
                point(
                    vec![text("sidestep.signal", signal), self.host.clone()],
                    self.start,
                    now,
                    count,
                )
            });
        let rejected = Some(rejected.collect::<Vec<_>>()).filter(|all| !all.is_empty());
        let (mut sequences, mut budgets) = (Vec::new(), Vec::new());
        for (&(hash, rank), Gauges { source, budget }) in &self.communicators {
            let whose =
                [text("nccl.comm.hash", hex(hash)), number("nccl.rank", rank), self.host.clone()];
            budgets.extend(budget.map(|bytes| point(whose.to_vec(), self.start, now, bytes)));
            for (function, sequence) in source.sequences() {
                let attributes = [&whose[..], &[text("nccl.collective.name", function.name())]];
                sequences.push(point(attributes.concat(), self.start, now, sequence));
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
                    ("sidestep.telemetry.rejected", "{item}", rejected.and_then(sum)),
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
    Some(Data::Sum(otlp::Sum {
        data_points,
        aggregation_temporality: CUMULATIVE,
        is_monotonic: true,
    }))
}

fn gauge(data_points: Vec<NumberDataPoint>) -> Option<Data> {
    (!data_points.is_empty()).then_some(Data::Gauge(otlp::Gauge { data_points }))
}
