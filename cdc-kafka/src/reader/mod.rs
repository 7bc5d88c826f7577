//! The thread that polls the consumer, and makes batches of its messages.
//!
//! Nothing is lost because a partition's offset is committed only as part of a position that the
//! pipeline has called durable. Whoever reads it next starts there, with the same versions.

mod continuity;
mod holding;
mod membership;
mod reshaping;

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
    barriers::Held,
    cursor::{self, Mark, Marks, Partition},
    decoding::{Decoded, Decoding, Stamp, headers},
    group::Group,
    shapes::Shapes,
    source::Start,
    topics::{Filter, Topics},
    watchdog,
};

/// How often it looks at anything but messages.
const TICK: Duration = Duration::from_millis(50);
/// How often the sinks are made to flush while a partition waits for them.
const HURRY_INTERVAL: Duration = Duration::from_millis(250);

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
    /// It is kept only for a mirror's sake.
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
    shapes: Shapes,
    /// It has the shapes as its schemas, unless they have changed since.
    with_shapes: Option<Position>,
    is_started: bool,
    decoding: Decoding,
    out: mpsc::Sender<Report>,
    durable: DurablePositions,
    builder: BatchBuilder,
    topics: Topics,
    /// Each topic that the group has read, with the id and the partitions that it had then.
    first_seen: Topics,
    refreshed_at: Instant,
    /// How far each partition that it has ever had has been put in a batch.
    marks: Marks,
    has_news: bool,
    /// The latest that are durable, and the latest that it knows the group to have.
    saved: Marks,
    committed: Marks,
    next_commit: Instant,
    next_hurry: Instant,
    assigned: BTreeSet<Partition>,
    held: BTreeMap<Partition, Held>,
    /// By topic. Every row that was spread over fewer partitions than this is durable.
    settled: BTreeMap<Arc<str>, i32>,
    /// Where each partition ended at the start, for a run that ends there.
    goal: Option<Marks>,
}

impl Reader {
    pub(crate) fn new(
        settings: Settings,
        group: Group,
        backup: Backup,
        shapes: Shapes,
        decoding: Decoding,
        out: mpsc::Sender<Report>,
        durable: DurablePositions,
    ) -> Self {
        let (builder, topics, committed, assigned, held) = Default::default();
        let (saved, first_seen) = settings.saved.clone();
        let now = Instant::now();
        Self {
            settings,
            group: group.into(),
            backup,
            next_backup: now,
            loaded_at: now,
            shapes,
            with_shapes: None,
            settled: BTreeMap::new(),
            is_started: false,
            decoding,
            out,
            durable,
            builder,
            topics,
            first_seen,
            refreshed_at: now,
            marks: saved.clone(),
            has_news: true,
            saved,
            committed,
            next_commit: now,
            next_hurry: now,
            assigned,
            held,
            goal: None,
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
            match group.consumer.poll(if self.has_news { Duration::ZERO } else { TICK }) {
                Some(Ok(message)) => {
                    self.take(&message)?;
                    if self.builder.bytes() >= self.settings.batch_bytes {
                        self.send()?;
                    }
                }
                Some(Err(error)) => self.judge(error)?,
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
            let is_free = self.assigned.contains(&partition) && !self.held.contains_key(&partition);
            let mark =
                self.marks.get_mut(&partition).filter(|it| is_free && it.offset < position.offset);
            if let Some(mark) = mark {
                (mark.offset, self.has_news) = (position.offset, true);
            }
        }
        self.send()?;
        self.await_save(Duration::ZERO)?;
        if self.held.values().any(Held::is_complete) && self.next_hurry <= Instant::now() {
            self.hurry()?;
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
        let stamp = headers.as_deref().map_err(Error::clone).and_then(Stamp::read);
        if let Ok(stamp) = &stamp
            && self.hold_row(&partition, message, stamp)?
        {
            return Ok(());
        }
        let (mut version, mut decoded) = (None, Decoded::default());
        let read = || {
            let mut stamp = stamp?;
            version = stamp.version;
            if stamp.barrier.is_none() {
                let labels = (headers.as_deref().unwrap_or_default(), &stamp);
                decoded =
                    self.decoding.decode(message, labels, has_whole_table, &mut self.builder)?;
                if !decoded.has_schema_change {
                    return Ok(None);
                }
            }
            Ok(Some(stamp.barrier.take()))
        };
        match read() {
            Ok(None) => {
                if version.is_none() {
                    self.check_foreign(&partition, &decoded)
                        .inspect_err(|_| self.builder.rollback())?;
                }
                self.check_shapes(&partition, message.offset(), version, &decoded)
                    .inspect_err(|_| self.builder.rollback())?;
                // A message with no events has begun no transaction.
                _ = self.builder.commit();
            }
            Ok(Some(barrier)) => {
                self.builder.rollback();
                return self.hold(partition, message, barrier, version);
            }
            Err(error) => {
                self.builder.rollback();
                self.decoding.set_aside(message, error)?;
            }
        }
        if self.held.remove(&partition).is_some_and(|held| held.is_complete()) {
            return Err(Error::transient("a partition that was paused went on"));
        }
        let progress = version.map_or(0, cursor::after);
        self.advance(partition, Mark { offset: message.offset() + 1, progress });
        Ok(())
    }

    fn advance(&mut self, partition: Partition, mark: Mark) {
        self.marks.insert(partition, mark);
        self.has_news = true;
    }

    fn send(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.has_news) {
            return Ok(());
        }
        let position = self.position()?;
        self.report(position)
    }

    /// Has the sinks flush now, since one that writes files may otherwise wait for minutes.
    fn hurry(&mut self) -> Result<()> {
        if self.saved == self.marks {
            return Ok(());
        }
        (self.has_news, self.next_hurry) = (false, Instant::now() + HURRY_INTERVAL);
        let position = self.position()?;
        self.report(position.awaited())
    }

    fn position(&mut self) -> Result<Position> {
        let earlier = self.save_shapes()?;
        cursor::position(&self.settings.group, &self.marks, &self.first_seen, &earlier)
    }

    fn report(&mut self, position: Position) -> Result<()> {
        self.out
            .blocking_send(Report::Read(self.builder.finish(), position))
            .map_err(|_| stopping())
    }

    /// librdkafka itself gets over the troubles of one connection.
    fn judge(&mut self, error: KafkaError) -> Result<()> {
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
