//! The tables under comparison, and what has happened to them meanwhile.

use std::{collections::HashMap, sync::Arc};

use super::{
    Mirror, MirrorTable,
    entry::Digests,
    ledger::{Ledger, Pen},
    mirror::NoCopy,
};
use crate::{AdminContext, Batch, Event, TableSchema, snapshot::Name};

pub(super) const ALTERED: &str = "its definition changed meanwhile";

/// What the recorder and the verifier share.
pub(crate) struct Book {
    pub(super) cx: AdminContext,
    /// By the sinks' numbers, from 0.
    pub(super) mirrors: Vec<Option<Arc<dyn Mirror>>>,
    /// By the name that the sinks know.
    pub(super) tables: HashMap<String, Table>,
    /// Why a table cannot be compared, by the same name.
    pub(super) spoilt: HashMap<String, String>,
    /// The mirrors may or may not have what comes from now on.
    pub(super) is_late: bool,
    pub(super) copy_count: u32,
    pub(super) digests: Digests,
    pub(super) pen: Pen,
    pub(super) ledger: Option<Ledger>,
}

#[derive(Clone)]
pub(super) struct Table {
    pub(super) source: Name,
    pub(super) schema: Arc<TableSchema>,
    pub(super) copies: Vec<Copy>,
    pub(super) keeps_extras: bool,
}

/// A table in one mirror.
#[derive(Clone)]
pub(super) struct Copy {
    pub(super) number: u32,
    pub(super) sink: usize,
    pub(super) access: Arc<dyn MirrorTable>,
}

impl Book {
    pub(crate) fn new(cx: AdminContext, mirrors: Vec<Option<Arc<dyn Mirror>>>) -> Self {
        let ((ledger, pen), (tables, spoilt, digests)) = (Ledger::open(), Default::default());
        let ledger = Some(ledger);
        Self { cx, mirrors, tables, spoilt, is_late: false, copy_count: 0, digests, pen, ledger }
    }

    pub(super) fn spoil(&mut self, table: &TableSchema, reason: impl Into<String>) {
        self.spoilt.entry(table.full_name().into()).or_insert_with(|| reason.into());
    }

    pub(crate) fn note_schema_changes(&mut self, batch: &Batch) {
        for event in batch.events() {
            let Event::Schema(_, change) = event else { continue };
            change
                .before()
                .into_iter()
                .chain(change.after())
                .for_each(|it| self.spoil(it, ALTERED));
        }
    }

    /// Takes in a table whose snapshot starts.
    pub(super) async fn start(&mut self, source: Name, schema: &Arc<TableSchema>) {
        let mut copies = Vec::new();
        for (sink, mirror) in self.mirrors.clone().into_iter().enumerate() {
            let Some(mirror) = mirror else { continue };
            match mirror.table(&self.cx, schema).await {
                Ok(found) => {
                    let access = found.map_or(Arc::new(NoCopy) as _, Arc::from);
                    copies.push(Copy { number: 0, sink, access });
                }
                Err(error) => self.spoil(schema, format!("sink {}: {error}", sink + 1)),
            }
        }
        let table = Table { source, schema: schema.clone(), copies, keeps_extras: false };
        self.tables.insert(schema.full_name().into(), table);
        self.empty(schema);
    }

    /// Forgets the rows so far, by giving the table's copies new numbers.
    pub(super) fn empty(&mut self, schema: &TableSchema) {
        if self.is_late {
            return self.spoil(schema, "it was truncated or replaced meanwhile");
        }
        for copy in
            self.tables.get_mut(schema.full_name()).into_iter().flat_map(|it| &mut it.copies)
        {
            copy.number = self.copy_count;
            self.copy_count += 1;
        }
    }
}
