//! Applies a batch's schema changes, any number of which an earlier run may have applied.

use std::{collections::HashSet, sync::Arc};

use cdc_core::{Batch, Error, Event, Result, SchemaChange, SchemaStep, TableSchema};

use super::{
    Catalog,
    converge::{Cause, Goal},
    prepared,
};
use crate::mirror::{Alteration, Destination, Found, Location, Record, places::place};

pub(super) struct Announced<'a> {
    id: String,
    pub(super) version: u64,
    pub(super) is_reload: bool,
    pub(super) change: &'a SchemaChange,
}

impl<D: Destination> Catalog<D> {
    /// It pauses the tables that the store refuses, each before the next change, which a replay skips to.
    pub(in crate::mirror) async fn apply(
        &mut self,
        batch: &Batch,
    ) -> Result<Vec<Arc<TableSchema>>> {
        let announced = |event| match event {
            Event::Schema(meta, change) => {
                let (id, is_reload) = (meta.id().to_string(), meta.transaction().is_reload());
                Some(Announced { id, version: meta.version(), is_reload, change })
            }
            _ => None,
        };
        let changes: Vec<_> = batch.events().filter_map(announced).collect();
        let changes = self.without_repeats(changes).await?;
        let (begun, mut refused) = (self.count_applied(&changes).await?, Vec::new());
        for (turn, announced) in changes.iter().enumerate().skip(begun) {
            let table = announced.change.table();
            match self.apply_one(announced, &changes[turn + 1..]).await {
                Err(error) if error.is_refusal() && announced.change.after().is_none() => {
                    self.cx.warnings().announce(
                        &format!("{}_drop_refused", self.profile.kind),
                        format_args!(
                            "{} is gone, and its mirror stays: {error}",
                            table.full_name()
                        ),
                    )
                }
                Err(error) if error.is_refusal() => {
                    self.cx
                        .pause(table, error)
                        .await
                        .map_err(|it| it.context(table.full_name()))?;
                    refused.push(table.clone());
                }
                outcome => outcome.map_err(|error| error.context(table.full_name()))?,
            }
        }
        // A request is for a name, which an earlier run's may have been taken up without.
        for table in changes[..begun].iter().filter_map(|it| it.change.after()) {
            let Some(location) = self.place_if_allowed(table).await? else { continue };
            let found = self.find_if_allowed(&location).await?;
            let found = found.filter(|found| self.occupancy(found).mirrors(table));
            // A shared mirror does not record what it owes.
            let is_shard = self.store.origin_column(table).is_some() && !self.is_shared();
            if is_shard
                || found.and_then(|found| found.record).is_some_and(|record| record.owes_snapshot)
            {
                self.request(table).await?;
            }
        }
        Ok(refused)
    }

