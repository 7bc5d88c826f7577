//! The `[[sinks]]` sections.

use std::path::{Path, PathBuf};

use cdc_core::{Error, PipelineBuilder, Result, Sink};
use cdc_sinks::{HiveScript, JsonlSink, Spool, StdoutSink};

use super::{
    clickhouse,
    document::{Entry, Section},
    elasticsearch, files, formats, kafka, rabbitmq,
};

/// What the sinks so far rule out for the next.
#[derive(Default)]
pub(super) struct Sinks {
    paths: Vec<PathBuf>,
    pub(super) spools: Vec<PathBuf>,
    pub(super) hive_scripts: Vec<HiveScript>,
    pub(super) has_exactly_once: bool,
    /// There is one sink, and no offset store.
    is_alone: bool,
}

impl Sinks {
    pub(super) fn new(is_alone: bool) -> Self {
        Self { is_alone, ..Self::default() }
    }

    pub(super) fn add(
        &mut self,
        section: Section<'_>,
        pipeline: PipelineBuilder,
    ) -> Result<PipelineBuilder> {
        let section = &section.allowing("spool");
        match section.required("type")?.choice(&[
            "clickhouse",
            "elasticsearch",
            "files",
            "jsonl",
            "kafka",
            "rabbitmq",
            "stdout",
        ])? {
            "clickhouse" => self.place(clickhouse::sink(section)?, section, pipeline),
            "elasticsearch" => self.place(elasticsearch::sink(section)?, section, pipeline),
            "files" => {
                let sink = files::sink(section)?;
                let url = section.required("url")?;
                self.take_path(url.text()?.trim().trim_start_matches("file://").into(), &url)?;
                self.hive_scripts.push(sink.hive());
                self.place(sink, section, pipeline)
            }
            "jsonl" => {
                let format = formats::encoder(section, &["type", "path"])?;
                let sink = JsonlSink::new(self.claim(&section.required("path")?)?).format(format);
                self.place(sink, section, pipeline)
            }
            "kafka" => self.place(kafka::sink(section)?, section, pipeline),
            "rabbitmq" => self.place(rabbitmq::sink(section)?, section, pipeline),
            _ => self.place(
                StdoutSink::new().format(formats::encoder(section, &["type"])?),
                section,
                pipeline,
            ),
        }
    }

    fn place(
        &mut self,
        sink: impl Sink,
        section: &Section<'_>,
        pipeline: PipelineBuilder,
    ) -> Result<PipelineBuilder> {
        match (section.get("exactly_once"), section.get("spool")) {
            (Some(entry), spool) if entry.boolean()? => {
                match (spool, std::mem::replace(&mut self.has_exactly_once, true)) {
                    (Some(_), _) => {
                        Err(entry.blame(Error::fatal("a sink with a spool cannot be exactly once")))
                    }
                    (None, true) => {
                        Err(entry.blame(Error::fatal("only one sink can be exactly once")))
                    }
                    (None, false) => Ok(pipeline.exactly_once_sink(sink)),
                }
            }
            (_, Some(spool)) => Ok(pipeline.sink(self.spool(sink, &spool.section()?)?)),
            (None, None) if self.is_alone && sink.prefers_exactly_once() => {
                self.has_exactly_once = true;
                Ok(pipeline.exactly_once_sink(sink))
            }
            (_, None) => Ok(pipeline.sink(sink)),
        }
    }

    fn spool(&mut self, sink: impl Sink, section: &Section<'_>) -> Result<Spool> {
        section.allow(&["path", "max_size", "set_aside"])?;
        let path = self.claim(&section.required("path")?)?;
        let mut spool = Spool::new(&path, sink);
        if let Some(entry) = section.get("max_size") {
            spool = spool.max_size(entry.disk_size()?);
        }
        if let Some(entry) = section.get("set_aside") {
            spool = spool.set_aside(entry.boolean()?);
        }
        self.spools.push(path);
        Ok(spool)
    }

    fn claim(&mut self, entry: &Entry<'_>) -> Result<PathBuf> {
        self.take_path(entry.path()?, entry)
    }

    fn take_path(&mut self, path: PathBuf, entry: &Entry<'_>) -> Result<PathBuf> {
        let comparable = Path::new(".").join(&path);
        if self.paths.contains(&comparable) {
            return Err(entry.blame(Error::fatal("another sink writes to this file or folder")));
        }
        self.paths.push(comparable);
        Ok(path)
    }
}
