//! Rewrites rows and schema changes by a mapping for each table.

use std::{collections::HashSet, sync::Arc};

use cdc_core::{
    Batch, BatchBuilder, Change, Error, Event, Meta, Result, SchemaChange, SchemaStep, TableSchema,
    Value, transform::PlannedTable,
};

use super::Mask;
use crate::{cache::Cache, scope::Scope};

/// What becomes of one table.
pub(super) struct Mapping {
    pub(super) schema: Arc<TableSchema>,
    /// For each column, the one that it was, and whether it is masked.
    pub(super) picks: Vec<(usize, bool)>,
    /// The user has named each column that it keeps.
    pub(super) is_explicit: bool,
}

pub(super) trait Edit {
    fn mapping(&self, table: &TableSchema) -> Result<Mapping>;

    fn mask(&self) -> Option<&Mask> {
        None
    }
}

pub(super) struct Reshaper<E> {
    pub(super) edit: E,
    pub(super) scope: Scope,
    /// With none, the table stays as it is.
    mappings: Cache<Option<Mapping>>,
    builder: BatchBuilder,
}

impl Mapping {
    pub(super) fn of_all_columns(schema: Arc<TableSchema>) -> Self {
        let picks = (0..schema.columns().len()).map(|index| (index, false)).collect();
        Self { schema, picks, is_explicit: false }
    }

    fn place_of(&self, origin: usize) -> Option<usize> {
        self.picks.iter().position(|(index, _)| *index == origin)
    }
}

fn mapping(edit: &impl Edit, scope: &Scope, table: &TableSchema) -> Result<Option<Mapping>> {
    if !scope.covers(table)? {
        return Ok(None);
    }
    let mapping = edit.mapping(table).map_err(|error| error.context(table.full_name()))?;
    let mut names = HashSet::new();
    if let Some(twin) = mapping.schema.columns().iter().find(|it| !names.insert(it.name())) {
        let problem = format!("two columns would have the name {}", twin.name());
        return Err(Error::fatal(problem)
            .context(table.full_name())
            .with_hint("rename one of them first"));
    }
    let has_masks = mapping.picks.iter().any(|(_, is_masked)| *is_masked);
    Ok((has_masks || *mapping.schema != *table).then_some(mapping))
}

impl<E: Edit> Reshaper<E> {
    pub(super) fn new(edit: E) -> Self {
        Self { edit, scope: Scope::all(), mappings: Cache::new(), builder: BatchBuilder::new() }
    }

    pub(super) fn plan(&self, table: &mut PlannedTable) -> Result<()> {
        let Some(Mapping { schema, picks, .. }) = mapping(&self.edit, &self.scope, table.schema())?
        else {
            return Ok(());
        };
        for (origin, _) in picks.iter().filter(|(_, is_masked)| *is_masked) {
            table.mask(
                *origin,
                &self.edit.mask().map(Mask::fingerprint).transpose()?.unwrap_or_default(),
            );
        }
        if schema.key().is_empty() && !table.schema().key().is_empty() {
            table.need_old_values("delivering it without its key");
        }
        table.reshape(schema, |index| picks.get(index).map(|(origin, _)| *origin));
        Ok(())
    }

    fn cached(&mut self, table: &Arc<TableSchema>) -> Result<Option<&Mapping>> {
        Ok(self.mappings.get(table, || mapping(&self.edit, &self.scope, table))?.as_ref())
    }

    pub(super) fn apply(&mut self, batch: Batch) -> Result<Batch> {
        let mut is_touched = false;
        for event in batch.events() {
            is_touched = match (event, event.meta()) {
                (Event::Schema(..), _) => true,
                (Event::Cascade(..), _) => false,
                (_, meta) => {
                    meta.map(|it| self.cached(it.schema())).transpose()?.flatten().is_some()
                }
            };
            if is_touched {
                break;
            }
        }
        if !is_touched {
            return Ok(batch);
        }
        let outcome = batch.events().try_for_each(|event| self.add(event));
        let reshaped = self.builder.finish();
        outcome.map(|()| reshaped)
    }

