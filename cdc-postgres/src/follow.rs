//! Feeds the decoder from the replication stream, and decides when to send a batch.

use cdc_core::{
    Result, SourceContext,
    source::{Batcher, Reread},
};

use crate::{
    cursor::{Cursor, FORMAT, Lsn},
    decoder::{Decoder, Step, WrittenKeys},
    replication::{ReplicationStream, unix_micros},
    schema::{Read, Redefinition, Tracker},
    tables::Tables,
};

/// A transaction that is sent this long after its commit is part of a backlog.
const BEHIND_MICROS: i64 = 100_000;

pub(crate) struct Follower<'a> {
    cx: &'a SourceContext,
    decoder: Decoder,
    tracker: Tracker<'a>,
    tables: &'a Tables,
    batcher: Batcher<'a>,
}

impl<'a> Follower<'a> {
    pub(crate) fn new(
        cx: &'a SourceContext,
        decoder: Decoder,
        tracker: Tracker<'a>,
        tables: &'a Tables,
    ) -> Self {
        Self { cx, decoder, tracker, tables, batcher: Batcher::new(cx) }
    }

    /// Delivers the change that is due, and the position at which the run starts.
    pub(crate) async fn start(&mut self) -> Result<()> {
        let mut due = self.decoder.cursor.due.take();
        // With no key, the partition's rows would come twice if the last run had got to them.
        if let Some((_, Some(new))) = &mut due
            && new.table.key.is_empty()
        {
            new.reads.fill(Read::Table);
        }
        self.revise(due.into_iter().collect()).await?;
        self.advance().await
    }

    pub(crate) fn cursor(&self) -> &Cursor {
        &self.decoder.cursor
    }

    /// Returns `Ok` when it needs a new stream, which must start at its cursor.
    pub(crate) async fn run(
        &mut self,
        mut stream: ReplicationStream,
        finish: &mut Option<Lsn>,
    ) -> Result<()> {
        let outcome = self.follow(&mut stream, finish).await;
        // Whole transactions are delivered even if the next one cannot be.
        if !(self.batcher.has_sent_part() && self.decoder.transaction().is_some()) {
            self.decoder.builder.rollback();
            self.advance().await?;
        }
        outcome
    }

    async fn follow(
        &mut self,
        stream: &mut ReplicationStream,
        finish: &mut Option<Lsn>,
    ) -> Result<()> {
        let mut is_behind = false;
        loop {
            let transaction = self.decoder.transaction().copied();
            if let Some(begin) = transaction {
                is_behind = self.batcher.has_sent_part() || begin.delay_micros > BEHIND_MICROS;
                if self.batcher.is_full(&self.decoder.builder) {
                    self.reread_uncertain_rows()?;
                    self.batcher.send_part(self.decoder.builder.finish()).await?;
                }
            } else {
                if self.batcher.is_due(&self.decoder.builder) {
                    self.advance().await?;
                }
                self.tracker.apply_partition_events(&mut self.decoder);
                while let Some(changes) = self.tracker.next_change(&mut self.decoder).await? {
                    self.revise(changes).await?;
                }
                if std::mem::take(&mut self.tracker.needs_reconnect) {
                    return Ok(());
                }
                if finish
                    .take_if(|it| *it <= self.decoder.cursor.lsn && self.tracker.is_settled())
                    .is_some()
                {
                    self.advance().await?;
                    self.cx.caught_up().await?;
                }
            }

            if !stream.advance()? {
                let arrived = stream.poll(is_behind).await?;
                // With nothing captured, the position should move even while the log is busy.
                if transaction.is_none() && (!arrived || self.decoder.builder.bytes() == 0) {
                    self.advance().await?;
                }
                if !arrived {
                    tokio::select! {
                        received = stream.wait() => received?,
                        () = self.tracker.surveyed() => {}
                    }
                }
                continue;
            }
            loop {
                match self.decoder.message(stream.current())? {
                    Step::Done => break,
                    step => self.resolve_step(step).await?,
                }
            }
        }
    }

