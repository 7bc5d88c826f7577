//! TLS with the degrees of checking that database clients offer.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use cdc_core::{Error, Result};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use tokio_rustls::TlsConnector;

use crate::{Socket, pss_key};

/// What to check of the server's certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verify {
    /// Only that the server has its key.
    Nothing,
    /// Also that a trusted authority signed it.
    Signer,
    /// Also that it is for the host.
    Host,
}

/// How to encrypt a connection. The files are PEM, and are read for each one.
#[derive(Clone, Debug)]
pub struct Tls {
    /// What to check.
    pub verify: Verify,
    /// The authorities to trust in place of the system's.
    pub authorities: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl Tls {
    /// Returns the encrypted socket and the server's certificate.
    pub async fn start(
        &self,
        socket: Box<dyn Socket>,
        host: &str,
    ) -> Result<(Box<dyn Socket>, Vec<u8>)> {
        let name = ServerName::try_from(host.to_string()).map_err(Error::fatal)?;
        match TlsConnector::from(Arc::new(self.config().await?)).connect(name, socket).await {
            Ok(socket) => {
                let certificate = socket.get_ref().1.peer_certificates().and_then(<[_]>::first);
                let certificate = certificate.map(|der| der.to_vec()).unwrap_or_default();
                Ok((Box::new(socket), certificate))
            }
            Err(cause) if cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) => {
                Err(Error::fatal(cause)
                    .context("TLS")
                    .with_hint("check the host name and the ssl parameters in the URL"))
            }
            Err(cause) => Err(Error::transient(cause)),
        }
    }

    /// For a client that makes its own connections.
    pub async fn config(&self) -> Result<ClientConfig> {
        let files = self.clone();
        tokio::task::spawn_blocking(move || files.read()).await.map_err(Error::fatal)?
    }

    fn read(&self) -> Result<ClientConfig> {
        let trusted = match &self.authorities {
            Some(path) => certificates(path)?,
            None if self.verify == Verify::Nothing => Vec::new(),
            None => rustls_native_certs::load_native_certs().certs,
        };
        // Named here, since the host program may have enabled two providers.
        #[allow(deprecated, reason = "its successor, aws-lc, is a far heavier build")]
        let provider = ring::default_provider();
        let algorithms = provider.signature_verification_algorithms;
        let verifier = Verifier { verify: self.verify, trusted, algorithms };
        let builder = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .map_err(Error::fatal)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let key = PrivateKeyDer::from_pem_file(key).map_err(|cause| unreadable(key, cause))?;
        builder
            .with_client_auth_cert(certificates(certificate)?, key)
            .map_err(|cause| unreadable(certificate, cause))
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    match CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>) {
        Ok(found) if found.is_empty() => Err(unreadable(path, "it has no PEM certificate")),
        found => found.map_err(|cause| unreadable(path, cause)),
    }
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::fatal(format!("TLS file {}: {cause}", path.display()))
}

#[derive(Debug)]
struct Verifier {
    verify: Verify,
    trusted: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.verify >= Verify::Signer {
            let parsed = ParsedCertificate::try_from(certificate)?;
            // A self-signed server is its own authority, which a chain cannot express.
            if !self.trusted.contains(certificate) {
                let mut roots = RootCertStore::empty();
                roots.add_parsable_certificates(self.trusted.iter().cloned());
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    &roots,
                    intermediates,
                    now,
                    self.algorithms.all,
                )?;
            }
            if self.verify == Verify::Host {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        pss_key::verify(message, certificate, signature, &self.algorithms).unwrap_or_else(|| {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = self.algorithms.supported_schemes();
        schemes.extend(pss_key::SCHEMES.map(|(scheme, _)| scheme));
        schemes
    }
}
