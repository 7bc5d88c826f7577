use std::collections::BTreeMap;

use cdc_core::*;
use serde::{Deserialize, de::DeserializeOwned};

use crate::model::{batch_of, table};

fn field<T: DeserializeOwned>(value: Value<'_>) -> Result<T> {
    #[derive(Deserialize)]
    struct Wanted<T> {
        wanted: T,
    }
    let batch =
        batch_of(&table(&["skipped", "wanted"], vec![]), Op::Insert, &[Value::Absent, value]);
    Ok(batch.changes().next().unwrap().after_as::<Wanted<T>>()?.unwrap().wanted)
}

#[test]
fn an_absent_column_never_becomes_none() {
    let error = field::<Option<i32>>(Value::Absent).unwrap_err().to_string();
    assert!(error.contains("db.t: column wanted") && error.contains("Maybe"), "{error}");
    assert!(field::<serde_json::Value>(Value::Absent).is_err());

    let maybe = [Value::Absent, Value::Null, Value::Int(1)]
        .map(|value| field::<Maybe<Option<i32>>>(value).unwrap());
    assert_eq!(maybe, [Maybe::Absent, Maybe::Present(None), Maybe::Present(Some(1))]);
}

#[test]
fn values_convert_to_the_types_that_hold_them() {
    #[derive(Debug, PartialEq, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Size {
        Small,
    }
    let midnight = DateTime::from_unix_micros(0);
    assert_eq!(field::<u64>(Value::UInt(u64::MAX)).unwrap(), u64::MAX);
    assert!(field::<bool>(Value::Int(1)).unwrap());
    assert_eq!(field::<String>(Value::Decimal("1.50")).unwrap(), "1.50");
    assert_eq!(field::<f64>(Value::Decimal("1.50")).unwrap(), 1.5);
    assert_eq!(field::<u128>(Value::Decimal("99999999999999999999")).unwrap(), 10u128.pow(20) - 1);
    assert_eq!(field::<Size>(Value::Text("small")).unwrap(), Size::Small);
    assert_eq!(field::<Vec<u8>>(Value::Bytes(&[0, 255])).unwrap(), [0, 255]);
    assert_eq!(field::<String>(Value::Json("[1]")).unwrap(), "[1]");
    assert_eq!(
        field::<BTreeMap<String, i8>>(Value::Json(r#"{"a":1}"#)).unwrap(),
        [("a".into(), 1)].into()
    );
    assert_eq!(field::<String>(Value::DateTime(midnight)).unwrap(), "1970-01-01T00:00:00");
    assert_eq!(field::<String>(Value::Timestamp(midnight)).unwrap(), "1970-01-01T00:00:00Z");
    assert_eq!(
        field::<Vec<Option<f32>>>(Value::Array(Array::new(&[Value::Float32(0.5), Value::Null])))
            .unwrap(),
        [Some(0.5), None]
    );
}

#[test]
fn a_value_that_does_not_fit_is_an_error() {
    assert!(field::<i8>(Value::Int(128)).is_err());
    assert!(field::<bool>(Value::Int(2)).is_err());
    assert!(field::<i64>(Value::Decimal("1.50")).is_err());
    assert!(field::<i64>(Value::Null).is_err());
}

#[test]
fn text_and_bytes_can_be_borrowed_from_the_batch() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Borrowed<'a> {
        text: &'a str,
        bytes: &'a [u8],
    }
    let batch = batch_of(
        &table(&["text", "bytes"], vec![]),
        Op::Delete,
        &[Value::Text("a"), Value::Bytes(b"b")],
    );
    let change = batch.changes().next().unwrap();
    assert_eq!(change.before_as().unwrap(), Some(Borrowed { text: "a", bytes: b"b" }));
    assert_eq!(change.after_as::<Borrowed<'_>>().unwrap(), None);
}
