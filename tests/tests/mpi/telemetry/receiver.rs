//! An OTLP collector on loopback, which keeps what it is sent.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{ResourceMetrics, metric, number_data_point};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::{Value, json};
use sidestep_tests::Result;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

type Served = std::result::Result<(), Box<dyn Error + Send + Sync>>;

/// Every request must carry this, which `OTEL_EXPORTER_OTLP_HEADERS` spells as [`HEADERS`].
const KEY: (&str, &str) = ("x-key", "a b");
const HEADERS: &str = "x-key=a%20b";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Grpc,
    Http,
}

#[derive(Default)]
struct Received {
    exports: Vec<Export>,
    spans: Vec<Span>,
}

/// One process's metrics at one time.
#[derive(Clone, Debug)]
pub(super) struct Export {
    pub resource: Value,
    /// By `scope/name/unit`. A point is its attributes, with `value` or with a histogram's fields.
    pub points: BTreeMap<String, Vec<Value>>,
}

#[derive(Clone)]
pub(super) struct Receiver {
    port: u16,
    received: Arc<Mutex<Received>>,
}

impl Receiver {
    /// It serves until the tests end.
    pub(super) fn start(protocol: Protocol) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let receiver = Self { port: listener.local_addr()?.port(), received: Arc::default() };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let theirs = receiver.clone();
        std::thread::spawn(move || {
            runtime.block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                while let Ok((stream, _)) = listener.accept().await {
                    match protocol {
                        Protocol::Grpc => tokio::spawn(theirs.clone().serve_grpc(stream)),
                        Protocol::Http => tokio::spawn(theirs.clone().serve_http(stream)),
                    };
                }
            });
        });
        Ok(receiver)
    }

    /// What a process needs in order to export here.
    pub(super) fn variables(&self) -> [(&'static str, String); 3] {
        variables_for(self.port)
    }

    pub(super) fn exports(&self) -> Vec<Export> {
        self.received.lock().unwrap().exports.clone()
    }

    /// Each process's last export.
    pub(super) fn last_exports(&self) -> Vec<Export> {
        let instance =
            |export: Export| (export.resource["service.instance.id"].to_string(), export);
        self.exports().into_iter().map(instance).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// Those of the scope `CoMMA`.
    pub(super) fn spans(&self) -> Vec<Span> {
        self.received.lock().unwrap().spans.clone()
    }

    async fn serve_grpc(self, stream: TcpStream) -> Served {
        let mut connection = h2::server::handshake(stream).await?;
        while let Some(call) = connection.accept().await {
            let ((request, mut respond), receiver) = (call?, self.clone());
            tokio::spawn(async move {
                let ((head, mut body), mut message) = (request.into_parts(), Vec::new());
                while let Some(data) = body.data().await.transpose()? {
                    body.flow_control().release_capacity(data.len())?;
                    message.extend(data);
                }
                assert_eq!(head.headers[KEY.0], KEY.1);
                assert_eq!(message[..5], (message.len() as u64 - 5).to_be_bytes()[3..]);
                receiver.keep(head.uri.path(), &message[5..])?;
                let mut answer = respond.send_response(http::Response::new(()), false)?;
                answer.send_data(Bytes::from_static(&[0; 5]), false)?;
                answer.send_trailers([("grpc-status".parse()?, 0.into())].into_iter().collect())?;
                Served::Ok(())
            });
        }
        Ok(())
    }

    async fn serve_http(self, stream: TcpStream) -> Served {
        let (mut stream, mut head) = (BufReader::new(stream), String::new());
        while stream.read_line(&mut head).await? > 2 {}
        let header = |name: &str| {
            let mut headers = head.lines().filter_map(|line| line.split_once(": "));
            headers.find(|(given, _)| given.eq_ignore_ascii_case(name)).map(|(_, value)| value)
        };
        let mut body = vec![0; header("content-length").ok_or("no length")?.parse()?];
        assert_eq!(
            [header(KEY.0), header("content-type")],
            [KEY.1, "application/x-protobuf"].map(Some)
        );
        stream.read_exact(&mut body).await?;
        self.keep(head.split(' ').nth(1).ok_or("no path")?, &body)?;
        Ok(stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await?)
    }

    fn keep(&self, path: &str, message: &[u8]) -> Served {
        let mut received = self.received.lock().unwrap();
        match path {
            "/v1/metrics" | "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export" => {
                let all = ExportMetricsServiceRequest::decode(message)?.resource_metrics;
                received.exports.extend(all.into_iter().map(flatten));
            }
            "/v1/traces" | "/opentelemetry.proto.collector.trace.v1.TraceService/Export" => {
                let all = ExportTraceServiceRequest::decode(message)?.resource_spans;
                let scopes = all.into_iter().flat_map(|resource| resource.scope_spans);
                let ours =
                    scopes.filter(|it| it.scope.as_ref().is_some_and(|it| it.name == "CoMMA"));
                received.spans.extend(ours.flat_map(|scope| scope.spans));
            }
            _ => return Err(path.into()),
        }
        Ok(())
    }
}

pub(super) fn variables_for(port: u16) -> [(&'static str, String); 3] {
    [
        ("NCCL_PROFILER_OTEL_ENABLE", "true".into()),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://127.0.0.1:{port}")),
        ("OTEL_EXPORTER_OTLP_HEADERS", HEADERS.into()),
    ]
}

impl Export {
    pub(super) fn of(&self, metric: &str) -> &[Value] {
        self.points.get(metric).map_or(&[], Vec::as_slice)
    }

    /// The sum of a field over a metric's points.
    pub(super) fn total(&self, metric: &str, field: &str) -> u64 {
        self.of(metric).iter().filter_map(|point| point[field].as_u64()).sum()
    }
}

pub(super) fn object(attributes: &[KeyValue]) -> Value {
    let value = |attribute: &KeyValue| match attribute.value.clone().and_then(|it| it.value) {
        Some(any_value::Value::StringValue(text)) => json!(text),
        Some(any_value::Value::IntValue(number)) => json!(number),
        Some(any_value::Value::BoolValue(flag)) => json!(flag),
        other => panic!("{other:?} is in no contract"),
    };
    attributes.iter().map(|attribute| (&attribute.key, value(attribute))).collect()
}

fn flatten(metrics: ResourceMetrics) -> Export {
    let mut points = BTreeMap::<_, Vec<_>>::new();
    for scope in metrics.scope_metrics {
        let scope_name = scope.scope.unwrap().name;
        for metric in scope.metrics {
            let all =
                points.entry(format!("{scope_name}/{}/{}", metric.name, metric.unit)).or_default();
            let numbers = match metric.data.unwrap() {
                metric::Data::Gauge(gauge) => gauge.data_points,
                metric::Data::Sum(sum) if sum.aggregation_temporality == 2 => sum.data_points,
                metric::Data::ExponentialHistogram(it) if it.aggregation_temporality == 2 => {
                    for point in it.data_points {
                        let (mut fields, buckets) =
                            (object(&point.attributes), point.positive.unwrap());
                        assert_eq!(
                            buckets.bucket_counts.iter().sum::<u64>() + point.zero_count,
                            point.count
                        );
                        fields["count"] = json!(point.count);
                        fields["shape"] = json!([point.scale, buckets.bucket_counts.len()]);
                        fields["range"] = json!([point.min.unwrap(), point.max.unwrap()]);
                        all.push(fields);
                    }
                    continue;
                }
                other => panic!("{other:?} is in no contract"),
            };
            for point in numbers {
                let Some(number_data_point::Value::AsInt(value)) = point.value else { panic!() };
                let mut fields = object(&point.attributes);
                fields["value"] = json!(value);
                all.push(fields);
            }
        }
    }
    Export { resource: object(&metrics.resource.unwrap().attributes), points }
}