    /// How many need not be applied again.
    async fn count_applied(&mut self, changes: &[Announced<'_>]) -> Result<usize> {
        let tables =
            changes.iter().flat_map(|it| it.change.before().into_iter().chain(it.change.after()));
        let (mut locations, mut begun) = (HashSet::new(), 0);
        for table in Vec::from_iter(tables) {
            self.awaited.remove(table.full_name());
            locations.extend(self.place_if_allowed(table).await?);
        }
        for location in &locations {
            let Some(found) = self.find_if_allowed(location).await? else { continue };
            let taken = changes.iter().position(|it| self.occupancy(&found).has_taken_in(&it.id));
            let first = changes.first().map_or(0, |it| it.version);
            if taken.is_none() && found.record.is_some_and(|record| self.is_ahead(&record, first)) {
                self.accept_old_rows(location)?;
            }
            begun = begun.max(taken.unwrap_or(0));
        }
        Ok(begun)
    }

    /// A refusal comes again where it can be laid to one change.
    async fn find_if_allowed(&self, location: &Location) -> Result<Option<Found>> {
        match self.find(location).await {
            Err(error) if error.is_refusal() => Ok(None),
            outcome => outcome,
        }
    }

    async fn place_if_allowed(&self, table: &TableSchema) -> Result<Option<Location>> {
        match self.store.locate(table) {
            Ok(_) => place(&self.store, table).await.map(Some),
            Err(_) => Ok(None),
        }
    }

    /// A mirror stays in its place if the store spells its table's new name as it did the old.
    async fn place_after(&self, change: &SchemaChange) -> Result<Location> {
        let usual = self.store.locate(change.table())?;
        if let Some(before) = change.before().filter(|it| !it.has_name_of(change.table()))
            && self.store.locate(before).is_ok_and(|it| it == usual)
            && self.find(&usual).await?.is_some_and(|it| self.occupancy(&it).mirrors(before))
        {
            return Ok(usual);
        }
        place(&self.store, change.table()).await
    }

    async fn apply_one(
        &mut self,
        announced: &Announced<'_>,
        later: &[Announced<'_>],
    ) -> Result<()> {
        let Announced { ref id, version, is_reload, change } = *announced;
        let Some(table) = change.after() else {
            return self.remove(change.table(), version, later).await;
        };
        let store = self.store.clone();
        let shard = self.shard(&store, table)?;
        // Rows cannot be moved into a shared mirror or out of one, so they are read again.
        let has_moved = |it: &&Arc<TableSchema>| {
            !it.has_name_of(table) && (shard.is_some() || store.origin_column(it).is_some())
        };
        if let Some(before) = change.before().filter(has_moved) {
            // From Kafka that fails, before any row is gone.
            let is_read = match self.is_shared() {
                true => !change.needs_snapshot() && self.written(before).await?.is_some(),
                false => shard.is_none(),
            };
            if is_read {
                self.request(table).await?;
            }
            match self.shard(&store, before)? {
                Some(old) => self.leave(&old, version).await?,
                None => self.remove(before, version, later).await?,
            }
        }
        if let Some(shard) = shard {
            return self.alter_shard(&shard, announced).await;
        }
        let location = self.place_after(change).await?;
        if is_reload && self.settings.keeps_dropped {
            // A pause would let the checkpoint pass this, and the hidden values would stay.
            self.purge_copies(&location, change).await.map_err(|error| {
                match error.is_refusal() {
                    true => Error::transient(error.to_string()),
                    false => error,
                }
            })?;
        }
        let mut found = self.find(&location).await?;
        let mut needs_snapshot = false;
        match change.before() {
            _ if found.as_ref().is_some_and(|found| self.occupancy(found).has_taken_in(id)) => {}
            None => {
                found = self.claim(&location, table, version, !change.has_unlogged_rows()).await?
            }
            Some(before) => {
                (found, needs_snapshot) =
                    self.carry_over(announced, (before, location.clone()), later).await?
            }
        }
        // The pipeline itself reads such a table, unless snapshots are off. Then a table's own
        // conversions must do, which documents lack, and so does one that is swapped in.
        needs_snapshot |= change.needs_snapshot()
            && (self.profile.holds_documents || change.before().is_none())
            && !self.is_shared()
            && !self.cx.takes_snapshots()
            && found.as_ref().is_some_and(|found| found.record.is_some());
        let cause = Cause::Change { id, change, is_reload, needs_snapshot };
        self.converge(&Goal { table, version, cause }, &location, found).await.map(drop)
    }

    /// Brings the mirror of `before` to its new place. Returns what is there, and whether that may
    /// lack rows.
    async fn carry_over(
        &mut self,
        Announced { id, version, change, .. }: &Announced<'_>,
        (before, to): (&Arc<TableSchema>, Location),
        later: &[Announced<'_>],
    ) -> Result<(Option<Found>, bool)> {
        let table = change.table();
        let from = place(&self.store, before).await?;
        let is_overtaken = !before.has_name_of(table) && self.unstarted.remove(before.full_name());
        let old = self.find(&from).await?.filter(|old| {
            let old = self.occupancy(old);
            old.mirrors(before) || old.has_taken_in(id)
        });
        let Some((old, record)) = old.and_then(|old| old.record.clone().map(|it| (old, it))) else {
            return Ok((self.claim(&to, table, *version, false).await?, self.cx.takes_snapshots()));
        };
        self.outrank_record(&record, *version)?;
        if from == to {
            return Ok((Some(old), is_overtaken));
        }
        if self.profile.holds_documents {
            let is_covered = self.is_shared()
                && (change.has_unlogged_rows() || self.store.is_empty(&from).await?);
            if !is_covered {
                self.request(table).await?;
            }
            self.remove(before, *version, later).await?;
            return Ok((self.claim(&to, table, *version, false).await?, !is_covered));
        }
        let mut record = self.with_columns(record, before)?;
        self.finish_swap(&from, before, &mut record).await?;
        self.end_rebuild(&from, &record).await?;
        if record.change.as_deref() != Some(id) {
            record.take_in((id, *version), change, self.is_shared());
            record.owes_snapshot |= is_overtaken;
            self.save(&from, table, record).await?;
        }
        if self.claim(&to, table, *version, true).await?.is_some() {
            let problem = format!("{to} is in the way of {from}");
            return Err(Error::transient(problem).with_hint("drop or rename it").into_refusal());
        }
        self.store.rename(&from, &to).await?;
        Ok((self.find(&to).await?, is_overtaken))
    }

    async fn remove(
        &mut self,
        table: &Arc<TableSchema>,
        version: u64,
        later: &[Announced<'_>],
    ) -> Result<()> {
        // An online schema change swaps a table in. The mirror serves while that one is read.
        let next = later.iter().map(|it| it.change).find(|it| it.table().has_name_of(table));
        let is_replaced = next.is_some_and(|next| match next.before() {
            None => next.has_unlogged_rows() && !self.is_shared(),
            Some(_) => false,
        } || (self.profile.holds_documents && next.after().is_some()));
        if is_replaced && !self.settings.keeps_dropped {
            return Ok(());
        }
        if let Some(shard) = self.shard(&self.store.clone(), table)? {
            return if self.settings.keeps_dropped {
                Ok(())
            } else {
                self.leave(&shard, version).await
            };
        }
        let location = place(&self.store, table).await?;
        let found = self.find(&location).await?.filter(|it| self.occupancy(it).mirrors(table));
        let Some(mut record) = found.and_then(|found| found.record) else { return Ok(()) };
        self.end_rebuild(&location, &record).await?;
        if !self.settings.keeps_dropped {
            return self.store.drop(&location).await;
        }
        (record.source, record.rebuild) = (None, None);
        self.save(&location, table, record).await
    }

    /// What new transforms hide must not stay readable in the copies that were kept.
    async fn purge_copies(&self, live: &Location, change: &SchemaChange) -> Result<()> {
        let is_hidden = |name: &String| {
            change.steps().iter().any(|step| {
                matches!(step, SchemaStep::DropColumn(it) | SchemaStep::AlterColumn(it) if it == name)
            })
        };
        for (location, found) in self.kept_copies(live).await? {
            let Some(record) = self.occupancy(&found).own_record().cloned() else { continue };
            let mut copy = prepared(location, change.table(), record);
            let position = |record: &Record| {
                record.columns.iter().position(|it| it.source.as_ref().is_some_and(is_hidden))
            };
            while let Some(index) = position(&copy.record) {
                let name = copy.record.columns.remove(index).name;
                // Such a column cannot go alone.
                if found.columns.iter().any(|it| it.name == name && it.is_fixed) {
                    self.store.truncate(&copy, u64::MAX).await?;
                    continue;
                }
                self.store.alter(&copy, &[Alteration::Drop(name)]).await?;
            }
        }
        Ok(())
    }
}
