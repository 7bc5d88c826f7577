//! A table of every type, with boundary and seeded random values, against the server's SELECT.

use cdc_core::{Batch, Op, Row, Source, Value};
use fastrand::Rng;

use crate::{Capture, Dialect, Session};

const ROWS: usize = 150;
/// The first rows hold the boundaries, and so no NULL.
const BOUNDARY_ROWS: usize = 12;

/// A column's type, and SQL for each row's value.
pub type Column = (String, Vec<String>);

/// Makes what the source delivers and what the server selects comparable.
pub trait Oracle {
    /// What to select for the column `name`.
    fn expression(&self, type_text: &str, name: &str) -> String;

    /// What was selected, in the form to compare.
    fn canonical(&self, _type_text: &str, selected: Vec<u8>) -> Vec<u8> {
        selected
    }

    /// A value in that form. It panics if the value is not of its column's type.
    fn printed(&self, column: &cdc_core::Column, value: Value<'_>) -> Option<Vec<u8>>;
}

/// A column that has `boundaries` and then random values.
pub fn column(
    type_text: impl Into<String>,
    boundaries: &[&str],
    random: impl FnMut() -> String,
) -> Column {
    assert!(boundaries.len() <= BOUNDARY_ROWS);
    let boundaries = boundaries.iter().map(|value| value.to_string());
    (type_text.into(), boundaries.chain(std::iter::repeat_with(random)).take(ROWS).collect())
}

/// So many random digits.
pub fn digits(random: &mut Rng, count: usize) -> String {
    (0..count).map(|_| random.digit(10)).collect()
}

/// A random `2024-02-28`.
pub fn date(random: &mut Rng, years: std::ops::RangeInclusive<u32>) -> String {
    format!("{:04}-{:02}-{:02}", random.u32(years), random.u8(1..=12), random.u8(1..=28))
}

/// A random `12:34:56.7890`.
pub fn clock(random: &mut Rng, hours: u32, precision: usize) -> String {
    let (hour, minute, second) = (random.u32(..hours), random.u8(..60), random.u8(..60));
    format!("{hour:02}:{minute:02}:{second:02}.{}0", digits(random, precision))
}

/// Two digits for each byte.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The statement that creates the table `t`.
pub fn create_table(columns: &[Column]) -> String {
    let definition =
        |(index, (type_text, _)): (usize, &Column)| format!("c{index} {type_text} NULL, ");
    format!(
        "CREATE TABLE t ({} id int PRIMARY KEY)",
        columns.iter().enumerate().map(definition).collect::<String>()
    )
}

/// The statements that fill it.
pub fn insert_rows(columns: &[Column], random: &mut Rng) -> String {
    let rows = (0..ROWS).map(|id| {
        let mut is_null = || id + 1 == ROWS || (id >= BOUNDARY_ROWS && random.u8(..8) == 0);
        let values = columns.iter().map(|(_, values)| if is_null() { "NULL" } else { &values[id] });
        format!("INSERT INTO t VALUES ({}, {id});", values.collect::<Vec<_>>().join(","))
    });
    rows.collect()
}

/// Inserts, updates and deletes every row of `t`, and compares each image with what was selected.
/// A snapshot must give the very values that the log does.
pub async fn run(
    capture: &Capture<impl Source + Clone>,
    session: &mut Session,
    columns: &[Column],
    oracle: &impl Oracle,
    random: &mut Rng,
) {
    session.execute(&insert_rows(columns, random)).await;
    let inserted = selected(session, columns, oracle).await;
    let snapshot = Capture::with_snapshots("snapshot", capture.source.clone());
    let read = snapshot.batches().await;
    snapshot.builder().remove().await.unwrap();
    let for_each = |statement: &str, first: usize| -> String {
        (first..first + ROWS).map(|id| format!("{statement} WHERE id = {id};")).collect()
    };
    session.execute(&for_each("UPDATE t SET id = id + 1000", 0)).await;
    let updated = selected(session, columns, oracle).await;
    session.execute(&for_each("DELETE FROM t", 1000)).await;

    let batches = capture.batches().await;
    let changes = || batches.iter().flat_map(|batch| batch.changes());
    let expected = [inserted, updated].concat();
    assert_eq!(expected.len(), 2 * ROWS);
    assert_same(changes().filter_map(|change| change.after()).collect(), &expected, oracle);
    assert_same(changes().filter_map(|change| change.before()).collect(), &expected, oracle);

    let mut read: Vec<_> =
        read.iter().flat_map(Batch::changes).map(|it| it.after().unwrap()).collect();
    read.sort_by_key(|row| number(*row, "id"));
    assert_eq!(read.len(), ROWS);
    for (read, logged) in read.iter().zip(changes().filter_map(|change| change.after())) {
        for ((column, read), logged) in read.iter().zip(logged.values()) {
            assert_eq!(format!("{read:?}"), format!("{logged:?}"), "{}", column.source_type());
        }
    }
}

fn number(row: Row<'_>, column: &str) -> i64 {
    let Some(Value::Int(number)) = row.get(column) else { panic!("{row:?} has no {column}") };
    number
}

/// Makes each type that the server allows the start of a key, and returns how many it allows.
///
/// A snapshot of a few rows at a time must give each row once. So must the reading again that
/// follows when they all move to new keys, with a column left out of the log.
pub async fn as_keys(
    source: impl Source + Clone,
    session: &mut Session,
    dialect: Dialect,
    columns: &[Column],
) -> usize {
    let mut tables = Vec::new();
    for (index, (type_text, values)) in columns.iter().enumerate() {
        let table = format!("k{index}");
        let create = format!(
            "CREATE TABLE {table} (k {type_text}, part int, id int, big text, PRIMARY KEY (k, part))"
        );
        // Postgres accepts a key on an array of a type with no order, and then no second row.
        if session.try_execute(format!("{create}; SELECT 1 FROM {table} ORDER BY k")).await.is_err()
        {
            continue;
        }
        if dialect == Dialect::Postgres {
            session.execute(&format!("ALTER TABLE {table} ALTER big SET STORAGE EXTERNAL")).await;
        }
        for (id, value) in values[..BOUNDARY_ROWS + 3].iter().chain(&values[..3]).enumerate() {
            let part = id / (BOUNDARY_ROWS + 3);
            let insert =
                format!("INSERT INTO {table} VALUES ({value}, {part}, {id}, REPEAT('x', 3000))");
            let _equal_or_too_long = session.try_execute(insert).await;
        }
        tables.push((table, type_text));
    }
    let capture = Capture::with_snapshots("keys", source);
    for has_moved in [false, true] {
        for (table, _) in tables.iter().filter(|_| has_moved) {
            session.execute(&format!("UPDATE {table} SET part = part + 2")).await;
        }
        let batches = capture.batches().await;
        for (table, type_text) in &tables {
            let reads = batches.iter().flat_map(Batch::changes).filter(|it| it.op() == Op::Read);
            let reads = reads.filter(|read| read.meta().schema().name() == table);
            let mut ids: Vec<_> = reads.map(|read| number(read.after().unwrap(), "id")).collect();
            ids.sort();
            let expected = session.texts(&format!("SELECT id FROM {table} ORDER BY id")).await;
            let ids: Vec<_> = ids.iter().map(i64::to_string).collect();
            assert_eq!(ids, expected, "{type_text}, moved: {has_moved}");
        }
    }
    tables.len()
}

async fn selected(
    session: &mut Session,
    columns: &[Column],
    oracle: &impl Oracle,
) -> Vec<Vec<Option<Vec<u8>>>> {
    let expression = |(index, (type_text, _)): (usize, &Column)| {
        oracle.expression(type_text, &format!("c{index}"))
    };
    let expressions: Vec<_> = columns.iter().enumerate().map(expression).collect();
    let mut rows =
        session.rows(&format!("SELECT {}, id FROM t ORDER BY id", expressions.join(","))).await;
    for (field, (type_text, _)) in rows.iter_mut().flat_map(|row| row.iter_mut().zip(columns)) {
        *field = field.take().map(|selected| oracle.canonical(type_text, selected));
    }
    rows
}

fn assert_same(decoded: Vec<Row<'_>>, selected: &[Vec<Option<Vec<u8>>>], oracle: &impl Oracle) {
    assert_eq!(decoded.len(), selected.len());
    let shown =
        |bytes: &Option<Vec<u8>>| bytes.as_ref().map(|bytes| bytes.escape_ascii().to_string());
    for (decoded, selected) in decoded.iter().zip(selected) {
        assert_eq!(decoded.iter().len(), selected.len());
        for ((column, value), selected) in decoded.iter().zip(selected) {
            let (ours, type_text) = (oracle.printed(column, value), column.source_type());
            assert!(
                ours == *selected,
                "{type_text}:\n  ours {:?}\nserver {:?}",
                shown(&ours),
                shown(selected)
            );
        }
    }
}
