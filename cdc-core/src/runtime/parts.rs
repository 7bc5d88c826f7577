//! What a pipeline is made of. It lasts from one attempt to the next.

use std::{sync::Arc, time::Duration};

use tokio::sync::{Mutex, mpsc};

use super::{
    reload::Reloads,
    routes::Routes,
    stream_receiver::{StreamMode, StreamReceiver},
};
use crate::{
    sink::{Mirror, Sink},
    snapshot::{SnapshotLimits, SnapshotMode},
    source::Source,
};

/// Each part is locked by its task, and so comes back when that task is aborted.
pub(super) struct Parts {
    pub(super) source: Mutex<Box<dyn Source>>,
    pub(super) routes: Mutex<Routes>,
    /// There are none if the user's loop takes the batches.
    pub(super) sinks: Vec<SinkPart>,
    pub(super) stream: Option<StreamSender>,
    /// The last sink stores the checkpoint.
    pub(super) is_exactly_once: bool,
    pub(super) has_mirror: bool,
    pub(super) reloads: Arc<Reloads>,
    pub(super) snapshots: SnapshotSettings,
    pub(super) source_budget: usize,
    pub(super) until_caught_up: bool,
    pub(super) retry_for: Duration,
}

pub(super) type StreamSender = (mpsc::UnboundedSender<StreamReceiver>, StreamMode);

pub(super) struct SinkPart {
    pub(super) sink: Mutex<Box<dyn Sink>>,
    pub(super) mirror: Option<Arc<dyn Mirror>>,
}

#[derive(Clone, Copy)]
pub(super) struct SnapshotSettings {
    pub(super) mode: SnapshotMode,
    pub(super) limits: SnapshotLimits,
    pub(super) rows_per_second: Option<u32>,
}

impl Parts {
    /// It has no offset store.
    pub(super) fn is_ephemeral(&self) -> bool {
        self.reloads.cx.is_ephemeral
    }
}
