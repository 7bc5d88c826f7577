//! The event that says how the rows which follow it are laid out.

use cdc_core::{Error, Result};

use crate::{
    schema::TableName,
    wire::{Reader, bit, malformed, utf8},
};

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
    Enum { bytes: u8 },
    Set { bytes: u8 },
    Json,
    Geometry,
    Vector,
}

pub(crate) struct LoggedColumn {
    pub(crate) storage: Storage,
    pub(crate) nullable: bool,
    /// These are `None` where the server's `binlog_row_metadata` leaves them out.
    pub(crate) unsigned: Option<bool>,
    pub(crate) collation: Option<u16>,
    pub(crate) name: Option<String>,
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

    pub(crate) fn columns(&self) -> Result<Vec<LoggedColumn>> {
        let mut body = self.columns;
        let types = body.packed_bytes()?;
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
            })
        });
        let mut columns = columns.collect::<Result<Vec<_>>>()?;
        while !body.is_empty() {
            let (field, value) = (body.u8()?, body.packed_bytes()?);
            describe(&mut columns, field, Reader::new(value))?;
        }
        Ok(columns)
    }
}

fn storage(code: u8, metadata: &mut Reader<'_>) -> Result<Storage> {
    Ok(match code {
        1 => Storage::Integer { bytes: 1 },
        2 => Storage::Integer { bytes: 2 },
        9 => Storage::Integer { bytes: 3 },
        3 => Storage::Integer { bytes: 4 },
        8 => Storage::Integer { bytes: 8 },
        4 => metadata.u8().map(|_size| Storage::Float)?,
        5 => metadata.u8().map(|_size| Storage::Double)?,
        246 => Storage::Decimal { precision: metadata.u8()?, scale: metadata.u8()? },
        16 => {
            Storage::Bit { bits: metadata.u8()?.saturating_add(metadata.u8()?.saturating_mul(8)) }
        }
        13 => Storage::Year,
        10 | 14 => Storage::Date,
        19 => Storage::Time { digits: metadata.u8()? },
        18 => Storage::DateTime { digits: metadata.u8()? },
        17 => Storage::Timestamp { digits: metadata.u8()? },
        15 => Storage::VarChar { max_bytes: metadata.u16()? },
        252 => Storage::Blob { length_bytes: metadata.u8()? },
        245 => metadata.u8().map(|_length_bytes| Storage::Json)?,
        255 => metadata.u8().map(|_length_bytes| Storage::Geometry)?,
        242 => metadata.u8().map(|_length_bytes| Storage::Vector)?,
        254 => match metadata.array()? {
            [247, bytes] => Storage::Enum { bytes },
            [248, bytes] => Storage::Set { bytes },
            // A length over 255 keeps its two high bits, inverted, in the type's byte.
            [real_type, low] => {
                Storage::Char { max_bytes: u16::from(!real_type & 0x30) << 4 | u16::from(low) }
            }
        },
        7 | 11 | 12 => {
            return Err(Error::fatal(
                "its date or time is in the storage format from before MySQL 5.6.4",
            )
            .with_hint("rebuild the table with ALTER TABLE … FORCE"));
        }
        _ => return Err(Error::fatal(format!("its type, number {code}, is not supported"))),
    })
}

/// Applies one field of the optional metadata. The rest add nothing to the stored schema.
fn describe(columns: &mut [LoggedColumn], field: u8, mut value: Reader<'_>) -> Result<()> {
    use Storage::*;
    let collation = |value: &mut Reader<'_>| {
        u16::try_from(value.packed()?)
            .map(Some)
            .map_err(|_| malformed("a collation id is too large"))
    };
    let is_text = |column: &&mut LoggedColumn| {
        matches!(column.storage, Char { .. } | VarChar { .. } | Blob { .. } | Vector)
    };
    match field {
        // Signedness. YEAR counts as a number here, and BIT does not.
        1 => {
            let is_number = |column: &&mut LoggedColumn| {
                matches!(column.storage, Integer { .. } | Float | Double | Decimal { .. } | Year)
            };
            for (index, column) in columns.iter_mut().filter(is_number).enumerate() {
                column.unsigned =
                    value.rest().get(index / 8).map(|byte| byte << (index % 8) & 0x80 != 0);
            }
        }
        // The commonest collation, then the exceptions.
        2 => {
            let mut texts: Vec<_> = columns.iter_mut().filter(is_text).collect();
            let commonest = collation(&mut value)?;
            texts.iter_mut().for_each(|column| column.collation = commonest);
            while !value.is_empty() {
                let column = texts
                    .get_mut(value.packed()?)
                    .ok_or_else(|| malformed("a collation has no column"))?;
                column.collation = collation(&mut value)?;
            }
        }
        // Every collation.
        3 => {
            for column in columns.iter_mut().filter(is_text) {
                column.collation = collation(&mut value)?;
            }
        }
        // Names.
        4 => {
            for column in columns {
                column.name = Some(utf8(value.packed_bytes()?)?.into());
            }
        }
        _ => {}
    }
    Ok(())
}
