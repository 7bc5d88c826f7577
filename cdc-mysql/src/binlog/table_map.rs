//! The event that says how the rows which follow it are laid out.

use cdc_core::{Error, Result};
use mysql_common::constants::ColumnType;

use crate::{
    schema::TableName,
    wire::{Reader, bit, malformed, utf8},
};

/// The server allows 4096, and MariaDB may add a hidden one for each key.
const MOST_COLUMNS: usize = 4096 + 128;
/// Column types that mysql_common lacks.
const MARIADB_COMPRESSED_BLOB: u8 = 140;
const MARIADB_COMPRESSED_VARCHAR: u8 = 141;

/// The fields of the optional metadata.
mod field {
    pub(super) const SIGNEDNESS: u8 = 1;
    pub(super) const DEFAULT_CHARSET: u8 = 2;
    pub(super) const COLUMN_CHARSET: u8 = 3;
    pub(super) const COLUMN_NAME: u8 = 4;
    pub(super) const SET_LABELS: u8 = 5;
    pub(super) const ENUM_LABELS: u8 = 6;
    pub(super) const GEOMETRY_TYPE: u8 = 7;
    pub(super) const PRIMARY_KEY: u8 = 8;
    pub(super) const PRIMARY_KEY_WITH_PREFIX: u8 = 9;
    pub(super) const ENUM_AND_SET_DEFAULT_CHARSET: u8 = 10;
    pub(super) const ENUM_AND_SET_COLUMN_CHARSET: u8 = 11;
    pub(super) const VECTOR_DIMENSIONS: u8 = 13;
}

/// How a column's values are written in a row image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Storage {
    Integer { bytes: u8 },
    Float,
    Double,
    Decimal { precision: u8, scale: u8 },
    Bit { bits: u8 },
    Year,
    Date,
    Time { digits: u8 },
    DateTime { digits: u8 },
    Timestamp { digits: u8 },
    Char { max_bytes: u16 },
    VarChar { max_bytes: u16 },
    Blob { length_bytes: u8 },
    CompressedVarChar { max_bytes: u16 },
    CompressedBlob { length_bytes: u8 },
    Enum { bytes: u8 },
    Set { bytes: u8 },
    Json,
    Geometry,
    Vector,
}

impl Storage {
    pub(crate) fn is_compressed(self) -> bool {
        matches!(self, Self::CompressedVarChar { .. } | Self::CompressedBlob { .. })
    }
}

/// A table's columns and key, as its table map gives them.
pub(crate) struct TableLayout {
    pub(crate) columns: Vec<LoggedColumn>,
    /// Only full metadata has it.
    pub(crate) key: Vec<usize>,
}

pub(crate) struct LoggedColumn {
    pub(crate) storage: Storage,
    pub(crate) nullable: bool,
    /// These are `None` where the server's `binlog_row_metadata` leaves them out.
    pub(crate) unsigned: Option<bool>,
    pub(crate) collation: Option<u16>,
    pub(crate) name: Option<String>,
    /// In the column's character set.
    pub(crate) labels: Option<Vec<Vec<u8>>>,
    /// A geometry's shape or a vector's length, or else 0.
    pub(crate) detail: u32,
}

pub(crate) struct TableMap<'a> {
    pub(crate) id: u64,
    pub(crate) name: TableName,
    columns: Reader<'a>,
}

impl<'a> TableMap<'a> {
    /// Reads only as far as the name, so that nothing about an uncaptured table can be an error.
    pub(crate) fn parse(body: &'a [u8]) -> Result<Self> {
        let mut body = Reader::new(body);
        let (id, _flags) = (body.little(6)?, body.u16()?);
        let mut name = || -> Result<String> {
            let (name, _nul) = (body.counted(1)?, body.u8()?);
            utf8(name).map(String::from)
        };
        let name = TableName { database: name()?, table: name()? };
        Ok(Self { id, name, columns: body })
    }

