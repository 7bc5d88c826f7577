use std::{sync::Arc, time::Duration};

use tokio::sync::{Mutex, mpsc};

use super::{
    ChangeStream, Pipeline,
    attempt::{Consumers, Parts},
    exactly_once::CommitsLast,
    labelled::Labelled,
    queue::Budget,
    status::Shared,
    stream::Tap,
    supervisor::supervise,
};
use crate::{
    AdminContext, Error, Finding, MemoryOffsetStore, OffsetStore, Result, Sink, Source,
    StoreContext, Transform,
};

/// How long a removal waits for the pipeline's owner to let go.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(2);

/// Describes a pipeline. A mistake here is the error of [`Pipeline::join`] or of
/// [`stream`](Self::stream).
#[must_use]
pub struct PipelineBuilder {
    name: String,
    source: Option<Box<dyn Source>>,
    transforms: Vec<Box<dyn Transform>>,
    sinks: Vec<Box<dyn Sink>>,
    exactly_once: Vec<Box<dyn Sink>>,
    store: Option<Arc<dyn OffsetStore>>,
    memory_budget: usize,
    until_caught_up: bool,
    retry_for: Duration,
}

type Administered = (Box<dyn Source>, Option<Arc<dyn OffsetStore>>, AdminContext);

impl PipelineBuilder {
    pub(super) fn new(name: String) -> Self {
        Self {
            name,
            source: None,
            transforms: Vec::new(),
            sinks: Vec::new(),
            exactly_once: Vec::new(),
            store: None,
            memory_budget: 16 << 20,
            until_caught_up: false,
            retry_for: Duration::MAX,
        }
    }

    /// Sets the source.
    pub fn source(self, source: impl Source) -> Self {
        Self { source: Some(Box::new(source)), ..self }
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
    /// and leaves nothing behind.
    pub fn offsets(self, store: impl OffsetStore) -> Self {
        Self { store: Some(Arc::new(store)), ..self }
    }

    /// Limits the memory of queued batches. The default is 16 MiB. A larger row travels alone.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: bytes, ..self }
    }

    /// Ends the pipeline once it has delivered everything committed before it started.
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

    /// Reports everything that is wrong for capture, each with its fix. It changes nothing, and
    /// can be used beside a running pipeline.
    pub async fn check(self) -> Result<Vec<Finding>> {
        let (mut source, store, mut cx) = self.for_admin()?;
        if let Some(store) = store {
            let saved = store.peek(&StoreContext::new(&cx.pipeline)).await?;
            cx.resume_from = saved.map(|saved| saved.position);
        }
        source.check(&cx).await
    }

    /// Removes what the source has created on its server, such as a replication slot, and then
    /// the checkpoint. The next run is a first run. It fails if the pipeline is running.
    pub async fn remove(self) -> Result<()> {
        let (mut source, store, cx) = self.for_admin()?;
        let store = store.unwrap_or_else(|| Arc::new(MemoryOffsetStore::new()));
        let running = |_| Error::fatal("the pipeline is running").with_hint("stop it first");
        let owner = StoreContext::new(&cx.pipeline);
        let lease = tokio::time::timeout(REMOVAL_PATIENCE, store.acquire(&owner));
        let mut lease = lease.await.map_err(running)??;
        source.remove(&cx).await?;
        lease.clear().await
    }

    fn for_admin(self) -> Result<Administered> {
        let store = self.store.or_else(|| self.exactly_once.first()?.offset_store());
        let cx =
            AdminContext { pipeline: self.name, is_ephemeral: store.is_none(), resume_from: None };
        Ok((self.source.ok_or_else(no_source)?, store, cx))
    }

    fn launch(self, taps: Option<mpsc::UnboundedSender<Tap>>) -> Pipeline {
        let source_budget = self.memory_budget / 8;
        let shared = Shared::new(&self.name, Budget::new(self.memory_budget - source_budget));
        let parts = self.assemble(taps.clone(), source_budget);
        let task = tokio::spawn(supervise(parts, shared.clone(), taps)).abort_handle();
        Pipeline { shared, task }
    }

    fn assemble(
        mut self,
        taps: Option<mpsc::UnboundedSender<Tap>>,
        source_budget: usize,
    ) -> Result<Parts> {
        let sink_count = self.sinks.len() + self.exactly_once.len();
        let mistakes = [
            (self.name.is_empty(), "the pipeline's name is empty"),
            (taps.is_none() && sink_count == 0, "the pipeline has no sink"),
            (
                taps.is_some() && sink_count > 0,
                "a pipeline that is read as a stream cannot have sinks",
            ),
            (self.exactly_once.len() > 1, "only one sink can be exactly once"),
            (
                !self.exactly_once.is_empty() && self.store.is_some(),
                "an exactly-once sink is the offset store, so the pipeline cannot have another",
            ),
        ];
        if let Some((_, mistake)) = mistakes.into_iter().find(|(made, _)| *made) {
            return Err(Error::fatal(mistake));
        }
        let source = self.source.ok_or_else(no_source)?;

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
        Ok(Parts {
            source: Arc::new(Mutex::new(source)),
            transforms: Arc::new(Mutex::new(self.transforms)),
            consumers,
            is_ephemeral: self.store.is_none(),
            store: self.store.unwrap_or_else(|| Arc::new(MemoryOffsetStore::new())),
            source_budget,
            until_caught_up: self.until_caught_up,
            retry_for: self.retry_for,
        })
    }
}

fn no_source() -> Error {
    Error::fatal("the pipeline has no source")
}
