mod column;

use std::{sync::Arc, thread::JoinHandle};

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
const ROW_GROUP_BYTES: usize = 8 << 20;
/// A column with more distinct values than fit here gains little, and hashing them all is slow.
const DICTIONARY_BYTES: usize = 64 << 10;
const CALENDAR: &str = "writer.date.proleptic";

type File = SerializedFileWriter<Vec<u8>>;

pub(super) struct Writer {
    /// It is with `encoder` while that adds a row group, beside the filling of the next.
    file: Option<File>,
    encoder: Option<JoinHandle<Result<File, ParquetError>>>,
    columns: Vec<Buffer>,
    buffered: usize,
    /// The file's bytes, and those of the row group that is being added.
    handed_over: usize,
}

fn add_row_group(mut file: File, columns: Vec<Buffer>) -> Result<File, ParquetError> {
    let mut group = file.next_row_group()?;
    for buffer in columns {
        let lacking = || ParquetError::General("the file lacks a column".into());
        let mut column = group.next_column()?.ok_or_else(lacking)?;
        buffer.write_to(&mut column)?;
        column.close()?;
    }
    group.close()?;
    Ok(file)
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
            // Those of text are slow to find, and seldom rule a file out. For floats, see below.
            use basic::Type::{BYTE_ARRAY, DOUBLE, FLOAT};
            if matches!(column.physical_type(), BYTE_ARRAY | FLOAT | DOUBLE) {
                let path = column.path().clone();
                properties =
                    properties.set_column_statistics_enabled(path, EnabledStatistics::None);
            }
        }
        let file = SerializedFileWriter::new(Vec::new(), schema, properties.build().into())?;
        Ok(Self { file: Some(file), encoder: None, columns, buffered: 0, handed_over: 0 })
    }

    fn take_file(&mut self) -> Result<File> {
        let encoded = || self.encoder.take()?.join().ok();
        let file = self.file.take().map(Ok).or_else(encoded);
        file.ok_or_else(|| Error::fatal("the Parquet encoder has failed"))?.map_err(Error::fatal)
    }

    #[cold]
    fn end_row_group(&mut self) -> Result<()> {
        let file = self.take_file()?;
        self.handed_over = file.bytes_written() + std::mem::take(&mut self.buffered);
        let columns = self.columns.iter_mut().map(Buffer::take).collect();
        let encoder = std::thread::Builder::new().spawn(|| add_row_group(file, columns));
        self.encoder = Some(encoder.map_err(Error::transient)?);
        Ok(())
    }
}

impl RecordWriter for Writer {
    fn write(&mut self, record: &[Value<'_>]) -> Result<()> {
        for (buffer, value) in self.columns.iter_mut().zip(record) {
            self.buffered += buffer.push(*value)?;
        }
        match self.buffered {
            ROW_GROUP_BYTES.. => self.end_row_group(),
            _ => Ok(()),
        }
    }

    fn size(&self) -> usize {
        self.handed_over + self.buffered
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<u8>> {
        let (mut file, count) = (self.take_file()?, self.columns.len());
        if self.buffered > 0 {
            file = add_row_group(file, self.columns).map_err(Error::fatal)?;
        }
        let mut file = file.into_inner().map_err(Error::fatal)?;
        use_type_order(&mut file, count);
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
