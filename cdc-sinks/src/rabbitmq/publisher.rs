//! A connection that declares queues and exchanges, and publishes with confirms.

use std::time::Duration;

use cdc_core::{Error, Result, Warnings};
use cdc_net::within;
use futures::{FutureExt, future::maybe_done};
use lapin::{
    BasicProperties, Channel, Connection, ExchangeKind, PublisherConfirm,
    options::{BasicPublishOptions, ExchangeDeclareOptions, QueueDeclareOptions},
    protocol::{AMQPSoftError, constants::REPLY_SUCCESS},
    types::{FieldTable, ShortString},
};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::timeout,
};

use super::{
    address::Address,
    errors::{explain_on_channel, has_code},
    progress::{Progress, count_confirms, watch_events},
    transport::{DisconnectGuard, connect},
};

/// A batch waits while more than this are unconfirmed, since each takes some memory until then.
const MAX_UNCONFIRMED: u64 = 10_000;
/// How long to wait for the reason why a channel was closed.
const REASON_TIMEOUT: Duration = Duration::from_secs(1);
/// A clean close is only a courtesy, since everything has been confirmed by then.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Target {
    /// Empty for the default exchange, where the routing key is a queue's name.
    pub(super) exchange: ShortString,
    pub(super) routing_key: ShortString,
}

pub(super) struct Publication<'a> {
    pub(super) target: Target,
    pub(super) properties: BasicProperties,
    pub(super) body: &'a [u8],
}

pub(super) struct Publisher {
    connection: Connection,
    channel: Channel,
    /// A second channel, since asking for a missing queue closes the channel that asked.
    declaring: Option<Channel>,
    confirms: mpsc::UnboundedSender<Vec<PublisherConfirm>>,
    progress: watch::Sender<Progress>,
    published: u64,
    largest_body: usize,
    _monitor: JoinSet<()>,
    _guard: DisconnectGuard,
}

impl Publisher {
    pub(super) async fn open(
        address: &Address,
        pipeline: &str,
        warnings: Warnings,
    ) -> Result<Self> {
        let limit = 2 * Duration::from_secs(address.heartbeat_seconds.into());
        let publisher = within(limit, Self::start(address, pipeline, warnings)).await;
        publisher.map_err(|error| error.context(address.name()))
    }

    async fn start(address: &Address, pipeline: &str, warnings: Warnings) -> Result<Self> {
        let (connection, guard) = connect(address, pipeline).await?;
        let events = connection.events_listener();
        let channel = connection.create_channel().await.map_err(explain_on_channel)?;
        channel.confirm_select(Default::default()).await.map_err(explain_on_channel)?;

        let (confirms, batches) = mpsc::unbounded_channel();
        let progress = watch::Sender::<Progress>::default();
        let (shared, status, name) = (progress.clone(), channel.status().clone(), address.name());
        let mut monitor = JoinSet::new();
        monitor.spawn(async move {
            let Err(error) = tokio::select! {
                // The confirms that came before an error still count.
                biased;
                ended = count_confirms(batches, &shared) => ended,
                ended = watch_events(events, status, &shared, warnings) => ended,
            };
            shared.send_modify(|progress| progress.failure = Some(error.context(name)));
        });
        Ok(Self {
            connection,
            channel,
            declaring: None,
            confirms,
            progress,
            published: 0,
            largest_body: 0,
            _monitor: monitor,
            _guard: guard,
        })
    }

    /// Remembers how to name a message, in case the broker finds it too large.
    pub(super) fn note_size(&mut self, body: &[u8], describe: impl FnOnce() -> String) {
        if body.len() > self.largest_body {
            self.largest_body = body.len();
            self.progress.send_modify(|progress| progress.largest_message = describe());
        }
    }

