//! Compares what the source and ClickHouse each print for every value.

use std::ops::RangeInclusive;

use crate::{ClickHouse, Dialect, Session, every_type::canonical_json};

/// An array's elements, or else one value.
type Cell = Vec<Option<Vec<u8>>>;

struct Column {
    name: String,
    mirror_name: String,
    /// Of the elements, if it is an array. So is the mirror's.
    source_type: String,
    is_array: bool,
    mirror_type: String,
    /// Those of the dates that it can hold.
    years: RangeInclusive<i16>,
}

/// The first difference in a database's tables, their columns or their rows.
pub(super) async fn difference(
    session: &mut Session,
    dialect: Dialect,
    clickhouse: &ClickHouse,
    database: &str,
) -> Result<(), String> {
    let mut sql = format!(
        "SELECT table_name FROM information_schema.tables WHERE table_schema = '{database}'"
    );
    if dialect == Dialect::Postgres {
        sql += " AND format('%I.%I', table_schema, table_name)::regclass NOT IN (SELECT oid FROM pg_class WHERE relispartition)";
    }
    let mut tables = session.texts(&sql).await;
    let sql = format!("SELECT hex(name) FROM system.tables WHERE database = '{database}'");
    let mut mirrored: Vec<_> = lines(clickhouse, &sql).await?.iter().map(|it| unhex(it)).collect();
    tables.sort();
    mirrored.sort();
    if tables != mirrored {
        return Err(format!("the source has {tables:?}, and the mirror {mirrored:?}"));
    }
    for table in &tables {
        let columns = columns(session, dialect, clickhouse, (database, table)).await?;
        let theirs = source_rows(session, dialect, (database, table), &columns).await;
        let ours = mirror_rows(clickhouse, (database, table), &columns).await?;
        compare(theirs, ours, &columns).map_err(|difference| format!("{table}: {difference}"))?;
    }
    Ok(())
}

fn compare(
    mut theirs: Vec<Vec<Cell>>,
    mut ours: Vec<Vec<Cell>>,
    columns: &[Column],
) -> Result<(), String> {
    let id = columns.iter().position(|column| column.name == "id").unwrap_or(0);
    for rows in [&mut theirs, &mut ours] {
        rows.sort_by(|a, b| (&a[id], a).cmp(&(&b[id], b)));
    }
    let shown = |cell: &Cell| {
        let each = cell.iter().map(|value| value.as_ref().map(|it| it.escape_ascii().to_string()));
        format!("{:.300}", format!("{:?}", each.collect::<Vec<_>>()))
    };
    let counts = format!("{} rows for the source's {}", ours.len(), theirs.len());
    for (theirs, ours) in theirs.iter().zip(&ours) {
        let mut order = [id].into_iter().chain(0..columns.len());
        if let Some(at) = order.find(|at| theirs[*at] != ours[*at]) {
            let Column { name, source_type, mirror_type, .. } = &columns[at];
            return Err(format!(
                "{counts}; at {}, {name} is the {source_type} {} and the {mirror_type} {}",
                shown(&theirs[id]),
                shown(&theirs[at]),
                shown(&ours[at])
            ));
        }
    }
    if theirs.len() == ours.len() { Ok(()) } else { Err(counts) }
}

async fn lines(clickhouse: &ClickHouse, sql: &str) -> Result<Vec<String>, String> {
    let answer = String::from_utf8(clickhouse.try_query(sql).await?).unwrap();
    Ok(answer.lines().map(String::from).collect())
}

