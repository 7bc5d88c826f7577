use std::{collections::HashSet, fmt, sync::Arc, time::Duration};

use cdc_core::{
    AdminContext, Batch, Checkpoint, CredentialProvider, Event, Finding, Flushed, Opened, Result,
    Sink, SinkContext, TableSchema, Warnings, async_trait,
};
use cdc_formats::{Encoder, Message, Messages, Native};
use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable, ShortString},
};

use super::{
    RabbitMqRoute,
    address::Address,
    errors::short_string,
    publisher::{Publication, Publisher, Target},
};
use crate::shared::not_open;

/// Messages go out as they are written. This is only how soon their confirmations are counted.
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);
const FLUSH_ROWS: usize = 2000;
/// So many are published together. More would leave the cache before lapin has written them.
const GROUP_MESSAGES: usize = 256;
const PERSISTENT: u8 = 2;

/// Publishes each change to RabbitMQ as a persistent message, with its id as the message's id.
///
/// A change counts as delivered once the broker has confirmed that a queue has it. By default,
/// `a.b` goes to the queue `a.b` in the [`Native`] format.
///
/// ```no_run
/// use cdc_core::{FileOffsetStore, Pipeline, Result, Source};
/// use cdc_sinks::{RabbitMqRoute, RabbitMqSink};
///
/// async fn publish(source: impl Source) -> Result<()> {
///     let sink = RabbitMqSink::new("amqp://cdc:secret@127.0.0.1:5672")?
///         .route(RabbitMqRoute::queue("alerts")?.label("low"))
///         .route(RabbitMqRoute::exchange("changes", "{database}.{table}")?);
///     let offsets = FileOffsetStore::new("state");
///     Pipeline::builder("shop").source(source).sink(sink).offsets(offsets).spawn().join().await
/// }
/// ```
#[must_use]
pub struct RabbitMqSink {
    address: Address,
    /// The last takes whatever is left.
    routes: Vec<RabbitMqRoute>,
    encoder: Box<dyn Encoder>,
    content_type: ShortString,
    messages: Messages,
    session: Option<Session>,
}

/// The state from one `open` to the next.
struct Session {
    publisher: Publisher,
    pipeline: Arc<str>,
    /// The latest message's route, table and target, which the next one usually shares.
    latest: Option<(usize, Arc<TableSchema>, Target)>,
    declared: HashSet<Target>,
}

impl fmt::Debug for RabbitMqSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RabbitMqSink")
            .field("host", &self.address.host)
            .field("port", &self.address.port)
            .field("virtual_host", &self.address.virtual_host)
            .field("routes", &self.routes)
            .finish_non_exhaustive()
    }
}

impl RabbitMqSink {
    /// Takes `amqp://user:password@host:5672/virtual_host`, or `amqps://`. It connects when it is
    /// opened.
    ///
    /// `ssl-ca`, `ssl-cert` and `ssl-key` name PEM files. `heartbeat` is 30 seconds by default, and
    /// a broker that is silent for twice that is taken to be gone.
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self {
            address: Address::parse(url)?,
            routes: vec![RabbitMqRoute::by_table()],
            encoder: Box::new(Native::new()),
            content_type: "application/json".into(),
            messages: Messages::new(),
            session: None,
        })
    }

    /// Asks this for the password at each login, and retries one that is refused.
    pub fn credentials(mut self, provider: impl CredentialProvider) -> Self {
        self.address.provider = Some(cdc_net::Provider::new(provider));
        self
    }

    /// Adds a route. A message goes by the first that takes it.
    pub fn route(mut self, route: RabbitMqRoute) -> Self {
        self.routes.insert(self.routes.len() - 1, route);
        self
    }

    /// Sets the format.
    pub fn format(self, encoder: impl Encoder) -> Self {
        Self { encoder: Box::new(encoder), ..self }
    }

    /// Sets the messages' content type, for a format of your own. The default is
    /// `application/json`.
    pub fn content_type(self, name: &str) -> Result<Self> {
        Ok(Self { content_type: short_string(name)?, ..self })
    }
}

impl Session {
    async fn declared(&mut self, target: Target) -> Result<Target> {
        if self.declared.insert(target.clone()) {
            self.publisher.declare(&target).await?;
        }
        Ok(target)
    }

    async fn target(&mut self, route: &RabbitMqRoute, table: [&str; 2]) -> Result<Target> {
        self.declared(route.target([&self.pipeline, table[0], table[1]])?).await
    }

    /// A statement about no captured table is sent only by a route with fixed names, so that it
    /// needs no queue or binding of its own.
    async fn target_of(
        &mut self,
        routes: &[RabbitMqRoute],
        event: Event<'_>,
    ) -> Result<Option<Target>> {
        let Some(meta) = event.meta() else { return Ok(None) };
        let (table, label) = (meta.schema(), label(event));
        let index = routes.iter().position(|it| it.takes(table, label)).unwrap_or(routes.len() - 1);
        if matches!(event, Event::Statement(..)) && !routes[index].is_fixed() {
            return Ok(None);
        }
        if let Some((latest_index, latest_table, target)) = &self.latest
            && *latest_index == index
            && Arc::ptr_eq(latest_table, table)
        {
            return Ok(Some(target.clone()));
        }
        let target = self.target(&routes[index], [table.namespace(), table.name()]).await?;
        self.latest = Some((index, table.clone(), target.clone()));
        Ok(Some(target))
    }
}

fn label(event: Event<'_>) -> Option<&str> {
    if let Event::Change(change) = event { change.label() } else { None }
}

