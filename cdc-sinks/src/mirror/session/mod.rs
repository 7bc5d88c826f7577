//! One run: events in, buffers out.

mod cascades;
mod deferred;

use std::{collections::HashSet, sync::Arc};

use cdc_core::{
    Batch, Change, Checkpoint, Error, Event, Flushed, Meta, Result, SinkContext, model::RemovedRows,
};

use self::deferred::Deferred;
use super::{
    Cell, Destination, Keyless, Profile, Writer,
    catalog::{Catalog, Healed},
    pace::{BUSY_CHANGES, Pace},
    places::place,
    rows::{self, Outcome},
    sender::Sender,
    sink::Settings,
    table::{Buffer, Health, Table, Tables, no_room},
};

/// Stores limit the size of a query.
const MOST_RANGES: usize = 1000;

pub(super) struct Session<D: Destination> {
    store: D,
    profile: Profile,
    cx: SinkContext,
    catalog: Catalog<D>,
    tables: Tables<D::Writer>,
    deferred: Deferred,
    sender: Sender<D>,
    pace: Pace,
    /// Of all buffers.
    bytes: usize,
}

impl<D: Destination> Session<D> {
    pub(super) async fn open(
        store: D,
        settings: Settings,
        pace: Pace,
        healed: &mut Healed,
        cx: SinkContext,
    ) -> Result<Self> {
        let mut catalog = Catalog::new(store.clone(), settings, cx.clone());
        catalog.heal(healed).await?;
        Ok(Self {
            profile: store.profile(),
            sender: Sender::new(store.clone(), cx.clone()),
            store,
            cx,
            catalog,
            tables: Tables::new(),
            deferred: Deferred::default(),
            pace,
            bytes: 0,
        })
    }

    pub(super) async fn write(&mut self, batch: &Batch) -> Result<()> {
        let (mut cells, mut has_applied_schemas) = (Vec::new(), false);
        let mut may_be_stale = self.catalog.is_shared();
        for (turn, event) in batch.events().enumerate() {
            let meta = match event {
                Event::Change(change) => {
                    let index = self.tables.index(change.meta().schema(), &self.cx);
                    let outcome = self.write_change(index, change, &mut cells);
                    if !matches!(outcome, Some(Ok(Outcome::Written))) {
                        let outcome = self.follow_up(index, (batch, turn), change, outcome).await;
                        self.report(index, outcome).await?;
                    }
                    if self.bytes >= self.profile.buffer_bytes {
                        self.send().await?;
                    }
                    continue;
                }
                Event::Schema(..) => {
                    if !std::mem::replace(&mut has_applied_schemas, true) {
                        self.change_schemas(batch).await?;
                    }
                    continue;
                }
                Event::Cascade(meta, cascade) => {
                    if std::mem::take(&mut may_be_stale) {
                        self.refresh_cascaded_tables(batch).await?;
                    }
                    self.take_cascade((batch, turn), meta, cascade).await?;
                    continue;
                }
                Event::Statement(..) | Event::Message(..) | Event::Commit(_) | Event::Restart => {
                    continue;
                }
                Event::Truncate(meta)
                | Event::SnapshotStart(meta)
                | Event::SnapshotEnd(meta, _) => meta,
                _ => {
                    let problem = format!("cannot mirror {event:?}");
                    return Err(Error::fatal(problem).with_hint("upgrade cdc-sinks"));
                }
            };
            self.write_deferred().await?;
            let index = self.tables.index(meta.schema(), &self.cx);
            let outcome = match event {
                Event::SnapshotStart(_) => self.start_snapshot(index, meta).await,
                _ if self.tables.all[index].health.is_paused() => Ok(()),
                Event::SnapshotEnd(_, since) => self.end_snapshot(index, meta, since).await,
                _ => self.truncate(index, meta).await,
            };
            self.report(index, outcome).await?;
        }
        self.deferred.end_batch();
        if self.deferred.is_full() || self.pace.is_due() {
            self.write_deferred().await?;
        }
        if self.pace.is_due() { self.send_those_with(BUSY_CHANGES).await } else { Ok(()) }
    }

