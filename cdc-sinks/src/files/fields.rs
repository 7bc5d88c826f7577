//! The types that files have, and which values they hold.

use std::ops::RangeInclusive;

use cdc_core::{DataType, Date, DateTime, Value};

/// The most that Hive and Spark allow.
const WIDEST_DECIMAL: i32 = 38;
const POWERS_OF_TEN: [u128; WIDEST_DECIMAL as usize + 1] = {
    let (mut powers, mut index) = ([1; _], 1);
    while index <= WIDEST_DECIMAL as usize {
        powers[index] = powers[index - 1] * 10;
        index += 1;
    }
    powers
};
const YEARS: RangeInclusive<i32> = 1..=9999;
const MICROS_PER_DAY: i64 = 86_400_000_000;

/// The type of a column's field. Differences that a file would not show are gone, so that most
/// schema changes keep the field.
pub(super) fn type_of(column: &DataType) -> DataType {
    use DataType::*;
    let first_of = |widths: &[u8], bits: u8| widths.iter().copied().find(|it| bits <= *it);
    match column {
        Int(bits) => Int(first_of(&[8, 16, 32], *bits).unwrap_or(64)),
        // Hive has no unsigned types.
        UInt(bits) | Bits(bits) => {
            first_of(&[16, 32, 64], bits.saturating_add(1)).map_or(UInt(64), Int)
        }
        Year => Int(16),
        Decimal(Some((digits, scale))) => {
            let (digits, scale) = (i32::from(*digits), i32::from(*scale));
            let digits = digits.max(scale) - scale.min(0);
            let is_held = (1..=WIDEST_DECIMAL).contains(&digits);
            Decimal(is_held.then_some((digits as u16, scale.max(0) as i16)))
        }
        Geometry | Point => Bytes,
        Time(_) => Time(6),
        DateTime(_) => DateTime(6),
        Timestamp(_) => Timestamp(6),
        Array(element) => match type_of(element) {
            nested @ Array(_) => nested,
            element => Array(element.into()),
        },
        Bool | Float32 | Float64 | Decimal(None) | Bytes | Json | Date => column.clone(),
        _ => Text,
    }
}

/// Whether an engine's cast gives the values that the source has after such a change of type.
pub(super) fn casts_exactly(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let digits = |kind: &DataType| match *kind {
        Int(bits) => Some(((1u64 << (bits - 1)).ilog10() as i16 + 1, 0)),
        UInt(_) => Some((20, 0)),
        Decimal(Some((digits, scale))) => Some((digits as i16 - scale, scale)),
        _ => None,
    };
    match (from, to, digits(from).zip(digits(to))) {
        (Int(old), Int(new), _) => old <= new,
        (Int(_), UInt(_), _) | (Float32, Float64, _) => true,
        (_, Decimal(_), Some((old, new))) => old.0 <= new.0 && old.1 <= new.1,
        _ => from == to,
    }
}

/// Whether a source can send a value that [`holds`] refuses.
pub(super) fn can_be_unfit(field: &DataType) -> bool {
    use DataType::*;
    matches!(field, Decimal(Some(_)) | Date | DateTime(_) | Timestamp(_) | Array(_))
}

/// Whether a field of this type can have the value, which is not absent.
#[inline]
pub(super) fn holds(field: &DataType, value: Value<'_>) -> bool {
    use DataType as Type;
    match (value, field) {
        (Value::Int(number), Type::Int(bits)) => matches!(number >> (bits - 1), 0 | -1),
        (Value::UInt(number), Type::Int(bits)) => number >> (bits - 1) == 0,
        (Value::Decimal(text), Type::Decimal(Some((digits, scale)))) => unscaled(text, *scale)
            .is_some_and(|it| it.unsigned_abs() < POWERS_OF_TEN[usize::from(*digits)]),
        (Value::Date(date), Type::Date) => is_on_calendar(date),
        (Value::DateTime(at), Type::DateTime(_)) | (Value::Timestamp(at), Type::Timestamp(_)) => {
            is_a_moment(at)
        }
        (Value::Array(array), Type::Array(element)) => {
            array.lower_bound() == 1 && array.iter().all(|it| holds(element, it))
        }
        (Value::Null, _)
        | (Value::Text(_) | Value::Infinity | Value::NegativeInfinity, Type::Text)
        | (Value::Bool(_), Type::Bool)
        | (Value::UInt(_), Type::UInt(_))
        | (Value::Float32(_), Type::Float32)
        | (Value::Float64(_), Type::Float64)
        | (Value::Decimal(_), Type::Decimal(None))
        | (Value::Bytes(_), Type::Bytes)
        | (Value::Json(_), Type::Json)
        | (Value::Time(_), Type::Time(_)) => true,
        _ => false,
    }
}

fn is_on_calendar(date: Date) -> bool {
    YEARS.contains(&date.year()) && date.unix_days().is_some()
}

fn is_a_moment(at: DateTime) -> bool {
    is_on_calendar(at.date()) && (0..MICROS_PER_DAY).contains(&at.time().micros())
}

/// The decimal times ten to the `scale`, if that is a whole number.
#[inline]
pub(super) fn unscaled(text: &str, scale: i16) -> Option<i128> {
    const LIMIT: u128 = POWERS_OF_TEN[WIDEST_DECIMAL as usize - 1];
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let (mut number, mut places_left, mut is_fraction) = (0u128, scale, false);
    for byte in digits.bytes() {
        match byte {
            b'.' if !is_fraction => is_fraction = true,
            b'0' if is_fraction && places_left == 0 => {}
            b'0'..=b'9' if number < LIMIT && !(is_fraction && places_left == 0) => {
                number = number * 10 + u128::from(byte - b'0');
                places_left -= i16::from(is_fraction);
            }
            _ => return None,
        }
    }
    for _ in 0..places_left {
        number = (number < LIMIT).then(|| number * 10)?;
    }
    Some(sign * number as i128)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_is_held_only_with_every_digit() {
        let field = |digits, scale| type_of(&DataType::Decimal(Some((digits, scale))));
        let nines = "9".repeat(38);
        for (text, digits, scale, expected) in [
            ("-12.50", 4, 2, Some(-1250)),
            ("12.500", 4, 2, Some(1250)),
            ("12.501", 4, 2, None),
            ("100", 4, 2, None),
            ("99900", 3, -2, Some(99_900)),
            ("0.00012", 2, 5, Some(12)),
            (&nines, 38, 0, nines.parse().ok()),
            (&nines, 38, 1, None),
            ("NaN", 4, 2, None),
            ("-Infinity", 38, 0, None),
        ] {
            let field = field(digits, scale);
            assert_eq!(holds(&field, Value::Decimal(text)), expected.is_some(), "{text}");
            assert!(expected.is_none() || unscaled(text, scale.max(0)) == expected, "{text}");
        }
        assert_eq!([field(39, 0), field(37, -2)], [const { DataType::Decimal(None) }; 2]);
    }
}