/// A built-in format's own are for reading it back from Kafka.
fn headers(message: Message<'_>) -> impl Iterator<Item = (&str, &[u8])> {
    message.headers().filter(|(name, _)| !name.starts_with("cdc."))
}

/// `turn` counts the event's earlier messages. `event` is `None` for a message whose queue was
/// chosen by the format.
fn properties<'a>(
    mut given: impl Iterator<Item = (&'a str, &'a [u8])>,
    event: Option<Event<'_>>,
    turn: usize,
) -> Result<BasicProperties> {
    let (mut headers, mut properties) = (FieldTable::default(), BasicProperties::default());
    let mut add = |name, value: Vec<u8>| {
        short_string(name).map(|name| _ = headers.insert(name, AMQPValue::LongString(value.into())))
    };
    given.try_for_each(|(name, value)| add(name, value.into()))?;
    if let Some(meta) = event.and_then(|event| event.meta()) {
        add("cdc.table", meta.table().into())?;
        add("cdc.version", meta.version().to_string().into())?;
        event.and_then(label).map_or(Ok(()), |label| add("cdc.label", label.into()))?;
        let id = if turn == 0 { meta.id().to_string() } else { format!("{}.{turn}", meta.id()) };
        let seconds = meta.transaction().committed_at().unix_micros().unwrap_or(0) / 1_000_000;
        properties =
            properties.with_message_id(short_string(&id)?).with_timestamp(seconds.max(0) as u64);
    }
    Ok(properties.with_headers(headers).with_delivery_mode(PERSISTENT))
}

fn describe(event: Event<'_>) -> String {
    match (event, event.meta()) {
        (Event::Change(change), Some(meta)) => {
            let key = change.key().to_string();
            format!("the {} of {} {key:.200} with id {}", change.op(), meta.table(), meta.id())
        }
        (_, Some(meta)) => format!("the event of {} with id {}", meta.table(), meta.id()),
        (_, None) => "a message".into(),
    }
}

#[async_trait]
impl Sink for RabbitMqSink {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.session = None;
        self.encoder.open(cx);
        let publisher =
            Publisher::open(&self.address, cx.pipeline(), cx.warnings().clone()).await?;
        let mut session = Session {
            publisher,
            pipeline: cx.pipeline().into(),
            latest: None,
            declared: HashSet::new(),
        };
        // So that consumers find them before the first change.
        for route in self.routes.iter().filter(|route| route.is_fixed()) {
            session.target(route, ["", ""]).await?;
        }
        self.session = Some(session);
        Ok(Opened::default()
            .allow_skipped_events()
            .flush_after(FLUSH_INTERVAL)
            .flush_after_rows(FLUSH_ROWS))
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        let session = self.session.as_mut().ok_or_else(not_open)?;
        // Rows are never joined, since a replay could join them otherwise and so change the ids.
        self.messages.fill(&mut *self.encoder, &batch, |_, _| false)?;
        let events: Vec<_> = batch.events().collect();
        let mut turns = vec![0; events.len()];
        let mut publications = Vec::new();
        for message in self.messages.iter() {
            let event = events[message.event()];
            let own = if let Event::Message(meta, own) = event { Some((meta, own)) } else { None };
            let own_body = own.map(|(_, it)| it.payload().unwrap_or_default());
            let Some(body) = own_body.or(message.value()) else { continue };
            let (target, properties) = match (own, message.topic()) {
                (Some((meta, own)), _) => {
                    let route = self.routes.iter().find(|it| it.takes(meta.schema(), None));
                    let target = route.ok_or_else(not_open)?.target_of_topic(
                        &session.pipeline,
                        meta.schema(),
                        own.topic(),
                    )?;
                    let headers = own.headers().chain(own.key().map(|key| ("cdc.key", key)));
                    let headers = headers.chain([("cdc.topic", own.topic().as_bytes())]);
                    (session.declared(target).await?, properties(headers, Some(event), 0)?)
                }
                (_, Some(queue)) => {
                    let target = Target {
                        exchange: ShortString::default(),
                        routing_key: short_string(queue)?,
                    };
                    (session.declared(target).await?, properties(headers(message), None, 0)?)
                }
                (None, None) => {
                    let Some(target) = session.target_of(&self.routes, event).await? else {
                        continue;
                    };
                    turns[message.event()] += 1;
                    (target, properties(headers(message), Some(event), turns[message.event()] - 1)?)
                }
            };
            let properties = match own {
                Some(_) => properties,
                None => properties.with_content_type(self.content_type.clone()),
            };
            session.publisher.note_size(body, || describe(event));
            publications.push(Publication { target, properties, body });
            if publications.len() == GROUP_MESSAGES {
                session.publisher.publish(&mut publications).await?;
            }
        }
        session.publisher.publish(&mut publications).await
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        Ok(Flushed::later(self.session.as_ref().ok_or_else(not_open)?.publisher.all_confirmed()))
    }

    async fn close(&mut self) -> Result<()> {
        if let Some(session) = self.session.take() {
            session.publisher.close().await;
        }
        Ok(())
    }

    fn kind(&self) -> Option<&'static str> {
        Some("rabbitmq")
    }

    fn destination(&self) -> Option<String> {
        let Address { host, port, virtual_host, .. } = &self.address;
        let routes: Vec<_> = self.routes.iter().map(RabbitMqRoute::naming).collect();
        Some(format!("{host}:{port}/{virtual_host} {}", routes.join(", ")))
    }

    async fn check(&mut self, cx: &AdminContext) -> Result<Vec<Finding>> {
        Publisher::open(&self.address, cx.pipeline(), Warnings::default()).await?.close().await;
        Ok(Vec::new())
    }
}
