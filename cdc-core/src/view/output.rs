//! A view's way to the server and to the sinks.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{
    checkpoint::Position,
    error::{Error, ErrorKind, Result},
    model::{
        BatchBuilder, Change, Column, Downstream, Op, Place, RowWriter, TableSchema, Transaction,
        Value,
    },
    retry::Backoff,
    source::{QueryResult, SqlSession, TableReader},
    warnings::Warnings,
};

/// After so many attempts in a row, a transient error is the pipeline's.
const MOST_ATTEMPTS: u32 = 5;
const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(250));
const POLL: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(250));
const LONG_WAIT: Duration = Duration::from_secs(3);

/// What lasts from one batch to the next.
pub(crate) struct ViewQueries {
    reader: Arc<dyn TableReader>,
    session: Option<Box<dyn SqlSession>>,
    batch_bytes: usize,
    pub(crate) warnings: Warnings,
    /// A replay may read other values, so it must not repeat an id. This starts above every earlier
    /// run's.
    pub(crate) sequence: u64,
}

impl ViewQueries {
    pub(crate) fn new(
        reader: Arc<dyn TableReader>,
        batch_bytes: usize,
        warnings: Warnings,
    ) -> Self {
        Self { reader, session: None, batch_bytes, warnings, sequence: 0 }
    }

    pub(crate) fn next_place(&mut self) -> Place {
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

    pub(crate) async fn close(&mut self) {
        if let Some(session) = self.session.take() {
            session.close().await;
        }
    }
}

/// Where a [`View`](crate::View) reads its rows, and where it sends them.
pub struct ViewOutput<'a> {
    pub(crate) schema: &'a Arc<TableSchema>,
    pub(crate) transaction: Transaction<'a>,
    pub(crate) at: &'a Position,
    /// The changes that a query may not see yet.
    pub(crate) unseen: &'a [Change<'a>],
    pub(crate) queries: &'a mut ViewQueries,
    pub(crate) builder: &'a mut BatchBuilder,
    pub(crate) has_rows: &'a mut bool,
    pub(crate) downstream: &'a mut dyn Downstream,
    /// An error came from further on, and is not the view's.
    pub(crate) is_refused: bool,
}

impl ViewOutput<'_> {
    /// Runs a SELECT that sees the changes being applied, and perhaps later ones. Returns `None` if
    /// the answer is over `most_bytes`.
    pub async fn query(&mut self, sql: &str, most_bytes: usize) -> Result<Option<QueryResult>> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            match self.try_query(sql, most_bytes).await {
                Err(error) if error.kind() == ErrorKind::Transient && attempts < MOST_ATTEMPTS => {
                    self.queries.session = None;
                    sleep(RETRY.delay(attempts)).await;
                }
                outcome => return outcome.inspect_err(|_| self.queries.session = None),
            }
        }
    }

    async fn try_query(&mut self, sql: &str, most_bytes: usize) -> Result<Option<QueryResult>> {
        let (started, mut looks) = (Instant::now(), 0);
        while !self.unseen.is_empty()
            && let Some(reason) = self.queries.session()?.awaited(self.at, self.unseen, &[]).await?
        {
            if started.elapsed() >= LONG_WAIT {
                let view = self.schema.full_name();
                self.queries.warnings.raise("view_waiting", format_args!("{view} waits: {reason}"));
            }
            looks += 1;
            sleep(POLL.delay(looks)).await;
        }
        self.unseen = &[];
        self.queries.session()?.query(sql, most_bytes).await
    }

    /// SQL for a value of this column.
    pub fn literal(&mut self, column: &Column, value: Value<'_>) -> Result<String> {
        self.queries.session()?.literal(column, value).ok_or_else(|| {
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
        self.builder.change(self.schema, op, self.queries.next_place(), write)?;
        *self.has_rows = true;
        if self.builder.bytes() < self.queries.batch_bytes {
            return Ok(());
        }
        let outcome = self.downstream.send(self.builder.finish()).await;
        outcome.inspect_err(|_| self.is_refused = true)
    }
}

opaque_debug!(ViewOutput<'_>);
