//! The sink of the type `files`.

use cdc_core::Result;
use cdc_sinks::{Compression, FileFormat, FilesSink};

use super::document::{Entry, Section, dotted};

pub(super) fn sink(section: &Section<'_>) -> Result<FilesSink> {
    section.allow(&[
        "type",
        "url",
        "properties",
        "exactly_once",
        "format",
        "compression",
        "field_delimiter",
        "element_delimiter",
        "time_zone",
        "partition",
        "file_size",
        "file_age",
        "timeout",
    ])?;
    let mut sink = section.required("url")?.parsed(FilesSink::new)?.format(format(section)?);
    for (name, entry) in dotted(section.get("properties"))? {
        sink = sink.property(&name, &entry.plain()?).map_err(|error| entry.blame(error))?;
    }
    if let Some(entry) = section.get("time_zone") {
        sink = entry.parsed(|name| sink.time_zone(name))?;
    }
    if let Some(entry) = section.get("partition") {
        sink = entry.parsed(|template| sink.partition(template))?;
    }
    if let Some(entry) = section.get("file_size") {
        let bytes = entry.disk_size()?.try_into().unwrap_or(usize::MAX);
        sink = sink.file_size(bytes).map_err(|error| entry.blame(error))?;
    }
    if let Some(entry) = section.get("file_age") {
        sink = sink.file_age(entry.duration()?);
    }
    if let Some(entry) = section.get("timeout") {
        sink = sink.timeout(entry.timeout()?);
    }
    Ok(sink)
}

fn format(section: &Section<'_>) -> Result<FileFormat> {
    let name = section.get("format").map(|it| it.choice(&["parquet", "hive_text", "jsonl"]));
    let mut format = match name.transpose()? {
        Some("hive_text") => FileFormat::hive_text(),
        Some("jsonl") => FileFormat::json_lines(),
        _ => FileFormat::parquet(),
    };
    if let Some(entry) = section.get("compression") {
        let compression = match entry.choice(&["none", "snappy", "gzip", "zstd"])? {
            "snappy" => Compression::Snappy,
            "gzip" => Compression::Gzip,
            "zstd" => Compression::Zstd,
            _ => Compression::None,
        };
        format = format.compression(compression).map_err(|error| entry.blame(error))?;
    }
    let [field, element] = ["field_delimiter", "element_delimiter"].map(|key| section.get(key));
    let letter = |entry: &Option<Entry<'_>>, usual| entry.as_ref().map_or(Ok(usual), Entry::letter);
    match element.as_ref().or(field.as_ref()) {
        Some(entry) => (format.delimiters(letter(&field, '\u{1}')?, letter(&element, '\u{2}')?))
            .map_err(|error| entry.blame(error)),
        None => Ok(format),
    }
}
