//! What became of the tables while the log was lost.

use std::{collections::HashMap, sync::Arc};

use super::{
    batch::Batch, builder::BatchBuilder, name::TableName, place::Place, schema::TableSchema,
    schema_change::SchemaChange, time::DateTime,
};
use crate::error::Result;

/// Only names can be compared, so a rename is a drop and an add.
pub(crate) fn changes_across_gap(
    id: &str,
    old: &[Arc<TableSchema>],
    new: &[Arc<TableSchema>],
) -> Result<Batch> {
    let mut unmatched: HashMap<_, _> =
        old.iter().map(|table| (TableName::of(table), table)).collect();
    let mut changes = Vec::new();
    for after in new {
        let change = match unmatched.remove(&TableName::of(after)) {
            Some(before) if before == after => continue,
            Some(before) => SchemaChange::between(before.clone(), after.clone(), |index| {
                before.columns().iter().position(|it| it.name() == after.columns()[index].name())
            }),
            None => SchemaChange::create(after.clone()),
        };
        changes.push(change.with_unlogged_rows(true));
    }
    let gone = old.iter().filter(|table| unmatched.contains_key(&TableName::of(table)));
    changes.splice(..0, gone.cloned().map(SchemaChange::drop));
    batch_of_changes(id, changes)
}

/// One transaction of them, or nothing if there are none.
pub(crate) fn batch_of_changes(id: &str, changes: Vec<SchemaChange>) -> Result<Batch> {
    let mut builder = BatchBuilder::new();
    if !changes.is_empty() {
        builder.begin(id, DateTime::now(), [])?;
        for (sequence, change) in (0..).zip(changes) {
            builder.schema_change(change, Place::new(sequence))?;
        }
        builder.commit()?;
    }
    Ok(builder.finish())
}
