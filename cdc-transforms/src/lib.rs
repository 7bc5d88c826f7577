//! Filters and rules, as [`cdc_core::Transform`]s. They run in the order in which they are added.
//!
//! ```no_run
//! use cdc_core::{FileOffsetStore, Pipeline, Result, Sink, Source};
//! use cdc_transforms::{Columns, Rows, Rule};
//!
//! async fn watch_stock(source: impl Source, sink: impl Sink) -> Result<()> {
//!     let pipeline = Pipeline::builder("shop")
//!         .source(source)
//!         .transform(Columns::keep(["id", "name", "stock"]).tables(["shop.sku"]))
//!         .transform(Rows::skip_unchanged())
//!         .transform(Rule::when("low", "fell_below('stock', 30)")?.tables(["shop.sku"]))
//!         .sink(sink)
//!         .offsets(FileOffsetStore::new("state"))
//!         .spawn();
//!     pipeline.join().await
//! }
//! ```
//!
//! Each acts on every table unless it is given `tables`, and sees the names that the transforms
//! before it have left. A name that matches nothing keeps the pipeline from starting. To change
//! them while it runs, use its [`Reloader`](cdc_core::Reloader).
//!
//! A [`JoinView`] makes a table out of several. The transforms get it like any other.

mod cache;
mod expression;
mod images;
mod map;
mod operand;
mod outbox;
mod reshape;
mod rows;
mod rule;
mod scope;
mod transition;
mod view;

pub use map::{Map, NewValue};
pub use outbox::Outbox;
pub use reshape::{Columns, Mask, RenameTables};
pub use rows::Rows;
pub use rule::Rule;
pub use transition::Transition;
pub use view::JoinView;
