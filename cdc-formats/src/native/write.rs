use cdc_core::{
    Array, Cascade, Change, DataType, Event, Meta, Op, Result, Row, TableSchema, Value,
    model::Message,
};

use super::{MOVED, Native, SCHEMA, cascade, schema};
use crate::{
    Encoder, Messages,
    json::{Json, fragment, unknown},
    per_table::field_names,
};

pub(super) struct Table {
    name: Vec<u8>,
    fields: Vec<Vec<u8>>,
    schema: Result<Vec<u8>>,
    has_json: bool,
}

impl Table {
    fn new(table: &TableSchema) -> Self {
        let mut json = Vec::new();
        let is_json = |mut kind: &DataType| loop {
            let DataType::Array(element) = kind else { break *kind == DataType::Json };
            kind = element;
        };
        Self {
            name: fragment(|json| json.string(table.full_name())),
            fields: field_names(table),
            schema: schema::write_table(table, &mut json).map(|()| json),
            has_json: table.columns().iter().any(|column| is_json(column.data_type())),
        }
    }

    fn write_schema(&self, out: &mut Vec<u8>) -> Result<()> {
        out.raw(self.schema.as_ref().map_err(Clone::clone)?);
        Ok(())
    }

    fn change(&self, change: Change<'_>, out: &mut Messages) -> Result<()> {
        let parts = change.meta().schema().key();
        let key = |key, out: &mut _| row(key, parts.iter().map(|index| &self.fields[*index]), out);
        let has_key = !parts.is_empty();
        let message = out.push(|out| {
            out.raw("{\"op\":\"").display(change.op()).raw("\",\"table\":").raw(&self.name);
            key(has_key.then(|| change.key()), out.raw(",\"key\":"))?;
            row(change.before(), self.fields.iter(), out.raw(",\"before\":"))?;
            row(change.after(), self.fields.iter(), out.raw(",\"after\":"))?;
            if self.has_json {
                self.json_text(change, out)?;
            }
            if let Some(label) = change.label() {
                out.raw(",\"label\":").string(label);
            }
            end(change.meta(), out);
            Ok(())
        })?;
        let message = message.header(SCHEMA, |out| self.write_schema(out))?;
        if has_key {
            message.key(|out| key(Some(change.key()), out))?;
            if let Some(old) = change.old_key() {
                let at = change.meta().transaction().committed_at();
                out.tombstone()
                    .key(|out| key(Some(old), out))?
                    .header(SCHEMA, |out| self.write_schema(out))?
                    .header(MOVED, |out| {
                        out.display(at).raw("Z");
                        Ok(())
                    })?;
            } else if change.op() == Op::Delete {
                out.tombstone().key(|out| key(Some(change.key()), out))?;
            }
        }
        Ok(())
    }

    fn cascade(&self, meta: Meta<'_>, given: Cascade<'_>, out: &mut Vec<u8>) -> Result<()> {
        cascade::write_key(meta.schema(), given.key(), out.raw(",\"foreign_key\":"))?;
        row(given.before(), self.fields.iter(), out.raw(",\"before\":"))?;
        row(given.after(), self.fields.iter(), out.raw(",\"after\":"))
    }

    /// Repeats, as text, the documents that nesting does not give back exactly.
    fn json_text(&self, change: Change<'_>, out: &mut Vec<u8>) -> Result<()> {
        let images = [("\"before\":{", change.before()), ("\"after\":{", change.after())];
        let values = || images.iter().flat_map(|(_, row)| row.iter().flat_map(Row::values));
        if !values().any(|value| is_blurred(value, false)) {
            return Ok(());
        }
        out.raw(",\"json_text\":{");
        for (name, row) in images {
            let cells = self.fields.iter().zip(row.iter().flat_map(Row::values));
            out.raw(name);
            for (field, value) in cells.filter(|(_, value)| is_blurred(*value, false)) {
                json_as_text(value, out.raw(field))?.push(b',');
            }
            out.close(b'}').push(b',');
        }
        out.close(b'}');
        Ok(())
    }
}

/// A nested `null` looks like SQL's, and a document in an array like a further dimension.
fn is_blurred(value: Value<'_>, is_element: bool) -> bool {
    match value {
        Value::Json(text) => {
            is_element || text == "null" || text.contains(['\n', '\r']) || text.trim() != text
        }
        Value::Array(array) => array.iter().any(|element| is_blurred(element, true)),
        _ => false,
    }
}

