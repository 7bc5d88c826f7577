mod column;

use std::sync::Arc;

use bytes::Bytes;
use cdc_core::{Column, Error, Result, Value};
use parquet::{
    basic::{self, GzipLevel, ZstdLevel},
    errors::ParquetError,
    file::{
        metadata::KeyValue,
        properties::{EnabledStatistics, WriterProperties},
        reader::{FileReader, SerializedFileReader},
        writer::SerializedFileWriter,
    },
    record::RowAccessor,
    schema::types::{SchemaDescriptor, Type},
};

use self::column::Buffer;
use super::{Compression, RecordWriter};

/// Of the values before they are encoded.
const ROW_GROUP_BYTES: usize = 16 << 20;
/// A column with more distinct values than fit here gains little, and hashing them all is slow.
const DICTIONARY_BYTES: usize = 64 << 10;
const CALENDAR: &str = "writer.date.proleptic";

pub(super) struct Writer {
    file: SerializedFileWriter<Vec<u8>>,
    columns: Vec<Buffer>,
    buffered: usize,
}

impl Writer {
    pub(super) fn new(columns: &[Column], compression: Compression) -> Result<Self> {
        Self::of(columns, compression).map_err(Error::fatal)
    }

    fn of(columns: &[Column], compression: Compression) -> Result<Self, ParquetError> {
        let (types, columns) = columns.iter().map(Buffer::new).collect::<Result<_, _>>()?;
        let schema = Type::group_type_builder("record").with_fields(types).build()?;
        let mut properties = WriterProperties::builder()
            .set_compression(match compression {
                Compression::None => basic::Compression::UNCOMPRESSED,
                Compression::Snappy => basic::Compression::SNAPPY,
                Compression::Gzip => basic::Compression::GZIP(GzipLevel::default()),
                Compression::Zstd => basic::Compression::ZSTD(ZstdLevel::default()),
            })
            .set_dictionary_page_size_limit(DICTIONARY_BYTES)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            // Without this, Hive takes a date before 1582 to be in the Julian calendar.
            .set_key_value_metadata(Some(vec![KeyValue::new(CALENDAR.into(), "true".to_string())]));
        let schema = Arc::new(schema);
        for column in SchemaDescriptor::new(schema.clone()).columns() {
            if matches!(column.physical_type(), basic::Type::FLOAT | basic::Type::DOUBLE) {
                let path = column.path().clone();
                properties =
                    properties.set_column_statistics_enabled(path, EnabledStatistics::None);
            }
        }
        let file = SerializedFileWriter::new(Vec::new(), schema, properties.build().into())?;
        Ok(Self { file, columns, buffered: 0 })
    }

    fn end_row_group(&mut self) -> Result<(), ParquetError> {
        if std::mem::take(&mut self.buffered) == 0 {
            return Ok(());
        }
        let mut group = self.file.next_row_group()?;
        for buffer in &mut self.columns {
            let lacking = || ParquetError::General("the file lacks a column".into());
            let mut column = group.next_column()?.ok_or_else(lacking)?;
            buffer.drain_into(&mut column)?;
            column.close()?;
        }
        group.close().map(drop)
    }
}

impl RecordWriter for Writer {
    fn write(&mut self, record: &[Value<'_>]) -> Result<()> {
        for (buffer, value) in self.columns.iter_mut().zip(record) {
            self.buffered += buffer.push(*value)?;
        }
        match self.buffered {
            ROW_GROUP_BYTES.. => self.end_row_group().map_err(Error::fatal),
            _ => Ok(()),
        }
    }

    fn size(&self) -> usize {
        self.file.bytes_written() + self.buffered
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<u8>> {
        self.end_row_group().map_err(Error::fatal)?;
        let mut file = self.file.into_inner().map_err(Error::fatal)?;
        use_type_order(&mut file, self.columns.len());
        Ok(file)
    }
}

/// The writer always gives floats IEEE 754's total order, and Hive then cannot find their columns.
/// They have no statistics here, so the older order is as true.
///
/// The orders are the footer's last field, before its stop byte, its length and the magic number.
fn use_type_order(file: &mut [u8], columns: usize) {
    const TOTAL_ORDER: [u8; 3] = [0x2c, 0, 0];
    const TYPE_ORDER: [u8; 3] = [0x1c, 0, 0];
    let end = file.len() - 9;
    let (orders, _) = file[end - 3 * columns..end].as_chunks_mut();
    orders.iter_mut().filter(|order| **order == TOTAL_ORDER).for_each(|it| *it = TYPE_ORDER);
}

/// The first value of a file whose first column is a BIGINT, if it has a row.
pub(in crate::files) fn read_number(file: Bytes) -> Result<Option<i64>> {
    let read = || {
        let reader = SerializedFileReader::new(file)?;
        let row = reader.get_row_iter(None)?.next().transpose()?;
        row.filter(|row| row.len() > 0).map(|row| row.get_long(0)).transpose()
    };
    read().map_err(Error::fatal)
}
