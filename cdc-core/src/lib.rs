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
//!     let offsets = FileOffsetStore::new("state");
//!     let mut stream = Pipeline::builder("cache").source(source).offsets(offsets).stream().await?;
//!     while let Some(batch) = stream.try_next().await? {
//!         for change in batch.changes().filter(|change| change.table() == "shop.sku") {
//!             println!("{:?}", change.after_as::<Sku>()?);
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
//! documentation is its contract. The built-in parts use nothing but this public API.

mod blocking;
mod checkpoint;
mod error;
mod filter;
mod finding;
mod model;
mod offsets;
mod pipeline;
mod sink;
mod snapshot;
mod source;
mod transform;
mod verify;
mod view;
mod warnings;

pub use async_trait::async_trait;

pub use checkpoint::{Checkpoint, Position};
pub use error::{Error, ErrorKind, Result};
pub use filter::{TableFilter, TablePattern};
pub use finding::Finding;
pub use model::{
    Array, Batch, BatchBuilder, Change, ChangeId, Column, DataType, Date, DateTime, Event, Maybe,
    Meta, Op, Place, Row, RowWriter, SchemaChange, SchemaStep, TableSchema, Time, Transaction,
    Value,
};
pub use offsets::{FileOffsetStore, Lease, MemoryOffsetStore, OffsetStore, StoreContext, Tenure};
pub use pipeline::{
    ChangeStream, Output, Pipeline, PipelineBuilder, Reloader, SnapshotStatus, State, Status,
    ViewOutput,
};
pub use sink::{Flushed, Opened, Sink, SinkContext, sink_fn};
pub use snapshot::{
    Chunk, Inventory, LogEnd, Outcome, Reread, Scope, SnapshotMode, TableReader, TableSession,
    Watermarks,
};
pub use source::{AdminContext, DurablePositions, Source, SourceContext};
pub use transform::{Plan, PlannedTable, Transform};
pub use verify::{Difference, DifferenceKind, Mirror, MirrorTable, Scan, Verification};
pub use view::{Answer, Dialect, SqlSession, View, ViewContext};
pub use warnings::Warnings;
