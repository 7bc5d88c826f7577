//! Tests for a [`Sink`](cdc_core::Sink) or an [`OffsetStore`](cdc_core::OffsetStore) of your own.
//! The built-in ones pass them. Each returns an error that names the first rule that was broken.
//!
//! ```
//! use cdc_core::MemoryOffsetStore;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> cdc_core::Result<()> {
//! let store = MemoryOffsetStore::new();
//! cdc_conformance::offset_store(|_pipeline| Ok(store.clone())).await
//! # }
//! ```
//!
//! For a sink, implement [`Destination`] and call [`sink`] or [`exactly_once_sink`]. They run real
//! pipelines from a scripted source, through crashes, replays, a schema change, a truncate and a
//! second snapshot. They cannot cut the power, or make your server fail: test that yourself.
//!
//! ```no_run
//! use cdc_conformance::Destination;
//!
//! async fn conforms(destination: &impl Destination) -> cdc_core::Result<()> {
//!     cdc_conformance::sink("my_sink", destination).await
//! }
//! ```
//!
//! A sink that keeps a copy of each table should also pass [`mirror`], which needs no `Destination`.
//!
//! To test a handler, a sink or a transform with no database, make a [`batch`] from JSON. Then
//! [`deliver`] it, [`apply`] a transform to it, or play it from a [`ScriptedSource`].
//!
//! A later release may try the same contract harder, and so find a fault that this one does not.

mod destination;
mod helpers;
mod lossy_store;
mod mirrors;
mod script;
mod sinks;
mod source;
mod stores;

pub use cdc_core::transform::apply;

pub use crate::{
    destination::{Contents, Destination},
    helpers::{ScriptedSource, batch, deliver, table},
    mirrors::{mirror, mirror_history},
    sinks::{exactly_once_sink, sink},
    stores::offset_store,
};

use std::time::Duration;

use cdc_core::{Error, Result};

/// How long anything may take before it is taken to hang.
const TIMEOUT: Duration = Duration::from_secs(120);

async fn with_timeout<T>(what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = tokio::time::timeout(TIMEOUT, work).await;
    outcome.unwrap_or_else(|_| Err(Error::fatal("it hangs"))).map_err(|error| error.context(what))
}

fn require(holds: bool, rule: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::fatal(format!("it breaks this rule: {rule}"))) }
}
