use cdc_core::{
    Array, Batch, Change, Event, Meta, Result, Row, SchemaChange, SchemaStep, TableSchema, Value,
};

use crate::{
    Encoder,
    json::{Json, fragment, unknown},
    per_table::{PerTable, field_names},
};

/// The lossless format, with one message for each event about a table.
///
/// ```json
/// {"op":"update","table":"shop.sku","key":{"id":7},"before":{"id":7,"stock":31},
///  "after":{"id":7,"stock":29},"id":"…","version":"1798211000000000042",
///  "committed_at":"2026-12-25T15:00:00Z"}
/// ```
///
/// `op` is `read`, `insert`, `update`, `delete`, `truncate`, `schema`, `statement`,
/// `snapshot_start` or `snapshot_end`, and a reader should skip other values. An absent column is left out. Integers and floats are numbers,
/// decimals are strings, bytes are base64, dates and times are ISO 8601, and JSON is nested.
#[derive(Default)]
pub struct Native {
    tables: PerTable<Table>,
}

struct Table {
    name: Vec<u8>,
    fields: Vec<Vec<u8>>,
}

impl Native {
    /// An encoder of this format.
    pub fn new() -> Self {
        Self::default()
    }

    fn change(&mut self, change: Change<'_>, out: &mut Vec<u8>) -> Result<()> {
        let schema = change.meta().schema();
        let Table { name, fields } = self.tables.get(schema, |schema| Table {
            name: fragment(|json| json.string(schema.full_name())),
            fields: field_names(schema),
        });
        out.raw("{\"op\":\"").display(change.op()).raw("\",\"table\":").raw(name);
        let key = (!schema.key().is_empty()).then(|| change.key());
        row(key, schema.key().iter().map(|index| &fields[*index]), out.raw(",\"key\":"))?;
        row(change.before(), fields.iter(), out.raw(",\"before\":"))?;
        row(change.after(), fields.iter(), out.raw(",\"after\":"))?;
        if let Some(label) = change.label() {
            out.raw(",\"label\":").string(label);
        }
        end(change.meta(), out);
        Ok(())
    }
}

impl Encoder for Native {
    fn encode(&mut self, batch: &Batch, out: &mut Vec<u8>) -> Result<()> {
        for event in batch.events() {
            match event {
                Event::Change(change) => self.change(change, out)?,
                Event::Truncate(meta) => {
                    end(meta, out.raw("{\"op\":\"truncate\",\"table\":").string(meta.table()))
                }
                Event::Schema(meta, change) => {
                    schema_change(
                        change,
                        out.raw("{\"op\":\"schema\",\"table\":").string(meta.table()),
                    )?;
                    end(meta, out);
                }
                Event::Statement(meta, text) => {
                    let subject = meta.schema();
                    let [namespace, name] = [subject.namespace(), subject.name()]
                        .map(|it| if it.is_empty() { Value::Null } else { Value::Text(it) });
                    value(namespace, out.raw("{\"op\":\"statement\",\"namespace\":"))?;
                    end(
                        meta,
                        value(name, out.raw(",\"name\":"))?.raw(",\"statement\":").string(text),
                    );
                }
                Event::SnapshotStart(meta) => {
                    end(meta, out.raw("{\"op\":\"snapshot_start\",\"table\":").string(meta.table()))
                }
                Event::SnapshotEnd(meta, since) => {
                    out.raw("{\"op\":\"snapshot_end\",\"table\":").string(meta.table());
                    end(meta, out.raw(",\"since\":\"").integer(since).raw("\""));
                }
                Event::Commit(_) | Event::Restart => {}
                other => return unknown(other),
            }
        }
        Ok(())
    }
}

fn end(meta: Meta<'_>, out: &mut Vec<u8>) {
    out.raw(",\"id\":\"").display(meta.id()).raw("\",\"version\":\"").integer(meta.version());
    out.raw("\",\"committed_at\":\"").display(meta.transaction().committed_at()).raw("Z\"}\n");
}

#[inline]
fn row<'a>(
    row: Option<Row<'_>>,
    fields: impl Iterator<Item = &'a Vec<u8>>,
    out: &mut Vec<u8>,
) -> Result<()> {
    let Some(row) = row else {
        out.raw("null");
        return Ok(());
    };
    out.raw("{");
    for (field, present) in
        fields.zip(row.values()).filter(|(_, value)| !matches!(value, Value::Absent))
    {
        value(present, out.raw(field))?.raw(",");
    }
    out.close(b'}');
    Ok(())
}

#[inline]
pub(crate) fn value<'a>(value: Value<'_>, out: &'a mut Vec<u8>) -> Result<&'a mut Vec<u8>> {
    Ok(match value {
        Value::Null => out.raw("null"),
        Value::Bool(truth) => out.raw(if truth { "true" } else { "false" }),
        Value::Int(number) => out.integer(number),
        Value::UInt(number) => out.integer(number),
        Value::Float32(number) => out.float(number),
        Value::Float64(number) => out.float(number),
        Value::Decimal(text) | Value::Text(text) => out.string(text),
        Value::Bytes(bytes) => out.base64(bytes),
        // In valid JSON a line break is only ever white space.
        Value::Json(document) => document.split(['\n', '\r']).fold(out, |out, line| out.raw(line)),
        Value::Date(date) => out.raw("\"").display(date).raw("\""),
        Value::Time(time) => out.raw("\"").display(time).raw("\""),
        Value::DateTime(at) => out.raw("\"").display(at).raw("\""),
        Value::Timestamp(at) => out.raw("\"").display(at).raw("Z\""),
        Value::Infinity => out.string("infinity"),
        Value::NegativeInfinity => out.string("-infinity"),
        Value::Array(array) if array.lower_bound() == 1 => elements(array, out)?,
        Value::Array(array) => {
            out.raw("{\"lower_bound\":").integer(array.lower_bound());
            elements(array, out.raw(",\"elements\":"))?.raw("}")
        }
        other => return unknown(other),
    })
}

fn elements<'a>(array: Array<'_>, out: &'a mut Vec<u8>) -> Result<&'a mut Vec<u8>> {
    out.raw("[");
    for element in array.iter() {
        value(element, out)?.raw(",");
    }
    Ok(out.close(b']'))
}

fn schema_change(change: &SchemaChange, out: &mut Vec<u8>) -> Result<()> {
    for (field, schema) in [(",\"before\":", change.before()), (",\"after\":", change.after())] {
        match schema {
            Some(schema) => table_schema(schema, out.raw(field))?,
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
    value(change.statement().map_or(Value::Null, Value::Text), out.raw(",\"statement\":")).map(drop)
}

fn table_schema(schema: &TableSchema, out: &mut Vec<u8>) -> Result<()> {
    out.raw("{\"table\":").string(schema.full_name()).raw(",\"columns\":[");
    for column in schema.columns() {
        out.raw("{\"name\":").string(column.name()).raw(",\"type\":").string(column.source_type());
        value(Value::Bool(column.is_nullable()), out.raw(",\"nullable\":"))?;
        if let Some(default) = column.default_value() {
            value(default, out.raw(",\"default\":"))?;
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
