use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use amq_protocol::{
    protocol::BasicProperties,
    types::{AMQPValue, FieldTable, ShortString},
};
use cdc_core::{
    AdminContext, Batch, Checkpoint, Event, Finding, Flushed, Opened, Result, Sink, SinkContext,
    Warnings, async_trait,
};
use cdc_formats::{Encoder, Message, Messages, Native};

use super::{RabbitMqRoute, address::Address, frames::short, link::Link};
use crate::shared::not_open;

/// Messages go out as they are written. This is only how soon their confirmations are counted.
const FLUSH_INTERVAL: Duration = Duration::from_millis(50);
const FLUSH_ROWS: usize = 2000;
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
    run: Option<Run>,
}

type Target = (ShortString, ShortString);

/// From one `open` to the next.
struct Run {
    link: Link,
    pipeline: Arc<str>,
    /// By the route's index, and the table's namespace and name if they matter.
    targets: HashMap<(usize, [String; 2]), Target>,
    declared: HashSet<Target>,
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
            run: None,
        })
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
        Ok(Self { content_type: short(name)?, ..self })
    }
}

impl Run {
    async fn declared(&mut self, target: Target) -> Result<Target> {
        match &target {
            _ if !self.declared.insert(target.clone()) => {}
            (exchange, queue) if exchange.is_empty() => self.link.ensure_queue(queue).await?,
            (exchange, _) => self.link.ensure_exchange(exchange).await?,
        }
        Ok(target)
    }

    async fn target(
        &mut self,
        routes: &[RabbitMqRoute],
        index: usize,
        table: [&str; 2],
    ) -> Result<Target> {
        let route = &routes[index];
        let key =
            (index, if route.is_fixed() { Default::default() } else { table.map(String::from) });
        if let Some(target) = self.targets.get(&key) {
            return Ok(target.clone());
        }
        let target = self.declared(route.target([&self.pipeline, table[0], table[1]])?).await?;
        self.targets.insert(key, target.clone());
        Ok(target)
    }

    /// What is about no captured table goes only where it needs no queue or binding of its own.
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
        self.target(routes, index, [table.namespace(), table.name()]).await.map(Some)
    }
}

fn label(event: Event<'_>) -> Option<&str> {
    if let Event::Change(change) = event { change.label() } else { None }
}

/// `turn` counts the event's earlier messages. One that names its own queue is about no event.
fn properties(
    message: Message<'_>,
    event: Option<Event<'_>>,
    turn: usize,
) -> Result<BasicProperties> {
    let (mut headers, mut properties) = (FieldTable::default(), BasicProperties::default());
    let mut add = |name, value: &[u8]| {
        short(name).map(|name| _ = headers.insert(name, AMQPValue::LongString(value.into())))
    };
    // A built-in format's own headers are for reading it back from Kafka.
    let mut given = message.headers().filter(|(name, _)| !name.starts_with("cdc."));
    given.try_for_each(|(name, value)| add(name, value))?;
    if let Some(meta) = event.and_then(|event| event.meta()) {
        add("cdc.table", meta.table().as_bytes())?;
        add("cdc.version", meta.version().to_string().as_bytes())?;
        event.and_then(label).map_or(Ok(()), |label| add("cdc.label", label.as_bytes()))?;
        let id = if turn == 0 { meta.id().to_string() } else { format!("{}.{turn}", meta.id()) };
        let seconds = meta.transaction().committed_at().unix_micros().unwrap_or(0) / 1_000_000;
        properties = properties.with_message_id(short(&id)?).with_timestamp(seconds.max(0) as u64);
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
        self.run = None;
        self.encoder.open(cx);
        let link = Link::open(&self.address, cx.pipeline(), cx.warnings().clone())
            .await
            .map_err(|it| it.context(self.address.name()))?;
        let mut run = Run {
            link,
            pipeline: cx.pipeline().into(),
            targets: HashMap::new(),
            declared: HashSet::new(),
        };
        // So that consumers find them before the first change.
        for index in (0..self.routes.len()).filter(|index| self.routes[*index].is_fixed()) {
            run.target(&self.routes, index, ["", ""]).await?;
        }
        self.run = Some(run);
        Ok(Opened::default()
            .allow_skipped_events()
            .flush_after(FLUSH_INTERVAL)
            .flush_after_rows(FLUSH_ROWS))
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        let run = self.run.as_mut().ok_or_else(not_open)?;
        // Rows are never joined, since a replay could join them otherwise and so change the ids.
        self.messages.fill(&mut *self.encoder, &batch, |_, _| false)?;
        let events: Vec<_> = batch.events().collect();
        let mut turns = vec![0; events.len()];
        for message in self.messages.iter() {
            let (Some(body), event) = (message.value(), events[message.event()]) else { continue };
            let (target, properties) = match message.topic() {
                Some(queue) => (
                    run.declared((ShortString::default(), short(queue)?)).await?,
                    properties(message, None, 0)?,
                ),
                None => {
                    let Some(target) = run.target_of(&self.routes, event).await? else { continue };
                    turns[message.event()] += 1;
                    (target, properties(message, Some(event), turns[message.event()] - 1)?)
                }
            };
            let properties = properties.with_content_type(self.content_type.clone());
            run.link.publish(target, properties, body, || describe(event))?;
        }
        run.link.send().await
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        Ok(Flushed::later(self.run.as_ref().ok_or_else(not_open)?.link.confirmed()))
    }

    async fn close(&mut self) -> Result<()> {
        match self.run.take() {
            Some(run) => run.link.close().await,
            None => Ok(()),
        }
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
        let link = Link::open(&self.address, cx.pipeline(), Warnings::default()).await;
        link.map_err(|it| it.context(self.address.name()))?.close().await.map(|()| Vec::new())
    }
}
