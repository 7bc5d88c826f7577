//! Turns cascades into the changes that the log lacks, with no I/O.
//!
//! A cascade acts on the rows that have certain values *at its place in the log*. Asking the store at
//! each one would cost a flush and a search for every parent row. So a run of changes and cascades is
//! played in memory, over the mirror as it was before them. Each pass notes the stored rows that it
//! would need, all of which are then fetched together, until a pass needs no more. That is one search
//! for each level of the chain, however many parents there are.
//!
//! A row that was read before a cascade can arrive after it. So [recent] cascades are applied
//! to such rows as they come.
//!
//! From Kafka no table can be read again, so a crash must leave what a replay can finish. There a cascade
//! passes over the rows of later versions, and a chain's rows are deleted from its far end.

mod model;
mod pass;
mod recent;

use std::collections::{HashMap, HashSet};

use cdc_core::{Cascade, Change, DataType, Meta, TableSchema, Value, model::ForeignKey};

pub(super) use self::{
    model::Needs,
    pass::{Pass, Resolved},
    recent::Recent,
};

/// A value of a key or of a foreign key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scalar {
    /// NULL.
    Null,
    /// An integer, signed or not.
    Int(i128),
    /// Bytes, or those of a text.
    Bytes(Box<[u8]>),
}

/// A row that a [search](super::Writer::find_rows) has found.
#[derive(Clone, Debug)]
pub struct FoundRow {
    /// Those of the columns that were asked for.
    pub values: Vec<Scalar>,
    /// The version that it was written with.
    pub version: u64,
}

impl Scalar {
    /// Whether it can hold the values of this type.
    pub(super) fn holds(data_type: &DataType) -> bool {
        matches!(data_type, DataType::Int(_) | DataType::UInt(_) | DataType::Text | DataType::Bytes)
    }

    /// Gives none for a value that is absent, or of another type.
    pub fn of(value: Value<'_>) -> Option<Self> {
        Some(match value {
            Value::Null => Self::Null,
            Value::Int(number) => Self::Int(number.into()),
            Value::UInt(number) => Self::Int(number.into()),
            Value::Text(text) => Self::Bytes(text.as_bytes().into()),
            Value::Bytes(bytes) => Self::Bytes(bytes.into()),
            _ => return None,
        })
    }

    /// As a column of this type has it, unless that cannot.
    pub fn value(&self, data_type: &DataType) -> Option<Value<'_>> {
        Some(match (self, data_type) {
            (Self::Null, _) => Value::Null,
            (Self::Int(number), DataType::Int(_)) => Value::Int((*number).try_into().ok()?),
            (Self::Int(number), DataType::UInt(_)) => Value::UInt((*number).try_into().ok()?),
            (Self::Bytes(bytes), DataType::Text) => Value::Text(str::from_utf8(bytes).ok()?),
            (Self::Bytes(bytes), DataType::Bytes) => Value::Bytes(bytes),
            _ => return None,
        })
    }
}

/// The transaction of the changes that it makes.
pub(super) const MADE: &str = "cascade";

/// Of some columns of one row.
pub(super) type Values = Vec<Scalar>;
/// Their indexes.
pub(super) type Columns = Vec<usize>;

/// An event that waits, with the index of its table.
#[derive(Clone, Copy)]
pub(super) enum Step<'a> {
    Change(usize, Change<'a>),
    /// One with values. The last field is the index of its chain.
    Cascade(usize, Meta<'a>, Cascade<'a>, usize),
}

/// A chained cascade, between the tables of these indexes.
pub(super) struct Link<'a> {
    pub(super) parent: usize,
    pub(super) child: usize,
    /// The child's.
    pub(super) schema: &'a TableSchema,
    pub(super) key: &'a ForeignKey,
    /// The parent's columns. A key from a message has a parent with only those.
    pub(super) referenced: Columns,
}

pub(super) fn own_columns(key: &ForeignKey) -> Columns {
    key.columns.iter().map(|(own, _)| *own).collect()
}

/// A table, and the columns by which its rows are sought.
pub(super) type Search = (usize, Columns);
/// The mirror's rows that have each of the values that have been sought.
pub(super) type Stored = HashMap<Search, HashMap<Values, Vec<FoundRow>>>;
pub(super) type Wanted = HashMap<Search, HashSet<Values>>;
