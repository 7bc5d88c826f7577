//! What the decoders share. JSON is taken apart a level at a time, so that numbers keep their digits.

use std::{borrow::Cow, collections::HashMap, fmt, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use cdc_core::{
    BatchBuilder, Column, DataType, DateTime, Error, Op, Result, RowWriter, TableSchema, Value,
    model::Place,
};
use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, Visitor},
};
use serde_json::value::RawValue;

/// Postgres allows six dimensions.
pub(crate) const DEEPEST_ARRAY: usize = 8;
const MOST_CACHED_BYTES: usize = 16 << 20;

pub(crate) type Raw<'a> = &'a RawValue;

/// A string, which is borrowed unless it has an escape.
#[derive(Default, Deserialize)]
pub(crate) struct Text<'a>(#[serde(borrow)] pub(crate) Cow<'a, str>);

/// An object's members, in their order.
#[derive(Default)]
pub(crate) struct Members<'a>(pub(crate) Vec<(Text<'a>, Raw<'a>)>);

impl<'de: 'a, 'a> Deserialize<'de> for Members<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Collector;
        impl<'de> Visitor<'de> for Collector {
            type Value = Members<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
                let mut members = Vec::with_capacity(16);
                while let Some(member) = map.next_entry()? {
                    members.push(member);
                }
                Ok(Members(members))
            }
        }
        deserializer.deserialize_map(Collector)
    }
}

impl<'a> Members<'a> {
    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &*name.0)
    }

    /// Puts each in the cell of its column.
    pub(crate) fn place(&self, table: &TableSchema, cells: &mut [Option<Raw<'a>>]) -> Result<()> {
        let (columns, mut next) = (table.columns(), 0);
        for (Text(name), value) in &self.0 {
            let mut order = (next..columns.len()).chain(0..next);
            let index = order.find(|index| columns[*index].name() == name).ok_or_else(|| {
                let table = table.full_name();
                Error::fatal(format!("the schema of {table} has no column {name:.200}"))
            })?;
            (cells[index], next) = (Some(*value), index + 1);
        }
        Ok(())
    }

    /// A value for each column, or none.
    pub(crate) fn cells(&self, table: &TableSchema) -> Result<Vec<Option<Raw<'a>>>> {
        let mut cells = vec![None; table.columns().len()];
        self.place(table, &mut cells)?;
        Ok(cells)
    }
}

pub(crate) fn read<'a, T: Deserialize<'a>>(json: &'a [u8], what: &str) -> Result<T> {
    let wrong = |cause: &dyn fmt::Display| {
        Error::fatal(format!("it is not {what}: {:.300}", cause.to_string()))
    };
    // Checking all of it at once is quicker than string by string.
    let json = str::from_utf8(json).map_err(|cause| wrong(&cause))?;
    serde_json::from_str(json).map_err(|cause| wrong(&cause))
}

pub(crate) fn part<'a, T: Deserialize<'a>>(json: Raw<'a>) -> Option<T> {
    serde_json::from_str(json.get()).ok()
}

#[inline]
pub(crate) fn is_null(json: Raw<'_>) -> bool {
    json.get() == "null"
}

