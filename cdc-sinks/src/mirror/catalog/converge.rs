//! Brings one mirror into the shape that its source has.

use std::sync::Arc;

use cdc_core::{Error, Result, SchemaChange, TableSchema};

use super::{Catalog, RELOAD, prepared};
use crate::mirror::{
    Destination, ExistingColumn, Found, Location, Method, MirrorColumn, Prepared, Record,
    owner::Owner, plan::AlterPlan,
};

pub(super) struct Goal<'a> {
    pub(super) table: &'a Arc<TableSchema>,
    /// That of the event.
    pub(super) version: u64,
    pub(super) cause: Cause<'a>,
}

pub(super) enum Cause<'a> {
    /// Its rows have begun to come.
    Rows {
        origin: Option<String>,
        /// The columns that need room for values that do not fit.
        unfit: &'a [usize],
    },
    Change {
        id: &'a str,
        change: &'a SchemaChange,
        /// New transforms made it, and not the source.
        is_reload: bool,
        /// The mirror may lack rows.
        needs_snapshot: bool,
    },
}

impl Goal<'_> {
    pub(super) fn is_reload(&self) -> bool {
        matches!(self.cause, Cause::Change { is_reload: true, .. })
    }

    pub(super) fn at(&self, location: &Location, record: Record) -> Prepared {
        let change_version = matches!(self.cause, Cause::Change { .. }).then_some(self.version);
        Prepared { change_version, ..prepared(location.clone(), self.table, record) }
    }
}

/// What has become of a mirror.
pub(super) enum Outcome {
    Done(Box<Prepared>),
    /// Its record, relabelled, and that of a table to take its place.
    MustRebuild(Box<(Record, Record)>),
}

impl<D: Destination> Catalog<D> {
    /// Creates, alters or rebuilds the mirror. Returns the table that takes its rows.
    pub(super) async fn converge(
        &mut self,
        goal: &Goal<'_>,
        location: &Location,
        mut found: Option<Found>,
    ) -> Result<Prepared> {
        let mut for_shadow = None;
        if let Some(record) = found.as_mut().and_then(|found| found.record.as_mut()) {
            self.finish_swap(location, goal.table, record).await?;
            if record.is_serving() {
                match self.alter_shadow(goal, location).await? {
                    Some(Outcome::Done(shadow)) if !shadow.record.owes_snapshot => {
                        return Ok(*shadow);
                    }
                    // It has the side columns that the shadow had been given.
                    Some(Outcome::MustRebuild(records)) => for_shadow = Some(records.1),
                    _ => {}
                }
            }
        }
        match self.alter(goal, location, found).await? {
            Outcome::Done(mirror) => Ok(*mirror),
            Outcome::MustRebuild(records) => {
                self.rebuild(goal, location, (records.0, for_shadow.unwrap_or(records.1))).await
            }
        }
    }

    pub(super) async fn alter(
        &mut self,
        goal: &Goal<'_>,
        location: &Location,
        found: Option<Found>,
    ) -> Result<Outcome> {
        let (mut record, wanted, actual) = self.relabel(goal, location, found.as_ref()).await?;
        let Some(found) = found else {
            self.request_if_owed(&record, goal.table).await?;
            let mirror = goal.at(location, record.shaped_as(wanted));
            return self.store.create(&mirror, None).await.map(|()| Outcome::Done(mirror.into()));
        };
        if found.record.is_none() {
            self.store.admit(&goal.at(location, wanted.clone())).await?;
        }
        let plan = match self.plan(goal, location, (record.clone(), &wanted), &actual).await? {
            Some(plan) => plan,
            None if found.is_permanent => {
                record.owes_snapshot = true;
                // The types and the key stay as the user has them, and the other alterations are made.
                let rest = match self.profile.holds_documents {
                    true => None,
                    false => {
                        self.plan(goal, location, (record.typed_as(&wanted), &wanted), &actual)
                            .await?
                    }
                };
                rest.unwrap_or_else(|| AlterPlan {
                    steps: Vec::new(),
                    record: record.shaped_as(wanted),
                })
            }
            None => return Ok(Outcome::MustRebuild(Box::new((record, wanted)))),
        };
        self.carry_out(goal, location, plan, found.record).await.map(|it| Outcome::Done(it.into()))
    }

