//! What became of the tables while the log was lost.

use std::{collections::HashMap, sync::Arc};

use super::{Name, chunk::now};
use crate::{Batch, BatchBuilder, Column, Place, Result, SchemaChange, SchemaStep, TableSchema};

/// Only names can be compared, so a rename is a drop and an add.
pub(crate) fn schema_changes(
    id: &str,
    old: &[Arc<TableSchema>],
    new: &[Arc<TableSchema>],
) -> Result<Batch> {
    let mut unmatched: HashMap<_, _> = old.iter().map(|table| (Name::of(table), table)).collect();
    let mut changes = Vec::new();
    for after in new {
        let change = match unmatched.remove(&Name::of(after)) {
            Some(before) if before == after => continue,
            Some(before) => {
                SchemaChange::alter(before.clone(), after.clone(), steps(before, after))
            }
            None => SchemaChange::create(after.clone()),
        };
        changes.push(change.with_unlogged_rows(true));
    }
    let gone = old.iter().filter(|table| unmatched.contains_key(&Name::of(table)));
    changes.splice(..0, gone.cloned().map(SchemaChange::drop));

    let mut builder = BatchBuilder::new();
    if !changes.is_empty() {
        builder.begin(id, now(), [])?;
        for (sequence, change) in (0..).zip(changes) {
            builder.schema_change(change, Place::new(sequence))?;
        }
        builder.commit()?;
    }
    Ok(builder.finish())
}

fn steps(before: &TableSchema, after: &TableSchema) -> Vec<SchemaStep> {
    fn namesake<'a>(table: &'a TableSchema, column: &Column) -> Option<&'a Column> {
        table.columns().iter().find(|other| other.name() == column.name())
    }
    let dropped = before.columns().iter().filter(|column| namesake(after, column).is_none());
    let others = after.columns().iter().filter_map(|column| match namesake(before, column) {
        None => Some(SchemaStep::AddColumn(column.name().into())),
        Some(old) => (old != column).then(|| SchemaStep::AlterColumn(column.name().into())),
    });
    dropped.map(|column| SchemaStep::DropColumn(column.name().into())).chain(others).collect()
}