    async fn resolve_step(&mut self, step: Step) -> Result<()> {
        self.tracker.apply_partition_events(&mut self.decoder);
        let (announced, table, changes) = match step {
            Step::Done => return Ok(()),
            Step::Describe(announced) => {
                let (table, changes) = self.tracker.describe(announced, &mut self.decoder).await?;
                (announced, table, changes)
            }
            Step::Widen(announced, column, mismatch) => {
                let table = self.decoder.relations.relation(announced)?.oid;
                (announced, Some(table), vec![self.tracker.widen(table, column, mismatch).await?])
            }
        };
        self.revise(changes).await?;
        self.decoder
            .relations
            .set_table(announced, table.and_then(|oid| self.tracker.catalog.get(oid)))
    }

    /// Each change to the catalog gets a batch of its own, between two positions.
    async fn revise(&mut self, changes: Vec<Redefinition>) -> Result<()> {
        for (oid, new) in changes {
            let reads = new.as_ref().map(|new| new.reads.clone()).unwrap_or_default();
            if self.tracker.catalog.differs(oid, new.as_ref()) || !reads.is_empty() {
                // One that cannot be delivered must not be stored as due.
                new.iter().try_for_each(|new| new.table.schema().map(drop))?;
                self.decoder.split()?;
                self.decoder.cursor.due = Some((oid, new.clone()));
                // A read may deliver rows of a partition that only this records, so it is saved first.
                self.send_position(!reads.is_empty()).await?;
                self.decoder.cursor.due = None;
            }
            // The new definition may clear `is_uncertain`, so ask for the rows first.
            self.reread_uncertain_rows()?;
            let fits = |keys: &WrittenKeys| new.as_ref().is_some_and(|it| keys.fits(&it.table));
            self.decoder.written_keys.retain(|table, keys| *table != oid || fits(keys));
            let revision = self.tracker.catalog.define(oid, new)?;
            if revision.is_none() && reads.is_empty() {
                continue;
            }
            if let Some(revision) = revision {
                self.decoder.relations.invalidate(oid);
                self.decoder.revise(revision, unix_micros())?;
            }
            if let Some(table) = self.tracker.catalog.get(oid) {
                let table = table.schema()?;
                reads.into_iter().for_each(|read| {
                    self.cx.reread(
                        &table,
                        match read {
                            Read::Table => Reread::Table,
                            Read::Partition(oid) => Reread::Part(oid.to_string()),
                        },
                    )
                });
            }
            self.advance().await?;
        }
        Ok(())
    }

    /// Asks for the rows of uncertain tables in the current batch to be read again.
    fn reread_uncertain_rows(&self) -> Result<()> {
        for table in self.tracker.catalog.uncertain().filter(|_| self.decoder.builder.bytes() > 0) {
            self.cx.reread(&*table.schema()?, Reread::Changed);
        }
        Ok(())
    }

    async fn advance(&mut self) -> Result<()> {
        self.send_position(false).await
    }

    /// Sends what has been built, which must end at the decoder's cursor.
    async fn send_position(&mut self, is_awaited: bool) -> Result<()> {
        self.tracker.apply_partition_events(&mut self.decoder);
        for (root, leaf) in std::mem::take(&mut self.tracker.written_partitions) {
            if let Some(table) = self.tracker.catalog.get(root).filter(|it| it.key.is_empty()) {
                self.cx.reread(&*table.schema()?, Reread::UnreadPart(leaf.to_string()));
            }
        }
        for table in self.tracker.take_missed(&mut self.decoder)? {
            self.cx.reread(&table, Reread::Table);
        }
        self.reread_uncertain_rows()?;
        let cursor = FORMAT.write(&self.decoder.cursor)?;
        let summary = self.decoder.cursor.to_string();
        let schemas = self.tracker.catalog.take_changed()?;
        let has_new_schemas = schemas.is_some();
        let (batch, position) =
            self.batcher.finish(&mut self.decoder.builder, &cursor, &summary, schemas);
        if has_new_schemas {
            self.tables.note_schemas(&position, self.tracker.catalog.cached_schemas()?);
        }
        self.tables.note_sent(&mut self.decoder.xids);
        self.cx.advance(batch, if is_awaited { position.awaited() } else { position }).await
    }
}
