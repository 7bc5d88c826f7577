use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Mutex, broadcast, watch},
    task::JoinSet,
};

#[derive(Clone, Copy)]
enum Fault {
    Cut,
    Freeze,
}

#[derive(Default)]
struct Tampering {
    marker: Mutex<Option<Vec<u8>>>,
    freezes: AtomicBool,
    done: AtomicBool,
}

/// A TCP proxy on loopback that breaks connections on demand.
pub struct Proxy {
    port: u16,
    target: watch::Sender<String>,
    faults: broadcast::Sender<Fault>,
    tampering: Arc<Tampering>,
    _listener: JoinSet<()>,
}

impl Proxy {
    /// Starts to forward to `address`.
    pub async fn to(address: &str) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (faults, tampering) = (broadcast::Sender::new(16), Arc::<Tampering>::default());
        let port = socket.local_addr().unwrap().port();
        let (target, address) = watch::channel(address.to_string());
        let (subscriptions, shared) = (faults.clone(), tampering.clone());
        let mut listener = JoinSet::new();
        listener.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = socket.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(forward(
                    client,
                    address.borrow().clone(),
                    subscriptions.subscribe(),
                    shared.clone(),
                ));
            }
        });
        Self { port, target, faults, tampering, _listener: listener }
    }

    /// `url`, with the proxy in place of its host and port.
    pub fn url_for(&self, url: &str) -> String {
        let (account, rest) = url.rsplit_once('@').unwrap();
        format!(
            "{account}@127.0.0.1:{}{}",
            self.port,
            rest.find('/').map_or("", |path| &rest[path..])
        )
    }

    /// Sends new connections to another address, and leaves the open ones as they are.
    pub fn redirect(&self, address: &str) {
        self.target.send_replace(address.into());
    }

    /// Closes every open connection.
    pub fn cut(&self) {
        let _ = self.faults.send(Fault::Cut);
    }

    /// Leaves every open connection open and silent for ever, as a dead peer would.
    pub fn freeze(&self) {
        let _ = self.faults.send(Fault::Freeze);
    }

    /// Flips a bit of `marker` the next time that the server sends it.
    pub async fn corrupt(&self, marker: &str) {
        *self.tampering.marker.lock().await = Some(marker.into());
    }

    /// Freezes the next connection on which the server sends `marker`, which does not arrive.
    pub async fn freeze_at(&self, marker: &str) {
        self.tampering.freezes.store(true, Ordering::SeqCst);
        *self.tampering.marker.lock().await = Some(marker.into());
    }

    /// Whether the server has sent the marker.
    pub fn has_found_marker(&self) -> bool {
        self.tampering.done.load(Ordering::SeqCst)
    }
}

async fn forward(
    mut client: TcpStream,
    address: String,
    mut faults: broadcast::Receiver<Fault>,
    tampering: Arc<Tampering>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(address).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let downstream = async {
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = from_server.read(&mut buffer).await? {
            let mut marker = tampering.marker.lock().await;
            if let Some(at) = marker.as_ref().and_then(|marker| {
                buffer[..length].windows(marker.len()).position(|window| window == marker)
            }) {
                (buffer[at], *marker) = (buffer[at] ^ 1, None);
                tampering.done.store(true, Ordering::SeqCst);
                if tampering.freezes.load(Ordering::SeqCst) {
                    return Ok(Fault::Freeze);
                }
            }
            drop(marker);
            to_client.write_all(&buffer[..length]).await?;
        }
        std::io::Result::Ok(Fault::Cut)
    };
    let fault = tokio::select! {
        fault = downstream => Ok(fault?),
        ended = tokio::io::copy(&mut from_client, &mut to_server) => return ended.map(drop),
        fault = faults.recv() => fault,
    };
    if let Ok(Fault::Freeze) = fault {
        std::future::pending::<()>().await;
    }
    Ok(())
}
