//! MySQL's binary JSON, written as compact text with the values that the server would print.

use std::io::Write;

use base64::{Engine, engine::general_purpose::STANDARD};
use cdc_core::{Error, Result, Time};
use mysql_common::constants::ColumnType;
use serde::Serialize;

use super::{decimal::Digits, temporal};
use crate::wire::{Reader, malformed, utf8};

const SMALL_OBJECT: u8 = 0;
const LARGE_OBJECT: u8 = 1;
const SMALL_ARRAY: u8 = 2;
const LARGE_ARRAY: u8 = 3;
const LITERAL: u8 = 4;
const INT16: u8 = 5;
const UINT16: u8 = 6;
const INT32: u8 = 7;
const UINT32: u8 = 8;
const INT64: u8 = 9;
const UINT64: u8 = 10;
const DOUBLE: u8 = 11;
const STRING: u8 = 12;
const OPAQUE: u8 = 15;

const LITERAL_NULL: u8 = 0;
const LITERAL_TRUE: u8 = 1;
const LITERAL_FALSE: u8 = 2;

/// The server refuses anything deeper.
pub(super) const MAX_DEPTH: usize = 100;
/// No valid document grows more than sixfold as text. One whose offsets overlap could explode.
const MAX_GROWTH: usize = 8;

/// A value's type, and its bytes with whatever follows them.
#[derive(Clone, Copy)]
pub(super) struct Binary<'a>(u8, Reader<'a>);

impl<'a> Binary<'a> {
    pub(super) fn of(document: &'a [u8]) -> Self {
        match document {
            // What a NOT NULL column holds when `INSERT IGNORE` gives it no value.
            [] => Self(LITERAL, Reader::new(&[0])),
            [kind, value @ ..] => Self(*kind, Reader::new(value)),
        }
    }

    /// `None` for a scalar.
    pub(super) fn is_object(self) -> Option<bool> {
        matches!(self.0, SMALL_OBJECT | LARGE_OBJECT | SMALL_ARRAY | LARGE_ARRAY)
            .then_some(self.0 < SMALL_ARRAY)
    }

    /// A container has a count and a size, then an entry for each key, then one for each value.
    /// An array's keys are empty.
    pub(super) fn members(self) -> Result<impl Iterator<Item = Result<(&'a str, Self)>>> {
        let (Self(kind, mut entries), is_object) = (self, self.is_object() == Some(true));
        let width = if matches!(kind, LARGE_OBJECT | LARGE_ARRAY) { 4 } else { 2 };
        let from = move |offset: u64| {
            let rest = self.1.rest().get(offset as usize..);
            rest.map(Reader::new).ok_or_else(|| malformed("a JSON offset is out of range"))
        };
        let (count, _size) = (entries.little(width)? as usize, entries.little(width)?);
        let mut keys = Reader::new(entries.take(if is_object {
            count.saturating_mul(width + 2)
        } else {
            0
        })?);
        Ok((0..count).map(move |_| {
            let key = if is_object {
                utf8(from(keys.little(width)?)?.take(keys.u16()?.into())?)?
            } else {
                ""
            };
            let (kind, mut slot) = (entries.u8()?, Reader::new(entries.take(width)?));
            let inline = matches!(kind, LITERAL | INT16 | UINT16)
                || (width == 4 && matches!(kind, INT32 | UINT32));
            Ok((key, Self(kind, if inline { slot } else { from(slot.little(width)?)? })))
        }))
    }
}

/// Replaces the contents of `out`.
pub(super) fn write(document: &[u8], out: &mut Vec<u8>) -> Result<()> {
    Printer::new(out, document.len()).value(Binary::of(document), 0)
}

/// The same, from the text that the server prints. Its strings are escaped as ours are.
pub(super) fn compact(mut text: &[u8], out: &mut Vec<u8>) -> Result<()> {
    out.clear();
    while let Some(first) = text.first() {
        let length = match first {
            b'"' => {
                let mut is_escaped = true;
                let is_end = |byte: &u8| {
                    let is_end = !is_escaped && *byte == b'"';
                    is_escaped = !is_escaped && *byte == b'\\';
                    is_end
                };
                1 + text
                    .iter()
                    .position(is_end)
                    .ok_or_else(|| malformed("a JSON string has no end"))?
            }
            b'-' | b'0'..=b'9' => {
                text.iter().take_while(|it| b"+-.0123456789e".contains(it)).count()
            }
            _ => 1,
        };
        let token;
        (token, text) = text.split_at(length);
        match first {
            b' ' => {}
            b'-' | b'0'..=b'9' if token.contains(&b'e') => {
                double(utf8(token)?.parse().map_err(Error::fatal)?, out)?;
            }
            // MySQL 5.7 leaves the line breaks of base64 unescaped.
            _ if token.contains(&b'\n') => out.extend(utf8(token)?.replace('\n', r"\n").bytes()),
            _ => out.extend_from_slice(token),
        }
    }
    Ok(())
}

