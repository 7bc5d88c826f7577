//! The binlog's events, and the connection that they arrive on.

mod dump;
mod event;
mod table_map;

pub(crate) use self::{
    dump::{Dump, Start, file_created},
    event::{Event, Gtid, Query, Rows, kind},
    table_map::{LoggedColumn, Storage, TableMap},
};
