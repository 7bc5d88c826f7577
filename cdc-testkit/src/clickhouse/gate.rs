use std::io::{self, Read};

use lz4_flex::frame::FrameDecoder;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    sync::{mpsc, oneshot},
    task::JoinSet,
};

use super::ClickHouse;

/// A proxy that hands each of the sink's statements to the test first.
pub struct Gate {
    url: String,
    held: mpsc::UnboundedReceiver<Held>,
    _listener: JoinSet<()>,
}

/// A statement on its way. Dropping it cuts its connection.
pub struct Held {
    /// Its first line.
    pub statement: String,
    request: Vec<u8>,
    address: String,
    release: oneshot::Sender<Vec<u8>>,
}

impl Gate {
    /// Starts to listen.
    pub async fn to(server: &ClickHouse) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", socket.local_addr().unwrap());
        let ((hold, held), address) = (mpsc::unbounded_channel(), server.address());
        let mut listener = JoinSet::new();
        listener.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = socket.accept().await {
                connections.spawn(forward(client, address.clone(), hold.clone()));
            }
        });
        Self { url, held, _listener: listener }
    }

    /// What to give the sink.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Waits for a statement. It is cancel-safe.
    pub async fn next(&mut self) -> Held {
        self.held.recv().await.unwrap()
    }
}

impl Held {
    /// Lets it through.
    pub fn pass(self) {
        let _ = self.release.send(self.request);
    }

    /// Has the server carry it out, and keeps the answer from the client.
    pub async fn run_unanswered(&self) {
        let mut server = TcpStream::connect(&self.address).await.unwrap();
        server.write_all(&self.request).await.unwrap();
        server.read_u8().await.unwrap();
    }
}

async fn forward(
    mut client: TcpStream,
    address: String,
    hold: mpsc::UnboundedSender<Held>,
) -> io::Result<()> {
    let mut server = TcpStream::connect(&address).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let mut from_client = BufReader::new(from_client);
    let upstream = async {
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if from_client.read_line(&mut head).await? == 0 {
                    return Ok(());
                }
            }
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
            let mut body = vec![0; length.unwrap().parse().unwrap()];
            from_client.read_exact(&mut body).await?;
            let mut text = Vec::new();
            FrameDecoder::new(&body[..]).read_to_end(&mut text)?;
            let statement = String::from_utf8_lossy(&text).lines().next().unwrap().into();
            let (request, (release, released)) = ([head.into(), body].concat(), oneshot::channel());
            let _ = hold.send(Held { statement, request, address: address.clone(), release });
            to_server.write_all(&released.await.map_err(io::Error::other)?).await?;
        }
    };
    tokio::select! {
        ended = upstream => ended,
        ended = tokio::io::copy(&mut from_server, &mut to_client) => ended.map(drop),
    }
}