/// It has an exponent only where the server prints one, since plain digits in the server's text
/// may be a decimal, and so must stay as they are.
fn double(number: f64, out: &mut Vec<u8>) -> Result<()> {
    let size = number.abs();
    let written = match number.fract() == 0.0 {
        true if size < 1e15 => write!(out, "{number:.1}"),
        false if size >= 1e-15 => write!(out, "{number}"),
        _ => return serde_json::to_writer(out, &number).map_err(Error::fatal),
    };
    written.map_err(Error::fatal)
}

pub(super) struct Printer<'a> {
    out: &'a mut Vec<u8>,
    limit: usize,
}

impl<'a> Printer<'a> {
    /// It will replace the contents of `out` with the text of so many bytes.
    pub(super) fn new(out: &'a mut Vec<u8>, bytes: usize) -> Self {
        out.clear();
        Self { out, limit: bytes.saturating_mul(MAX_GROWTH) + 64 }
    }

    fn serialized(&mut self, value: impl Serialize) -> Result<()> {
        serde_json::to_writer(&mut *self.out, &value).map_err(Error::fatal)
    }

    pub(super) fn value(&mut self, binary: Binary<'_>, depth: usize) -> Result<()> {
        if depth > MAX_DEPTH || self.out.len() > self.limit {
            return Err(malformed("a JSON document is too deep, or refers to itself"));
        }
        if let Some(is_object) = binary.is_object() {
            return self
                .container(is_object, binary.members()?, |it, member| it.value(member, depth + 1));
        }
        let Binary(kind, mut value) = binary;
        match kind {
            LITERAL => match value.u8()? {
                LITERAL_NULL => self.serialized(()),
                LITERAL_TRUE => self.serialized(true),
                LITERAL_FALSE => self.serialized(false),
                _ => Err(malformed("an unknown JSON literal")),
            },
            INT16 => self.serialized(value.u16()? as i16),
            UINT16 => self.serialized(value.u16()?),
            INT32 => self.serialized(value.u32()? as i32),
            UINT32 => self.serialized(value.u32()?),
            INT64 => self.serialized(value.u64()? as i64),
            UINT64 => self.serialized(value.u64()?),
            DOUBLE => match f64::from_bits(value.u64()?) {
                number if number.is_finite() => double(number, self.out),
                _ => Err(malformed("a JSON number is not finite")),
            },
            STRING => self.serialized(utf8(variable_bytes(&mut value)?)?),
            OPAQUE => self.opaque(value.u8()?, variable_bytes(&mut value)?),
            _ => Err(malformed("an unknown JSON type")),
        }
    }

    /// `print` writes one member's value.
    pub(super) fn container<'k, T>(
        &mut self,
        is_object: bool,
        members: impl Iterator<Item = Result<(&'k str, T)>>,
        mut print: impl FnMut(&mut Self, T) -> Result<()>,
    ) -> Result<()> {
        self.out.push(if is_object { b'{' } else { b'[' });
        for (index, member) in members.enumerate() {
            let (key, value) = member?;
            if index > 0 {
                self.out.push(b',');
            }
            if is_object {
                self.serialized(key)?;
                self.out.push(b':');
            }
            print(self, value)?;
        }
        self.out.push(if is_object { b'}' } else { b']' });
        Ok(())
    }

    /// A value of one of MySQL's own column types.
    fn opaque(&mut self, column_type: u8, bytes: &[u8]) -> Result<()> {
        let mut value = Reader::new(bytes);
        use ColumnType::*;
        let written = match ColumnType::try_from(column_type) {
            Ok(MYSQL_TYPE_NEWDECIMAL) => {
                let (precision, scale) = (value.u8()?, value.u8()?);
                self.out.write_all(Digits::new().read(&mut value, precision, scale)?)
            }
            Ok(MYSQL_TYPE_DATE) => {
                write!(self.out, "\"{}\"", temporal::packed_date_time(value.u64()? as i64).date())
            }
            Ok(MYSQL_TYPE_TIME) => {
                write!(self.out, "\"{}\"", with_micros(temporal::packed_time(value.u64()? as i64)))
            }
            Ok(MYSQL_TYPE_TIMESTAMP | MYSQL_TYPE_DATETIME) => {
                let at = temporal::packed_date_time(value.u64()? as i64);
                write!(self.out, "\"{} {}\"", at.date(), with_micros(at.time()))
            }
            Ok(MYSQL_TYPE_VAR_STRING) => return self.serialized(utf8(bytes)?),
            _ => {
                // The server breaks its base64 into lines of 76 characters.
                let lines: Vec<_> = bytes.chunks(57).map(|chunk| STANDARD.encode(chunk)).collect();
                return self.serialized(format!("base64:type{column_type}:{}", lines.join("\n")));
            }
        };
        written.map_err(Error::fatal)
    }
}

fn with_micros(time: Time) -> String {
    let (sign, micros) = (if time.micros() < 0 { "-" } else { "" }, time.micros().abs());
    format!("{sign}{}.{:06}", Time::from_micros(micros - micros % 1_000_000), micros % 1_000_000)
}

/// Bytes after their count, which has seven bits in each byte.
fn variable_bytes<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8]> {
    let mut length = 0;
    for shift in (0..35).step_by(7) {
        let byte = reader.u8()?;
        length |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return reader.take(length as usize);
        }
    }
    Err(malformed("a JSON length is too long"))
}