    /// The record as this event leaves it, the one that is wanted, and the columns that are there.
    async fn relabel(
        &mut self,
        goal: &Goal<'_>,
        location: &Location,
        found: Option<&Found>,
    ) -> Result<(Record, Record, Vec<ExistingColumn>)> {
        let (table, is_shared) = (goal.table, self.is_shared());
        let stored = found.and_then(|found| found.record.clone());
        let design = match stored.as_ref().filter(|record| !record.is_bare) {
            Some(record) => self.store.redesign(table, record),
            None => self.store.design(table),
        };
        let mut wanted = Record::new(table, design?);
        let is_new = stored.is_none();
        let before = match &goal.cause {
            Cause::Change { change, .. } => change.before().unwrap_or(table),
            Cause::Rows { .. } => table,
        };
        let mut record = self.with_columns(stored.unwrap_or_else(|| wanted.clone()), before)?;
        record.owner = Owner::of_sink(&self.cx).or(&record.owner);
        if !is_shared && record.run < *self.run.get_or_insert(goal.version) {
            record.run = goal.version;
        }
        // The server finishes an alteration whose client has died, unless it dies too.
        if is_shared
            && std::mem::take(&mut record.owes_snapshot)
            && found.is_some_and(|found| found.has_outlived_server)
        {
            return Err(Error::fatal(format!(
                "an ALTER of {location} was cut short and its server has restarted since, so a \
                 column may have lost its values"
            ))
            .with_hint(RELOAD));
        }
        let actual = match self.profile.holds_documents {
            true => {
                let field = |it: &MirrorColumn| ExistingColumn {
                    name: it.name.clone(),
                    type_name: it.type_name.clone(),
                    is_fixed: false,
                };
                record.columns.iter().map(field).collect()
            }
            false => found.map(|found| found.columns.clone()).unwrap_or_default(),
        };

        if let Cause::Change { id, change, needs_snapshot, .. } = goal.cause
            && record.change.as_deref() != Some(id)
        {
            match is_new {
                true => (record.change, record.version) = (Some(id.into()), goal.version),
                false => record.take_in((id, goal.version), change, is_shared),
            }
            record.owes_snapshot |= needs_snapshot;
        }
        self.make_room(goal, location, (&record, &mut wanted), found).await?;
        if let Cause::Rows { origin, .. } = &goal.cause {
            record.origin.clone_from(origin);
            match is_shared {
                true => record.cover(&mut wanted, &actual),
                false => _ = record.expect(table),
            }
        }
        Ok((record, wanted, actual))
    }

    pub(super) fn with_columns(&self, record: Record, table: &Arc<TableSchema>) -> Result<Record> {
        match record.is_bare {
            true => Ok(record.shaped_as(Record::new(table, self.store.design(table)?))),
            false => Ok(record),
        }
    }

