//! The events for a statement, as seen through the table filter.
//!
//! A table that is renamed out of the filter is dropped, and one renamed into it is created. Where
//! one statement does both to one name, as online schema tools do, the table is altered.

use std::sync::Arc;

use cdc_core::{Result, SchemaChange, TableSchema};

use super::{
    Catalog, TableName, catalog::Entry, ddl_effect::DdlEffect, definition::Definition,
    shadow::is_shadow, steps::Comparison,
};

pub(super) struct SchemaChanges<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) is_captured: &'a (dyn Fn(&TableName) -> bool + Sync),
    pub(super) comparison: Comparison<'a>,
}

/// A table whose definition is unknown gets a schema with no columns.
pub(super) fn schema_of(
    name: &TableName,
    definition: Option<&Definition>,
) -> Result<Arc<TableSchema>> {
    definition.unwrap_or(&Definition::default()).schema(name)
}

impl SchemaChanges<'_> {
    /// Drops come first, then renames in the statement's order, and then new tables, so that no
    /// two tables have one name at the same time.
    pub(super) fn of(&self, ddl_effects: &mut [DdlEffect]) -> Result<Vec<SchemaChange>> {
        let (mut leaving, mut staying, mut entering) = (Vec::new(), Vec::new(), Vec::new());
        for ddl_effect in ddl_effects {
            let from = ddl_effect.from.clone().filter(|name| (self.is_captured)(name));
            let before = from.and_then(|name| Some((self.catalog.get(&name)?, name)));
            let is_captured = ddl_effect.to().is_some_and(self.is_captured);
            match before {
                Some((Entry::Sequence, _)) => {}
                Some((entry, name)) if is_captured && entry.latest().is_some() => {
                    staying.extend(self.moves(name, entry.latest(), ddl_effect)?);
                }
                before => {
                    let before = before.filter(|(_, name)| ddl_effect.to() != Some(name));
                    leaving
                        .extend(before.map(|(entry, name)| {
                            (name, entry.latest(), ddl_effect.to().is_some())
                        }));
                    entering.extend(is_captured.then_some(ddl_effect));
                }
            }
        }
        staying.sort_by_key(|(step, _)| *step);

        let mut arrivals = Vec::new();
        for ddl_effect in entering {
            let Some(name) = ddl_effect.to().cloned() else { continue };
            let is_passed_on = staying
                .iter()
                .filter_map(|(_, change)| change.after())
                .any(|schema| (schema.namespace(), schema.name()) == (&name.database, &name.table));
            let swapped = leaving.iter().position(|(left, old, is_renamed)| {
                *left == name && old.is_some() && *is_renamed && !is_passed_on
            });
            let replaced = swapped.and_then(|at| leaving.remove(at).1);
            let has_unlogged_rows = ddl_effect.has_unlogged_rows || ddl_effect.from.is_some();
            let was_shadow = ddl_effect.from.as_ref().is_some_and(|from| is_shadow(&from.table));
            match (&mut ddl_effect.entry, replaced) {
                (Entry::Known(new), Some(old)) => {
                    if was_shadow {
                        new.infer_renames(old);
                    }
                    arrivals.extend(self.comparison.changes((&name, old), (&name, new), true)?);
                }
                (Entry::Known(new), None) => {
                    // A swap in two statements must still show its renames to the transforms.
                    let before = new.before_renames().filter(|_| was_shadow);
                    let schema = before.as_ref().unwrap_or(new).schema(&name)?;
                    arrivals
                        .push(SchemaChange::create(schema).with_unlogged_rows(has_unlogged_rows));
                    if let Some(before) = &before {
                        arrivals.extend(self.comparison.changes(
                            (&name, before),
                            (&name, new),
                            true,
                        )?);
                    }
                }
                (Entry::Unknown(last), replaced) => *last = replaced.cloned(),
                (Entry::Sequence, _) => {}
            }
        }
        let drops =
            leaving.iter().map(|(name, old, _)| schema_of(name, *old).map(SchemaChange::drop));
        let others = staying.into_iter().map(|(_, change)| change).chain(arrivals);
        drops.chain(others.map(Ok)).collect()
    }

    /// The changes of a table that is captured both before and after the statement.
    fn moves(
        &self,
        mut name: TableName,
        old: Option<&Definition>,
        ddl_effect: &DdlEffect,
    ) -> Result<Vec<(usize, SchemaChange)>> {
        let (Some(old), Some(new)) = (old, ddl_effect.entry.latest()) else {
            return Ok(Vec::new());
        };
        let mut changes = Vec::new();
        for (step, next) in &ddl_effect.names {
            let made =
                self.comparison.changes((&name, old), (next, new), ddl_effect.has_unlogged_rows)?;
            let made =
                made.into_iter().map(|it| it.with_removed_rows(ddl_effect.removed_rows.clone()));
            changes.extend(made.map(|change| (*step, change)));
            name = next.clone();
        }
        Ok(changes)
    }
}
