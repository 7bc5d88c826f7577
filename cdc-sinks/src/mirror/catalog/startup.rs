//! Compares the mirrors with the checkpoint, either of which may have been lost or restored.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use cdc_core::{Error, Result, TableSchema, sink::Downtime};

use super::{Catalog, shards::Membership};
use crate::mirror::{Destination, Location, Prepared, Record, owner::Owner, places};

/// A run gives out at most so many versions before it reserves more, by which time the clock has
/// passed them.
pub(super) const VERSIONS_OF_A_RUN: u64 = 1 << 32;
/// No pipeline gave out a version from here on, and there would be little room above it.
const IMPLAUSIBLE_VERSION: u64 = (1 << 63) - (1 << 48);

/// The tables that an earlier start has asked for, whose rows may still be in a spool. That opens its
/// sink again and again under one checkpoint.
pub(in crate::mirror) type Healed = HashSet<String>;

pub(super) fn unix_micros(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

impl<D: Destination> Catalog<D> {
    /// Has the tables read again whose mirrors are gone, or have had a write that must not be replayed.
    /// All are, if any mirror has been written by a later run than the checkpoint's, since the log
    /// would replay on top of its own future.
    pub(in crate::mirror) async fn heal(&mut self, healed: &mut Healed) -> Result<()> {
        if !self.cx.repeats_versions() {
            healed.clear();
        }
        let tables = self.cx.delivered_tables()?;
        let tables = tables.iter().filter(|table| !self.cx.is_paused(table));
        let (tables, locations): (Vec<_>, Vec<_>) =
            tables.filter_map(|table| Some((table, self.store.locate(table).ok()?))).unzip();
        let records = self.own_records(&tables, &locations).await?;
        let writer = Owner::of_sink(&self.cx);
        let own = records.iter().flatten().filter(|record| record.owner.matches(&writer));
        // Nothing of this pipeline's has been written here since the oldest.
        let downtime = self.cx.downtimes().into_iter().next();
        let end = downtime.as_ref().map(Downtime::versions_end);
        let later_run =
            own.map(|record| record.run).max().filter(|run| end.is_some_and(|end| *run >= end));

        let saved_at = downtime.map(|it| unix_micros(it.times().start));
        let is_newer = |record: &Record| saved_at.is_some() && record.guarded_at >= saved_at;
        let is_wrong = |record: &Option<Record>| {
            later_run.is_some() || record.as_ref().map_or(self.cx.takes_snapshots(), is_newer)
        };
        let wrong: Vec<_> = (0..tables.len()).filter(|it| is_wrong(&records[*it])).collect();
        let new: Vec<_> =
            wrong.iter().filter(|it| !healed.contains(tables[**it].full_name())).collect();
        if let Some(&&first) = new.first() {
            let cause = match &records[first] {
                None if later_run.is_none() => {
                    format!("there is no mirror at {}", locations[first])
                }
                _ => "the mirrors are newer than the checkpoint".into(),
            };
            self.cx.warnings().announce(
                &format!("{}_mirror_healed", self.profile.kind),
                format_args!("{cause}; tables to be read again: {}", new.len()),
            );
            self.cx.snapshot_all(&new.iter().map(|it| &**tables[**it]).collect::<Vec<_>>()).await?;
            later_run.map_or(Ok(()), |run| self.outrank(run.saturating_add(VERSIONS_OF_A_RUN)))?;
        }
        let requested: HashSet<_> =
            wrong.into_iter().map(|it| tables[it].full_name().to_string()).collect();
        self.unstarted.extend(requested.iter().cloned());
        self.awaited.extend(requested.iter().cloned());
        *healed = requested;
        Ok(())
    }

    /// `locations` are their usual places.
    async fn own_records(
        &mut self,
        tables: &[&Arc<TableSchema>],
        locations: &[Location],
    ) -> Result<Vec<Option<Record>>> {
        let distinct = Vec::from_iter(HashSet::<_>::from_iter(locations.iter().cloned()));
        let stored = self.store.records(&distinct).await?;
        let stored: HashMap<_, _> = distinct.into_iter().zip(stored).collect();
        let (writer, mut records) = (Owner::of_sink(&self.cx), Vec::new());
        for (table, usual) in tables.iter().zip(locations) {
            let found = (usual.clone(), stored.get(usual).cloned().flatten());
            let (location, record) = places::settle(&self.store, table, found).await?;
            if let Some(shards) = record.as_ref().and_then(|it| it.shards.as_ref())
                && let Some(member) = shards.member(&writer).filter(|it| it.owner.matches(&writer))
            {
                let (created_at, table) = (shards.created_at, (*table).clone());
                self.memberships.entry(location).or_insert_with(|| Membership {
                    created_at,
                    member: member.clone(),
                    table,
                });
            }
            records.push(record.and_then(|it| it.for_table(&writer, table)));
        }
        Ok(records)
    }

    /// Call it before a write that would go wrong if the event of this version were replayed.
    pub(in crate::mirror) async fn guard(
        &mut self,
        table: &Arc<TableSchema>,
        version: u64,
    ) -> Result<()> {
        if !self.cx.snapshot_if_replayed(table, version).await? {
            return Ok(());
        }
        let Some(mut mirror) = self.written(table).await? else { return Ok(()) };
        let now = Some(unix_micros(SystemTime::now()));
        if mirror.origin.is_some() {
            return self.update_membership(&mirror.location, |it| it.guarded_at = now).await;
        }
        mirror.record.guarded_at = now;
        self.store.alter(&mirror, &[]).await
    }

    /// A pipeline that has lost its checkpoint takes its versions from the clock, which its earlier
    /// runs may have been ahead of.
    pub(super) fn outrank_record(&self, record: &Record, version: u64) -> Result<()> {
        match record.run > version && !self.cx.repeats_versions() {
            true => self.outrank(record.run.saturating_add(VERSIONS_OF_A_RUN)),
            false => Ok(()),
        }
    }

    pub(super) async fn outrank_rows(&self, mirror: &Prepared, version: u64) -> Result<()> {
        let later = self.store.later_version(mirror, version).await?;
        later.map_or(Ok(()), |later| self.outrank(later))
    }

    pub(super) fn outrank(&self, version: u64) -> Result<()> {
        if version < IMPLAUSIBLE_VERSION {
            return self.cx.require_versions_above(version);
        }
        Err(Error::fatal("its mirror has rows of later versions than a pipeline can give out")
            .with_hint("delete those rows, or drop the mirror")
            .into_refusal())
    }
}