    pub(super) async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        self.write_deferred().await?;
        if !self.cx.stores_checkpoint() && !self.profile.always_commits {
            return self.send().await.map(|()| Flushed::later(self.sender.sent.clone()));
        }
        self.settle().await?;
        self.store.commit(at).await.map(|()| Flushed::done())
    }

    pub(super) async fn close(mut self) -> Result<()> {
        self.catalog.restore_memberships().await?;
        let mut used = HashSet::new();
        for Table { schema, health, .. } in &self.tables.all {
            if !health.is_paused() && self.store.locate(schema).is_ok() {
                used.insert(place(&self.store, schema).await?);
            }
        }
        self.store.close(&Vec::from_iter(used)).await
    }

    /// Gives nothing if the table has not been prepared for this schema.
    #[inline]
    fn write_change<'a>(
        &mut self,
        index: usize,
        change: Change<'a>,
        cells: &mut Vec<Cell<'a>>,
    ) -> Option<Result<Outcome>> {
        if self.tables.all[index].health.is_paused() {
            return Some(Ok(Outcome::Written));
        }
        let has_cascades = !self.tables.all[index].recent.is_empty();
        let buffer = current(&mut self.tables.all[index], change.meta())?;
        buffer.newest = buffer.newest.max(change.meta().version());
        buffer.changes += 1;
        if buffer.is_deferring || has_cascades {
            return Some(Ok(Outcome::Partial));
        }
        let before = buffer.writer.bytes();
        if before == 0 {
            self.pace.add_table();
        }
        let outcome = rows::write(&mut buffer.writer, change, self.profile.keyless, cells);
        self.bytes = (self.bytes + buffer.writer.bytes()).saturating_sub(before);
        Some(outcome)
    }

    /// Does what a change has turned out to need.
    async fn follow_up(
        &mut self,
        index: usize,
        place: (&Batch, usize),
        change: Change<'_>,
        mut outcome: Option<Result<Outcome>>,
    ) -> Result<()> {
        let (meta, mut cells, mut has_made_room) = (change.meta(), Vec::new(), false);
        loop {
            match outcome.transpose()? {
                None => self.prepare(index, meta, &[]).await?,
                Some(Outcome::Unfit) if std::mem::replace(&mut has_made_room, true) => {
                    return Err(no_room());
                }
                Some(Outcome::Unfit) => self.make_room(index, &[change]).await?,
                Some(Outcome::Written) => return Ok(()),
                Some(Outcome::Blank(column)) => {
                    self.warn_of_blank(meta, column);
                    return Ok(());
                }
                Some(Outcome::Partial) => {
                    self.defer(index, place);
                    return Ok(());
                }
                Some(Outcome::Lost) if self.cx.can_snapshot() => {
                    return self.catalog.outdate(meta.schema()).await;
                }
                Some(Outcome::Lost) => {
                    let problem = format!(
                        "it has no key, so the row of this {} cannot be found",
                        change.op()
                    );
                    return Err(Error::fatal(problem)
                        .with_hint("give the table a primary key, or leave it out"));
                }
            }
            outcome = self.write_change(index, change, &mut cells);
        }
    }

    fn warn_of_blank(&self, meta: Meta<'_>, column: usize) {
        let (table, name) = (meta.table(), meta.schema().columns()[column].name());
        self.cx.warnings().raise(
            &format!("{}_default_unknown", self.profile.kind),
            format_args!("an insert left out {table}.{name}, which is blank until its row is read"),
        );
    }

    async fn report(&mut self, index: usize, outcome: Result<()>) -> Result<()> {
        let Err(error) = outcome else { return Ok(()) };
        // That of another table's write, which has its context.
        if !error.is_refusal()
            && let Some(Err(earlier)) = self.sender.sent.peek()
        {
            return Err(earlier.clone());
        }
        // An earlier buffer must not end the pause.
        self.sender.sent.clone().await?;
        let table = &mut self.tables.all[index];
        table.buffer = None;
        table.health.report(&table.schema, error, &self.cx).await
    }

    /// Sends the rows that are buffered under the table's previous schema, and forgets that.
    async fn retire(&mut self, index: usize) -> Result<()> {
        if self.tables.all[index].buffer.is_some() {
            Box::pin(self.write_deferred()).await?;
            self.settle().await?;
            self.tables.all[index].buffer = None;
        }
        Ok(())
    }

    async fn prepare(&mut self, index: usize, meta: Meta<'_>, unfit: &[usize]) -> Result<()> {
        self.retire(index).await?;
        // The other shards' rows are in the types that the mirror has now.
        if self.store.origin_column(meta.schema()).is_some() {
            self.settle().await?;
        }
        let table = &mut self.tables.all[index];
        if table.schema != *meta.schema() {
            table.recent = Default::default();
        }
        table.schema = meta.schema().clone();
        let ready = self.catalog.prepare(meta, unfit).await?;
        table.buffer = Some(Buffer::new(self.store.writer(&ready.mirror).await?, ready));
        self.renew_retyped_writers().await
    }

    async fn renew_retyped_writers(&mut self) -> Result<()> {
        for location in std::mem::take(&mut self.catalog.retyped) {
            for table in &mut self.tables.all {
                if let Some(buffer) = &mut table.buffer
                    && buffer.ready.mirror.location == location
                {
                    buffer.replace_writer(self.store.writer(&buffer.ready.mirror).await?);
                }
            }
        }
        Ok(())
    }

    /// Gives the mirror a side column wherever a value of these changes needs one.
    async fn make_room(&mut self, index: usize, changes: &[Change<'_>]) -> Result<()> {
        let (Some(buffer), Some(last)) = (&self.tables.all[index].buffer, changes.last()) else {
            return Ok(());
        };
        let (mut cells, mut unfit) = (Vec::new(), Vec::new());
        for change in changes {
            rows::fill(*change, &mut cells);
            unfit.extend(rows::unfit_columns(&buffer.writer, &cells));
            unfit.sort_unstable();
            unfit.dedup();
        }
        if unfit.is_empty() { Ok(()) } else { self.prepare(index, last.meta(), &unfit).await }
    }

    async fn start_snapshot(&mut self, index: usize, meta: Meta<'_>) -> Result<()> {
        let table = &self.tables.all[index];
        if table.health.is_paused() {
            self.sender.sent.clone().await?;
            let table = &mut self.tables.all[index];
            (table.health, table.buffer) = (Health::new(false, Some(meta.version())), None);
        } else if table.schema.key().is_empty()
            && table.buffer.as_ref().is_some_and(|it| !it.is_empty())
        {
            // A delete from before must not take a row that the snapshot brings.
            self.send().await?;
        }
        if self.profile.lacks_versions {
            self.settle().await?;
        }
        // Its reads have seen them, and may have values that came back by an inexact one.
        self.tables.all[index].recent = Default::default();
        self.catalog.start_snapshot(meta).await
    }

    async fn end_snapshot(&mut self, index: usize, meta: Meta<'_>, since: u64) -> Result<()> {
        if current(&mut self.tables.all[index], meta).is_none() {
            self.prepare(index, meta, &[]).await?;
        }
        let Some(buffer) = &mut self.tables.all[index].buffer else { return Ok(()) };
        buffer.sweep(since);
        let ready = buffer.ready.clone();
        if ready.shadow_since().is_none_or(|created| since < created) {
            return Ok(());
        }
        self.retire(index).await?;
        match self.tables.all[index].health.is_paused() {
            true => Ok(()),
            false => self.catalog.swap(&ready.mirror).await,
        }
    }

    /// A truncate may not say what columns its table has, so it prepares nothing.
    async fn truncate(&mut self, index: usize, meta: Meta<'_>) -> Result<()> {
        if current(&mut self.tables.all[index], meta).is_some_and(|it| it.truncate(meta.version()))
        {
            return Ok(());
        }
        self.retire(index).await?;
        match self.catalog.written(meta.schema()).await? {
            Some(mirror) => self.store.truncate(&mirror, meta.version()).await,
            None => Ok(()),
        }
    }

    async fn change_schemas(&mut self, batch: &Batch) -> Result<()> {
        self.write_deferred().await?;
        self.settle().await?;
        let refused = self.catalog.apply(batch).await?;
        for event in batch.events() {
            let Event::Schema(_, change) = event else { continue };
            match change.before().zip(change.after()).filter(|(old, new)| old.has_name_of(new)) {
                Some((_, table)) => {
                    let index = self.tables.index(table, &self.cx);
                    // The reads that were under way are given up.
                    let table = &mut self.tables.all[index];
                    (table.buffer, table.recent) = Default::default();
                }
                None => change
                    .before()
                    .into_iter()
                    .chain(change.after())
                    .for_each(|it| self.tables.remove(it)),
            }
        }
        self.renew_retyped_writers().await?;
        for table in refused {
            let index = self.tables.index(&table, &self.cx);
            self.tables.all[index].health = Health::new(true, None);
        }
        for event in batch.events() {
            let Event::Schema(meta, change) = event else { continue };
            if let Some(rows) = change.removed_rows() {
                let index = self.tables.index(meta.schema(), &self.cx);
                let outcome = self.remove_rows(index, meta, rows).await;
                self.report(index, outcome).await?;
            }
        }
        Ok(())
    }

    async fn remove_rows(
        &mut self,
        index: usize,
        meta: Meta<'_>,
        rows: &RemovedRows,
    ) -> Result<()> {
        let table = meta.schema();
        if self.tables.all[index].health.is_paused() {
            return Ok(());
        }
        let Some(mirror) = self.catalog.written(table).await? else { return Ok(()) };
        let column = table.columns().iter().position(|it| it.name() == rows.column);
        // A store may keep a row's older versions, which must all fall on the same side.
        let is_fixed = |column: &usize| table.key().is_empty() || table.key().contains(column);
        let has_unfit =
            mirror.record.columns().iter().any(|it| it.is_side && it.source_in(table) == column);
        if column.filter(is_fixed).is_some()
            && !has_unfit
            && rows.ranges.len() < MOST_RANGES
            && self.store.remove(&mirror, rows, meta.version()).await?
        {
            let (table, sink) = (meta.table(), self.cx.name());
            tracing::info!("{table} has lost a partition, whose rows are deleted in sink {sink}");
            return Ok(());
        }
        self.cx.heal_removal(table).await.map(|()| self.catalog.note_outdated(table))
    }

    async fn send(&mut self) -> Result<()> {
        self.send_those_with(0).await
    }

    /// Sends the buffers that have at least so many changes. A round may land in any order, so leaving a
    /// table for the next is as if it had been slow.
    async fn send_those_with(&mut self, changes: usize) -> Result<()> {
        let (mut jobs, mut waiting) = (Vec::new(), 0);
        self.bytes = 0;
        for table in &mut self.tables.all {
            match table.buffer.as_ref().filter(|it| it.changes < changes && !it.is_empty()) {
                Some(left) => {
                    (self.bytes, waiting) = (self.bytes + left.writer.bytes(), waiting + 1)
                }
                None => jobs.extend(table.take()),
            }
        }
        self.pace.restart(waiting);
        for job in jobs.iter().filter(|job| job.writer.is_some()) {
            let table = &job.ready.mirror.table;
            if table.key().is_empty() && self.profile.keyless == Keyless::Delete {
                let outcome = self.catalog.guard(table, job.newest).await;
                job.report(outcome, &self.cx).await?;
            }
        }
        self.sender.send(jobs).await
    }

    async fn settle(&mut self) -> Result<()> {
        self.send().await?;
        self.sender.sent.clone().await
    }
}

/// The table's buffer, if that is for the schema of this event.
#[inline]
fn current<'a, W>(table: &'a mut Table<W>, meta: Meta<'_>) -> Option<&'a mut Buffer<W>> {
    let schema = meta.schema();
    if !Arc::ptr_eq(&table.schema, schema) {
        table.schema = Some(schema).filter(|schema| **schema == table.schema)?.clone();
    }
    table.buffer.as_mut()
}
