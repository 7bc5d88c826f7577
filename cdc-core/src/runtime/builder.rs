use std::{fmt, sync::Arc, time::Duration};

use tokio::sync::{Mutex, mpsc};

use super::{
    handle::Pipeline,
    parts::{Parts, SinkPart, SnapshotSettings, StreamSender},
    reload::Reloads,
    route::{Route, name_routes, roster_of},
    routes::Routes,
    shared::Shared,
    stream::ChangeStream,
    stream_receiver::StreamMode,
    supervisor::supervise,
    transactions::TransactionStream,
};
use crate::{
    check::AdminContext,
    checkpoint::Checkpoint,
    error::{Error, Result},
    offsets::{MemoryOffsetStore, OffsetStore},
    queue::MemoryBudget,
    requests::Requests,
    sink::{Sink, SinkRoster},
    snapshot::{SnapshotLimits, SnapshotMode},
    source::{Source, TableReader},
    transform::{Chain, RouteChain, Transform},
    view::{View, Views},
};

/// Large enough to make the cost per batch vanish, small enough to stay in the processor's cache.
const LARGEST_BATCH_BYTES: usize = 256 << 10;
/// A larger chunk is no faster, and keeps a query open for longer.
const LARGEST_CHUNK_BYTES: usize = 4 << 20;
const MOST_PARALLELISM: usize = 64;

type OptionalReader = Option<Arc<dyn TableReader>>;

/// Describes a pipeline. A mistake here is the error of [`Pipeline::join`] or of
/// [`stream`](Self::stream).
#[must_use]
pub struct PipelineBuilder {
    pub(crate) name: String,
    pub(crate) source: Option<Box<dyn Source>>,
    views: Vec<Box<dyn View>>,
    pub(crate) transforms: Vec<Box<dyn Transform>>,
    pub(crate) routes: Vec<Route>,
    pub(crate) store: Option<Arc<dyn OffsetStore>>,
    memory_budget: usize,
    pub(crate) until_caught_up: bool,
    retry_for: Duration,
    pub(super) snapshot_mode: Option<SnapshotMode>,
    snapshot_parallelism: usize,
    snapshot_rows_per_second: Option<u32>,
    rereads_after_partitions: bool,
    delivers_whole_rows: bool,
    pub(crate) is_monitored: bool,
    has_second_source: bool,
    has_second_store: bool,
}

impl Pipeline {
    /// Starts to describe a pipeline. The name identifies its checkpoint in the offset store.
    pub fn builder(name: impl Into<String>) -> PipelineBuilder {
        PipelineBuilder {
            name: name.into(),
            source: None,
            views: Vec::new(),
            transforms: Vec::new(),
            routes: Vec::new(),
            store: None,
            memory_budget: 16 << 20,
            until_caught_up: false,
            retry_for: Duration::MAX,
            snapshot_mode: None,
            snapshot_parallelism: 4,
            snapshot_rows_per_second: None,
            rereads_after_partitions: true,
            delivers_whole_rows: false,
            is_monitored: true,
            has_second_source: false,
            has_second_store: false,
        }
    }
}

