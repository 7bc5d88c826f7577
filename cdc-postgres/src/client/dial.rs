//! Opens a socket, and encrypts it if asked.

use std::time::{Duration, Instant};

use cdc_core::{Error, Result};
use cdc_net::Socket;
use socket2::SockRef;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, lookup_host},
};

use super::{
    messages::not_postgres,
    options::{Address, Options, SslMode},
};

/// Its length, then its code.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
/// A handshake as quick as this means that [`LOW_LATENCY_BUFFER`] is ample for the link.
const LOW_LATENCY: Duration = Duration::from_millis(1);
/// See `Pacer` for why the buffer should not grow.
const LOW_LATENCY_BUFFER: usize = 128 << 10;

pub(super) struct Transport {
    pub(super) socket: Box<dyn Socket>,
    /// The server's certificate, if the socket is encrypted.
    pub(super) certificate: Option<Vec<u8>>,
    pub(super) is_low_latency: bool,
}

pub(super) async fn dial(options: &Options, address: &Address, encrypt: bool) -> Result<Transport> {
    #[cfg(unix)]
    if address.host.starts_with('/') {
        let path = format!("{}/.s.PGSQL.{}", address.host, address.port);
        let socket = tokio::net::UnixStream::connect(path).await.map_err(Error::transient)?;
        return Ok(Transport { socket: Box::new(socket), certificate: None, is_low_latency: true });
    }
    let (mut socket, is_low_latency) = tcp(address).await.map_err(Error::transient)?;
    if encrypt {
        socket.write_all(&SSL_REQUEST).await.map_err(Error::transient)?;
        // Read exactly one byte. Plain text that was buffered after it could be mistaken for part
        // of the TLS session.
        match socket.read_u8().await.map_err(Error::transient)? {
            b'S' => {
                let (socket, certificate) =
                    options.tls.start(Box::new(socket), &address.host).await?;
                return Ok(Transport { socket, certificate: Some(certificate), is_low_latency });
            }
            b'N' if options.ssl_mode == SslMode::Require => {
                return Err(Error::fatal("the server does not offer TLS")
                    .with_hint("set ssl = on there, or use sslmode=prefer"));
            }
            b'N' => {}
            b'E' => return Err(Error::transient("the server cannot take a connection")),
            _ => return Err(not_postgres()),
        }
    }
    Ok(Transport { socket: Box::new(socket), certificate: None, is_low_latency })
}

async fn tcp(address: &Address) -> std::io::Result<(TcpStream, bool)> {
    let candidates: Vec<_> = lookup_host((&*address.host, address.port)).await?.collect();
    let started = Instant::now();
    let socket = TcpStream::connect(&candidates[..]).await?;
    let is_low_latency = started.elapsed() < LOW_LATENCY;
    if is_low_latency {
        SockRef::from(&socket).set_recv_buffer_size(LOW_LATENCY_BUFFER)?;
    }
    socket.set_nodelay(true)?;
    Ok((socket, is_low_latency))
}
