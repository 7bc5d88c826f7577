//! A column's type, and what follows from it for the log and for the model.

use std::fmt;

use cdc_core::DataType;
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::{binlog::Storage, sql::DeclaredType, values::Encodings};

/// In the order of the server's own numbers.
pub(crate) const GEOMETRY_TYPES: [&str; 8] = [
    "geometry",
    "point",
    "linestring",
    "polygon",
    "multipoint",
    "multilinestring",
    "multipolygon",
    "geometrycollection",
];

/// The string kinds hold text or bytes, depending on whether they have a character set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Kind {
    /// Of so many bytes.
    Integer(u8),
    Float,
    Double,
    Decimal,
    Bit,
    Year,
    Date,
    Time,
    DateTime,
    Timestamp,
    Char,
    VarChar,
    /// Whose length takes so many bytes.
    Blob(u8),
    Enum,
    Set,
    Json,
    /// An index into [`GEOMETRY_TYPES`].
    Geometry(u8),
    Vector,
    Uuid,
    Inet4,
    Inet6,
}

impl Kind {
    pub(super) fn is_string(self) -> bool {
        matches!(self, Self::Char | Self::VarChar | Self::Blob(_) | Self::Enum | Self::Set)
    }

    pub(super) fn is_number(self) -> bool {
        matches!(self, Self::Integer(_) | Self::Float | Self::Double | Self::Decimal)
    }

    fn blob_of(bytes: u64) -> Self {
        Self::Blob((1..4).find(|width| bytes < 1 << (8 * width)).unwrap_or(4))
    }
}

/// The same for every spelling of a type, on every server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ColumnType {
    pub(crate) kind: Kind,
    /// Characters, bits, digits or digits of fraction. It is 0 where the type has none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) length: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) scale: u8,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) unsigned: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) zerofill: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) compressed: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) charset: Option<String>,
    /// In a binary column, each character stands for one byte.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) labels: Vec<String>,
    /// The indexes of labels that have U+FFFD for bytes that are not text, or in which a `?` may
    /// stand for a character that the server hides.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) unsure_labels: Vec<usize>,
}

impl ColumnType {
    pub(crate) fn of(kind: Kind) -> Self {
        Self {
            kind,
            length: 0,
            scale: 0,
            unsigned: false,
            zerofill: false,
            compressed: false,
            charset: None,
            labels: Vec::new(),
            unsure_labels: Vec::new(),
        }
    }

    /// What the server makes of a declaration, apart from its labels.
    pub(super) fn new(
        declared: &DeclaredType,
        charset: Option<&str>,
        encodings: &Encodings,
    ) -> Self {
        let DeclaredType { kind, length, scale, zerofill, compressed, .. } = *declared;
        let charset = charset.filter(|name| kind.is_string() && *name != "binary");
        let bytes = u64::from(length.unwrap_or(0)) * encodings.longest(charset);
        let (kind, length) = match (kind, length) {
            // Servers since 8.0.19 keep a display width only where it means something.
            (Kind::Integer(size), None | Some(0)) if zerofill => {
                (kind, (u64::MAX >> (64 - 8 * size)).ilog10() + 1)
            }
            (Kind::Integer(1), Some(1)) if !declared.unsigned => (kind, 1),
            (Kind::Integer(_), _) if !zerofill => (kind, 0),
            (Kind::Float, Some(25..)) if scale.is_none() => (Kind::Double, 0),
            (Kind::Float, _) if scale.is_none() => (kind, 0),
            (Kind::Decimal, None | Some(0)) => (kind, 10),
            (Kind::Bit, None | Some(0)) | (Kind::Char, None) => (kind, 1),
            (Kind::Vector, None) => (kind, 2048),
            (Kind::Year, _) => (kind, 0),
            (Kind::Blob(_), Some(1..)) => (Kind::blob_of(bytes), 0),
            (Kind::VarChar, _) if bytes > u16::MAX.into() => (Kind::blob_of(bytes), 0),
            _ => (kind, length.unwrap_or(0)),
        };
        Self {
            length,
            scale: scale.unwrap_or(0),
            unsigned: declared.unsigned && kind.is_number(),
            zerofill: zerofill && kind.is_number(),
            compressed,
            charset: charset.map(String::from),
            ..Self::of(kind)
        }
    }

