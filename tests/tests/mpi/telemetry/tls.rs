//! Collectors behind TLS, with certificates from the `openssl` command.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use sidestep_tests::*;

use super::for_nccl::like_nccl;
use super::receiver::{Protocol, Receiver};

/// `ca` signs `server` and `client`. The others sign themselves.
const CERTIFICATES: &str = r#"
    make() {
        name=$1; shift
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name \
            -keyout $name.key -out $name.pem "$@"
    }
    here='-addext subjectAltName=IP:127.0.0.1'
    signed='-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE'
    make ca
    make server $here $signed
    make client $signed
    make own $here
    make misnamed -addext subjectAltName=DNS:other.invalid
    openssl x509 -in own.pem -key own.key -days -1 -out expired.pem
    cp own.key expired.key
"#;

pub(super) fn tests() -> Vec<Trial> {
    vec![
        Trial::test("telemetry::tls_over_http", || secure(Protocol::Http)),
        Trial::test("telemetry::tls_over_grpc", || secure(Protocol::Grpc)),
    ]
}

#[allow(deprecated, reason = "the test has one provider, so it need not name it")]
fn receiver(folder: &Path, protocol: Protocol, name: &str, is_mutual: bool) -> Result<Receiver> {
    let certificate = |name| CertificateDer::from_pem_file(folder.join(format!("{name}.pem")));
    let mut roots = RootCertStore::empty();
    roots.add(certificate("ca")?)?;
    let clients = WebPkiClientVerifier::builder(roots.into());
    let clients = if is_mutual { clients } else { clients.allow_unauthenticated() };
    let key = PrivateKeyDer::from_pem_file(folder.join(format!("{name}.key")))?;
    let config = ServerConfig::builder().with_client_cert_verifier(clients.build()?);
    let mut config = config.with_single_cert(vec![certificate(name)?], key)?;
    config.alpn_protocols = vec![if protocol == Protocol::Grpc { "h2" } else { "http/1.1" }.into()];
    Receiver::on(TcpListener::bind("127.0.0.1:0")?, protocol, Some(Arc::new(config).into()))
}

/// No protocol is named.
fn secure(protocol: Protocol) -> Result {
    let folder = tempfile::tempdir()?;
    output(Command::new("sh").args(["-ec", CERTIFICATES]).current_dir(&folder))?;
    let mutual = "CERTIFICATE=ca.pem CLIENT_CERTIFICATE=client.pem CLIENT_KEY=client.key";
    // The collector's certificate, whether it wants one, the system's roots, and the options.
    for (name, is_mutual, system, options, complaint) in [
        ("server", false, "ca.pem", "", None),
        ("server", false, "own.pem", "METRICS_CERTIFICATE=ca.pem INSECURE=true", None),
        ("server", true, "own.pem", mutual, None),
        ("own", false, "ca.pem", "CERTIFICATE=own.pem", None),
        ("server", false, "own.pem", "", Some("UnknownIssuer")),
        ("server", false, "ca.pem", "CERTIFICATE=own.pem", Some("UnknownIssuer")),
        ("own", false, "ca.pem", "", Some("invalid peer certificate")),
        ("misnamed", false, "ca.pem", "CERTIFICATE=misnamed.pem", Some("not valid for name")),
        ("expired", false, "ca.pem", "CERTIFICATE=expired.pem", Some("xpired")),
        ("server", true, "ca.pem", "", Some("cannot export")),
        ("server", false, "ca.pem", "CERTIFICATE=absent", Some("OTLP_CERTIFICATE: No such file")),
        ("server", true, "ca.pem", &mutual.replace("client.key", "own.key"), Some("CLIENT_KEY")),
    ] {
        let receiver = receiver(folder.path(), protocol, name, is_mutual)?;
        let variables =
            receiver.variables().map(|(name, it)| (name, it.replace("http:", "https:")));
        let mut command = like_nccl(5, &variables)?;
        for (option, value) in options.split(' ').filter_map(|pair| pair.split_once('=')) {
            command.env(format!("OTEL_EXPORTER_OTLP_{option}"), value);
        }
        let output = command.env("SSL_CERT_FILE", system).current_dir(&folder).output()?;
        let (said, exports) = (String::from_utf8_lossy(&output.stderr), receiver.exports().len());
        let is_right = complaint.map_or(exports == 1, |it| exports == 0 && said.contains(it));
        assert!(output.status.success() && is_right, "{name}, {options}: {exports}, {said}");
    }
    Ok(())
}
