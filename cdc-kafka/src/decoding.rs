//! From a Kafka message to events with their ids and versions, or to a dead letter.

use std::{
    collections::HashMap,
    fmt::Write,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex, PoisonError},
};

use cdc_core::{BatchBuilder, Error, Event, Result, TableSchema, Warnings};
use cdc_formats::{Decoder, Received};
use cdc_net::kafka::{
    self, BARRIER, Barrier, CASCADE, CascadeHeader, ID, PARTITIONS, Producer, Record, Sent,
    VERSION, WAITS,
};
use rdkafka::{Message, message::Headers};
use tokio::runtime::Handle;

use crate::{ddl, topics::Filter};

/// A foreign message's version is its offset times 2^20, which leaves one for each of its rows.
const ROW_BITS: u32 = 20;

pub(crate) type Header<'a> = (&'a str, &'a [u8]);

/// rdkafka panics at a header whose name is not UTF-8.
pub(crate) fn headers(message: &impl Message) -> Result<Vec<Header<'_>>> {
    let all = || message.headers().into_iter().flat_map(Headers::iter);
    catch_unwind(AssertUnwindSafe(|| {
        all().map(|it| (it.key, it.value.unwrap_or_default())).collect()
    }))
    .map_err(|_| Error::fatal("the name of one of its headers is not UTF-8"))
}

/// What this library's sink says about a message. A foreign one has none of it.
#[derive(Default)]
pub(crate) struct SinkHeaders<'a> {
    pub(crate) id: Option<(&'a str, u64)>,
    pub(crate) version: Option<u64>,
    pub(crate) barrier: Option<Barrier>,
    pub(crate) cascade: Option<CascadeHeader<'a>>,
    /// How many partitions its topic's rows were spread over, or 0.
    pub(crate) partitions: i32,
    pub(crate) needs_earlier_rows: bool,
}

