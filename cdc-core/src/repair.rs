//! A request to mend some rows of one table.

use serde::{Deserialize, Serialize};

use crate::{
    checkpoint::digest,
    model::{TableName, TableSchema},
};

/// With the keys that may be queued already, this stays well below what has a whole table read.
pub(crate) const MOST_REPAIR_ROWS: usize = 250;
const MOST_BYTES: usize = 64 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Repair {
    /// As the source names it.
    pub(crate) table: TableName,
    /// A digest of its key, without which the rest means nothing. With none, all of it is read.
    key_shape: Option<String>,
    /// Those of the rows to read again.
    pub(crate) keys: Vec<String>,
    /// The rows to remove first: the sink's number from 0, the row's id there and its version.
    pub(crate) removals: Vec<(usize, (Vec<u8>, u64))>,
    #[serde(skip)]
    size: (usize, usize),
}

impl Repair {
    pub(crate) fn of_all(table: TableName) -> Self {
        Self { table, key_shape: None, keys: Vec::new(), removals: Vec::new(), size: (0, 0) }
    }

    pub(crate) fn of_none(source: &TableSchema, delivered: &TableSchema) -> Self {
        let key = [source, delivered].map(|table| {
            let columns = table.key().iter().map(|index| &table.columns()[*index]);
            columns.map(|it| format!("{} {}\0", it.name(), it.data_type())).collect::<String>()
        });
        Self { key_shape: Some(digest(&key.join("\n"))), ..Self::of_all(TableName::of(source)) }
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.key_shape.is_none()
    }

    /// Whether it still means something for a table that is now like this.
    pub(crate) fn fits(&self, source: &TableSchema, delivered: &TableSchema) -> bool {
        self.is_whole() || Self::of_none(source, delivered).key_shape == self.key_shape
    }

    pub(crate) fn add(&mut self, key: Option<String>, removal: Option<(usize, (Vec<u8>, u64))>) {
        // An id is stored as a list of numbers.
        let id_bytes = removal.as_ref().map_or(0, |(_, (id, _))| 4 * id.len());
        self.size =
            (self.rows() + 1, self.bytes() + key.as_ref().map_or(0, String::len) + id_bytes);
        self.keys.extend(key);
        self.removals.extend(removal);
    }

    pub(crate) fn rows(&self) -> usize {
        self.size.0
    }

    pub(crate) fn bytes(&self) -> usize {
        self.size.1
    }

    pub(crate) fn is_full(&self) -> bool {
        self.rows() >= MOST_REPAIR_ROWS || self.bytes() >= MOST_BYTES
    }
}