    /// Gives `wanted` the side columns that the mirror has, and those that it needs now.
    async fn make_room(
        &self,
        goal: &Goal<'_>,
        location: &Location,
        (record, wanted): (&Record, &mut Record),
        found: Option<&Found>,
    ) -> Result<()> {
        let unfit = match goal.cause {
            Cause::Rows { unfit, .. } => unfit,
            Cause::Change { .. } => &[],
        };
        for mut column in std::mem::take(&mut wanted.columns) {
            let mut known = record.columns.iter().filter(|it| it.source == column.source);
            let gives_old_rows_unfit_value = column.has_unfit_default
                && known.clone().next().is_none()
                && !self.store.is_empty(location).await?;
            // Another process may have added it, and then have had its record overwritten.
            let is_there =
                |found: &Found| found.columns.iter().any(|it| it.name == column.side_name());
            let needs_room = gives_old_rows_unfit_value
                || known.any(|it| it.is_side)
                || unfit.iter().any(|index| column.source_in(goal.table) == Some(*index))
                || (self.is_shared() && found.is_some_and(is_there));
            let is_key =
                column.source_in(goal.table).is_some_and(|it| goal.table.key().contains(&it));
            let side_type =
                (needs_room && !is_key).then(|| self.store.make_room(&mut column)).transpose()?;
            column.has_unfit_default = false;
            let side = side_type.map(|type_name| MirrorColumn {
                has_unfit_default: gives_old_rows_unfit_value,
                ..column.side(type_name)
            });
            wanted.columns.extend([column].into_iter().chain(side));
        }
        Ok(())
    }

    /// Gives none if the table must be rebuilt.
    async fn plan(
        &self,
        goal: &Goal<'_>,
        location: &Location,
        (mut record, wanted): (Record, &Record),
        actual: &[ExistingColumn],
    ) -> Result<Option<AlterPlan>> {
        if record.is_serving() || !self.store.keeps_layout(&record.layout, &wanted.layout) {
            return Ok(None);
        }
        record.layout.clone_from(&wanted.layout);
        // What a transform hides is to be gone.
        let keeps = self.settings.keeps_dropped && !goal.is_reload();
        let convert = |old: &_, new: &_| self.store.convert(goal.table, old, new);
        let Some(mut plan) = AlterPlan::new(record, actual, wanted, keeps, convert)? else {
            return Ok(None);
        };
        let mirror = goal.at(location, plan.record.clone());
        let method = self.store.method(&mirror, &plan.alterations()).await?;
        if method == Method::InPlaceThenRead && !self.comes_with_snapshot(goal) {
            plan.record.owes_snapshot = true;
            plan.steps.iter_mut().for_each(|(_, record)| record.owes_snapshot = true);
        }
        Ok(Some(plan).filter(|_| method != Method::Rebuild))
    }

    /// From Kafka, such a change is followed by the snapshot that its capture takes.
    pub(super) fn comes_with_snapshot(&self, goal: &Goal<'_>) -> bool {
        self.is_shared()
            && self.profile.holds_documents
            && matches!(goal.cause, Cause::Change { change, .. } if change.needs_snapshot())
    }

    async fn carry_out(
        &mut self,
        goal: &Goal<'_>,
        location: &Location,
        mut plan: AlterPlan,
        mut stored: Option<Record>,
    ) -> Result<Prepared> {
        if plan.record.owes_snapshot && self.has_nothing_to_lose(goal, location).await? {
            plan.record.owes_snapshot = false;
        }
        self.request_if_owed(&plan.record, goal.table).await?;
        let mut last = Vec::new();
        for (alteration, record) in plan.steps {
            if self.profile.holds_documents {
                last.push(alteration);
                continue;
            }
            let mirror = goal.at(location, record);
            self.store.alter(&mirror, &[alteration]).await?;
            stored = Some(mirror.record);
        }
        let mirror = goal.at(location, plan.record);
        if !last.is_empty() || stored.as_ref() != Some(&mirror.record) {
            self.store.alter(&mirror, &last).await?;
        }
        Ok(mirror)
    }

    /// Other processes wait at a schema change, so an empty mirror stays so.
    pub(super) async fn has_nothing_to_lose(&self, goal: &Goal<'_>, at: &Location) -> Result<bool> {
        let is_announced = matches!(goal.cause, Cause::Change { .. });
        Ok(self.is_shared() && is_announced && self.store.is_empty(at).await?)
    }

    async fn request_if_owed(&mut self, record: &Record, table: &TableSchema) -> Result<()> {
        match record.owes_snapshot && !self.awaited.contains(table.full_name()) {
            true => self.request(table).await,
            false => Ok(()),
        }
    }
}
