//! Prepared statements. Unlike text, their rows have every digit of a FLOAT.

use cdc_core::{Date, DateTime, Result, Time, Value};

use super::{Connection, server_error};
use crate::wire::{Reader, bit, malformed};

const COM_STMT_PREPARE: u8 = 0x16;
const COM_STMT_EXECUTE: u8 = 0x17;
const COM_STMT_CLOSE: u8 = 0x19;
const UNSIGNED: u16 = 32;

pub(crate) struct Statement {
    id: [u8; 4],
    /// As the server expects them to be.
    pub(crate) headings: Vec<Heading>,
}

/// A column of a result.
pub(crate) struct Heading {
    pub(crate) collation: u16,
    pub(crate) kind: u8,
    pub(crate) unsigned: bool,
    pub(crate) width: u32,
    pub(crate) decimals: u8,
}

impl Connection {
    pub(crate) async fn prepare(&mut self, sql: &str) -> Result<Statement> {
        self.0.command(&[&[COM_STMT_PREPARE], sql.as_bytes()].concat()).await?;
        let [id @ .., low, high] = match self.0.next().await? {
            [0x00, rest @ ..] => Reader::new(rest).array::<6>()?,
            error => return Err(server_error(error)),
        };
        // The server cannot tell the columns of a SHOW before it runs, and then lists none.
        let has_columns = u16::from_le_bytes([low, high]) > 0;
        Ok(Statement {
            id,
            headings: if has_columns { self.headings().await? } else { Vec::new() },
        })
    }

    /// Take its [rows](Self::next_row) to their end, and then [`forget`](Self::forget) it.
    pub(crate) async fn execute(&mut self, statement: &Statement) -> Result<Vec<Heading>> {
        let (no_cursor, once) = ([0], 1u32.to_le_bytes());
        self.0
            .command(&[&[COM_STMT_EXECUTE][..], &statement.id, &no_cursor, &once].concat())
            .await?;
        let _column_count = self.list_item().await?;
        self.headings().await
    }

    async fn headings(&mut self) -> Result<Vec<Heading>> {
        let mut headings = Vec::new();
        while let Some(packet) = self.list_item().await? {
            headings.push(Heading::parse(packet)?);
        }
        Ok(headings)
    }

    #[inline]
    pub(crate) async fn next_row(&mut self) -> Result<Option<&[u8]>> {
        self.list_item().await
    }

    pub(crate) async fn forget(&mut self, statement: Statement) -> Result<()> {
        self.0.command(&[&[COM_STMT_CLOSE][..], &statement.id].concat()).await
    }
}

impl Heading {
    fn parse(packet: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(packet);
        (0..6).try_for_each(|_name| reader.packed_bytes().map(drop))?;
        let (_length, collation, width) = (reader.packed()?, reader.u16()?, reader.u32()?);
        let (kind, flags, decimals) = (reader.u8()?, reader.u16()?, reader.u8()?);
        Ok(Self { collation, kind, unsigned: flags & UNSIGNED != 0, width, decimals })
    }

    #[inline(always)]
    fn read<'a>(&self, row: &mut Reader<'a>) -> Result<Value<'a>> {
        let bytes = match self.kind {
            1 => 1,
            2 | 13 => 2,
            3 | 9 => 4,
            8 => 8,
            4 => return Ok(Value::Float32(f32::from_bits(row.u32()?))),
            5 => return Ok(Value::Float64(f64::from_bits(row.u64()?))),
            7 => return date_time(row).map(Value::Timestamp),
            10 => return date_time(row).map(|at| Value::Date(at.date())),
            11 => return time(row).map(Value::Time),
            12 => return date_time(row).map(Value::DateTime),
            _ => return row.packed_bytes().map(Value::Bytes),
        };
        let (number, unused) = (row.little(bytes)?, 64 - 8 * bytes);
        Ok(match self.unsigned {
            true => Value::UInt(number),
            false => Value::Int((number << unused) as i64 >> unused),
        })
    }
}

/// A row's values. Whatever is no number and no time is bytes.
#[inline(always)]
pub(crate) fn fields<'a>(
    headings: &[Heading],
    row: &'a [u8],
) -> Result<impl Iterator<Item = Result<Value<'a>>>> {
    let mut row = Reader::new(row);
    let (_header, nulls) = (row.u8()?, row.take((headings.len() + 9) / 8)?);
    Ok(headings.iter().enumerate().map(move |(index, heading)| match bit(nulls, index + 2) {
        true => Ok(Value::Null),
        false => heading.read(&mut row),
    }))
}

/// The server leaves out the trailing fields that are zero.
#[inline]
fn padded<const N: usize>(row: &mut Reader<'_>) -> Result<[u8; N]> {
    let (sent, mut all) = (row.counted(1)?, [0; N]);
    all.get_mut(..sent.len()).ok_or_else(|| malformed("a time is too long"))?.copy_from_slice(sent);
    Ok(all)
}

#[inline]
fn clock([hours, minutes, seconds, micros @ ..]: [u8; 7]) -> i64 {
    let seconds = i64::from(hours) * 3600 + i64::from(minutes) * 60 + i64::from(seconds);
    seconds * 1_000_000 + i64::from(u32::from_le_bytes(micros))
}

#[inline]
fn date_time(row: &mut Reader<'_>) -> Result<DateTime> {
    let [low, high, month, day, time @ ..] = padded::<11>(row)?;
    let date = Date::new(u16::from_le_bytes([low, high]).into(), month, day);
    Ok(DateTime::new(date, Time::from_micros(clock(time))))
}

fn time(row: &mut Reader<'_>) -> Result<Time> {
    let [is_negative, low, high, _, _, time @ ..] = padded::<12>(row)?;
    let micros = i64::from(u16::from_le_bytes([low, high])) * 86_400_000_000 + clock(time);
    Ok(Time::from_micros(if is_negative == 0 { micros } else { -micros }))
}
