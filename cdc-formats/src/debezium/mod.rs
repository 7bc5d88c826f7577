mod decimal;
mod read;
mod read_schema;
mod read_values;
mod schema;
mod source_block;
mod temporal;
mod transactions;
mod values;
mod write;

use crate::decoding::Cache;

/// It stands for a value that the source did not send.
const UNAVAILABLE: &str = "__debezium_unavailable_value";
/// The headers that tie together the two halves of a change of key.
const NEW_KEY: &str = "__debezium.newkey";
const OLD_KEY: &str = "__debezium.oldkey";

/// Debezium's JSON messages. The defaults are its own, apart from schemas, which are off.
///
/// A change of key is a delete, a tombstone and a create. There are no messages for schema changes.
/// The pipeline's name is the `source.name`.
///
/// Debezium's types have no room for a date that is not on the calendar, for an interval's months
/// or for an array's lower bound. These are lost as they are there, and each has a warning that
/// counts it.
///
/// As a decoder it takes messages with or without schemas. It needs the modes only for the latter.
#[derive(Default)]
#[must_use]
pub struct Debezium {
    modes: Modes,
    writer: write::Writer,
    layouts: Cache<read_schema::Layout>,
}

/// Debezium's `decimal.handling.mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DecimalMode {
    /// The digits as a two's complement, in base64.
    #[default]
    Precise,
    /// The digits as a string.
    String,
    /// The nearest double. One that has other digits counts `debezium_decimal_rounded`.
    Double,
}

/// Debezium's `binary.handling.mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BinaryMode {
    /// Base64, which a schema calls bytes.
    #[default]
    Bytes,
    /// Base64, which a schema calls a string.
    Base64,
    /// The same, with `-` and `_`.
    Base64UrlSafe,
    /// Hexadecimal.
    Hex,
}

#[derive(Clone, Copy, Debug, Default)]
struct Modes {
    has_schemas: bool,
    has_transactions: bool,
    skips_truncates: bool,
    decimals: DecimalMode,
    binary: BinaryMode,
    has_precise_unsigned: bool,
    has_string_intervals: bool,
}

/// Debezium's connectors differ in their `source` block, and in a few types.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Connector {
    #[default]
    MySql,
    Postgres,
}

impl Connector {
    fn name(self) -> &'static str {
        match self {
            Self::MySql => "mysql",
            Self::Postgres => "postgresql",
        }
    }
}

impl std::fmt::Debug for Debezium {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Debezium").field("modes", &self.modes).finish_non_exhaustive()
    }
}

impl Debezium {
    /// An encoder or decoder of this format.
    pub fn new() -> Self {
        Self::default()
    }

    /// Wraps each key and value with its schema, as Kafka Connect's `schemas.enable` does.
    pub fn schemas(mut self, are_written: bool) -> Self {
        self.modes.has_schemas = are_written;
        self
    }

    /// Numbers the changes of each transaction, and writes its start and end to the topic
    /// `<pipeline>.transaction`, as `provide.transaction.metadata` does.
    pub fn transaction_metadata(mut self, is_written: bool) -> Self {
        self.modes.has_transactions = is_written;
        self
    }

    /// Sets whether truncates are written. By default they are, which they are not in Debezium.
    /// Each that is not counts `debezium_truncate_skipped`.
    pub fn truncates(mut self, are_written: bool) -> Self {
        self.modes.skips_truncates = !are_written;
        self
    }

    /// Sets how decimals are written.
    pub fn decimal_mode(mut self, mode: DecimalMode) -> Self {
        self.modes.decimals = mode;
        self
    }

    /// Sets how bytes are written.
    pub fn binary_mode(mut self, mode: BinaryMode) -> Self {
        self.modes.binary = mode;
        self
    }

    /// Writes 64-bit unsigned integers as precise decimals, as
    /// `bigint.unsigned.handling.mode=precise` does.
    pub fn precise_unsigned(mut self, is_precise: bool) -> Self {
        self.modes.has_precise_unsigned = is_precise;
        self
    }

    /// Writes intervals in ISO 8601, as `interval.handling.mode=string` does.
    pub fn string_intervals(mut self, are_strings: bool) -> Self {
        self.modes.has_string_intervals = are_strings;
        self
    }
}
