use serde::{Deserialize, Serialize};

use super::value::Value;

/// The rows that have left a table with a partition that was dropped, detached or truncated.
///
/// They are told by one column, whose values are counted as integers: a date in days since 1970, and a
/// date and time in microseconds since then.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemovedRows {
    /// The column's name.
    pub column: String,
    /// Each is from a value, to just before another. `None` is no limit.
    pub ranges: Vec<(Option<i64>, Option<i64>)>,
    /// The rows that have NULL there are gone too.
    pub nulls: bool,
}

impl RemovedRows {
    /// Whether a row with this value in the column is one of them. Nothing tells for a date that the
    /// calendar lacks, such as MySQL's zero date.
    pub fn contains(&self, value: Value<'_>) -> Option<bool> {
        if value == Value::Null {
            return Some(self.nulls);
        }
        let count = Self::count(value)?;
        Some(self.ranges.iter().any(|(from, to)| {
            from.is_none_or(|from| count >= from.into()) && to.is_none_or(|to| count < to.into())
        }))
    }

    /// A value as the ranges count it.
    pub fn count(value: Value<'_>) -> Option<i128> {
        match value {
            Value::Int(number) => Some(number.into()),
            Value::UInt(number) => Some(number.into()),
            Value::Date(date) => date.unix_days().map(i128::from),
            Value::DateTime(at) | Value::Timestamp(at) => at.unix_micros().map(i128::from),
            Value::Infinity => Some(i128::MAX),
            Value::NegativeInfinity => Some(i128::MIN),
            _ => None,
        }
    }
}
