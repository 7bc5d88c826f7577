//! The events for a statement, as seen through the table filter.
//!
//! A table that is renamed out of the filter is dropped, and one renamed into it is created. Where
//! one statement does both to one name, as online schema tools do, the table is altered.

use std::sync::Arc;

use cdc_core::{Result, SchemaChange, TableSchema};

use super::{
    Catalog, TableName, catalog::Entry, definition::Definition, fate::Fate, shadow::is_shadow,
    steps::Comparison,
};

pub(super) struct Changes<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) is_captured: &'a (dyn Fn(&TableName) -> bool + Sync),
    pub(super) comparison: Comparison<'a>,
}

/// With no definition, it has no columns.
pub(super) fn schema_of(
    name: &TableName,
    definition: Option<&Definition>,
) -> Result<Arc<TableSchema>> {
    definition.unwrap_or(&Definition::default()).schema(name)
}

impl Changes<'_> {
    /// Names are freed, then passed on in the statement's order, then taken by newcomers.
    pub(super) fn of(&self, fates: &mut [Fate]) -> Result<Vec<SchemaChange>> {
        let (mut leaving, mut staying, mut entering) = (Vec::new(), Vec::new(), Vec::new());
        for fate in fates {
            let from = fate.from.clone().filter(|name| (self.is_captured)(name));
            let before = from.and_then(|name| Some((self.catalog.get(&name)?, name)));
            let is_captured = fate.to().is_some_and(self.is_captured);
            match before {
                Some((Entry::Sequence, _)) => {}
                Some((entry, name)) if is_captured && entry.latest().is_some() => {
                    staying.extend(self.moves(name, entry.latest(), fate)?);
                }
                before => {
                    let before = before.filter(|(_, name)| fate.to() != Some(name));
                    leaving.extend(
                        before.map(|(entry, name)| (name, entry.latest(), fate.to().is_some())),
                    );
                    entering.extend(is_captured.then_some(fate));
                }
            }
        }
        staying.sort_by_key(|(step, _)| *step);

        let mut arrivals = Vec::new();
        for fate in entering {
            let Some(name) = fate.to().cloned() else { continue };
            let is_passed_on = staying
                .iter()
                .filter_map(|(_, change)| change.after())
                .any(|schema| (schema.namespace(), schema.name()) == (&name.database, &name.table));
            let swapped = leaving.iter().position(|(left, old, is_renamed)| {
                *left == name && old.is_some() && *is_renamed && !is_passed_on
            });
            let replaced = swapped.and_then(|at| leaving.remove(at).1);
            let has_unlogged_rows = fate.has_unlogged_rows || fate.from.is_some();
            let was_shadow = fate.from.as_ref().is_some_and(|from| is_shadow(&from.table));
            match (&mut fate.entry, replaced) {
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

    /// Those of a table that is captured both before and after.
    fn moves(
        &self,
        mut name: TableName,
        old: Option<&Definition>,
        fate: &Fate,
    ) -> Result<Vec<(usize, SchemaChange)>> {
        let (Some(old), Some(new)) = (old, fate.entry.latest()) else { return Ok(Vec::new()) };
        let mut changes = Vec::new();
        for (step, next) in &fate.names {
            let made =
                self.comparison.changes((&name, old), (next, new), fate.has_unlogged_rows)?;
            changes.extend(made.into_iter().map(|change| (*step, change)));
            name = next.clone();
        }
        Ok(changes)
    }
}
