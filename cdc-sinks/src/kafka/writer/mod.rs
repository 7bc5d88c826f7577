//! Sends the messages of each batch.

mod barrier;
mod cascades;

use std::{
    collections::HashMap,
    io::Write,
    sync::Arc,
    time::{Duration, Instant},
};

use cdc_core::{Change, Error, Event, Meta, Op, Result, SinkContext, TableSchema, model};
use cdc_formats::{Message, Messages};
use cdc_net::kafka::{
    ID, NewTopics, PARTITIONS, Producer, Record, Sent, VERSION, WAITS, check_topic, headers,
};

use self::cascades::Held;
use super::{
    cascade_plan::CascadePlanner,
    routing::{Routing, Spread, legal, partition_of_key},
};

/// How soon it uses partitions that were added. It is librdkafka's own interval.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(super) struct Options {
    pub(super) routing: Routing,
    pub(super) new_topics: NewTopics,
    pub(super) has_tombstones: bool,
    pub(super) rereads_cascades: Option<bool>,
    pub(super) dead_letter_topic: Option<String>,
}

struct Route {
    schema: Arc<TableSchema>,
    label: Option<usize>,
    topic: String,
    partitions: i32,
    /// The same in decimal.
    partitions_header: String,
    spread: Spread,
}

/// The state from one `open` to the next.
pub(super) struct Writer {
    pub(super) producer: Producer,
    options: Options,
    cx: SinkContext,
    /// By the label's index, and then by the table's full name.
    routes: HashMap<Option<usize>, HashMap<String, Arc<Route>>>,
    partitions: HashMap<String, i32>,
    counted_at: Instant,
    /// The user has chosen librdkafka's, whose count of partitions may be ahead of this one.
    has_partitioner: bool,
    /// There is none if no mirror is to be provided for.
    cascades: Option<CascadePlanner>,
    id: Vec<u8>,
}

/// A message, with the event that it was made from.
#[derive(Clone, Copy)]
struct EventMessage<'a> {
    message: Message<'a>,
    event: Event<'a>,
    meta: Meta<'a>,
    /// How many of that event's messages came before.
    turn: usize,
}

impl Writer {
    pub(super) fn new(
        producer: Producer,
        options: Options,
        has_partitioner: bool,
        cx: SinkContext,
    ) -> Self {
        let provides =
            options.rereads_cascades.unwrap_or(cx.takes_snapshots()) && cx.can_snapshot();
        Self {
            cascades: provides.then(|| CascadePlanner::new(options.rereads_cascades == Some(true))),
            producer,
            options,
            cx,
            routes: HashMap::new(),
            partitions: HashMap::new(),
            counted_at: Instant::now(),
            has_partitioner,
            id: Vec::new(),
        }
    }

