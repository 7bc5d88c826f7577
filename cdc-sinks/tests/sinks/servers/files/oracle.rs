//! Compares what the source and Spark each give for every value.

use cdc_testkit::{Answer, Dialect, Mirror, Spark, every_type::canonical_json};
use serde_json::Value;

/// Whether the files are Hive's text, which cannot tell two kinds of array from others.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Text {
    Whole,
    OfHive,
}

struct Column {
    name: String,
    /// Of the elements, if it is an array. So is the merged type.
    source_type: String,
    merged_type: String,
    is_array: bool,
}

pub(super) async fn assert_equal(source: &mut Mirror, text: Text) {
    let database = source.name.clone();
    let sql = "SELECT table_name FROM information_schema.tables WHERE table_schema =";
    for table in source.session.texts(&format!("{sql} '{database}'")).await {
        assert_table(source, &table, &format!("{database}.{table}"), text).await;
    }
}

pub(super) async fn assert_table(source: &mut Mirror, table: &str, merged: &str, text: Text) {
    let answer = Spark::shared().query(&format!("SELECT * FROM {merged}")).await;
    let (columns, dialect) = (columns(source, table, &answer).await, source.dialect);
    let expressions: Vec<_> = columns.iter().map(|it| expression(it, dialect)).collect();
    let sql = format!("SELECT {} FROM {}.{table}", expressions.join(", "), source.name);
    let mut theirs: Vec<Vec<_>> = Vec::new();
    for row in source.session.rows(&sql).await {
        let cells = row.into_iter().zip(&columns);
        theirs.push(cells.map(|(it, column)| expected(it, column, dialect, text).into()).collect());
    }
    let mut ours: Vec<Vec<_>> = (answer.rows.iter())
        .map(|row| row.iter().zip(&columns).map(|(it, column)| canonical(it, column)).collect())
        .collect();
    let id = columns.iter().position(|column| column.name == "id").unwrap_or(0);
    for rows in [&mut theirs, &mut ours] {
        rows.sort_by_cached_key(|row| (row[id].to_string(), Value::from(&row[..]).to_string()));
    }
    let counts = format!("{merged} has {} rows for the source's {}", ours.len(), theirs.len());
    for (theirs, ours) in theirs.iter().zip(&ours) {
        for at in [id].into_iter().chain(0..columns.len()) {
            let Column { name, source_type, merged_type, .. } = &columns[at];
            assert!(
                theirs[at] == ours[at],
                "{counts}; at {}, {name} is the {source_type} {:.300} and the {merged_type} {:.300}",
                theirs[id],
                theirs[at].to_string(),
                ours[at].to_string()
            );
        }
    }
    assert_eq!(theirs.len(), ours.len(), "{counts}");
}

async fn columns(source: &mut Mirror, table: &str, answer: &Answer) -> Vec<Column> {
    let sql = format!(
        "SELECT concat(column_name, ' ', {}) FROM information_schema.columns \
         WHERE table_schema = '{}' AND table_name = '{table}' ORDER BY ordinal_position",
        source.either("data_type", "udt_name"),
        source.name
    );
    let theirs = source.session.texts(&sql).await;
    let theirs: Vec<_> = theirs.iter().map(|line| line.split_once(' ').unwrap()).collect();
    let names = answer.columns.iter().map(|(name, _)| name);
    assert!(names.eq(theirs.iter().map(|it| it.0)), "{table}: {theirs:?}, {:?}", answer.columns);
    let column = |((name, kind), (_, merged)): (&(&str, &str), &(String, String))| Column {
        name: name.to_string(),
        source_type: kind.trim_start_matches('_').into(),
        merged_type: merged.trim_start_matches("array<").trim_end_matches('>').into(),
        is_array: merged.starts_with("array"),
    };
    theirs.iter().zip(&answer.columns).map(column).collect()
}