impl<'a> SinkHeaders<'a> {
    pub(crate) fn read(headers: &[Header<'a>]) -> Result<Self> {
        let mut sink_headers = Self::default();
        for &(name, value) in headers {
            let text = || str::from_utf8(value).ok();
            let is_read = match name {
                ID => {
                    let parts = text().and_then(|id| id.split('.').next()?.rsplit_once('-'));
                    sink_headers.id =
                        parts.and_then(|(it, hex)| Some((it, u64::from_str_radix(hex, 16).ok()?)));
                    sink_headers.id.is_some()
                }
                VERSION => {
                    sink_headers.version =
                        text().and_then(|it| it.parse::<i64>().ok()?.try_into().ok());
                    sink_headers.version.is_some()
                }
                BARRIER => {
                    sink_headers.barrier = Barrier::parse(value);
                    sink_headers.barrier.is_some()
                }
                CASCADE => {
                    sink_headers.cascade = CascadeHeader::parse(value);
                    sink_headers.cascade.is_some()
                }
                PARTITIONS => {
                    sink_headers.partitions = text().and_then(|it| it.parse().ok()).unwrap_or(0);
                    sink_headers.partitions > 0
                }
                WAITS => {
                    sink_headers.needs_earlier_rows = true;
                    true
                }
                _ => true,
            };
            if !is_read {
                return Err(Error::fatal(format!("cannot read its header {name}")));
            }
        }
        Ok(sink_headers)
    }
}

/// What a message turned out to hold.
#[derive(Default)]
pub(crate) struct Decoded {
    pub(crate) events: usize,
    pub(crate) has_rows: bool,
    pub(crate) has_schema_change: bool,
    /// A table in which a key changed, with nothing to order that among partitions.
    pub(crate) unordered_key_in: Option<String>,
}

pub(crate) struct Decoding {
    pub(crate) decoder: Arc<Mutex<Box<dyn Decoder>>>,
    pub(crate) schemas: HashMap<String, Arc<TableSchema>>,
    pub(crate) dead_letters: Option<(String, Producer)>,
    pub(crate) warnings: Warnings,
    pub(crate) runtime: Handle,
    pub(crate) group: String,
    pub(crate) foreign_id: String,
    /// A mirror is fed from a format that has no schema changes.
    pub(crate) stops_at_ddl: bool,
    pub(crate) has_mirror: bool,
    pub(crate) omits_ddl: bool,
    pub(crate) skips_cascades: bool,
    pub(crate) filter: Filter,
    /// For a mirror: by each topic's name, that with its id.
    pub(crate) origins: HashMap<Arc<str>, String>,
}

impl Decoding {
    /// Leaves the message's transaction open.
    pub(crate) fn decode(
        &mut self,
        message: &impl Message,
        (headers, sink_headers): (&[Header<'_>], &SinkHeaders<'_>),
        has_whole_table: bool,
        out: &mut BatchBuilder,
    ) -> Result<Decoded> {
        let (topic, number, offset) = (message.topic(), message.partition(), message.offset());
        // Topics that were copied under other names have lost the order between them.
        let is_at_barrier =
            sink_headers.barrier.as_ref().is_some_and(|it| it.topics.iter().any(|it| it == topic));
        let cascade = sink_headers.cascade;
        let is_unwanted = |it: CascadeHeader<'_>| {
            (self.has_mirror && !it.is_ordered) || (is_at_barrier && !self.filter.matches(it.topic))
        };
        if cascade.is_some_and(is_unwanted) {
            return Ok(Decoded::default());
        }
        let is_in_order = cascade.is_some() && (is_at_barrier || sink_headers.barrier.is_none());
        let has_whole_table = cascade.map_or(has_whole_table, |it| it.is_ordered && is_in_order);
        let (transaction, sequence) = sink_headers.id.unwrap_or_else(|| {
            self.foreign_id.clear();
            let _ = write!(
                self.foreign_id,
                "{:08x}-{number:x}-{offset:x}",
                crc32fast::hash(topic.as_bytes())
            );
            (&self.foreign_id, 0)
        });
        let by_offset = || u64::try_from(offset).ok()?.checked_mul(1 << ROW_BITS);
        let version = sink_headers.version.or_else(by_offset).unwrap_or(u64::MAX);
        let is_ordered = sink_headers.version.is_some() || has_whole_table;
        let origin = sink_headers.version.is_none().then(|| self.origins.get(topic)).flatten();
        let mut received = Received::new(message.key(), message.payload())
            .with_headers(headers)
            .with_schemas(&self.schemas)
            .for_mirror(self.has_mirror)
            .at_barrier(is_at_barrier)
            .with_origin(origin.map(String::as_str))
            .at(transaction, sequence, version);
        if !has_whole_table {
            received = received.among_partitions(is_ordered);
        }
        let earlier = out.events().len();
        self.decoder.lock().unwrap_or_else(PoisonError::into_inner).decode(&received, out)?;

        let count = out.events().len() - earlier;
        if self.skips_cascades
            && count > 0
            && matches!(out.events().next_back(), Some(Event::Cascade(..)))
        {
            out.rollback();
            return Ok(Decoded::default());
        }
        let mut decoded = Decoded { events: count, ..Decoded::default() };
        if count > 1 << ROW_BITS {
            return Err(Error::fatal(format!("it has over 2^{ROW_BITS} rows")));
        }
        for event in out.events().rev().take(count) {
            match event {
                Event::Truncate(meta) | Event::Schema(meta, _) if !is_ordered => {
                    return Err(Error::fatal(format!(
                        "it is about all of {}, and nothing says which rows of other partitions came before it",
                        meta.table()
                    ))
                    .with_hint(
                        "if the writer keeps each table in one partition, set partition_by = \"table\" \
                         on the source; or set dead_letter_topic to go on without it",
                    ));
                }
                Event::Statement(_, sql) if self.stops_at_ddl && ddl::changes_rows(sql) => {
                    let sql = sql.split_whitespace().collect::<Vec<_>>().join(" ");
                    return Err(Error::fatal(format!(
                        "it changes existing rows, which a mirror cannot follow in this format: {sql:.300}"
                    ))
                    .with_hint(format!(
                        "stop the group, make the same change in the mirror or load it again, and run \
                         `kafka-consumer-groups.sh --group {} --topic {topic}:{number} \
                         --reset-offsets --to-offset {} --execute`",
                        self.group,
                        offset + 1
                    )));
                }
                Event::Cascade(meta, _) if self.has_mirror && !is_in_order => {
                    return Err(Error::fatal(format!(
                        "a foreign key has changed rows of {}, and nothing says which rows came before that",
                        meta.table()
                    ))
                    .with_hint(
                        "set reread_cascades = true on the topic's writer, and run `cdc snapshot` for \
                         the table there; then set skip_cascades = true here",
                    ));
                }
                Event::Change(change) => {
                    decoded.has_rows = true;
                    if !is_ordered && change.old_key().is_some() {
                        decoded.unordered_key_in = Some(change.table().to_string());
                    }
                }
                Event::Schema(..) => decoded.has_schema_change = true,
                _ => {}
            }
        }
        Ok(decoded)
    }

    /// Returns once a message that cannot be read is in the dead-letter topic, if there is one.
    pub(crate) fn send_to_dead_letters(
        &mut self,
        message: &impl Message,
        error: Error,
    ) -> Result<()> {
        let place =
            format!("{}[{}] at offset {}", message.topic(), message.partition(), message.offset());
        let hint = error
            .hint()
            .unwrap_or("see to the source's format and schemas, or set dead_letter_topic to go on without it")
            .to_string();
        let reason = error.to_string().lines().next().unwrap_or_default().to_string();
        let problem = format!("cannot read the message in {place}: {reason}");
        let Some((topic, producer)) = &mut self.dead_letters else {
            return Err(Error::fatal(problem).with_hint(hint));
        };
        let own = [("cdc.error", reason.as_bytes()), ("cdc.from", place.as_bytes())];
        let headers = kafka::headers(headers(message).unwrap_or_default().into_iter().chain(own));
        let (key, value) = (message.key(), message.payload());
        let record = Record { topic, partition: None, key, value, headers };
        if self.runtime.block_on(producer.send(record))? == Sent::TooLarge {
            return Err(Error::fatal(problem)
                .with_hint("it is too large to set aside: raise message.max.bytes"));
        }
        self.runtime.block_on(producer.delivered())?;
        self.warnings.raise("kafka_dead_letter", problem);
        Ok(())
    }
}
