//! The sink of the type `elasticsearch`.

use cdc_core::Result;
use cdc_sinks::{ElasticsearchSink, ElasticsearchTable};

use super::document::Section;

pub(super) fn sink(section: &Section<'_>) -> Result<ElasticsearchSink> {
    section.allow(&[
        "type",
        "url",
        "api_key",
        "concurrency",
        "flush_interval",
        "timeout",
        "tables",
    ])?;
    let mut sink = section.required("url")?.parsed(ElasticsearchSink::new)?;
    if let Some(entry) = section.get("api_key") {
        sink = entry.parsed(|key| sink.api_key(key))?;
    }
    if let Some(entry) = section.get("concurrency") {
        sink = sink.concurrency(entry.positive()? as usize).map_err(|error| entry.blame(error))?;
    }
    if let Some(entry) = section.get("flush_interval") {
        sink = sink.flush_interval(entry.duration()?);
    }
    if let Some(entry) = section.get("timeout") {
        sink = sink.timeout(entry.timeout()?);
    }
    for section in section.list("tables")? {
        sink = sink.table(overrides(&section)?);
    }
    Ok(sink)
}

fn overrides(section: &Section<'_>) -> Result<ElasticsearchTable> {
    section.allow(&["match", "index", "mappings", "settings"])?;
    let mut table = section.required("match")?.parsed(ElasticsearchTable::matching)?;
    if let Some(entry) = section.get("index") {
        table = entry.parsed(|template| table.index(template))?;
    }
    if let Some(entry) = section.get("mappings") {
        for (column, mapping) in entry.section()?.entries() {
            table =
                table.mapping(column, &mapping.json()?).map_err(|error| mapping.blame(error))?;
        }
    }
    if let Some(entry) = section.get("settings") {
        table = table.settings(&entry.json()?).map_err(|error| entry.blame(error))?;
    }
    Ok(table)
}
