//! What a store supplies, so that the engine can keep its tables.

use std::{fmt, sync::Arc};

use cdc_core::{
    AdminContext, Checkpoint, Error, Finding, MirrorTable, OffsetStore, Opened, Result,
    SinkContext, TablePattern, TableSchema, async_trait, model::RemovedRows,
};

use super::{Alteration, Design, MirrorColumn, Origin, Record, Writer};

/// A store of tables. Any call may be repeated after a crash, and a call about one table may be
/// [refused](Error::into_refusal). Clones must reach the same store.
#[async_trait]
pub trait Destination: Clone + Send + Sync + 'static {
    /// Takes one table's rows.
    type Writer: Writer;

    /// What kind of store it is.
    fn profile(&self) -> Profile;

    /// What is in this place.
    async fn find(&self, location: &Location) -> Result<Option<Found>>;

    /// Makes a table and stores its record, atomically. One that is to replace another should get
    /// what people have added to that, such as indexes.
    async fn create(&self, mirror: &Prepared, replaces: Option<&Location>) -> Result<()>;

    /// Makes these alterations and stores the record, atomically. There may be none, and there is
    /// at most one unless it [holds documents](Profile::holds_documents).
    async fn alter(&self, mirror: &Prepared, alterations: &[Alteration]) -> Result<()>;

    /// Moves a table and its record to a free place.
    async fn rename(&self, from: &Location, to: &Location) -> Result<()>;

    /// Atomically puts `shadow` in the place of `live`. The old table is dropped, or is left in the
    /// shadow's place.
    async fn swap(&self, live: &Location, shadow: &Location) -> Result<()>;

    /// Removes a table and its record.
    async fn drop(&self, location: &Location) -> Result<()>;

    /// Deletes the rows that were written with a lower version than this.
    async fn sweep(&self, mirror: &Prepared, version: u64) -> Result<()>;

    /// The same for a truncate, which comes after all of its rows unless the source is Kafka.
    async fn truncate(&self, mirror: &Prepared, version: u64) -> Result<()> {
        self.sweep(mirror, version).await
    }

    /// For a store that [lacks versions](Profile::lacks_versions): a snapshot starts at this version, so
    /// it must be able to tell the rows that it has now from later ones, until the sweep.
    async fn expect_sweep(&self, _mirror: &Prepared, _version: u64) -> Result<()> {
        Ok(())
    }

    /// An empty buffer for a mirror's rows.
    async fn writer(&self, mirror: &Prepared) -> Result<Self::Writer>;

    /// Reads a mirror back, for verification and repair.
    async fn verifier(&self, mirror: &Prepared) -> Result<Box<dyn MirrorTable>>;

    /// Where a table's mirror goes. By default it has the source's names.
    fn locate(&self, table: &TableSchema) -> Result<Location> {
        Ok(Location { database: table.namespace().into(), name: table.name().into() })
    }

    /// Where it goes if another table's mirror is in that place, for a store that can spell two
    /// names alike. With none, it is refused.
    fn spare_location(&self, _table: &TableSchema) -> Option<Location> {
        None
    }

    /// For a table that shares its mirror with others: the column that says whose each row is. The
    /// store adds that to the key, and keeps every call to the [origin](Prepared::origin) that it is given.
    /// Such a mirror may be created, or given a column, by two processes at once.
    fn origin_column(&self, _table: &TableSchema) -> Option<String> {
        None
    }

    /// The columns that a new mirror of this table would have. By default they have the source's names,
    /// and those of their [types](cdc_core::DataType).
    fn design(&self, table: &Arc<TableSchema>) -> Result<Design> {
        let columns = table.columns().iter();
        Ok(Design::new(
            columns.map(|it| MirrorColumn::new(it, it.name(), it.data_type().to_string())),
        ))
    }

    /// The same for a mirror that is there, which may keep to what was decided when it was made.
    fn redesign(&self, table: &Arc<TableSchema>, _record: &Record) -> Result<Design> {
        self.design(table)
    }

    /// Whether there are no rows in this place.
    async fn is_empty(&self, location: &Location) -> Result<bool> {
        Ok(self.find(location).await?.is_none_or(|found| !found.has_rows))
    }

    /// Called at start and on every recovery, as [`Sink::open`](cdc_core::Sink::open) is.
    async fn open(&mut self, _cx: &SinkContext) -> Result<Opened> {
        Ok(Opened::default())
    }

    /// Called after the last flush, with the mirrors that were in use.
    async fn close(&self, _used: &[Location]) -> Result<()> {
        Ok(())
    }

    /// For a store with transactions, which can be exactly once: what reads back the checkpoints that
    /// it [commits](Self::commit). It is exactly once unasked as the only sink of a pipeline that has been
    /// given no offset store.
    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        None
    }

    /// Where it [stores the checkpoint](SinkContext::stores_checkpoint) or [always commits](Profile::always_commits),
    /// every call since the last commit is one transaction, which `open` rolls back and a refusal does not.
    /// This ends that. A checkpoint that it stores goes with it, unless the lease has passed to another process.
    async fn commit(&self, _at: &Checkpoint) -> Result<()> {
        Err(Error::fatal("it has an offset store, and cannot commit a checkpoint"))
    }

    /// As [`Sink::destination`](cdc_core::Sink::destination).
    fn address(&self) -> Option<String> {
        None
    }

    /// The patterns of its overrides, so that a check can name those that match nothing.
    fn patterns(&self) -> Vec<TablePattern> {
        Vec::new()
    }

    /// Reports what else would keep it from taking the pipeline's tables, such as a privilege.
    async fn check(&self, _cx: &AdminContext) -> Result<Vec<Finding>> {
        Ok(Vec::new())
    }

    /// The records in these places, in their order. Every start asks for all of them.
    async fn records(&self, locations: &[Location]) -> Result<Vec<Option<Record>>> {
        let mut records = Vec::new();
        for location in locations {
            records.push(self.find(location).await?.and_then(|found| found.record));
        }
        Ok(records)
    }

    /// The type to which it can change a column in place, so that it holds the values of both. With
    /// none, the table is rebuilt.
    fn convert(
        &self,
        _table: &TableSchema,
        old: &MirrorColumn,
        wanted: &MirrorColumn,
    ) -> Result<Option<String>> {
        Ok((old.type_name == wanted.type_name).then(|| old.type_name.clone()))
    }

    /// Whether a table with the first [layout](Design::layout) can be given the second with no rebuild.
    fn keeps_layout(&self, old: &serde_json::Value, wanted: &serde_json::Value) -> bool {
        old == wanted
    }

    /// Whether these alterations are enough to make a mirror what its record says.
    async fn method(&self, _mirror: &Prepared, _alterations: &[Alteration]) -> Result<Method> {
        Ok(Method::InPlace)
    }

    /// For a column with values that [do not fit](Writer::fits): lets it be NULL, and returns the
    /// type of the side column that keeps them.
    fn make_room(&self, column: &mut MirrorColumn) -> Result<String> {
        Err(Error::fatal(format!("a value does not fit {}", column.name)).into_refusal())
    }

    /// Fails unless a table that a person or another tool has made can be this mirror.
    async fn admit(&self, mirror: &Prepared) -> Result<()> {
        let problem = format!("{} was not made by a pipeline", mirror.location);
        Err(Error::fatal(problem).with_hint("drop or rename it").into_refusal())
    }

    /// Deletes these rows, of those that were written with a lower version than this. Their column is
    /// in the key, if there is one. Returns false if it cannot tell which they are, and the table is
    /// then read again.
    async fn remove(&self, _mirror: &Prepared, _rows: &RemovedRows, _version: u64) -> Result<bool> {
        Ok(false)
    }

    /// Deletes the rows to which a write of this version would lose, in a table that is adopted.
    async fn clear_later_versions(&self, _mirror: &Prepared, _version: u64) -> Result<()> {
        Ok(())
    }

    /// The highest version of its rows, if that is this or later, and if it is cheap to learn.
    async fn later_version(&self, _mirror: &Prepared, _version: u64) -> Result<Option<u64>> {
        Ok(None)
    }
}

