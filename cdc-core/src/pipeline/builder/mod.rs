mod admin;
mod verify;

use std::{sync::Arc, time::Duration};

use tokio::sync::{Mutex, mpsc};

use super::{
    ChangeStream, Pipeline,
    attempt::{Consumers, Parts},
    exactly_once::CommitsLast,
    feed::Snapshots,
    labelled::Labelled,
    queue::Budget,
    reload::Reloads,
    shared::Shared,
    stream::Tap,
    supervisor::supervise,
};
use crate::{
    AdminContext, Error, MemoryOffsetStore, OffsetStore, Result, Sink, SnapshotMode, Source,
    TableReader, Transform, View,
    snapshot::{Limits, Requests},
    view::Views,
};

/// Large enough to make the cost per batch vanish, small enough to stay in the processor's cache.
const LARGEST_BATCH_BYTES: usize = 256 << 10;
/// A larger chunk is no faster, and keeps a query open for longer.
const LARGEST_CHUNK_BYTES: usize = 4 << 20;
const MOST_PARALLELISM: usize = 64;

/// Describes a pipeline. A mistake here is the error of [`Pipeline::join`] or of
/// [`stream`](Self::stream).
#[must_use]
pub struct PipelineBuilder {
    name: String,
    source: Option<Box<dyn Source>>,
    views: Vec<Box<dyn View>>,
    transforms: Vec<Box<dyn Transform>>,
    sinks: Vec<Box<dyn Sink>>,
    exactly_once: Vec<Box<dyn Sink>>,
    store: Option<Arc<dyn OffsetStore>>,
    memory_budget: usize,
    until_caught_up: bool,
    retry_for: Duration,
    snapshot_mode: Option<SnapshotMode>,
    snapshot_parallelism: usize,
    snapshot_rows_per_second: Option<u32>,
    is_bystander: bool,
}

type Attached = (Arc<Views>, Option<Arc<dyn TableReader>>);

impl PipelineBuilder {
    pub(super) fn new(name: String) -> Self {
        Self {
            name,
            source: None,
            views: Vec::new(),
            transforms: Vec::new(),
            sinks: Vec::new(),
            exactly_once: Vec::new(),
            store: None,
            memory_budget: 16 << 20,
            until_caught_up: false,
            retry_for: Duration::MAX,
            snapshot_mode: None,
            snapshot_parallelism: 4,
            snapshot_rows_per_second: None,
            is_bystander: false,
        }
    }

    /// Sets the source.
    pub fn source(self, source: impl Source) -> Self {
        Self { source: Some(Box::new(source)), ..self }
    }

    /// Adds a view, which the transforms and the sinks get as one more table.
    pub fn view(mut self, view: impl View) -> Self {
        self.views.push(Box::new(view));
        self
    }

    /// Adds a transform, after those already added.
    pub fn transform(mut self, transform: impl Transform) -> Self {
        self.transforms.push(Box::new(transform));
        self
    }

    /// Adds a sink. Every sink gets every change at least once, and the slowest sets the pace.
    pub fn sink(mut self, sink: impl Sink) -> Self {
        self.sinks.push(Box::new(sink));
        self
    }

    /// Adds the one sink that stores the checkpoint together with its data, and so is the offset
    /// store too. All sinks are then flushed together, by the strictest policy, and this one last.
    pub fn exactly_once_sink(mut self, sink: impl Sink) -> Self {
        self.exactly_once.push(Box::new(sink));
        self
    }

    /// Sets where the checkpoint is kept. With no store, a pipeline starts at the head of the log
    /// and leaves nothing behind, unless its only sink [stores it](Sink::prefers_exactly_once).
    pub fn offsets(self, store: impl OffsetStore) -> Self {
        Self { store: Some(Arc::new(store)), ..self }
    }

    /// Sets when existing rows are read. The default is [`Initial`](SnapshotMode::Initial) with an
    /// offset store, and [`Never`](SnapshotMode::Never) without one.
    pub fn snapshot_mode(self, mode: SnapshotMode) -> Self {
        Self { snapshot_mode: Some(mode), ..self }
    }

    /// Limits how many chunks of existing rows are read at once, from 1 to 64. The default is 4.
    pub fn snapshot_parallelism(self, chunks: usize) -> Self {
        Self { snapshot_parallelism: chunks, ..self }
    }

    /// Limits how fast existing rows are read, over all tables. By default there is no limit.
    pub fn snapshot_rows_per_second(self, rows: u32) -> Self {
        Self { snapshot_rows_per_second: Some(rows), ..self }
    }

