//! Starts the tasks of one attempt, and joins each stage to the next.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::{
    delivery::Delivery,
    dispatcher::Dispatcher,
    feed::{FeedEnd, run_feed},
    monitor::PipelineMetrics,
    parts::Parts,
    resume::Resume,
    router::Router,
    saver::Acks,
    schema_tracker::SchemaTracker,
    shared::Shared,
    stream_receiver::{StreamMode, StreamReceiver},
    tasks::{Failure, Tasks},
    view_stage::ViewStage,
    worker::run_worker,
};
use crate::{
    error::Result,
    offsets::LeaseDeadline,
    queue::{MemoryBudget, QueueReceiver, QueueSender},
    sink::SinkContext,
    snapshot::SnapshotMode,
    source::{DurablePositions, SourceContext, SourceMessage},
};

pub(super) struct Stages {
    pub(super) parts: Arc<Parts>,
    pub(super) shared: Arc<Shared>,
    pub(super) lowest_version: u64,
    pub(super) resume: Arc<Resume>,
    pub(super) source_deadline: LeaseDeadline,
    pub(super) tasks: Tasks,
}

/// The feed's end of the source's task.
pub(super) struct SourceTask {
    /// The source waits for it, so that it creates nothing on its server for settings that are refused.
    start: oneshot::Sender<()>,
    log: QueueReceiver<SourceMessage>,
    outcome: oneshot::Receiver<Result<()>>,
}

impl Stages {
    /// Returns their queue, and what tells a stream that the pipeline has ended for good.
    pub(super) fn start_sinks(
        &mut self,
        acks: &Acks,
        lease: Option<LeaseDeadline>,
    ) -> (QueueSender<Delivery>, oneshot::Sender<()>) {
        let mut deliveries = QueueSender::new(self.shared.sink_budget.clone());
        let (finished, on_finish) = oneshot::channel();
        if let Some((stream, mode)) = &self.parts.stream {
            // If the stream is gone, it has asked the pipeline to stop.
            let _ = stream.send(StreamReceiver::new(
                deliveries.subscribe(),
                acks.consumer(),
                on_finish,
                *mode,
            ));
        }
        let deadlines: Vec<_> = lease.into_iter().chain([self.source_deadline.clone()]).collect();
        let contexts: Vec<_> =
            (0..self.parts.sinks.len()).map(|it| self.sink_context(it, &deadlines)).collect();
        for group in contexts.chunks(if self.parts.is_exactly_once { contexts.len() } else { 1 }) {
            let (parts, shared, group) = (self.parts.clone(), self.shared.clone(), group.to_vec());
            let (queue, acker) = (deliveries.subscribe(), acks.consumer());
            self.tasks.spawn(async move { run_worker(&parts, &shared, group, queue, acker).await });
        }
        (deliveries, finished)
    }

    fn sink_context(&self, index: usize, deadlines: &[LeaseDeadline]) -> SinkContext {
        let Self { parts, shared, .. } = self;
        let is_known = !self.resume.added_sinks.contains(&index);
        shared.sinks.downtimes()[index] = match is_known {
            true => self.resume.downtimes_for(shared.sinks.name(index)),
            false => Vec::new(),
        };
        SinkContext {
            pipeline: shared.name.clone(),
            source_id: self.resume.source_id.clone(),
            index,
            roster: shared.sinks.clone(),
            stores_checkpoint: parts.is_exactly_once && index + 1 == parts.sinks.len(),
            takes_snapshots: parts.snapshots.mode != SnapshotMode::Never,
            until_caught_up: parts.until_caught_up,
            repeats_versions: parts.reloads.requests.reader().is_none(),
            holds: shared.holds.clone(),
            resumed: self.resume.saved.clone().filter(|_| is_known).map(Arc::new),
            version_floor: shared.version_floor.clone(),
            lowest_version: self.lowest_version,
            saved_backlogs: self.resume.backlogs_for(shared.sinks.name(index)).into(),
            failure: shared.sink_failure.clone(),
            requests: parts.reloads.requests.clone(),
            deadlines: deadlines.into(),
            flush_times: match shared.is_monitored {
                true => PipelineMetrics::flush_times(&shared.name, shared.sinks.name(index)),
                false => metrics::Histogram::noop(),
            },
            warnings: shared.warnings.clone(),
        }
    }

