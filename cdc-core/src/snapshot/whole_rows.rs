//! Keeps partial rows from the sinks, for a pipeline that is to deliver whole ones.
//!
//! To ask the server for just the missing values would give them as they are now, or not at all, and
//! so a row that never was. The merge reads such a row by its key instead, which gives it as it is at
//! its place in the log. That key is in the checkpoint until then.

use std::sync::Arc;

use super::fold::is_partial;
use crate::{
    error::Result,
    model::{Batch, BatchBuilder, Change, Event, Op, TableSchema, Value},
};

/// The new row, with what the old one or the defaults say of the columns that it leaves out.
fn completed(change: Change<'_>, omits_defaults: bool) -> impl Iterator<Item = Value<'_>> {
    let cells = change.after().into_iter().flat_map(|row| row.iter()).enumerate();
    cells.map(move |(index, (column, value))| match (value, change.op()) {
        (Value::Absent, Op::Insert) if omits_defaults && !column.has_unknown_default() => {
            column.default_value().unwrap_or(if column.is_nullable() { Value::Null } else { value })
        }
        (Value::Absent, _) => change.before().and_then(|row| row.at(index)).unwrap_or(value),
        _ => value,
    })
}

/// Whether only a read can give the whole row.
pub(super) fn needs_read(change: Change<'_>, omits_defaults: bool) -> bool {
    change.after().is_some_and(is_partial)
        && completed(change, omits_defaults).any(|it| matches!(it, Value::Absent))
}

/// Completes what it can. Of the rest only the old key's delete is left, unless a table `is_consumed`.
pub(crate) fn without_partial_rows(
    batch: Batch,
    omits_defaults: bool,
    is_consumed: impl Fn(&Arc<TableSchema>) -> bool,
) -> Result<Batch> {
    if !batch.changes().any(|change| change.after().is_some_and(is_partial)) {
        return Ok(batch);
    }
    let mut builder = BatchBuilder::new();
    for event in batch.events() {
        let change = match event {
            Event::Change(change) if change.after().is_some_and(is_partial) => change,
            _ => {
                builder.copy(event)?;
                continue;
            }
        };
        let (meta, mut op) = (change.meta(), change.op());
        if needs_read(change, omits_defaults) && !(op == Op::Insert && is_consumed(meta.schema())) {
            match change.old_key() {
                Some(_) => op = Op::Delete,
                None => continue,
            }
        }
        builder.join(meta.transaction())?;
        builder.change(meta.schema(), op, meta.place(), |row| {
            let key = meta.schema().key();
            for (index, old) in change.before().iter().flat_map(|it| it.values()).enumerate() {
                // An old key has only the columns that differ.
                let is_same = matches!(old, Value::Absent) && key.contains(&index);
                row.push(
                    change.after().filter(|_| is_same).and_then(|it| it.at(index)).unwrap_or(old),
                );
            }
            completed(change, omits_defaults)
                .filter(|_| op != Op::Delete)
                .for_each(|it| row.push(it));
            Ok(())
        })?;
        change.label().map_or(Ok(()), |label| builder.label(label))?;
    }
    Ok(builder.finish())
}
