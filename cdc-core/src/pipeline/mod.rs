//! The runtime. One *attempt* runs these tasks until it finishes or one of them fails, and the
//! supervisor then starts the next from the saved checkpoint, exactly as after a crash:
//!
//! ```text
//! source ─► dispatcher ─► worker, one for each sink ─► saver
//! ```
//!
//! Why nothing is lost: a checkpoint travels as a [`Mark`], in the same queue as the batches and
//! behind those that it covers. A worker acknowledges a mark only after a flush that came after it
//! has been confirmed, and the saver saves only the oldest of the workers' latest marks. No other
//! path leads to the store, so a failure can only leave the checkpoint further back.

mod attempt;
mod builder;
mod dispatcher;
mod exactly_once;
mod handle;
mod labelled;
pub(crate) mod queue;
mod saver;
mod status;
mod stream;
mod supervisor;
mod versions;
mod worker;

pub use self::{
    builder::PipelineBuilder,
    dispatcher::Output,
    handle::Pipeline,
    status::{State, Status},
    stream::ChangeStream,
};
pub(crate) use self::{status::Shared, stream::Receipt};
use crate::{Batch, Checkpoint, Position};

/// What goes from the source to the dispatcher.
#[derive(Clone)]
pub(crate) struct Sourced {
    pub(crate) batch: Batch,
    pub(crate) position: Option<Position>,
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
    /// The dispatcher waits for this one to be saved.
    barrier: bool,
}
