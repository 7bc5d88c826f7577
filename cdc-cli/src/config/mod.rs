//! From a config file to the parts of a pipeline.

mod clickhouse;
mod document;
mod elasticsearch;
mod files;
mod formats;
mod kafka;
mod live;
mod offsets;
mod rabbitmq;
mod sinks;
mod source;
mod transforms;
mod variables;
mod views;

use std::{
    fs::File,
    io::Read,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use cdc_core::{Error, FileOffsetStore, Pipeline, PipelineBuilder, Result};
use cdc_sinks::HiveScript;

use self::{
    document::{Document, Entry, Section},
    sinks::Sinks,
};
pub(crate) use self::{
    live::{Settings, reload},
    source::Source,
};

use crate::serve;

const LARGEST_FILE: u64 = 1 << 20;

pub(crate) struct Config {
    /// It has all but the limit on retries.
    pub(crate) pipeline: PipelineBuilder,
    pub(crate) retry_for: Option<Duration>,
    pub(crate) listen: Option<SocketAddr>,
    pub(crate) has_store: bool,
    pub(crate) spools: Vec<PathBuf>,
    pub(crate) hive_scripts: Vec<HiveScript>,
    pub(crate) settings: Settings,
    pub(crate) text: String,
}

pub(crate) fn read_file(path: &Path) -> Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_string(&mut text))
        .map_err(|cause| Error::fatal(cause).context(path.display()))?;
    if text.len() as u64 > LARGEST_FILE {
        return Err(Error::fatal("a config file is at most 1 MiB").context(path.display()));
    }
    Ok(text)
}

impl Config {
    /// Also moves to the file's folder, where its relative paths start, even those inside a URL.
    pub(crate) fn load(path: &Path) -> Result<Self> {
        if path.to_string_lossy().contains("://") {
            return Err(Error::fatal("this command takes a config file, and not a URL")
                .with_hint("`cdc tail URL` needs no config"));
        }
        let config = Self::parse(path, &read_file(path)?)?;
        if let Some(folder) = path.parent().filter(|folder| *folder != Path::new("")) {
            std::env::set_current_dir(folder)
                .map_err(|it| Error::fatal(it).context(path.display()))?;
        }
        Ok(config)
    }

    pub(crate) fn parse(path: &Path, text: &str) -> Result<Self> {
        let document = Document::parse(path, text)?;
        let root = document.root();
        root.allow(&[
            "name",
            "memory_budget",
            "retry_for",
            "metrics",
            "source",
            "offsets",
            "views",
            "transforms",
            "sinks",
        ])?;
        let mut pipeline = Pipeline::builder(root.required("name")?.text()?);
        if let Some(budget) = root.get("memory_budget") {
            pipeline = pipeline.memory_budget(budget.size()?);
        }
        let retry_for = root.get("retry_for").map(|entry| entry.duration()).transpose()?;
        let listen = root.get("metrics").map(|entry| listen(&entry.section()?)).transpose()?;
        let section = root.required("source")?.section()?;
        let is_kafka =
            section.get("url").is_some_and(|it| it.text().is_ok_and(|url| kafka::is_url(&url)));
        pipeline = match is_kafka {
            true => pipeline.source(kafka::source(&section)?),
            false => source::snapshots(&section, Source::read(&root)?.feeding(pipeline))?,
        };
        for section in root.list("views")? {
            pipeline = pipeline.view(views::read(&section)?);
        }
        pipeline = transforms::read(&root)?.into_iter().fold(pipeline, PipelineBuilder::transform);
        let sections = root.required("sinks")?.sections()?;
        let is_sink = |it: Entry<'_>| it.section()?.required("type")?.choice(&["sink"]);
        let has_store = root.get("offsets").is_some_and(|it| is_sink(it).is_err());
        let mut sinks = Sinks::new(sections.len() == 1 && !has_store);
        for section in sections {
            pipeline = sinks.add(section, pipeline)?;
        }
        pipeline = match root.get("offsets") {
            Some(entry) => offsets::read(&entry.section()?, sinks.has_exactly_once, pipeline)?,
            // The position is in the consumer group, or in the sink.
            None if is_kafka || sinks.has_exactly_once => pipeline,
            None => pipeline.offsets(FileOffsetStore::new(offsets::STATE)),
        };
        let settings = Settings(document.values());
        let has_store = has_store || !is_kafka || sinks.has_exactly_once;
        let Sinks { spools, hive_scripts, .. } = sinks;
        Ok(Self {
            pipeline,
            retry_for,
            listen,
            has_store,
            spools,
            hive_scripts,
            settings,
            text: text.into(),
        })
    }
}

fn listen(section: &Section<'_>) -> Result<SocketAddr> {
    section.allow(&["listen"])?;
    let Some(entry) = section.get("listen") else { return Ok(serve::DEFAULT_ADDRESS) };
    serve::address(&entry.plain()?).map_err(|error| entry.blame(error))
}