    #[inline]
    fn add(&mut self, event: Event<'_>) -> Result<()> {
        let Some(meta) = event.meta() else { return self.builder.copy(event) };
        if let Event::Schema(_, change) = event {
            return self.add_schema_change(meta, change);
        }
        let Self { edit, scope, mappings, builder } = self;
        // What a statement is about has no columns, and would push the table out of the cache.
        let subject;
        let mapping = match event {
            // The pipeline rewrites it by the plan.
            Event::Cascade(..) => &None,
            Event::Message(..) => &None,
            Event::Statement(..) if meta.schema().name().is_empty() => &None,
            Event::Statement(..) => {
                subject = mapping(edit, scope, meta.schema())?;
                &subject
            }
            _ => mappings.get(meta.schema(), || mapping(edit, scope, meta.schema()))?,
        };
        let Some(mapping @ Mapping { schema, .. }) = mapping else { return builder.copy(event) };
        builder.join(meta.transaction())?;
        match event {
            Event::Change(change) => add_change(change, mapping, edit.mask(), builder),
            Event::Truncate(_) => builder.truncate(schema, meta.place()),
            Event::Statement(_, text) => builder.statement(schema, text, meta.place()),
            Event::SnapshotStart(_) => builder.snapshot_start(schema, meta.place()),
            Event::SnapshotEnd(_, since) => builder.snapshot_end(schema, since, meta.place()),
            _ => Err(Error::fatal(format!("cannot rewrite an event about {meta:?}"))
                .with_hint("upgrade cdc-transforms")),
        }
    }

    /// The statement is left out, since it no longer describes the change and may show too much.
    fn add_schema_change(&mut self, meta: Meta<'_>, change: &SchemaChange) -> Result<()> {
        let map = |table: &Arc<TableSchema>| {
            let found = mapping(&self.edit, &self.scope, table)?;
            Ok((found.is_some(), found.unwrap_or_else(|| Mapping::of_all_columns(table.clone()))))
        };
        let (old, new) =
            (change.before().map(map).transpose()?, change.after().map(map).transpose()?);
        let unlogged = change.has_unlogged_rows();
        let rewritten = match (old, new) {
            (Some((true, old)), None) => SchemaChange::drop(old.schema),
            (None, Some((true, new))) => {
                SchemaChange::create(new.schema).with_unlogged_rows(unlogged)
            }
            (Some((was_mapped, old)), Some((is_mapped, new))) if was_mapped || is_mapped => {
                let altered = alteration(change, old, new)?;
                let is_news = altered.before() != altered.after() || !altered.steps().is_empty();
                if !is_news && !altered.has_unlogged_rows() {
                    return Ok(());
                }
                altered
            }
            _ => change.clone(),
        };
        self.builder.join(meta.transaction())?;
        self.builder.schema_change(rewritten, meta.place())
    }
}

#[inline]
fn add_change(
    change: Change<'_>,
    mapping: &Mapping,
    mask: Option<&Mask>,
    builder: &mut BatchBuilder,
) -> Result<()> {
    let mut scratch = [0; 64];
    builder.change(&mapping.schema, change.op(), change.meta().place(), |row| {
        for image in change.before().into_iter().chain(change.after()) {
            for (origin, is_masked) in &mapping.picks {
                let value = image.at(*origin).unwrap_or(Value::Absent);
                match mask.filter(|_| *is_masked) {
                    Some(mask) => row.push(mask.apply(value, &mut scratch)?),
                    None => row.push(value),
                }
            }
        }
        Ok(())
    })?;
    change.label().map_or(Ok(()), |label| builder.label(label))
}

/// The change between two mapped tables.
fn alteration(change: &SchemaChange, old: Mapping, new: Mapping) -> Result<SchemaChange> {
    let (before, after) = (change.before().unwrap_or(change.table()), change.table());
    let mut is_stale = change.has_unlogged_rows();
    let mut origins = Vec::new();
    for (index, is_masked) in &new.picks {
        let column = &after.columns()[*index];
        let earlier = former_name(change, column.name());
        let earlier =
            earlier.and_then(|name| before.columns().iter().position(|it| it.name() == name));
        let place = earlier.and_then(|earlier| old.place_of(earlier));
        origins.push(place);
        let Some(earlier) = earlier.map(|index| &before.columns()[index]) else { continue };
        let was_masked = place.is_some_and(|place| old.picks[place].1);
        if (place.is_none() || was_masked) && !is_masked && !new.is_explicit {
            let (was, is) = (earlier.name(), column.name());
            return Err(Error::fatal(format!(
                "{}.{was} is hidden, and a rename would deliver it as {}.{is}",
                before.full_name(),
                after.full_name()
            ))
            .with_hint("have the transform cover both the old name and the new"));
        }
        is_stale |= place.is_none()
            || was_masked != *is_masked
            || (*is_masked && earlier.data_type() != column.data_type());
    }
    Ok(SchemaChange::between(old.schema, new.schema, |index| origins[index])
        .with_unlogged_rows(is_stale)
        .with_removed_rows(change.removed_rows().cloned()))
}

/// Unless the column is new.
fn former_name<'a>(change: &'a SchemaChange, name: &'a str) -> Option<&'a str> {
    change.steps().iter().rev().try_fold(name, |name, step| match step {
        SchemaStep::AddColumn(added) if added == name => None,
        SchemaStep::RenameColumn(old, new) if new == name => Some(&**old),
        _ => Some(name),
    })
}
