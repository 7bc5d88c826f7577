//! A table's definition, and a change of one.

use std::sync::Arc;

use cdc_core::{Column, Error, Result, SchemaChange, SchemaStep, TableSchema, Value};
use serde::Deserialize;

use super::{
    read::push,
    write::{json_as_text, value},
};
use crate::{
    decoding::{Raw, key_of, read, with_default},
    json::{Json, unknown},
};

const FORMAT: u32 = 1;

pub(super) fn write_change(change: &SchemaChange, out: &mut Vec<u8>) -> Result<()> {
    for (field, schema) in [(",\"before\":", change.before()), (",\"after\":", change.after())] {
        match schema {
            Some(schema) => write_table(schema, out.raw(field))?,
            None => drop(out.raw(field).raw("null")),
        }
    }
    out.raw(",\"steps\":[");
    for step in change.steps() {
        match step {
            SchemaStep::AddColumn(name) => out.raw("{\"add\":").string(name),
            SchemaStep::DropColumn(name) => out.raw("{\"drop\":").string(name),
            SchemaStep::RenameColumn(from, to) => {
                out.raw("{\"rename\":").string(from).raw(",\"to\":").string(to)
            }
            SchemaStep::AlterColumn(name) => out.raw("{\"alter\":").string(name),
            other => return unknown(other),
        };
        out.raw("},");
    }
    value(Value::Bool(change.has_unlogged_rows()), out.close(b']').raw(",\"unlogged_rows\":"))?;
    if let Some(removed) = change.removed_rows() {
        serde_json::to_writer(out.raw(",\"removed_rows\":"), removed).map_err(Error::fatal)?;
    }
    value(change.statement().map_or(Value::Null, Value::Text), out.raw(",\"statement\":")).map(drop)
}

pub(super) fn write_table(schema: &TableSchema, out: &mut Vec<u8>) -> Result<()> {
    out.raw("{\"format\":").integer(FORMAT).raw(",\"table\":").string(schema.full_name());
    out.raw(",\"namespace\":").string(schema.namespace()).raw(",\"columns\":[");
    for column in schema.columns() {
        out.raw("{\"name\":").string(column.name()).raw(",\"type\":").string(column.source_type());
        out.raw(",\"data_type\":").string(&column.data_type().to_string());
        value(Value::Bool(column.is_nullable()), out.raw(",\"nullable\":"))?;
        if let Some(default) = column.default_value() {
            json_as_text(default, out.raw(",\"default\":"))?;
        }
        out.raw("},");
    }
    out.close(b']').raw(",\"key\":[");
    for index in schema.key() {
        out.string(schema.columns()[*index].name()).raw(",");
    }
    out.close(b']').raw("}");
    Ok(())
}

#[derive(Deserialize)]
struct Definition<'a> {
    table: String,
    namespace: String,
    #[serde(borrow)]
    columns: Vec<Defined<'a>>,
    key: Vec<String>,
}

#[derive(Deserialize)]
struct Defined<'a> {
    name: String,
    #[serde(rename = "type")]
    source_type: String,
    data_type: String,
    nullable: bool,
    #[serde(borrow)]
    default: Option<Raw<'a>>,
}

pub(super) fn read_table(json: &[u8]) -> Result<Arc<TableSchema>> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let Header { format } = read(json, "a table's schema")?;
    if format != FORMAT {
        let problem = format!("its schema has format {format}, and this release reads {FORMAT}");
        return Err(
            Error::fatal(problem).with_hint("upgrade the readers of a topic before its writer")
        );
    }
    let Definition { table, namespace, columns, key } = read(json, "a table's schema")?;
    let column = |Defined { name, source_type, data_type, nullable, default }| {
        let data_type = data_type.parse()?;
        let column =
            Column::new(name, Clone::clone(&data_type), source_type).with_nullable(nullable);
        match default {
            Some(json) => with_default(column, |row| push(json, &data_type, true, row)),
            None => Ok(column),
        }
    };
    let columns = columns.into_iter().map(column).collect::<Result<Vec<_>>>()?;
    let name = table.strip_prefix(&namespace).and_then(|rest| rest.strip_prefix('.'));
    let name = name.ok_or_else(|| Error::fatal("its table is not in its namespace"))?;
    let key = key_of(&columns, key)?;
    TableSchema::new(&namespace, name, columns, key)
}

pub(super) fn read_change(json: &[u8]) -> Result<SchemaChange> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Step {
        Add { add: String },
        Drop { drop: String },
        Rename { rename: String, to: String },
        Alter { alter: String },
    }
    #[derive(Deserialize)]
    struct Written<'a> {
        #[serde(borrow)]
        before: Option<Raw<'a>>,
        #[serde(borrow)]
        after: Option<Raw<'a>>,
        steps: Vec<Step>,
        unlogged_rows: bool,
        removed_rows: Option<cdc_core::model::RemovedRows>,
        statement: Option<String>,
    }
    let Written { before, after, steps, unlogged_rows, removed_rows, statement } =
        read(json, "a schema change")?;
    let steps = steps.into_iter().map(|step| match step {
        Step::Add { add } => SchemaStep::AddColumn(add),
        Step::Drop { drop } => SchemaStep::DropColumn(drop),
        Step::Rename { rename, to } => SchemaStep::RenameColumn(rename, to),
        Step::Alter { alter } => SchemaStep::AlterColumn(alter),
    });
    let table = |json: Option<Raw<'_>>| json.map(|it| read_table(it.get().as_bytes())).transpose();
    let change = match (table(before)?, table(after)?) {
        (Some(before), Some(after)) => SchemaChange::alter(before, after, steps.collect()),
        (None, Some(after)) => SchemaChange::create(after),
        (Some(before), None) => SchemaChange::drop(before),
        (None, None) => return Err(Error::fatal("its schema change has no table")),
    };
    let change = change.with_unlogged_rows(unlogged_rows).with_removed_rows(removed_rows);
    Ok(statement.into_iter().fold(change, SchemaChange::with_statement))
}
