//! Keeps hidden values from reaching the sinks through a copy of their table.
//!
//! A log does not say where a new table's rows came from, so a copy is known by its columns' names.

use std::{collections::HashSet, sync::Arc};

use super::{
    plan::{Plan, PlannedTable},
    planner::Planner,
};
use crate::{
    error::{Error, Result},
    model::{TableName, TableSchema},
};

/// Fewer columns than this, such as `id` and `email`, are part of many unrelated tables.
const DISTINCTIVE_COLUMNS: usize = 3;

impl Plan {
    /// Fails if a table that is not among the `known` would deliver what its original hides.
    pub(crate) fn refuse_copies(
        &self,
        known: &[Arc<TableSchema>],
        planner: Planner<'_>,
    ) -> Result<()> {
        // A source can list a table before it knows the columns.
        let described = known.iter().filter(|table| !table.columns().is_empty());
        let known_names: HashSet<_> = described.map(|table| TableName::of(table)).collect();
        let newcomers = self.tables.iter().filter(|table| {
            !(table.is_view
                || table.is_approved
                || known_names.contains(&TableName::of(&table.source)))
        });
        let newcomers: Vec<_> = newcomers.collect();
        if newcomers.is_empty() {
            return Ok(());
        }
        // The original may have been dropped or renamed in the same step.
        let names: HashSet<_> =
            self.tables.iter().map(|table| TableName::of(&table.source)).collect();
        let gone = known.iter().filter(|table| !names.contains(&TableName::of(table))).cloned();
        let gone = planner.plan(gone.collect()).map_or(Vec::new(), |it| it.tables);

        for original in self.tables.iter().chain(&gone).filter(|table| !table.is_view) {
            let Some(hiding) = Hiding::of(original) else { continue };
            let mut reveals = newcomers.iter().filter_map(|it| Some((it, hiding.revealed_by(it)?)));
            let Some((copy, (hidden, shown))) = reveals.next() else { continue };
            let (original, copy) = (original.source.full_name(), copy.source.full_name());
            return Err(Error::fatal(format!(
                "{original}.{hidden} is hidden, and a copy or a rename would deliver it as \
                 {copy}.{shown}"
            ))
            .with_hint(format!(
                "have the transform cover {copy} too, or exclude that table; if it is no copy, add \
                 keep_columns with tables = [\"{copy}\"] and columns = [\"*\"]"
            )));
        }
        Ok(())
    }
}

impl PlannedTable {
    /// Whether it delivers the source's column at this index as it is.
    fn shows(&self, column: usize) -> bool {
        self.origins.contains(&Some(column)) && !self.masked.contains(&column)
    }
}

/// A table that drops or masks some of its columns.
struct Hiding<'a> {
    table: &'a PlannedTable,
    /// A column that the account may not read. It could have any name.
    placeholder: Option<&'a str>,
}

impl<'a> Hiding<'a> {
    fn of(table: &'a PlannedTable) -> Option<Self> {
        let columns = table.source.columns();
        let placeholder = columns.iter().find(|it| it.is_placeholder()).map(|it| it.name());
        (0..columns.len()).any(|at| !table.shows(at)).then_some(Self { table, placeholder })
    }

    /// If the other looks like a copy: a hidden column, and its name there.
    fn revealed_by(&self, other: &'a PlannedTable) -> Option<(&'a str, &'a str)> {
        let (ours, theirs) = (self.table.source.columns(), other.source.columns());
        let origin = |name| ours.iter().position(|it| it.name().eq_ignore_ascii_case(name));
        let named = ours.iter().filter(|it| !it.is_placeholder()).count();
        let described = theirs.iter().enumerate().filter(|(_, it)| !it.is_placeholder());
        let shared = described.clone().filter(|(_, it)| origin(it.name()).is_some()).count();
        let is_copy = match named >= DISTINCTIVE_COLUMNS {
            true => shared * 5 >= named * 4,
            false => shared == named && theirs.len() == ours.len(),
        };
        let mut shown = described.filter(|(at, _)| is_copy && other.shows(*at));
        shown.find_map(|(_, column)| {
            let hidden = match origin(column.name()) {
                Some(at) => (!self.table.shows(at)).then(|| ours[at].name()),
                None => self.placeholder,
            };
            Some((hidden?, column.name()))
        })
    }
}