/// The traits of a kind of store.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// As [`Sink::kind`](cdc_core::Sink::kind). The names of its warnings start with this.
    pub kind: &'static str,
    /// Each row has its own fields. So a table has no columns to find, all alterations are made in
    /// one pass, and a table that is renamed is read again.
    pub holds_documents: bool,
    /// How it deletes from a table with no key.
    pub keyless: Keyless,
    /// The buffers are sent once they hold so much. Those on their way can hold as much again.
    pub buffer_bytes: usize,
    /// With more tables to write than this, the [delay](Opened::flush_after) of a flush grows with their
    /// number, up to 30 seconds. A table with 100 changes to write does not wait for that.
    pub tables_per_flush: usize,
    /// Its rows have no versions, so it is [told](Destination::expect_sweep) when a snapshot starts.
    pub lacks_versions: bool,
    /// Each flush is a [commit](Destination::commit), even where it does not store the checkpoint.
    pub always_commits: bool,
    /// The override that names a mirror, for the hints of errors.
    pub(crate) name_setting: &'static str,
    /// The one that parts two pipelines.
    pub(crate) place_setting: &'static str,
}

impl Profile {
    /// That of a store like an SQL database.
    pub fn new(kind: &'static str) -> Self {
        Self {
            kind,
            holds_documents: false,
            keyless: Keyless::Delete,
            buffer_bytes: 8 << 20,
            tables_per_flush: usize::MAX,
            lacks_versions: false,
            always_commits: false,
            name_setting: "`name` under [[sinks.tables]]",
            place_setting: "`name` under [[sinks.tables]]",
        }
    }
}

