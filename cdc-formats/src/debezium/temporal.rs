//! Times in the forms that Debezium gives them.

use cdc_core::{DataType, DateTime, Time, Value};

use crate::json::Json;

const MICROS_PER_SECOND: i128 = 1_000_000;
const MICROS_PER_DAY: i128 = 86_400 * MICROS_PER_SECOND;
/// A twelfth of 365.25 days.
const MICROS_PER_MONTH: i128 = MICROS_PER_DAY * 36_525 / 1200;

/// With exactly the column's digits of fraction.
pub(super) fn timestamp(at: DateTime, digits: u8, out: &mut Vec<u8>) -> &mut Vec<u8> {
    let (micros, width) = (at.time().micros(), usize::from(digits.min(6)));
    let whole = DateTime::new(at.date(), Time::from_micros(micros - micros % 1_000_000));
    out.raw("\"").display(whole);
    if width > 0 {
        out.display(format_args!(".{:0width$}", micros % 1_000_000 / 10i64.pow(6 - width as u32)));
    }
    out.raw("Z\"")
}

pub(super) fn infinity<'a>(
    is_negative: bool,
    data_type: &DataType,
    out: &'a mut Vec<u8>,
) -> &'a mut Vec<u8> {
    let (greatest, least) = infinities(data_type);
    match data_type {
        DataType::Timestamp(_) => out.string(if is_negative { "-infinity" } else { "infinity" }),
        _ => out.integer(if is_negative { least } else { greatest }),
    }
}

fn infinities(data_type: &DataType) -> (i64, i64) {
    match data_type {
        DataType::Date => (i32::MAX.into(), i32::MIN.into()),
        // What the JDBC driver stands in for them.
        DataType::DateTime(_) => (9_223_372_036_825_200_000, -9_223_372_036_832_400_000),
        _ => (i64::MAX, i64::MIN),
    }
}

/// The same instant in UTC, with no needless zeros.
pub(super) fn zoned_time<'a>(text: &str, out: &'a mut Vec<u8>) -> Option<&'a mut Vec<u8>> {
    let (local, offset) = text.split_at(text.find(['+', '-'])?);
    let clock = |text: &str| -> Option<i128> {
        text.split(':')
            .zip([3600, 60, 1])
            .map(|(part, seconds)| micros(part)?.checked_mul(seconds))
            .sum()
    };
    let east = clock(&offset[1..])? * if offset.starts_with('-') { -1 } else { 1 };
    let utc =
        Time::from_micros((clock(local)? - east).rem_euclid(MICROS_PER_DAY) as i64).to_string();
    let utc = if utc.contains('.') { utc.trim_end_matches('0') } else { &utc };
    Some(out.raw("\"").raw(utc).raw("Z\""))
}

/// The length in microseconds, and whether that took a guess at the length of a month.
pub(super) fn interval(text: &str) -> Option<(i128, bool)> {
    let text = text.strip_prefix('P')?;
    let (date, time) = text.split_once('T').unwrap_or((text, ""));
    let sum = |text: &str, units: [(char, i128); 3]| -> Option<i128> {
        let part = |part: &str| {
            let (_, length) = units.iter().find(|(unit, _)| part.ends_with(*unit))?;
            Some(micros(&part[..part.len() - 1])?.checked_mul(*length)? / MICROS_PER_SECOND)
        };
        text.split_inclusive(char::is_alphabetic).map(part).sum()
    };
    let days =
        sum(date, [('Y', 12 * MICROS_PER_MONTH), ('M', MICROS_PER_MONTH), ('D', MICROS_PER_DAY)])?;
    let second = MICROS_PER_SECOND;
    Some((
        days + sum(time, [('H', 3600 * second), ('M', 60 * second), ('S', second)])?,
        date.contains(['Y', 'M']),
    ))
}

/// A decimal number, times a million.
fn micros(number: &str) -> Option<i128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    (whole.len() < 20).then(|| format!("{whole}{fraction:0<6.6}").parse().ok())?
}

/// With every unit, as in `P1Y2M0DT4H0M6.789S`.
pub(super) fn interval_in_full(text: &str) -> Option<String> {
    let text = text.strip_prefix('P')?;
    let (date, time) = text.split_once('T').unwrap_or((text, ""));
    let in_full = |text: &str, units: [char; 3]| {
        let parts = || text.split_inclusive(char::is_alphabetic);
        let of =
            |unit| parts().find(|it| it.ends_with(unit)).map_or(format!("0{unit}"), Into::into);
        units.map(of).concat()
    };
    Some(format!("P{}T{}", in_full(date, ['Y', 'M', 'D']), in_full(time, ['H', 'M', 'S'])))
}

/// As seconds alone, since the count does not say what was days or months.
pub(super) fn read_interval(micros: i128) -> String {
    let (sign, size) = (if micros < 0 { "-" } else { "" }, micros.unsigned_abs());
    let seconds = format!("{}.{:06}", size / 1_000_000, size % 1_000_000);
    format!("PT{sign}{}S", seconds.trim_end_matches('0').trim_end_matches('.'))
}

pub(super) fn read_infinity(count: i128, data_type: &DataType) -> Option<Value<'static>> {
    let (greatest, least) = infinities(data_type);
    let ends = [(greatest, Value::Infinity), (least, Value::NegativeInfinity)];
    ends.into_iter().find(|(end, _)| count == i128::from(*end)).map(|(_, value)| value)
}
