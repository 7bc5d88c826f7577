//! Rows, events, batches and schemas.

mod batch;
mod builder;
mod cascade;
mod cells;
mod contents;
mod de;
mod display;
mod downstream;
mod event;
mod filter;
mod foreign_key;
mod gap;
mod message;
mod name;
mod op;
mod part;
mod place;
mod removed_rows;
mod row;
mod schema;
mod schema_change;
mod ser;
mod time;
mod type_names;
mod typed;
mod value;

pub use self::{
    batch::Batch,
    builder::{BatchBuilder, RowWriter},
    cascade::Cascade,
    de::Maybe,
    event::{Change, ChangeId, Event, Meta, Transaction},
    filter::{TableFilter, TablePattern},
    foreign_key::{ForeignKey, ForeignKeyAction},
    message::Message,
    op::Op,
    part::Part,
    place::Place,
    removed_rows::RemovedRows,
    row::Row,
    schema::{Column, DataType, TableSchema},
    schema_change::{SchemaChange, SchemaStep},
    time::{Date, DateTime, Time},
    typed::TypedChange,
    value::{Array, Value},
};
pub(crate) use self::{
    downstream::Downstream,
    gap::{batch_of_changes, changes_across_gap},
    name::TableName,
    row::OwnedRow,
    ser::Text,
};
