use std::sync::Arc;

use rustls::{
    RootCertStore, ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use crate::Scratch;

pub(crate) fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "its successor, aws-lc, is a far heavier build")]
    ring::default_provider().into()
}

/// TLS on loopback, in front of a server that has none.
pub struct TlsFront {
    /// Where it listens.
    pub port: u16,
    _listener: JoinSet<()>,
}

impl TlsFront {
    /// It shows the leaf of the [authority](crate::write_certificates) `name`, and demands a
    /// certificate that the same one signed.
    pub async fn to(address: String, scratch: &Scratch, name: &str) -> Self {
        let file = |suffix: &str| scratch.join(&format!("{name}{suffix}"));
        let certificate = |suffix| CertificateDer::from_pem_file(file(suffix)).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(certificate(".pem")).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider());
        let key = PrivateKeyDer::from_pem_file(file("-leaf.key")).unwrap();
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(clients.build().unwrap())
            .with_single_cert(vec![certificate("-leaf.pem")], key);
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));

        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, mut listener) = (socket.local_addr().unwrap().port(), JoinSet::new());
        listener.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = socket.accept().await {
                let (client, server) =
                    (acceptor.accept(client), TcpStream::connect(address.clone()));
                connections.spawn(async {
                    tokio::io::copy_bidirectional(&mut client.await?, &mut server.await?).await
                });
            }
        });
        Self { port, _listener: listener }
    }
}

/// For plain HTTP. Loading the system's authorities would take longer than a request.
pub fn http_client() -> reqwest::Client {
    let tls = rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty());
    let client = reqwest::Client::builder().no_proxy();
    client.tls_backend_preconfigured(tls.with_no_client_auth()).build().unwrap()
}
