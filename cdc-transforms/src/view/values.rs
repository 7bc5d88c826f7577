//! An order for values, and whether they suit their columns.

use std::{cmp::Ordering, mem::discriminant};

use cdc_core::{DataType, Value};

use crate::operand::order_digits;

/// It is the same whatever the server and its collation. Only values that look alike are equal.
pub(super) fn order(left: Value<'_>, right: Value<'_>) -> Ordering {
    use Value::*;
    let rank = |value| match value {
        Null => 0,
        NegativeInfinity => 1,
        Infinity => 3,
        _ => 2,
    };
    match (left, right) {
        (Bool(left), Bool(right)) => left.cmp(&right),
        (Int(left), Int(right)) => left.cmp(&right),
        (UInt(left), UInt(right)) => left.cmp(&right),
        (Float32(left), Float32(right)) => left.total_cmp(&right),
        (Float64(left), Float64(right)) => left.total_cmp(&right),
        (Decimal(left), Decimal(right)) => order_digits(left, right).then(left.cmp(right)),
        (Text(left), Text(right)) | (Json(left), Json(right)) => left.cmp(right),
        (Bytes(left), Bytes(right)) => left.cmp(right),
        (Date(left), Date(right)) => left.cmp(&right),
        (Time(left), Time(right)) => left.cmp(&right),
        (DateTime(left), DateTime(right)) | (Timestamp(left), Timestamp(right)) => left.cmp(&right),
        (Array(left), Array(right)) => {
            order_all(left.iter(), right.iter()).then(left.iter().len().cmp(&right.iter().len()))
        }
        _ => rank(left).cmp(&rank(right)),
    }
}

pub(super) fn order_all<'a>(
    left: impl Iterator<Item = Value<'a>>,
    right: impl Iterator<Item = Value<'a>>,
) -> Ordering {
    left.zip(right)
        .map(|(left, right)| order(left, right))
        .find(|it| it.is_ne())
        .unwrap_or(Ordering::Equal)
}

/// Whether the two have values of one kind.
pub(super) fn is_alike(one: &DataType, other: &DataType) -> bool {
    use DataType::*;
    let kind = |data_type: &DataType| match data_type {
        Enum(_) | Set(_) | Uuid => discriminant(&Text),
        Point => discriminant(&Geometry),
        other => discriminant(other),
    };
    kind(one) == kind(other)
}

/// The server may have altered a column that the view has yet to follow.
pub(super) fn fits(value: Value<'_>, data_type: &DataType) -> bool {
    use DataType::*;
    let has_at_most = |time: cdc_core::Time, digits: &u8| {
        time.micros() % 10i64.pow(6u32.saturating_sub((*digits).into())) == 0
    };
    match (value, data_type) {
        (Value::Int(number), Int(bits)) => matches!(number >> (bits.clamp(&1, &64) - 1), 0 | -1),
        (Value::UInt(number), UInt(bits) | Bits(bits)) => {
            number.checked_shr((*bits).into()).unwrap_or(0) == 0
        }
        (Value::Decimal(digits), Decimal(Some((precision, scale)))) => {
            let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
            let whole =
                whole.trim_start_matches(['-', '0']).bytes().filter(u8::is_ascii_digit).count();
            let (precision, scale) = (i64::from(*precision), i64::from(*scale));
            whole as i64 <= (precision - scale).max(0) && fraction.len() as i64 <= scale.max(0)
        }
        (Value::Text(label), Enum(labels)) => {
            label.is_empty() || labels.iter().any(|it| it == label)
        }
        (Value::Text(chosen), Set(labels)) => {
            chosen.split(',').all(|label| label.is_empty() || labels.iter().any(|it| it == label))
        }
        (Value::Time(time), Time(digits)) => has_at_most(time, digits),
        (Value::DateTime(at), DateTime(digits)) | (Value::Timestamp(at), Timestamp(digits)) => {
            has_at_most(at.time(), digits)
        }
        (Value::Array(array), Array(element)) => {
            array.iter().all(|it| fits(it, element) || fits(it, data_type))
        }
        (Value::Null, _)
        | (Value::Bool(_), Bool)
        | (Value::Int(_), Year)
        | (Value::Float32(_), Float32)
        | (Value::Float64(_), Float64)
        | (Value::Decimal(_), Decimal(None))
        | (Value::Text(_), Text | Uuid | BitString | ZonedTime | Interval)
        | (Value::Bytes(_), Bytes | Geometry | Point)
        | (Value::Json(_), Json)
        | (Value::Date(_), Date)
        | (
            Value::Infinity | Value::NegativeInfinity,
            Date | DateTime(_) | Timestamp(_) | Interval,
        ) => true,
        _ => false,
    }
}
