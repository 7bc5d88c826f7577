//! Dates and times in the formats of MySQL 5.6.4 and later.
//!
//! A *packed* value is the server's own: bit fields above 24 bits of microseconds, negated as a
//! whole if the time is negative.

use cdc_core::{Date, DateTime, Result, Time};

use crate::wire::{Reader, malformed};

const ZERO: DateTime = DateTime::new(Date::new(0, 0, 0), Time::from_micros(0));

/// The bytes that a fraction of so many digits takes, and the microseconds in its unit.
#[inline]
fn fraction(digits: u8) -> Result<(usize, u64)> {
    match digits {
        0 => Ok((0, 0)),
        1 | 2 => Ok((1, 10_000)),
        3 | 4 => Ok((2, 100)),
        5 | 6 => Ok((3, 1)),
        _ => Err(malformed("a time has over six digits of fraction")),
    }
}

#[inline]
pub(super) fn date(reader: &mut Reader<'_>) -> Result<Date> {
    let bits = reader.little(3)?;
    Ok(Date::new((bits >> 9) as i32, (bits >> 5 & 15) as u8, (bits & 31) as u8))
}

/// The fields and the fraction are one offset binary number, so the fraction has the sign too.
#[inline]
pub(super) fn time(reader: &mut Reader<'_>, digits: u8) -> Result<Time> {
    let (bytes, unit) = fraction(digits)?;
    let signed = reader.big(3 + bytes)? as i64 - (1 << (23 + 8 * bytes));
    let size = signed.unsigned_abs();
    let micros = clock(size >> (8 * bytes), (size & ((1 << (8 * bytes)) - 1)) * unit);
    Ok(Time::from_micros(micros * signed.signum()))
}

#[inline]
pub(super) fn date_time(reader: &mut Reader<'_>, digits: u8) -> Result<DateTime> {
    let (bytes, unit) = fraction(digits)?;
    let fields = reader.big(5)? & !(1 << 39);
    Ok(calendar(fields, reader.big(bytes)? * unit))
}

#[inline]
pub(super) fn timestamp(reader: &mut Reader<'_>, digits: u8) -> Result<DateTime> {
    let (bytes, unit) = fraction(digits)?;
    match reader.big(4)? * 1_000_000 + reader.big(bytes)? * unit {
        0 => Ok(ZERO),
        micros => Ok(DateTime::from_unix_micros(micros as i64)),
    }
}

pub(super) fn packed_time(packed: i64) -> Time {
    let size = packed.unsigned_abs();
    Time::from_micros(clock(size >> 24, size & 0xff_ffff) * packed.signum())
}

pub(super) fn packed_date_time(packed: i64) -> DateTime {
    calendar(packed.unsigned_abs() >> 24, packed.unsigned_abs() & 0xff_ffff)
}

#[inline]
fn clock(fields: u64, micros: u64) -> i64 {
    let seconds = (fields >> 12 & 0x3ff) * 3600 + (fields >> 6 & 63) * 60 + (fields & 63);
    (seconds * 1_000_000 + micros) as i64
}

#[inline]
fn calendar(fields: u64, micros: u64) -> DateTime {
    let months = fields >> 22;
    let date = Date::new((months / 13) as i32, (months % 13) as u8, (fields >> 17 & 31) as u8);
    DateTime::new(date, Time::from_micros(clock(fields & 0x1_ffff, micros)))
}
