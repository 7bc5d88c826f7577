//! The binlog's events, and the connection that they arrive on.

mod compressed;
mod dump;
mod event;
mod query;
mod rows;
mod table_map;
mod transaction;

#[cfg(test)]
pub(crate) use self::dump::Events;
pub(crate) use self::{
    compressed::inflate,
    dump::{Dump, Start, file_created},
    event::{Event, kind},
    query::{Control, Query, SessionVariables},
    rows::Rows,
    table_map::{LoggedColumn, Storage, TableLayout, TableMap},
    transaction::{Gtid, Prepare, Xid, earlier_gtids},
};
