//! Values in a form in which those of the source and those of SELECT can be compared.

use cdc_core::{DataType, DateTime, Time, Value};
use cdc_testkit::{every_type::canonical_json, round_trip::Oracle};

/// A value as the server prints it, after checking that it is of its column's type.
pub(crate) fn printed(data_type: &DataType, value: Value<'_>) -> Option<Vec<u8>> {
    let time = |time: Time, digits: u8| {
        let (sign, micros) = (if time.micros() < 0 { "-" } else { "" }, time.micros().abs());
        assert_eq!(micros % 10i64.pow(6 - u32::from(digits)), 0);
        let whole = format!(
            "{sign}{:02}:{:02}:{:02}",
            micros / 3_600_000_000,
            micros / 60_000_000 % 60,
            micros / 1_000_000 % 60
        );
        whole + format!(".{:06}", micros % 1_000_000)[..=digits.into()].trim_end_matches('.')
    };
    let date_time = |at: DateTime, digits| format!("{} {}", at.date(), time(at.time(), digits));
    let text = match (data_type, value) {
        (_, Value::Null) => return None,
        (DataType::Bytes | DataType::Geometry | DataType::Point, Value::Bytes(bytes)) => {
            return Some(bytes.into());
        }
        (DataType::Array(_), Value::Array(floats)) => {
            let bytes = |float| {
                if let Value::Float32(float) = float {
                    float.to_le_bytes()
                } else {
                    panic!("{float:?}")
                }
            };
            return Some(floats.iter().flat_map(bytes).collect());
        }
        (DataType::Int(_) | DataType::Year, Value::Int(number)) => number.to_string(),
        (DataType::UInt(_) | DataType::Bits(_), Value::UInt(number)) => number.to_string(),
        (DataType::Float32, Value::Float32(number)) => format!("{:?}", f64::from(number)),
        (DataType::Float64, Value::Float64(number)) => format!("{number:?}"),
        (DataType::Decimal(_), Value::Decimal(text))
        | (
            DataType::Text | DataType::Uuid | DataType::Enum(_) | DataType::Set(_),
            Value::Text(text),
        ) => text.into(),
        (DataType::Json, Value::Json(text)) => canonical_json(text),
        (DataType::Date, Value::Date(date)) => date.to_string(),
        (DataType::Time(digits), Value::Time(value)) => time(value, *digits),
        (DataType::DateTime(digits), Value::DateTime(at))
        | (DataType::Timestamp(digits), Value::Timestamp(at)) => date_time(at, *digits),
        other => panic!("a value is not of its column's type: {other:?}"),
    };
    Some(text.into())
}

pub(crate) struct Select;

impl Oracle for Select {
    fn expression(&self, type_text: &str, name: &str) -> String {
        match type_text {
            "float" | "double" => format!("{name} * 1e0"),
            "year" | "decimal" | "tinyint" | "smallint" | "mediumint" | "int" | "bigint" => {
                format!("{name} + 0")
            }
            _ if type_text.starts_with("bit") => format!("{name} + 0"),
            _ => name.into(),
        }
    }

    fn canonical(&self, type_text: &str, selected: Vec<u8>) -> Vec<u8> {
        let text = || str::from_utf8(&selected).unwrap();
        match type_text {
            "float" | "double" => format!("{:?}", text().parse::<f64>().unwrap()).into(),
            "json" => canonical_json(text()).into(),
            _ => selected,
        }
    }

    fn printed(&self, column: &cdc_core::Column, value: Value<'_>) -> Option<Vec<u8>> {
        printed(column.data_type(), value)
    }
}
