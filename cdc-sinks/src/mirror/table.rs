//! What a run knows of each table.

use std::{
    collections::HashMap,
    hash::{Hash, Hasher},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use cdc_core::{Error, Result, SinkContext, TableSchema};

use super::{Writer, cascade::Recent, catalog::Ready, sender::Job};

/// Whether a table takes rows. A table gets a new one for each trial, so that the outcome of a
/// buffer that was sent earlier does not count for it.
#[derive(Default)]
pub(super) struct Health {
    is_paused: AtomicBool,
    /// It was paused, and has taken every event since the snapshot's start of this version.
    pub(super) trial: Option<u64>,
}

impl Health {
    pub(super) fn new(is_paused: bool, trial: Option<u64>) -> Arc<Self> {
        Arc::new(Self { is_paused: is_paused.into(), trial })
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Relaxed)
    }

    /// Pauses the table if the error is a refusal, and otherwise returns that.
    pub(super) async fn report(
        &self,
        table: &TableSchema,
        error: Error,
        cx: &SinkContext,
    ) -> Result<()> {
        let outcome = match error.is_refusal() {
            true => cx.pause(table, error).await,
            false => Err(error),
        };
        outcome.map_err(|error| error.context(table.full_name()))?;
        self.is_paused.store(true, Ordering::Relaxed);
        Ok(())
    }
}

pub(super) struct Table<W> {
    pub(super) schema: Arc<TableSchema>,
    pub(super) health: Arc<Health>,
    /// It is there once the mirror has been prepared for this schema.
    pub(super) buffer: Option<Buffer<W>>,
    pub(super) recent: Recent,
}

/// A table's writes that have not been sent yet.
pub(super) struct Buffer<W> {
    pub(super) writer: W,
    empty: W,
    pub(super) ready: Arc<Ready>,
    /// Rows older than this version are deleted before the writes.
    truncated_at: Option<u64>,
    /// The same after them, so that no row is missing in between.
    swept_at: Option<u64>,
    /// The highest version of its changes.
    pub(super) newest: u64,
    /// How many it has been given since it was last sent.
    pub(super) changes: usize,
    /// Its changes wait in batches, since some of the latest were partial.
    pub(super) is_deferring: bool,
    /// How many rows to look up at once.
    pub(super) lookup_size: usize,
}

impl<W: Writer> Buffer<W> {
    pub(super) fn new(writer: W, ready: Ready) -> Self {
        Self {
            empty: writer.clone(),
            writer,
            ready: ready.into(),
            truncated_at: None,
            swept_at: None,
            newest: 0,
            changes: 0,
            is_deferring: false,
            lookup_size: 1 << 10,
        }
    }

    /// Call it while it is empty.
    pub(super) fn replace_writer(&mut self, writer: W) {
        (self.empty, self.writer) = (writer.clone(), writer);
    }

    /// Returns false, and does nothing, if it has changes that come after the truncate.
    pub(super) fn truncate(&mut self, version: u64) -> bool {
        let is_last = self.newest <= version;
        if is_last {
            self.writer = self.empty.clone();
            (self.truncated_at, self.newest) = (Some(version), version);
        }
        is_last
    }

    pub(super) fn sweep(&mut self, since: u64) {
        self.swept_at = self.swept_at.max(Some(since));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.writer.bytes() == 0 && self.truncated_at.or(self.swept_at).is_none()
    }
}

impl<W: Writer> Table<W> {
    /// Leaves its buffer empty, and returns what that had, if anything.
    pub(super) fn take(&mut self) -> Option<Job<W>> {
        let buffer = self.buffer.as_mut().filter(|buffer| !buffer.is_empty())?;
        buffer.changes = 0;
        let has_older_rows = |version: &u64| *version > buffer.ready.oldest_version;
        Some(Job {
            truncated_at: buffer.truncated_at.take().filter(has_older_rows),
            swept_at: buffer.swept_at.take().filter(has_older_rows),
            writer: (buffer.writer.bytes() > 0)
                .then(|| std::mem::replace(&mut buffer.writer, buffer.empty.clone())),
            newest: buffer.newest,
            ready: buffer.ready.clone(),
            health: self.health.clone(),
        })
    }
}

pub(super) fn no_room() -> Error {
    Error::fatal("a value does not fit its column").into_refusal()
}

struct ByName(Arc<TableSchema>);

impl Hash for ByName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.full_name().hash(state);
    }
}

impl PartialEq for ByName {
    fn eq(&self, other: &Self) -> bool {
        self.0.has_name_of(&other.0)
    }
}

impl Eq for ByName {}

pub(super) struct Tables<W> {
    pub(super) all: Vec<Table<W>>,
    indexes: HashMap<ByName, usize>,
    /// The index that was last asked for.
    last: usize,
}

impl<W> Tables<W> {
    pub(super) fn new() -> Self {
        Self { all: Vec::new(), indexes: HashMap::new(), last: 0 }
    }

    /// The index of the table of this name, which is added if it is new.
    #[inline]
    pub(super) fn index(&mut self, schema: &Arc<TableSchema>, cx: &SinkContext) -> usize {
        if !self.all.get(self.last).is_some_and(|table| Arc::ptr_eq(&table.schema, schema)) {
            self.last = *self.indexes.entry(ByName(schema.clone())).or_insert_with(|| {
                let health = Health::new(cx.is_paused(schema), None);
                self.all.push(Table {
                    schema: schema.clone(),
                    health,
                    buffer: None,
                    recent: Recent::default(),
                });
                self.all.len() - 1
            });
        }
        self.last
    }

    /// Other tables' indexes may change.
    pub(super) fn remove(&mut self, schema: &Arc<TableSchema>) {
        let Some(index) = self.indexes.remove(&ByName(schema.clone())) else { return };
        self.all.swap_remove(index);
        if let Some(moved) = self.all.get(index) {
            self.indexes.insert(ByName(moved.schema.clone()), index);
        }
    }
}
