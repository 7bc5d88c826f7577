mod read;
mod text;
mod types;
mod write;

use cdc_core::{Error, Result, TableSchema, Value};
use jiff::tz::{TimeZone, TimeZoneDatabase};

use crate::{decoding::Cache, per_table::PerTable};

/// It marks an update whose `old` lacks columns that may have changed.
const PARTIAL: &str = "cdc.partial";
/// It marks an insert that is a snapshot's, and so may replace a row.
const READ: &str = "cdc.read";

/// Canal's flat messages: one for each rows event or statement, with every value as a string.
///
/// They have no key. A row of a snapshot is an `INSERT`.
#[must_use]
pub struct Canal {
    zone: TimeZone,
    /// The number of the batch, and when it began to be written.
    batch: (u64, std::time::Duration),
    tables: PerTable<write::Table>,
    schemas: Cache<TableSchema>,
}

impl std::fmt::Debug for Canal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Canal").field("time_zone", &self.zone).finish_non_exhaustive()
    }
}

impl Default for Canal {
    fn default() -> Self {
        Self {
            zone: TimeZone::UTC,
            batch: (0, std::time::Duration::ZERO),
            tables: PerTable::default(),
            schemas: Cache::default(),
        }
    }
}

impl Canal {
    /// An encoder or decoder of this format.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the zone in which a `TIMESTAMP` is written, such as `Asia/Shanghai`. Canal uses its
    /// JVM's, and the default here is UTC.
    pub fn time_zone(self, name: &str) -> Result<Self> {
        let zone = TimeZoneDatabase::bundled().get(name.trim()).map_err(|_| {
            Error::fatal(format!("there is no time zone {name:.100}"))
                .with_hint("give its IANA name, as in Asia/Shanghai or UTC")
        })?;
        Ok(Self { zone, ..self })
    }

    /// Java's `hashCode` of a value as Canal writes it in UTC, by which Canal picks a partition.
    pub fn hash_code(value: Value<'_>, data_type: &cdc_core::DataType) -> Result<i32> {
        let mut scratch = String::new();
        let text = match value {
            Value::Null => "",
            _ => text::of(value, data_type, &TimeZone::UTC, &mut scratch)?,
        };
        Ok(text
            .encode_utf16()
            .fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into())))
    }
}