    /// Takes them all. It returns once the socket has too, which does not wait for their confirms.
    pub(super) async fn publish(&mut self, messages: &mut Vec<Publication<'_>>) -> Result<()> {
        self.confirmed(self.published.saturating_sub(MAX_UNCONFIRMED)).await?;
        self.published += messages.len() as u64;
        let confirms = tokio::select! {
            biased;
            error = self.failure() => return Err(error),
            confirms = publish_in_order(&self.channel, messages) => confirms,
        };
        match confirms {
            Ok(confirms) => {
                // If the monitor has ended, the next flush returns its error.
                let _ = self.confirms.send(confirms);
                Ok(())
            }
            // This error may only say that the channel is closed. The monitor hears why.
            Err(error) => Err(timeout(REASON_TIMEOUT, self.failure())
                .await
                .unwrap_or_else(|_| self.progress.borrow().explain(error))),
        }
    }

    /// Ends once the broker has confirmed all that has been published so far.
    pub(super) fn all_confirmed(&self) -> impl Future<Output = Result<()>> + use<> {
        self.confirmed(self.published)
    }

    /// Creates the target's queue or topic exchange, as a durable one. One that exists is left as
    /// it is, whatever its settings.
    pub(super) async fn declare(&mut self, target: &Target) -> Result<()> {
        let failure = self.failure();
        let declaration = async {
            match self.try_declare(target, true).await {
                Err(error) if has_code(&error, AMQPSoftError::NOTFOUND) => {
                    self.try_declare(target, false).await
                }
                outcome => outcome,
            }
        };
        tokio::select! {
            // If the connection has failed, this says why.
            biased;
            error = failure => Err(error),
            outcome = declaration => outcome.map_err(explain_on_channel),
        }
    }

    pub(super) async fn close(self) {
        let _ = timeout(CLOSE_TIMEOUT, self.connection.close(REPLY_SUCCESS, "OK".into())).await;
    }

    async fn try_declare(&mut self, target: &Target, passive: bool) -> lapin::Result<()> {
        let channel = match self.declaring.take() {
            Some(channel) => channel,
            None => self.connection.create_channel().await?,
        };
        let Target { exchange, routing_key } = target.clone();
        let arguments = FieldTable::default();
        if exchange.is_empty() {
            let options = QueueDeclareOptions { passive, durable: true, ..Default::default() };
            channel.queue_declare(routing_key, options, arguments).await?;
        } else {
            let options = ExchangeDeclareOptions { passive, durable: true, ..Default::default() };
            channel.exchange_declare(exchange, ExchangeKind::Topic, options, arguments).await?;
        }
        self.declaring = Some(channel);
        Ok(())
    }

    fn confirmed(&self, count: u64) -> impl Future<Output = Result<()>> + use<> {
        let mut progress = self.progress.subscribe();
        async move {
            let is_known = |it: &Progress| it.confirmed >= count || it.failure.is_some();
            let progress = progress.wait_for(is_known).await.map_err(Error::transient)?;
            progress.failure.clone().filter(|_| progress.confirmed < count).map_or(Ok(()), Err)
        }
    }

    /// Ends only when the connection fails.
    fn failure(&self) -> impl Future<Output = Error> + use<> {
        self.confirmed(u64::MAX).map(|it| it.expect_err("no connection confirms so many messages"))
    }
}

/// lapin queues a message when its future is first polled, and completes the future once its
/// thread has written the message. So all are polled before any is awaited, and go out together.
async fn publish_in_order(
    channel: &Channel,
    messages: &mut Vec<Publication<'_>>,
) -> lapin::Result<Vec<PublisherConfirm>> {
    let options = BasicPublishOptions { mandatory: true, immediate: false };
    let mut writes = Vec::with_capacity(messages.len());
    for Publication { target, properties, body } in messages.drain(..) {
        let Target { exchange, routing_key } = target;
        let write = channel.basic_publish(exchange, routing_key, options, body, properties);
        let mut write = Box::pin(maybe_done(write));
        write.as_mut().now_or_never();
        writes.push(write);
    }
    let mut confirms = Vec::with_capacity(writes.len());
    for mut write in writes {
        write.as_mut().await;
        confirms.push(write.as_mut().take_output().expect("it has just completed")?);
    }
    Ok(confirms)
}
