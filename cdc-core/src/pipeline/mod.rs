//! The runtime. One *attempt* runs these tasks until it finishes or one of them fails, and the
//! supervisor then starts the next from the saved checkpoint, exactly as after a crash:
//!
//! ```text
//! source ─► feed and dispatcher ─► worker, one for each sink ─► saver
//!            ▲
//!          lanes, one for each chunk being read
//! ```
//!
//! Why nothing is lost: a checkpoint travels as a [`Mark`], in the same queue as the batches and
//! behind those that it covers. A worker acknowledges a mark only after a flush that came after it
//! has been confirmed, and the saver saves only the oldest of the workers' latest marks. No other
//! path leads to the store, so a failure can only leave the checkpoint further back.

mod attempt;
mod builder;
mod check;
mod dispatcher;
mod exactly_once;
mod feed;
mod handle;
mod labelled;
mod lanes;
mod monitor;
pub(crate) mod queue;
mod reload;
mod repair;
mod reshape;
mod saver;
mod shared;
mod snapshot_status;
mod status;
mod stream;
mod supervisor;
mod tasks;
mod versions;
mod view_output;
mod views;
mod worker;

use std::sync::Arc;

pub use self::{
    builder::PipelineBuilder,
    dispatcher::Output,
    handle::Pipeline,
    reload::Reloader,
    snapshot_status::SnapshotStatus,
    status::{State, Status},
    stream::ChangeStream,
    view_output::ViewOutput,
};
pub(crate) use self::{
    monitor::{Report, SILENCE},
    shared::Shared,
    stream::Receipt,
};
use crate::{Batch, Checkpoint, snapshot::Logged};

/// What goes from the source to the feed.
#[derive(Clone)]
pub(crate) enum Sourced {
    Logged(Logged),
    CaughtUp,
}

/// What goes from the dispatcher to every consumer. With no mark, it ends inside a transaction.
#[derive(Clone)]
struct Delivery {
    batch: Option<Batch>,
    mark: Option<Mark>,
}

/// A checkpoint that may be saved once everything before it is durable.
#[derive(Clone)]
struct Mark {
    /// Orders the marks of one attempt, from 1, since positions cannot be compared.
    number: u64,
    checkpoint: Checkpoint,
    /// It grows with each event, so two marks with the same have only positions between them.
    next_version: u64,
    /// The dispatcher waits for this one to be saved.
    barrier: bool,
    /// Its position is in a log that is lost, and must not be confirmed in the new one.
    is_lost: bool,
    /// The store's requests that this attempt has taken in so far.
    requests: Arc<Vec<String>>,
}