    /// Into another character set, with room for as many characters.
    pub(super) fn convert(&mut self, charset: &str, encodings: &Encodings) {
        let bytes = self.characters(encodings) * encodings.longest(Some(charset));
        let outgrows_varchar = self.kind == Kind::VarChar && bytes > u16::MAX.into();
        if outgrows_varchar || matches!(self.kind, Kind::Blob(_)) {
            (self.kind, self.length) = (Kind::blob_of(bytes), 0);
        }
        self.charset = Some(charset.into());
    }

    /// How many it surely has room for.
    fn characters(&self, encodings: &Encodings) -> u64 {
        self.max_bytes(encodings) / encodings.longest(self.charset.as_deref())
    }

    pub(super) fn max_bytes(&self, encodings: &Encodings) -> u64 {
        match self.kind {
            Kind::Blob(width) => (1 << (8 * width.min(4))) - 1,
            _ => u64::from(self.length) * encodings.longest(self.charset.as_deref()),
        }
    }

    pub(crate) fn storage(&self, encodings: &Encodings) -> Storage {
        let small = self.length.try_into().unwrap_or(u8::MAX);
        let max_bytes = self.max_bytes(encodings).try_into().unwrap_or(u16::MAX);
        match self.kind {
            Kind::Integer(bytes) => Storage::Integer { bytes },
            Kind::Float => Storage::Float,
            Kind::Double => Storage::Double,
            Kind::Decimal => Storage::Decimal { precision: small, scale: self.scale },
            Kind::Bit => Storage::Bit { bits: small },
            Kind::Year => Storage::Year,
            Kind::Date => Storage::Date,
            Kind::Time => Storage::Time { digits: small },
            Kind::DateTime => Storage::DateTime { digits: small },
            Kind::Timestamp => Storage::Timestamp { digits: small },
            Kind::Char => Storage::Char { max_bytes },
            Kind::VarChar if self.compressed => {
                Storage::CompressedVarChar { max_bytes: max_bytes.saturating_add(1) }
            }
            Kind::VarChar => Storage::VarChar { max_bytes },
            Kind::Blob(length_bytes) if self.compressed => Storage::CompressedBlob { length_bytes },
            Kind::Blob(length_bytes) => Storage::Blob { length_bytes },
            Kind::Enum => Storage::Enum { bytes: if self.labels.len() > 255 { 2 } else { 1 } },
            Kind::Set => Storage::Set {
                bytes: if self.labels.len() > 32 { 8 } else { self.labels.len().div_ceil(8) as u8 },
            },
            Kind::Json => Storage::Json,
            Kind::Geometry(_) => Storage::Geometry,
            Kind::Vector => Storage::Vector,
            Kind::Inet4 => Storage::Char { max_bytes: 4 },
            Kind::Uuid | Kind::Inet6 => Storage::Char { max_bytes: 16 },
        }
    }

    pub(crate) fn data_type(&self) -> DataType {
        let (small, is_text) = (self.length.try_into().unwrap_or(u8::MAX), self.charset.is_some());
        match self.kind {
            Kind::Integer(bytes) if self.unsigned => DataType::UInt(bytes.saturating_mul(8)),
            Kind::Integer(bytes) => DataType::Int(bytes.saturating_mul(8)),
            Kind::Float => DataType::Float32,
            Kind::Double => DataType::Float64,
            Kind::Decimal => DataType::Decimal(Some((small.into(), self.scale.into()))),
            Kind::Bit => DataType::Bits(small),
            Kind::Year => DataType::Year,
            Kind::Date => DataType::Date,
            Kind::Time => DataType::Time(small),
            Kind::DateTime => DataType::DateTime(small),
            Kind::Timestamp => DataType::Timestamp(small),
            Kind::Enum if is_text => DataType::Enum(self.labels.clone()),
            Kind::Set if is_text => DataType::Set(self.labels.clone()),
            Kind::Json => DataType::Json,
            Kind::Geometry(1) => DataType::Point,
            Kind::Geometry(_) => DataType::Geometry,
            Kind::Vector => DataType::Array(Box::new(DataType::Float32)),
            Kind::Uuid => DataType::Uuid,
            Kind::Inet4 | Kind::Inet6 => DataType::Text,
            _ if is_text => DataType::Text,
            _ => DataType::Bytes,
        }
    }

