//! From a row to a document and its id.

use std::{collections::BTreeMap, sync::Arc};

use cdc_core::{Change, Column, DataType, Error, Op, Result, Row, TableSchema, Value, Warnings};
use cdc_formats::Native;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::{mapping, options::Overrides};

const LONGEST_ID: usize = 512;

pub(super) type Members<'a> = BTreeMap<String, &'a RawValue>;

/// How the rows of one schema are written.
pub(super) struct DocumentEncoder {
    pub(super) schema: Arc<TableSchema>,
    pub(super) index: Arc<str>,
    pub(super) fields: Vec<Field>,
    warnings: Warnings,
}

pub(super) struct Field {
    pub(super) column: usize,
    pub(super) mapping: serde_json::Value,
    /// Its name, with the colon.
    label: Vec<u8>,
    /// JSON goes as a string.
    pub(super) is_quoted: bool,
    /// The index may keep it out of the documents that it gives back.
    pub(super) may_be_hidden: bool,
}

pub(super) fn members(document: &[u8]) -> Result<Members<'_>> {
    serde_json::from_slice(document)
        .map_err(|cause| Error::fatal(cause).context("a stored document"))
}

/// Another writer may have put line breaks in it.
pub(super) fn write_raw(json: &str, out: &mut Vec<u8>) {
    json.split(['\n', '\r']).for_each(|line| out.extend(line.as_bytes()));
}

/// The value that a change gives a column, if it says.
#[inline]
fn given<'a>(change: Change<'a>, column: &'a Column, index: usize) -> Option<Value<'a>> {
    let known = |row: Option<Row<'a>>| row?.at(index).filter(|it| !matches!(it, Value::Absent));
    known(change.after()).or_else(|| match change.op() {
        Op::Update => known(change.before()),
        _ => Some(column.default_value().unwrap_or(Value::Null)),
    })
}

/// Whether it needs the stored document to make the new one.
#[inline]
pub(super) fn is_partial(change: Change<'_>) -> bool {
    let mut columns = change.meta().schema().columns().iter().enumerate();
    change.op() == Op::Update
        && columns.any(|(index, column)| given(change, column, index).is_none())
}

impl DocumentEncoder {
    pub(super) fn new(
        schema: &Arc<TableSchema>,
        overrides: &Overrides,
        warnings: &Warnings,
    ) -> Result<Self> {
        let mut fields = Vec::new();
        for (index, column) in schema.columns().iter().enumerate() {
            // The server has that one beside the document, and refuses it inside.
            if column.name() == "_id" && schema.key() == [index] {
                continue;
            }
            let chosen = overrides.mappings.get(column.name()).cloned();
            let mapping = chosen.unwrap_or_else(|| mapping::of(column));
            let is_text =
                matches!(mapping::kind(&mapping), "text" | "wildcard" | "match_only_text");
            let is_quoted = is_text && *mapping::element(column.data_type()) == DataType::Json;
            let mut label = Vec::new();
            Native::write_value(Value::Text(column.name()), &mut label)?;
            label.push(b':');
            fields.push(Field { column: index, mapping, label, is_quoted, may_be_hidden: false });
        }
        let (schema, index) = (schema.clone(), overrides.index(schema)?.into());
        Ok(Self { schema, index, fields, warnings: warnings.clone() })
    }

    pub(super) fn name(&self, field: &Field) -> &str {
        self.schema.columns()[field.column].name()
    }

    /// The key's values with a `|` between them. One that the server would refuse is hashed.
    pub(super) fn id(&self, key: Row<'_>, out: &mut String) -> Result<()> {
        let (mut text, is_composite) = (std::mem::take(out).into_bytes(), key.values().len() > 1);
        text.clear();
        for (turn, (column, value)) in key.iter().enumerate() {
            text.extend((turn > 0).then_some(b'|'));
            let start = text.len();
            match value {
                Value::Text(own) => text.extend(own.as_bytes()),
                other => Native::write_value(other, &mut text)?,
            }
            if !matches!(value, Value::Text(_) | Value::Json(_)) && text[start..].starts_with(b"\"")
            {
                text.pop();
                text.remove(start);
            }
            if is_composite && !matches!(column.data_type(), DataType::Int(_) | DataType::UInt(_)) {
                for byte in text.split_off(start) {
                    text.extend(
                        matches!(byte, b'|' | b'\\').then_some(b'\\').into_iter().chain([byte]),
                    );
                }
            }
        }
        *out = match text.len() {
            1..=LONGEST_ID => String::from_utf8(text).map_err(Error::fatal)?,
            _ if self.fields.len() < self.schema.columns().len() => {
                return Err(
                    Error::fatal("an _id is 1 to 512 bytes").with_hint("give the key another name")
                );
            }
            _ => format!("sha256:{}", hex::encode(Sha256::digest(&text))),
        };
        Ok(())
    }

    /// What the change leaves out is taken from `stored`.
    #[inline]
    pub(super) fn write(
        &self,
        change: Change<'_>,
        stored: &Members<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        out.push(b'{');
        for (turn, field) in self.fields.iter().enumerate() {
            let column = &self.schema.columns()[field.column];
            out.extend((turn > 0).then_some(b','));
            out.extend_from_slice(&field.label);
            match given(change, column, field.column) {
                Some(value) => self.write_value(field, value, out)?,
                None if field.may_be_hidden && !stored.contains_key(column.name()) => {
                    return Err(Error::fatal(format!("an update leaves out {}, and so does the index's _source", column.name()))
                        .with_hint("keep it in _source, or have the source log whole rows and load the index again"));
                }
                None => write_raw(stored.get(column.name()).map_or("null", |it| it.get()), out),
            }
        }
        out.push(b'}');
        Ok(())
    }

    #[inline]
    pub(super) fn write_value(
        &self,
        field: &Field,
        value: Value<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let is_searchable = match value {
            Value::Json(text) if field.is_quoted => {
                return Native::write_value(Value::Text(text), out);
            }
            Value::Array(array) => return self.write_array(field, array, out),
            Value::Float32(number) => number.is_finite(),
            Value::Float64(number) => number.is_finite(),
            Value::Decimal(digits) => digits.ends_with(|it: char| it.is_ascii_digit()),
            Value::Date(date) => date.unix_days().is_some(),
            Value::DateTime(at) | Value::Timestamp(at) => at.date().unix_days().is_some(),
            Value::Infinity | Value::NegativeInfinity => false,
            _ => true,
        };
        if !is_searchable && field.mapping["ignore_malformed"] == true {
            self.warn(
                "elasticsearch_unindexed_value",
                field,
                "a value that is stored, and that no search finds",
            );
        }
        Native::write_value(value, out)
    }

    fn write_array(
        &self,
        field: &Field,
        array: cdc_core::Array<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        if array.lower_bound() != 1 {
            self.warn(
                "elasticsearch_array_bound",
                field,
                "an array whose first index is not 1, and is not kept",
            );
        }
        out.push(b'[');
        for (turn, element) in array.iter().enumerate() {
            out.extend((turn > 0).then_some(b','));
            self.write_value(field, element, out)?;
        }
        out.push(b']');
        Ok(())
    }

    #[cold]
    fn warn(&self, name: &'static str, field: &Field, what: &str) {
        let (table, column) = (self.schema.full_name(), self.name(field));
        self.warnings.raise(name, format_args!("{table}.{column} has {what}"));
    }
}
