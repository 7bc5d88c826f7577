//! Whose a table is, and what becomes of one that is in a mirror's way.

use std::sync::Arc;

use cdc_core::{Error, Result, TableSchema};

use super::{Catalog, prepared};
use crate::mirror::{Destination, Found, Location, Profile, Record, owner::Owner, record::name_of};

/// A table, as one pipeline sees it.
pub(in crate::mirror) struct Occupancy<'a> {
    pub(in crate::mirror) found: &'a Found,
    pub(in crate::mirror) writer: Owner,
}

impl Occupancy<'_> {
    pub(super) fn own_record(&self) -> Option<&Record> {
        self.found.record.as_ref().filter(|record| record.owner.matches(&self.writer))
    }

    pub(in crate::mirror) fn mirrors(&self, table: &TableSchema) -> bool {
        self.own_record().is_some_and(|record| record.source == name_of(table))
    }

    pub(super) fn has_taken_in(&self, id: &str) -> bool {
        self.own_record().is_some_and(|record| record.change.as_deref() == Some(id))
    }

    /// Whether `adopt` would take it over: another tool has filled it, or another pipeline.
    pub(in crate::mirror) fn is_adoptable(&self, table: &TableSchema) -> bool {
        match &self.found.record {
            None => self.found.has_rows,
            Some(Record { source, .. }) => {
                self.own_record().is_none() && (source.is_none() || *source == name_of(table))
            }
        }
    }

    /// Fails if it has rows that are not the table's, unless those are of one that was dropped.
    pub(in crate::mirror) fn check(
        &self,
        location: &Location,
        table: &TableSchema,
        profile: &Profile,
    ) -> Result<()> {
        let setting = profile.name_setting;
        let hint = format!("drop it, or give the table another {setting}");
        let error = match &self.found.record {
            None if !self.found.has_rows => return Ok(()),
            None => Error::fatal(format!("{location} has rows that no pipeline put there"))
                .with_hint(format!("{hint}; or set `adopt = true` to replace those rows")),
            Some(Record { source: source @ Some((namespace, name)), .. })
                if *source != name_of(table) =>
            {
                Error::fatal(format!("{location} mirrors {namespace}.{name}")).with_hint(hint)
            }
            // That is a mistake in the config, and as a rule concerns every table.
            Some(record) => {
                return record.owner.admit(&self.writer, location, profile.place_setting);
            }
        };
        Err(error.into_refusal())
    }
}

impl<D: Destination> Catalog<D> {
    /// Returns what is at `location`, after clearing away a mirror that is of no use to `table`.
    pub(super) async fn claim(
        &mut self,
        location: &Location,
        table: &Arc<TableSchema>,
        version: u64,
        starts_afresh: bool,
    ) -> Result<Option<Found>> {
        let Some(mut found) = self.find(location).await? else { return Ok(None) };
        // With no way to read the table, the rows of another tool could never be replaced.
        let can_adopt = !self.is_shared() || found.record.is_some() || self.profile.holds_documents;
        if self.settings.adopts && can_adopt && self.occupancy(&found).is_adoptable(table) {
            found.record = Some(self.adopt(location, &found, table, version).await?);
        }
        self.occupancy(&found).check(location, table, &self.profile)?;
        let Some(record) = &found.record else { return Ok(Some(found)) };
        self.outrank_record(record, version)?;
        if record.source.is_some() && !starts_afresh {
            return Ok(Some(found));
        }
        self.end_rebuild(location, record).await?;
        self.discard(location, location, self.settings.keeps_dropped || record.source.is_none())
            .await?;
        // A store only empties a table that is the user's.
        if found.is_permanent { self.find(location).await } else { Ok(None) }
    }

    /// The old rows go on serving until the snapshot's end, except those that would outrank ours.
    /// A snapshot that is under way does not count, since a spool can hold an old one.
    async fn adopt(
        &self,
        location: &Location,
        found: &Found,
        table: &Arc<TableSchema>,
        version: u64,
    ) -> Result<Record> {
        let record = match found.record.clone() {
            Some(record) => record,
            None => Record::new(table, self.store.design(table)?),
        };
        self.outrank_record(&record, version)?;
        let (owner, owes_snapshot) = (Owner::of_sink(&self.cx), !self.is_shared());
        let mut mirror = prepared(location.clone(), table, record);
        let record = &mut mirror.record;
        (record.owner, record.owes_snapshot) = (owner, owes_snapshot);
        (record.change, record.version) = (None, 0);
        if found.record.is_none() {
            self.store.admit(&mirror).await?;
        }
        if owes_snapshot {
            self.store.clear_later_versions(&mirror, version).await?;
        }
        self.store.alter(&mirror, &[]).await.map(|()| mirror.record)
    }

    /// Drops the table at `location`, or keeps it under the first free name after `live`.
    pub(super) async fn discard(
        &self,
        location: &Location,
        live: &Location,
        keeps: bool,
    ) -> Result<()> {
        if !keeps {
            return self.store.drop(location).await;
        }
        let count = self.kept_copies(live).await?.len();
        self.store.rename(location, &kept_copy(live, count + 1)).await
    }

    pub(super) async fn kept_copies(&self, live: &Location) -> Result<Vec<(Location, Found)>> {
        let mut copies = Vec::new();
        loop {
            let location = kept_copy(live, copies.len() + 1);
            match self.find(&location).await? {
                Some(found) => copies.push((location, found)),
                None => return Ok(copies),
            }
        }
    }
}

fn kept_copy(live: &Location, number: usize) -> Location {
    live.with_suffix(&format!("_dropped_{number}"))
}
