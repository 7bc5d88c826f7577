//! The sink of the type `clickhouse`.

use cdc_core::Result;
use cdc_sinks::{ClickHouseSink, ClickHouseTable, UnfitValues};

use super::document::{Entry, Section};

pub(super) fn sink(section: &Section<'_>) -> Result<ClickHouseSink> {
    section.allow(&[
        "type",
        "url",
        "time_zone",
        "unfit_values",
        "keep_dropped",
        "flush_interval",
        "timeout",
        "tables",
    ])?;
    let mut sink = section.required("url")?.parsed(ClickHouseSink::new)?;
    if let Some(entry) = section.get("time_zone") {
        sink = entry.parsed(|name| sink.time_zone(name))?;
    }
    if let Some(entry) = section.get("unfit_values") {
        sink = sink.unfit_values(match entry.choice(&["stop", "null", "nearest"])? {
            "stop" => UnfitValues::Stop,
            "null" => UnfitValues::Null,
            _ => UnfitValues::Nearest,
        });
    }
    if let Some(entry) = section.get("keep_dropped") {
        sink = sink.keep_dropped(entry.boolean()?);
    }
    if let Some(entry) = section.get("flush_interval") {
        sink = sink.flush_interval(entry.duration()?);
    }
    if let Some(entry) = section.get("timeout") {
        sink = sink.timeout(entry.timeout()?);
    }
    if let Some(entry) = section.get("tables") {
        for section in entry.sections()? {
            sink = sink.table(overrides(&section)?);
        }
    }
    Ok(sink)
}

fn overrides(section: &Section<'_>) -> Result<ClickHouseTable> {
    section.allow(&[
        "match",
        "database",
        "name",
        "order_by",
        "partition_by",
        "engine",
        "column_names",
        "column_types",
    ])?;
    let mut table = section.required("match")?.parsed(ClickHouseTable::matching)?;
    if let Some(entry) = section.get("database") {
        table = entry.parsed(|template| table.database(template))?;
    }
    if let Some(entry) = section.get("name") {
        table = entry.parsed(|template| table.name(template))?;
    }
    if let Some(entry) = section.get("order_by") {
        table = table.order_by(entry.items().iter().map(Entry::text).collect::<Result<Vec<_>>>()?);
    }
    if let Some(entry) = section.get("partition_by") {
        table = table.partition_by(entry.text()?);
    }
    if let Some(entry) = section.get("engine") {
        table = entry.parsed(|engine| table.engine(engine))?;
    }
    if let Some(entry) = section.get("column_names") {
        for (column, name) in entry.section()?.entries() {
            table = table.column_name(column, name.text()?);
        }
    }
    if let Some(entry) = section.get("column_types") {
        for (column, name) in entry.section()?.entries() {
            table = name.parsed(|name| table.column_type(column, name))?;
        }
    }
    Ok(table)
}
