//! From events to records in open files. It does no I/O.

use std::{
    collections::BTreeMap,
    fmt::Write,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use cdc_core::{
    Batch, DateTime, Error, Event, Meta, Result, SchemaChange, SinkContext, TableSchema, Value,
};

use super::{
    catalog::Catalog,
    open_files::OpenFiles,
    partition::Partitioner,
    placement::{Placement, moment},
    record::{self, Image, MissingFields, OWN_COLUMNS},
};
use crate::shared::version_origin;

/// Beyond this, a source is making a new schema for each batch.
const MOST_PLACEMENTS: usize = 20_000;

pub(super) struct Recorder {
    pub(super) catalog: Catalog,
    pub(super) files: OpenFiles,
    /// The tables that need a snapshot.
    pub(super) outdated: Vec<Arc<TableSchema>>,
    /// The highest of any record in the folder.
    pub(super) version: u64,
    partitioner: Partitioner,
    cx: SinkContext,
    placements: BTreeMap<usize, Arc<Placement>>,
    is_in_order: bool,
    /// In this batch.
    has_seen_ddl: bool,
    now: DateTime,
    id: String,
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
        let is_in_order = cx.can_snapshot();
        Self {
            catalog,
            files,
            outdated: Vec::new(),
            version,
            partitioner,
            cx,
            placements: BTreeMap::new(),
            is_in_order,
            has_seen_ddl: false,
            now: DateTime::from_unix_micros(0),
            id: String::new(),
        }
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
                let placement = self.placement(meta)?;
                for image in record::images(change) {
                    self.row(event, meta, &placement, image)?;
                }
            }
            // A message about a truncate may have no columns.
            Event::Truncate(_) if meta.schema().columns().is_empty() => {
                let table = self.catalog.find_or_add(meta.schema());
                self.cut(event, meta, table, record::TRUNCATE)?;
            }
            Event::Truncate(_) => {
                let table = self.placement(meta)?.table;
                self.cut(event, meta, table, record::TRUNCATE)?;
            }
            Event::Schema(_, change) => self.alter(event, meta, change)?,
            Event::SnapshotStart(_) => drop(self.placement(meta)?),
            Event::SnapshotEnd(_, since) => {
                let index = self.placement(meta)?.table;
                let table = &mut self.catalog.tables[index];
                self.catalog.is_changed |= table.outdated_at.take_if(|at| *at <= since).is_some();
                if table.first_version.is_some_and(|first| first < since) {
                    self.cut(event, meta, index, record::SWEEP)?;
                }
            }
            // The pipeline reads the table again.
            Event::Cascade(..) => {}
            Event::Statement(..) | Event::Message(..) => {}
            other => {
                let problem = format!("files cannot hold {other:?}");
                return Err(Error::fatal(problem).with_hint("upgrade cdc-sinks"));
            }
        }
        Ok(())
    }

    #[inline]
    fn placement(&mut self, meta: Meta<'_>) -> Result<Arc<Placement>> {
        let address = Arc::as_ptr(meta.schema()) as usize;
        if let Some(known) = self.placements.get(&address) {
            let table = &mut self.catalog.tables[known.table];
            // Only messages can come out of order.
            let at = if self.is_in_order { table.shaped_at } else { moment(meta) };
            if known.generation == table.generation && (known.is_latest || at < table.shaped_at) {
                table.shaped_at = table.shaped_at.max(at);
                return Ok(known.clone());
            }
        }
        if self.placements.len() >= MOST_PLACEMENTS {
            self.placements.clear();
        }
        let placement = Arc::new(self.place(meta.schema(), meta, false)?);
        self.placements.insert(address, placement.clone());
        Ok(placement)
    }

    fn place(
        &mut self,
        schema: &Arc<TableSchema>,
        meta: Meta<'_>,
        is_announced: bool,
    ) -> Result<Placement> {
        let index = self.catalog.find_or_add(schema);
        let stored = &mut self.catalog.tables[index].origin;
        let origin = version_origin(stored.as_deref(), meta)?;
        self.catalog.is_changed |= *stored != origin;
        *stored = origin;
        let table = (&mut self.catalog, index);
        let (placement, reason) =
            Placement::new(table, schema, (moment(meta), is_announced), &self.cx);
        let outdated_at = &mut self.catalog.tables[index].outdated_at;
        // A request that is still waiting names the table as it was then.
        let is_owed = is_announced && outdated_at.is_some();
        match reason {
            // A format with no schema changes has no end of a snapshot either, to void old records.
            Some(reason) if !self.cx.can_snapshot() && !is_announced => {
                return Err(Error::fatal(format!("its records no longer add up to it: {reason}"))
                    .with_hint(
                        "write to a new folder under a new group that starts at the latest, and \
                         have the topic's writer take a snapshot",
                    ));
            }
            Some(reason) if !self.cx.can_snapshot() => {
                *outdated_at = Some(meta.version());
                self.cx.warnings().announce(
                    "files_need_snapshot",
                    format_args!(
                        "{} is not merged until you run `cdc snapshot` for it on the capture: {reason}",
                        schema.full_name()
                    ),
                );
            }
            None if !is_owed || !self.cx.can_snapshot() => {}
            _ => {
                *outdated_at = Some(meta.version());
                self.outdated.push(schema.clone());
            }
        }
        Ok(placement)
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
        self.placements.clear();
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
            self.place(after, meta, true)?;
        }
        Ok(())
    }

    #[inline]
    fn row(
        &mut self,
        event: Event<'_>,
        meta: Meta<'_>,
        placement: &Placement,
        image: Image<'_>,
    ) -> Result<()> {
        let mut record = vec![Value::Null; OWN_COLUMNS.len() + placement.width];
        let places = (&placement.slots[..], &self.catalog.tables[placement.table].fields[..]);
        let out = &mut record[OWN_COLUMNS.len()..];
        let mut gaps = MissingFields { absent: placement.absent.clone(), unfit: String::new() };
        image.spread(places, self.catalog.layout.encoding, out, &mut gaps)?;
        if !gaps.unfit.is_empty() {
            let (table, values) = (meta.table(), &gaps.unfit);
            let note =
                format_args!("a record of {table} has NULL, and in _cdc_unfit {values:.200}");
            self.cx.warnings().raise("files_unfit_value", note);
        }
        self.add((event, meta), placement.table, image.op, &gaps, record)
    }

    fn cut(&mut self, event: Event<'_>, meta: Meta<'_>, table: usize, op: &str) -> Result<()> {
        let record = vec![Value::Null; OWN_COLUMNS.len() + self.catalog.tables[table].fields.len()];
        self.add((event, meta), table, op, &MissingFields::default(), record)
    }

    /// Fills in the record's own columns.
    #[inline]
    fn add(
        &mut self,
        (event, meta): (Event<'_>, Meta<'_>),
        table: usize,
        op: &str,
        gaps: &MissingFields,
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
