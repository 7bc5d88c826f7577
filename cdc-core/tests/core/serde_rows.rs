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

fn key<K: DeserializeOwned>(values: &[Value<'_>]) -> Result<K> {
    let table = table(&["a", "b"][..values.len()], (0..values.len()).collect());
    let batch = batch_of(&table, Op::Delete, values);
    match batch.changes().next().unwrap().typed::<K, ()>()? {
        TypedChange::Delete { key } => Ok(key),
        _ => panic!("it is a delete"),
    }
}

#[test]
fn a_key_converts_to_its_value_a_tuple_or_a_struct() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Id(u32);
    #[derive(Debug, PartialEq, Deserialize)]
    struct Pair {
        b: String,
        a: u8,
    }
    let id = uuid::Uuid::from_u128(0xff << 120 | 7);
    assert_eq!(key::<uuid::Uuid>(&[Value::Text(&id.to_string())]).unwrap(), id);
    assert_eq!(key::<uuid::Uuid>(&[Value::Bytes(id.as_bytes())]).unwrap(), id);
    assert_eq!(key::<[u8; 16]>(&[Value::Bytes(id.as_bytes())]).unwrap(), id.into_bytes());
    assert_eq!(key::<Id>(&[Value::Int(7)]).unwrap(), Id(7));
    assert_eq!(key::<(i8,)>(&[Value::Int(7)]).unwrap(), (7,));
    let day = Value::Date(Date::new(2024, 2, 29));
    assert_eq!(key::<time::Date>(&[day]).unwrap().to_string(), "2024-02-29");
    let both = [Value::Int(1), Value::Text("x")];
    assert_eq!(key::<(u8, String)>(&both).unwrap(), (1, "x".into()));
    assert_eq!(key::<Pair>(&both).unwrap(), Pair { a: 1, b: "x".into() });
    // Part of a key would take two rows for one.
    assert!(key::<u8>(&both).is_err() && key::<(u8,)>(&both).is_err());
}

#[test]
fn a_flattened_struct_skips_an_absent_column_and_never_takes_it_for_null() {
    #[derive(Debug, Deserialize)]
    struct Outer<T> {
        #[serde(flatten)]
        inner: T,
    }
    #[derive(Debug, Deserialize)]
    struct Small {
        n: i32,
    }
    #[derive(Debug, Deserialize)]
    struct Large<T> {
        #[serde(rename = "body")]
        _body: T,
    }
    #[derive(Debug, Deserialize)]
    struct Wrapped(#[expect(dead_code)] Option<String>);
    let batch =
        batch_of(&table(&["n", "body"], vec![]), Op::Update, &[Value::Int(1), Value::Absent]);
    let row = batch.changes().next().unwrap().after().unwrap();
    assert_eq!(row.deserialize::<Outer<Small>>().unwrap().inner.n, 1);
    assert!(row.deserialize::<Outer<Large<Option<String>>>>().is_err());
    assert!(row.deserialize::<Outer<Large<Wrapped>>>().is_err());
    assert!(row.deserialize::<Outer<BTreeMap<String, serde_json::Value>>>().is_err());
    assert_eq!(row.try_get::<u8>("n").unwrap(), 1);
    assert!(row.try_get::<Option<String>>("body").unwrap_err().to_string().contains("whole_rows"));
    assert!(row.try_get::<Option<u8>>("m").unwrap_err().to_string().contains("no column m"));
}

#[test]
fn a_document_converts_to_what_it_holds() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Seen {
        at: chrono::DateTime<chrono::Utc>,
    }
    let at = chrono::DateTime::UNIX_EPOCH;
    assert_eq!(field::<Option<Seen>>(Value::Json("null")).unwrap(), None);
    assert_eq!(field::<Option<String>>(Value::Json("null")).unwrap(), Some("null".into()));
    assert_eq!(
        field::<Option<Seen>>(Value::Json(r#"{"at":"1970-01-01T01:00:00+01:00"}"#)).unwrap(),
        Some(Seen { at })
    );
    assert_eq!(
        field::<chrono::DateTime<chrono::Utc>>(Value::Json(r#""1970-01-01T00:00:00Z""#)).unwrap(),
        at
    );
    assert_eq!(
        field::<Box<serde_json::value::RawValue>>(Value::Json("[1e999]")).unwrap().get(),
        "[1e999]"
    );
    assert!(
        field::<Option<Seen>>(Value::Json("{}")).unwrap_err().to_string().contains("missing field")
    );
}

#[test]
fn dates_and_times_convert_to_the_types_of_each_library() {
    let micros = 1_709_251_199_000_001;
    let at = DateTime::from_unix_micros(micros);
    let values =
        [Value::Date(at.date()), Value::Time(at.time()), Value::DateTime(at), Value::Timestamp(at)];
    let batch = batch_of(&table(&["a", "b", "c", "d"], vec![]), Op::Insert, &values);
    let row = batch.changes().next().unwrap().after().unwrap();

    let it = time::OffsetDateTime::from_unix_timestamp_nanos(i128::from(micros) * 1000).unwrap();
    let expected = (it.date(), it.time(), time::PrimitiveDateTime::new(it.date(), it.time()), it);
    assert_eq!(row.deserialize().ok(), Some(expected));
    let it = chrono::DateTime::from_timestamp_micros(micros).unwrap();
    assert_eq!(row.deserialize().ok(), Some((it.date_naive(), it.time(), it.naive_utc(), it)));
    let it = jiff::civil::date(2024, 2, 29).at(23, 59, 59, 1000);
    let expected = (it.date(), it.time(), it, jiff::Timestamp::from_microsecond(micros).unwrap());
    assert_eq!(row.deserialize().ok(), Some(expected));

    assert!(
        field::<std::time::SystemTime>(values[0]).is_err() && field::<Vec<i64>>(values[0]).is_err()
    );
    assert!(field::<time::Date>(Value::Date(Date::new(0, 0, 0))).is_err());
    assert!(field::<time::Time>(Value::Time(Time::from_micros(-1))).is_err());
    assert!(field::<time::OffsetDateTime>(Value::DateTime(at)).is_err());
    assert!(field::<time::PrimitiveDateTime>(Value::Date(at.date())).is_err());
    assert!(field::<time::Date>(Value::Timestamp(at)).is_err());
}

#[test]
fn a_set_converts_to_its_members() {
    #[derive(Debug, PartialEq, Deserialize)]
    enum Tag {
        New,
        Hot,
    }
    let column = Column::new("tags", DataType::Set(vec!["New".into(), "Hot".into()]), "set");
    let table = TableSchema::new("db", "t", vec![column], vec![]).unwrap();
    for (text, members) in [("New,Hot", vec![Tag::New, Tag::Hot]), ("", vec![])] {
        let batch = batch_of(&table, Op::Insert, &[Value::Text(text)]);
        let row = batch.changes().next().unwrap().after().unwrap();
        assert_eq!(row.try_get::<Vec<Tag>>("tags").unwrap(), members);
        assert_eq!(row.try_get::<&str>("tags").unwrap(), text);
    }
}

#[test]
fn long_keys_that_differ_at_the_end_have_different_exact_forms() {
    let (table, start) = (table(&["k"], vec![0]), "a".repeat(300));
    for end in ["1", "2"] {
        let batch = batch_of(&table, Op::Delete, &[Value::Text(&format!("{start}{end}"))]);
        let change = batch.changes().next().unwrap();
        assert_eq!(change.key().to_json().unwrap(), format!(r#"{{"k":"{start}{end}"}}"#));
        assert!(postcard::to_stdvec(&change).unwrap().len() > 600);
    }
}
