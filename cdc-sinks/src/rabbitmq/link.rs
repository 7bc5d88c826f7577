//! A connection that only publishes. A batch goes out in one write, and a task of its own keeps the
//! heartbeat going and takes in the confirmations.

use std::{convert::Infallible, time::Duration};

use amq_protocol::{
    frame::{AMQPContentHeader, AMQPFrame, ProtocolVersion},
    protocol::{AMQPClass, BasicProperties, basic, channel, confirm, connection, exchange, queue},
    types::{AMQPValue, FieldTable, ShortString},
};
use cdc_core::{Error, Result, Warnings};
use cdc_net::{Socket, malformed, within};
use tokio::{
    io::{AsyncWriteExt, WriteHalf},
    net::TcpStream,
    sync::{mpsc, watch},
    task::JoinSet,
    time::timeout,
};

use super::{
    address::Address,
    confirms::{Progress, listen},
    frames::{Incoming, LARGEST_FRAME, channel_refusal, closing, code, put, short},
};

const PUBLISHING: u16 = 1;
/// A channel of its own, since asking for a queue that is not there closes it.
pub(super) const DECLARING: u16 = 2;
const BASIC_CLASS: u16 = 60;
const FRAME_OVERHEAD: usize = 8;
const SMALLEST_FRAME: u32 = 4096;

type Outgoing = WriteHalf<Box<dyn Socket>>;

pub(super) struct Link {
    pending: Vec<u8>,
    outgoing: mpsc::Sender<Vec<u8>>,
    replies: mpsc::Receiver<AMQPClass>,
    progress: watch::Sender<Progress>,
    published: u64,
    largest_body: usize,
    largest_frame: usize,
    task: JoinSet<()>,
}

impl Link {
    pub(super) async fn open(
        address: &Address,
        pipeline: &str,
        warnings: Warnings,
    ) -> Result<Self> {
        let patience = Duration::from_secs(address.heartbeat_seconds.into());
        let (reader, mut writer) = tokio::io::split(within(patience, dial(address)).await?);
        let mut incoming = Incoming::new(reader, 2 * patience);
        let largest_frame = log_in(address, pipeline, &mut incoming, &mut writer).await?;

        let ((outgoing, buffers), (answers, replies)) = (mpsc::channel(1), mpsc::channel(1));
        let (progress, mut task) = (watch::Sender::<Progress>::default(), JoinSet::new());
        let (shared, name) = (progress.clone(), address.name());
        task.spawn(async move {
            let mut listening = std::pin::pin!(listen(incoming, &shared, answers, warnings));
            let mut speaking = std::pin::pin!(speak(writer, buffers, patience / 2));
            let Err(error) = tokio::select! {
                ended = &mut listening => ended,
                // The broker may have said why before it hung up.
                ended = &mut speaking => timeout(Duration::from_secs(1), listening).await.unwrap_or(ended),
            };
            shared.send_modify(|progress| progress.failure = Some(error.context(name)));
        });
        let (pending, published, largest_body) = Default::default();
        Ok(Self {
            pending,
            outgoing,
            replies,
            progress,
            published,
            largest_body,
            largest_frame,
            task,
        })
    }

    /// Adds it to what the next [`send`](Self::send) sends. `name` is for an error.
    pub(super) fn publish(
        &mut self,
        (exchange, routing_key): (ShortString, ShortString),
        properties: BasicProperties,
        body: &[u8],
        name: impl Fn() -> String,
    ) -> Result<()> {
        if body.len() > self.largest_body {
            self.largest_body = body.len();
            self.progress.send_modify(|progress| progress.largest = name());
        }
        let publish = basic::Publish { exchange, routing_key, mandatory: true, immediate: false };
        self.add(PUBLISHING, AMQPClass::Basic(basic::AMQPMethod::Publish(publish)))?;
        let header =
            AMQPContentHeader { class_id: BASIC_CLASS, body_size: body.len() as u64, properties };
        let start = self.pending.len();
        put(&AMQPFrame::Header(PUBLISHING, header), &mut self.pending)?;
        if self.pending.len() - start > self.largest_frame {
            return Err(Error::fatal(format!("the headers of {} do not fit in a frame", name())));
        }
        for part in body.chunks(self.largest_frame - FRAME_OVERHEAD) {
            put(&AMQPFrame::Body(PUBLISHING, part.into()), &mut self.pending)?;
        }
        self.published += 1;
        Ok(())
    }

    /// Waits while the broker takes nothing.
    pub(super) async fn send(&mut self) -> Result<()> {
        match self.outgoing.send(std::mem::take(&mut self.pending)).await {
            Ok(()) => Ok(()),
            Err(_) => Err(self.failure().await),
        }
    }

    /// Ends once the broker has taken charge of all that has been published so far.
    pub(super) fn confirmed(&self) -> impl Future<Output = Result<()>> + use<> {
        let (count, mut progress) = (self.published, self.progress.subscribe());
        async move {
            let is_known = |it: &Progress| it.confirmed >= count || it.failure.is_some();
            let progress = progress.wait_for(is_known).await.map_err(Error::transient)?;
            progress.failure.clone().filter(|_| progress.confirmed < count).map_or(Ok(()), Err)
        }
    }

    /// Creates a durable one, unless there is one already, with whatever settings.
    pub(super) async fn ensure_queue(&mut self, name: &ShortString) -> Result<()> {
        let queue = name.clone();
        self.ensure(|passive| {
            let declare = queue::Declare {
                queue: queue.clone(),
                passive,
                durable: true,
                ..Default::default()
            };
            AMQPClass::Queue(queue::AMQPMethod::Declare(declare))
        })
        .await
    }

