use std::sync::Arc;

use cdc_core::{
    BatchBuilder, DataType, DateTime, Error, Op, Result, RowWriter, TableSchema, Value,
};
use serde::Deserialize;

use super::{MOVED, Native, SCHEMA, cascade::NamedKey, schema};
use crate::{
    Decoder, Received,
    decoding::{
        DEEPEST_ARRAY, Members, Raw, Text, base64, check_rows, document, is_null, part, push_row,
        read, scalar, string,
    },
    parse,
};

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    op: Text<'a>,
    #[serde(borrow)]
    committed_at: Text<'a>,
    #[serde(borrow, default)]
    table: Text<'a>,
    #[serde(borrow)]
    before: Option<Members<'a>>,
    #[serde(borrow)]
    after: Option<Members<'a>>,
    #[serde(borrow, default)]
    json_text: JsonText<'a>,
    foreign_key: Option<NamedKey>,
    label: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    statement: Option<String>,
    since: Option<String>,
}

#[derive(Default, Deserialize)]
struct JsonText<'a> {
    #[serde(borrow, default)]
    before: Members<'a>,
    #[serde(borrow, default)]
    after: Members<'a>,
}

impl Decoder for Native {
    fn has_schema_changes(&self) -> bool {
        true
    }

    fn decode(&mut self, message: &Received<'_>, out: &mut BatchBuilder) -> Result<()> {
        let Some(json) = message.value() else { return self.tombstone(message, out) };
        let envelope: Envelope<'_> = read(json, "a native message")?;
        let committed_at = commit_time(&envelope.committed_at.0)?;
        let mut table = || match message.header(SCHEMA) {
            Some(json) => self.schemas.get([json], || schema::read_table(json)),
            None => message.schema_of(&envelope.table.0).cloned(),
        };
        let place = message.place(0)?;
        message.begin(out, committed_at, [])?;
        let op = match &*envelope.op.0 {
            "read" => Op::Read,
            "insert" => Op::Insert,
            "update" => Op::Update,
            "delete" => Op::Delete,
            other => {
                match other {
                    "truncate" => out.truncate(&table()?, place)?,
                    "cascade" => cascade(&envelope, &table()?, message, out)?,
                    "schema" => out.schema_change(schema::read_change(json)?, place)?,
                    "snapshot_start" => out.snapshot_start(&table()?, place)?,
                    // `since` is one of the producer's versions, so it is no use beside offsets.
                    "snapshot_end" if message.header(SCHEMA).is_none() => {}
                    "snapshot_end" => {
                        let since = envelope.since.as_ref().and_then(|it| it.parse::<i64>().ok());
                        let since = since.and_then(|since| since.try_into().ok());
                        let since =
                            since.ok_or_else(|| Error::fatal("its `since` is no version"))?;
                        out.snapshot_end(&table()?, since, place)?;
                    }
                    "statement" => {
                        let [namespace, name, text] =
                            [&envelope.namespace, &envelope.name, &envelope.statement]
                                .map(|it| it.as_deref().unwrap_or_default());
                        let subject = TableSchema::new(namespace, name, Vec::new(), Vec::new())?;
                        out.statement(&subject, text, place)?;
                    }
                    _ => {
                        return Err(Error::fatal(format!("this release has no op {other:.100}"))
                            .with_hint("upgrade the readers of a topic before its writer"));
                    }
                }
                return Ok(());
            }
        };

        let table = table()?;
        let before = envelope.before.as_ref().filter(|_| matches!(op, Op::Update | Op::Delete));
        let before = Image::of(before, &envelope.json_text.before, &table)?;
        let after = envelope.after.as_ref().filter(|_| op != Op::Delete);
        let after = Image::of(after, &envelope.json_text.after, &table)?;
        let [old, new] = [&before, &after].map(|image| image.as_ref().map(|it| &it.cells[..]));
        check_rows(&table, op, old, new)?;
        out.change(&table, op, place, |row| {
            before.iter().chain(&after).try_for_each(|image| image.push(&table, row))
        })?;
        envelope.label.map_or(Ok(()), |label| out.label(&label))
    }
}

