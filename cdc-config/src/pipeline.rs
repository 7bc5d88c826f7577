//! Turns a config into a pipeline, and checks what involves more than one section.

use std::collections::HashSet;

use cdc_core::{Error, Pipeline, PipelineBuilder, Result};
use cdc_sinks::HiveScript;

use crate::{
    Config,
    error::{AtKey, KeyError, KeyResult, build_each},
    offsets::OffsetsConfig,
    sink::SinkKind,
    source::SourceConfig,
    transform,
    view::ViewConfig,
};

impl Config {
    /// Describes the pipeline. It connects to nothing and writes nothing.
    pub fn pipeline(&self) -> Result<PipelineBuilder> {
        self.build().map_err(|error| self.locate(&error))
    }

    /// The name of each of the [`sinks`](Self::sinks). The default is its type, as in `jsonl` and
    /// then `jsonl-2`.
    pub fn sink_names(&self) -> Vec<String> {
        let mut taken: HashSet<_> = self.sinks.iter().filter_map(|it| it.name.clone()).collect();
        let mut default_name = |kind: &str| {
            let mut name = kind.to_string();
            for number in 2.. {
                if taken.insert(name.clone()) {
                    break;
                }
                name = format!("{kind}-{number}");
            }
            name
        };
        let sinks = self.sinks.iter();
        sinks.map(|it| it.name.clone().unwrap_or_else(|| default_name(it.kind.name()))).collect()
    }

    /// Whether there is a checkpoint. A Kafka source can do with its consumer group's position.
    pub fn has_offset_store(&self) -> Result<bool> {
        let exactly_once = self.exactly_once_sink().map_err(|error| self.locate(&error))?;
        Ok(exactly_once.is_some() || self.offsets.is_some() || !self.reads_kafka())
    }

    /// The name of each sink of the type `files`, and what writes the SQL for its tables.
    pub fn hive_scripts(&self) -> Result<Vec<(String, HiveScript)>> {
        let cx = self.context();
        let scripts = build_each("sinks", &self.sinks, |sink| match &sink.kind {
            SinkKind::Files(files) => {
                cx.with_credentials(&sink.credentials, || Ok(Some(files.build(&cx)?.hive())))
            }
            _ => Ok(None),
        });
        let named = self.sink_names().into_iter().zip(scripts.map_err(|it| self.locate(&it))?);
        Ok(named.filter_map(|(name, script)| Some((name, script?))).collect())
    }

    fn reads_kafka(&self) -> bool {
        matches!(self.source, SourceConfig::Kafka(_))
    }

    fn build(&self) -> KeyResult<PipelineBuilder> {
        let (mut pipeline, cx) = (Pipeline::builder(&self.name), &self.context());
        if let Some(budget) = &self.memory_budget {
            pipeline = pipeline.memory_budget(budget.0);
        }
        if let Some(limit) = &self.retry_for {
            pipeline = pipeline.retry_for(limit.0);
        }
        let source = self.source.build(cx, !self.views.is_empty()).at("source")?;
        pipeline = self.source.configure_snapshots(pipeline.source(source));
        for view in build_each("views", &self.views, ViewConfig::build)? {
            pipeline = pipeline.view(view);
        }
        for transform in transform::build_all(&self.transforms, cx)? {
            pipeline = pipeline.transform(transform);
        }
        self.check_sinks()?;
        let exactly_once = self.exactly_once_sink()?;
        for (index, (sink, name)) in self.sinks.iter().zip(self.sink_names()).enumerate() {
            let route = sink.build(cx).at(index).at("sinks")?.name(name);
            let is_exactly_once = exactly_once == Some(index);
            pipeline = pipeline.route(if is_exactly_once { route.exactly_once() } else { route });
        }
        self.add_offset_store(pipeline, exactly_once.is_some()).at("offsets")
    }

    /// There must be a sink, and no two may share a name or a path.
    fn check_sinks(&self) -> KeyResult<()> {
        if self.sinks.is_empty() {
            return Err(KeyError::new("sinks", "expected at least one [[sinks]] section"));
        }
        let mut names = HashSet::new();
        let mut paths = HashSet::new();
        build_each("sinks", &self.sinks, |sink| {
            if sink.name.as_ref().is_some_and(|name| !names.insert(name.clone())) {
                return Err(KeyError::new("name", "another sink has this name")
                    .with_hint("give each its own"));
            }
            for (key, path) in sink.local_paths(&self.folder) {
                if !paths.insert(path) {
                    return Err(KeyError::new(key, "another sink writes to this file or folder"));
                }
            }
            Ok(())
        })
        .map(drop)
    }

    /// The index of the sink that stores the checkpoint with its data.
    fn exactly_once_sink(&self) -> KeyResult<Option<usize>> {
        let mut found = None;
        for (index, sink) in self.sinks.iter().enumerate() {
            if sink.kind.exactly_once() != Some(true) {
                continue;
            }
            let problem = match (&sink.spool, found.replace(index)) {
                (Some(_), _) => "a sink with a spool cannot be exactly once",
                (None, Some(_)) => "only one sink can be exactly once",
                (None, None) => continue,
            };
            return Err(KeyError::new("exactly_once", problem)).at(index).at("sinks");
        }
        match (&self.sinks[..], &self.offsets) {
            ([only], None | Some(OffsetsConfig::Sink))
                if only.spool.is_none() && only.kind.exactly_once().is_none() =>
            {
                let sink = only.build_bare(&self.context()).at(0).at("sinks")?;
                Ok(sink.prefers_exactly_once().then_some(0))
            }
            _ => Ok(found),
        }
    }

    fn add_offset_store(
        &self,
        pipeline: PipelineBuilder,
        has_exactly_once: bool,
    ) -> KeyResult<PipelineBuilder> {
        match &self.offsets {
            None | Some(OffsetsConfig::Sink) if has_exactly_once => Ok(pipeline),
            Some(_) if has_exactly_once => {
                let error = Error::fatal("an exactly-once sink stores the checkpoint");
                Err(error.with_hint("remove [offsets]").into())
            }
            Some(offsets) => offsets.add_to(pipeline, &self.context()),
            None if self.reads_kafka() => Ok(pipeline),
            None => OffsetsConfig::default().add_to(pipeline, &self.context()),
        }
    }
}
