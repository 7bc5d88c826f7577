//! Change data capture: an ordered, backpressured stream of a database's row changes.
//!
//! ```text
//! log ─► Source ─► snapshot merge ─► Transforms ─► byte-bounded queue ─► Sink, one task each
//!          ▲                                                               │ durable
//!          └─────────────── confirm ◄──── OffsetStore ◄────────────────────┘
//! ```
//!
//! A pipeline with an offset store also delivers the rows that exist already, as [`Op::Read`],
//! beside the log. See [`PipelineBuilder::snapshot_mode`].
//!
//! This crate has the model, the traits and the pipeline, and no database client. It needs a
//! Tokio runtime with I/O and time enabled, and starts none of its own.
//!
//! # Deliver changes to a sink
//!
//! ```no_run
//! use cdc_core::{FileOffsetStore, Pipeline, Result, Source, sink_fn};
//!
//! async fn print_changes(source: impl Source) -> Result<()> {
//!     let pipeline = Pipeline::builder("shop")
//!         .source(source)
//!         .sink(sink_fn(|batch| async move {
//!             batch.changes().for_each(|change| println!("{change:?}"));
//!             Ok(())
//!         }))
//!         .offsets(FileOffsetStore::new("state"))
//!         .spawn();
//!     pipeline.join().await
//! }
//! ```
//!
//! # Pull changes into your own code
//!
//! ```no_run
//! use cdc_core::{FileOffsetStore, Pipeline, Result, Source};
//!
//! #[derive(Debug, serde::Deserialize)]
//! struct Sku {
//!     id: u64,
//!     stock: i32,
//! }
//!
//! async fn watch_stock(source: impl Source) -> Result<()> {
//!     let pipeline = Pipeline::builder("cache").source(source).offsets(FileOffsetStore::new("state"));
//!     let mut stream = pipeline.whole_rows().stream().await?;
//!     while let Some(batch) = stream.try_next().await? {
//!         for change in batch.changes().filter(|change| change.table() == "shop.sku") {
//!             println!("{:?}", change.typed::<u64, Sku>()?);
//!         }
//!         stream.commit(&batch);
//!     }
//!     stream.close().await
//! }
//! ```
//!
//! # Watch it
//!
//! [`Pipeline::status`] says what it is doing, and the same goes to the `metrics` facade.
//! [`PipelineBuilder::verify`] compares a mirror with its source.
//!
//! # Write your own part
//!
//! Implement [`Sink`], [`Mirror`], [`Transform`], [`View`], [`OffsetStore`] or [`Source`]. Each trait's
//! documentation is its contract, and its module has what else it needs. The built-in parts use
//! nothing but this public API.

#[macro_use]
mod opaque;

mod blocking;
mod check;
mod checkpoint;
pub mod credentials;
mod error;
mod holds;
pub mod model;
pub mod offsets;
mod queue;
mod repair;
mod requests;
pub mod retry;
mod runtime;
pub mod sink;
mod snapshot;
pub mod source;
pub mod transform;
pub mod verify;
pub mod view;
mod warnings;

pub use async_trait::async_trait;

pub use crate::{
    check::{AdminContext, Finding},
    checkpoint::{Checkpoint, Position},
    credentials::{CredentialProvider, Credentials},
    error::{Error, ErrorKind, Result},
    model::{
        Array, Batch, BatchBuilder, Cascade, Change, ChangeId, Column, DataType, Date, DateTime,
        Event, Maybe, Meta, Op, Row, RowWriter, SchemaChange, SchemaStep, TableFilter,
        TablePattern, TableSchema, Time, Transaction, TypedChange, Value,
    },
    offsets::{FileOffsetStore, Lease, MemoryOffsetStore, OffsetStore, StoreContext},
    runtime::{
        ChangeStream, Pipeline, PipelineBuilder, Reloader, Route, State, Status, TableState,
        TableStatus, TransactionStream, WholeTransaction,
    },
    sink::{Flushed, Mirror, MirrorTable, Opened, Scan, Sink, SinkContext, sink_fn, sink_with},
    snapshot::SnapshotMode,
    source::{SnapshotStatus, Source, SourceContext},
    transform::{Output, Plan, Transform},
    verify::{Difference, DifferenceKind, Verification},
    view::View,
    warnings::Warnings,
};