#[inline]
pub(crate) fn string(json: Raw<'_>) -> Option<Cow<'_, str>> {
    match json.get().strip_prefix('"')?.strip_suffix('"')? {
        text if text.contains('\\') => part::<String>(json).map(Cow::Owned),
        text => Some(text.into()),
    }
}

/// A string's contents, or a number or a truth as it is written.
#[inline]
pub(crate) fn scalar(json: Raw<'_>) -> Option<Cow<'_, str>> {
    match json.get().as_bytes().first()? {
        b'"' => string(json),
        b'{' | b'[' => None,
        _ => Some(json.get().into()),
    }
}

pub(crate) fn base64(json: Raw<'_>) -> Option<Vec<u8>> {
    STANDARD.decode(&*string(json)?).ok()
}

pub(crate) fn document(text: &str) -> Option<Value<'_>> {
    serde_json::from_str::<IgnoredAny>(text).ok().map(|_| Value::Json(text))
}

/// Pushes a row. A column with no cell is absent, and `push` is given the others that are not null.
#[inline]
pub(crate) fn push_row<'a>(
    table: &TableSchema,
    cells: &[Option<Raw<'a>>],
    row: &mut RowWriter<'_>,
    mut push: impl FnMut(usize, &DataType, Raw<'a>, &mut RowWriter<'_>) -> Option<()>,
) -> Result<()> {
    for (index, (column, cell)) in table.columns().iter().zip(cells).enumerate() {
        match cell {
            None => row.push(Value::Absent),
            Some(json) if is_null(json) => row.push(Value::Null),
            Some(json) => push(index, column.data_type(), json, row).ok_or_else(|| {
                let (table, kind) = (table.full_name(), column.data_type().to_string());
                let (name, json) = (column.name(), json.get());
                Error::fatal(format!("{table}, column {name}: {json:.100} is not a {kind:.100}"))
            })?,
        }
    }
    Ok(())
}

/// The error for a change whose rows do not suit its operation, or that cannot be told by its key.
pub(crate) fn check_rows(
    table: &TableSchema,
    op: Op,
    before: Option<&[Option<Raw<'_>>]>,
    after: Option<&[Option<Raw<'_>>]>,
) -> Result<()> {
    let lacks =
        |what: &str| Err(Error::fatal(format!("its {op} of {} has no {what}", table.full_name())));
    match (op, before, after) {
        (Op::Delete, None, _) => return lacks("old row"),
        (Op::Read | Op::Insert | Op::Update, _, None) => return lacks("new row"),
        _ => {}
    }
    let is_sent = |index: usize| before.into_iter().chain(after).any(|row| row[index].is_some());
    match table.key().iter().find(|index| !is_sent(**index)) {
        Some(index) => lacks(table.columns()[*index].name()),
        None => Ok(()),
    }
}

/// Gives a column the default that `push` pushes, if that is a value.
pub(crate) fn with_default(
    column: Column,
    push: impl FnOnce(&mut RowWriter<'_>) -> Option<()>,
) -> Result<Column> {
    let table = TableSchema::new("", "", vec![column.clone()], Vec::new())?;
    let wrong = || Error::fatal(format!("the default of {} does not suit its type", column.name()));
    let mut builder = BatchBuilder::new();
    builder.begin("0", DateTime::from_unix_micros(0), [])?;
    builder.change(&table, Op::Insert, Place::new(0), |row| push(row).ok_or_else(wrong))?;
    let batch = builder.finish();
    let value = batch.changes().find_map(|change| change.after()?.values().next());
    Ok(value.into_iter().fold(column, Column::with_default))
}

pub(crate) fn key_of(
    columns: &[Column],
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<usize>> {
    let index = |name: &str| {
        let found = columns.iter().position(|column| column.name() == name);
        found.ok_or_else(|| Error::fatal(format!("its key has {name:.200}, which is no column")))
    };
    names.into_iter().map(|name| index(name.as_ref())).collect()
}

/// What has been made of the schemas that messages repeat, by their text.
pub(crate) struct Cache<T> {
    made: HashMap<Vec<u8>, Arc<T>>,
    bytes: usize,
    latest: (Vec<u8>, Option<Arc<T>>),
    wanted: Vec<u8>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { made: HashMap::new(), bytes: 0, latest: (Vec::new(), None), wanted: Vec::new() }
    }
}

impl<T> Cache<T> {
    pub(crate) fn get<'a>(
        &mut self,
        texts: impl IntoIterator<Item = &'a [u8]>,
        make: impl FnOnce() -> Result<Arc<T>>,
    ) -> Result<Arc<T>> {
        self.wanted.clear();
        for text in texts {
            self.wanted.extend(text.len().to_le_bytes());
            self.wanted.extend_from_slice(text);
        }
        if let (text, Some(made)) = &self.latest
            && *text == self.wanted
        {
            return Ok(made.clone());
        }
        if !self.made.contains_key(&self.wanted) {
            let made = make()?;
            if self.bytes > MOST_CACHED_BYTES {
                (self.made, self.bytes) = Default::default();
            }
            self.bytes += self.wanted.len();
            self.made.insert(self.wanted.clone(), made);
        }
        let made = self.made[&self.wanted].clone();
        std::mem::swap(&mut self.latest.0, &mut self.wanted);
        Ok(self.latest.1.insert(made).clone())
    }
}
