//! CoMMA's spans: ids that every rank derives alike, so that all join rank 0's without a word.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, SpanFlags, Status};
use prost::Message;

use super::attributes::{number, random, scope, text};
use super::config;
use super::exporter::Exporter;
use crate::event::{Identity, Operation, Shape, hex};
use crate::queue::{Batch, Flushing, Sink};

const SAMPLED: u32 = 1 | SpanFlags::ContextHasIsRemoteMask as u32;
const REMOTE_PARENT: u32 = SpanFlags::ContextIsRemoteMask as u32;

pub(super) struct Spans {
    config: &'static config::Traces,
    resource: Resource,
    pub exporter: Exporter,
    batch: Vec<Span>,
    /// How many operations the batch's spans are of.
    operations: usize,
    last_export: Instant,
}

impl Spans {
    pub(super) fn start(
        config: &'static config::Traces,
        resource: Resource,
    ) -> std::io::Result<Self> {
        let exporter = Exporter::start("spans", config.collector.clone())?;
        let last_export = Instant::now();
        Ok(Self { config, resource, exporter, batch: Vec::new(), operations: 0, last_export })
    }

    fn export(&mut self) {
        if self.batch.is_empty() {
            return;
        }
        let spans = std::mem::take(&mut self.batch);
        let resource_spans = vec![ResourceSpans {
            resource: Some(self.resource.clone()),
            scope_spans: vec![ScopeSpans { scope: scope("CoMMA"), spans, ..Default::default() }],
            ..Default::default()
        }];
        let body = ExportTraceServiceRequest { resource_spans }.encode_to_vec();
        self.exporter.send(body, std::mem::take(&mut self.operations));
    }
}

impl Sink for Spans {
    fn add(&mut self, identity: &Identity, batch: &Batch) -> u64 {
        let (ratio, mut dropped) = (self.config.ratio, 0);
        for operation in batch.operations.iter().filter(|it| is_sampled(identity.hash, it, ratio)) {
            if self.exporter.waiting() + self.operations >= self.config.queue {
                dropped += 1;
                continue;
            }
            self.batch.extend(spans_of(identity, operation));
            self.operations += 1;
            if self.batch.len() >= self.config.batch {
                self.export();
            }
        }
        dropped
    }

    fn tick(&mut self, now: Instant, _: u64) {
        if now - self.last_export >= self.config.delay {
            self.last_export = now;
            self.export();
        }
    }

    fn flush(&mut self, flushing: &Flushing, _: u64) {
        self.export();
        self.exporter.flush(flushing);
    }
}

/// A communicator is one trace, so a share of traces would be all or nothing. This takes a share
/// of the collectives, and the same ones on every rank.
fn is_sampled(hash: u64, operation: &Operation, ratio: f64) -> bool {
    let draw = || match operation.shape {
        Shape::Collective { sequence, .. } => {
            let mut hasher = DefaultHasher::new();
            (hash, sequence).hash(&mut hasher);
            hasher.finish()
        }
        Shape::PointToPoint { .. } => random(),
    };
    ratio >= 1.0 || (draw() as f64) < ratio * u64::MAX as f64
}

fn spans_of(identity: &Identity, operation: &Operation) -> impl Iterator<Item = Span> + use<> {
    let mut span = Span {
        span_id: random().to_be_bytes().into(),
        flags: SAMPLED,
        name: operation.function.name().into(),
        kind: SpanKind::Server as i32,
        start_time_unix_nano: operation.start.unix(),
        end_time_unix_nano: operation.end.unix(),
        attributes: vec![
            text("nccl.comm.hash", hex(identity.hash)),
            number("nccl.rank", identity.rank),
            number("nccl.size.bytes", operation.bytes),
        ],
        status: (operation.has_failed)
            .then(|| Status { code: StatusCode::Error as i32, ..Default::default() }),
        ..Default::default()
    };
    let mut parent = None;
    match operation.shape {
        Shape::PointToPoint { peer } => {
            span.trace_id = [random(), random()].map(u64::to_be_bytes).concat();
            span.attributes.push(number("nccl.p2p.peer.rank", peer));
        }
        Shape::Collective { sequence, algorithm, protocol, channels } => {
            span.trace_id = u128::from(identity.hash).to_be_bytes().into();
            span.attributes.extend([
                text("nccl.collective.algo", algorithm),
                text("nccl.collective.proto", protocol),
                number("nccl.collective.n_max_channel", channels),
            ]);
            let id = (operation.function.code() << 32 | sequence).to_be_bytes();
            parent = (identity.rank == 0).then(|| Span { span_id: id.into(), ..span.clone() });
            span.parent_span_id = id.into();
            span.flags |= REMOTE_PARENT;
        }
    }
    parent.into_iter().chain([span])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Function, Time};

    fn collective(func: &str, sequence: u64) -> Operation {
        let shape = Shape::Collective { sequence, algorithm: "ring", protocol: "LL", channels: 2 };
        let (function, start) = (Function::named(func), Time::now());
        Operation { function, shape, bytes: 8, start, end: start, has_failed: false }
    }

    #[test]
    fn ids_are_commas() {
        let codes = [
            ("Broadcast", 1),
            ("Reduce", 2),
            ("AllGather", 3),
            ("ReduceScatter", 4),
            ("AllReduce", 5),
            ("AlltoAll", 0xabcd),
            ("New", 0xabcd),
        ];
        for (func, code) in codes {
            let identity = Identity { hash: 0x0102, ..Identity::default() };
            let spans: Vec<_> = spans_of(&identity, &collective(func, 7)).collect();
            let [parent, child] = &spans[..] else { panic!("rank 0 has two spans") };
            assert_eq!(parent.trace_id, [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 2]);
            assert_eq!(parent.span_id, [0, 0, (code >> 8) as u8, code as u8, 0, 0, 0, 7]);
            assert_eq!((&child.parent_span_id, child.flags), (&parent.span_id, 0x301));
            assert_eq!(
                parent.name,
                if func == "New" { "unknown nccl op".into() } else { format!("nccl{func}") }
            );
        }
    }

    #[test]
    fn sampling_takes_its_share_of_one_communicator() {
        let taken = (0..10_000).filter(|&call| is_sampled(9, &collective("AlltoAll", call), 0.1));
        assert!((900..1100).contains(&taken.count()));
    }
}
