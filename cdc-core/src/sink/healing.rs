//! What a sink that keeps copies can ask of its pipeline, so that they end up right.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::Ordering},
};

use super::context::SinkContext;
use crate::{
    checkpoint::{Downtime, SinkSet},
    error::{Error, Result},
    holds::SinkTable,
    model::{Batch, TableSchema},
    source::unreadable,
};

/// Of an error that is stored.
const LONGEST_CAUSE: usize = 4000;

impl SinkContext {
    /// Has a table's existing rows read again, for this sink alone, whatever the
    /// [mode](crate::SnapshotMode). It returns once the request is stored, and fails if the source
    /// cannot read tables.
    pub async fn snapshot(&self, table: &TableSchema) -> Result<()> {
        self.snapshot_all(&[table]).await
    }

    /// The same for several tables.
    pub async fn snapshot_all(&self, tables: &[&TableSchema]) -> Result<()> {
        self.requests.add_tables(tables, SinkSet::only([self.name()])).await
    }

    /// The same for a cause that can come again and again. Calls are coalesced, so that the table
    /// is being read for at most a tenth of the time.
    pub async fn snapshot_soon(&self, table: &TableSchema) -> Result<()> {
        self.requests.reader().ok_or_else(unreadable)?;
        self.holds.outdate(&self.requests, self.copy_of(table)).await
    }

    /// Call it before a write that would go wrong if the event of this version were replayed. If
    /// the run ends before a checkpoint has passed that, the next reads the table again.
    ///
    /// A checkpoint that is restored from before then does not know of it. So when this returns true,
    /// store the time with the copy, and compare it with the [downtimes](Self::downtimes) at start.
    pub async fn snapshot_if_replayed(&self, table: &TableSchema, version: u64) -> Result<bool> {
        match (self.stores_checkpoint, self.repeats_versions) {
            (true, _) => Ok(false),
            // Its replays do not go by the pipeline's checkpoint.
            (false, true) => self.snapshot_soon(table).await.map(|()| false),
            (false, false) => self.holds.guard(&self.requests, self.copy_of(table), version).await,
        }
    }

    /// Lets the sink drop a table's changes, while the other tables go on. The table shows as
    /// [paused](crate::TableState::Paused), and gets a snapshot now and then, at whose start the
    /// sink should [resume](Self::resume) it if it can.
    ///
    /// It returns `cause` if the table could not be read again: from Kafka, or behind a spool.
    pub async fn pause(&self, table: &TableSchema, cause: Error) -> Result<()> {
        if self.repeats_versions {
            return Err(cause);
        }
        self.confirm_ownership().await?;
        let message = format!("{:.LONGEST_CAUSE$}", cause.to_string());
        if self.holds.pause(&self.requests, self.copy_of(table), cause, &message).await? {
            let (table, sink) = (table.full_name(), self.name());
            let problem = format_args!("{table} is paused in sink {sink}: {message}");
            self.warnings.announce("table_paused", problem);
        }
        Ok(())
    }

    /// Whether the table is paused in this sink, by this run or an earlier one.
    pub fn is_paused(&self, table: &TableSchema) -> bool {
        self.holds.is_paused(|| self.copy_of(table))
    }

    /// Ends a pause. The sink must have taken every event of the table since the
    /// [`SnapshotStart`](crate::Event::SnapshotStart) of this version.
    pub fn resume(&self, table: &TableSchema, version: u64) {
        if self.holds.resume(&self.copy_of(table), version) {
            let (table, sink) = (table.full_name(), self.name());
            tracing::info!(pipeline = %self.pipeline, "{table} goes on in sink {sink}");
        }
    }

    /// The tables that the sink had been given whole by the checkpoint that this run began at. They
    /// have only their names.
    pub fn delivered_tables(&self) -> Result<Vec<Arc<TableSchema>>> {
        let Some((saved, reader)) = self.resumed.as_ref().zip(self.requests.reader()) else {
            return Ok(Vec::new());
        };
        let names = saved.delivered.of(Some(self.name())).names(&reader.tables(&saved.position)?);
        let unread = saved.snapshots.waiting.iter();
        let unread: HashSet<_> =
            unread.filter(|it| saved.snapshots.sinks_of(it).contains(self.name())).collect();
        let names = names.into_iter().filter(|(source, _)| !unread.contains(source));
        Ok(names.map(|(_, name)| name.schema()).collect())
    }

    /// The one before this start, after any that the sink has [kept](crate::Opened::keep_downtimes).
    /// There are none on its first run, and by default none once it is open.
    pub fn downtimes(&self) -> Vec<Downtime> {
        self.roster.downtimes()[self.index].clone()
    }

    /// Drops the others, from the next checkpoint on.
    pub fn retain_downtimes(&self, is_needed: impl FnMut(&Downtime) -> bool) {
        self.roster.downtimes()[self.index].retain(is_needed);
    }

    /// Has the pipeline start again with versions above this one, once the sink has returned the
    /// error. There is none if they are already.
    pub fn require_versions_above(&self, version: u64) -> Result<()> {
        if self.lowest_version > version {
            return Ok(());
        }
        self.version_floor.fetch_max(version.saturating_add(1), Ordering::Relaxed);
        let error = Error::transient("it holds later versions than this pipeline's");
        // A spool would keep the error to itself.
        if self.repeats_versions {
            self.fail(error.clone());
        }
        Err(error)
    }

    /// Has the tables read again that the batch's cascades reach, or that it removes rows of. Call it
    /// before the sink gets the batch, so that the holds are stored before a checkpoint can pass it.
    pub(crate) async fn heal_unlogged_changes(&self, batch: &Batch) -> Result<()> {
        let mut seen = HashSet::new();
        for (meta, _) in batch.cascades().filter(|(meta, _)| seen.insert(meta.table())) {
            self.heal_cascade(meta.schema()).await?;
        }
        for (meta, _) in batch.removals() {
            self.heal_removal(meta.schema()).await?;
        }
        Ok(())
    }

    /// For a [cascade](crate::Cascade) that it cannot follow: has the table read again
    /// [soon](Self::snapshot_soon), or fails with the fix if the source cannot do that.
    pub async fn heal_cascade(&self, table: &TableSchema) -> Result<()> {
        let cause = "a foreign key has changed rows that it cannot find";
        let fix = "set reread_cascades = true on the topic's writer, and run `cdc snapshot` for the \
                   table there; then set skip_cascades = true here";
        self.heal(table, "cascade_read_again", cause, fix).await
    }

    /// The same for [removed rows](crate::SchemaChange::removed_rows).
    pub async fn heal_removal(&self, table: &TableSchema) -> Result<()> {
        let cause = "it cannot find the rows of a partition that is gone";
        let fix = "set reread_after_partitions = true where the table is captured, run `cdc snapshot` \
                   for it there, and move this group's offsets to that snapshot";
        self.heal(table, "partition_read_again", cause, fix).await
    }

    async fn heal(&self, table: &TableSchema, warning: &str, cause: &str, fix: &str) -> Result<()> {
        let (name, sink) = (table.full_name(), self.name());
        if !self.can_snapshot() {
            return Err(Error::fatal(format!("{name} would be wrong: {cause}")).with_hint(fix));
        }
        self.snapshot_soon(table).await?;
        self.warnings.raise(warning, format_args!("reading {name} again for sink {sink}: {cause}"));
        Ok(())
    }

    fn copy_of(&self, table: &TableSchema) -> SinkTable {
        let table = self.requests.delivered().of(Some(self.name())).source_name(table);
        SinkTable { sink: self.name().into(), table }
    }
}
