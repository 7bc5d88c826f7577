use std::sync::Arc;

use cdc_core::{BatchBuilder, Column, DateTime, Error, Op, Result, TableSchema, Value};
use serde::Deserialize;

use super::{Canal, PARTIAL, READ, text, types};
use crate::{
    Decoder, Received,
    decoding::{Members, Raw, Text, check_rows, key_of, push_row, read, scalar, string},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FlatMessage<'a> {
    #[serde(borrow)]
    data: Option<Vec<Members<'a>>>,
    #[serde(borrow)]
    old: Option<Vec<Members<'a>>>,
    #[serde(borrow)]
    database: Option<Text<'a>>,
    #[serde(borrow)]
    table: Option<Text<'a>>,
    es: i64,
    #[serde(borrow)]
    gtid: Option<Text<'a>>,
    #[serde(borrow, rename = "type")]
    kind: Text<'a>,
    #[serde(borrow)]
    sql: Option<Text<'a>>,
    #[serde(borrow)]
    mysql_type: Option<Raw<'a>>,
    #[serde(borrow)]
    pk_names: Option<Vec<Text<'a>>>,
}

impl Decoder for Canal {
    fn decode(&mut self, message: &Received<'_>, out: &mut BatchBuilder) -> Result<()> {
        let Some(json) = message.value() else { return Ok(()) };
        let flat: FlatMessage<'_> = read(json, "a Canal flat message")?;
        let [database, name, gtid, sql] = [&flat.database, &flat.table, &flat.gtid, &flat.sql]
            .map(|text| text.as_ref().map_or("", |text| &*text.0));
        let gtid = if gtid.is_empty() { Value::Null } else { Value::Text(gtid) };
        let committed_at = DateTime::from_unix_micros(flat.es.saturating_mul(1000));
        message.begin(out, committed_at, [("gtid", gtid)])?;
        let subject = || TableSchema::new(database, name, Vec::new(), Vec::new());
        let op = match &*flat.kind.0 {
            "INSERT" if message.is_for_mirror() && message.header(READ).is_some() => Op::Read,
            "INSERT" => Op::Insert,
            "UPDATE" => Op::Update,
            "DELETE" => Op::Delete,
            "TRUNCATE" => {
                return out.truncate(&subject()?, message.place(0)?);
            }
            "CREATE" | "ALTER" | "ERASE" | "RENAME" | "CINDEX" | "DINDEX" | "QUERY" => {
                return out.statement(&subject()?, sql, message.place(0)?);
            }
            other => return Err(Error::fatal(format!("there is no type {other:.100}"))),
        };

        let key = || flat.pk_names.iter().flatten().map(|name| &*name.0);
        let table = match flat.mysql_type {
            Some(declared) => {
                let texts = [database, name, declared.get()].into_iter().chain(key());
                let make = || schema(database, name, declared, key());
                self.schemas.get(texts.map(str::as_bytes), make)?
            }
            None => message.schema_of(&format!("{database}.{name}"))?.clone(),
        };
        let no_rows = || {
            Error::fatal(format!("its {op} of {database}.{name} has no rows"))
                .with_hint("the server's binlog_format must be ROW")
        };
        let rows = flat.data.as_deref().ok_or_else(no_rows)?;
        // A value that is left out takes room too, and a real message leaves out few.
        if rows.len().saturating_mul(table.columns().len()) > json.len().max(1 << 20) {
            return Err(Error::fatal("its rows lack most of their columns"));
        }
        // Canal leaves an update that changed nothing out of `old`, which then matches no row.
        let old = flat.old.as_deref().filter(|old| old.len() == rows.len());
        let is_whole = old.is_some() && message.header(PARTIAL).is_none();
        let unmatched =
            flat.old.iter().flatten().filter(|_| old.is_none()).flat_map(Members::names);
        if unmatched.into_iter().any(|name| key().any(|part| part == name)) {
            return Err(Error::fatal("it changes a key, and does not say of which row"));
        }
        for (index, data) in (0..).zip(rows) {
            let data = data.cells(&table)?;
            let mut before = None;
            if op == Op::Update {
                let is_kept = |at: &usize| is_whole || table.key().contains(at);
                let cells = before.insert(data.clone());
                (0..cells.len()).filter(|at| !is_kept(at)).for_each(|at| cells[at] = None);
                old.map_or(Ok(()), |old| old[index as usize].place(&table, cells))?;
            }
            check_rows(&table, op, Some(&data), Some(&data))?;
            out.change(&table, op, message.place(index)?, |row| {
                before.iter().chain([&data]).try_for_each(|cells| {
                    push_row(&table, cells, row, |_, data_type, json, row| {
                        text::push(&scalar(json)?, data_type, &self.zone, row)
                    })
                })
            })?;
        }
        Ok(())
    }
}

fn schema<'a>(
    database: &str,
    name: &str,
    declared: Raw<'_>,
    key: impl Iterator<Item = &'a str>,
) -> Result<Arc<TableSchema>> {
    let declared: Members<'_> = read(declared.get().as_bytes(), "a Canal `mysqlType`")?;
    let key: Vec<_> = key.collect();
    let column = |(Text(name), kind): &(Text<'_>, Raw<'_>)| {
        let unknown =
            || Error::fatal(format!("column {name:.200} has the unknown type {kind:.200}"));
        let kind = string(kind).ok_or_else(unknown)?;
        let data_type = types::data_type(&kind).ok_or_else(unknown)?;
        Ok(Column::new(&**name, data_type, kind).with_nullable(!key.contains(&&**name)))
    };
    let columns = declared.0.iter().map(column).collect::<Result<Vec<_>>>()?;
    let key = key_of(&columns, key)?;
    TableSchema::new(database, name, columns, key)
}