impl Encoder for Native {
    fn encode(&mut self, event: Event<'_>, out: &mut Messages) -> Result<()> {
        let Some(meta) = event.meta() else { return Ok(()) };
        let op = match event {
            Event::Change(change) => {
                return self.tables.get(meta.schema(), Table::new).change(change, out);
            }
            Event::Statement(..) => "statement",
            Event::Truncate(_) => "truncate",
            Event::Cascade(..) => "cascade",
            Event::Schema(..) => "schema",
            Event::SnapshotStart(_) => "snapshot_start",
            Event::SnapshotEnd(..) => "snapshot_end",
            other => return unknown(other),
        };
        let message = out.push(|out| {
            if let Event::Statement(_, text) = event {
                return statement(meta, text, out);
            }
            out.raw("{\"op\":").string(op).raw(",\"table\":").string(meta.table());
            match event {
                Event::Schema(_, change) => schema::write_change(change, out)?,
                Event::Cascade(_, cascade) => self
                    .cascaded_tables
                    .get(meta.schema(), Table::new)
                    .cascade(meta, cascade, out)?,
                Event::SnapshotEnd(_, since) => {
                    _ = out.raw(",\"since\":\"").integer(since).raw("\"")
                }
                _ => {}
            }
            end(meta, out);
            Ok(())
        })?;
        // A compacted topic takes no message without a key.
        let message = message.key(|out| {
            out.raw("{\"op\":").string(op).raw(",\"id\":\"").display(meta.id()).raw("\"}");
            Ok(())
        })?;
        let message = match event {
            Event::Schema(..) | Event::Statement(..) => message,
            _ => message.header(SCHEMA, |out| schema::write_table(meta.schema(), out))?,
        };
        // A cascade can follow every row, and a message for every partition holds them all up.
        if !matches!(event, Event::SnapshotStart(_) | Event::Statement(..) | Event::Cascade(..)) {
            message.for_every_partition();
        }
        Ok(())
    }
}

fn statement(meta: Meta<'_>, text: &str, out: &mut Vec<u8>) -> Result<()> {
    let [namespace, name] = [meta.schema().namespace(), meta.schema().name()]
        .map(|it| if it.is_empty() { Value::Null } else { Value::Text(it) });
    value(namespace, out.raw("{\"op\":\"statement\",\"namespace\":"))?;
    end(meta, value(name, out.raw(",\"name\":"))?.raw(",\"statement\":").string(text));
    Ok(())
}

/// Bytes that are not UTF-8 go in a member whose name ends in `_base64`.
pub(crate) fn message(meta: Meta<'_>, message: Message<'_>, out: &mut Vec<u8>) -> Result<()> {
    let member = |name: &str, bytes: Option<&[u8]>, out: &mut Vec<u8>| {
        match bytes.map(|it| str::from_utf8(it).map_err(|_| it)) {
            None => out.string(name).raw(":null,"),
            Some(Ok(text)) => out.string(name).raw(":").string(text).raw(","),
            Some(Err(bytes)) => {
                out.string(&format!("{name}_base64")).raw(":").base64(bytes).raw(",")
            }
        };
    };
    member("topic", Some(message.topic().as_bytes()), out.raw("{\"op\":\"message\","));
    member("key", message.key(), out);
    member("payload", message.payload(), out);
    out.raw("\"headers\":{");
    message.headers().for_each(|(name, value)| member(name, Some(value), out));
    end(meta, out.close(b'}'));
    Ok(())
}

fn end(meta: Meta<'_>, out: &mut Vec<u8>) {
    out.raw(",\"id\":\"").display(meta.id()).raw("\",\"version\":\"").integer(meta.version());
    out.raw("\",\"committed_at\":\"").display(meta.transaction().committed_at()).raw("Z\"}");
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
        Value::Array(array) => elements(array, self::value, out)?,
        other => return unknown(other),
    })
}

/// As [`value`], but with each JSON document as a string.
pub(super) fn json_as_text<'a>(given: Value<'_>, out: &'a mut Vec<u8>) -> Result<&'a mut Vec<u8>> {
    match given {
        Value::Json(document) => Ok(out.string(document)),
        Value::Array(array) => elements(array, json_as_text, out),
        _ => value(given, out),
    }
}

type Write = for<'a> fn(Value<'_>, &'a mut Vec<u8>) -> Result<&'a mut Vec<u8>>;

fn elements<'a>(array: Array<'_>, write: Write, out: &'a mut Vec<u8>) -> Result<&'a mut Vec<u8>> {
    let is_bounded = array.lower_bound() != 1;
    if is_bounded {
        out.raw("{\"lower_bound\":").integer(array.lower_bound()).raw(",\"elements\":");
    }
    out.raw("[");
    for element in array.iter() {
        write(element, out)?.raw(",");
    }
    Ok(out.close(b']').raw(if is_bounded { "}" } else { "" }))
}
