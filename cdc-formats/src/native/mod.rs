mod cascade;
mod read;
mod schema;
mod write;

use cdc_core::{Result, TableSchema, Value};

pub(crate) use self::write::{message, value};
use crate::{decoding::Cache, per_table::PerTable};

/// The header that has the table's schema.
const SCHEMA: &str = "cdc.schema";
/// The header of a tombstone whose row has moved to another key. It has the commit time.
const MOVED: &str = "cdc.moved";

/// The lossless format, with one message for each event about a table.
///
/// ```json
/// {"op":"update","table":"shop.sku","key":{"id":7},"before":{"id":7,"stock":31},
///  "after":{"id":7,"stock":29},"id":"…","version":"1798211000000000042",
///  "committed_at":"2026-12-25T15:00:00Z"}
/// ```
///
/// `op` is `read`, `insert`, `update`, `delete`, `truncate`, `cascade`, `schema`, `statement`,
/// `message`, `snapshot_start` or `snapshot_end`, and a reader should skip other values. An absent column is
/// left out. Integers and floats are numbers, decimals are strings, bytes are base64, dates and
/// times are ISO 8601, and JSON is nested.
///
/// Where a sink has room for them, a message's key is its `key`, and the header `cdc.schema` has
/// its table's columns and their types.
#[derive(Default)]
pub struct Native {
    tables: PerTable<write::Table>,
    /// A cascade has another `Arc` than its table's rows, and the two can alternate.
    cascaded_tables: PerTable<write::Table>,
    schemas: Cache<TableSchema>,
}

impl std::fmt::Debug for Native {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Native").finish_non_exhaustive()
    }
}

impl Native {
    /// An encoder or decoder of this format.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a value as this format has it, with no line break. It fails for an absent one.
    #[inline]
    pub fn write_value(value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
        write::value(value, out).map(drop)
    }
}