impl Native {
    fn tombstone(&mut self, message: &Received<'_>, out: &mut BatchBuilder) -> Result<()> {
        let parts = (message.key(), message.header(SCHEMA), message.header(MOVED));
        let ((Some(key), Some(schema), Some(at)), false) = (parts, message.is_in_only_partition())
        else {
            return Ok(());
        };
        let table = self.schemas.get([schema], || schema::read_table(schema))?;
        let cells = read::<Members<'_>>(key, "a native key")?.cells(&table)?;
        check_rows(&table, Op::Delete, Some(&cells), None)?;
        message.begin(out, commit_time(&String::from_utf8_lossy(at))?, [])?;
        out.change(&table, Op::Delete, message.place_of_old_key()?, |row| {
            push_row(&table, &cells, row, |_, data_type, json, row| {
                push(json, data_type, false, row)
            })
        })
    }
}

/// It is exact only if it is in order with all the rows that it is about. For a chained one,
/// those are its parent's too, which may be in another topic.
fn cascade(
    envelope: &Envelope<'_>,
    table: &Arc<TableSchema>,
    message: &Received<'_>,
    out: &mut BatchBuilder,
) -> Result<()> {
    let (place, texts) = (message.place(0)?, &envelope.json_text);
    let key = envelope.foreign_key.as_ref().filter(|_| message.is_in_only_partition());
    let before = Image::of(envelope.before.as_ref(), &texts.before, table)?;
    let Some(key) = key.filter(|_| before.is_some() || message.is_at_barrier()) else {
        return out.inexact_cascade(table, place);
    };
    let after = Image::of(envelope.after.as_ref(), &texts.after, table)?;
    out.cascade(table, &key.of(table)?, place, |row| {
        let after = after.iter().filter(|_| before.is_some());
        before.iter().chain(after).try_for_each(|image| image.push(table, row))
    })
}

fn commit_time(text: &str) -> Result<DateTime> {
    parse::instant(text).ok_or_else(|| Error::fatal("its commit time is no time"))
}

struct Image<'a> {
    cells: Vec<Option<Raw<'a>>>,
    /// The cells whose JSON is given as text. It is empty if there are none.
    texts: Vec<Option<Raw<'a>>>,
}

impl<'a> Image<'a> {
    fn of(
        row: Option<&Members<'a>>,
        texts: &Members<'a>,
        table: &TableSchema,
    ) -> Result<Option<Self>> {
        let Some(row) = row else { return Ok(None) };
        let mut cells = row.cells(table)?;
        texts.place(table, &mut cells)?;
        let texts = if texts.0.is_empty() { Vec::new() } else { texts.cells(table)? };
        Ok(Some(Self { cells, texts }))
    }

    #[inline]
    fn push(&self, table: &TableSchema, row: &mut RowWriter<'_>) -> Result<()> {
        push_row(table, &self.cells, row, |index, data_type, json, row| {
            push(json, data_type, self.texts.get(index).is_some_and(Option::is_some), row)
        })
    }
}

#[inline]
pub(super) fn push(
    json: Raw<'_>,
    data_type: &DataType,
    has_json_as_text: bool,
    row: &mut RowWriter<'_>,
) -> Option<()> {
    match data_type {
        _ if is_null(json) => row.push(Value::Null),
        DataType::Json if has_json_as_text => row.push(document(&string(json)?)?),
        DataType::Json => row.push(Value::Json(json.get())),
        DataType::Bytes | DataType::Geometry | DataType::Point => {
            row.push(Value::Bytes(&base64(json)?));
        }
        DataType::Array(_) => push_array(json, data_type, has_json_as_text, 1, row)?,
        _ => row.push(parse::value(&scalar(json)?, data_type)?),
    }
    Some(())
}

fn push_array(
    json: Raw<'_>,
    data_type: &DataType,
    has_json_as_text: bool,
    depth: usize,
    row: &mut RowWriter<'_>,
) -> Option<()> {
    #[derive(Deserialize)]
    struct Bounded<'a> {
        lower_bound: i32,
        #[serde(borrow)]
        elements: Vec<Raw<'a>>,
    }
    let Bounded { lower_bound, elements } = match json.get().starts_with('[') {
        true => Bounded { lower_bound: 1, elements: part(json)? },
        false => part(json)?,
    };
    let element = if let DataType::Array(element) = data_type { element } else { data_type };
    let nests = has_json_as_text || *element != DataType::Json;
    row.array(lower_bound, |row| {
        elements.into_iter().try_for_each(|json| match json.get().starts_with(['[', '{']) {
            true if nests && depth == DEEPEST_ARRAY => None,
            true if nests => push_array(json, element, has_json_as_text, depth + 1, row),
            _ => push(json, element, has_json_as_text, row),
        })
    })
}
