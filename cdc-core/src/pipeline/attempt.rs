//! One run of every part, from the saved checkpoint until the end or the first failure.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{
    sync::{Mutex, mpsc, oneshot, watch},
    time::Instant,
};

use super::{
    Delivery, State,
    dispatcher::Dispatcher,
    feed::{Ending, Feed, Snapshots},
    monitor::Meter,
    queue::{self, Budget},
    reload::{Reload, Reloads},
    saver::{Acks, Saver},
    shared::Shared,
    stream::Tap,
    tasks::{Failure, Tasks, join},
    versions::Versions,
    views::Stage,
    worker,
};
use crate::{
    DurablePositions, Error, Mirror, Position, Result, Sink, SinkContext, SnapshotMode, Source,
    SourceContext, Tenure, Transform, snapshot::Requests,
};

/// An attempt that ran this long with nothing to deliver counts as having worked.
const HEALTHY_IDLE: Duration = Duration::from_secs(60);
/// How long a source may take to confirm the last save to its server.
const LAST_CONFIRMATION: Duration = Duration::from_secs(5);

/// Each part is locked by its task, and so comes back when that task is aborted.
pub(super) struct Parts {
    pub(super) source: Arc<Mutex<Box<dyn Source>>>,
    pub(super) transforms: Arc<Mutex<Vec<Box<dyn Transform>>>>,
    pub(super) consumers: Consumers,
    pub(super) mirrors: Arc<[Option<Arc<dyn Mirror>>]>,
    pub(super) has_mirror: bool,
    pub(super) requests: Arc<Requests>,
    pub(super) reloads: Arc<Reloads>,
    pub(super) snapshots: Snapshots,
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

/// What one attempt tells the next.
#[derive(Default)]
pub(super) struct Memory {
    pub(super) has_progressed: bool,
    /// It ended well only so that the next can recover from a lost log, use another source, or take a
    /// snapshot that is owed.
    pub(super) has_sequel: bool,
    /// A position that the log no longer reaches, from which to recover by a snapshot.
    lost: Option<Position>,
}

pub(super) async fn attempt(
    parts: &Parts,
    shared: &Arc<Shared>,
    memory: &mut Memory,
) -> Result<()> {
    shared.enter(State::Standby);
    let Requests { store, cx, .. } = &*parts.requests;
    let mut lease = tokio::select! {
        biased;
        () = shared.stop_requested() => return Ok(()),
        lease = store.acquire(cx) => lease?,
    };
    shared.enter(State::Starting);
    let loaded = lease.load().await?;
    if let (None, Some(saved)) = (&loaded, shared.status().checkpoint()) {
        let problem =
            format!("the checkpoint at {} has vanished from the offset store", saved.summary());
        return Err(Error::fatal(problem)
            .with_hint("restore it, since a run without it skips to the log's head"));
    }
    shared.lag().durable.clone_from(&loaded);
    if let Some(Reload { source, transforms, answer }) =
        parts.reloads.take_if(|it| it.source.is_some())
    {
        if let Some((source, reader)) = source {
            *parts.source.lock().await = source;
            parts.requests.set_reader(reader);
        }
        *parts.transforms.lock().await = transforms;
        parts.reloads.answer_later(answer);
    }
    // A sink may ask for a snapshot before the source has started.
    parts
        .requests
        .set_source_names(loaded.iter().flat_map(|it| it.shapes.source_names()).collect());
    let versions =
        Versions::start(loaded.as_ref().map_or(0, |saved| saved.versions_end), SystemTime::now());
    let saved_position = loaded.as_ref().map(|saved| saved.position.clone());
    let is_lost = saved_position.is_some() && saved_position == memory.lost;
    let resume_from = saved_position.clone().filter(|_| !is_lost);
    if is_lost && !parts.is_ephemeral {
        parts.source.lock().await.remove(&parts.reloads.cx).await?;
    }

    let mut tasks = Tasks::new();
    let mut deliveries = queue::Sender::new(shared.sink_budget.clone());
    let (finished, on_finish) = oneshot::channel();
    let acks = Acks::default();
    let source_tenure = Tenure::unlimited();
    let tenures = (&**shared, lease.tenure(), &source_tenure);
    start_consumers(parts, tenures, &mut deliveries, &acks, on_finish, &mut tasks);

    let progress = acks.progress();
    let (confirm, durable) = watch::channel(None);
    let sink_saves = matches!(parts.consumers, Consumers::ExactlyOnce(_));
    let saver = Saver {
        lease,
        sink_saves,
        confirm,
        requests: parts.requests.clone(),
        shared: shared.clone(),
    }
    .run(acks);
    let mut saving = Tasks::new();
    saving.spawn(async { saver.await.map_err(Failure::Downstream) });

    let mut sourced = queue::Sender::new(Budget::new(parts.source_budget));
    let inbox = sourced.subscribe();
    let (awaited, mut confirming) = mpsc::channel(1);
    let context = SourceContext {
        resume_from: resume_from.clone(),
        until_caught_up: parts.until_caught_up,
        batch_bytes: parts.snapshots.limits.batch_bytes,
        is_ephemeral: parts.is_ephemeral,
        has_mirror: parts.has_mirror,
        is_first_run: saved_position.is_none(),
        may_evict: store.fences(),
        takes_snapshots: parts.snapshots.mode != SnapshotMode::Never,
        rereads: Default::default(),
        tenure: source_tenure,
        shared: shared.clone(),
        durable: DurablePositions { saved: durable.clone(), _awaited: awaited },
        out: sourced,
    };
    let (vetted, on_vetted) = oneshot::channel();
    let source_outcome = start_source(parts.source.clone(), context, on_vetted, &mut tasks);

    let mut dispatcher = Dispatcher::new(deliveries, versions, progress, shared.clone());
    dispatcher.lost = saved_position.clone().filter(|_| is_lost);
    dispatcher.rereader =
        Some(parts.requests.clone()).filter(|_| parts.snapshots.mode != SnapshotMode::Never);
    let (transforms, shared_by_feed) = (parts.transforms.clone(), shared.clone());
    let (snapshots, reloads, mirrors) =
        (parts.snapshots, parts.reloads.clone(), parts.mirrors.clone());
    let has_sinks = !matches!(parts.consumers, Consumers::Stream(_));
    let (reloading, mut on_reloading) = oneshot::channel();
    tasks.spawn(async move {
        let (shared, transforms) = (&shared_by_feed, &mut *transforms.lock().await);
        let (reloads, requests, shaped_for) = (&*reloads, &*reloads.requests, String::new());
        let each = &mut *reloads.views.each.lock().await;
        let views =
            Stage::new(each, reloads, snapshots.limits.batch_bytes, shared.warnings.clone());
        let mut feed = Feed {
            dispatcher,
            transforms,
            views,
            reloads,
            shaped_for,
            known_tables: Vec::new(),
            snapshots,
            requests,
            repairs: Default::default(),
            mirrors: &mirrors,
            has_sinks,
            shared,
        };
        let run = async {
            feed.views.open().await?;
            reloads.vet_first(feed.transforms, loaded.as_ref()).await?;
            let _ = vetted.send(());
            feed.run(inbox, loaded).await
        };
        let ending = tokio::select! {
            biased;
            () = shared.stop_requested() => return Ok(()),
            ending = run => ending.map_err(Failure::Upstream)?,
        };
        let outcome = match ending {
            Ending::Reloading => {
                let _ = reloading.send(());
                return Ok(());
            }
            Ending::CaughtUp => Ok(Ok(())),
            Ending::SourceEnded => source_outcome.await,
        };
        // With no outcome the source panicked, which its own task reports.
        if let Ok(outcome) = outcome {
            outcome.map_err(Failure::Upstream)?;
            let _ = finished.send(());
        }
        Ok(())
    });

    let started = Instant::now();
    let outcome = join(tasks, saving, shared).await;
    let _ = tokio::time::timeout(LAST_CONFIRMATION, confirming.recv()).await;
    memory.has_sequel = on_reloading.try_recv().is_ok();
    // A sink that delivers in the background may have asked for a snapshot as it closed.
    let may_owe = matches!(parts.consumers, Consumers::Sinks(_)) && !parts.is_ephemeral;
    if outcome.is_ok() && parts.until_caught_up && may_owe && !shared.is_stopping() {
        memory.has_sequel |=
            parts.requests.reader().is_some() && !store.requests(cx).await?.is_empty();
    }
    let confirmed = durable.borrow().clone();
    memory.has_progressed = confirmed.as_ref().is_some_and(|saved| {
        Some(saved) != saved_position.as_ref() || started.elapsed() >= HEALTHY_IDLE
    });
    match (outcome, confirmed.or(resume_from)) {
        (Err(error), Some(at))
            if error.is_lost_log() && parts.snapshots.mode == SnapshotMode::WhenNeeded =>
        {
            let status = shared.status();
            if memory.lost.is_some()
                && status.checkpoint().is_some_and(|it| it.snapshots.has_tables())
            {
                return Err(error
                    .context("the log was lost again during the recovery")
                    .with_hint("make the server keep more of its log"));
            }
            let cause = error.to_string();
            shared.warnings.announce(
                "log_lost",
                format_args!(
                    "starting at the head of the log, and reading every table again: {}",
                    cause.lines().next().unwrap_or_default()
                ),
            );
            (memory.lost, memory.has_sequel) = (Some(at), true);
            Ok(())
        }
        (outcome, _) => outcome,
    }
}

fn start_consumers(
    parts: &Parts,
    (shared, tenure, source_tenure): (&Shared, Option<Tenure>, &Tenure),
    deliveries: &mut queue::Sender<Delivery>,
    acks: &Acks,
    on_finish: oneshot::Receiver<()>,
    tasks: &mut Tasks,
) {
    let (sinks, stores_checkpoint) = match &parts.consumers {
        Consumers::Sinks(sinks) => (&sinks[..], false),
        Consumers::ExactlyOnce(sink) => (std::slice::from_ref(sink), true),
        Consumers::Stream(taps) => {
            // If the stream is gone, it has asked the pipeline to stop.
            let _ = taps.send(Tap::new(deliveries.subscribe(), acks.consumer(), on_finish));
            return;
        }
    };
    for (number, sink) in (1..).zip(sinks) {
        let flushes = if shared.is_bystander {
            metrics::Histogram::noop()
        } else {
            Meter::flushes(&shared.name, number)
        };
        let (sink, queue, acker) = (sink.clone(), deliveries.subscribe(), acks.consumer());
        let context = SinkContext {
            pipeline: shared.name.clone(),
            stores_checkpoint,
            takes_snapshots: parts.snapshots.mode != SnapshotMode::Never,
            until_caught_up: parts.until_caught_up,
            repeats_versions: parts.requests.reader().is_none(),
            failure: shared.sink_failure.clone(),
            requests: parts.requests.clone(),
            tenure: tenure.clone(),
            source_tenure: source_tenure.clone(),
            warnings: shared.warnings.clone(),
        };
        tasks.spawn(async move {
            let sink = &mut *sink.lock().await;
            worker::run(sink, &context, queue, &acker, flushes)
                .await
                .map_err(Failure::Downstream)?;
            sink.close().await.map_err(Failure::Upstream)
        });
    }
}

fn start_source(
    source: Arc<Mutex<Box<dyn Source>>>,
    context: SourceContext,
    on_vetted: oneshot::Receiver<()>,
    tasks: &mut Tasks,
) -> oneshot::Receiver<Result<()>> {
    let (report, outcome) = oneshot::channel();
    tasks.spawn(async move {
        let (Ok(()), mut source) = (on_vetted.await, source.lock().await) else { return Ok(()) };
        tokio::select! {
            () = context.out.abandoned() => {}
            outcome = source.run(&context) => drop(report.send(outcome)),
        }
        Ok(())
    });
    outcome
}
