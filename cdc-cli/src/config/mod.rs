//! From a config file to the parts of a pipeline.

mod clickhouse;
mod document;
mod formats;
mod kafka;
mod source;
mod variables;

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    time::Duration,
};

use cdc_core::{Error, FileOffsetStore, Pipeline, PipelineBuilder, Result, Sink};
use cdc_sinks::{JsonlSink, StdoutSink};

use self::document::{Document, Section};
pub(crate) use self::source::Source;

const LARGEST_FILE: u64 = 1 << 20;
const STATE: &str = "state";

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
        let is_kafka =
            section.get("url").is_some_and(|it| it.text().is_ok_and(|url| kafka::is_url(&url)));
        pipeline = match is_kafka {
            true => pipeline.source(kafka::source(&section)?),
            false => source::snapshots(&section, Source::read(&section)?.feeding(pipeline))?,
        };
        let mut sinks = Sinks::default();
        for section in root.required("sinks")?.sections()? {
            pipeline = sinks.add(&section, pipeline)?;
        }
        pipeline = match root.get("offsets") {
            Some(entry) => offsets(&entry.section()?, sinks.has_exactly_once, pipeline)?,
            // The position is in the consumer group, or in the sink.
            None if is_kafka || sinks.has_exactly_once => pipeline,
            None => pipeline.offsets(FileOffsetStore::new(STATE)),
        };
        Ok(Self { pipeline, retry_for })
    }
}

fn offsets(
    section: &Section<'_>,
    has_exactly_once: bool,
    pipeline: PipelineBuilder,
) -> Result<PipelineBuilder> {
    let kind = section.get("type").map(|kind| kind.choice(&["file", "clickhouse", "sink"]));
    match (kind.transpose()?, has_exactly_once) {
        (Some("sink"), true) => section.allow(&["type"]).map(|()| pipeline),
        (Some("sink"), false) => Err(section.required("type")?.blame(
            Error::fatal("no sink stores the checkpoint").with_hint("give one exactly_once = true"),
        )),
        (_, true) => Err(section.blame(
            Error::fatal("an exactly-once sink stores the checkpoint")
                .with_hint("remove [offsets]"),
        )),
        (Some("clickhouse"), _) => Ok(pipeline.offsets(clickhouse::offsets(section)?)),
        _ => {
            section.allow(&["type", "path"])?;
            let path = section.get("path").map_or(Ok(STATE.into()), |entry| entry.path())?;
            Ok(pipeline.offsets(FileOffsetStore::new(path)))
        }
    }
}

/// What the sinks so far rule out for the next.
#[derive(Default)]
struct Sinks {
    files: Vec<PathBuf>,
    has_exactly_once: bool,
}

impl Sinks {
    fn add(&mut self, section: &Section<'_>, pipeline: PipelineBuilder) -> Result<PipelineBuilder> {
        match section.required("type")?.choice(&["clickhouse", "jsonl", "kafka", "stdout"])? {
            "clickhouse" => Ok(pipeline.sink(clickhouse::sink(section)?)),
            "jsonl" => Ok(pipeline.sink(self.jsonl(section)?)),
            "kafka" => self.perhaps_exactly_once(kafka::sink(section)?, section, pipeline),
            _ => Ok(pipeline.sink(StdoutSink::new().format(formats::encoder(section, &["type"])?))),
        }
    }

    fn perhaps_exactly_once(
        &mut self,
        sink: impl Sink,
        section: &Section<'_>,
        pipeline: PipelineBuilder,
    ) -> Result<PipelineBuilder> {
        match section.get("exactly_once") {
            Some(entry) if entry.boolean()? => {
                match std::mem::replace(&mut self.has_exactly_once, true) {
                    true => Err(entry.blame(Error::fatal("only one sink can be exactly once"))),
                    false => Ok(pipeline.exactly_once_sink(sink)),
                }
            }
            _ => Ok(pipeline.sink(sink)),
        }
    }

    fn jsonl(&mut self, section: &Section<'_>) -> Result<JsonlSink> {
        let format = formats::encoder(section, &["type", "path"])?;
        let entry = section.required("path")?;
        let path = entry.path()?;
        let comparable = Path::new(".").join(&path);
        if self.files.contains(&comparable) {
            return Err(entry.blame(Error::fatal("another sink writes to this file")));
        }
        self.files.push(comparable);
        Ok(JsonlSink::new(path).format(format))
    }
}
