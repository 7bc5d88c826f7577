//! Every built-in type and an array of it, against the server's SELECT.

use cdc_core::{Array, DataType, Date, DateTime, Time, Value};
use cdc_testkit::{
    Postgres, Server,
    every_type::{self, POSTGRES_TYPES},
    round_trip::{self, Oracle, hex},
};
use fastrand::Rng;

use crate::capture::capture_of;

/// None of these may reach the source's own sessions.
const HOSTILE_DEFAULTS: &str = "DateStyle = 'German, DMY'; IntervalStyle = sql_standard; \
    TimeZone = 'Asia/Kathmandu'; bytea_output = escape; extra_float_digits = -15; \
    client_encoding = LATIN1; standard_conforming_strings = off; quote_all_identifiers = on";

struct Select;

impl Oracle for Select {
    fn expression(&self, type_text: &str, name: &str) -> String {
        let element = type_text.strip_suffix("[]").or((type_text == "list").then_some("int4"));
        if let Some(element) = element {
            let (alias, each) = (format!("{name}_"), self.expression(element, &format!("{name}_")));
            let elements = format!(
                "SELECT string_agg(CASE num_nulls({alias}) WHEN 1 THEN '?' ELSE concat('<', {each}, '>') END, '') \
                 FROM (SELECT unnest({name}) AS {alias}) elements"
            );
            return format!(
                "CASE num_nulls({name}) WHEN 0 THEN concat(array_dims({name}), ({elements})) END"
            );
        }
        match type_text {
            "float4" | "float8" => format!("encode({type_text}send({name}), 'hex')"),
            "point" => format!("encode(point_send({name}), 'hex')"),
            "bytea" => format!("encode({name}, 'hex')"),
            "money" => format!("{name}::numeric"),
            _ => name.into(),
        }
    }

    fn printed(&self, column: &cdc_core::Column, value: Value<'_>) -> Option<Vec<u8>> {
        (value != Value::Null).then(|| printed(column.data_type(), value).into())
    }
}

fn printed(data_type: &DataType, value: Value<'_>) -> String {
    let time = |time: Time, digits: u8| {
        assert_eq!(time.micros() % 10i64.pow(6 - u32::from(digits)), 0);
        let text = time.to_string();
        if text.contains('.') { text.trim_end_matches('0').into() } else { text }
    };
    let dated = |date: Date, rest: &str| {
        let (year, era) =
            if date.year() > 0 { (date.year(), "") } else { (1 - date.year(), " BC") };
        format!("{year:04}-{:02}-{:02}{rest}{era}", date.month(), date.day())
    };
    let date_time = |at: DateTime, digits, zone| {
        dated(at.date(), &format!(" {}{zone}", time(at.time(), digits)))
    };
    use DataType as T;
    match (data_type, value) {
        (T::Bool, Value::Bool(truth)) => if truth { "t" } else { "f" }.into(),
        (T::Int(_), Value::Int(number)) => number.to_string(),
        (T::UInt(_), Value::UInt(number)) => number.to_string(),
        (T::Bits(width), Value::UInt(bits)) => format!("{bits:0width$b}", width = (*width).into()),
        (T::Float32, Value::Float32(number)) => hex(&number.to_be_bytes()),
        (T::Float64, Value::Float64(number)) => hex(&number.to_be_bytes()),
        (T::Decimal(Some((_, scale))), Value::Decimal(text)) if text != "NaN" => {
            assert_eq!(
                text.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i16),
                0.max(*scale)
            );
            text.into()
        }
        (T::Enum(labels), Value::Text(text)) if labels.iter().any(|label| label == text) => {
            text.into()
        }
        (T::Decimal(_), Value::Decimal(text))
        | (T::Json, Value::Json(text))
        | (T::Text | T::Uuid | T::BitString | T::ZonedTime, Value::Text(text)) => text.into(),
        (T::Interval, Value::Text(text)) if text.starts_with('P') => text.into(),
        (T::Bytes, Value::Bytes(bytes)) => hex(bytes),
        (T::Point, Value::Bytes([0, 0, 0, 0, 1, 1, 0, 0, 0, coordinates @ ..])) => coordinates
            .as_chunks()
            .0
            .iter()
            .map(|it| hex(&u64::from_le_bytes(*it).to_be_bytes()))
            .collect(),
        (T::Date | T::DateTime(_) | T::Timestamp(_) | T::Interval, Value::Infinity) => {
            "infinity".into()
        }
        (T::Date | T::DateTime(_) | T::Timestamp(_) | T::Interval, Value::NegativeInfinity) => {
            "-infinity".into()
        }
        (T::Date, Value::Date(date)) => dated(date, ""),
        (T::Time(digits), Value::Time(value)) => time(value, *digits),
        (T::DateTime(digits), Value::DateTime(at)) => date_time(at, *digits, ""),
        (T::Timestamp(digits), Value::Timestamp(at)) => date_time(at, *digits, "+00"),
        (T::Array(element), Value::Array(array)) => {
            let (dimensions, elements) = flattened(element, array);
            dimensions + &elements
        }
        other => panic!("a value is not of its column's type: {other:?}"),
    }
}

