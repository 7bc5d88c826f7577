//! The tasks that read chunks, and their sessions.

use std::{
    collections::HashMap,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use tokio::{sync::mpsc, task::JoinSet, time::Instant};

use crate::{
    Chunk, Error, Result, Scope, TableReader, TableSession, Warnings,
    snapshot::{Arrival, Merge, Name, Order, Report, read_whole},
};

/// An open query holds up DDL, and everything that queues behind that.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

const FIRST_WARNING: Duration = Duration::from_secs(3);
const LATER_WARNINGS: Duration = Duration::from_secs(60);

pub(super) struct Lanes {
    reader: Arc<dyn TableReader>,
    warnings: Warnings,
    tasks: JoinSet<()>,
    busy: Vec<Lane>,
    idle: Vec<Box<dyn TableSession>>,
    /// When to say that a table is still waiting.
    warn_at: HashMap<Name, Instant>,
    rows_per_second: Option<u32>,
    /// When the rows so far will have been within that limit.
    pub(super) free_at: Instant,
}

struct Lane {
    id: String,
    task: tokio::task::AbortHandle,
    parts: mpsc::Receiver<Report>,
    /// The rows that were counted against the limit before they were read.
    prepaid: usize,
    last_part: Instant,
}

impl Lanes {
    pub(super) fn new(
        reader: Arc<dyn TableReader>,
        warnings: Warnings,
        rows_per_second: Option<u32>,
    ) -> Self {
        let (tasks, busy, idle, warn_at) = Default::default();
        Self {
            reader,
            warnings,
            tasks,
            busy,
            idle,
            warn_at,
            rows_per_second,
            free_at: Instant::now(),
        }
    }

    pub(super) fn is_throttled(&self) -> bool {
        self.rows_per_second.is_some() && Instant::now() < self.free_at
    }

    fn time_for(&self, rows: usize) -> Duration {
        self.rows_per_second.map_or(Duration::ZERO, |rate| Duration::from_secs(rows as u64) / rate)
    }

    pub(super) fn start(&mut self, order: Order) {
        let prepaid = if let Scope::Range { limit, .. } = order.scope { limit } else { 0 };
        self.free_at = self.free_at.max(Instant::now()) + self.time_for(prepaid);
        let session = self.idle.pop().unwrap_or_else(|| self.reader.clone().session());
        let (id, (out, parts)) = (order.id.clone(), mpsc::channel(1));
        let warnings = self.warnings.clone();
        let task = match order.scope {
            Scope::Whole => self.tasks.spawn(read_whole(order, session, warnings, out)),
            _ => self.tasks.spawn(Chunk::read(order, session, warnings, out)),
        };
        self.busy.push(Lane { id, task, parts, prepaid, last_part: Instant::now() });
    }

    pub(super) fn note_wait(&mut self, table: Name, reason: &str, is_first: bool) {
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
        for lane in self.busy.iter().filter(|lane| lane.last_part.elapsed() > LONGEST_WAIT) {
            merge.defer(&lane.id);
        }
        for lane in self.busy.extract_if(.., |lane| merge.wants(&lane.id).is_none()) {
            lane.task.abort();
        }
        while self.tasks.try_join_next().is_some() {}
        if merge.progress().is_empty() {
            self.warn_at.clear();
            for session in self.idle.drain(..) {
                self.tasks.spawn(session.close());
            }
        }
    }

    pub(super) fn poll_arrival(
        &mut self,
        merge: &mut Merge,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(String, Arrival)>> {
        if merge.is_passing() && self.is_throttled() {
            return Poll::Pending;
        }
        for index in 0..self.busy.len() {
            let Lane { id, parts, prepaid, last_part, .. } = &mut self.busy[index];
            if merge.wants(id) != Some(true) {
                continue;
            }
            let Poll::Ready(part) = parts.poll_recv(cx) else { continue };
            let (part, session) = part.ok_or_else(|| Error::fatal("a table reader panicked"))?;
            *last_part = Instant::now();
            let (id, prepaid) = (id.clone(), *prepaid);
            self.free_at = match part.rows.checked_sub(prepaid) {
                Some(more) => self.free_at.max(Instant::now()) + self.time_for(more),
                None => self.free_at - self.time_for(prepaid - part.rows),
            };
            self.idle.extend(session);
            if part.is_last() {
                self.busy.remove(index);
            }
            return Poll::Ready(Ok((id, part)));
        }
        Poll::Pending
    }

    /// Lets the sessions say goodbye.
    pub(super) async fn finish(mut self) {
        while self.tasks.join_next().await.is_some() {}
    }
}