fn unhex(digits: &str) -> String {
    String::from_utf8(hex::decode(digits).unwrap()).unwrap()
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

async fn columns(
    session: &mut Session,
    dialect: Dialect,
    clickhouse: &ClickHouse,
    (database, table): (&str, &str),
) -> Result<Vec<Column>, String> {
    let (type_name, name) = match dialect {
        Dialect::MySql => ("data_type", "HEX(table_name)"),
        Dialect::Postgres => ("udt_name", "upper(encode(convert_to(table_name, 'UTF8'), 'hex'))"),
    };
    let table = hex::encode_upper(table);
    let sql = format!(
        "SELECT column_name, {type_name} FROM information_schema.columns \
         WHERE table_schema = '{database}' AND {name} = '{table}' ORDER BY ordinal_position"
    );
    let text = |cell: &Option<Vec<u8>>| String::from_utf8(cell.clone().unwrap()).unwrap();
    let theirs = session.rows(&sql).await;
    let sql = format!(
        "SELECT hex(name), type FROM system.columns WHERE database = '{database}' \
         AND table = unhex('{table}') AND name NOT IN ('_cdc_hash', '_cdc_record') ORDER BY position FORMAT TSVRaw"
    );
    let ours = lines(clickhouse, &sql).await?;
    let ours = ours.iter().map(|line| line.split_once('\t').unwrap());
    let mut ours: Vec<_> = ours.map(|(name, kind)| (unhex(name), kind)).collect();
    let names: Vec<_> = theirs.iter().map(|row| text(&row[0])).collect();
    let mirrored =
        |name: &String| if clickhouse.is_lts() { name.replace('.', "_") } else { name.clone() };
    let names: Vec<_> = names.iter().map(mirrored).collect();
    let is_own = |name: &str| {
        ["id", "version", "is_deleted"].contains(&name.trim_start_matches('_'))
            || name.starts_with("_cdc_unfit_")
    };
    ours.retain(|(name, _)| names.contains(name) || !is_own(name));
    if !ours.iter().map(|(name, _)| name).eq(&names) {
        return Err(format!("the source has {names:?}, and the mirror {ours:?}"));
    }
    let column = |(row, (name, kind)): (&Vec<_>, (String, &str))| Column {
        name: text(&row[0]),
        mirror_name: name,
        source_type: text(&row[1]).trim_start_matches('_').into(),
        years: if clickhouse.is_lts() { 1900..=2299 } else { 0..=9999 },
        is_array: kind.starts_with("Array"),
        mirror_type: kind
            .replace("Array(", "")
            .replace("LowCardinality(", "")
            .replace("Nullable(", ""),
    };
    Ok(theirs.iter().zip(ours).map(column).collect())
}

/// From `hex,N,hex,`.
fn elements(list: &[u8]) -> Cell {
    let each = str::from_utf8(list).unwrap().split_terminator(',');
    each.map(|digits| (digits != "N").then(|| hex::decode(digits).unwrap())).collect()
}

async fn source_rows(
    session: &mut Session,
    dialect: Dialect,
    (database, table): (&str, &str),
    columns: &[Column],
) -> Vec<Vec<Cell>> {
    let expression = |column: &Column| {
        let value = |name: &str| match (dialect, &*column.source_type) {
            (Dialect::MySql, "float" | "double") => format!("{name} * 1e0"),
            (Dialect::MySql, "bit" | "year") => format!("{name} + 0"),
            (Dialect::Postgres, "money") => format!("{name}::numeric"),
            (Dialect::Postgres, "point") => format!("point_send({name})"),
            _ => name.into(),
        };
        let name = quoted(&column.name);
        match column.is_array && dialect == Dialect::Postgres {
            false => value(&name),
            true => format!(
                "(SELECT string_agg(CASE num_nulls(e) WHEN 1 THEN 'N' \
                 ELSE encode(convert_to(concat({}), 'UTF8'), 'hex') END || ',', '') \
                 FROM (SELECT unnest({name}) AS e) elements)",
                value("e")
            ),
        }
    };
    let cell = |(printed, column): (Option<Vec<u8>>, &Column)| {
        let values = match (column.is_array, dialect) {
            (false, _) => vec![printed],
            (true, Dialect::Postgres) => elements(&printed.unwrap_or_default()),
            (true, Dialect::MySql) => {
                let float = |bytes: &[u8; 4]| Some(f32::from_le_bytes(*bytes).to_string().into());
                printed.unwrap_or_default().as_chunks().0.iter().map(float).collect()
            }
        };
        let each = values.into_iter().map(|value| as_mirrored(value?, dialect, column));
        each.map(|value| Some(canonical(value?, column))).collect()
    };
    let expressions: Vec<_> = columns.iter().map(expression).collect();
    let sql = format!("SELECT {} FROM {database}.{}", expressions.join(", "), quoted(table));
    let rows = session.rows(&sql).await.into_iter();
    rows.map(|row| row.into_iter().zip(columns).map(cell).collect()).collect()
}

async fn mirror_rows(
    clickhouse: &ClickHouse,
    (database, table): (&str, &str),
    columns: &[Column],
) -> Result<Vec<Vec<Cell>>, String> {
    let quoted = |name: &str| quoted(&name.replace('\\', "\\\\"));
    let value = |name: &str| format!("ifNull(hex(toString({name})), 'N') || ','");
    let expression = |column: &Column| match column.is_array {
        true => {
            format!(
                "arrayStringConcat(arrayMap(e -> {}, {}))",
                value("e"),
                quoted(&column.mirror_name)
            )
        }
        false => value(&quoted(&column.mirror_name)),
    };
    let cell = |(list, column): (&str, &Column)| {
        elements(list.as_bytes()).into_iter().map(|value| Some(canonical(value?, column))).collect()
    };
    let expressions: Vec<_> = columns.iter().map(expression).collect();
    let sql = format!("SELECT {} FROM {database}.{} FINAL", expressions.join(", "), quoted(table));
    let rows = lines(clickhouse, &sql).await?;
    Ok(rows.iter().map(|row| row.split('\t').zip(columns).map(cell).collect()).collect())
}

/// What the guide says that a value becomes. One that does not fit is NULL.
fn as_mirrored(printed: Vec<u8>, dialect: Dialect, column: &Column) -> Option<Vec<u8>> {
    let Ok(text) = str::from_utf8(&printed) else { return Some(printed) };
    let mirror_type = &column.mirror_type;
    Some(match (dialect, &*column.source_type) {
        (Dialect::Postgres, "bool") => (text == "t").to_string().into(),
        (Dialect::Postgres, "bytea") => hex::decode(&text[2..]).unwrap(),
        (Dialect::Postgres, "bit") if mirror_type != "String" && mirror_type.contains("Int") => {
            u64::from_str_radix(text, 2).unwrap().to_string().into()
        }
        (Dialect::Postgres, "point") => {
            let both = hex::decode(&text[2..]).unwrap();
            let both = both.chunks(8).flat_map(|coordinate| coordinate.iter().rev());
            [0, 0, 0, 0, 1, 1, 0, 0, 0].iter().chain(both).copied().collect()
        }
        _ if mirror_type.starts_with("Decimal") && text == "NaN" => return None,
        _ if mirror_type.starts_with("Decimal(76, 30)") => {
            let (whole, fraction) = text
                .trim_start_matches('-')
                .split_once('.')
                .unwrap_or((text.trim_start_matches('-'), ""));
            let fits = whole.len() <= 46 && fraction.trim_end_matches('0').len() <= 30;
            (fits && whole != "Infinity").then_some(text)?.into()
        }
        _ if mirror_type.starts_with("Date") => {
            let text = match text.strip_suffix(" BC") {
                Some(early) => format!("0000{}", early.strip_prefix("0001")?),
                None => text.into(),
            };
            let date = text.split(' ').next()?.parse::<jiff::civil::Date>().ok();
            date.filter(|it| column.years.contains(&it.year()))?;
            text.trim_end_matches("+00").into()
        }
        _ => printed,
    })
}

/// With one spelling for each number.
fn canonical(printed: Vec<u8>, column: &Column) -> Vec<u8> {
    let Ok(text) = str::from_utf8(&printed) else { return printed };
    let is = |name| column.mirror_type.starts_with(name);
    match () {
        () if is("Float32") && column.source_type == "float" => {
            let (wide, narrow) = (text.parse::<f64>().unwrap(), text.parse::<f32>().unwrap());
            format!("{:?}", if f64::from(wide as f32) == wide { wide as f32 } else { narrow })
                .into()
        }
        () if is("Float32") => format!("{:?}", text.parse::<f32>().unwrap()).into(),
        () if is("Float64") => format!("{:?}", text.parse::<f64>().unwrap()).into(),
        () if (is("Decimal") || is("DateTime") || column.source_type == "time")
            && text.contains('.') =>
        {
            text.trim_end_matches('0').trim_end_matches('.').into()
        }
        () if column.source_type == "json" => canonical_json(text).into(),
        () => printed,
    }
}