    pub(super) async fn write(&mut self, events: &[Event<'_>], messages: &Messages) -> Result<()> {
        self.producer.check()?;
        if self.counted_at.elapsed() >= RECOUNT_INTERVAL {
            self.producer.delivered().await?;
            self.routes.clear();
            self.partitions.clear();
            self.counted_at = Instant::now();
        }
        let (mut latest, mut previous) = (None::<Arc<Route>>, None::<EventMessage<'_>>);
        let (mut schema_changes, mut held) = (Vec::new(), Held::default());
        for message in messages.iter() {
            if let Some(topic) = message.topic() {
                self.send_apart(message, &legal(topic)).await?;
                continue;
            }
            let event = events[message.event()];
            if let Event::Message(meta, own) = event {
                Box::pin(self.send_own(meta, own)).await?;
                continue;
            }
            let no_topic = || Error::fatal("the format made a message with no table and no topic");
            let meta = event.meta().ok_or_else(no_topic)?;
            if message.value().is_none() && !self.options.has_tombstones {
                continue;
            }
            let same = previous.filter(|it| it.message.event() == message.event());
            let item = *previous.insert(EventMessage {
                message,
                event,
                meta,
                turn: same.map_or(0, |it| it.turn + 1),
            });
            if !(held.is_empty() || matches!(event, Event::Change(_) | Event::Cascade(..))) {
                self.send_held(&mut held, None).await?;
            }
            if let (Event::SnapshotStart(_), Some(planner)) = (event, &mut self.cascades) {
                planner.start_snapshot(meta.table());
            }
            match event {
                Event::Change(change) => {
                    let label = self.options.routing.label_of(change);
                    let fits = |it: &Arc<Route>| {
                        Arc::ptr_eq(&it.schema, meta.schema()) && it.label == label
                    };
                    let route = match latest.take().filter(fits) {
                        Some(route) => route,
                        None => self.route(meta.schema(), label).await?,
                    };
                    if !held.is_empty() {
                        Box::pin(self.send_held(&mut held, Some(&route.topic))).await?;
                    }
                    self.send_row(item, change, &route).await?;
                    latest = Some(route);
                }
                Event::Cascade(..) => held.group.push(item),
                Event::Schema(..) if message.is_for_every_partition() => {
                    schema_changes.push((item, None))
                }
                _ if matches!(event, Event::Truncate(_)) || message.is_for_every_partition() => {
                    self.send_as_barrier(&[(item, None)]).await?;
                    latest = None;
                }
                _ => {
                    if let Some(topic) =
                        self.options.routing.topic(self.cx.pipeline(), meta.schema(), None)?
                    {
                        self.partitions(&topic).await?;
                        self.send(item, &topic, Some(self.options.routing.lead()), [None; 2])
                            .await?;
                    }
                }
            }
        }
        self.send_held(&mut held, None).await?;
        self.drop_passed_downtimes(events);
        self.send_schema_changes(&schema_changes).await
    }

    #[inline]
    async fn send_row(
        &mut self,
        item: EventMessage<'_>,
        change: Change<'_>,
        route: &Route,
    ) -> Result<()> {
        let Route { spread, partitions, .. } = route;
        let (message, key) = (item.message, item.message.key());
        let partition =
            spread.partition(change, message.is_of_old_row(), key.is_some(), *partitions)?;
        // The producer would take up new partitions at a moment that no message shows.
        let by_key = || Some(partition_of_key(key.filter(|_| !self.has_partitioner)?, *partitions));
        let partition = partition.or_else(by_key);
        let needs_its_row = matches!(change.op(), Op::Update | Op::Delete);
        let order = if *partitions == 1 || !needs_its_row || !spread.depends_on_count(key.is_some())
        {
            None
        } else if message.needs_earlier_rows() && !matches!(spread, Spread::Table(_)) {
            self.producer.delivered().await?;
            Some((WAITS, ""))
        } else {
            Some((PARTITIONS, &*route.partitions_header))
        };
        self.send(item, &route.topic, partition, [order, None]).await
    }

    async fn route(
        &mut self,
        schema: &Arc<TableSchema>,
        label: Option<usize>,
    ) -> Result<Arc<Route>> {
        let known = self.routes.get(&label).and_then(|routes| routes.get(schema.full_name()));
        if let Some(route) = known.filter(|it| Arc::ptr_eq(&it.schema, schema)) {
            return Ok(route.clone());
        }
        let topic = self.topic(schema, label)?;
        let spread = self.options.routing.spread(schema, self.cx.warnings())?;
        let partitions = self.partitions(&topic).await?;
        let partitions_header = partitions.to_string();
        let route = Arc::new(Route {
            schema: schema.clone(),
            label,
            topic,
            partitions,
            partitions_header,
            spread,
        });
        self.routes.entry(label).or_default().insert(schema.full_name().into(), route.clone());
        Ok(route)
    }

    fn topic(&self, table: &TableSchema, label: Option<usize>) -> Result<String> {
        let topic = self.options.routing.topic(self.cx.pipeline(), table, label)?;
        topic.ok_or_else(|| Error::fatal(format!("{:?} has an empty name", table.full_name())))
    }

    async fn partitions(&mut self, topic: &str) -> Result<i32> {
        if let Some(partitions) = self.partitions.get(topic) {
            return Ok(*partitions);
        }
        check_topic(topic)?;
        let partitions = self.producer.ensure_topic(topic, &self.options.new_topics).await?;
        let lead = self.options.routing.lead();
        if lead >= partitions {
            return Err(Error::fatal(format!("topic {topic} has no partition {lead}")));
        }
        self.partitions.insert(topic.into(), partitions);
        Ok(partitions)
    }

    #[inline]
    async fn send(
        &mut self,
        EventMessage { message, event, meta, turn }: EventMessage<'_>,
        topic: &str,
        partition: Option<i32>,
        order: [Option<(&str, &str)>; 2],
    ) -> Result<()> {
        self.id.clear();
        match turn {
            0 => write!(self.id, "{}", meta.id()),
            _ => write!(self.id, "{}.{turn}", meta.id()),
        }
        .map_err(Error::fatal)?;
        let mut version = itoa::Buffer::new();
        let own = [(ID, &self.id[..]), (VERSION, version.format(meta.version()).as_bytes())];
        let order = order.into_iter().flatten().map(|(name, value)| (name, value.as_bytes()));
        let headers = headers(message.headers().chain(own).chain(order));
        let (key, value) = (message.key(), message.value());
        match self.producer.send(Record { topic, partition, key, value, headers }).await? {
            Sent::Queued => Ok(()),
            Sent::TooLarge => {
                Box::pin(self.refuse(event, meta, topic, value.unwrap_or_default().len())).await
            }
        }
    }

    /// An application's message goes as it is, whatever the format and the routes.
    async fn send_own(&mut self, meta: Meta<'_>, message: model::Message<'_>) -> Result<()> {
        let (mut topic, key, value) = (legal(message.topic()), message.key(), message.payload());
        // It comes from a row, which must not stop the pipeline for good.
        if check_topic(&topic).is_err() {
            topic = format!("_{topic:.200}");
        }
        let partitions = self.partitions(&topic).await?;
        // With no key, only one partition can keep them in order.
        let partition = match key {
            Some(key) => (!self.has_partitioner).then(|| partition_of_key(key, partitions)),
            None => Some(self.options.routing.lead()),
        };
        let id = meta.id().to_string();
        let headers = headers(message.headers().chain([(ID, id.as_bytes())]));
        match self.producer.send(Record { topic: &topic, partition, key, value, headers }).await? {
            Sent::Queued => Ok(()),
            Sent::TooLarge => {
                self.refuse(
                    Event::Message(meta, message),
                    meta,
                    &topic,
                    value.unwrap_or_default().len(),
                )
                .await
            }
        }
    }

    /// For a message that names its own topic, and is about no table.
    async fn send_apart(&mut self, message: Message<'_>, topic: &str) -> Result<()> {
        self.partitions(topic).await?;
        let (key, value) = (message.key(), message.value());
        let record =
            Record { topic, partition: None, key, value, headers: headers(message.headers()) };
        match self.producer.send(record).await? {
            Sent::Queued => Ok(()),
            Sent::TooLarge => Err(Error::fatal(format!("a message for {topic} is too large"))),
        }
    }

    /// Stops at a message that is too large, or leaves a note of it.
    async fn refuse(
        &mut self,
        event: Event<'_>,
        meta: Meta<'_>,
        meant_for: &str,
        bytes: usize,
    ) -> Result<()> {
        let (table, id) = (meta.table(), meta.id().to_string());
        let (op, key) = match event {
            Event::Change(change) => (change.op().to_string(), Some(change.key().to_string())),
            Event::Message(_, it) => ("message".into(), Some(it.topic().into())),
            _ => ("event".into(), None),
        };
        let key = key.map(|key| format!("{key:.1000}"));
        let problem = format!(
            "{table}: the {op} of {} with id {id} is a message of {bytes} bytes, which is too large",
            key.as_deref().unwrap_or("the table")
        );
        let too_large = Error::fatal(&*problem).with_hint(
            "raise the property message.max.bytes and the topic's max.message.bytes, or set \
             dead_letter_topic to go on without such rows",
        );
        let Some(topic) = self.options.dead_letter_topic.clone().filter(|_| key.is_some()) else {
            return Err(too_large);
        };
        self.producer.ensure_topic(&topic, &NewTopics::default()).await?;
        let note = serde_json::json!({
            "error": "too large", "table": table, "op": op, "key": key, "id": id,
            "version": meta.version().to_string(), "topic": meant_for, "bytes": bytes,
        });
        let note = note.to_string();
        let (key, value) = (Some(id.as_bytes()), Some(note.as_bytes()));
        let record = Record { topic: &topic, partition: None, key, value, headers: headers([]) };
        self.cx.warnings().announce("kafka_dead_letter", problem);
        match self.producer.send(record).await? {
            Sent::Queued => Ok(()),
            Sent::TooLarge => Err(too_large),
        }
    }
}