    pub(crate) fn layout(&self, is_mariadb: bool) -> Result<TableLayout> {
        let mut body = self.columns;
        let types = body.packed_bytes()?;
        if types.len() > MOST_COLUMNS {
            return Err(malformed("a table has too many columns"));
        }
        let mut metadata = Reader::new(body.packed_bytes()?);
        let nullable = body.take(types.len().div_ceil(8))?;
        let columns = types.iter().enumerate().map(|(index, code)| {
            let storage = storage(*code, &mut metadata)
                .map_err(|error| error.context(format_args!("column {}", index + 1)))?;
            Ok(LoggedColumn {
                storage,
                nullable: bit(nullable, index),
                unsigned: None,
                collation: None,
                name: None,
                labels: None,
                detail: 0,
            })
        });
        let mut layout = TableLayout { columns: columns.collect::<Result<_>>()?, key: Vec::new() };
        while !body.is_empty() {
            let (field, value) = (body.u8()?, body.packed_bytes()?);
            layout.describe(field, Reader::new(value), is_mariadb)?;
        }
        Ok(layout)
    }
}

fn storage(code: u8, metadata: &mut Reader<'_>) -> Result<Storage> {
    use ColumnType::*;
    Ok(match ColumnType::try_from(code) {
        Ok(MYSQL_TYPE_TINY) => Storage::Integer { bytes: 1 },
        Ok(MYSQL_TYPE_SHORT) => Storage::Integer { bytes: 2 },
        Ok(MYSQL_TYPE_INT24) => Storage::Integer { bytes: 3 },
        Ok(MYSQL_TYPE_LONG) => Storage::Integer { bytes: 4 },
        Ok(MYSQL_TYPE_LONGLONG) => Storage::Integer { bytes: 8 },
        Ok(MYSQL_TYPE_FLOAT) => metadata.u8().map(|_size| Storage::Float)?,
        Ok(MYSQL_TYPE_DOUBLE) => metadata.u8().map(|_size| Storage::Double)?,
        Ok(MYSQL_TYPE_NEWDECIMAL) => {
            Storage::Decimal { precision: metadata.u8()?, scale: metadata.u8()? }
        }
        Ok(MYSQL_TYPE_BIT) => {
            Storage::Bit { bits: metadata.u8()?.saturating_add(metadata.u8()?.saturating_mul(8)) }
        }
        Ok(MYSQL_TYPE_YEAR) => Storage::Year,
        Ok(MYSQL_TYPE_DATE | MYSQL_TYPE_NEWDATE) => Storage::Date,
        Ok(MYSQL_TYPE_TIME2) => Storage::Time { digits: metadata.u8()? },
        Ok(MYSQL_TYPE_DATETIME2) => Storage::DateTime { digits: metadata.u8()? },
        Ok(MYSQL_TYPE_TIMESTAMP2) => Storage::Timestamp { digits: metadata.u8()? },
        Ok(MYSQL_TYPE_VARCHAR) => Storage::VarChar { max_bytes: metadata.u16()? },
        Ok(MYSQL_TYPE_BLOB) => Storage::Blob { length_bytes: metadata.u8()? },
        Ok(MYSQL_TYPE_JSON) => metadata.u8().map(|_length_bytes| Storage::Json)?,
        Ok(MYSQL_TYPE_GEOMETRY) => metadata.u8().map(|_length_bytes| Storage::Geometry)?,
        Ok(MYSQL_TYPE_VECTOR) => metadata.u8().map(|_length_bytes| Storage::Vector)?,
        Ok(MYSQL_TYPE_STRING) => match metadata.array()? {
            [real_type, bytes] if real_type == MYSQL_TYPE_ENUM as u8 => Storage::Enum { bytes },
            [real_type, bytes] if real_type == MYSQL_TYPE_SET as u8 => Storage::Set { bytes },
            // A length over 255 keeps its two high bits, inverted, in the type's byte.
            [real_type, low] => {
                Storage::Char { max_bytes: u16::from(!real_type & 0x30) << 4 | u16::from(low) }
            }
        },
        Ok(MYSQL_TYPE_TIMESTAMP | MYSQL_TYPE_TIME | MYSQL_TYPE_DATETIME) => {
            return Err(Error::fatal(
                "its date or time is in the storage format from before MySQL 5.6.4",
            )
            .with_hint("rebuild the table with ALTER TABLE … FORCE"));
        }
        _ if code == MARIADB_COMPRESSED_BLOB => {
            Storage::CompressedBlob { length_bytes: metadata.u8()? }
        }
        _ if code == MARIADB_COMPRESSED_VARCHAR => {
            Storage::CompressedVarChar { max_bytes: metadata.u16()? }
        }
        _ => return Err(Error::fatal(format!("its type, number {code}, is not supported"))),
    })
}

