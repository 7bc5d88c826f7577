//! Follows a Postgres database by logical replication, as a [`cdc_core::Source`]. It works with
//! versions 14 to 18, and needs no server extension.
//!
//! ```no_run
//! use cdc_core::Pipeline;
//! use cdc_postgres::PostgresSource;
//!
//! # async fn tail() -> cdc_core::Result<()> {
//! let source = PostgresSource::new("postgres://cdc:secret@127.0.0.1/shop")?.tables(["public.*"]);
//! let mut stream = Pipeline::builder("tail").source(source).stream().await?;
//! while let Some(batch) = stream.try_next().await? {
//!     batch.changes().for_each(|change| println!("{change:?}"));
//!     stream.commit(&batch);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! A transaction's [details](cdc_core::Transaction::details) are `connector` (always
//! `postgresql`), `database`, `xid`, `commit_lsn`, `previous_commit_lsn`, `origin` and
//! `origin_lsn`. A schema change, or a chunk of a snapshot, is a transaction of its own, which has
//! only the first two.

mod check;
mod client;
mod crash;
mod cursor;
mod decoder;
mod follow;
mod names;
mod offsets;
mod pace;
mod pgoutput;
mod poll;
mod publication;
mod replication;
mod schema;
mod selection;
mod server;
mod slot;
mod source;
pub mod sql;
mod start;
mod survey;
mod tables;
mod transactions;
mod values;
mod watch;
mod wire;

#[cfg(feature = "aws")]
pub use cdc_net::aws::{AwsKeys, RdsIam};

pub use crate::{client::ServerError, offsets::PostgresOffsetStore, source::PostgresSource};
