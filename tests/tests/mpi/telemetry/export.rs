//! OpenTelemetry, as a collector receives it from a job.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use sidestep_tests::*;

use super::for_nccl;
use super::receiver::{Export, LATENCY, Protocol, Receiver, SEQUENCE, object, variables_for};
use super::skewed::{CALLS, block_len, run_until, skewed};

pub(super) fn tests() -> Vec<Trial> {
    let site = |route| Site::open(4, route);
    vec![
        site(Route::UCX_TCP)
            .test("telemetry::contract_over_grpc", |it| contract(it, Protocol::Grpc)),
        site(Route::SHM).test("telemetry::contract_over_http", |it| contract(it, Protocol::Http)),
        site(Route::SHM).test("telemetry::top_k_is_ranked_again", ranked_again),
        site(Route::SHM).test("telemetry::collector_absent_or_stalled", absent_or_stalled),
    ]
}

pub(super) fn exporting(job: Job, variables: [(&str, String); 3]) -> Job {
    variables.into_iter().fold(job, |job, (name, value)| job.env(name, value))
}

fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// A histogram's point without what differs from run to run.
fn labels(point: &Value) -> Value {
    let fields = point.as_object().into_iter().flatten();
    fields.filter(|(key, _)| key.starts_with("nccl.")).map(|(k, v)| (k, v.clone())).collect()
}

/// No protocol is named, and both intervals are longer than the job, so all comes from finalize.
fn contract(site: Site, protocol: Protocol) -> Result {
    let receiver = Receiver::start(protocol)?;
    let outcome = exporting(skewed(site)?, receiver.variables())
        .env("NCCL_PROFILER_OTEL_TRACE_NCCLOP", "Yes")
        .env("NCCL_PROFILER_OTEL_METRICS_MAX_CARDINALITY", "2")
        .env("NCCL_PROFILER_OTEL_LATENCY_HISTOGRAM_MAX_SIZE", "12")
        .env("NCCL_PROFILER_OTEL_LATENCY_HISTOGRAM_MAX_SCALE", "3")
        .env("OTEL_RESOURCE_ATTRIBUTES", "job=4%2C2")
        // As in a job that also uses NCCL. Nothing may then be counted twice.
        .env("NCCL_PROFILER_PLUGIN", for_nccl::plugin()?)
        .run()?;
    outcome.require_none_passed()?;
    outcome.require_only_summary()?;
    let mut exports = receiver.last_exports();
    outcome.require_eq("processes that exported", exports.len(), site.ranks)?;
    exports.sort_by_key(|export| export.total(SEQUENCE, "nccl.rank"));
    let hash = exports[0].of(SEQUENCE)[0]["nccl.comm.hash"].as_str().ok_or("no hash")?;
    let number = u64::from_str_radix(&hash[2..], 16)?;
    outcome.require_eq("the hash's spelling", hash, &format!("0x{number:016x}"))?;

    for (rank, (export, report)) in exports.iter().zip(outcome.reports()?).enumerate() {
        require_commas_metrics(&outcome, export, hash, rank)?;
        let flow =
            [("rtt/ns", "count"), ("skips/{skip}", "value"), ("forced_sends/{send}", "value")].map(
                |(name, field)| export.total(&format!("sidestep/sidestep.flow.{name}"), field),
            );
        let reported = [report.rtt_samples, report.skips, report.forced_sends];
        outcome.require_eq("flow", flow, reported)?;
        let has_budget = export.total("sidestep/sidestep.flow.budget/By", "value") > 0;
        outcome.require_eq("a budget", has_budget, site.route != Route::SHM)?;
        if has_budget {
            let eager = 3 * CALLS / 2;
            outcome.require_eq("sends", export.total(LATENCY, "count"), report.segments + eager)?;
        }
        let dropped = export.of("sidestep/sidestep.telemetry.dropped/{operation}");
        outcome.require_eq("dropped", dropped, &[json!({"nccl.hostname": host(), "value": 0})])?;
    }
    require_joined_spans(&outcome, &receiver, number)
}

fn require_commas_metrics(outcome: &Outcome, export: &Export, hash: &str, rank: usize) -> Result {
    let resource = json!([export.resource["service.name"], export.resource["job"]]);
    outcome.require_eq("resource", resource, json!(["CoMMA", "4,2"]))?;
    let sequence = json!({"nccl.comm.hash": hash, "nccl.collective.name": "ncclAlltoAll",
        "nccl.rank": rank, "nccl.hostname": host(), "value": CALLS - 1});
    outcome.require_eq("sequence", export.of(SEQUENCE), &[sequence])?;

    let [first, second, rest] = export.of(LATENCY) else {
        return Err(format!("expected two streams and the rest in {export:#?}").into());
    };
    let aggregated = json!({"nccl.metric.aggregated": true, "nccl.hostname": host()});
    outcome.require_eq("rest", labels(rest), aggregated)?;
    for point in [first, second] {
        let peer =
            point["nccl.destination.rank"].as_u64().filter(|&it| it < 4 && it != rank as u64);
        let expected = json!({"nccl.communicator.hash": hash, "nccl.source.rank": rank,
            "nccl.destination.rank": peer, "nccl.hostname": host()});
        outcome.require_eq("stream", labels(point), expected)?;
    }
    [first, second, rest].into_iter().try_for_each(|point| {
        let fits = point["shape"][0].as_i64() <= Some(3) && point["shape"][1].as_u64() <= Some(12);
        outcome
            .require(fits && point["count"].as_u64() >= Some(CALLS), format!("histogram {point}"))
    })
}