    /// The same for an exchange, of the type `topic`.
    pub(super) async fn ensure_exchange(&mut self, name: &ShortString) -> Result<()> {
        self.ensure(|passive| {
            let (exchange, kind) = (name.clone(), "topic".into());
            let declare =
                exchange::Declare { exchange, kind, passive, durable: true, ..Default::default() };
            AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))
        })
        .await
    }

    pub(super) async fn close(mut self) -> Result<()> {
        let close = connection::Close { reply_code: 200, ..Default::default() };
        self.add(0, AMQPClass::Connection(connection::AMQPMethod::Close(close)))?;
        // It is only a courtesy, since everything has been confirmed.
        let hung_up = async {
            let _ = self.send().await;
            self.failure().await
        };
        let _ = timeout(Duration::from_millis(100), hung_up).await;
        self.task.shutdown().await;
        Ok(())
    }

    async fn ensure(&mut self, declare: impl Fn(bool) -> AMQPClass) -> Result<()> {
        for is_passive in [true, false] {
            let reply = self.ask(declare(is_passive)).await?;
            let Some(close) = closing(&reply) else { break };
            if close.reply_code != code::NOT_FOUND || !is_passive {
                return Err(channel_refusal(close));
            }
            self.add(
                DECLARING,
                AMQPClass::Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {})),
            )?;
            self.ask(open_channel()).await?;
        }
        Ok(())
    }

    async fn ask(&mut self, method: AMQPClass) -> Result<AMQPClass> {
        self.add(DECLARING, method)?;
        self.send().await?;
        match self.replies.recv().await {
            Some(reply) => Ok(reply),
            None => Err(self.failure().await),
        }
    }

    fn add(&mut self, channel: u16, method: AMQPClass) -> Result<()> {
        put(&AMQPFrame::Method(channel, method), &mut self.pending)
    }

    async fn failure(&mut self) -> Error {
        self.task.join_next().await;
        let failure = self.progress.borrow().failure.clone();
        failure.unwrap_or_else(|| Error::fatal("the connection's task panicked"))
    }
}

async fn dial(Address { host, port, tls, .. }: &Address) -> Result<Box<dyn Socket>> {
    let socket = TcpStream::connect((&**host, *port)).await.map_err(Error::transient)?;
    socket.set_nodelay(true).map_err(Error::transient)?;
    match tls {
        Some(tls) => Ok(tls.start(Box::new(socket), host).await?.0),
        None => Ok(Box::new(socket)),
    }
}

fn open_channel() -> AMQPClass {
    AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {}))
}

async fn write(socket: &mut Outgoing, bytes: &[u8]) -> Result<()> {
    socket.write_all(bytes).await.map_err(Error::transient)?;
    socket.flush().await.map_err(Error::transient)
}

async fn write_frame(socket: &mut Outgoing, frame: AMQPFrame) -> Result<()> {
    let mut bytes = Vec::new();
    put(&frame, &mut bytes)?;
    write(socket, &bytes).await
}

/// Returns the largest frame that the broker takes.
async fn log_in(
    address: &Address,
    pipeline: &str,
    incoming: &mut Incoming,
    socket: &mut Outgoing,
) -> Result<usize> {
    use connection::AMQPMethod::*;
    let on_connection = |method| AMQPFrame::Method(0, AMQPClass::Connection(method));
    let (mut capabilities, mut client_properties) = <(FieldTable, FieldTable)>::default();
    for name in ["authentication_failure_close", "basic.nack", "connection.blocked"] {
        capabilities.insert(name.into(), AMQPValue::Boolean(true));
    }
    client_properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
    client_properties
        .insert("connection_name".into(), AMQPValue::LongString(format!("cdc {pipeline}").into()));
    let response = format!("\0{}\0{}", address.user, address.password).into();
    let hello = connection::StartOk {
        client_properties,
        mechanism: "PLAIN".into(),
        response,
        locale: "en_US".into(),
    };

    write_frame(socket, AMQPFrame::ProtocolHeader(ProtocolVersion::amqp_0_9_1())).await?;
    incoming.method().await?;
    write_frame(socket, on_connection(StartOk(hello))).await?;
    let AMQPClass::Connection(Tune(offer)) = incoming.method().await? else {
        return Err(malformed("the answer to the login"));
    };
    let frame_max = if offer.frame_max == 0 {
        LARGEST_FRAME
    } else {
        offer.frame_max.clamp(SMALLEST_FRAME, LARGEST_FRAME)
    };
    let tuned = connection::TuneOk {
        channel_max: DECLARING,
        frame_max,
        heartbeat: address.heartbeat_seconds,
    };
    write_frame(socket, on_connection(TuneOk(tuned))).await?;
    let confirms =
        AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: false }));
    for request in [
        on_connection(Open(connection::Open { virtual_host: short(&address.virtual_host)? })),
        AMQPFrame::Method(PUBLISHING, open_channel()),
        AMQPFrame::Method(PUBLISHING, confirms),
        AMQPFrame::Method(DECLARING, open_channel()),
    ] {
        write_frame(socket, request).await?;
        if let Some(close) = closing(&incoming.method().await?) {
            return Err(channel_refusal(close));
        }
    }
    Ok(frame_max as usize)
}

async fn speak(
    mut socket: Outgoing,
    mut buffers: mpsc::Receiver<Vec<u8>>,
    pause: Duration,
) -> Result<Infallible> {
    loop {
        match timeout(pause, buffers.recv()).await {
            Ok(buffer) => {
                write(&mut socket, &buffer.ok_or_else(|| Error::transient("the sink is gone"))?)
                    .await?
            }
            Err(_) => write_frame(&mut socket, AMQPFrame::Heartbeat).await?,
        }
    }
}
