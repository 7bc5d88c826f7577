//! What travels from the dispatcher to the sinks.

use std::sync::Arc;

use crate::{checkpoint::Checkpoint, model::Batch};

#[derive(Clone)]
pub(super) struct Delivery {
    /// By the index of the sink.
    pub(super) batches: Vec<Option<Batch>>,
    /// With none, the batches end inside a transaction.
    pub(super) mark: Option<Mark>,
}

/// A checkpoint that may be saved once everything before it is durable.
#[derive(Clone)]
pub(super) struct Mark {
    /// Orders the marks of one attempt, from 1, since positions cannot be compared.
    pub(super) number: u64,
    pub(super) checkpoint: Checkpoint,
    /// It grows with each event, so two marks with the same have only positions between them.
    pub(super) next_version: u64,
    /// The dispatcher waits for this one to be saved.
    pub(super) is_barrier: bool,
    /// Its position is in a log that is lost, and must not be confirmed in the new one.
    pub(super) is_lost: bool,
    /// The events before it have stored a request, and its checkpoint has yet to take that in.
    pub(super) lacks_requests: bool,
    /// The store's requests that this attempt has taken in so far.
    pub(super) requests: Arc<Vec<String>>,
}
