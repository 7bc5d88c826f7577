//! Runs lapin on our own socket, so that the URL's TLS settings apply and a drop ends it at once.
//!
//! lapin has a thread and two tasks for each connection. Left to itself, it closes a dropped
//! connection politely, which never finishes while the broker is blocked. Here a drop makes the
//! socket fail instead, and lapin cleans up as it does after any network error.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    pin::Pin,
    sync::Mutex,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use async_rs::{
    Runtime, Tokio,
    traits::{Executor, Reactor, RuntimeKit},
    util::Task,
};
use cdc_core::{Error, Result};
use cdc_net::{Provider, Socket};
use futures::{
    AsyncRead, AsyncWrite, FutureExt, Stream,
    channel::oneshot,
    future::{self, BoxFuture, FusedFuture, Shared},
};
use lapin::{
    AsyncTcpStream, Connection, ConnectionProperties,
    protocol::{AMQPSoftError, constants::FRAME_METHOD},
};
use tokio::{
    io::{AsyncRead as _, AsyncWrite as _, ReadBuf},
    net::TcpStream,
    time::{sleep, timeout},
};
use tracing::{Dispatch, dispatcher::DefaultGuard, instrument::WithSubscriber};

use super::{
    address::Address,
    errors::{explain, has_code},
};

/// How soon the heartbeat task looks again whether a dropped connection has ended.
const SHUTDOWN_POLL: Duration = Duration::from_millis(10);

/// Dropping it ends the connection.
pub(super) struct DisconnectGuard {
    _sender: oneshot::Sender<()>,
}

type Disconnected = Shared<oneshot::Receiver<()>>;

pub(super) async fn connect(
    address: &Address,
    pipeline: &str,
) -> Result<(Connection, DisconnectGuard)> {
    let uri = address.uri().await?;
    let socket = Mutex::new(Some(dial(address).await?));
    let (sender, disconnected) = oneshot::channel();
    let disconnected = disconnected.shared();
    let runtime = Runtime::new(Kit { tokio: Tokio::current(), disconnected: disconnected.clone() });
    // lapin calls this once, on its own thread.
    let hand_over = async move |_, _| {
        let socket = socket.lock().ok().and_then(|mut socket| socket.take());
        Ok(AsyncTcpStream::Plain(Transport {
            socket: socket.ok_or_else(|| io::Error::from(ErrorKind::NotConnected))?,
            disconnected: disconnected.clone(),
            has_read: false,
            _muted_log: tracing::dispatcher::set_default(&Dispatch::none()),
        }))
    };
    let name = format!("cdc {pipeline}");
    let properties = ConnectionProperties::default().with_connection_name(name.into());
    let connection = Connection::connector(uri, runtime, hand_over, properties).await;
    let connection =
        connection.map_err(|error| match has_code(&error, AMQPSoftError::ACCESSREFUSED) {
            true if address.provider.is_some() => {
                explain(error).into_transient().with_hint(Provider::REFUSED)
            }
            _ => explain(error),
        });
    Ok((connection?, DisconnectGuard { _sender: sender }))
}

async fn dial(Address { host, port, tls, .. }: &Address) -> Result<Box<dyn Socket>> {
    let socket = TcpStream::connect((&**host, *port)).await.map_err(Error::transient)?;
    socket.set_nodelay(true).map_err(Error::transient)?;
    match tls {
        Some(tls) => Ok(tls.start(Box::new(socket), host).await?.0),
        None => Ok(Box::new(socket)),
    }
}

struct Transport {
    socket: Box<dyn Socket>,
    disconnected: Disconnected,
    has_read: bool,
    /// lapin logs ordinary events as errors, such as a queue that is yet to be created. The sink
    /// returns the real errors itself, so lapin's thread and tasks log nothing.
    _muted_log: DefaultGuard,
}

impl AsyncRead for Transport {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        // lapin is always reading, so this is enough to wake its thread.
        if self.disconnected.is_terminated() || self.disconnected.poll_unpin(cx).is_ready() {
            return Poll::Ready(Err(ErrorKind::ConnectionAborted.into()));
        }
        let mut buffer = ReadBuf::new(buffer);
        ready!(Pin::new(&mut self.socket).poll_read(cx, &mut buffer))?;
        if let Some(first) = buffer.filled().first()
            && !std::mem::replace(&mut self.has_read, true)
            && *first != FRAME_METHOD
        {
            return Poll::Ready(Err(ErrorKind::Unsupported.into()));
        }
        Poll::Ready(Ok(buffer.filled().len()))
    }
}

impl AsyncWrite for Transport {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    /// Dropping the socket closes it. A TLS shutdown could wait for ever on a silent broker.
    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Tokio, as lapin sees it. lapin takes only the socket type that its runtime names.
#[derive(Clone, Debug)]
struct Kit {
    tokio: Tokio,
    disconnected: Disconnected,
}

impl RuntimeKit for Kit {}

impl Executor for Kit {
    type Task<T: Send + 'static> = <Tokio as Executor>::Task<T>;

    fn block_on<T, F: Future<Output = T>>(&self, work: F) -> T {
        self.tokio.block_on(work)
    }

    fn spawn<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: F,
    ) -> Task<Self::Task<T>> {
        self.tokio.spawn(work.with_subscriber(Dispatch::none()))
    }

    fn spawn_blocking<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        work: F,
    ) -> Task<Self::Task<T>> {
        self.tokio.spawn_blocking(work)
    }
}

impl Reactor for Kit {
    type TcpStream = Transport;
    type Sleep = BoxFuture<'static, ()>;

    /// It ends early after a disconnect, or the heartbeat task would linger until its next beat.
    fn sleep(&self, duration: Duration) -> Self::Sleep {
        let disconnected = self.disconnected.clone();
        Box::pin(async move {
            if timeout(duration, disconnected).await.is_ok() {
                sleep(SHUTDOWN_POLL).await;
            }
        })
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.tokio.interval(period)
    }

    fn register<H: io::Read + io::Write + Send + 'static>(
        &self,
        _: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        no_other_socket()
    }

    fn tcp_connect_addr(
        &self,
        _: SocketAddr,
    ) -> impl Future<Output = io::Result<Transport>> + Send + 'static {
        future::ready(no_other_socket())
    }
}

fn no_other_socket() -> io::Result<Transport> {
    Err(io::Error::other("the sink opens its own socket"))
}
