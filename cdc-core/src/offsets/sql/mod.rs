//! Checkpoints in a SQL database.
//!
//! A pipeline has one row, which names its owner and when that lease runs out by the server's clock.
//! Each write is one statement under a condition on the owner. So no transaction is ever open, and a
//! process that freezes holds no lock that would keep its successor out. Only a sink that
//! [commits](SqlStore::commit) the checkpoint with its rows has one, and must limit how long that idles.
//!
//! Schemas are too large for one statement. They go in parts, under a revision that the row points to
//! only once they are whole. Each owner's revisions are above those of all owners before it, and it
//! deletes only lower ones, so a deposed owner cannot take its successor's.

mod connection;
mod lease;
mod store;
mod tables;
mod writer;

pub use self::{
    connection::{SqlConnection, SqlSyntax},
    store::SqlStore,
};

/// Sources never capture these, in any database or schema.
pub const STORE_TABLES: [&str; 5] = [
    "*.cdc_checkpoints",
    "*.cdc_checkpoint_schemas",
    "*.cdc_checkpoint_requests",
    "cdc.cdc_mirrors",
    "cdc.cdc_mirror_rows",
];
