//! From a row to a document and its id.

use std::{collections::BTreeMap, sync::Arc};

use cdc_core::{Column, DataType, Error, Result, Row, TableSchema, Value, Warnings};
use cdc_formats::Native;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::{mapping, names::field_names, options::Overrides};
use crate::mirror::{Cell, Origin, Prepared};

const LONGEST_ID: usize = 512;

type Members<'a> = BTreeMap<String, &'a RawValue>;

/// How the rows of one schema are written.
pub(super) struct DocumentEncoder {
    pub(super) schema: Arc<TableSchema>,
    pub(super) index: Arc<str>,
    pub(super) fields: Vec<Field>,
    pub(super) origin: Option<Origin>,
    /// What starts each id, and what starts each document.
    starts: (Vec<u8>, Vec<u8>),
    /// A SET goes as one string.
    pub(super) joins_sets: bool,
    warnings: Warnings,
}

pub(super) struct Field {
    pub(super) column: usize,
    pub(super) name: String,
    pub(super) mapping: serde_json::Value,
    /// Its name, with the colon.
    label: Vec<u8>,
    /// JSON goes as a string.
    is_quoted: bool,
    is_set: bool,
    /// The index may keep it out of the documents that it gives back.
    pub(super) may_be_hidden: bool,
    /// The index finds documents by its exact value.
    pub(super) is_searchable: bool,
}

pub(super) fn members(document: &[u8]) -> Result<Members<'_>> {
    serde_json::from_slice(document)
        .map_err(|cause| Error::fatal(cause).context("a stored document"))
}

/// Another writer may have put line breaks in it.
pub(super) fn write_raw(json: &[u8], out: &mut Vec<u8>) {
    json.split(|byte| matches!(byte, b'\n' | b'\r')).for_each(|line| out.extend(line));
}

pub(super) fn write_members<'a>(
    members: impl Iterator<Item = (&'a str, &'a [u8])>,
    out: &mut Vec<u8>,
) -> Result<()> {
    out.push(b'{');
    for (turn, (name, json)) in members.enumerate() {
        out.extend((turn > 0).then_some(b','));
        Native::write_value(Value::Text(name), out)?;
        out.push(b':');
        write_raw(json, out);
    }
    out.push(b'}');
    Ok(())
}

/// For a part of an id that has several.
fn escape_from(start: usize, id: &mut Vec<u8>) {
    for byte in id.split_off(start) {
        id.extend(matches!(byte, b'|' | b'\\').then_some(b'\\').into_iter().chain([byte]));
    }
}

/// What decides how a column is written and indexed. It stands as the column's type in the record.
pub(super) struct FieldType {
    pub(super) data_type: DataType,
    pub(super) mapping: serde_json::Value,
}

impl FieldType {
    pub(super) fn of(column: &Column, overrides: &Overrides) -> Self {
        let chosen = overrides.mappings.get(column.name()).cloned();
        Self {
            data_type: column.data_type().clone(),
            mapping: chosen.unwrap_or_else(|| mapping::of(column)),
        }
    }

    pub(super) fn from_json(text: &str) -> Result<Self> {
        let (data_type, mapping): (String, _) = serde_json::from_str(text)
            .map_err(|cause| Error::fatal(cause).context("the index's record is damaged"))?;
        Ok(Self { data_type: data_type.parse()?, mapping })
    }

    pub(super) fn to_json(&self) -> String {
        let mut json = serde_json::json!([self.data_type.to_string(), self.mapping]);
        json.sort_all_objects();
        json.to_string()
    }

    /// Whether it is JSON that goes as a string.
    pub(super) fn is_quoted(&self) -> bool {
        let is_text =
            matches!(mapping::kind(&self.mapping), "text" | "wildcard" | "match_only_text");
        is_text && *mapping::element(&self.data_type) == DataType::Json
    }
}

