//! From a config file to the parts of a pipeline.

mod clickhouse;
mod document;
mod source;
mod variables;

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use cdc_core::{Error, FileOffsetStore, Pipeline, PipelineBuilder, Result};
use cdc_formats::{Debezium, Encoder, Native};
use cdc_sinks::{JsonlSink, StdoutSink};

use self::document::{Document, Section};
pub(crate) use self::source::Source;

const LARGEST_FILE: u64 = 1 << 20;

pub(crate) struct Config {
    /// It has all but the limit on retries.
    pub(crate) pipeline: PipelineBuilder,
    pub(crate) retry_for: Option<Duration>,
}

impl Config {
    /// Also moves to the file's folder, where its relative paths start, even those inside a URL.
    pub(crate) fn load(path: &Path) -> Result<Self> {
        if path.to_string_lossy().contains("://") {
            return Err(Error::fatal("this command takes a config file, and not a URL")
                .with_hint("`cdc tail URL` needs no config"));
        }
        let unreadable = |cause| Error::fatal(cause).context(path.display());
        let mut text = String::new();
        File::open(path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_string(&mut text))
            .map_err(unreadable)?;
        if text.len() as u64 > LARGEST_FILE {
            return Err(Error::fatal("a config file is at most 1 MiB").context(path.display()));
        }
        let config = Self::read(Document::parse(path, &text)?.root())?;
        if let Some(folder) = path.parent().filter(|folder| *folder != Path::new("")) {
            std::env::set_current_dir(folder).map_err(unreadable)?;
        }
        Ok(config)
    }

    fn read(root: Section<'_>) -> Result<Self> {
        root.allow(&["name", "memory_budget", "retry_for", "source", "offsets", "sinks"])?;
        let mut pipeline = Pipeline::builder(root.required("name")?.text()?);
        if let Some(budget) = root.get("memory_budget") {
            pipeline = pipeline.memory_budget(budget.size()?);
        }
        let retry_for = root.get("retry_for").map(|entry| entry.duration()).transpose()?;
        let section = root.required("source")?.section()?;
        pipeline = source::snapshots(&section, Source::read(&section)?.feeding(pipeline))?;
        pipeline =
            offsets(root.get("offsets").map(|entry| entry.section()).transpose()?, pipeline)?;
        let mut files = Vec::new();
        for section in root.required("sinks")?.sections()? {
            pipeline = sink(section, pipeline, &mut files)?;
        }
        Ok(Self { pipeline, retry_for })
    }
}

fn offsets(section: Option<Section<'_>>, pipeline: PipelineBuilder) -> Result<PipelineBuilder> {
    let mut path = "state".into();
    if let Some(section) = section {
        let kind = section.get("type").map(|kind| kind.choice(&["file", "clickhouse"]));
        if kind.transpose()? == Some("clickhouse") {
            return Ok(pipeline.offsets(clickhouse::offsets(&section)?));
        }
        section.allow(&["type", "path"])?;
        path = section.get("path").map_or(Ok(path), |entry| entry.path())?;
    }
    Ok(pipeline.offsets(FileOffsetStore::new(path)))
}

fn sink(
    section: Section<'_>,
    pipeline: PipelineBuilder,
    files: &mut Vec<PathBuf>,
) -> Result<PipelineBuilder> {
    match section.required("type")?.choice(&["clickhouse", "jsonl", "stdout"])? {
        "clickhouse" => Ok(pipeline.sink(clickhouse::sink(&section)?)),
        "jsonl" => Ok(pipeline.sink(jsonl(&section, files)?)),
        _ => {
            section.allow(&["type", "format"])?;
            Ok(pipeline.sink(StdoutSink::new().format(encoder(&section)?)))
        }
    }
}

fn jsonl(section: &Section<'_>, files: &mut Vec<PathBuf>) -> Result<JsonlSink> {
    section.allow(&["type", "path", "format"])?;
    let entry = section.required("path")?;
    let path = entry.path()?;
    let comparable = Path::new(".").join(&path);
    if files.contains(&comparable) {
        return Err(entry.blame(Error::fatal("another sink writes to this file")));
    }
    files.push(comparable);
    Ok(JsonlSink::new(path).format(encoder(section)?))
}

fn encoder(section: &Section<'_>) -> Result<Box<dyn Encoder>> {
    Ok(
        match section
            .get("format")
            .map(|format| format.choice(&["native", "debezium"]))
            .transpose()?
        {
            Some("debezium") => Box::new(Debezium::new()),
            _ => Box::new(Native::new()),
        },
    )
}
