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
    options::{Address, Options, Wish},
};

/// Its length, then its code.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
/// A handshake as quick as this means that [`NEARBY_BUFFER`] is ample for the link.
const NEARBY: Duration = Duration::from_millis(1);
/// See `Pace` for why the buffer should not grow.
const NEARBY_BUFFER: usize = 128 << 10;

pub(super) struct Dialled {
    pub(super) socket: Box<dyn Socket>,
    /// The server's, if the socket is encrypted.
    pub(super) certificate: Option<Vec<u8>>,
    pub(super) is_nearby: bool,
}

pub(super) async fn dial(options: &Options, address: &Address, encrypt: bool) -> Result<Dialled> {
    #[cfg(unix)]
    if address.host.starts_with('/') {
        let path = format!("{}/.s.PGSQL.{}", address.host, address.port);
        let socket = tokio::net::UnixStream::connect(path).await.map_err(Error::transient)?;
        return Ok(Dialled { socket: Box::new(socket), certificate: None, is_nearby: true });
    }
    let (mut socket, is_nearby) = tcp(address).await.map_err(Error::transient)?;
    if encrypt {
        socket.write_all(&SSL_REQUEST).await.map_err(Error::transient)?;
        // One byte and no more, or what follows it would pass for encrypted.
        match socket.read_u8().await.map_err(Error::transient)? {
            b'S' => {
                let (socket, certificate) =
                    options.tls.start(Box::new(socket), &address.host).await?;
                return Ok(Dialled { socket, certificate: Some(certificate), is_nearby });
            }
            b'N' if options.encryption == Wish::Require => {
                return Err(Error::fatal("the server does not offer TLS")
                    .with_hint("set ssl = on there, or use sslmode=prefer"));
            }
            b'N' => {}
            b'E' => return Err(Error::transient("the server cannot take a connection")),
            _ => return Err(not_postgres()),
        }
    }
    Ok(Dialled { socket: Box::new(socket), certificate: None, is_nearby })
}

async fn tcp(address: &Address) -> std::io::Result<(TcpStream, bool)> {
    let candidates: Vec<_> = lookup_host((&*address.host, address.port)).await?.collect();
    let started = Instant::now();
    let socket = TcpStream::connect(&candidates[..]).await?;
    let is_nearby = started.elapsed() < NEARBY;
    if is_nearby {
        SockRef::from(&socket).set_recv_buffer_size(NEARBY_BUFFER)?;
    }
    socket.set_nodelay(true)?;
    Ok((socket, is_nearby))
}
