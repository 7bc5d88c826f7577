//! What `information_schema` and SELECT say.

use std::collections::BTreeMap;

use cdc_core::{DataType, TableSchema, Value};
use cdc_testkit::{Session, Version, round_trip::Oracle};

use crate::printed::{Select, printed};

pub(super) type Record = BTreeMap<String, Option<String>>;
pub(super) type Tables = BTreeMap<String, Table>;

#[derive(Clone, Default)]
pub(super) struct Table {
    pub(super) columns: Vec<Column>,
    pub(super) indexes: Vec<String>,
    /// The columns of each index that may be the key.
    keys: Vec<Vec<String>>,
    pub(super) rows: Vec<Record>,
}

#[derive(Clone)]
pub(super) struct Column {
    pub(super) name: String,
    pub(super) kind: String,
    pub(super) is_generated: bool,
    type_text: String,
    nullable: bool,
    is_compressed: bool,
    /// As listed, if it is a constant.
    default: Option<String>,
    /// As selected, which takes a row.
    default_value: Option<String>,
}

/// The same for the same value, whatever the column's digits of fraction.
fn comparable(bytes: Vec<u8>, is_time: bool) -> String {
    let text = bytes.escape_ascii().to_string();
    if is_time && text.contains('.') {
        text.trim_end_matches('0').trim_end_matches('.').into()
    } else {
        text
    }
}

pub(super) fn canonical(column: &cdc_core::Column, value: Value<'_>) -> Option<String> {
    let is_time = matches!(
        column.data_type(),
        DataType::Time(_) | DataType::DateTime(_) | DataType::Timestamp(_)
    );
    printed(column.data_type(), value).map(|bytes| comparable(bytes, is_time))
}

impl Column {
    fn selected(&self, bytes: Option<Vec<u8>>) -> Option<String> {
        bytes.map(|bytes| {
            comparable(Select.canonical(&self.kind, bytes), self.kind.contains("time"))
        })
    }
}

/// As MySQL has written it since 8.0.19.
fn modern(listed: &str, kind: &str) -> String {
    let listed = listed
        .replace(" /*M!100301 COMPRESSED*/", "")
        .replace(" /*!100301 COMPRESSED*/", "")
        .replace("geomcollection", "geometrycollection");
    let has_width = (kind.ends_with("int") && !kind.ends_with("point")) || kind == "year";
    match listed.split_once(')') {
        Some((_, flags)) if has_width && listed != "tinyint(1)" && !flags.contains("zerofill") => {
            format!("{kind}{flags}")
        }
        _ => listed,
    }
}

pub(super) fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn text(field: &Option<Vec<u8>>) -> String {
    String::from_utf8_lossy(field.as_deref().unwrap_or_default()).into()
}

pub(super) async fn read(session: &mut Session, version: Version) -> Tables {
    let sql = "SELECT table_name, column_name, data_type, column_type, is_nullable, \
               column_default, extra FROM information_schema.columns WHERE table_schema = \
               DATABASE() AND table_name <> 'marker' ORDER BY ordinal_position";
    let mut tables = Tables::new();
    for row in session.rows(sql).await {
        let [table, name, kind, listed, nullable, default, extra] =
            std::array::from_fn(|at| text(&row[at]));
        let is_generated = extra.contains("VIRTUAL") || extra.contains("STORED");
        let is_constant = match version {
            _ if is_generated || extra.contains("auto_increment") => false,
            Version::MariaDb => default != "NULL" && !default.ends_with(')'),
            _ => !extra.contains("DEFAULT_GENERATED") && !default.starts_with("CURRENT_"),
        };
        tables.entry(table).or_default().columns.push(Column {
            name,
            is_generated,
            is_compressed: listed.contains("COMPRESSED"),
            type_text: modern(&listed, &kind),
            kind,
            nullable: nullable == "YES",
            default: Some(default).filter(|_| row[5].is_some() && is_constant),
            default_value: None,
        });
    }
    for (name, table) in &mut tables {
        table.read_indexes(session, name).await;
        // How MariaDB ranks unique keys depends on which it hashes, which is not tracked.
        if version != Version::MariaDb || table.indexes.iter().any(|name| name == "PRIMARY") {
            table.keys.truncate(1);
        }
        table.read_rows(session, name).await;
    }
    tables
}

