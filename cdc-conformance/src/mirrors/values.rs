//! Each type, with values that are easily mistaken for one another.

use cdc_core::{DataType, Date, DateTime, Time, Value};

use super::database::Datum;

pub(super) fn every_type() -> Vec<(DataType, Vec<Datum>)> {
    use Value::*;
    let day = |year, month, day| self::Date::new(year, month, day);
    let at = |micros| self::DateTime::new(day(2024, 2, 29), self::Time::from_micros(micros));
    let labels = || vec!["a".to_string(), "b".into()];
    const ORIGIN: &[u8] =
        &[0, 0, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let scalars = [
        (DataType::Bool, vec![Bool(false), Bool(true)]),
        (DataType::Int(64), vec![Int(0), Int(i64::MIN), Int(i64::MAX), Int(i64::MAX - 1)]),
        (DataType::UInt(64), vec![UInt(0), UInt(u64::MAX), UInt(u64::MAX - 1)]),
        (DataType::Bits(9), vec![UInt(0), UInt(511)]),
        (DataType::BitString, vec![Text("01"), Text("1")]),
        (DataType::Float32, vec![Float32(0.1), Float32(f32::MAX), Float32(f32::INFINITY)]),
        (
            DataType::Float64,
            vec![Float64(0.1), Float64(0.100_000_000_000_000_02), Float64(f64::NAN)],
        ),
        (
            DataType::Decimal(Some((30, 2))),
            vec![
                Decimal("1234567890123456789012345678.01"),
                Decimal("1234567890123456789012345678.02"),
                Decimal("NaN"),
            ],
        ),
        (
            DataType::Decimal(None),
            vec![
                Decimal("1.0"),
                Decimal("1.0000000000000000000000000000000000000001"),
                Decimal("-Infinity"),
            ],
        ),
        (DataType::Text, vec![Text(""), Text(" "), Text("NULL"), Text("it's \"a\" \\ `\n\0😀")]),
        (DataType::Uuid, vec![Text("123e4567-e89b-12d3-a456-426655440000")]),
        (DataType::Enum(labels()), vec![Text(""), Text("b")]),
        (DataType::Set(labels()), vec![Text(""), Text("a,b")]),
        (DataType::Bytes, vec![Bytes(b""), Bytes(b"\xff\0"), Bytes(b"\xfe\0")]),
        (DataType::Json, vec![Json("{}"), Json(r#"{"a":[1,null]}"#)]),
        (DataType::Year, vec![Int(0), Int(2155)]),
        (
            DataType::Date,
            vec![
                Date(day(1970, 1, 1)),
                Date(day(0, 0, 0)),
                Date(day(2023, 2, 31)),
                Infinity,
                Date(day(9999, 12, 31)),
            ],
        ),
        (
            DataType::Time(6),
            vec![
                Time(self::Time::from_micros(-1)),
                Time(self::Time::from_micros(3_020_399_000_000)),
            ],
        ),
        (DataType::ZonedTime, vec![Text("12:34:56.5+05:30")]),
        (DataType::Interval, vec![Text("P1Y2M-3DT4.5S")]),
        (DataType::DateTime(6), vec![DateTime(at(1)), DateTime(at(2)), NegativeInfinity]),
        (DataType::Timestamp(6), vec![Timestamp(at(1)), Timestamp(at(2))]),
        (DataType::Geometry, vec![Bytes(ORIGIN)]),
        (DataType::Point, vec![Bytes(ORIGIN)]),
    ];
    let lists = [&[][..], &[Null], &[Int(1), Null]].map(Datum::List).to_vec();
    let scalars =
        scalars.map(|(kind, values)| (kind, values.into_iter().map(Datum::One).collect()));
    scalars.into_iter().chain([(DataType::Array(Box::new(DataType::Int(32))), lists)]).collect()
}
