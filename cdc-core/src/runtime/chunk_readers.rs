//! The tasks that read chunks, and their sessions.

use std::{
    collections::HashMap,
    sync::{self, Arc},
    task::{Context, Poll},
    time::Duration,
};

use tokio::{sync::mpsc, task::JoinSet, time::Instant};

use crate::{
    error::{Error, Result},
    model::TableName,
    snapshot::{Merge, read_chunk, read_whole},
    source::{ReadOrder, ReadRows, Scope, TableReader, TableSession},
    warnings::Warnings,
};

/// An open query holds up DDL, and everything that queues behind that.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

const FIRST_WARNING: Duration = Duration::from_secs(3);
const LATER_WARNINGS: Duration = Duration::from_secs(60);

type Session = Box<dyn TableSession>;

pub(super) struct ChunkReaders {
    reader: Arc<dyn TableReader>,
    warnings: Warnings,
    tasks: JoinSet<()>,
    busy: Vec<ChunkReader>,
    /// A read that has ended leaves its session here.
    idle: (sync::mpsc::Sender<Session>, sync::mpsc::Receiver<Session>),
    /// When to say that a table is still waiting.
    warn_at: HashMap<TableName, Instant>,
    rows_per_second: Option<u32>,
    /// When the rows so far will have been within that limit.
    free_at: Instant,
}

struct ChunkReader {
    id: String,
    task: tokio::task::AbortHandle,
    parts: mpsc::Receiver<ReadRows>,
    /// The rows that were counted against the limit before they were read.
    prepaid: usize,
    last_part: Instant,
}

impl ChunkReaders {
    pub(super) fn new(
        reader: Arc<dyn TableReader>,
        warnings: Warnings,
        rows_per_second: Option<u32>,
    ) -> Self {
        Self {
            reader,
            warnings,
            tasks: JoinSet::new(),
            busy: Vec::new(),
            idle: sync::mpsc::channel(),
            warn_at: HashMap::new(),
            rows_per_second,
            free_at: Instant::now(),
        }
    }

    pub(super) fn free_at(&self) -> Instant {
        self.free_at
    }

    pub(super) fn is_throttled(&self) -> bool {
        self.rows_per_second.is_some() && Instant::now() < self.free_at
    }

    fn time_for(&self, rows: usize) -> Duration {
        self.rows_per_second.map_or(Duration::ZERO, |rate| Duration::from_secs(rows as u64) / rate)
    }

    pub(super) fn start(&mut self, order: ReadOrder) {
        let prepaid = if let Scope::Range { limit, .. } = order.scope { limit } else { 0 };
        self.free_at = self.free_at.max(Instant::now()) + self.time_for(prepaid);
        let session = self.idle.1.try_recv().unwrap_or_else(|_| self.reader.clone().session());
        let (id, (out, parts)) = (order.id.clone(), mpsc::channel(1));
        let (warnings, idle) = (self.warnings.clone(), self.idle.0.clone());
        let idle = move |session| drop(idle.send(session));
        let task = match order.scope {
            Scope::Whole => self.tasks.spawn(read_whole(order, session, warnings, out, idle)),
            _ => self.tasks.spawn(read_chunk(order, session, warnings, out, idle)),
        };
        self.busy.push(ChunkReader { id, task, parts, prepaid, last_part: Instant::now() });
    }

    pub(super) fn note_wait(&mut self, table: TableName, reason: &str, is_first: bool) {
        let now = Instant::now();
        if is_first {
            self.warn_at.insert(table, now + FIRST_WARNING);
        } else if self.warn_at.get(&table).is_none_or(|at| *at <= now) {
            self.warnings.announce(
                "snapshot_waiting",
                format_args!("the snapshot of {table} waits: {reason}"),
            );
            self.warn_at.insert(table, now + LATER_WARNINGS);
        }
    }

    /// Ends the reads that the merge has given up, and the sessions that it has no use for.
    pub(super) fn tidy(&mut self, merge: &mut Merge) {
        for reader in self.busy.iter().filter(|reader| reader.last_part.elapsed() > LONGEST_WAIT) {
            merge.defer(&reader.id);
        }
        for reader in self.busy.extract_if(.., |reader| merge.wants(&reader.id).is_none()) {
            reader.task.abort();
        }
        while self.tasks.try_join_next().is_some() {}
        if merge.progress().is_empty() {
            self.warn_at.clear();
            for session in self.idle.1.try_iter() {
                self.tasks.spawn(session.close());
            }
        }
    }

    pub(super) fn poll_rows(
        &mut self,
        merge: &mut Merge,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(String, ReadRows)>> {
        if merge.is_passing() && self.is_throttled() {
            return Poll::Pending;
        }
        for index in 0..self.busy.len() {
            let ChunkReader { id, parts, prepaid, last_part, .. } = &mut self.busy[index];
            if merge.wants(id) != Some(true) {
                continue;
            }
            let Poll::Ready(part) = parts.poll_recv(cx) else { continue };
            let part = part.ok_or_else(|| Error::fatal("a table reader panicked"))?;
            *last_part = Instant::now();
            let (id, prepaid) = (id.clone(), *prepaid);
            self.free_at = match part.rows.checked_sub(prepaid) {
                Some(more) => self.free_at.max(Instant::now()) + self.time_for(more),
                None => self.free_at - self.time_for(prepaid - part.rows),
            };
            if part.is_last() {
                self.busy.remove(index);
            }
            return Poll::Ready(Ok((id, part)));
        }
        Poll::Pending
    }

    /// Waits for the sessions to disconnect.
    pub(super) async fn close(&mut self) {
        while self.tasks.join_next().await.is_some() {}
    }
}