impl TableLayout {
    fn of(&mut self, is_chosen: impl Fn(Storage) -> bool) -> Vec<&mut LoggedColumn> {
        self.columns.iter_mut().filter(|column| is_chosen(column.storage)).collect()
    }

    /// Applies one field of the optional metadata. Each is about the columns of some kinds.
    fn describe(&mut self, field: u8, mut value: Reader<'_>, is_mariadb: bool) -> Result<()> {
        use Storage::*;
        let small = |value: &mut Reader<'_>| {
            u16::try_from(value.packed()?)
                .map_err(|_| malformed("a column's metadata is too large"))
        };
        let is_about_labels = matches!(
            field,
            field::ENUM_AND_SET_DEFAULT_CHARSET | field::ENUM_AND_SET_COLUMN_CHARSET
        );
        let has_collation = |storage: Storage| match storage {
            Enum { .. } | Set { .. } => is_about_labels,
            Char { .. } | VarChar { .. } | Blob { .. } | Vector => !is_about_labels,
            Geometry => !is_about_labels && is_mariadb,
            _ => !is_about_labels && storage.is_compressed(),
        };
        match field {
            // YEAR counts as a number here, and BIT does not.
            field::SIGNEDNESS => {
                let numbers = self
                    .of(|it| matches!(it, Integer { .. } | Float | Double | Decimal { .. } | Year));
                for (index, column) in numbers.into_iter().enumerate() {
                    column.unsigned =
                        value.rest().get(index / 8).map(|byte| byte << (index % 8) & 0x80 != 0);
                }
            }
            // The commonest collation, then the exceptions.
            field::DEFAULT_CHARSET | field::ENUM_AND_SET_DEFAULT_CHARSET => {
                let (mut texts, commonest) = (self.of(has_collation), small(&mut value)?);
                texts.iter_mut().for_each(|column| column.collation = Some(commonest));
                while !value.is_empty() {
                    let column = texts
                        .get_mut(value.packed()?)
                        .ok_or_else(|| malformed("a collation has no column"))?;
                    column.collation = Some(small(&mut value)?);
                }
            }
            field::COLUMN_CHARSET | field::ENUM_AND_SET_COLUMN_CHARSET => {
                for column in self.of(has_collation) {
                    column.collation = Some(small(&mut value)?);
                }
            }
            field::COLUMN_NAME => {
                for column in &mut self.columns {
                    column.name = Some(utf8(value.packed_bytes()?)?.into());
                }
            }
            field::SET_LABELS | field::ENUM_LABELS => {
                for column in self.of(|it| {
                    matches!(
                        (field, it),
                        (field::SET_LABELS, Set { .. }) | (field::ENUM_LABELS, Enum { .. })
                    )
                }) {
                    let labels = (0..value.packed()?).map(|_| value.packed_bytes().map(Vec::from));
                    column.labels = Some(labels.collect::<Result<_>>()?);
                }
            }
            field::GEOMETRY_TYPE | field::VECTOR_DIMENSIONS => {
                for column in self.of(|it| {
                    matches!(
                        (field, it),
                        (field::GEOMETRY_TYPE, Geometry) | (field::VECTOR_DIMENSIONS, Vector)
                    )
                }) {
                    column.detail = small(&mut value)?.into();
                }
            }
            field::PRIMARY_KEY | field::PRIMARY_KEY_WITH_PREFIX => {
                while !value.is_empty() {
                    self.key.push(value.packed()?);
                    if field == field::PRIMARY_KEY_WITH_PREFIX {
                        let _prefix_length = value.packed()?;
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}
