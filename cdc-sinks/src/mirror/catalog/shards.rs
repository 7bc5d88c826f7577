//! Keeps this pipeline's part of the mirrors that [several tables share](crate::mirror::shard).

use std::{sync::Arc, time::SystemTime};

use cdc_core::{DataType, Error, Result, SchemaChange, SchemaStep, TableSchema};

use super::{
    Catalog,
    changes::Announced,
    startup::{VERSIONS_OF_A_RUN, unix_micros},
};
use crate::mirror::{
    Alteration, Destination, Location, Method, Prepared,
    owner::Owner,
    record::name_of,
    shard::{Member, Shard, Shards},
};

/// Another pipeline can undo each write of the record.
const MOST_WRITES: usize = 20;

/// What this run has stored in a shared mirror, or has found there.
pub(super) struct Membership {
    pub(super) created_at: u64,
    pub(super) member: Member,
    /// One of its tables.
    pub(super) table: Arc<TableSchema>,
}

impl<D: Destination> Catalog<D> {
    pub(super) fn shard<'a>(
        &self,
        store: &'a D,
        table: &'a Arc<TableSchema>,
    ) -> Result<Option<Shard<'a, D>>> {
        Shard::of(store, table, Owner::of_shard(&self.cx))
    }

    pub(super) async fn written_shard(&self, shard: &Shard<'_, D>) -> Result<Option<Prepared>> {
        match self.find(&shard.location).await? {
            Some(found) if found.record.as_ref().is_some_and(|it| it.shards.is_some()) => {
                shard.check(&found, self.settings.adopts)?;
                shard.as_stored(&found)
            }
            _ => Ok(None),
        }
    }

    /// Makes or widens the mirror. The table is read unless it is being, or has had its rows there.
    /// A schema change `is_announced`, unlike rows that come in a new shape.
    pub(super) async fn join(
        &mut self,
        shard: &Shard<'_, D>,
        version: u64,
        unfit: &[usize],
        (mut is_being_read, mut is_announced): (bool, bool),
    ) -> Result<Prepared> {
        let Shard { table, location, .. } = shard;
        for writes in 0..MOST_WRITES {
            let found = self.find(location).await?;
            found.iter().try_for_each(|found| shard.check(found, self.settings.adopts))?;
            let mut mirror = shard.view(found.as_ref(), unix_micros(SystemTime::now()))?;
            let alterations = shard.plan(&mut mirror, found.as_ref(), unfit)?;
            let Some(shards) = &mut mirror.record.shards else { break };
            if let Some(rival) = shards.rival(&shard.writer, table).cloned() {
                if !std::mem::replace(&mut is_being_read, true) {
                    self.request(table).await?;
                }
                shards.set_member(self.displace(rival, table, version).await?);
            }
            let mut member = self.membership(shard, shards, version).await?;
            let is_new = name_of(table).is_some_and(|name| member.tables.insert(name));
            if is_new
                && !std::mem::replace(&mut is_being_read, true)
                && self.cx.takes_snapshots()
                && !self.is_shared()
            {
                self.request(table).await?;
            }
            // It had the room, so another pipeline has undone that with a lesser widening of its own.
            let is_retyped = alterations.iter().any(|it| matches!(it, Alteration::Retype(..)));
            if is_retyped
                && !is_new
                && !std::mem::replace(&mut is_announced, true)
                && !self.is_shared()
            {
                for (namespace, name) in &member.tables {
                    self.request(&TableSchema::named(namespace, name)).await?;
                }
            }
            shards.set_member(member.clone());
            let created_at = shards.created_at;
            let Some(found) = found else {
                self.store.create(&mirror, None).await?;
                continue;
            };
            if found.record.is_none() {
                self.store.admit(&mirror).await?;
            }
            // A store of documents has no columns to compare, and is told of the table once.
            let is_untold = self.profile.holds_documents && writes == 0;
            if self.profile.holds_documents
                && self.store.method(&mirror, &[]).await? == Method::Rebuild
            {
                return Err(shard.refusal(format!("a field of {location} has another type")));
            }
            let is_stored = found.record.is_some_and(|it| it.shards == mirror.record.shards);
            if is_stored && alterations.is_empty() && !is_untold {
                self.memberships.insert(
                    location.clone(),
                    Membership { created_at, member, table: (*table).clone() },
                );
                return Ok(mirror);
            }
            if alterations.is_empty() {
                self.store.alter(&mirror, &[]).await?;
            }
            for step in alterations.chunks(1) {
                self.store.alter(&mirror, step).await?;
            }
            if is_retyped {
                self.retyped.push(location.clone());
            }
        }
        Err(Error::transient(format!("other pipelines keep altering {location}")))
    }

    /// Deletes the rows that the table has there under another pipeline's name.
    async fn displace(
        &self,
        mut rival: Member,
        table: &Arc<TableSchema>,
        version: u64,
    ) -> Result<Member> {
        if rival.run > version {
            self.outrank(rival.run.saturating_add(VERSIONS_OF_A_RUN))?;
        }
        if let Some(old) = Shard::of(&self.store, table, rival.owner.clone())?
            && let Some(old) = self.written_shard(&old).await?
        {
            self.store.sweep(&old, version).await?;
        }
        rival.tables.retain(|it| Some(it) != name_of(table).as_ref());
        Ok(rival)
    }

    /// This pipeline's part of the record. Its tables are read if their rows there have gone, or are
    /// another source's.
    async fn membership(
        &mut self,
        shard: &Shard<'_, D>,
        shards: &Shards,
        version: u64,
    ) -> Result<Member> {
        let mut member = shards.member(&shard.writer).cloned().unwrap_or_default();
        let mut lost = Vec::new();
        if !member.owner.matches(&shard.writer) {
            lost.extend(member.tables.iter().cloned());
        }
        match self.memberships.get(&shard.location) {
            Some(known) if known.created_at == shards.created_at => {
                // Kafka's consumers each add to one member.
                let stored = std::mem::replace(&mut member, known.member.clone()).tables;
                member.tables.extend(stored.into_iter().filter(|_| self.is_shared()));
            }
            _ => lost.extend(
                self.memberships
                    .remove(&shard.location)
                    .into_iter()
                    .flat_map(|it| it.member.tables),
            ),
        }
        if member.run > version && !self.cx.repeats_versions() {
            self.outrank(member.run.saturating_add(VERSIONS_OF_A_RUN))?;
        }
        if self.is_shared() {
            lost.clear();
        }
        for (namespace, name) in lost {
            self.request(&TableSchema::named(&namespace, &name)).await?;
        }
        member.owner = shard.writer.clone().or(&member.owner);
        if !self.is_shared() && member.run < *self.run.get_or_insert(version) {
            member.run = version;
        }
        Ok(member)
    }

    /// Stores this pipeline's part of the record, if that has changed or has been overwritten.
    pub(super) async fn update_membership(
        &mut self,
        location: &Location,
        change: impl FnOnce(&mut Member),
    ) -> Result<()> {
        let Some(known) = self.memberships.get_mut(location) else { return Ok(()) };
        change(&mut known.member);
        let Membership { created_at, member, table } = &self.memberships[location];
        let Some(shard) = self.shard(&self.store, table)? else { return Ok(()) };
        let Some(mut mirror) = self.written_shard(&shard).await? else { return Ok(()) };
        match &mut mirror.record.shards {
            Some(shards)
                if shards.created_at == *created_at
                    && shards.member(&shard.writer) != Some(member) =>
            {
                shards.set_member(member.clone());
                self.store.alter(&mirror, &[]).await
            }
            _ => Ok(()),
        }
    }

    /// Call it at the end of a run, so that the next does not take its tables for lost.
    pub(in crate::mirror) async fn restore_memberships(&mut self) -> Result<()> {
        for location in Vec::from_iter(self.memberships.keys().cloned()) {
            self.update_membership(&location, |_| {}).await?;
        }
        Ok(())
    }

    /// For a table that is dropped, or goes by another name.
    pub(super) async fn leave(&mut self, shard: &Shard<'_, D>, version: u64) -> Result<()> {
        let Some(mirror) = self.written_shard(shard).await? else { return Ok(()) };
        self.store.sweep(&mirror, version).await?;
        let name = name_of(shard.table);
        self.update_membership(&shard.location, |it| {
            it.tables.retain(|it| Some(it) != name.as_ref())
        })
        .await
    }

    /// Nothing that it does goes wrong if it is done twice.
    pub(super) async fn alter_shard(
        &mut self,
        shard: &Shard<'_, D>,
        Announced { version, change, is_reload, .. }: &Announced<'_>,
    ) -> Result<()> {
        let (table, written) = (shard.table, self.written_shard(shard).await?);
        let is_known =
            |it: &Membership| name_of(table).is_some_and(|name| it.member.tables.contains(&name));
        let is_listed = |it: &Prepared| it.record.clone().for_table(&shard.writer, table).is_some();
        // The record may have been overwritten, and Kafka's consumers do not know each other's tables.
        let has_rows = written.as_ref().is_some_and(|it| {
            is_listed(it)
                || self.memberships.get(&shard.location).is_some_and(is_known)
                || self.is_shared() && change.before().is_some()
        });
        let is_renamed = change.before().is_some_and(|it| !it.has_name_of(table));
        let is_new = change.before().is_none() && !change.has_unlogged_rows();
        let is_read_anyway =
            change.needs_snapshot() && (self.is_shared() || self.cx.takes_snapshots());
        if let Some(mirror) = written.filter(|_| is_new || is_renamed) {
            self.store.sweep(&mirror, *version).await?;
        }
        let keeps = self.settings.keeps_dropped && !is_reload;
        let needs_read = !is_read_anyway
            && match is_renamed {
                true => !self.is_shared(),
                false => has_rows && (change.needs_snapshot() || changes_values(change, keeps)),
            };
        if needs_read {
            self.request(table).await?;
        }
        self.join(shard, *version, &[], (is_new || is_read_anyway || needs_read, true))
            .await
            .map(drop)
    }
}