fn require_joined_spans(outcome: &Outcome, receiver: &Receiver, hash: u64) -> Result {
    let spans = receiver.spans();
    let ids: BTreeSet<_> = spans.iter().map(|span| &span.span_id).collect();
    outcome.require_eq("spans and ids", [spans.len(), ids.len()], [5 * CALLS as usize; 2])?;
    for call in 0..CALLS {
        let id = (0xabcd << 32 | call).to_be_bytes();
        let parent = spans.iter().filter(|it| it.span_id == id && it.parent_span_id.is_empty());
        let mut children: Vec<_> = spans.iter().filter(|span| span.parent_span_id == id).collect();
        children.sort_by_key(|span| object(&span.attributes)["nccl.rank"].as_u64());
        let family: Vec<_> = parent.chain(children).collect();
        outcome.require_eq("a parent and its children", family.len(), 5)?;
        for (span, rank) in family.iter().zip([0, 0, 1, 2, 3]) {
            let expected = json!({"nccl.comm.hash": format!("0x{hash:016x}"), "nccl.rank": rank,
                "nccl.size.bytes": 4 * block_len(call), "nccl.collective.algo": "unknown",
                "nccl.collective.proto": "SIMPLE", "nccl.collective.n_max_channel": 1});
            outcome.require_eq("attributes", object(&span.attributes), expected)?;
            outcome.require_eq("name and kind", (&*span.name, span.kind), ("ncclAlltoAll", 2))?;
            outcome.require_eq("trace", &span.trace_id[..], &u128::from(hash).to_be_bytes())?;
            let overlaps =
                family.iter().all(|it| span.end_time_unix_nano > it.start_time_unix_nano);
            outcome.require(overlaps, "a rank left before another had entered")?;
        }
    }
    Ok(())
}

/// The first stream that a rank sees is to the next rank. The job then sends only to the previous
/// one, until the collector has seen that stream take the one place on every rank.
fn ranked_again(site: Site) -> Result {
    let receiver = Receiver::start(Protocol::Grpc)?;
    let job = exporting(skewed(site)?, receiver.variables())
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        .env("OTEL_METRIC_EXPORT_INTERVAL", "50")
        .env("OTEL_SERVICE_NAME", "solver")
        .env("NCCL_PROFILER_OTEL_METRICS_MAX_CARDINALITY", "1")
        .env("NCCL_PROFILER_OTEL_METRICS_CARDINALITY_GROUPING_INTERVAL", "0s100ms");
    let is_to_previous = |export: &&Export| {
        let [source, destination] =
            ["source", "destination"].map(|end| export.total(LATENCY, &format!("nccl.{end}.rank")));
        (destination + 1) % 4 == source
    };
    let is_seen = || receiver.last_exports().iter().filter(is_to_previous).count() >= 4;
    let outcome = run_until(job, is_seen)?;
    outcome.require_eq("spans", receiver.spans().len(), 0)?;
    receiver.exports().iter().try_for_each(|export| {
        outcome.require_eq("service", &export.resource["service.name"], &json!("solver"))?;
        outcome.require(export.of(LATENCY).len() <= 2, format!("K is 1, but {export:#?}"))
    })
}

/// Ranks 0 and 1 are refused. Ranks 2 and 3 connect and get no answer, for longer than the job may
/// take, so a collective or an exit that waited for one would fail the test.
fn absent_or_stalled(site: Site) -> Result {
    let stalled = std::net::TcpListener::bind("127.0.0.1:0")?;
    let absent = tokio::net::TcpSocket::new_v4()?;
    absent.bind("127.0.0.1:0".parse()?)?;
    let mut job = skewed(site)?
        .env("NCCL_PROFILER_OTEL_TRACE_NCCLOP", "1")
        .env("OTEL_METRIC_EXPORT_INTERVAL", "1")
        .env("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000")
        .env("SIDESTEP_SUMMARY", "off");
    for rank in 0..site.ranks {
        let address = if rank < 2 { absent.local_addr() } else { stalled.local_addr() }?;
        for (name, value) in variables_for(address.port()) {
            job = job.rank_env(rank, name, value);
        }
        job =
            job.rank_env(rank, "OTEL_EXPORTER_OTLP_PROTOCOL", ["grpc", "http/protobuf"][rank % 2]);
    }
    let outcome = job.run()?;
    outcome.require_none_passed()?;
    outcome
        .require_messages(2, &["cannot export", &absent.local_addr()?.to_string(), "refused"])?;
    outcome.require_messages(2, &["not delivered within 2 s"])?;
    outcome.require_eq("warnings", outcome.stderr().lines().count(), 4)
}
