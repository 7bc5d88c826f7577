//! A view's way to the server and to the sinks.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::dispatcher::Dispatcher;
use crate::{
    Answer, BatchBuilder, Change, Column, Error, ErrorKind, Op, Place, Position, Result, RowWriter,
    SqlSession, TableReader, TableSchema, Transaction, Transform, Value, Warnings,
};

/// After so many attempts in a row, a transient error is the pipeline's.
const MOST_ATTEMPTS: u32 = 5;
const PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const LONG_WAIT: Duration = Duration::from_secs(3);

/// What lasts from one batch to the next.
pub(super) struct Querier {
    reader: Arc<dyn TableReader>,
    session: Option<Box<dyn SqlSession>>,
    batch_bytes: usize,
    pub(super) warnings: Warnings,
    /// A replay may read other values, so it must not repeat an id. This starts above every earlier
    /// run's.
    pub(super) sequence: u64,
}

impl Querier {
    pub(super) fn new(
        reader: Arc<dyn TableReader>,
        batch_bytes: usize,
        warnings: Warnings,
    ) -> Self {
        Self { reader, session: None, batch_bytes, warnings, sequence: 0 }
    }

    pub(super) fn next_place(&mut self) -> Place {
        self.sequence += 1;
        Place::new(self.sequence)
    }

    fn session(&mut self) -> Result<&mut dyn SqlSession> {
        self.session = self.session.take().or_else(|| self.reader.clone().sql_session(true));
        Ok(&mut **self
            .session
            .as_mut()
            .ok_or_else(|| Error::fatal("the source takes no queries"))?)
    }

    pub(super) async fn close(&mut self) {
        if let Some(session) = self.session.take() {
            session.close().await;
        }
    }
}

/// Where a [`View`](crate::View) reads its rows, and where it sends them.
pub struct ViewOutput<'a> {
    pub(super) schema: &'a Arc<TableSchema>,
    pub(super) transaction: Transaction<'a>,
    pub(super) at: &'a Position,
    /// Those that are not yet known to show.
    pub(super) unseen: &'a [Change<'a>],
    pub(super) querier: &'a mut Querier,
    pub(super) builder: &'a mut BatchBuilder,
    pub(super) has_rows: &'a mut bool,
    pub(super) dispatcher: &'a mut Dispatcher,
    pub(super) transforms: &'a mut [Box<dyn Transform>],
    /// An error came from further on, and is not the view's.
    pub(super) is_refused: bool,
}

impl ViewOutput<'_> {
    /// Runs a SELECT that sees the changes being applied, and perhaps later ones. Returns `None` if
    /// the answer is over `most_bytes`.
    pub async fn query(&mut self, sql: &str, most_bytes: usize) -> Result<Option<Answer>> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            match self.try_query(sql, most_bytes).await {
                Err(error) if error.kind() == ErrorKind::Transient && attempts < MOST_ATTEMPTS => {
                    self.querier.session = None;
                    sleep(PAUSE * attempts).await;
                }
                outcome => return outcome.inspect_err(|_| self.querier.session = None),
            }
        }
    }

    async fn try_query(&mut self, sql: &str, most_bytes: usize) -> Result<Option<Answer>> {
        let started = Instant::now();
        while !self.unseen.is_empty()
            && let Some(reason) = self.querier.session()?.awaited(self.at, self.unseen, &[]).await?
        {
            if started.elapsed() >= LONG_WAIT {
                let view = self.schema.full_name();
                self.querier.warnings.raise("view_waiting", format_args!("{view} waits: {reason}"));
            }
            sleep((started.elapsed() / 4).min(LONGEST_PAUSE)).await;
        }
        self.unseen = &[];
        self.querier.session()?.query(sql, most_bytes).await
    }

    /// SQL for a value of this column.
    pub fn literal(&mut self, column: &Column, value: Value<'_>) -> Result<String> {
        self.querier.session()?.literal(column, value).ok_or_else(|| {
            let (name, kind) = (column.name(), column.source_type());
            Error::fatal(format!("rows cannot be looked up by {name}, which is of the type {kind}"))
        })
    }

    /// Sends a change of the view, for which `write` pushes a value for every column. An update has
    /// no old row. It waits while the pipeline is full.
    pub async fn send(
        &mut self,
        op: Op,
        write: impl FnOnce(&mut RowWriter<'_>) -> Result<()>,
    ) -> Result<()> {
        self.builder.join(self.transaction)?;
        self.builder.change(self.schema, op, self.querier.next_place(), write)?;
        *self.has_rows = true;
        if self.builder.bytes() < self.querier.batch_bytes {
            return Ok(());
        }
        let unchanged = (self.dispatcher.snapshots.clone(), self.dispatcher.shapes.clone());
        let outcome =
            self.dispatcher.pass(self.builder.finish(), None, unchanged, self.transforms).await;
        outcome.inspect_err(|_| self.is_refused = true)
    }
}
