//! Decodes row images straight into a batch, by a plan that is made once for each table.

use std::sync::Arc;

use cdc_core::{Array, DataType, Error, Result, RowWriter, TableSchema, Value, Warnings};

use super::{Charset, decimal::Digits, json, temporal};
use crate::{
    binlog::Storage,
    wire::{Reader, bit, malformed, utf8},
};

pub(crate) struct Plan {
    pub(crate) schema: Arc<TableSchema>,
    columns: Vec<ColumnPlan>,
}

struct ColumnPlan {
    storage: Storage,
    unsigned: bool,
    /// `None` for bytes, and for whatever is not text.
    charset: Option<Arc<Charset>>,
    labels: Vec<String>,
}

/// Buffers that are reused from value to value.
pub(crate) struct Scratch {
    bytes: Vec<u8>,
    text: String,
    digits: Digits,
    /// Where to count text that is replaced. With none, such text is an error.
    replacements: Option<Warnings>,
}

impl Scratch {
    pub(crate) fn new(replacements: Option<Warnings>) -> Self {
        Self { bytes: Vec::new(), text: String::new(), digits: Digits::new(), replacements }
    }
}

impl Plan {
    /// Takes each column's storage, character set and labels.
    pub(crate) fn new(
        schema: Arc<TableSchema>,
        columns: Vec<(Storage, Option<Arc<Charset>>, Vec<String>)>,
    ) -> Self {
        let columns = columns.into_iter().zip(schema.columns()).map(
            |((storage, charset, labels), column)| ColumnPlan {
                storage,
                unsigned: matches!(column.data_type(), DataType::UInt(_)),
                charset,
                labels,
            },
        );
        Self { columns: columns.collect(), schema }
    }

    /// Reads one image: a bitmap of NULLs over the columns that are `present`, then their values.
    #[inline]
    pub(crate) fn read_image(
        &self,
        present: &[u8],
        image: &mut Reader<'_>,
        scratch: &mut Scratch,
        row: &mut RowWriter<'_>,
    ) -> Result<()> {
        let count = (0..self.columns.len()).filter(|index| bit(present, *index)).count();
        let nulls = image.take(count.div_ceil(8))?;
        let mut sent = 0;
        for (index, column) in self.columns.iter().enumerate() {
            if !bit(present, index) {
                row.push(Value::Absent);
                continue;
            }
            if bit(nulls, sent) {
                row.push(Value::Null);
            } else {
                let name = || {
                    format!("{}.{}", self.schema.full_name(), self.schema.columns()[index].name())
                };
                column.read(image, scratch, row, name).map_err(|error| error.context(name()))?;
            }
            sent += 1;
        }
        Ok(())
    }
}

