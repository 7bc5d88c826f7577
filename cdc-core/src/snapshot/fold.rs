//! Brings the rows of a chunk up to date with the changes that were delivered since it was ordered.

use std::{collections::HashMap, io::Write};

use crate::{
    error::Result,
    model::{Batch, BatchBuilder, Event, Op, OwnedRow, Row, TableName, Value},
};

enum RowState {
    Unchanged,
    /// Its absent columns are as they were read.
    Changed(OwnedRow),
    Gone,
}

impl RowState {
    fn bytes(&self) -> usize {
        if let Self::Changed(row) = self { row.bytes() } else { 0 }
    }
}

/// It holds nothing for a key that the chunk lacks.
#[derive(Default)]
pub(super) struct Fold {
    /// Made at the first change of the table.
    states: Option<HashMap<Vec<u8>, RowState>>,
    has_changes: bool,
    /// What the newer rows take.
    pub(super) bytes: usize,
    key: Vec<u8>,
}

pub(super) fn is_partial(row: Row<'_>) -> bool {
    row.values().any(|value| matches!(value, Value::Absent))
}

/// Two keys are the same if their values are, whatever the server's collation makes of them.
fn encode<'a>(key: Row<'_>, out: &'a mut Vec<u8>) -> &'a Vec<u8> {
    out.clear();
    for value in key.values() {
        match value {
            Value::Int(number) => out.extend(number.to_le_bytes()),
            Value::UInt(number) => out.extend(number.to_le_bytes()),
            Value::Text(text) => out.extend(text.bytes().chain([0xff])),
            // Writing to a `Vec` cannot fail.
            other => drop(write!(out, "{other:?}")),
        }
    }
    out
}

impl Fold {
    pub(super) fn apply(&mut self, rows: &[Batch], table: &TableName, logged: &Batch) {
        let Self { states, has_changes, bytes, key } = self;
        let mut set = |state: &mut RowState, new: RowState| {
            *bytes = *bytes + new.bytes() - state.bytes();
            (*state, *has_changes) = (new, true);
        };
        let states = states.get_or_insert_with(|| {
            let rows = rows.iter().flat_map(Batch::changes);
            rows.map(|row| (encode(row.key(), key).clone(), RowState::Unchanged)).collect()
        });

        for change in logged.changes().filter(|change| table.is(change.meta().schema())) {
            if let Some(state) = change.old_key().and_then(|old| states.get_mut(encode(old, key))) {
                set(state, RowState::Gone);
            }
            let Some(state) = states.get_mut(encode(change.key(), key)) else { continue };
            let new = match (change.after(), &*state) {
                (None, _) => RowState::Gone,
                (Some(row), _) if !is_partial(row) => {
                    RowState::Changed(OwnedRow::new(row.values()))
                }
                // Another row has taken its key, and the log has delivered that.
                (_, RowState::Gone) => RowState::Gone,
                (Some(row), RowState::Unchanged) => RowState::Changed(OwnedRow::new(row.values())),
                (Some(row), RowState::Changed(earlier)) => {
                    RowState::Changed(OwnedRow::new(over(row.values(), earlier.values())))
                }
            };
            set(state, new);
        }
    }

    pub(super) fn finish(mut self, rows: Vec<Batch>) -> Result<Vec<Batch>> {
        let Some(states) = self.states.filter(|_| self.has_changes) else { return Ok(rows) };
        let mut builder = BatchBuilder::new();
        let mut rewrite = |batch: Batch| {
            for event in batch.events() {
                let Event::Change(read) = event else {
                    builder.copy(event)?;
                    continue;
                };
                match (states.get(encode(read.key(), &mut self.key)), read.after()) {
                    (Some(RowState::Gone), _) => {}
                    (Some(RowState::Changed(newer)), Some(older)) => {
                        let meta = read.meta();
                        builder.join(meta.transaction())?;
                        builder.change(meta.schema(), Op::Read, meta.place(), |row| {
                            over(newer.values(), older.values()).for_each(|value| row.push(value));
                            Ok(())
                        })?;
                    }
                    _ => builder.copy(event)?,
                }
            }
            Ok(builder.finish())
        };
        rows.into_iter().map(&mut rewrite).collect()
    }
}

fn over<'a>(
    newer: impl Iterator<Item = Value<'a>>,
    older: impl Iterator<Item = Value<'a>>,
) -> impl Iterator<Item = Value<'a>> {
    newer.zip(older).map(|(new, old)| if matches!(new, Value::Absent) { old } else { new })
}
