//! The thread that polls the consumer, and makes batches of its messages.
//!
//! Nothing is lost because a partition's offset is committed only as part of a position that the
//! pipeline has called durable. Whoever reads it next starts there, with the same versions.

mod barrier_waits;
mod continuity;
mod layout_checks;
mod membership;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use cdc_core::{
    Batch, BatchBuilder, Error, Position, Result, offsets::LeaseDeadline, source::DurablePositions,
};
use rdkafka::{
    Message,
    error::{KafkaError, RDKafkaErrorCode},
    message::BorrowedMessage,
};
use tokio::sync::mpsc;

use crate::{
    backup::Backup,
    barriers::BarrierWait,
    cursor::{self, Mark, Marks, Partition},
    decoding::{Decoded, Decoding, SinkHeaders, headers},
    group::Group,
    layouts::LayoutTracker,
    source::Start,
    topics::{Filter, Topics},
    watchdog,
};

/// How often the reader does its work other than reading messages.
const TICK: Duration = Duration::from_millis(50);
/// How often the sinks are made to flush while a partition waits for them.
const FLUSH_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Settings {
    pub(crate) group: String,
    pub(crate) filter: Filter,
    pub(crate) start: Start,
    pub(crate) batch_bytes: usize,
    pub(crate) until_caught_up: bool,
    pub(crate) is_partitioned_by_table: bool,
    pub(crate) has_offset_store: bool,
    /// The pipeline's checkpoint, which an exactly-once sink has ahead of the group's offsets.
    pub(crate) saved: (Marks, Topics),
    /// Only a pipeline with a mirror has one. See [`crate::watchdog`].
    pub(crate) deadline: Option<LeaseDeadline>,
}

/// A batch and where it ends, or the source's outcome.
pub(crate) enum Report {
    Read(Batch, Position),
    Ended(Result<()>),
}

pub(crate) struct Reader {
    settings: Settings,
    group: Arc<Group>,
    backup: Backup,
    next_backup: Instant,
    loaded_at: Instant,
    layouts: LayoutTracker,
    /// A cached position with the layouts as its schemas. `None` after they change.
    with_layouts: Option<Position>,
    is_started: bool,
    decoding: Decoding,
    out: mpsc::Sender<Report>,
    durable: DurablePositions,
    builder: BatchBuilder,
    topics: Topics,
    /// Each topic that the group has read, with the id and the partitions that it had then.
    first_seen: Topics,
    refreshed_at: Instant,
    /// How far each partition has been read into batches, including those since revoked.
    marks: Marks,
    has_progress: bool,
    /// How far the sinks have made each partition durable.
    saved: Marks,
    /// The group's committed offsets, as last seen.
    committed: Marks,
    next_commit: Instant,
    /// How many commits in a row have failed.
    commit_failures: u32,
    next_flush: Instant,
    assigned: BTreeSet<Partition>,
    waiting: BTreeMap<Partition, BarrierWait>,
    /// By topic. Every row that was spread over fewer partitions than this is durable.
    settled: BTreeMap<Arc<str>, i32>,
    /// Where each partition ended at the start, for a run that ends there.
    catch_up_ends: Option<Marks>,
}

impl Reader {
    pub(crate) fn new(
        settings: Settings,
        group: Group,
        backup: Backup,
        layouts: LayoutTracker,
        decoding: Decoding,
        out: mpsc::Sender<Report>,
        durable: DurablePositions,
    ) -> Self {
        let (saved, first_seen) = settings.saved.clone();
        let now = Instant::now();
        Self {
            settings,
            group: group.into(),
            backup,
            next_backup: now,
            loaded_at: now,
            layouts,
            with_layouts: None,
            settled: BTreeMap::new(),
            is_started: false,
            decoding,
            out,
            durable,
            builder: BatchBuilder::new(),
            topics: Topics::new(),
            first_seen,
            refreshed_at: now,
            marks: saved.clone(),
            has_progress: true,
            saved,
            committed: Marks::new(),
            next_commit: now,
            commit_failures: 0,
            next_flush: now,
            assigned: BTreeSet::new(),
            waiting: BTreeMap::new(),
            catch_up_ends: None,
        }
    }

    /// It outlives the source's `run`, to commit what the sinks make durable as they stop.
    pub(crate) fn run(mut self) {
        let (group, deadline) = (self.group.clone(), self.settings.deadline.clone());
        std::thread::scope(|scope| {
            let (_running, stop) = std::sync::mpsc::channel();
            if let Some(deadline) = deadline {
                scope.spawn(move || watchdog::watch(&group, &deadline, stop));
            } else {
                drop(group);
            }
            self.read();
        });
        // The pipeline waits for `durable` to go, and so for the group to be left.
        drop(self.group);
    }

    fn read(&mut self) {
        let outcome = self.start().and_then(|()| self.follow());
        if self.is_started {
            let _ = self.send();
        }
        let _ = self.out.blocking_send(Report::Ended(outcome));
        while self.await_save(TICK).is_ok() {}
        self.next_commit = Instant::now();
        let _ = self.commit();
        if self.is_started {
            self.back_up_commits();
        }
    }