/// Whether a table's rows are wrong afterwards, in a mirror that only gains columns.
fn changes_values(change: &SchemaChange, keeps_dropped: bool) -> bool {
    use DataType::{Enum, Int, Text, UInt};
    let column = |table: Option<&Arc<TableSchema>>, name: &str| {
        table?.columns().iter().find(|it| it.name() == name).cloned()
    };
    change.steps().iter().any(|step| match step {
        // The mirror may have kept an earlier column of that name.
        SchemaStep::AddColumn(name) => {
            keeps_dropped
                || column(change.after(), name).is_some_and(|it| {
                    // A store may need to mark an array that is NULL.
                    matches!(it.data_type(), DataType::Array(_))
                        || it.default_value().is_some_and(|it| it != cdc_core::Value::Null)
                })
        }
        SchemaStep::DropColumn(_) => !keeps_dropped,
        SchemaStep::AlterColumn(name) => {
            let [old, new] = [change.before(), change.after()].map(|it| column(it, name));
            match old
                .as_ref()
                .zip(new.as_ref())
                .map(|(old, new)| (old.data_type(), new.data_type()))
            {
                Some((Int(_) | UInt(_), Int(_) | UInt(_)) | (Text | Enum(_), Text | Enum(_))) => {
                    false
                }
                types => types.is_none_or(|(old, new)| old != new),
            }
        }
        _ => true,
    })
}