impl ColumnPlan {
    #[inline(always)]
    fn read(
        &self,
        image: &mut Reader<'_>,
        scratch: &mut Scratch,
        row: &mut RowWriter<'_>,
        name: impl Fn() -> String,
    ) -> Result<()> {
        match self.storage {
            Storage::Integer { bytes } if self.unsigned => {
                row.push(Value::UInt(image.little(bytes.into())?))
            }
            Storage::Integer { bytes } => {
                let unused = 64 - 8 * bytes;
                row.push(Value::Int((image.little(bytes.into())? << unused) as i64 >> unused));
            }
            Storage::Float => row.push(Value::Float32(f32::from_bits(image.u32()?))),
            Storage::Double => row.push(Value::Float64(f64::from_bits(image.u64()?))),
            Storage::Decimal { precision, scale } => {
                row.push(Value::Decimal(utf8(scratch.digits.read(image, precision, scale)?)?));
            }
            Storage::Bit { bits } => row.push(Value::UInt(image.big(bits.div_ceil(8).into())?)),
            Storage::Year => row.push(Value::Int(match image.u8()? {
                0 => 0,
                since_1900 => 1900 + i64::from(since_1900),
            })),
            Storage::Date => row.push(Value::Date(temporal::date(image)?)),
            Storage::Time { digits } => row.push(Value::Time(temporal::time(image, digits)?)),
            Storage::DateTime { digits } => {
                row.push(Value::DateTime(temporal::date_time(image, digits)?))
            }
            Storage::Timestamp { digits } => {
                row.push(Value::Timestamp(temporal::timestamp(image, digits)?))
            }
            // The log leaves out the zero bytes that pad a BINARY, which are part of its value.
            Storage::Char { max_bytes } if self.charset.is_none() => {
                scratch.bytes.clear();
                scratch.bytes.extend_from_slice(image.counted(1)?);
                scratch.bytes.resize(scratch.bytes.len().max(max_bytes.into()), 0);
                row.push(Value::Bytes(&scratch.bytes));
            }
            Storage::Char { max_bytes } | Storage::VarChar { max_bytes } => {
                let bytes = if max_bytes > 255 { image.counted(2)? } else { image.counted(1)? };
                self.push_string(bytes, scratch, row, name)?;
            }
            Storage::Blob { length_bytes } => {
                self.push_string(image.counted(length_bytes.into())?, scratch, row, name)?
            }
            Storage::Enum { bytes } => {
                let label = match (image.little(bytes.into())? as usize).checked_sub(1) {
                    Some(index) => self.labels.get(index).ok_or_else(unknown_member)?,
                    None => "",
                };
                self.push_labels(label, &mut scratch.bytes, row);
            }
            Storage::Set { bytes } => {
                self.join_labels(image.little(bytes.into())?, &mut scratch.text)?;
                self.push_labels(&scratch.text, &mut scratch.bytes, row);
            }
            Storage::Json => {
                json::write(image.counted(4)?, &mut scratch.bytes)?;
                row.push(Value::Json(utf8(&scratch.bytes)?));
            }
            Storage::Geometry => row.push(Value::Bytes(image.counted(4)?)),
            Storage::Vector => {
                let (floats, []) = image.counted(4)?.as_chunks() else {
                    return Err(malformed("a vector has part of a float"));
                };
                let floats: Vec<_> =
                    floats.iter().map(|float| Value::Float32(f32::from_le_bytes(*float))).collect();
                row.push(Value::Array(Array::new(&floats)));
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn push_string(
        &self,
        bytes: &[u8],
        scratch: &mut Scratch,
        row: &mut RowWriter<'_>,
        name: impl Fn() -> String,
    ) -> Result<()> {
        let Some(charset) = &self.charset else {
            row.push(Value::Bytes(bytes));
            return Ok(());
        };
        if let Some(text) = charset.decode(bytes, &mut scratch.text) {
            row.push(Value::Text(text));
            return Ok(());
        }
        let Some(warnings) = &scratch.replacements else {
            return Err(Error::fatal("the text has bytes that stand for no Unicode character")
                .with_hint("set replace_invalid_text to deliver U+FFFD in their place"));
        };
        warnings.raise(
            "mysql_invalid_text",
            format_args!("{} has bytes that are delivered as U+FFFD", name()),
        );
        row.push(Value::Text(&scratch.text));
        Ok(())
    }

    /// Like the server, it writes no comma after an empty first member.
    fn join_labels(&self, members: u64, out: &mut String) -> Result<()> {
        out.clear();
        for index in
            (0..64 - members.leading_zeros() as usize).filter(|index| members >> index & 1 == 1)
        {
            if !out.is_empty() {
                out.push(',');
            }
            out.push_str(self.labels.get(index).ok_or_else(unknown_member)?);
        }
        Ok(())
    }

    /// The labels of a binary column have one character for each byte.
    fn push_labels(&self, labels: &str, scratch: &mut Vec<u8>, row: &mut RowWriter<'_>) {
        if self.charset.is_some() {
            return row.push(Value::Text(labels));
        }
        scratch.clear();
        scratch.extend(labels.chars().map(|byte| byte as u8));
        row.push(Value::Bytes(scratch));
    }
}

fn unknown_member() -> Error {
    Error::fatal("the value is a member that the stored schema does not have")
}