    pub(super) fn start_source(&mut self, durable: DurablePositions) -> SourceTask {
        let (parts, shared) = (self.parts.clone(), &self.shared);
        let mut out = QueueSender::new(MemoryBudget::new(parts.source_budget));
        let log = out.subscribe();
        let cx = SourceContext {
            pipeline: shared.name.clone(),
            source_id: self.resume.source_id.clone(),
            resume_from: self.resume.checkpoint().map(|it| it.position.clone()),
            until_caught_up: parts.until_caught_up,
            batch_bytes: parts.snapshots.limits.batch_bytes,
            wants_every_position: parts
                .stream
                .as_ref()
                .is_some_and(|it| it.1 != StreamMode::Batches),
            is_ephemeral: parts.is_ephemeral(),
            has_mirror: parts.has_mirror,
            is_first_run: self.resume.saved.is_none(),
            may_evict: parts.reloads.requests.store.fences(),
            takes_snapshots: parts.snapshots.mode != SnapshotMode::Never,
            rereads: Default::default(),
            deadline: self.source_deadline.clone(),
            warnings: shared.warnings.clone(),
            status: shared.clone(),
            durable,
            out,
        };
        let (start, on_start) = oneshot::channel();
        let (report, outcome) = oneshot::channel();
        self.tasks.spawn(async move {
            let (Ok(()), mut source) = (on_start.await, parts.source.lock().await) else {
                return Ok(());
            };
            tokio::select! {
                () = cx.out.abandoned() => {}
                outcome = source.run(&cx) => drop(report.send(outcome)),
            }
            Ok(())
        });
        SourceTask { start, log, outcome }
    }

    /// Returns what says that the attempt has ended for the sake of another source.
    pub(super) fn start_feed(
        &mut self,
        source: SourceTask,
        dispatcher: Dispatcher,
        finished: oneshot::Sender<()>,
    ) -> oneshot::Receiver<()> {
        let (parts, shared, resume) =
            (self.parts.clone(), self.shared.clone(), self.resume.clone());
        let (reloading, on_reloading) = oneshot::channel();
        self.tasks.spawn(async move {
            let SourceTask { start, log, outcome } = source;
            let (reloads, warnings) = (&*parts.reloads, &shared.warnings);
            let routes = &mut *parts.routes.lock().await;
            let each = &mut *reloads.views.each.lock().await;
            let mut views =
                ViewStage::new(each, reloads, parts.snapshots.limits.batch_bytes, warnings.clone());
            // A stream sees the end of its queue when this is dropped, and must by then know why.
            let mut dispatcher = dispatcher;
            let run = async {
                views.open().await?;
                reloads.validate_once(routes, resume.saved.as_ref()).await?;
                let _ = start.send(());
                let schemas = SchemaTracker::new(reloads, warnings.clone(), &resume);
                let router = Router::new(routes, (reloads, &shared), schemas, &mut dispatcher);
                run_feed(log, views, router, (&parts, &shared), &resume).await
            };
            let end = tokio::select! {
                biased;
                () = shared.stop_requested() => return Ok(()),
                end = run => end.map_err(Failure::Upstream)?,
            };
            let outcome = match end {
                FeedEnd::Reloading => {
                    let _ = reloading.send(());
                    return Ok(());
                }
                FeedEnd::CaughtUp => Ok(Ok(())),
                FeedEnd::SourceEnded => outcome.await,
            };
            // With no outcome the source panicked, which its own task reports.
            if let Ok(outcome) = outcome {
                outcome.map_err(Failure::Upstream)?;
                let _ = finished.send(());
            }
            Ok(())
        });
        on_reloading
    }
}
