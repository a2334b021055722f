//! An OTLP collector on loopback, which keeps what it is sent.

use std::collections::{BTreeMap, VecDeque};
use std::error::Error;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use bytes::Bytes;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{ResourceMetrics, metric, number_data_point};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::{Value, json};
use sidestep_tests::Result;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio_rustls::TlsAcceptor;

pub(super) const LATENCY: &str = "CoMMA/nccl.net.send.latency/ns";
pub(super) const SEQUENCE: &str = "nccl/nccl.collective.seq_num/";

type Served<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Every request must carry this, which `OTEL_EXPORTER_OTLP_HEADERS` spells as [`HEADERS`].
const KEY: (&str, &str) = ("x-key", "Bearer hush");
const HEADERS: &str = "x-key=Bearer%20hush";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Grpc,
    Http,
}

/// What to say to a request.
#[derive(Clone, Default)]
pub(super) struct Answer {
    /// HTTP's or gRPC's. `None` is success.
    pub refusal: Option<u16>,
    pub header: Option<(&'static str, &'static str)>,
    pub body: Vec<u8>,
    /// Whether to close the connection instead.
    pub hangs_up: bool,
}

#[derive(Default)]
struct Received {
    /// The answers to the next requests, after which all succeed.
    script: VecDeque<Answer>,
    arrivals: Vec<Instant>,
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
        Self::on(TcpListener::bind("127.0.0.1:0")?, protocol, None)
    }

    pub(super) fn on(
        listener: TcpListener,
        protocol: Protocol,
        tls: Option<TlsAcceptor>,
    ) -> Result<Self> {
        listener.set_nonblocking(true)?;
        let receiver = Self { port: listener.local_addr()?.port(), received: Arc::default() };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let theirs = receiver.clone();
        std::thread::spawn(move || {
            runtime.block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                while let Ok((stream, _)) = listener.accept().await {
                    let (receiver, tls) = (theirs.clone(), tls.clone());
                    tokio::spawn(async move {
                        match tls {
                            Some(tls) => receiver.serve(protocol, tls.accept(stream).await?).await,
                            None => receiver.serve(protocol, stream).await,
                        }
                    });
                }
            });
        });
        Ok(receiver)
    }

    pub(super) fn answering(self, script: impl IntoIterator<Item = Answer>) -> Self {
        self.received.lock().unwrap().script.extend(script);
        self
    }

    /// When each request came, taken or not.
    pub(super) fn arrivals(&self) -> Vec<Instant> {
        self.received.lock().unwrap().arrivals.clone()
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

    async fn serve(
        self,
        protocol: Protocol,
        stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Served {
        match protocol {
            Protocol::Grpc => self.serve_grpc(stream).await,
            Protocol::Http => self.serve_http(stream).await,
        }
    }

    async fn serve_grpc(self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Served {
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
                let Answer { refusal, header, body, .. } =
                    receiver.take(head.uri.path(), &message[5..])?;
                let mut trailers = http::HeaderMap::new();
                trailers.insert("grpc-status", refusal.unwrap_or(0).into());
                if let Some((name, value)) = header {
                    trailers.insert(name, value.parse()?);
                }
                let mut response = http::Response::new(());
                if refusal.is_some() {
                    *response.headers_mut() = trailers;
                    respond.send_response(response, true)?;
                } else {
                    let mut answer = respond.send_response(response, false)?;
                    let message = [&(body.len() as u64).to_be_bytes()[3..], &body].concat();
                    answer.send_data(Bytes::from(message), false)?;
                    answer.send_trailers(trailers)?;
                }
                Served::Ok(())
            });
        }
        Ok(())
    }

    async fn serve_http(self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Served {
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
        let answer = self.take(head.split(' ').nth(1).ok_or("no path")?, &body)?;
        let header = answer.header.map(|(name, value)| format!("{name}: {value}\r\n"));
        let (status, len) = (answer.refusal.unwrap_or(200), answer.body.len());
        let header = header.unwrap_or_default();
        let head = format!("HTTP/1.1 {status} \r\n{header}Content-Length: {len}\r\n\r\n");
        stream.write_all(&[head.as_bytes(), &answer.body].concat()).await?;
        Ok(stream.shutdown().await?)
    }

    fn take(&self, path: &str, message: &[u8]) -> Served<Answer> {
        let mut received = self.received.lock().unwrap();
        received.arrivals.push(Instant::now());
        let answer = received.script.pop_front().unwrap_or_default();
        if answer.hangs_up {
            return Err("it hangs up".into());
        } else if answer.refusal.is_some() {
            return Ok(answer);
        }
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
        Ok(answer)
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
