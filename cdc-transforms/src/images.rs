//! The old and new values of a change, as far as the two images together show them.

use cdc_core::{Change, Error, Op, Result, Row, Value};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Old,
    New,
}

#[derive(Clone, Copy)]
pub(crate) struct Images<'a> {
    pub(crate) change: Change<'a>,
    before: Option<Row<'a>>,
    after: Option<Row<'a>>,
}

impl<'a> Images<'a> {
    #[inline]
    pub(crate) fn of(change: Change<'a>) -> Self {
        Self { change, before: change.before(), after: change.after() }
    }

    /// A row that does not exist has NULL everywhere. It is `Absent` if neither image tells.
    #[inline]
    pub(crate) fn get(&self, side: Side, column: usize) -> Value<'a> {
        let sent = |row: Option<Row<'a>>| row?.at(column).filter(|it| !matches!(it, Value::Absent));
        let value = match (side, self.change.op()) {
            (Side::Old, Op::Read | Op::Insert) | (Side::New, Op::Delete) => Some(Value::Null),
            (Side::New, _) => sent(self.after).or_else(|| sent(self.before)),
            // An old key is left out only if it is the new one.
            (Side::Old, _) => sent(self.before).or_else(|| {
                sent(self.after).filter(|_| self.change.meta().schema().key().contains(&column))
            }),
        };
        value.unwrap_or(Value::Absent)
    }

    #[inline]
    pub(crate) fn require(&self, side: Side, column: usize) -> Result<Value<'a>> {
        match self.get(side, column) {
            Value::Absent => Err(self.lack(side, column)),
            value => Ok(value),
        }
    }

    /// Whether this is an update that left the column out of the new row, and so alone.
    #[inline]
    pub(crate) fn leaves_alone(&self, column: usize) -> bool {
        matches!(self.after.and_then(|row| row.at(column)), Some(Value::Absent))
    }

    #[cold]
    fn lack(&self, side: Side, column: usize) -> Error {
        let name = self.change.meta().schema().columns()[column].name();
        let side = if side == Side::Old { "old" } else { "new" };
        Error::fatal(format!("the source did not send the {side} value of {name}")).with_hint(
            "set binlog_row_image = FULL on MySQL, or REPLICA IDENTITY FULL on Postgres, also for each partition; to get \
             past what was logged without that, have a rule test the column with has() first, or \
             exclude the table for a while",
        )
    }
}

/// Says which change an error is about, without its values.
pub(crate) fn describe(change: Change<'_>) -> String {
    format!("the {} of {} with id {}", change.op(), change.table(), change.meta().id())
}
