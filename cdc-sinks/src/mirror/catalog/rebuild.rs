//! Replaces a mirror that cannot be altered, while it goes on serving.
//!
//! The steps are: request a snapshot, mark the live table as serving, and create the *shadow*. From
//! then on every change goes to the shadow. So it is whole at the end of any snapshot that began
//! later, and is swapped in. A schema change meanwhile starts all of that again.

use std::sync::Arc;

use cdc_core::{Error, Result, TableSchema};

use super::{
    Catalog,
    converge::{Cause, Goal, Outcome},
};
use crate::mirror::{
    Destination, Found, Location, Prepared, Record, places::place, record::Rebuild,
};

impl<D: Destination> Catalog<D> {
    /// Returns the table that takes the rows.
    pub(super) async fn rebuild(
        &mut self,
        goal: &Goal<'_>,
        location: &Location,
        (mut live, wanted): (Record, Record),
    ) -> Result<Prepared> {
        let mut record = live.clone().shaped_as(wanted);
        if self.comes_with_snapshot(goal) || self.has_nothing_to_lose(goal, location).await? {
            record.owes_snapshot = false;
            let mirror = goal.at(location, record);
            self.store.drop(location).await?;
            return self.store.create(&mirror, None).await.map(|()| mirror);
        }
        self.request(goal.table).await?;
        self.cx.warnings().announce(
            &format!("{}_table_rebuilt", self.profile.kind),
            format_args!("{location} cannot be altered, so it is not updated until its table has been read again"),
        );
        self.drop_shadow(location).await?;
        let must_be_dropped =
            goal.is_reload() || live.rebuild == Some(Rebuild::Serving { must_be_dropped: true });
        (live.rebuild, live.owes_snapshot) = (Some(Rebuild::Serving { must_be_dropped }), true);
        self.save(location, goal.table, live).await?;

        // The debt marks it as unfinished, for a store that creates it in several steps.
        (record.rebuild, record.owes_snapshot) =
            (Some(Rebuild::Shadow { since: goal.version }), true);
        let mut shadow = goal.at(&location.shadow(), record);
        self.store.create(&shadow, Some(location)).await?;
        shadow.record.owes_snapshot = false;
        self.store.alter(&shadow, &[]).await?;
        Ok(shadow)
    }

    /// Gives nothing if there is no shadow to go on with.
    pub(super) async fn alter_shadow(
        &mut self,
        goal: &Goal<'_>,
        live: &Location,
    ) -> Result<Option<Outcome>> {
        let Cause::Rows { .. } = goal.cause else { return Ok(None) };
        let is_sound = |found: &Found| {
            let record = found.record.as_ref().filter(|record| !record.owes_snapshot);
            self.occupancy(found).mirrors(goal.table) && record.is_some_and(|it| !it.is_serving())
        };
        let Some(shadow) = self.find_shadow(live).await?.filter(is_sound) else { return Ok(None) };
        self.alter(goal, &live.shadow(), Some(shadow)).await.map(Some)
    }

    /// Call it once the shadow is whole.
    pub(in crate::mirror) async fn swap(&self, shadow: &Prepared) -> Result<()> {
        let location = place(&self.store, &shadow.table).await?;
        self.store.swap(&location, &shadow.location).await?;
        // The stored one may have been guarded since.
        let stored = self.find(&location).await?.and_then(|found| found.record);
        let mut record = stored.unwrap_or_else(|| shadow.record.clone());
        self.finish_swap(&location, &shadow.table, &mut record).await
    }

    /// If the live table has just been swapped in, clears the old one away.
    pub(super) async fn finish_swap(
        &self,
        location: &Location,
        table: &Arc<TableSchema>,
        record: &mut Record,
    ) -> Result<()> {
        if !matches!(record.rebuild, Some(Rebuild::Shadow { .. })) {
            return Ok(());
        }
        self.end_rebuild(location, record).await?;
        record.rebuild = None;
        self.save(location, table, record.clone()).await
    }

    /// Leaves nothing beside a live table with this record.
    pub(super) async fn end_rebuild(&self, location: &Location, live: &Record) -> Result<()> {
        if live.rebuild.is_none() {
            return Ok(());
        }
        let Some(found) = self.find_shadow(location).await? else { return Ok(()) };
        let may_be_kept = Some(Rebuild::Serving { must_be_dropped: false });
        let keeps =
            self.settings.keeps_dropped && found.record.is_some_and(|it| it.rebuild == may_be_kept);
        self.discard(&location.shadow(), location, keeps).await
    }

    /// What a rebuild has left beside the live table.
    pub(super) async fn find_shadow(&self, live: &Location) -> Result<Option<Found>> {
        Ok(self.find(&live.shadow()).await?.filter(|found| self.is_of_rebuild(found)))
    }

    /// An owner that was replaced by `adopt` can have left it.
    fn is_of_rebuild(&self, found: &Found) -> bool {
        let is_own = self.settings.adopts || self.occupancy(found).own_record().is_some();
        is_own && found.record.as_ref().is_some_and(|record| record.rebuild.is_some())
    }

    async fn drop_shadow(&self, live: &Location) -> Result<()> {
        let shadow = live.shadow();
        match self.find(&shadow).await? {
            None => Ok(()),
            Some(found) if self.is_of_rebuild(&found) => self.store.drop(&shadow).await,
            Some(_) => Err(Error::fatal(format!("{shadow} is in the way of a rebuild of {live}"))
                .with_hint("drop or rename it")
                .into_refusal()),
        }
    }
}
