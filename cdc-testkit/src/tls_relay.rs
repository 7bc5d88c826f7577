use std::{io, sync::Arc};

use cdc_net::{Tls, Verify};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use crate::{Scratch, tls_front::provider};

/// Its length, then its code.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

/// A proxy on loopback that ends a Postgres client's TLS, and has its own with the server. So the
/// two see different certificates. Plain text passes as it is.
pub struct TlsRelay {
    /// Where it listens.
    pub port: u16,
    _listener: JoinSet<()>,
}

impl TlsRelay {
    /// It shows the certificate of the [authority](crate::write_certificates) `relay`.
    pub async fn to(address: &str, scratch: &Scratch) -> Self {
        let certificate = CertificateDer::from_pem_file(scratch.join("relay.pem")).unwrap();
        let key = PrivateKeyDer::from_pem_file(scratch.join("relay.key")).unwrap();
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key);
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));

        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, address) = (socket.local_addr().unwrap().port(), address.to_string());
        let mut listener = JoinSet::new();
        listener.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = socket.accept().await {
                connections.spawn(relay(client, address.clone(), acceptor.clone()));
            }
        });
        Self { port, _listener: listener }
    }
}

async fn relay(mut client: TcpStream, address: String, acceptor: TlsAcceptor) -> io::Result<()> {
    let mut server = TcpStream::connect(address).await?;
    let mut start = [0; SSL_REQUEST.len()];
    client.read_exact(&mut start).await?;
    server.write_all(&start).await?;
    if start != SSL_REQUEST {
        return copy_bidirectional(&mut client, &mut server).await.map(drop);
    }
    client.write_u8(server.read_u8().await?).await?;
    let tls = Tls { verify: Verify::Nothing, authorities: None, identity: None };
    let (mut server, _) = tls.start(Box::new(server), "localhost").await.unwrap();
    copy_bidirectional(&mut acceptor.accept(client).await?, &mut server).await.map(drop)
}