impl DocumentEncoder {
    pub(super) fn new(
        Prepared { table: schema, location, origin, .. }: &Prepared,
        overrides: &Overrides,
        warnings: &Warnings,
    ) -> Result<Self> {
        let mut fields = Vec::new();
        for (index, (column, name)) in schema.columns().iter().zip(field_names(schema)).enumerate()
        {
            // The server has that one beside the document, and refuses it inside.
            if column.name() == "_id" && schema.key() == [index] && origin.is_none() {
                continue;
            }
            let field_type = FieldType::of(column, overrides);
            let (is_quoted, mapping) = (field_type.is_quoted(), field_type.mapping);
            let mut label = Vec::new();
            Native::write_value(Value::Text(&name), &mut label)?;
            label.push(b':');
            fields.push(Field {
                column: index,
                name,
                mapping,
                label,
                is_quoted,
                is_set: matches!(column.data_type(), DataType::Set(_)),
                may_be_hidden: false,
                is_searchable: false,
            });
        }
        let (mut id, mut document) = (Vec::new(), vec![b'{']);
        if let Some(Origin { column, name }) = origin {
            id.extend(name.bytes());
            escape_from(0, &mut id);
            id.push(b'|');
            Native::write_value(Value::Text(column), &mut document)?;
            document.push(b':');
            Native::write_value(Value::Text(name), &mut document)?;
            document.extend(fields.first().map(|_| b','));
        }
        Ok(Self {
            schema: schema.clone(),
            index: location.name.as_str().into(),
            fields,
            origin: origin.clone(),
            starts: (id, document),
            joins_sets: false,
            warnings: warnings.clone(),
        })
    }

    pub(super) fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    /// By the source's name for its column.
    pub(super) fn field_of(&self, column: &str) -> Option<&Field> {
        self.fields.iter().find(|field| self.schema.columns()[field.column].name() == column)
    }

    /// The names of those that hold JSON and are not indexed.
    pub(super) fn opaque_fields(&self) -> Vec<String> {
        let opaque = self.fields.iter().filter(|field| field.mapping["enabled"] == false);
        opaque.map(|field| field.name.clone()).collect()
    }

    /// For a row of a table with no key.
    pub(super) fn write_change_id(&self, id: impl std::fmt::Display, text: &mut Vec<u8>) {
        text.extend(self.starts.0.iter().copied().chain(id.to_string().bytes()));
    }

    /// The key's values with a `|` between them. One that the server would refuse is hashed.
    pub(super) fn write_id(&self, key: Row<'_>, text: &mut Vec<u8>) -> Result<()> {
        let (first, is_composite) = (text.len(), key.values().len() > 1);
        text.extend_from_slice(&self.starts.0);
        for (turn, (column, value)) in key.iter().enumerate() {
            text.extend((turn > 0).then_some(b'|'));
            let start = text.len();
            match value {
                Value::Text(own) => text.extend(own.as_bytes()),
                other => Native::write_value(other, text)?,
            }
            if !matches!(value, Value::Text(_) | Value::Json(_)) && text[start..].starts_with(b"\"")
            {
                text.pop();
                text.remove(start);
            }
            if is_composite && !matches!(column.data_type(), DataType::Int(_) | DataType::UInt(_)) {
                escape_from(start, text);
            }
        }
        match text.len() - first {
            1..=LONGEST_ID => {}
            _ if self.fields.len() < self.schema.columns().len() => {
                let error =
                    Error::fatal("an _id is 1 to 512 bytes").with_hint("give the key another name");
                return Err(error.into_refusal());
            }
            _ => {
                let digest = Sha256::digest(text.split_off(first));
                text.extend(format!("sha256:{}", hex::encode(digest)).bytes());
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn write(&self, cells: &[Cell<'_>], out: &mut Vec<u8>) -> Result<()> {
        out.extend_from_slice(&self.starts.1);
        for (turn, field) in self.fields.iter().enumerate() {
            out.extend((turn > 0).then_some(b','));
            out.extend_from_slice(&field.label);
            match cells[field.column] {
                Cell::Value(Value::Absent) => out.extend(b"null"),
                Cell::Value(value) => self.write_value(field, value, out)?,
                Cell::Stored(json) => write_raw(json, out),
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
            Value::Text(members) if field.is_set && !self.joins_sets => {
                return write_set(members, out);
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
        let (table, column) = (self.schema.full_name(), &field.name);
        self.warnings.raise(name, format_args!("{table}.{column} has {what}"));
    }
}

/// So a search finds each member. None can have a comma.
fn write_set(members: &str, out: &mut Vec<u8>) -> Result<()> {
    out.push(b'[');
    for (turn, member) in members.split_terminator(',').enumerate() {
        out.extend((turn > 0).then_some(b','));
        Native::write_value(Value::Text(member), out)?;
    }
    out.push(b']');
    Ok(())
}
