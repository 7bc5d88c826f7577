//! The tables under comparison, and what has happened to them meanwhile.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    entry::Digests,
    ledger::{Ledger, LedgerWriter},
    scan::NoCopy,
};
use crate::{
    check::AdminContext,
    error::Error,
    model::{Batch, Event, TableName, TableSchema},
    sink::{Mirror, MirrorTable},
};

pub(super) const ALTERED: &str = "its definition changed meanwhile";

/// A sink's index, and the name by which it knows a table.
pub(super) type CopyName = (usize, String);

/// What the recorders and the verifier share.
pub(super) struct Comparison {
    cx: AdminContext,
    /// By the index of the sink.
    pub(super) mirrors: BTreeMap<usize, ComparedMirror>,
    pub(super) copies: BTreeMap<CopyName, ComparedCopy>,
    /// Why a copy cannot be compared.
    pub(super) skipped: BTreeMap<CopyName, String>,
    /// The mirrors may or may not have what comes from now on.
    pub(super) is_late: bool,
    pub(super) copy_count: u32,
    pub(super) digests: Digests,
    pub(super) writer: LedgerWriter,
    pub(super) ledger: Option<Ledger>,
}

pub(super) struct ComparedMirror {
    pub(super) name: String,
    pub(super) mirror: Arc<dyn Mirror>,
    pub(super) has_filter: bool,
}

/// A table in one mirror.
#[derive(Clone)]
pub(super) struct ComparedCopy {
    /// What its entries in the ledger go by.
    pub(super) number: u32,
    pub(super) sink: usize,
    pub(super) source: TableName,
    pub(super) schema: Arc<TableSchema>,
    pub(super) access: Arc<dyn MirrorTable>,
    pub(super) keeps_extras: bool,
}

pub(super) fn copy_name(sink: usize, table: &TableSchema) -> CopyName {
    (sink, table.full_name().into())
}

impl Comparison {
    pub(super) fn new(cx: AdminContext) -> Self {
        let (ledger, writer) = Ledger::open();
        Self {
            cx,
            mirrors: BTreeMap::new(),
            copies: BTreeMap::new(),
            skipped: BTreeMap::new(),
            is_late: false,
            copy_count: 0,
            digests: Digests::default(),
            writer,
            ledger: Some(ledger),
        }
    }

    pub(super) fn skip(&mut self, sink: usize, table: &TableSchema, reason: impl Into<String>) {
        self.skipped.entry(copy_name(sink, table)).or_insert_with(|| reason.into());
    }

    /// For an error of the mirror itself.
    pub(super) fn fail(&mut self, sink: usize, table: &TableSchema, error: &Error) {
        self.skip(sink, table, format!("sink {}: {error}", self.mirrors[&sink].name));
    }

    pub(super) fn note_schema_changes(&mut self, sink: usize, batch: &Batch) {
        for event in batch.events() {
            let Event::Schema(_, change) = event else { continue };
            let tables = change.before().into_iter().chain(change.after());
            tables.for_each(|table| self.skip(sink, table, ALTERED));
        }
    }

    /// Takes in a table whose snapshot starts.
    pub(super) async fn start(
        &mut self,
        sink: usize,
        source: TableName,
        schema: &Arc<TableSchema>,
    ) {
        let found = self.mirrors[&sink].mirror.table(&self.cx, schema).await;
        let found = found.inspect_err(|error| self.fail(sink, schema, error)).ok().flatten();
        let access = found.map_or(Arc::new(NoCopy) as _, Arc::from);
        let copy = ComparedCopy {
            number: 0,
            sink,
            source,
            schema: schema.clone(),
            access,
            keeps_extras: false,
        };
        self.copies.insert(copy_name(sink, schema), copy);
        self.empty(sink, schema);
    }

    /// Forgets the rows so far, by giving the copy a new number.
    pub(super) fn empty(&mut self, sink: usize, schema: &TableSchema) {
        if self.is_late {
            self.skip(sink, schema, "it was truncated or replaced meanwhile");
        } else if let Some(copy) = self.copies.get_mut(&copy_name(sink, schema)) {
            copy.number = self.copy_count;
            self.copy_count += 1;
        }
    }
}
