//! TLS towards a collector: whom to trust, and what to show.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

/// A PEM file, and the variable that names it.
#[derive(Clone, Debug)]
pub(super) struct Pem {
    pub variable: String,
    pub path: PathBuf,
}

/// The files of a secure connection.
#[derive(Clone, Debug, Default)]
pub(super) struct Tls {
    /// Replaces the system's roots.
    pub trusted: Option<Pem>,
    /// A certificate chain and its key.
    pub client: Option<(Pem, Pem)>,
}

impl Tls {
    /// Reads the files.
    pub(super) fn load(&self) -> Result<ClientConfig, String> {
        let _guard = sidestep_util::StdioGuard::hold();
        let trusted = match &self.trusted {
            Some(file) => file.read_all()?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        #[allow(deprecated, reason = "the post-quantum provider builds all of AWS-LC")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
        let chains = chains.build().or(Err(
            "there is no certificate to trust; name one with OTEL_EXPORTER_OTLP_CERTIFICATE",
        ))?;
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring serves them")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier { chains, trusted }));
        let Some((chain, key)) = &self.client else { return Ok(config.with_no_client_auth()) };
        let secret = key.read_all::<PrivateKeyDer<'_>>()?.remove(0);
        (config.with_client_auth_cert(chain.read_all()?, secret)).map_err(|cause| {
            format!("cannot use {} with {}: {cause}", key.variable, chain.variable)
        })
    }
}

impl Pem {
    /// One at least. An error repeats neither the file's text nor the variable's, as either may be
    /// a key.
    fn read_all<T: PemObject>(&self) -> Result<Vec<T>, String> {
        let variable = &self.variable;
        match T::pem_file_iter(&self.path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
            Ok(all) if !all.is_empty() => Ok(all),
            Err(pem::Error::Io(cause)) => {
                Err(format!("cannot read the file of {variable}: {cause}"))
            }
            _ => Err(format!("the file of {variable} does not hold that, unencrypted and as PEM")),
        }
    }
}

/// Rustls's own checks. It also lets a collector show a trusted certificate itself, as other
/// exporters do: `openssl req -x509` marks one as an authority's, for which webpki refuses it.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.chains.verify_server_cert(own, chain, name, ocsp, now) {
            // The dates are checked before this, and have errors of their own.
            Err(Error::InvalidCertificate(CertificateError::Other(_)))
                if self.trusted.contains(own) =>
            {
                verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, own, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, own, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
