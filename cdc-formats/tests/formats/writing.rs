use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};
use cdc_core::{model::Place, *};
use cdc_formats::{Debezium, Encoder, Native, write_lines};

pub(crate) fn table(name: &str, columns: &[(&str, DataType)], key: Vec<usize>) -> Arc<TableSchema> {
    let columns =
        columns.iter().map(|(name, data_type)| Column::new(*name, data_type.clone(), "type"));
    TableSchema::new("db", name, columns.collect(), key).unwrap()
}

fn encode(
    encoder: &mut impl Encoder,
    build: impl FnOnce(&mut BatchBuilder) -> Result<()>,
) -> Result<String> {
    let (mut builder, mut out) = (BatchBuilder::new(), Vec::new());
    builder.begin("tx", DateTime::from_unix_micros(1_798_210_800_000_000), [])?;
    build(&mut builder)?;
    builder.commit()?;
    write_lines(encoder, &builder.finish(), &mut out).map(|()| String::from_utf8(out).unwrap())
}

pub(crate) fn add(
    builder: &mut BatchBuilder,
    table: &Arc<TableSchema>,
    op: Op,
    values: &[Value<'_>],
) -> Result<()> {
    builder.change(table, op, Place::new(10), |row| {
        values.iter().for_each(|value| row.push(*value));
        Ok(())
    })
}

/// The JSON of one value.
fn field(mut encoder: impl Encoder, data_type: DataType, value: Value<'_>) -> Result<String> {
    let line = encode(&mut encoder, |builder| {
        add(
            builder,
            &table("t", &[("v", data_type), ("end", DataType::Text)], vec![]),
            Op::Insert,
            &[value, Value::Null],
        )
    })?;
    assert_eq!(line.lines().count(), 1);
    Ok(line.split_once("{\"v\":").unwrap().1.rsplit_once(",\"end\"").unwrap().0.into())
}

#[test]
fn native_messages_have_their_documented_shape() {
    let old = table("a\"b", &[("id", DataType::Int(32)), ("n\n", DataType::Int(32))], vec![0]);
    let column =
        Column::new("m", DataType::Int(32), "int").with_nullable(false).with_default(Value::Int(5));
    let new = TableSchema::new("db", "a\"b", vec![column], vec![]).unwrap();
    let lines = encode(&mut Native::new(), |builder| {
        add(
            builder,
            &old,
            Op::Update,
            &[Value::Int(4), Value::Absent, Value::Int(9), Value::Null],
        )?;
        builder.label("low")?;
        builder.truncate(&old, Place::new(1))?;
        let steps = vec![
            SchemaStep::DropColumn("id".into()),
            SchemaStep::RenameColumn("n\n".into(), "m".into()),
        ];
        builder.schema_change(
            SchemaChange::alter(old.clone(), new.clone(), steps).with_statement("ALTER"),
            Place::new(2),
        )?;
        add(builder, &new, Op::Delete, &[Value::Int(1)])?;
        builder.statement(
            &TableSchema::new("db", "", vec![], vec![])?,
            "DROP \"db\"",
            Place::new(3),
        )
    });
    let expected = [
        r#"{"op":"update","table":"db.a\"b","key":{"id":9},"before":{"id":4},"after":{"id":9,"n\n":null},"label":"low","id":"tx-a","version":"0""#,
        r#"{"op":"truncate","table":"db.a\"b","id":"tx-1","version":"1""#,
        concat!(
            r#"{"op":"schema","table":"db.a\"b","before":{"format":1,"table":"db.a\"b","namespace":"db","columns":[{"name":"id","type":"type","data_type":"i32","nullable":true},"#,
            r#"{"name":"n\n","type":"type","data_type":"i32","nullable":true}],"key":["id"]},"after":{"format":1,"table":"db.a\"b","namespace":"db","columns":[{"name":"m","type":"int","data_type":"i32","#,
            r#""nullable":false,"default":5}],"key":[]},"steps":[{"drop":"id"},{"rename":"n\n","to":"m"}],"unlogged_rows":false,"statement":"ALTER","id":"tx-2","version":"2""#
        ),
        r#"{"op":"delete","table":"db.a\"b","key":null,"before":{"m":1},"after":null,"id":"tx-a","version":"3""#,
        r#"{"op":"statement","namespace":"db","name":null,"statement":"DROP \"db\"","id":"tx-3","version":"4""#,
    ];
    assert_eq!(
        lines.unwrap(),
        expected
            .map(|line| format!("{line},\"committed_at\":\"2026-12-25T15:00:00Z\"}}\n"))
            .concat()
    );
}

#[test]
fn native_values_lose_nothing() {
    let nested = [Value::Array(Array::new(&[])), Value::Null, Value::Bool(false)];
    let cases = [
        (Value::UInt(u64::MAX), "18446744073709551615"),
        (Value::Float32(1.1), "1.1"),
        (Value::Float64(-0.0), "-0.0"),
        (Value::Float64(f64::NAN), r#""NaN""#),
        (Value::Float32(f32::NEG_INFINITY), r#""-Infinity""#),
        (Value::Decimal("-1.50"), r#""-1.50""#),
        (Value::Bytes(&[0, 255]), r#""AP8=""#),
        (Value::Json("{\"a\":\r\n[1.50]}"), r#"{"a":[1.50]}"#),
        (Value::Date(Date::new(0, 0, 0)), r#""0000-00-00""#),
        (Value::Time(Time::from_micros(-1)), r#""-00:00:00.000001""#),
        (Value::Array(Array::new(&nested)), "[[],null,false]"),
    ];
    for (value, expected) in cases {
        assert_eq!(field(Native::new(), DataType::Text, value).unwrap(), expected);
    }
}

#[test]
fn any_text_reads_back_as_it_was() {
    let (mut random, alphabet) = (
        fastrand::Rng::with_seed(1),
        "aaaa\"\\\n\0\u{1f}\u{7f}é世😀\u{2028}".chars().collect::<Vec<_>>(),
    );
    for length in (0..200).chain([16_384, 40_000]) {
        let text: String = (0..length).map(|_| *random.choice(&alphabet).unwrap()).collect();
        let json = field(Native::new(), DataType::Text, Value::Text(&text)).unwrap();
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }
}

#[test]
fn a_debezium_decimal_is_the_shortest_twos_complement_of_its_digits() {
    let mut random = fastrand::Rng::with_seed(1);
    let edges = (0..126).flat_map(|bit| [1 << bit, (1 << bit) - 1, -(1 << bit), -(1 << bit) - 1]);
    for number in edges.chain((0..2000).map(|_| random.i128(..) >> random.u32(1..128))) {
        let digits = format!(
            "{}{}.{:02}",
            if number < 0 { "-" } else { "" },
            number.abs() / 100,
            number.abs() % 100
        );
        let bits = 129 - if number < 0 { number.leading_ones() } else { number.leading_zeros() };
        let expected = STANDARD.encode(&number.to_be_bytes()[16 - bits.div_ceil(8) as usize..]);
        assert_eq!(
            field(Debezium::new(), DataType::Decimal(Some((40, 2))), Value::Decimal(&digits))
                .unwrap(),
            format!("\"{expected}\"")
        );
    }
}

#[test]
fn what_debeziums_format_cannot_hold_is_an_error_that_names_the_column() {
    for (data_type, value) in [
        (DataType::Decimal(None), Value::Decimal("1e5")),
        (DataType::Interval, Value::Text("P1é")),
        (DataType::Point, Value::Bytes(&[0; 12])),
    ] {
        let error = field(Debezium::new(), data_type, value).unwrap_err();
        assert!(error.to_string().starts_with("db.t.v: "), "{error}");
    }
}

/// What the recordings of Debezium do not have.
#[test]
fn debezium_values_at_the_edges_of_postgres_types() {
    let cases = [
        (DataType::Decimal(Some((5, -3))), Value::Decimal("-12000"), r#""9A==""#),
        (DataType::Decimal(Some((5, -3))), Value::Decimal("0"), r#""AA==""#),
        (DataType::Decimal(None), Value::Decimal("100.00"), r#"{"scale":0,"value":"ZA=="}"#),
        (DataType::Decimal(None), Value::Decimal("Infinity"), r#""+Infinity""#),
        (DataType::Date, Value::NegativeInfinity, "-2147483648"),
        (DataType::Interval, Value::Text("PT0S"), "0"),
        (DataType::Interval, Value::Text("P1DT-1M-0.5S"), "86339500000"),
        (DataType::ZonedTime, Value::Text("24:00:00-01:02:03"), r#""01:02:03Z""#),
        (DataType::BitString, Value::Text("000100000001"), r#""AQE=""#),
    ];
    for (data_type, value, expected) in cases {
        assert_eq!(field(Debezium::new(), data_type, value).unwrap(), expected, "{value:?}");
    }
}
