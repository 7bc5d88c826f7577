//! Prepared statements. Unlike text, their rows have every digit of a FLOAT.

use cdc_core::{Date, DateTime, Result, Time, Value};
use mysql_common::{
    constants::{ColumnFlags, ColumnType, Command},
    packets::{Column, ComStmtClose, ComStmtExecuteRequestBuilder, StmtPacket},
};

use super::{
    Connection,
    codec::{header, parse, serialize, sql_command},
    server_error,
};
use crate::wire::{Reader, bit, malformed};

/// A binary row's bitmap of NULLs starts with unused bits.
const UNUSED_NULL_BITS: usize = 2;

pub(crate) struct Statement {
    id: u32,
    /// What the server expects the result to have. Executing it gives the final ones.
    pub(crate) result_columns: Vec<ResultColumn>,
}

/// A column of a result.
pub(crate) struct ResultColumn {
    pub(crate) collation: u16,
    pub(crate) kind: ColumnType,
    pub(crate) unsigned: bool,
    pub(crate) width: u32,
    pub(crate) decimals: u8,
}

impl Connection {
    pub(crate) async fn prepare(&mut self, sql: &str) -> Result<Statement> {
        self.0.command(&sql_command(Command::COM_STMT_PREPARE, sql)).await?;
        let prepared: StmtPacket = match self.0.next().await? {
            error @ [header::ERROR, ..] => return Err(server_error(error)),
            packet => parse("a prepared statement", packet, ())?,
        };
        // The server cannot tell the columns of a SHOW before it runs, and then lists none.
        let has_columns = prepared.num_columns() > 0;
        Ok(Statement {
            id: prepared.statement_id(),
            result_columns: if has_columns { self.result_columns().await? } else { Vec::new() },
        })
    }

    /// Read all its [rows](Self::next_row), and then [close](Self::close_statement) it.
    pub(crate) async fn execute(&mut self, statement: &Statement) -> Result<Vec<ResultColumn>> {
        let (request, _has_long_data) = ComStmtExecuteRequestBuilder::new(statement.id).build(&[]);
        self.0.command(&serialize(&request)).await?;
        let _column_count = self.list_item().await?;
        self.result_columns().await
    }

    async fn result_columns(&mut self) -> Result<Vec<ResultColumn>> {
        let mut result_columns = Vec::new();
        while let Some(packet) = self.list_item().await? {
            result_columns.push(ResultColumn::parse(packet)?);
        }
        Ok(result_columns)
    }

    #[inline]
    pub(crate) async fn next_row(&mut self) -> Result<Option<&[u8]>> {
        self.list_item().await
    }

    pub(crate) async fn close_statement(&mut self, statement: Statement) -> Result<()> {
        self.0.command(&serialize(&ComStmtClose::new(statement.id))).await
    }
}

impl ResultColumn {
    pub(super) fn parse(packet: &[u8]) -> Result<Self> {
        let column: Column = parse("a column of a result", packet, ())?;
        Ok(Self {
            collation: column.character_set(),
            kind: column.column_type(),
            unsigned: column.flags().contains(ColumnFlags::UNSIGNED_FLAG),
            width: column.column_length(),
            decimals: column.decimals(),
        })
    }

    #[inline(always)]
    fn read<'a>(&self, row: &mut Reader<'a>) -> Result<Value<'a>> {
        use ColumnType::*;
        let bytes = match self.kind {
            MYSQL_TYPE_TINY => 1,
            MYSQL_TYPE_SHORT | MYSQL_TYPE_YEAR => 2,
            MYSQL_TYPE_LONG | MYSQL_TYPE_INT24 => 4,
            MYSQL_TYPE_LONGLONG => 8,
            MYSQL_TYPE_FLOAT => return Ok(Value::Float32(f32::from_bits(row.u32()?))),
            MYSQL_TYPE_DOUBLE => return Ok(Value::Float64(f64::from_bits(row.u64()?))),
            MYSQL_TYPE_TIMESTAMP => return date_time(row).map(Value::Timestamp),
            MYSQL_TYPE_DATE => return date_time(row).map(|at| Value::Date(at.date())),
            MYSQL_TYPE_TIME => return time(row).map(Value::Time),
            MYSQL_TYPE_DATETIME => return date_time(row).map(Value::DateTime),
            _ => return row.packed_bytes().map(Value::Bytes),
        };
        let (number, unused) = (row.little(bytes)?, 64 - 8 * bytes);
        Ok(match self.unsigned {
            true => Value::UInt(number),
            false => Value::Int((number << unused) as i64 >> unused),
        })
    }
}

/// A row's values. Everything but numbers, dates and times comes as bytes.
#[inline(always)]
pub(crate) fn fields<'a>(
    result_columns: &[ResultColumn],
    row: &'a [u8],
) -> Result<impl Iterator<Item = Result<Value<'a>>>> {
    let mut row = Reader::new(row);
    let (_header, nulls) =
        (row.u8()?, row.take((result_columns.len() + UNUSED_NULL_BITS).div_ceil(8))?);
    Ok(result_columns.iter().enumerate().map(move |(index, column)| {
        match bit(nulls, index + UNUSED_NULL_BITS) {
            true => Ok(Value::Null),
            false => column.read(&mut row),
        }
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