fn flattened(element: &DataType, array: Array<'_>) -> (String, String) {
    let (mut inner, mut elements) = (String::new(), String::new());
    for value in array.iter() {
        elements += &match value {
            Value::Null => "?".into(),
            Value::Array(row) if !matches!(element, DataType::Array(_)) => {
                let row_elements;
                (inner, row_elements) = flattened(element, row);
                row_elements
            }
            _ => format!("<{}>", printed(element, value)),
        };
    }
    match (array.lower_bound(), array.iter().len() as i32) {
        (_, 0) => Default::default(),
        (first, count) => (format!("[{first}:{}]{inner}", first + count - 1), elements),
    }
}

async fn round_trip(major: u32) {
    let (server, random) = (Postgres::start(major, &[]), &mut Rng::with_seed(major.into()));
    let columns = every_type::of_postgres(major, random);
    let defaults =
        HOSTILE_DEFAULTS.split("; ").map(|it| format!("ALTER DATABASE every_type SET {it};"));
    let setup = format!(
        "{} SET TimeZone = UTC; SET IntervalStyle = iso_8601; {POSTGRES_TYPES}; {}; ALTER TABLE t REPLICA IDENTITY FULL",
        defaults.collect::<String>(),
        round_trip::create_table(&columns)
    );
    let (capture, mut session) = capture_of(&server, "every_type", &setup).await;
    // Types with no array are the server's own statistics and parse trees, and have no input.
    let untested = "SELECT typname FROM pg_type WHERE oid < 10000 AND typtype IN ('b', 'r', 'm') AND typarray <> 0 \
        AND typname <> 'gtsvector' AND oid NOT IN (SELECT atttypid FROM pg_attribute WHERE attrelid = 't'::regclass)";
    assert_eq!(session.texts(untested).await, [""; 0]);
    round_trip::run(&capture, &mut session, &columns, &Select, random).await;
}

#[tokio::test]
async fn every_type_decodes_to_what_select_gives_on_the_newest_version() {
    round_trip(Postgres::NEWEST).await;
}

#[tokio::test]
#[ignore = "`cargo test-all` runs it"]
async fn so_it_does_on_the_oldest() {
    round_trip(Postgres::OLDEST).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_with_an_order_serves_as_a_key() {
    let (server, random) = (Postgres::start(Postgres::usual(), &[]), &mut Rng::with_seed(1));
    let mut session = server.database("d").await;
    session.execute(POSTGRES_TYPES).await;
    // Otherwise the setup's DDL can have a table with a `regclass` read twice.
    let source = crate::capture::source(&server, "d").insert_only_tables(["*"]);
    let columns = every_type::of_postgres(Postgres::usual(), random);
    assert!(round_trip::as_keys(source, &mut session, Postgres::DIALECT, &columns).await > 50);
}
