mod batch;
mod builder;
mod cells;
mod de;
mod display;
mod event;
mod row;
mod schema;
mod steps;
mod time;
mod type_names;
mod value;

pub(crate) use self::row::OwnedRow;
pub use self::{
    batch::Batch,
    builder::{BatchBuilder, RowWriter},
    de::Maybe,
    event::{Change, ChangeId, Event, Meta, Op, Place, Transaction},
    row::Row,
    schema::{Column, DataType, SchemaChange, SchemaStep, TableSchema},
    time::{Date, DateTime, Time},
    value::{Array, Value},
};
