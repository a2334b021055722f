//! Sends one OTLP request, over gRPC or HTTP, on a connection of its own.

use std::error::Error;
use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::AlertDescription::NoApplicationProtocol;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

use super::collector::{Collector, Protocol};
use super::response::{self, Failure, Outcome};
use super::socket::Socket;

const AGENT: &str = concat!("sidestep/", env!("CARGO_PKG_VERSION"));
const LONGEST_ANSWER: usize = 4 << 20;

type Broken = Box<dyn Error + Send + Sync>;

/// It keeps no descriptor between requests, as the program may close those that it does not know.
pub(super) fn send(to: &Collector, tls: Option<&ClientConfig>, body: &Bytes) -> Outcome {
    let deadline = Instant::now() + to.timeout;
    let late = || retryable(format_args!("no answer within {:?}", to.timeout));
    // Dropping it closes the connection.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
    runtime.map_err(retryable)?.block_on(async {
        let stream =
            Socket::connect(&to.address, deadline).map_err(|cause| match cause.kind() {
                io::ErrorKind::TimedOut => late(),
                _ => retryable(cause),
            })?;
        let outcome = tokio::time::timeout_at(deadline.into(), secure(to, tls, stream, body)).await;
        outcome.map_err(|_| late())?.unwrap_or_else(|cause| Err(broken(&*cause)))
    })
}

fn retryable(cause: impl ToString) -> Failure {
    Failure::Retryable(cause.to_string(), Duration::ZERO)
}

fn broken(mut cause: &(dyn Error + 'static)) -> Failure {
    while let Some(deeper) = cause.source() {
        cause = deeper;
    }
    let inner = cause.downcast_ref().and_then(io::Error::get_ref);
    match inner.and_then(|it| it.downcast_ref()) {
        Some(rustls::Error::AlertReceived(NoApplicationProtocol)) => {
            Failure::Protocol("it does not serve that protocol".into())
        }
        Some(refusal) => Failure::Permanent(format!("TLS failed: {refusal}")),
        None if cause.is::<LengthLimitError>() => {
            Failure::Permanent("its answer is too long".into())
        }
        None => Failure::Protocol(cause.to_string()),
    }
}

async fn secure(
    to: &Collector,
    tls: Option<&ClientConfig>,
    stream: Socket,
    body: &Bytes,
) -> Result<Outcome, Broken> {
    let Some(mut tls) = tls.cloned() else { return exchange(to, stream, body).await };
    let protocol = if to.protocols[0] == Protocol::Grpc { "h2" } else { "http/1.1" };
    tls.alpn_protocols = vec![protocol.into()];
    let (host, _) = to.address.rsplit_once(':').expect("it has a port");
    let name = host.trim_matches(['[', ']']).to_owned().try_into()?;
    let stream = TlsConnector::from(std::sync::Arc::new(tls)).connect(name, stream).await?;
    exchange(to, stream, body).await
}

async fn exchange(
    to: &Collector,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    body: &Bytes,
) -> Result<Outcome, Broken> {
    let stream = TokioIo::new(stream);
    let finish = |request: http::request::Builder, body: Bytes| {
        let mut request = request.header("user-agent", AGENT).body(Full::new(body))?;
        request.headers_mut().extend(to.headers.clone());
        http::Result::Ok(request)
    };
    if to.protocols[0] == Protocol::HttpProtobuf {
        let request = Request::post(&to.http_path)
            .header("host", &to.address)
            .header("content-type", "application/x-protobuf");
        let (mut sender, connection) = http1::handshake(stream).await?;
        let connection = tokio::spawn(connection);
        let response = sender.send_request(finish(request, body.clone())?).await;
        if response.as_ref().is_err_and(hyper::Error::is_canceled) {
            // It broke before the request, and knows why.
            connection.await??;
        }
        return read(response?, response::of_http).await;
    }
    let scheme = if to.tls.is_some() { "https" } else { "http" };
    let request = Request::post(format!("{scheme}://{}{}", to.address, to.grpc_path))
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    let uncompressed = [0];
    let message = [&uncompressed, &(body.len() as u32).to_be_bytes()[..], body].concat();
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
    tokio::spawn(connection);
    read(sender.send_request(finish(request, message.into())?).await?, response::of_grpc).await
}

async fn read(
    response: Response<Incoming>,
    meaning: fn(http::StatusCode, &http::HeaderMap, &[u8]) -> Outcome,
) -> Result<Outcome, Broken> {
    let (mut head, body) = response.into_parts();
    let body = Limited::new(body, LONGEST_ANSWER).collect().await?;
    head.headers.extend(body.trailers().cloned().unwrap_or_default());
    Ok(meaning(head.status, &head.headers, &body.to_bytes()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;
    use crate::variables::Variables;

    #[test]
    fn a_collector_that_stops_reading_leaves_no_connection_open() {
        // SETTINGS and WINDOW_UPDATE frames, which allow more than the sockets hold.
        const WIDE_OPEN: &[u8] =
            b"\0\0\x06\x04\0\0\0\0\0\0\x04\x40\0\0\0\0\0\x04\x08\0\0\0\0\0\x40\0\0\0";
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let given = [("ENDPOINT", &*address), ("PROTOCOL", "grpc"), ("TIMEOUT", "300")];
        let given = given.map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value));
        let to = Collector::read(&mut Variables::new(given), "TRACES").unwrap();
        let collector = std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(WIDE_OPEN).map(|()| stream)
        });
        let outcome = send(&to, None, &vec![0; 16 << 20].into());
        assert!(
            matches!(outcome, Err(Failure::Retryable(cause, _)) if cause.contains("no answer"))
        );
        let mut stream = collector.join().unwrap().unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let end = io::copy(&mut stream, &mut io::sink());
        assert!(!end.is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock));
    }
}