impl Table {
    pub(super) fn hides_a_label(&self) -> bool {
        self.columns.iter().any(|column| column.type_text.contains('?'))
    }

    async fn read_indexes(&mut self, session: &mut Session, name: &str) {
        let parts = session.rows(&format!("SHOW INDEX FROM {name}")).await;
        for parts in parts.chunk_by(|left, right| left[2] == right[2]) {
            self.indexes.push(text(&parts[0][2]));
            let names: Vec<_> = parts.iter().map(|part| text(&part[4])).collect();
            let is_required =
                |name: &String| self.columns.iter().any(|it| it.name == *name && !it.nullable);
            if text(&parts[0][1]) == "0" && names.iter().all(is_required) {
                self.keys.push(names);
            }
        }
    }

    async fn read_rows(&mut self, session: &mut Session, name: &str) {
        let expression = |column: &Column, wrapper: &str| {
            Select.expression(&column.kind, &format!("{wrapper}({})", quoted(&column.name)))
        };
        let defaults = self.columns.iter().map(|it| match &it.default {
            None => "NULL".into(),
            // With MyISAM, DEFAULT() takes some of the bits from the row.
            Some(literal) if it.kind == "bit" => format!("CAST({literal} AS unsigned)"),
            Some(_) => expression(it, "DEFAULT"),
        });
        let list: Vec<_> =
            self.columns.iter().map(|it| expression(it, "")).chain(defaults).collect();
        for mut row in session.rows(&format!("SELECT {} FROM {name}", list.join(","))).await {
            let defaults = row.split_off(self.columns.len());
            self.columns
                .iter_mut()
                .zip(defaults)
                .for_each(|(it, field)| it.default_value = it.selected(field));
            let fields = self
                .columns
                .iter()
                .zip(row)
                .map(|(it, field)| (it.name.clone(), it.selected(field)));
            self.rows.push(fields.collect());
        }
        self.rows.sort();
    }

    pub(super) fn assert_describes(&self, schema: &TableSchema, was_loaded: bool) {
        let hidden = |text: &str| text.replace(|character| character > '\u{ffff}', "?");
        let ours = schema
            .columns()
            .iter()
            .map(|it| (it.name(), hidden(it.source_type()), it.is_nullable()));
        let listed = self.columns.iter().map(|it| (&*it.name, hidden(&it.type_text), it.nullable));
        assert_eq!(ours.collect::<Vec<_>>(), listed.collect::<Vec<_>>(), "{}", schema.name());
        let key: Vec<_> = schema.key().iter().map(|at| schema.columns()[*at].name()).collect();
        let fits = self.keys.iter().any(|listed| *listed == key);
        assert!(
            fits || (key.is_empty() && self.keys.is_empty()),
            "the key of {} is {key:?} of {:?}",
            schema.name(),
            self.keys
        );

        for (ours, listed) in schema.columns().iter().zip(&self.columns) {
            let name = format!(
                "the default of {}.{}, listed as {:?}",
                schema.name(),
                ours.name(),
                listed.default
            );
            // The dictionary does not show these exactly.
            let is_hidden =
                was_loaded && matches!(ours.data_type(), DataType::Bytes | DataType::Timestamp(_));
            match (ours.default_value(), &listed.default) {
                (Some(value), Some(_)) if !self.rows.is_empty() => {
                    assert_eq!(canonical(ours, value), listed.default_value, "{name}")
                }
                // MariaDB lists these where none was given.
                (None, Some(text)) if listed.kind == "timestamp" && text.starts_with("'0000") => {}
                (None, Some(text)) if text == "''" && listed.is_compressed => {}
                (None, Some(text)) if is_hidden || text.contains('?') => {}
                // A source that started afresh never knew of it, and so reports no drop.
                (Some(_), None) if is_hidden => {}
                (value, listed) => assert_eq!(value.is_some(), listed.is_some(), "{name}"),
            }
        }
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let columns = self.columns.iter().map(|it| format!("{} {}", it.name, it.type_text));
        f.debug_list().entries(columns).entries(&self.indexes).finish()
    }
}
