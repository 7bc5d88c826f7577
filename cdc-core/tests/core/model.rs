use std::sync::Arc;

use cdc_core::{model::Place, *};

pub(crate) fn table(names: &[&str], key: Vec<usize>) -> Arc<TableSchema> {
    TableSchema::new(
        "db",
        "t",
        names.iter().map(|name| Column::new(*name, DataType::Text, "text")).collect(),
        key,
    )
    .unwrap()
}

fn begun() -> BatchBuilder {
    let mut builder = BatchBuilder::new();
    builder.begin("tx-1", DateTime::from_unix_micros(1), [("gtid", Value::Text("a:1"))]).unwrap();
    builder
}

fn add(
    builder: &mut BatchBuilder,
    table: &Arc<TableSchema>,
    op: Op,
    values: &[Value<'_>],
) -> Result<()> {
    builder.change(table, op, Place::new(u64::MAX), |row| {
        values.iter().for_each(|value| row.push(*value));
        Ok(())
    })
}

pub(crate) fn batch_of(table: &Arc<TableSchema>, op: Op, values: &[Value<'_>]) -> Batch {
    let mut builder = begun();
    add(&mut builder, table, op, values).unwrap();
    builder.finish()
}

#[test]
fn every_kind_of_value_comes_back_as_it_went_in() {
    let at = DateTime::new(Date::new(0, 0, 0), Time::from_micros(1));
    let inner = [Value::Text("é"), Value::Null];
    let outer = [Value::Array(Array::new(&inner)), Value::Array(Array::new(&[])), Value::Int(1)];
    let values = [
        Value::Absent,
        Value::Null,
        Value::Bool(true),
        Value::Int(i64::MIN),
        Value::UInt(u64::MAX),
        Value::Float32(f32::INFINITY),
        Value::Float64(1e-308),
        Value::Decimal("-0.10"),
        Value::Text("😀"),
        Value::Bytes(&[0, 255]),
        Value::Json("{}"),
        Value::Date(Date::new(-44, 3, 15)),
        Value::Time(Time::from_micros(-1)),
        Value::DateTime(at),
        Value::Timestamp(at),
        Value::Array(Array::new(&outer)),
    ];
    let batch = batch_of(&table(&["c"; 16], vec![]), Op::Read, &values);
    assert_eq!(
        batch.changes().next().unwrap().after().unwrap().values().collect::<Vec<_>>(),
        values
    );
    for value in values {
        assert_eq!(
            Column::new("c", DataType::Text, "text").with_default(value).default_value(),
            Some(value)
        );
    }
}

#[test]
fn keys_are_in_key_order_and_survive_absent_columns() {
    use Value::{Absent, Int};
    let table = table(&["a", "b", "c"], vec![1, 0]);
    let cases: [(Op, &[Value<'_>], &str); 6] = [
        (Op::Insert, &[Int(1), Int(2), Int(3)], "[Int(2), Int(1)] None"),
        (Op::Delete, &[Int(1), Int(2), Absent], "[Int(2), Int(1)] None"),
        (Op::Update, &[Int(1), Int(2), Int(3)], "[Int(2), Int(1)] None"),
        (Op::Update, &[Int(1), Int(2), Int(3), Int(1), Int(2), Int(4)], "[Int(2), Int(1)] None"),
        (Op::Update, &[Int(1), Int(2), Absent, Absent, Absent, Int(4)], "[Int(2), Int(1)] None"),
        (
            Op::Update,
            &[Int(1), Int(2), Absent, Int(9), Absent, Absent],
            "[Int(2), Int(9)] Some([Int(2), Int(1)])",
        ),
    ];
    for (op, values, expected) in cases {
        let batch = batch_of(&table, op, values);
        let change = batch.changes().next().unwrap();
        let old_key = change.old_key().map(|key| key.values().collect::<Vec<_>>());
        assert_eq!(
            format!("{:?} {old_key:?}", change.key().values().collect::<Vec<_>>()),
            expected
        );
    }
}

#[test]
fn a_transaction_spans_batches_and_copies_keep_everything() {
    let (table, mut builder) = (table(&["a"], vec![0]), begun());
    builder.finish();
    add(&mut builder, &table, Op::Update, &[Value::Text("old"), Value::Text("new")]).unwrap();
    builder.truncate(&table, Place::new(1)).unwrap();
    builder
        .schema_change(SchemaChange::drop(table.clone()).with_statement("DROP"), Place::new(2))
        .unwrap();
    builder.snapshot_start(&table, Place::new(3)).unwrap();
    builder.snapshot_end(&table, 9, Place::new(4)).unwrap();
    builder.commit().unwrap();
    let batch = builder.finish();

    batch.events().for_each(|event| builder.copy(event).unwrap());
    let copy = builder.finish();
    assert_eq!((format!("{copy:?}"), copy.events().len()), (format!("{batch:?}"), 6));
    let meta = copy.changes().next().unwrap().meta();
    assert_eq!(meta.id().to_string(), "tx-1-ffffffffffffffff");
    assert_eq!(meta.transaction().details().collect::<Vec<_>>(), [("gtid", Value::Text("a:1"))]);
}

#[test]
fn a_rollback_keeps_earlier_transactions() {
    let (table, mut builder) = (table(&["a"], vec![]), begun());
    add(&mut builder, &table, Op::Insert, &[Value::Int(1)]).unwrap();
    builder.commit().unwrap();
    builder.begin("tx-2", DateTime::from_unix_micros(2), []).unwrap();
    add(&mut builder, &table, Op::Insert, &[Value::Int(2)]).unwrap();
    builder.rollback();
    builder.rollback();
    let batch = builder.finish();
    assert_eq!((batch.change_count(), batch.events().len()), (1, 2));
}

#[test]
fn misuse_of_the_builder_is_an_error_and_adds_nothing() {
    let (table, mut builder) = (table(&["a", "b"], vec![]), begun());
    assert!(add(&mut builder, &table, Op::Insert, &[Value::Null; 4]).is_err());
    assert!(add(&mut builder, &table, Op::Update, &[Value::Null; 3]).is_err());
    assert!(builder.label("no change").is_err());
    builder.rollback();
    assert!(add(&mut builder, &table, Op::Insert, &[Value::Null; 2]).is_err());
    for id in ["", "a\"b", &"x".repeat(48)] {
        assert!(builder.begin(id, DateTime::from_unix_micros(0), []).is_err());
    }
    assert!(builder.finish().is_empty());
    assert!(TableSchema::new("db", "t", vec![], vec![0]).is_err());
}

#[test]
fn day_numbers_agree_with_counting_through_the_calendar() {
    let mut expected = Date::new(-400, 1, 1).unix_days().unwrap();
    for year in -400..=2400 {
        for (month, day) in (0..=13).flat_map(|month| (0..=32).map(move |day| (month, day))) {
            let date = Date::new(year, month, day);
            let Some(days) = date.unix_days() else { continue };
            assert_eq!(
                (days, DateTime::from_unix_micros(days * 86_400_000_000 + 5).date()),
                (expected, date)
            );
            expected += 1;
        }
    }
    let known = [(1970, 1, 1), (2024, 2, 29), (1000, 1, 1), (9999, 12, 31), (1900, 2, 29)];
    let days = known.map(|(year, month, day)| Date::new(year, month, day).unix_days());
    assert_eq!(days, [Some(0), Some(19_782), Some(-354_285), Some(2_932_896), None]);
}

#[test]
fn dates_and_times_print_as_iso_8601() {
    assert_eq!(DateTime::from_unix_micros(-1).to_string(), "1969-12-31T23:59:59.999999");
    assert_eq!(Time::from_micros(-3_020_398_500_000).to_string(), "-838:59:58.500");
    assert_eq!(Date::new(2024, 0, 10).to_string(), "2024-00-10");
    assert_eq!(Date::new(12_000, 1, 1).to_string(), "+12000-01-01");
    let extreme = DateTime::new(Date::new(i32::MIN, 255, 255), Time::from_micros(i64::MIN));
    assert_eq!(extreme.to_string(), "-2147483648-255-255T-2562047788:00:54.775808");
}

#[test]
fn renames_end_even_if_two_columns_want_one_name() {
    let rename = |from: &str, to: &str| SchemaStep::RenameColumn(from.into(), to.into());
    let swap = SchemaStep::renames([("a", "b"), ("b", "a")].into_iter());
    assert_eq!(swap, [rename("a", "a~"), rename("b", "a"), rename("a~", "b")]);
    assert!(SchemaStep::renames([("a", "b"), ("b", "b")].into_iter()).len() <= 4);
}