    /// Whether a change to `new` surely leaves each value as it is delivered. In a strict session
    /// a value that does not fit fails the statement, apart from spaces, which are cut off.
    pub(super) fn survives(&self, new: &Self, is_strict: bool, encodings: &Encodings) -> bool {
        use Kind::*;
        let keeps_characters = match (self.charset.as_deref(), new.charset.as_deref()) {
            (Some("ascii" | "latin1" | "utf8mb3"), Some("utf8mb3" | "utf8mb4")) => true,
            (old, new) => old == new,
        };
        let has_room = match self.kind {
            Blob(_) if self.charset != new.charset => {
                self.max_bytes(encodings) <= new.characters(encodings)
                    || (self.charset.as_deref() != Some("latin1")
                        && self.max_bytes(encodings) <= new.max_bytes(encodings)
                        && new.kind != VarChar)
            }
            Blob(_) if new.kind == VarChar => self.max_bytes(encodings) <= new.length.into(),
            _ => self.characters(encodings) <= new.characters(encodings),
        };
        let keeps_sign = is_strict || self.unsigned || !new.unsigned;
        match (self.kind, new.kind) {
            (Integer(old), Integer(wider)) => {
                let gains_sign = self.unsigned && !new.unsigned;
                is_strict || (keeps_sign && wider >= old + u8::from(gains_sign))
            }
            (Decimal, Decimal) => {
                keeps_sign && self.scale == new.scale && (is_strict || self.length <= new.length)
            }
            (Bit, Bit) | (Time, Time) | (DateTime, DateTime) | (Timestamp, Timestamp) => {
                self.length <= new.length
            }
            (Char, Char) if self.charset.is_none() => self == new,
            (Char, Char | VarChar | Blob(_)) | (VarChar | Blob(_), VarChar | Blob(_)) => {
                keeps_characters && has_room
            }
            (Enum, Enum) | (Set, Set) => keeps_characters && new.labels.starts_with(&self.labels),
            _ => self == new,
        }
    }
}

/// As `information_schema` has it from MySQL 8.0.19 on.
impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let either = |text, bytes| if self.charset.is_some() { text } else { bytes };
        f.write_str(match self.kind {
            Kind::Integer(1) => "tinyint",
            Kind::Integer(2) => "smallint",
            Kind::Integer(3) => "mediumint",
            Kind::Integer(4) => "int",
            Kind::Integer(_) => "bigint",
            Kind::Float => "float",
            Kind::Double => "double",
            Kind::Decimal => "decimal",
            Kind::Bit => "bit",
            Kind::Year => "year",
            Kind::Date => "date",
            Kind::Time => "time",
            Kind::DateTime => "datetime",
            Kind::Timestamp => "timestamp",
            Kind::Char => either("char", "binary"),
            Kind::VarChar => either("varchar", "varbinary"),
            Kind::Blob(1) => either("tinytext", "tinyblob"),
            Kind::Blob(2) => either("text", "blob"),
            Kind::Blob(3) => either("mediumtext", "mediumblob"),
            Kind::Blob(_) => either("longtext", "longblob"),
            Kind::Enum => "enum",
            Kind::Set => "set",
            Kind::Json => "json",
            Kind::Geometry(shape) => {
                GEOMETRY_TYPES.get(usize::from(shape)).unwrap_or(&GEOMETRY_TYPES[0])
            }
            Kind::Vector => "vector",
            Kind::Uuid => "uuid",
            Kind::Inet4 => "inet4",
            Kind::Inet6 => "inet6",
        })?;
        match self.kind {
            Kind::Enum | Kind::Set => {
                let quoted: Vec<_> = self.labels.iter().map(|label| quoted(label)).collect();
                write!(f, "({})", quoted.join(","))?;
            }
            Kind::Char | Kind::VarChar => write!(f, "({})", self.length)?,
            _ if self.length == 0 => {}
            Kind::Float | Kind::Double | Kind::Decimal => {
                write!(f, "({},{})", self.length, self.scale)?
            }
            _ => write!(f, "({})", self.length)?,
        }
        let flags = [(self.unsigned, " unsigned"), (self.zerofill, " zerofill")];
        flags.iter().filter(|(is_set, _)| *is_set).try_for_each(|(_, flag)| f.write_str(flag))
    }
}

fn quoted(label: &str) -> String {
    let escapes = [('\\', r"\\"), ('\'', "''"), ('\0', r"\0"), ('\n', r"\n"), ('\r', r"\r")];
    format!(
        "'{}'",
        escapes.iter().fold(label.into(), |text: String, (from, to)| text.replace(*from, to))
    )
}