impl PipelineBuilder {
    /// Sets the source. A pipeline has one.
    pub fn source(mut self, source: impl Source) -> Self {
        self.has_second_source |= self.source.replace(Box::new(source)).is_some();
        self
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

    /// Adds a sink. Every sink gets every change at least once, and the slowest sets the pace. One
    /// that is added to a pipeline that has run gets a snapshot of its own.
    pub fn sink(self, sink: impl Sink) -> Self {
        self.route(Route::new(sink))
    }

    /// Adds a sink that has a name, a table filter or transforms of its own.
    pub fn route(mut self, route: Route) -> Self {
        self.routes.push(route);
        self
    }

    /// Adds the one sink that stores the checkpoint together with its data, and so is the offset
    /// store too. All sinks are then flushed together, by the strictest policy, and this one last.
    pub fn exactly_once_sink(self, sink: impl Sink) -> Self {
        self.route(Route::new(sink).exactly_once())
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

    /// Sets whether a table that has lost a partition is read again for a stream, and for the sinks
    /// that are not mirrors. By default it is, so that a copy which they feed can be swept. Otherwise
    /// they are told [which rows have gone](crate::SchemaChange::removed_rows), as mirrors are.
    pub fn reread_after_partitions(self, rereads: bool) -> Self {
        Self { rereads_after_partitions: rereads, ..self }
    }

    /// Delivers no new row with an [absent](crate::Value::Absent) value, as Postgres gives for a large
    /// one that an update left alone. The start is refused unless the source can read the tables.
    ///
    /// In place of such a change, the row is read by its key, and comes a moment later as
    /// [`Op::Read`](crate::Op::Read). If its key has changed, the old one's delete comes first.
    pub fn whole_rows(self) -> Self {
        Self { delivers_whole_rows: true, ..self }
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
        let mut stream = self.spawn_stream();
        stream.ready().await.map(|()| stream)
    }

    /// The same, but it returns at once, so that you can read its [status](ChangeStream::status)
    /// while the source cannot be reached. It panics as [`spawn`](Self::spawn) does.
    pub fn spawn_stream(self) -> ChangeStream {
        self.launch_stream(StreamMode::Batches)
    }

    /// The same, with one whole transaction at a time. One that needs more than `most_bytes` of
    /// memory is an error.
    pub fn transactions(self, most_bytes: usize) -> TransactionStream {
        TransactionStream::new(self.launch_stream(StreamMode::Transactions), most_bytes)
    }

    /// The same with no offset store, for exactly once into a database of your own. Store each
    /// transaction's [checkpoint](crate::WholeTransaction::checkpoint) there, atomically with its
    /// effects, and then commit it to the stream. Give the stored one here, or none on a first run.
    ///
    /// Some transactions are empty, and only move the checkpoint. Nothing keeps a second process
    /// out, so hold a lock in that database.
    pub fn transactions_after(
        mut self,
        stored: Option<Checkpoint>,
        most_bytes: usize,
    ) -> TransactionStream {
        let store = MemoryOffsetStore::holding(&self.name, stored);
        self.has_second_store = self.store.replace(Arc::new(store)).is_some();
        TransactionStream::new(self.launch_stream(StreamMode::Checkpoints), most_bytes)
    }

    fn launch_stream(self, mode: StreamMode) -> ChangeStream {
        let (sender, receivers) = mpsc::unbounded_channel();
        ChangeStream::new(self.launch(Some((sender, mode))), receivers)
    }

    /// Names the sinks, and puts the exactly-once one last. Call it once, before the rest of these.
    pub(crate) fn resolve(&mut self) -> Result<AdminContext> {
        if self.has_second_source {
            return Err(Error::fatal("the pipeline was given two sources")
                .with_hint("run a pipeline for each"));
        }
        name_routes(&mut self.routes)?;
        if let ([only], None) = (&mut self.routes[..], &self.store) {
            only.is_exactly_once |= only.sink.prefers_exactly_once();
        }
        self.routes.sort_by_key(|route| route.is_exactly_once);
        let exact: Vec<_> = self.routes.iter().filter(|route| route.is_exactly_once).collect();
        let mistake = |text| Err(Error::fatal(text));
        match (&exact[..], &self.store) {
            ([], _) => {}
            ([only], None) => match only.sink.offset_store() {
                Some(store) => self.store = Some(store),
                None => {
                    return mistake(
                        "this sink cannot store checkpoints, so it cannot be exactly once",
                    );
                }
            },
            ([_], _) => {
                return mistake(
                    "an exactly-once sink is the offset store, so the pipeline cannot have another",
                );
            }
            _ => return mistake("only one sink can be exactly once"),
        }
        let takes_snapshots = self.mode() != SnapshotMode::Never;
        let mut cx = AdminContext::new(&self.name, self.store.is_none(), takes_snapshots);
        cx.delivers_whole_rows = self.delivers_whole_rows;
        cx.has_transforms =
            !self.transforms.is_empty() || self.routes.iter().any(|it| !it.transforms.is_empty());
        Ok(cx)
    }

    fn mode(&self) -> SnapshotMode {
        let default =
            if self.store.is_some() { SnapshotMode::Initial } else { SnapshotMode::Never };
        self.snapshot_mode.unwrap_or(default)
    }

    pub(crate) fn source_mut(&mut self) -> Result<&mut dyn Source> {
        self.source.as_deref_mut().ok_or_else(no_source)
    }

    /// Returns the views, and a reader that has them among its tables.
    pub(super) fn attach_views(&mut self) -> Result<(Arc<Views>, OptionalReader)> {
        let views = std::mem::take(&mut self.views);
        let source = self.source_mut()?;
        let views = Views::new(views, source)?;
        let reader = views.attach(source);
        Ok((views, reader))
    }

    pub(super) fn take_routes(&mut self, sinks: &SinkRoster) -> Result<Routes> {
        let chain = |(index, name)| match self.routes.get_mut::<usize>(index) {
            Some(route) => route.take_chain(name),
            None => Ok(RouteChain::new(name, None, Vec::new())),
        };
        let chains = sinks.names().enumerate().map(chain).collect::<Result<_>>()?;
        Ok(Routes::new(Chain::new(std::mem::take(&mut self.transforms), None), chains))
    }

    fn launch(mut self, stream: Option<StreamSender>) -> Pipeline {
        let source_budget = self.memory_budget / 8;
        let (cx, sink_budget) =
            (self.resolve(), MemoryBudget::new(self.memory_budget - source_budget));
        let shared =
            Shared::new(&self.name, roster_of(&self.routes), sink_budget, self.is_monitored);
        let parts = cx
            .and_then(|cx| self.assemble(cx, &shared.sinks, stream.clone(), source_budget))
            .map(Arc::new);
        let reloads = parts.as_ref().map(|parts| parts.reloads.clone()).map_err(Error::clone);
        let task = tokio::spawn(supervise(parts, shared.clone(), stream)).abort_handle();
        Pipeline { shared, reloads, task }
    }

    fn validate(&self, is_stream: bool) -> Result<()> {
        let mistakes = [
            (self.name.is_empty(), "the pipeline's name is empty"),
            (!is_stream && self.routes.is_empty(), "the pipeline has no sink"),
            (
                is_stream && !self.routes.is_empty(),
                "a pipeline that is read as a stream cannot have sinks",
            ),
            (
                !(1..=MOST_PARALLELISM).contains(&self.snapshot_parallelism),
                "the parallelism of snapshots must be from 1 to 64",
            ),
            (
                self.has_second_store,
                "a pipeline whose checkpoints you store cannot have an offset store",
            ),
            (self.snapshot_rows_per_second == Some(0), "a snapshot cannot read 0 rows a second"),
        ];
        mistakes.into_iter().find(|(made, _)| *made).map_or(Ok(()), |(_, it)| Err(Error::fatal(it)))
    }

    fn assemble(
        mut self,
        mut cx: AdminContext,
        roster: &SinkRoster,
        stream: Option<StreamSender>,
        source_budget: usize,
    ) -> Result<Parts> {
        self.validate(stream.is_some())?;
        let (views, reader) = self.attach_views()?;
        if self.delivers_whole_rows && reader.is_none() {
            return Err(Error::fatal("whole rows need a source that can read its tables")
                .with_hint("ask for them in the pipeline that captures the database"));
        }
        let mode = if reader.is_some() { self.mode() } else { SnapshotMode::Never };
        cx.takes_snapshots = mode != SnapshotMode::Never;
        let snapshots = SnapshotSettings {
            mode,
            limits: self.limits(source_budget),
            rows_per_second: self.snapshot_rows_per_second,
        };
        let mut routes = self.take_routes(roster)?;
        if self.rereads_after_partitions && cx.takes_snapshots {
            let is_mirror =
                |index: &usize| self.routes.get(*index).is_some_and(|it| it.sink.is_mirror());
            routes.rereaders = (0..roster.names().count()).filter(|it| !is_mirror(it)).collect();
        }
        let has_own_chains = routes.has_own_chains();
        let store = self.store.unwrap_or_else(|| Arc::new(MemoryOffsetStore::new()));
        let requests = Arc::new(Requests::new(&self.name, reader, store));
        let part =
            |route: Route| SinkPart { mirror: route.sink.mirror(), sink: Mutex::new(route.sink) };
        Ok(Parts {
            source: Mutex::new(self.source.ok_or_else(no_source)?),
            routes: Mutex::new(routes),
            is_exactly_once: self.routes.iter().any(|route| route.is_exactly_once),
            has_mirror: self.routes.iter().any(|route| route.sink.is_mirror()),
            sinks: self.routes.into_iter().map(part).collect(),
            stream,
            reloads: Arc::new(Reloads::new(requests, views, cx, has_own_chains)),
            snapshots,
            source_budget,
            until_caught_up: self.until_caught_up,
            retry_for: self.retry_for,
        })
    }

    fn limits(&self, source_budget: usize) -> SnapshotLimits {
        let parallelism = self.snapshot_parallelism;
        SnapshotLimits {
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

impl fmt::Debug for PipelineBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PipelineBuilder")
            .field("name", &self.name)
            .field("routes", &self.routes)
            .finish_non_exhaustive()
    }
}

fn no_source() -> Error {
    Error::fatal("the pipeline has no source")
}
