//! One run of every part, from the saved checkpoint until the end or the first failure.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{
    sync::{Mutex, mpsc, oneshot, watch},
    task::JoinSet,
    time::Instant,
};

use super::{
    Delivery, State,
    dispatcher::Dispatcher,
    queue::{self, Budget},
    saver::{Acks, Saver},
    status::Shared,
    stream::Tap,
    versions::Versions,
    worker,
};
use crate::{
    DurablePositions, Error, OffsetStore, Result, Sink, SinkContext, Source, SourceContext,
    StoreContext, Transform,
};

/// Large enough to make the cost per batch vanish, small enough to stay in the processor's cache.
const LARGEST_BATCH_BYTES: usize = 256 << 10;
/// An attempt that ran this long with nothing to deliver counts as having worked.
const HEALTHY_IDLE: Duration = Duration::from_secs(60);
/// How long a source may take to confirm the last save to its server.
const LAST_CONFIRMATION: Duration = Duration::from_secs(5);

/// Each part is locked by its task, and so comes back when that task is aborted.
pub(super) struct Parts {
    pub(super) source: Arc<Mutex<Box<dyn Source>>>,
    pub(super) transforms: Arc<Mutex<Vec<Box<dyn Transform>>>>,
    pub(super) consumers: Consumers,
    pub(super) store: Arc<dyn OffsetStore>,
    pub(super) is_ephemeral: bool,
    pub(super) source_budget: usize,
    pub(super) until_caught_up: bool,
    pub(super) retry_for: Duration,
}

pub(super) enum Consumers {
    Sinks(Vec<Arc<Mutex<dyn Sink>>>),
    ExactlyOnce(Arc<Mutex<dyn Sink>>),
    Stream(mpsc::UnboundedSender<Tap>),
}

/// Why a task failed, which decides what becomes of the others.
enum Failure {
    /// The source or a transform: what is already queued is still delivered and checkpointed.
    Upstream(Error),
    /// A sink or the store: nothing more can be checkpointed.
    Downstream(Error),
}

type Tasks = JoinSet<Result<(), Failure>>;

pub(super) async fn attempt(
    parts: &Parts,
    shared: &Arc<Shared>,
    progressed: &mut bool,
) -> Result<()> {
    shared.enter(State::Standby);
    let store_context = StoreContext::new(&shared.name);
    let mut lease = tokio::select! {
        biased;
        () = shared.stop_requested() => return Ok(()),
        lease = parts.store.acquire(&store_context) => lease?,
    };
    shared.enter(State::Starting);
    let loaded = lease.load().await?;
    if let (None, Some(saved)) = (&loaded, shared.status().checkpoint()) {
        let problem =
            format!("the checkpoint at {} has vanished from the offset store", saved.summary());
        return Err(Error::fatal(problem)
            .with_hint("restore it, since a run without it skips to the log's head"));
    }
    let versions =
        Versions::start(loaded.as_ref().map_or(0, |saved| saved.versions_end), SystemTime::now());
    let resume_from = loaded.map(|saved| saved.position);

    let mut tasks = Tasks::new();
    let mut deliveries = queue::Sender::new(shared.sink_budget.clone());
    let (finished, on_finish) = oneshot::channel();
    let acks = Acks::default();
    start_consumers(&parts.consumers, shared, &mut deliveries, &acks, on_finish, &mut tasks);

    let progress = acks.progress();
    let (confirm, durable) = watch::channel(None);
    let sink_saves = matches!(parts.consumers, Consumers::ExactlyOnce(_));
    let saver = Saver { lease, sink_saves, confirm, shared: shared.clone() }.run(acks);
    tasks.spawn(async { saver.await.map_err(Failure::Downstream) });

    let mut sourced = queue::Sender::new(Budget::new(parts.source_budget));
    let inbox = sourced.subscribe();
    let (awaited, mut confirming) = mpsc::channel(1);
    let context = SourceContext {
        resume_from: resume_from.clone(),
        until_caught_up: parts.until_caught_up,
        batch_bytes: (parts.source_budget / 8).min(LARGEST_BATCH_BYTES),
        is_ephemeral: parts.is_ephemeral,
        shared: shared.clone(),
        durable: DurablePositions { saved: durable.clone(), _awaited: awaited },
        out: sourced,
    };
    let source_outcome = start_source(parts.source.clone(), context, &mut tasks);

    let dispatcher =
        Dispatcher::new(deliveries, versions, progress, resume_from.is_some(), shared.clone());
    let (transforms, stop) = (parts.transforms.clone(), shared.clone());
    tasks.spawn(async move {
        let (mut dispatcher, mut transforms) = (dispatcher, transforms.lock().await);
        let outcome = tokio::select! {
            biased;
            () = stop.stop_requested() => return Ok(()),
            outcome = dispatcher.run(inbox, &mut transforms) => outcome,
        };
        outcome.map_err(Failure::Upstream)?;
        // With no outcome the source panicked, which its own task reports.
        if let Ok(outcome) = source_outcome.await {
            outcome.map_err(Failure::Upstream)?;
            let _ = finished.send(());
        }
        Ok(())
    });

    let started = Instant::now();
    let outcome = join(tasks, shared).await;
    let _ = tokio::time::timeout(LAST_CONFIRMATION, confirming.recv()).await;
    *progressed = durable.borrow().as_ref().is_some_and(|saved| {
        Some(saved) != resume_from.as_ref() || started.elapsed() >= HEALTHY_IDLE
    });
    outcome
}

fn start_consumers(
    consumers: &Consumers,
    shared: &Shared,
    deliveries: &mut queue::Sender<Delivery>,
    acks: &Acks,
    on_finish: oneshot::Receiver<()>,
    tasks: &mut Tasks,
) {
    let (sinks, stores_checkpoint) = match consumers {
        Consumers::Sinks(sinks) => (&sinks[..], false),
        Consumers::ExactlyOnce(sink) => (std::slice::from_ref(sink), true),
        Consumers::Stream(taps) => {
            // If the stream is gone, it has asked the pipeline to stop.
            let _ = taps.send(Tap::new(deliveries.subscribe(), acks.consumer(), on_finish));
            return;
        }
    };
    for sink in sinks {
        let (sink, queue, acker) = (sink.clone(), deliveries.subscribe(), acks.consumer());
        let context = SinkContext {
            pipeline: shared.name.clone(),
            stores_checkpoint,
            warnings: shared.warnings.clone(),
        };
        tasks.spawn(async move {
            worker::run(&mut *sink.lock().await, &context, queue, acker)
                .await
                .map_err(Failure::Downstream)
        });
    }
}

fn start_source(
    source: Arc<Mutex<Box<dyn Source>>>,
    context: SourceContext,
    tasks: &mut Tasks,
) -> oneshot::Receiver<Result<()>> {
    let (report, outcome) = oneshot::channel();
    tasks.spawn(async move {
        let mut source = source.lock().await;
        tokio::select! {
            () = context.out.abandoned() => {}
            outcome = source.run(&context) => drop(report.send(outcome)),
        }
        Ok(())
    });
    outcome
}

async fn join(mut tasks: Tasks, shared: &Shared) -> Result<()> {
    let mut outcome = Ok(());
    while let Some(ended) = tasks.join_next().await {
        match ended
            .unwrap_or_else(|panic| Err(Failure::Downstream(Error::fatal(panic.to_string()))))
        {
            Ok(()) => {}
            Err(Failure::Upstream(error)) => {
                shared.record_error(&error);
                outcome = Err(error);
            }
            Err(Failure::Downstream(error)) => {
                tasks.shutdown().await;
                return Err(error);
            }
        }
    }
    outcome
}
