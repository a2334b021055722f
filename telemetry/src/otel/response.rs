//! What a collector's answer means, by the OTLP specification. No I/O.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use http::{HeaderMap, StatusCode};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use percent_encoding::percent_decode_str;
use prost::Message;

/// A collector has taken a request, or a part of it. It is never sent again.
#[derive(Debug, Default, PartialEq)]
pub(super) struct PartialSuccess {
    /// Spans or data points.
    pub rejected: u64,
    /// The reason, or a warning.
    pub remark: String,
}

/// Why a request was not taken.
#[derive(Debug, PartialEq)]
pub(super) enum Failure {
    /// The connection broke, as it does if the other end speaks the other protocol.
    Protocol(String),
    /// It may be sent again, after the time that the collector asks for.
    Retryable(String, Duration),
    Permanent(String),
}

pub(super) type Outcome = Result<PartialSuccess, Failure>;

/// `google.rpc.Status`
#[derive(Message)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
    #[prost(message, repeated, tag = "3")]
    details: Vec<Any>,
}

/// `google.protobuf.Any`
#[derive(Message)]
struct Any {
    #[prost(string, tag = "1")]
    type_url: String,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

/// `google.rpc.RetryInfo`
#[derive(Message)]
struct RetryInfo {
    #[prost(message, optional, tag = "1")]
    retry_delay: Option<Delay>,
}

/// `google.protobuf.Duration`
#[derive(Message)]
struct Delay {
    #[prost(int64, tag = "1")]
    seconds: i64,
    #[prost(int32, tag = "2")]
    nanos: i32,
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

pub(super) fn of_http(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Outcome {
    if status.is_success() {
        return Ok(partial_success(body));
    }
    let cause = match Status::decode(body).unwrap_or_default().message {
        message if message.is_empty() => format!("it answered {status}"),
        message => format!("it answered {status}: {message}"),
    };
    Err(match status.as_u16() {
        429 | 502..=504 => Failure::Retryable(cause, retry_after(headers).unwrap_or_default()),
        _ => Failure::Permanent(cause),
    })
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = text(headers, "retry-after")?;
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

/// `headers` include the trailers, as a refusal may come as headers alone.
pub(super) fn of_grpc(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> Outcome {
    let Some(code) = text(headers, "grpc-status") else {
        // A proxy's answer.
        of_http(status, headers, &[])?;
        return Err(Failure::Protocol("its answer is not gRPC".into()));
    };
    let message = percent_decode_str(text(headers, "grpc-message").unwrap_or_default());
    let cause = format!("it answered gRPC status {code}: {}", message.decode_utf8_lossy());
    match (code, retry_info(headers)) {
        // A flag and a length come first.
        ("0", _) => Ok(partial_success(body.get(5..).unwrap_or_default())),
        // Cancelled, deadline exceeded, aborted, out of range, unavailable and data loss; and
        // resource exhausted, if it says when to come back.
        ("1" | "4" | "10" | "11" | "14" | "15", delay) | ("8", delay @ Some(_)) => {
            Err(Failure::Retryable(cause, delay.unwrap_or_default()))
        }
        _ => Err(Failure::Permanent(cause)),
    }
}

fn retry_info(headers: &HeaderMap) -> Option<Duration> {
    let encoded = text(headers, "grpc-status-details-bin")?.trim_end_matches('=');
    let details = Status::decode(&*STANDARD_NO_PAD.decode(encoded).ok()?).ok()?.details;
    let info = details.iter().find(|it| it.type_url.ends_with("/google.rpc.RetryInfo"))?;
    let Delay { seconds, nanos } =
        RetryInfo::decode(&*info.value).ok()?.retry_delay.unwrap_or_default();
    Some(Duration::new(seconds.max(0) as u64, nanos.max(0) as u32))
}

/// The responses for metrics and for spans differ only in a field's name.
fn partial_success(body: &[u8]) -> PartialSuccess {
    let response = ExportTraceServiceResponse::decode(body).unwrap_or_default();
    let partial = response.partial_success.unwrap_or_default();
    PartialSuccess { rejected: partial.rejected_spans.max(0) as u64, remark: partial.error_message }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(given: &[(&str, &str)]) -> HeaderMap {
        given.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    fn wait(outcome: Outcome) -> Option<Duration> {
        if let Err(Failure::Retryable(_, wait)) = outcome { Some(wait) } else { None }
    }

    #[test]
    fn the_statuses_that_otlp_calls_retryable_are_tried_again() {
        let grpc = |code: &u16| {
            let trailers = headers(&[("grpc-status", &code.to_string())]);
            wait(of_grpc(StatusCode::OK, &trailers, &[])).is_some()
        };
        assert_eq!((0..=16).filter(grpc).collect::<Vec<_>>(), [1, 4, 10, 11, 14, 15]);
        for of in [of_http, of_grpc] {
            let http =
                |code: &u16| wait(of((*code).try_into().unwrap(), &headers(&[]), &[])).is_some();
            assert_eq!((100..600).filter(http).collect::<Vec<_>>(), [429, 502, 503, 504]);
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let asked = |text: &str| {
            let answer =
                of_http(StatusCode::TOO_MANY_REQUESTS, &headers(&[("retry-after", text)]), &[]);
            wait(answer).unwrap().as_secs()
        };
        assert_eq!(["3", "soon", "-1", "Sun, 06 Nov 1994 08:49:37 GMT"].map(asked), [3, 0, 0, 0]);
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(1000));
        assert!((500..=1000).contains(&asked(&date)));
    }
}
