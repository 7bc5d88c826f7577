use std::{collections::HashMap, sync::Arc};

use cdc_core::{BatchBuilder, DateTime, Error, Result, TableSchema, Value, Warnings, model::Place};

/// Turns messages into events.
///
/// ```
/// use cdc_core::{BatchBuilder, DateTime, Op, Result, Value};
/// use cdc_formats::{Decoder, Received};
///
/// /// Each message is a row of `logs.lines`, which has one column.
/// struct Lines;
///
/// impl Decoder for Lines {
///     fn decode(&mut self, message: &Received<'_>, out: &mut BatchBuilder) -> Result<()> {
///         let Some(line) = message.value() else { return Ok(()) };
///         message.begin(out, DateTime::from_unix_micros(0), [])?;
///         out.change(message.schema_of("logs.lines")?, Op::Insert, message.place(0)?, |row| {
///             Ok(row.push(Value::Bytes(line)))
///         })
///     }
/// }
/// ```
pub trait Decoder: Send + 'static {
    /// Called whenever its source starts, with where to count lossy conversions.
    fn open(&mut self, _warnings: &Warnings) {}

    /// Whether the format has schema changes. If not, a statement may stand for one, which a mirror
    /// cannot apply.
    fn has_schema_changes(&self) -> bool {
        false
    }

    /// Whether a change of a table may show only in the schemas of its rows. Each of those must
    /// then have all the table's columns, since a source compares them for a mirror's sake.
    fn omits_ddl(&self) -> bool {
        false
    }

    /// [Begins](Received::begin) a transaction and adds the message's events, if it has any. The
    /// caller commits it, or rolls it back after an error, which means that it cannot be read.
    fn decode(&mut self, message: &Received<'_>, out: &mut BatchBuilder) -> Result<()>;
}

impl<D: Decoder + ?Sized> Decoder for Box<D> {
    fn open(&mut self, warnings: &Warnings) {
        (**self).open(warnings);
    }

    fn has_schema_changes(&self) -> bool {
        (**self).has_schema_changes()
    }

    fn omits_ddl(&self) -> bool {
        (**self).omits_ddl()
    }

    fn decode(&mut self, message: &Received<'_>, out: &mut BatchBuilder) -> Result<()> {
        (**self).decode(message, out)
    }
}

/// A message, and what its source knows about it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Received<'a> {
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
    headers: &'a [(&'a str, &'a [u8])],
    transaction: &'a str,
    sequence: u64,
    version: u64,
    has_own_version: bool,
    is_in_only_partition: bool,
    is_at_barrier: bool,
    is_for_mirror: bool,
    origin: Option<&'a str>,
    schemas: Option<&'a HashMap<String, Arc<TableSchema>>>,
}

impl<'a> Received<'a> {
    /// A message with no headers, whose first event has the id `0-0` and the version 0.
    pub fn new(key: Option<&'a [u8]>, value: Option<&'a [u8]>) -> Self {
        Self {
            key,
            value,
            headers: &[],
            transaction: "0",
            sequence: 0,
            version: 0,
            has_own_version: true,
            is_in_only_partition: true,
            is_at_barrier: false,
            is_for_mirror: false,
            origin: None,
            schemas: None,
        }
    }

    /// Sets each header's name and value.
    pub fn with_headers(self, headers: &'a [(&'a str, &'a [u8])]) -> Self {
        Self { headers, ..self }
    }

    /// Sets the two parts of its first event's id, and that event's version.
    pub fn at(self, transaction: &'a str, sequence: u64, version: u64) -> Self {
        Self { transaction, sequence, version, ..self }
    }

    /// Says that its topic has other partitions too, and whether its version is its producer's, and
    /// so can be compared with theirs.
    pub fn among_partitions(self, has_own_version: bool) -> Self {
        Self { is_in_only_partition: false, has_own_version, ..self }
    }

    /// Says whether it comes after all earlier rows of the other tables that it is about, too.
    pub fn at_barrier(self, is_at_barrier: bool) -> Self {
        Self { is_at_barrier, ..self }
    }

    /// Says whether it feeds a mirror, which must tell a snapshot's rows from new ones.
    pub fn for_mirror(self, is_for_mirror: bool) -> Self {
        Self { is_for_mirror, ..self }
    }

    /// Names what its version is an offset in. That becomes its transaction's detail
    /// `version_origin`, by which a mirror refuses versions that do not compare with its own.
    pub fn with_origin(self, origin: Option<&'a str>) -> Self {
        Self { origin, ..self }
    }

    /// Sets the schemas that the user gave, by their tables' full names.
    pub fn with_schemas(self, schemas: &'a HashMap<String, Arc<TableSchema>>) -> Self {
        Self { schemas: Some(schemas), ..self }
    }

    /// Its key.
    pub fn key(&self) -> Option<&'a [u8]> {
        self.key
    }

    /// Its value, unless it is a tombstone.
    pub fn value(&self) -> Option<&'a [u8]> {
        self.value
    }

    /// The value of its last header with this name.
    pub fn header(&self, name: &str) -> Option<&'a [u8]> {
        self.headers.iter().rfind(|(header, _)| *header == name).map(|(_, value)| *value)
    }

    /// Whether its version can be compared with those of other keys.
    pub(crate) fn is_ordered(&self) -> bool {
        self.has_own_version
    }

    /// If not, the old key of a change of key is deleted in that key's own partition too, where it
    /// is in order with the key's other changes.
    pub(crate) fn is_in_only_partition(&self) -> bool {
        self.is_in_only_partition
    }

    pub(crate) fn is_at_barrier(&self) -> bool {
        self.is_at_barrier
    }

    pub(crate) fn is_for_mirror(&self) -> bool {
        self.is_for_mirror
    }

    /// For that delete, which needs an id of its own.
    pub(crate) fn place_of_old_key(&self) -> Result<Place> {
        Place::new(!self.sequence).with_version(self.version)
    }

    /// The schema that the user gave for the table with this full name.
    pub fn schema_of(&self, table: &str) -> Result<&'a Arc<TableSchema>> {
        self.schemas.and_then(|schemas| schemas.get(table)).ok_or_else(|| {
            Error::fatal(format!("it does not say what columns {table:.200} has"))
                .with_hint("add that table to the source's schemas")
        })
    }

    /// Starts its transaction.
    pub fn begin<'v>(
        &self,
        out: &mut BatchBuilder,
        committed_at: DateTime,
        details: impl IntoIterator<Item = (&'static str, Value<'v>)>,
    ) -> Result<()> {
        let origin = self.origin.map(|origin| ("version_origin", Value::Text(origin)));
        #[expect(clippy::map_identity, reason = "it shortens the lifetime to one that both have")]
        let details = details.into_iter().map(|(name, value)| -> (_, Value<'_>) { (name, value) });
        out.begin(self.transaction, committed_at, details.chain(origin))
    }

    /// The place of its event with this index, which gives that an id and a version.
    pub fn place(&self, index: u32) -> Result<Place> {
        let place = Place::new(self.sequence.wrapping_add(index.into())).in_record(0, index);
        place.with_version(self.version.saturating_add(index.into()))
    }
}
