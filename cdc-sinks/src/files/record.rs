//! What a record has beside its row.

use cdc_core::{Change, Column, DataType, Op, Result, Row, Value};
use cdc_formats::Native;

use super::{catalog::Field, fields, format::Encoding};

/// The first columns of every file.
pub(super) const OWN_COLUMNS: [(&str, DataType); 8] = [
    ("_cdc_id", DataType::Text),
    ("_cdc_version", DataType::Int(64)),
    ("_cdc_op", DataType::Text),
    ("_cdc_committed_at", DataType::Timestamp(6)),
    ("_cdc_processed_at", DataType::Timestamp(6)),
    ("_cdc_fields", DataType::Int(32)),
    ("_cdc_absent", DataType::Text),
    ("_cdc_unfit", DataType::Text),
];

/// The operations of the records that are a row as it now is.
pub(super) const ROWS: [&str; 3] = [READ, INSERT, UPDATE];
/// Those of the records that void every record with a lower version.
pub(super) const CUTS: [&str; 3] = [TRUNCATE, DROP, SWEEP];
const READ: &str = "read";
const INSERT: &str = "insert";
const UPDATE: &str = "update";
const DELETE: &str = "delete";
/// The old row of an update that changes the key, or of one in a table with no key.
const UPDATE_BEFORE: &str = "update_before";
pub(super) const TRUNCATE: &str = "truncate";
pub(super) const DROP: &str = "drop";
pub(super) const SWEEP: &str = "snapshot_end";

pub(super) fn columns(fields: &[Field]) -> Vec<Column> {
    let own = OWN_COLUMNS.map(|(name, data_type)| Column::new(name, data_type, ""));
    let fields = fields.iter().map(|it| Column::new(&it.name, it.data_type.clone(), ""));
    own.into_iter().chain(fields).collect()
}

/// A record's operation and row, and the other row of its change.
pub(super) struct Image<'a> {
    pub(super) op: &'static str,
    row: Row<'a>,
    older: Option<Row<'a>>,
}

/// The one or two records of a change.
#[inline]
pub(super) fn images(change: Change<'_>) -> impl Iterator<Item = Image<'_>> {
    let (old, new) = match change.op() {
        Op::Read => (None, READ),
        Op::Insert => (None, INSERT),
        Op::Delete => (Some(DELETE), DELETE),
        _ => {
            let is_keyless = change.meta().schema().key().is_empty();
            ((is_keyless || change.old_key().is_some()).then_some(UPDATE_BEFORE), UPDATE)
        }
    };
    let old = old.zip(change.before()).map(|(op, row)| Image { op, row, older: None });
    let new = change.after().map(|row| Image { op: new, row, older: change.before() });
    old.into_iter().chain(new)
}

/// The fields of a record that are unchanged, or whose value does not fit their type.
#[derive(Default)]
pub(super) struct MissingFields {
    /// Their names, with commas between them.
    pub(super) absent: String,
    /// A JSON object.
    pub(super) unfit: String,
}

impl<'a> Image<'a> {
    /// Puts each value in its field, which is at the same index of `slots` as its column.
    #[inline]
    pub(super) fn spread(
        &self,
        (slots, fields): (&[usize], &[Field]),
        encoding: Encoding,
        out: &mut [Value<'a>],
        gaps: &mut MissingFields,
    ) -> Result<()> {
        for (index, ((column, mut value), slot)) in self.row.iter().zip(slots).enumerate() {
            let field = &fields[*slot];
            if matches!(value, Value::Absent) {
                value = self.known(column, index);
            }
            match value {
                Value::Absent => {
                    gaps.absent
                        .extend([if gaps.absent.is_empty() { "" } else { "," }, &field.name]);
                }
                _ if fields::holds(&field.data_type, value) && encoding.can_tell(value) => {
                    out[*slot] = value;
                }
                _ => gaps.add_unfit(field, value)?,
            }
        }
        Ok(())
    }

    /// What a column holds that the source left out: an update kept it, and an insert defaulted it.
    fn known(&self, column: &'a Column, index: usize) -> Value<'a> {
        match self.op {
            INSERT if !column.has_unknown_default() => {
                column.default_value().unwrap_or(Value::Null)
            }
            _ => self.older.and_then(|row| row.at(index)).unwrap_or(Value::Absent),
        }
    }
}

impl MissingFields {
    #[cold]
    fn add_unfit(&mut self, field: &Field, value: Value<'_>) -> Result<()> {
        let mut json = Vec::new();
        Native::write_value(value, &mut json)?;
        let opening = if self.unfit.pop().is_some() { ",\"" } else { "{\"" };
        self.unfit.extend([opening, &field.name, "\":", &String::from_utf8_lossy(&json), "}"]);
        Ok(())
    }
}
