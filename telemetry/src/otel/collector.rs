//! Where one signal goes, by the `OTEL_EXPORTER_OTLP_` variables.

use std::net::IpAddr;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;

use super::tls::{Pem, Tls};
use crate::variables::Variables;

const GRPC_PORT: u16 = 4317;
const HTTP_PORT: u16 = 4318;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Grpc,
    HttpProtobuf,
}

#[derive(Clone, Debug)]
pub(super) struct Collector {
    /// `host:port`
    pub address: String,
    pub tls: Option<Tls>,
    pub http_path: String,
    pub grpc_path: &'static str,
    /// Those to try, in order. There are two if the user has named none.
    pub protocols: Vec<Protocol>,
    pub headers: HeaderMap,
    pub timeout: Duration,
}

impl Collector {
    /// `signal` is `METRICS` or `TRACES`. `None` if it is not to be sent, or cannot be.
    pub(super) fn read(variables: &mut Variables, signal: &str) -> Option<Self> {
        let exporter = |text: &str| match text.split(',').any(|name| name.trim() == "otlp") {
            false if text == "none" => Some(false),
            is_otlp => is_otlp.then_some(true),
        };
        let name = format!("OTEL_{signal}_EXPORTER");
        variables.parsed(&name, "otlp or none", exporter).unwrap_or(true).then_some(())?;

        let [endpoint, insecure, protocol, headers, timeout, compression] =
            ["ENDPOINT", "INSECURE", "PROTOCOL", "HEADERS", "TIMEOUT", "COMPRESSION"]
                .map(|option| variable_for(variables, signal, option));
        let named = variables.parsed(&protocol, "grpc or http/protobuf", |text| match text {
            "grpc" => Some(Protocol::Grpc),
            "http/protobuf" => Some(Protocol::HttpProtobuf),
            _ => None,
        });
        variables.parsed(&compression, "none, as nothing is compressed", |text| {
            (text == "none").then_some(())
        });

        let usual_port = if named == Some(Protocol::HttpProtobuf) { HTTP_PORT } else { GRPC_PORT };
        let url = variables.text(&endpoint).unwrap_or(format!("http://localhost:{usual_port}"));
        let tls = read_tls(variables, signal);
        let is_secure = match variables.switch(&insecure) {
            true => Some(false),
            false => {
                let has_files = tls.trusted.is_some() || tls.client.is_some();
                (has_files || variables.text(&insecure).is_some()).then_some(true)
            }
        };
        let (is_secure, host, port, path) = split_url(&url, is_secure)
            // The value is not repeated, as it may hold a password.
            .inspect_err(|why| variables.warn(format!("nothing is sent to {endpoint}: {why}")))
            .ok()?;
        Some(Self {
            address: format!("{host}:{port}"),
            tls: is_secure.then_some(tls),
            http_path: match endpoint.contains(signal) {
                true => path,
                false => format!("{}/v1/{}", path.trim_end_matches('/'), signal.to_lowercase()),
            },
            grpc_path: match signal {
                "METRICS" => "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
                _ => "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
            },
            protocols: match named {
                Some(protocol) => vec![protocol],
                None if port == GRPC_PORT => vec![Protocol::Grpc, Protocol::HttpProtobuf],
                None => vec![Protocol::HttpProtobuf, Protocol::Grpc],
            },
            headers: read_headers(variables, &headers),
            timeout: variables.milliseconds(&timeout).unwrap_or(Duration::from_secs(10)),
        })
    }

    /// Makes the collector's words fit to print. It may repeat a key that it has refused.
    pub(super) fn quote(&self, text: &str) -> String {
        let values = self.headers.values().filter_map(|value| value.to_str().ok());
        // The last word is the token of "Bearer TOKEN".
        let keys = values.filter_map(|it| it.rsplit(' ').next()).filter(|key| key.len() >= 4);
        let text = keys.fold(text.to_owned(), |text, key| text.replace(key, "(hidden)"));
        text.chars().take(500).map(|it| if it.is_control() { ' ' } else { it }).collect()
    }
}

/// The signal's own variable, if that is set.
fn variable_for(variables: &Variables, signal: &str, option: &str) -> String {
    let own = format!("OTEL_EXPORTER_OTLP_{signal}_{option}");
    if variables.text(&own).is_some() { own } else { format!("OTEL_EXPORTER_OTLP_{option}") }
}

fn read_tls(variables: &mut Variables, signal: &str) -> Tls {
    let [trusted, chain, key] = ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"].map(|option| {
        let variable = variable_for(variables, signal, option);
        let path = variables.text(&variable)?;
        // The program may change its directory later.
        Some(Pem { variable, path: std::path::absolute(&path).unwrap_or(path.into()) })
    });
    if let (Some(alone), None) | (None, Some(alone)) = (&chain, &key) {
        let variable = &alone.variable;
        variables.warn(format!("{variable} is ignored: a client needs a certificate and a key"));
    }
    Tls { trusted, client: chain.zip(key) }
}

