//! Makes what a SELECT gives into the values that the log gives.

use cdc_core::{Error, Result, RowWriter, Value};

use super::{
    json,
    row_decoder::{ColumnDecoder, RowDecoder, Scratch},
};
use crate::{
    binlog::Storage,
    client::{ResultColumn, fields},
    schema::Kind,
    wire::{Reader, utf8},
};

impl RowDecoder {
    /// Text must be in its column's character set, and an ENUM or a SET must be its number.
    #[inline]
    pub(crate) fn read_selected(
        &self,
        result_columns: &[ResultColumn],
        packet: &[u8],
        scratch: &mut Scratch,
        row: &mut RowWriter<'_>,
    ) -> Result<()> {
        for (index, (column, field)) in
            self.columns.iter().zip(fields(result_columns, packet)?).enumerate()
        {
            let name = || self.name(index);
            column.push_selected(field?, scratch, row, name).map_err(|it| it.context(name()))?;
        }
        Ok(())
    }
}

impl ColumnDecoder {
    #[inline(always)]
    fn push_selected(
        &self,
        field: Value<'_>,
        scratch: &mut Scratch,
        row: &mut RowWriter<'_>,
        name: impl Fn() -> String,
    ) -> Result<()> {
        let value = match (self.kind, field) {
            (_, Value::Null)
            | (Kind::Integer(_), Value::Int(_) | Value::UInt(_))
            | (Kind::Year, Value::Int(_))
            | (Kind::Float, Value::Float32(_))
            | (Kind::Double, Value::Float64(_))
            | (Kind::Date, Value::Date(_))
            | (Kind::Time, Value::Time(_))
            | (Kind::DateTime, Value::DateTime(_))
            | (Kind::Timestamp, Value::Timestamp(_))
            | (Kind::Geometry(_), Value::Bytes(_)) => field,
            (Kind::Char | Kind::VarChar | Kind::Blob(_), Value::Bytes(bytes)) => {
                return self.push_string(bytes, scratch, row, name);
            }
            (Kind::Decimal, Value::Bytes(mut digits)) => {
                // ZEROFILL.
                while let [b'0', b'0'..=b'9', ..] = digits {
                    digits = &digits[1..];
                }
                Value::Decimal(utf8(digits)?)
            }
            (Kind::Bit, Value::Bytes(bytes)) => Value::UInt(Reader::new(bytes).big(bytes.len())?),
            (Kind::Year, Value::UInt(year)) => Value::Int(year as i64),
            (Kind::Enum | Kind::Set, Value::UInt(number)) => {
                return self.read(&mut Reader::new(&number.to_le_bytes()), scratch, row, name);
            }
            (Kind::Json, Value::Bytes(text)) => {
                json::compact(text, &mut scratch.bytes)?;
                Value::Json(utf8(&scratch.bytes)?)
            }
            (Kind::Vector, Value::Bytes(bytes)) => {
                return super::row_decoder::push_vector(bytes, row);
            }
            (Kind::Uuid | Kind::Inet4 | Kind::Inet6, Value::Bytes(text)) => {
                Value::Text(utf8(text)?)
            }
            _ => return Err(changed(self.storage)),
        };
        row.push(value);
        Ok(())
    }
}

#[cold]
fn changed(storage: Storage) -> Error {
    Error::fatal(format!("the server does not have it as {storage:?}, which the log's DDL says"))
}