/// What a store can do about a delete in a table with no key, where equal rows must stay apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keyless {
    /// It deletes the newest row with those values. A replay would take a second, so the engine has
    /// the table read again after one.
    Delete,
    /// The same, and it knows a replay by the change's id.
    DeleteOnce,
    /// It cannot find the row, so the table is read again.
    Reread,
}

/// How a mirror is brought into a new shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// The alterations are enough.
    InPlace,
    /// They leave rows wrong, so the table is read again too.
    InPlaceThenRead,
    /// A new table is filled beside it, and then takes its place.
    Rebuild,
}

/// Where a mirror is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    /// Its database, or nothing in a store that has none.
    pub database: String,
    /// Its name there.
    pub name: String,
}

impl Location {
    pub(crate) const SHADOW_SUFFIX: &str = "_cdc_rebuild";

    pub(crate) fn with_suffix(&self, suffix: &str) -> Self {
        Self { name: format!("{}{suffix}", self.name), ..self.clone() }
    }

    /// Where its replacement is built.
    pub(super) fn shadow(&self) -> Self {
        self.with_suffix(Self::SHADOW_SUFFIX)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.database {
            "" => f.write_str(&self.name),
            database => write!(f, "{database}.{}", self.name),
        }
    }
}

/// A mirror, as a call is to leave it or to use it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prepared {
    /// Where it is.
    pub location: Location,
    /// Its source. In a sweep, or where only the record is stored, that may lack its columns.
    pub table: Arc<TableSchema>,
    /// What is stored with it.
    pub record: Record,
    /// The version of the schema change that is being applied, if one is.
    pub change_version: Option<u64>,
    /// If several tables share it: this one's part. Its new columns then have no default.
    pub origin: Option<Origin>,
}

/// A table as the store has it.
#[derive(Clone, Debug)]
pub struct Found {
    pub(crate) record: Option<Record>,
    pub(crate) columns: Vec<ExistingColumn>,
    /// Without a record, no pipeline wrote them.
    pub(crate) has_rows: bool,
    /// It is the user's, and cannot be replaced by a rebuilt one.
    pub(crate) is_permanent: bool,
    /// The server has started since it was last altered, and may have left that half done.
    pub(crate) has_outlived_server: bool,
}

impl Found {
    /// With the record that was stored, unless a person or another tool made the table.
    pub fn new(record: Option<Record>, columns: Vec<ExistingColumn>, has_rows: bool) -> Self {
        Self { has_rows, record, columns, is_permanent: false, has_outlived_server: false }
    }
}

/// A column as the store has it.
#[derive(Clone, Debug)]
pub struct ExistingColumn {
    /// Its name.
    pub name: String,
    /// Its type, in the store's own words.
    pub type_name: String,
    /// It cannot be altered, renamed or dropped, as with a part of a sorting key.
    pub is_fixed: bool,
}