/// Gives whether it is secure, the host, the port and the path. A scheme overrides `is_secure`.
fn split_url(
    url: &str,
    is_secure: Option<bool>,
) -> Result<(bool, String, u16, String), &'static str> {
    const MALFORMED: &str = "expected a URL such as http://localhost:4317";
    let (is_secure, rest) = match url.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (Some(true), rest),
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (Some(false), rest),
        Some(_) => return Err(MALFORMED),
        None => (is_secure, url),
    };
    let uri: Uri = format!("http://{rest}").parse().or(Err(MALFORMED))?;
    let authority = uri.authority().filter(|it| !it.host().is_empty()).ok_or(MALFORMED)?;
    if authority.as_str().contains('@') {
        return Err("credentials go in OTEL_EXPORTER_OTLP_HEADERS, not in the URL");
    }
    // Its headers often hold a key, which must not cross a network in the clear.
    let is_secure = is_secure.unwrap_or(!is_loopback(authority.host()));
    let no_port = (authority == authority.host()).then_some(if is_secure { 443 } else { 80 });
    let port = authority.port_u16().or(no_port).ok_or(MALFORMED)?;
    let path = uri.path_and_query().map_or("/", |path| path.as_str());
    Ok((is_secure, authority.host().into(), port, path.into()))
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|it| it.is_loopback())
}

fn read_headers(variables: &mut Variables, variable: &str) -> HeaderMap {
    let (text, mut headers) = (variables.text(variable).unwrap_or_default(), HeaderMap::new());
    for (index, pair) in text.split(',').enumerate().filter(|(_, pair)| !pair.trim().is_empty()) {
        let header = pair.split_once('=').and_then(|(name, value)| {
            let value: Vec<u8> = percent_decode_str(value.trim()).collect();
            Some((name.trim().parse::<HeaderName>().ok()?, HeaderValue::from_bytes(&value).ok()?))
        });
        if header.is_none_or(|(name, value)| headers.try_append(name, value).is_err()) {
            let place = index + 1;
            variables.warn(format!("entry {place} of {variable} is ignored: expected name=value"));
        }
    }
    headers
}

#[cfg(test)]
mod tests {
    use super::Protocol::{Grpc, HttpProtobuf};
    use super::*;

    fn read(given: &[(&str, &str)]) -> (Option<Collector>, String) {
        let given = given.iter().map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value));
        let mut variables = Variables::new(given);
        (Collector::read(&mut variables, "TRACES"), variables.warnings.join("\n"))
    }

    fn target(given: &[(&str, &str)]) -> (String, Vec<Protocol>) {
        let collector = read(given).0.unwrap();
        (collector.address + &collector.http_path, collector.protocols)
    }

    #[test]
    fn endpoints_follow_the_specification() {
        assert_eq!(target(&[]), ("localhost:4317/v1/traces".into(), vec![Grpc, HttpProtobuf]));
        let http = target(&[("PROTOCOL", "HTTP/protobuf")]);
        assert_eq!(http, ("localhost:4318/v1/traces".into(), vec![HttpProtobuf]));
        let below = target(&[("ENDPOINT", "http://[::1]:9/otlp/\r")]);
        assert_eq!(below, ("[::1]:9/otlp/v1/traces".into(), vec![HttpProtobuf, Grpc]));
        let own =
            [("ENDPOINT", "a:1"), ("TRACES_ENDPOINT", "http://b"), ("TRACES_PROTOCOL", "grpc")];
        assert_eq!(target(&own), ("b:80/".into(), vec![Grpc]));
    }

    #[test]
    fn only_loopback_is_reached_in_the_clear_without_being_asked() {
        let secure = |given: &[_]| read(given).0.map(|it| (it.tls.is_some(), it.address)).unwrap();
        for address in ["LocalHost:9", "127.0.0.1:9", "[::1]:9"] {
            assert_eq!(secure(&[("ENDPOINT", address)]), (false, address.into()));
            for asked in [("INSECURE", "false"), ("TRACES_CERTIFICATE", "ca.pem")] {
                assert!(secure(&[("ENDPOINT", address), asked]).0);
            }
        }
        assert_eq!(secure(&[("ENDPOINT", "a")]), (true, "a:443".into()));
        assert_eq!(secure(&[("ENDPOINT", "a"), ("INSECURE", "true")]), (false, "a:80".into()));
        assert!(secure(&[("ENDPOINT", "https://a"), ("INSECURE", "true")]).0);
        assert!(!secure(&[("ENDPOINT", "http://a"), ("INSECURE", "false")]).0);
    }

    #[test]
    fn what_is_not_served_is_named_and_no_secret_is() {
        for (url, why) in [
            ("http://me:secret@a", "credentials"),
            ("unix:///a", "expected a URL"),
            ("http://a:99999", "expected a URL"),
            ("a b", "expected a URL"),
        ] {
            let (collector, warning) = read(&[("ENDPOINT", url)]);
            assert!(collector.is_none() && warning.contains(why), "{url}: {warning}");
            assert!(!warning.contains("secret"));
        }
        assert!(read(&[("PROTOCOL", "http/json")]).1.contains("expected grpc or http/protobuf"));
        assert!(read(&[("CLIENT_KEY", "a")]).1.contains("needs a certificate and a key"));
        assert!(read(&[("COMPRESSION", "gzip")]).1.contains("nothing is compressed"));
    }

    #[test]
    fn headers_are_decoded_and_cannot_add_lines() {
        let (collector, warning) = read(&[("HEADERS", "Key = a%20b=, evil=secret%0d%0aX:y,")]);
        let headers = collector.unwrap().headers;
        assert_eq!((headers.len(), headers["key"].as_bytes()), (1, &b"a b="[..]));
        assert!(warning.contains("entry 2") && !warning.contains("secret"));
    }
}
