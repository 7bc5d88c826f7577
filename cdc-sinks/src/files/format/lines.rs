//! The formats with a record on each line.

use std::io::Write;

use cdc_core::{Column, Error, Result, Value};
use cdc_formats::Native;
use flate2::write::GzEncoder;

use super::{Compression, Delimiters, RecordWriter, text};

/// Each block is compressed alone, so that an open file keeps no compressor. Readers of gzip and of
/// Zstandard take such blocks as one stream.
const BLOCK: usize = 1 << 20;

struct Lines<F> {
    line: F,
    compression: Compression,
    block: Vec<u8>,
    file: Vec<u8>,
}

impl<F> Lines<F> {
    fn end_block(&mut self) -> std::io::Result<()> {
        match self.compression {
            _ if self.block.is_empty() => {}
            Compression::Gzip => {
                let mut encoder = GzEncoder::new(&mut self.file, flate2::Compression::new(3));
                encoder.write_all(&self.block)?;
                encoder.finish()?;
            }
            Compression::Zstd => self.file.extend(zstd::bulk::compress(&self.block, 1)?),
            _ => self.file.extend_from_slice(&self.block),
        }
        self.block = Vec::new();
        Ok(())
    }
}

impl<F: FnMut(&[Value<'_>], &mut Vec<u8>) -> Result<()> + Send> RecordWriter for Lines<F> {
    fn write(&mut self, record: &[Value<'_>]) -> Result<()> {
        (self.line)(record, &mut self.block)?;
        self.block.push(b'\n');
        if self.block.len() >= BLOCK { self.end_block().map_err(Error::fatal) } else { Ok(()) }
    }

    fn size(&self) -> usize {
        self.file.len() + self.block.len()
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<u8>> {
        self.end_block().map(|()| self.file).map_err(Error::fatal)
    }
}

fn writer(
    compression: Compression,
    line: impl FnMut(&[Value<'_>], &mut Vec<u8>) -> Result<()> + Send + 'static,
) -> Box<dyn RecordWriter> {
    Box::new(Lines { line, compression, block: Vec::new(), file: Vec::new() })
}

/// Calls `write` for each value, with `delimiter` between them.
#[inline]
fn joined<T>(
    values: impl Iterator<Item = T>,
    delimiter: u8,
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    values.enumerate().try_for_each(|(index, value)| {
        out.extend((index > 0).then_some(delimiter));
        write(value, out)
    })
}

pub(super) fn hive_text(delimiters: Delimiters, compression: Compression) -> Box<dyn RecordWriter> {
    let mut scratch = Vec::new();
    writer(compression, move |record, out| {
        joined(record.iter(), delimiters.field, out, |value, out| {
            hive_value(*value, delimiters, &mut scratch, out)
        })
    })
}

fn hive_value(
    value: Value<'_>,
    delimiters: Delimiters,
    scratch: &mut Vec<u8>,
    out: &mut Vec<u8>,
) -> Result<()> {
    let Delimiters { field, element } = delimiters;
    match value {
        Value::Null => out.extend_from_slice(br"\N"),
        Value::Array(array) => {
            joined(array.iter(), element, out, |it, out| hive_value(it, delimiters, scratch, out))?;
        }
        _ => {
            let is_special = |byte: &u8| [field, element, b'\\', b'\n', b'\r'].contains(byte);
            let mut rest = text::of(value, scratch)?;
            while let Some(index) = rest.iter().position(is_special) {
                out.extend_from_slice(&rest[..index]);
                // Only line breaks become letters. A tab, say, stays a tab after its backslash.
                out.extend(match rest[index] {
                    b'\n' => *br"\n",
                    b'\r' => *br"\r",
                    same => [b'\\', same],
                });
                rest = &rest[index + 1..];
            }
            out.extend_from_slice(rest);
        }
    }
    Ok(())
}

pub(super) fn json(columns: &[Column], compression: Compression) -> Box<dyn RecordWriter> {
    // A field's name needs no escape.
    let names: Vec<_> = columns.iter().map(|it| format!("\"{}\":", it.name())).collect();
    writer(compression, move |record, out| {
        out.push(b'{');
        joined(names.iter().zip(record), b',', out, |(name, value), out| {
            out.extend_from_slice(name.as_bytes());
            json_value(*value, out)
        })?;
        out.push(b'}');
        Ok(())
    })
}

fn json_value(value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
    match value {
        // A column has one type, and a nested document would have any.
        Value::Json(document) => Native::write_value(Value::Text(document), out),
        Value::Array(array) => {
            out.push(b'[');
            joined(array.iter(), b',', out, json_value).map(|()| out.push(b']'))
        }
        _ => Native::write_value(value, out),
    }
}