/// An array is `hex,N,hex,`, or NULL if it has more dimensions or does not start at 1.
fn expression(column: &Column, dialect: Dialect) -> String {
    let value = |name: &str| match (dialect, &*column.source_type) {
        (Dialect::MySql, "float" | "double") => format!("{name} * 1e0"),
        (Dialect::MySql, "bit" | "year") => format!("{name} + 0"),
        (Dialect::Postgres, "money") => format!("{name}::numeric"),
        (Dialect::Postgres, "point") => format!("point_send({name})"),
        _ => name.into(),
    };
    let name = &column.name;
    match column.is_array && dialect == Dialect::Postgres {
        false => value(name),
        true => format!(
            "CASE WHEN cardinality({name}) = 0 THEN '' \
             WHEN array_ndims({name}) = 1 AND array_lower({name}, 1) = 1 THEN \
             (SELECT string_agg(CASE num_nulls(e) WHEN 1 THEN 'N' \
             ELSE encode(convert_to(concat({}), 'UTF8'), 'hex') END || ',', '') \
             FROM (SELECT unnest({name}) AS e) elements) END",
            value("e")
        ),
    }
}

/// What the guide says that a value becomes. One that does not fit has no answer.
fn expected(
    printed: Option<Vec<u8>>,
    column: &Column,
    dialect: Dialect,
    text: Text,
) -> Option<Value> {
    let printed = printed?;
    if !column.is_array {
        return Some(canonical(&scalar(printed, column, dialect)?.into(), column));
    }
    let elements: Vec<Value> = match dialect {
        Dialect::MySql => printed
            .as_chunks()
            .0
            .iter()
            .map(|it| f32::from_le_bytes(*it).to_string().into())
            .collect(),
        Dialect::Postgres => {
            let element = |digits| match digits {
                "N" => Some(Value::Null),
                _ => scalar(hex::decode(digits).unwrap(), column, dialect).map(Value::from),
            };
            str::from_utf8(&printed)
                .unwrap()
                .split_terminator(',')
                .map(element)
                .collect::<Option<_>>()?
        }
    };
    let is_blank = matches!(&elements[..], [only] if only.is_null() || only == "");
    (!is_blank || text == Text::Whole).then(|| canonical(&elements.into(), column))
}

fn scalar(printed: Vec<u8>, column: &Column, dialect: Dialect) -> Option<String> {
    if dialect == Dialect::MySql && column.merged_type == "binary" {
        return Some(hex::encode(printed));
    }
    let text = String::from_utf8(printed).unwrap();
    Some(match (dialect, &*column.source_type) {
        (Dialect::Postgres, "bool") => (text == "t").to_string(),
        (Dialect::Postgres, "bytea") => text[2..].into(),
        (Dialect::Postgres, "bit") if column.merged_type != "string" => {
            u64::from_str_radix(&text, 2).unwrap().to_string()
        }
        (Dialect::Postgres, "point") => {
            let both = hex::decode(&text[2..]).unwrap();
            let both: Vec<_> = both.chunks(8).flat_map(|it| it.iter().rev().copied()).collect();
            format!("000000000101000000{}", hex::encode(both))
        }
        _ if column.merged_type.starts_with("decimal") && text == "NaN" => return None,
        (_, "date" | "datetime" | "timestamp" | "timestamptz") => {
            let date: jiff::civil::Date = text.split(' ').next()?.parse().ok()?;
            (date.year() > 0 && !text.ends_with("BC")).then(|| text.replace("+00", ""))?
        }
        _ => text,
    })
}

/// With one spelling for each number.
fn canonical(value: &Value, column: &Column) -> Value {
    let text = match value {
        Value::String(text) => text,
        Value::Array(elements) => return elements.iter().map(|it| canonical(it, column)).collect(),
        _ => return value.clone(),
    };
    let is_padded = ["time", "datetime"].iter().any(|it| column.source_type.starts_with(it))
        || column.merged_type.starts_with("decimal");
    match (&*column.merged_type, &*column.source_type) {
        ("float", kind) => {
            let (wide, narrow) = (text.parse::<f64>().unwrap(), text.parse::<f32>().unwrap());
            let is_widened = kind == "float" && f64::from(wide as f32) == wide;
            format!("{:?}", if is_widened { wide as f32 } else { narrow })
        }
        ("double", _) => format!("{:?}", text.parse::<f64>().unwrap()),
        (_, "json") => canonical_json(text),
        (_, kind) if is_padded && kind != "timetz" && text.contains('.') => {
            text.trim_end_matches('0').trim_end_matches('.').into()
        }
        _ => text.clone(),
    }
    .into()
}