    fn follow(&mut self) -> Result<()> {
        let (group, mut next_tick) = (self.group.clone(), Instant::now());
        loop {
            if next_tick <= Instant::now() {
                if self.tick()? {
                    return Ok(());
                }
                next_tick = Instant::now() + TICK;
            }
            match group.consumer.poll(if self.has_progress { Duration::ZERO } else { TICK }) {
                Some(Ok(message)) => {
                    self.take(&message)?;
                    if self.builder.bytes() >= self.settings.batch_bytes {
                        self.send()?;
                    }
                }
                Some(Err(error)) => self.handle_poll_error(error)?,
                None => {
                    self.send()?;
                    while let Some(rebalance) = group.next_rebalance() {
                        self.rebalance(rebalance)?;
                    }
                }
            }
        }
    }

    /// Returns whether it has caught up, if it is to end then.
    fn tick(&mut self) -> Result<bool> {
        if self.out.is_closed() {
            return Err(stopping());
        }
        for (partition, position) in self.group.positions()? {
            let is_free =
                self.assigned.contains(&partition) && !self.waiting.contains_key(&partition);
            let mark =
                self.marks.get_mut(&partition).filter(|it| is_free && it.offset < position.offset);
            if let Some(mark) = mark {
                (mark.offset, self.has_progress) = (position.offset, true);
            }
        }
        self.send()?;
        self.await_save(Duration::ZERO)?;
        if self.waiting.values().any(BarrierWait::is_complete) && self.next_flush <= Instant::now()
        {
            self.request_flush()?;
        }
        self.commit()?;
        if self.next_backup <= Instant::now() {
            self.back_up_commits();
        }
        if self.refreshed_at.elapsed() >= self.group.refresh_interval {
            self.refresh()?;
        }
        self.release()?;
        let is_caught_up = self.is_caught_up()?;
        if is_caught_up {
            // What it read since the last look may have been a new topic of the same name.
            self.refresh()?;
        }
        Ok(is_caught_up)
    }

    fn take(&mut self, message: &BorrowedMessage<'_>) -> Result<()> {
        let topic = self.topics.get_key_value(message.topic());
        let has_whole_table = self.settings.is_partitioned_by_table
            || topic.is_some_and(|(_, topic)| topic.partitions == 1) && message.partition() == 0;
        let topic = topic.map_or_else(|| message.topic().into(), |(name, _)| name.clone());
        let partition = (topic, message.partition());
        let headers = headers(message);
        let sink_headers = headers.as_deref().map_err(Error::clone).and_then(SinkHeaders::read);
        if let Ok(sink_headers) = &sink_headers
            && self.wait_at_row(&partition, message, sink_headers)?
        {
            return Ok(());
        }
        let (mut version, mut decoded) = (None, Decoded::default());
        let read = || {
            let mut sink_headers = sink_headers?;
            version = sink_headers.version;
            if sink_headers.barrier.is_none() {
                let labels = (headers.as_deref().unwrap_or_default(), &sink_headers);
                decoded =
                    self.decoding.decode(message, labels, has_whole_table, &mut self.builder)?;
                if !decoded.has_schema_change {
                    return Ok(None);
                }
            }
            Ok(Some(sink_headers.barrier.take()))
        };
        match read() {
            Ok(None) => {
                if version.is_none() {
                    self.check_foreign(&partition, &decoded)
                        .inspect_err(|_| self.builder.rollback())?;
                }
                self.check_layouts(&partition, message.offset(), version, &decoded)
                    .inspect_err(|_| self.builder.rollback())?;
                // A message with no events has begun no transaction.
                _ = self.builder.commit();
            }
            Ok(Some(barrier)) => {
                self.builder.rollback();
                return self.wait_at_barrier(partition, message, barrier, version);
            }
            Err(error) => {
                self.builder.rollback();
                self.decoding.send_to_dead_letters(message, error)?;
            }
        }
        if self.waiting.remove(&partition).is_some_and(|waiting| waiting.is_complete()) {
            return Err(Error::transient("a partition that was paused went on"));
        }
        let progress = version.map_or(0, cursor::after);
        self.advance(partition, Mark { offset: message.offset() + 1, progress });
        Ok(())
    }

    fn advance(&mut self, partition: Partition, mark: Mark) {
        self.marks.insert(partition, mark);
        self.has_progress = true;
    }

    fn send(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.has_progress) {
            return Ok(());
        }
        let position = self.position()?;
        self.report(position)
    }

    /// Has the sinks flush now, since one that writes files may otherwise wait for minutes.
    fn request_flush(&mut self) -> Result<()> {
        if self.saved == self.marks {
            return Ok(());
        }
        (self.has_progress, self.next_flush) = (false, Instant::now() + FLUSH_INTERVAL);
        let position = self.position()?;
        self.report(position.awaited())
    }

    fn position(&mut self) -> Result<Position> {
        let earlier = self.save_layouts()?;
        cursor::position(&self.settings.group, &self.marks, &self.first_seen, &earlier)
    }

    fn report(&mut self, position: Position) -> Result<()> {
        self.out
            .blocking_send(Report::Read(self.builder.finish(), position))
            .map_err(|_| stopping())
    }

    /// Ignores the errors that librdkafka recovers from by itself.
    fn handle_poll_error(&mut self, error: KafkaError) -> Result<()> {
        use RDKafkaErrorCode::*;
        match error {
            KafkaError::MessageConsumption(AutoOffsetReset) => {
                self.refresh()?;
                Err(self.lost_messages())
            }
            KafkaError::MessageConsumption(
                BrokerTransportFailure
                | Resolve
                | OperationTimedOut
                | PollExceeded
                | UnknownTopicOrPartition
                | UnknownPartition,
            ) => Ok(()),
            _ => Err(self.group.explain(error)),
        }
    }
}

fn stopping() -> Error {
    Error::transient("the pipeline is stopping")
}
