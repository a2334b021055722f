//! Collectors that are busy, late or choosy.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsPartialSuccess, ExportMetricsServiceResponse,
};
use prost::Message;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use serde_json::json;
use sidestep_tests::*;

use super::for_nccl::like_nccl;
use super::receiver::{Answer, Protocol, Receiver, variables_for};
use super::skewed::{run_until, skewed};

/// A status whose `RetryInfo` asks for 1.25 s, as Google's `google.rpc` package encodes it.
const RETRY_INFO: &str =
    "CAgaNQoodHlwZS5nb29nbGVhcGlzLmNvbS9nb29nbGUucnBjLlJldHJ5SW5mbxIJCgcIARCA5Zp3";

pub(super) fn tests() -> Vec<Trial> {
    let mut tests = vec![
        Trial::test("telemetry::delivery::a_refused_connection_is_tried_again", late_collector),
        Trial::test("telemetry::delivery::an_exit_does_not_wait_out_a_throttle", long_throttle),
    ];
    for (name, protocol, mpi) in
        [("http", Protocol::Http, Mpi::Open), ("grpc", Protocol::Grpc, Mpi::Mpich)]
    {
        let name = |test| format!("telemetry::delivery::{test}_over_{name}");
        tests.extend([
            Trial::test(name("throttled"), move || throttled(protocol)),
            Trial::test(name("refused_for_good"), move || refused_for_good(protocol)),
            Site::new(mpi, 2, Route::SHM)
                .test(&name("partly_taken"), move |it| partly(it, protocol)),
        ]);
    }
    tests
}

fn refusal(status: u16, header: Option<(&'static str, &'static str)>) -> Answer {
    Answer { refusal: Some(status), header, ..Answer::default() }
}

/// A process that makes one export of metrics, and then lives until it is waited for.
fn start(variables: &[(&str, String)]) -> Result<Child> {
    let mut command = like_nccl(5, variables)?;
    Ok(command.env("LINGER", "1").stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?)
}

fn await_export(receiver: &Receiver) {
    for _ in 0..6000 {
        if !receiver.exports().is_empty() {
            return;
        }
        sleep(Duration::from_millis(10));
    }
    panic!("nothing was delivered");
}

/// Gives its warnings.
fn finish(process: Child) -> Result<String> {
    let output = process.wait_with_output()?;
    assert!(output.status.success(), "{output:?}");
    Ok(String::from_utf8(output.stderr)?)
}

fn throttled(protocol: Protocol) -> Result {
    let (busy, asked) = match protocol {
        Protocol::Http => (refusal(429, Some(("Retry-After", "1"))), 1000),
        Protocol::Grpc => (refusal(8, Some(("grpc-status-details-bin", RETRY_INFO))), 1250),
    };
    let hang_up = Answer { hangs_up: true, ..Answer::default() };
    let receiver = Receiver::start(protocol)?.answering([hang_up, busy]);
    let process = start(&receiver.variables())?;
    await_export(&receiver);
    finish(process)?;
    let [first, second, third] = receiver.arrivals()[..] else { panic!("expected three tries") };
    assert!((second - first).as_millis() >= 100 && (third - second).as_millis() >= asked);
    Ok(())
}

fn refused_for_good(protocol: Protocol) -> Result {
    let answer = match protocol {
        // A status with a message.
        Protocol::Http => Answer { body: b"\x12\x0dbad key\nhush!".into(), ..refusal(401, None) },
        Protocol::Grpc => refusal(8, Some(("grpc-message", "bad key%0Ahush!"))),
    };
    let receiver = Receiver::start(protocol)?.answering([answer]);
    let mut process = start(&receiver.variables())?;
    let said = line_with(&mut process, "later exports")?;
    assert!(said.contains("cannot export") && said.contains("bad key (hidden)!"), "{said}");
    finish(process)?;
    assert_eq!(receiver.arrivals().len(), 1);
    Ok(())
}

/// Waits for a warning.
fn line_with(process: &mut Child, words: &str) -> Result<String> {
    let stderr = process.stderr.as_mut().ok_or("no pipe")?;
    let mut lines = BufReader::new(stderr.take(4096)).lines().map_while(std::io::Result::ok);
    Ok(lines.find(|line| line.contains(words)).ok_or("it never said so")?)
}

fn late_collector() -> Result {
    let (family, kind) = (AddressFamily::INET, SocketType::STREAM);
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &std::net::SocketAddr::from(([127, 0, 0, 1], 0)))?;
    let socket = std::net::TcpListener::from(socket);
    let mut process = start(&variables_for(socket.local_addr()?.port()))?;
    line_with(&mut process, "Connection refused")?;
    net::listen(&socket, 8)?;
    await_export(&Receiver::on(socket, Protocol::Http, None)?);
    finish(process).map(drop)
}

fn long_throttle() -> Result {
    let busy = refusal(503, Some(("Retry-After", "3000")));
    let receiver = Receiver::start(Protocol::Http)?.answering([busy]);
    let said = finish(start(&receiver.variables())?)?;
    assert!(said.contains("not delivered within 2 s") && said.contains("503"), "{said}");
    assert_eq!(receiver.arrivals().len(), 1);
    Ok(())
}

/// The job goes on until an export has counted both rejections.
fn partly(site: Site, protocol: Protocol) -> Result {
    const REJECTED: &str = "sidestep/sidestep.telemetry.rejected/{item}";
    let answer = |rejected_data_points| {
        let error_message = "too old".into();
        let partial_success =
            Some(ExportMetricsPartialSuccess { rejected_data_points, error_message });
        let body = ExportMetricsServiceResponse { partial_success }.encode_to_vec();
        Answer { body, ..Answer::default() }
    };
    let receiver = Receiver::start(protocol)?.answering([3, 4].map(answer));
    let job = super::export::exporting(skewed(site)?, receiver.variables());
    let job = job.rank_env(1, "OTEL_SDK_DISABLED", "true");
    let counted = || receiver.exports().pop().map_or(0, |last| last.total(REJECTED, "value"));
    let outcome = run_until(job.env("OTEL_METRIC_EXPORT_INTERVAL", "30"), || counted() >= 7)?;
    outcome.require_messages(1, &["rejected 3 data points", "too old"])?;
    let last = receiver.exports().pop().ok_or("no export")?;
    let counted = last.of(REJECTED).iter().map(|it| json!([it["sidestep.signal"], it["value"]]));
    outcome.require_eq("rejected", counted.collect(), json!([["metrics", 7]]))
}
