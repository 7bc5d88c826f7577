//! Follows the binlog of MySQL or MariaDB, as a [`cdc_core::Source`].
//!
//! ```no_run
//! use cdc_core::Pipeline;
//! use cdc_mysql::MySqlSource;
//!
//! # async fn tail() -> cdc_core::Result<()> {
//! let source = MySqlSource::new("mysql://cdc:secret@127.0.0.1:3306")?.tables(["shop.*"]);
//! let mut stream = Pipeline::builder("tail").source(source).stream().await?;
//! while let Some(batch) = stream.try_next().await? {
//!     batch.changes().for_each(|change| println!("{change:?}"));
//!     stream.commit(&batch);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! It resumes by GTID on MariaDB and with `gtid_mode=ON`, and otherwise by file and position.
//!
//! A transaction's [details](cdc_core::Transaction::details) are `connector` (always `mysql`),
//! `server_id`, `gtid`, `file`, `offset` and `thread`. A snapshot has the first two and `file`.

mod binlog;
mod check;
mod client;
mod continuity;
mod cursor;
mod decoder;
mod follow;
mod gtid;
mod hosts;
mod offsets;
mod prepared;
mod schema;
mod seek;
mod server;
mod source;
mod sql;
mod start;
mod tables;
mod values;
mod wire;

#[cfg(feature = "aws")]
pub use cdc_net::aws::{AwsKeys, RdsIam};

pub use crate::{client::ServerError, offsets::MySqlOffsetStore, source::MySqlSource};
