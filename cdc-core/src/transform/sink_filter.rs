use std::sync::Arc;

use super::plan::{Plan, PlannedTable};
use crate::{
    error::Result,
    model::{Batch, BatchBuilder, Event, TableFilter, TableName, TableSchema},
};

/// Takes out of one sink's stream the tables that it does not want.
pub(super) struct SinkFilter {
    filter: TableFilter,
    /// Something of the transaction under way has been passed on.
    is_in_transaction: bool,
}

impl SinkFilter {
    pub(super) fn new(filter: TableFilter) -> Self {
        Self { filter, is_in_transaction: false }
    }

    fn admits(&self, table: &TableSchema) -> bool {
        self.filter.matches(table.namespace(), table.name())
    }

    pub(super) fn plan(&self, plan: &mut Plan, sink: &str) {
        for pattern in self.filter.included().iter().filter(|it| it.is_exact()) {
            let mut tables = plan.tables.iter().map(PlannedTable::schema);
            let mut consumed = plan.consumed.iter().map(TableName::schema);
            if !tables.any(|table| pattern.matches(table.namespace(), table.name()))
                && !consumed.any(|table| pattern.matches(table.namespace(), table.name()))
            {
                plan.report_unmatched(format!(
                    "sink {sink} takes {pattern}, which matches no table"
                ));
            }
        }
        let excluded = plan.tables.extract_if(.., |table| !self.admits(&table.schema));
        plan.excluded.extend(excluded.map(|table| TableName::of(&table.source)));
    }

    pub(super) fn apply(&mut self, batch: Batch) -> Result<Batch> {
        let starts_with_commit = matches!(batch.events().next(), Some(Event::Commit(_)));
        if batch.tables().all(|table| self.admits(table))
            && !batch.has_schema_change()
            && (self.is_in_transaction || !starts_with_commit)
        {
            self.is_in_transaction =
                batch.events().next_back().is_some_and(|it| it.meta().is_some());
            return Ok(batch);
        }
        let mut builder = BatchBuilder::new();
        let mut latest = None::<(&Arc<TableSchema>, bool)>;
        for event in batch.events() {
            let is_copied = match (event, event.meta()) {
                (Event::Schema(meta, change), _) => {
                    let Some(change) = change.restricted_to(|table| self.admits(table)) else {
                        continue;
                    };
                    builder.join(meta.transaction())?;
                    builder.schema_change(change, meta.place())?;
                    self.is_in_transaction = true;
                    false
                }
                (Event::Message(meta, _), _) if meta.schema().name().is_empty() => true,
                (_, Some(meta)) => {
                    let table = meta.schema();
                    let known = latest.filter(|(other, _)| Arc::ptr_eq(other, table));
                    latest.insert(known.unwrap_or_else(|| (table, self.admits(table)))).1
                }
                (Event::Commit(_), _) => self.is_in_transaction,
                _ => true,
            };
            if is_copied {
                builder.copy(event)?;
                self.is_in_transaction = event.meta().is_some();
            }
        }
        Ok(builder.finish())
    }
}
