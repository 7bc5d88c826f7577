//! The sink of the type `kafka`, and the source with that scheme.

use std::sync::Arc;

use cdc_core::{Column, Error, Result, TableSchema};
use cdc_kafka::{KafkaSource, Start};
use cdc_sinks::KafkaSink;

use super::{
    document::{Entry, Section, dotted},
    formats,
};

const SINK_KEYS: [&str; 15] = [
    "type",
    "url",
    "properties",
    "exactly_once",
    "topic",
    "routes",
    "dynamic_topic",
    "partition_by",
    "fixed_partition",
    "partition_hash",
    "partitions",
    "replication_factor",
    "topic_config",
    "tombstones",
    "dead_letter_topic",
];
const SOURCE_KEYS: [&str; 10] = [
    "url",
    "properties",
    "topics",
    "exclude_topics",
    "group",
    "start",
    "start_at_time",
    "partition_by",
    "schemas",
    "dead_letter_topic",
];

pub(super) fn sink(section: &Section<'_>) -> Result<KafkaSink> {
    let format = formats::encoder(section, &SINK_KEYS)?;
    let mut sink = section.required("url")?.parsed(KafkaSink::new)?.format(format);
    for (name, entry) in dotted(section.get("properties"))? {
        sink = sink.property(&name, &entry.plain()?).map_err(|error| entry.blame(error))?;
    }
    for (name, entry) in dotted(section.get("topic_config"))? {
        sink = sink.topic_config(name, entry.plain()?);
    }
    let texts: [(_, fn(_, &str) -> _); 4] = [
        ("topic", KafkaSink::topic),
        ("dynamic_topic", KafkaSink::dynamic_topic),
        ("partition_hash", KafkaSink::partition_hash),
        ("dead_letter_topic", KafkaSink::dead_letter_topic),
    ];
    for (entry, set) in texts.into_iter().filter_map(|(key, set)| Some((section.get(key)?, set))) {
        sink = entry.parsed(|text| set(sink, text))?;
    }
    for route in section.list("routes")? {
        route.allow(&["label", "topic"])?;
        let label = route.required("label")?.text()?;
        sink = route.required("topic")?.parsed(|topic| sink.label_topic(label, topic))?;
    }
    let numbers: [(_, _, fn(_, _) -> _); 3] = [
        ("fixed_partition", 0, KafkaSink::fixed_partition),
        ("partitions", 1, KafkaSink::partitions),
        ("replication_factor", 1, KafkaSink::replication_factor),
    ];
    for (key, least, set) in numbers {
        let Some(entry) = section.get(key) else { continue };
        let number = entry.plain().ok().and_then(|it| it.trim().parse::<u16>().ok());
        let expected = || entry.expected(&format!("a whole number from {least} to {}", u16::MAX));
        sink = set(sink, number.filter(|number| *number >= least).ok_or_else(expected)?);
    }
    if let Some(entry) = section.get("partition_by") {
        if section.get("fixed_partition").is_some() {
            return Err(entry.blame(
                Error::fatal("`fixed_partition` is set too").with_hint("keep one of them"),
            ));
        }
        let columns = "to partition by columns, set partition_hash, as in \"shop.orders:user_id\"";
        if entry.choice(&["key", "table"]).map_err(|error| error.with_hint(columns))? == "table" {
            sink = sink.partition_by_table();
        }
    }
    if let Some(entry) = section.get("tombstones") {
        sink = sink.tombstones(entry.boolean()?);
    }
    Ok(sink)
}

pub(super) fn is_url(url: &str) -> bool {
    url.trim().to_ascii_lowercase().starts_with("kafka:")
}

pub(super) fn source(section: &Section<'_>) -> Result<KafkaSource> {
    let format = formats::decoder(section, &SOURCE_KEYS)?;
    let mut source = section.required("url")?.parsed(KafkaSource::new)?.format(format);
    for (name, entry) in dotted(section.get("properties"))? {
        source = source.property(&name, &entry.plain()?).map_err(|error| entry.blame(error))?;
    }
    let topics = section.required("topics")?;
    if topics.items().is_empty() {
        return Err(topics.blame(Error::fatal("the list is empty")));
    }
    let patterns = topics.items().iter().map(Entry::text).collect::<Result<Vec<_>>>()?;
    source = source.topics(patterns).map_err(|error| topics.blame(error))?;
    if let Some(entry) = section.get("exclude_topics") {
        let patterns = entry.items().iter().map(Entry::text).collect::<Result<Vec<_>>>()?;
        source = source.exclude_topics(patterns).map_err(|error| entry.blame(error))?;
    }
    if let Some(entry) = section.get("group") {
        source = source.group(entry.text()?.trim());
    }
    if let Some(entry) = section.get("dead_letter_topic") {
        source = entry.parsed(|name| source.dead_letter_topic(name))?;
    }
    if let Some(entry) = section.get("partition_by")
        && entry.choice(&["key", "table"])? == "table"
    {
        source = source.partitioned_by_table();
    }
    for section in section.list("schemas")? {
        source = source.schema(schema(&section)?);
    }
    Ok(source.start(match (section.get("start"), section.get("start_at_time")) {
        (Some(_), Some(time)) => {
            return Err(
                time.blame(Error::fatal("`start` is set too").with_hint("keep one of them"))
            );
        }
        (None, Some(time)) => Start::Time(time.instant()?),
        (Some(start), None) => {
            let hint = |error: Error| error.with_hint("a time goes in start_at_time");
            match start.choice(&["earliest", "latest"]).map_err(hint)? {
                "earliest" => Start::Earliest,
                _ => Start::Latest,
            }
        }
        (None, None) => Start::Earliest,
    }))
}

fn schema(section: &Section<'_>) -> Result<Arc<TableSchema>> {
    section.allow(&["table", "key", "columns"])?;
    let table = section.required("table")?;
    let full_name = table.text()?;
    let parts = full_name.trim().split_once('.');
    let (namespace, name) = parts.ok_or_else(|| table.expected("a name as in \"shop.orders\""))?;
    let mut columns = Vec::new();
    for (name, entry) in section.required("columns")?.section()?.entries() {
        let text = entry.text()?;
        let required =
            text.trim().strip_suffix(" not null").or(text.trim().strip_suffix(" NOT NULL"));
        let kind = required.unwrap_or(&text);
        let data_type = kind.parse().map_err(|error| entry.blame(error))?;
        columns.push(Column::new(name, data_type, kind).with_nullable(required.is_none()));
    }
    let index = |entry: &Entry<'_>| {
        entry.parsed(|name| {
            let found = columns.iter().position(|column| column.name() == name);
            found.ok_or_else(|| Error::fatal(format!("{name} is not among the columns")))
        })
    };
    let hint = |error: Error| error.with_hint("write key = [] for a table that has none");
    let key =
        section.required("key").map_err(hint)?.items().iter().map(index).collect::<Result<_>>()?;
    TableSchema::new(namespace, name, columns, key)
}