    /// Limits the memory of queued batches. The default is 16 MiB. A larger row travels alone.
    /// A snapshot's chunks take about half as much again.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: bytes, ..self }
    }

    /// Ends the pipeline once it has finished its snapshots, and delivered everything committed
    /// before it started.
    pub fn until_caught_up(self) -> Self {
        Self { until_caught_up: true, ..self }
    }

    /// Gives up when transient errors have prevented progress for this long. The default is never.
    pub fn retry_for(self, limit: Duration) -> Self {
        Self { retry_for: limit, ..self }
    }

    /// Runs the pipeline in the background, delivering to its sinks.
    ///
    /// # Panics
    ///
    /// If it is called outside a Tokio runtime.
    pub fn spawn(self) -> Pipeline {
        self.launch(None)
    }

    /// Runs the pipeline with your own loop in place of sinks, and returns once it is
    /// [ready](Pipeline::ready).
    pub async fn stream(self) -> Result<ChangeStream> {
        let (sender, taps) = mpsc::unbounded_channel();
        ChangeStream::open(self.launch(Some(sender)), taps).await
    }

    fn attach_views(&mut self) -> Result<Attached> {
        let source = &mut **self.source.as_mut().ok_or_else(no_source)?;
        let views = Views::new(std::mem::take(&mut self.views), source)?;
        let reader = views.attach(source);
        Ok((views, reader))
    }

    fn promote_only_sink(&mut self) {
        let has_store = self.store.is_some() || !self.exactly_once.is_empty();
        if !has_store && matches!(&self.sinks[..], [only] if only.prefers_exactly_once()) {
            self.exactly_once.append(&mut self.sinks);
        }
    }

    fn launch(self, taps: Option<mpsc::UnboundedSender<Tap>>) -> Pipeline {
        let source_budget = self.memory_budget / 8;
        let shared = Shared::new(
            &self.name,
            Budget::new(self.memory_budget - source_budget),
            self.is_bystander,
        );
        let parts = self.assemble(taps.clone(), source_budget);
        let reloads = parts.as_ref().map(|parts| parts.reloads.clone()).map_err(Error::clone);
        let task = tokio::spawn(supervise(parts, shared.clone(), taps)).abort_handle();
        Pipeline { shared, reloads, task }
    }

    fn assemble(
        mut self,
        taps: Option<mpsc::UnboundedSender<Tap>>,
        source_budget: usize,
    ) -> Result<Parts> {
        self.promote_only_sink();
        let sink_count = self.sinks.len() + self.exactly_once.len();
        let mistakes = [
            (self.name.is_empty(), "the pipeline's name is empty"),
            (taps.is_none() && sink_count == 0, "the pipeline has no sink"),
            (
                taps.is_some() && sink_count > 0,
                "a pipeline that is read as a stream cannot have sinks",
            ),
            (
                !(1..=MOST_PARALLELISM).contains(&self.snapshot_parallelism),
                "the parallelism of snapshots must be from 1 to 64",
            ),
            (self.snapshot_rows_per_second == Some(0), "a snapshot cannot read 0 rows a second"),
            (self.exactly_once.len() > 1, "only one sink can be exactly once"),
            (
                !self.exactly_once.is_empty() && self.store.is_some(),
                "an exactly-once sink is the offset store, so the pipeline cannot have another",
            ),
        ];
        if let Some((_, mistake)) = mistakes.into_iter().find(|(made, _)| *made) {
            return Err(Error::fatal(mistake));
        }
        let limits = self.limits(source_budget);
        let (views, reader) = self.attach_views()?;
        let source = self.source.ok_or_else(no_source)?;

        let mirrors = self.sinks.iter().map(|sink| sink.mirror()).collect();
        let has_mirror = self.sinks.iter().chain(&self.exactly_once).any(|sink| sink.is_mirror());
        let sinks = (1..)
            .zip(self.sinks)
            .map(|(number, sink)| Labelled::new(format!("sink {number}"), sink));
        let consumers = match (taps, self.exactly_once.pop()) {
            (Some(taps), _) => Consumers::Stream(taps),
            (None, None) => {
                Consumers::Sinks(sinks.map(|sink| Arc::new(Mutex::new(sink)) as _).collect())
            }
            (None, Some(last)) => {
                let unable = || {
                    Error::fatal("this sink cannot store checkpoints, so it cannot be exactly once")
                };
                self.store = Some(last.offset_store().ok_or_else(unable)?);
                let last = Labelled::new("exactly-once sink".into(), last);
                Consumers::ExactlyOnce(Arc::new(Mutex::new(CommitsLast {
                    others: sinks.collect(),
                    last,
                })))
            }
        };
        let is_ephemeral = self.store.is_none();
        let store = self.store.unwrap_or_else(|| Arc::new(MemoryOffsetStore::new()));
        let requests = Arc::new(Requests::new(&self.name, reader, store));
        let mode = mode(self.snapshot_mode, is_ephemeral);
        let mode = if requests.reader().is_some() { mode } else { SnapshotMode::Never };
        let takes_snapshots = mode != SnapshotMode::Never;
        let cx = AdminContext::new(&self.name, is_ephemeral, takes_snapshots);
        Ok(Parts {
            reloads: Arc::new(Reloads::new(requests.clone(), views, cx)),
            source: Arc::new(Mutex::new(source)),
            transforms: Arc::new(Mutex::new(self.transforms)),
            consumers,
            mirrors,
            has_mirror,
            is_ephemeral: is_ephemeral || self.is_bystander,
            requests,
            snapshots: Snapshots { mode, limits, rows_per_second: self.snapshot_rows_per_second },
            source_budget,
            until_caught_up: self.until_caught_up,
            retry_for: self.retry_for,
        })
    }

    fn limits(&self, source_budget: usize) -> Limits {
        let parallelism = self.snapshot_parallelism;
        Limits {
            parallelism,
            // Ten or more chunks a second keep the rate even.
            chunk_rows: self
                .snapshot_rows_per_second
                .map_or(usize::MAX, |rate| rate.div_ceil(10) as usize),
            chunk_bytes: (self.memory_budget / 2 / parallelism).min(LARGEST_CHUNK_BYTES),
            batch_bytes: (source_budget / 8).min(LARGEST_BATCH_BYTES),
        }
    }
}

fn mode(chosen: Option<SnapshotMode>, is_ephemeral: bool) -> SnapshotMode {
    chosen.unwrap_or(if is_ephemeral { SnapshotMode::Never } else { SnapshotMode::Initial })
}

fn no_source() -> Error {
    Error::fatal("the pipeline has no source")
}
