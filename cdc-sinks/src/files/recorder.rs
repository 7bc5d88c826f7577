//! From events to records in open files. It does no I/O.

use std::{
    collections::HashMap,
    fmt::Write,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use cdc_core::{
    Batch, DateTime, Error, Event, Meta, Result, SchemaChange, SinkContext, TableSchema, Value,
};

use super::{
    catalog::{Catalog, Moment},
    open_files::OpenFiles,
    partition::Partitioner,
    record::{self, Gaps, Image, OWN_COLUMNS},
};

/// Beyond this, a source is making a new schema for each batch.
const MOST_SHAPES: usize = 20_000;

/// Where the columns of one schema go.
struct Shape {
    /// It keeps the address, by which this is found, from being used again.
    _schema: Arc<TableSchema>,
    table: usize,
    slots: Vec<usize>,
    /// How many of the table's fields its records have.
    width: usize,
    /// The table's generation in which these were its columns.
    current_in: Option<u64>,
}

pub(super) struct Recorder {
    pub(super) catalog: Catalog,
    pub(super) files: OpenFiles,
    /// The tables that need a snapshot.
    pub(super) outdated: Vec<Arc<TableSchema>>,
    /// The highest of any record in the folder.
    pub(super) version: u64,
    partitioner: Partitioner,
    cx: SinkContext,
    shapes: HashMap<usize, Arc<Shape>>,
    /// In this batch.
    has_seen_ddl: bool,
    now: DateTime,
    id: String,
}

fn moment(meta: Meta<'_>) -> Moment {
    (meta.transaction().committed_at().unix_micros().unwrap_or_default(), meta.version())
}

/// A pipeline that has lost its checkpoint takes its versions from the clock, which its earlier runs
/// may have been ahead of. Each retry starts higher.
fn outranked() -> Error {
    Error::transient("the files have later versions than this pipeline's").with_hint(
        "this soon passes after a checkpoint is removed; if it lasts, see that the clock is right",
    )
}

impl Recorder {
    pub(super) fn new(
        (catalog, version): (Catalog, u64),
        files: OpenFiles,
        partitioner: Partitioner,
        cx: SinkContext,
    ) -> Self {
        let (outdated, shapes, has_seen_ddl, id) = Default::default();
        let now = DateTime::from_unix_micros(0);
        Self { catalog, files, outdated, version, partitioner, cx, shapes, has_seen_ddl, now, id }
    }

    pub(super) fn write(&mut self, batch: &Batch) -> Result<()> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        self.now = DateTime::from_unix_micros(now.as_micros() as i64);
        self.has_seen_ddl = false;
        for event in batch.events() {
            let Some(meta) = event.meta() else { continue };
            if meta.version() <= self.version && !self.cx.repeats_versions() {
                return Err(outranked());
            }
            self.take(event, meta).map_err(|error| error.context(meta.table()))?;
        }
        Ok(())
    }

    #[inline]
    fn take(&mut self, event: Event<'_>, meta: Meta<'_>) -> Result<()> {
        match event {
            Event::Change(change) => {
                let shape = self.shape(meta);
                for image in record::images(change) {
                    self.row(event, meta, &shape, image)?;
                }
            }
            // A message about a truncate may have no columns.
            Event::Truncate(_) if meta.schema().columns().is_empty() => {
                let table = self.catalog.find_or_add(meta.schema());
                self.cut(event, meta, table, record::TRUNCATE)?;
            }
            Event::Truncate(_) => {
                let table = self.shape(meta).table;
                self.cut(event, meta, table, record::TRUNCATE)?;
            }
            Event::Schema(_, change) => self.alter(event, meta, change)?,
            Event::SnapshotStart(_) => drop(self.shape(meta)),
            Event::SnapshotEnd(_, since) => {
                let index = self.shape(meta).table;
                let table = &mut self.catalog.tables[index];
                self.catalog.is_changed |= table.outdated_at.take_if(|at| *at <= since).is_some();
                if table.first_version.is_some_and(|first| first < since) {
                    self.cut(event, meta, index, record::SWEEP)?;
                }
            }
            Event::Statement(..) => {}
            other => {
                let problem = format!("files cannot hold {other:?}");
                return Err(Error::fatal(problem).with_hint("upgrade cdc-sinks"));
            }
        }
        Ok(())
    }

    /// With no schema event, the latest row says which columns a table has.
    #[inline]
    fn shape(&mut self, meta: Meta<'_>) -> Arc<Shape> {
        let address = Arc::as_ptr(meta.schema()) as usize;
        if let Some(shape) = self.shapes.get(&address)
            && (shape.current_in == Some(self.catalog.tables[shape.table].generation)
                || !self.is_latest(shape.table, meta))
        {
            return shape.clone();
        }
        if self.shapes.len() >= MOST_SHAPES {
            self.shapes.clear();
        }
        let table = self.catalog.find_or_add(meta.schema());
        let shape = Arc::new(self.observe(table, meta.schema(), meta, self.is_latest(table, meta)));
        self.shapes.insert(address, shape.clone());
        shape
    }

    fn is_latest(&self, table: usize, meta: Meta<'_>) -> bool {
        self.cx.can_snapshot() || moment(meta) >= self.catalog.tables[table].shaped_at
    }

    fn observe(
        &mut self,
        index: usize,
        schema: &Arc<TableSchema>,
        meta: Meta<'_>,
        is_latest: bool,
    ) -> Shape {
        let Catalog { tables, layout, is_changed, .. } = &mut self.catalog;
        let table = &mut tables[index];
        let known = table.fields.len();
        let slots = table.place(schema, layout);
        *is_changed |= table.fields.len() > known;
        if is_latest && !table.has_shape(schema, &slots) {
            (table.shaped_at, *is_changed) = (moment(meta), true);
            match table.reshape(schema, &slots) {
                Some(_) if self.cx.can_snapshot() => {
                    table.outdated_at = Some(meta.version());
                    self.outdated.push(schema.clone());
                }
                Some(reason) => self.cx.warnings().announce(
                    "files_need_snapshot",
                    format_args!(
                        "a merge of {} may be wrong until its capture takes a snapshot: {reason}",
                        schema.full_name()
                    ),
                ),
                None => {}
            }
        }
        Shape {
            _schema: schema.clone(),
            table: index,
            width: slots.iter().max().map_or(0, |last| last + 1),
            slots,
            current_in: is_latest.then_some(table.generation),
        }
    }

    fn alter(&mut self, event: Event<'_>, meta: Meta<'_>, change: &SchemaChange) -> Result<()> {
        let id = meta.id().to_string();
        if !self.has_seen_ddl {
            if self.catalog.applied.contains(&id) && !self.cx.stores_checkpoint() {
                return Ok(());
            }
            self.catalog.applied.clear();
        }
        self.catalog.applied.push(id);
        (self.has_seen_ddl, self.catalog.is_changed) = (true, true);
        self.shapes.clear();
        let old = change.before().and_then(|it| self.catalog.find(it));
        let new = change.after().and_then(|it| self.catalog.find(it));
        let gone = if change.after().is_some() { old.and(new).filter(|_| old != new) } else { old };
        if let Some(table) = gone {
            self.cut(event, meta, table, record::DROP)?;
            self.catalog.drop_table(table);
        }
        if let Some(after) = change.after() {
            if let Some(table) = old {
                if old != new {
                    self.catalog.rename(table, after);
                }
                self.catalog.tables[table].apply(change.steps());
            }
            let table = self.catalog.find_or_add(after);
            self.observe(table, after, meta, true);
        }
        Ok(())
    }

    #[inline]
    fn row(
        &mut self,
        event: Event<'_>,
        meta: Meta<'_>,
        shape: &Shape,
        image: Image<'_>,
    ) -> Result<()> {
        let mut record = vec![Value::Null; OWN_COLUMNS.len() + shape.width];
        let places = (&shape.slots[..], &self.catalog.tables[shape.table].fields[..]);
        let out = &mut record[OWN_COLUMNS.len()..];
        let gaps = image.spread(places, self.catalog.layout.encoding, out)?;
        if !gaps.unfit.is_empty() {
            let (table, values) = (meta.table(), &gaps.unfit);
            let note =
                format_args!("a record of {table} has NULL, and in _cdc_unfit {values:.200}");
            self.cx.warnings().raise("files_unfit_value", note);
        }
        self.add((event, meta), shape.table, image.op, &gaps, record)
    }

    fn cut(&mut self, event: Event<'_>, meta: Meta<'_>, table: usize, op: &str) -> Result<()> {
        let record = vec![Value::Null; OWN_COLUMNS.len() + self.catalog.tables[table].fields.len()];
        self.add((event, meta), table, op, &Gaps::default(), record)
    }

    /// Fills in the record's own columns.
    #[inline]
    fn add(
        &mut self,
        (event, meta): (Event<'_>, Meta<'_>),
        table: usize,
        op: &str,
        gaps: &Gaps,
        record: Vec<Value<'_>>,
    ) -> Result<()> {
        let version = if let Event::SnapshotEnd(_, since) = event { since } else { meta.version() };
        let table = &mut self.catalog.tables[table];
        if table.first_version.is_none_or(|first| version < first) {
            (table.first_version, self.catalog.is_changed) = (Some(version), true);
        }
        self.version = self.version.max(version);
        self.id.clear();
        let _ = write!(self.id, "{}", meta.id());
        let committed_at = meta.transaction().committed_at();
        let (width, mut record) = (record.len() - OWN_COLUMNS.len(), record);
        let text = |text| if str::is_empty(text) { Value::Null } else { Value::Text(text) };
        record[..OWN_COLUMNS.len()].copy_from_slice(&[
            Value::Text(&self.id),
            Value::Int(version as i64),
            Value::Text(op),
            Value::Timestamp(committed_at),
            Value::Timestamp(self.now),
            Value::Int(width as i64),
            text(&gaps.absent),
            text(&gaps.unfit),
        ]);
        self.files.write(table, self.partitioner.folder(event, committed_at)?, &record)
    }
}
