//! From Kafka Connect's schema to a table's.

use std::{collections::HashMap, sync::Arc};

use cdc_core::{Column, DataType, Error, Result, TableSchema};
use serde::Deserialize;

use super::{
    Modes,
    read_values::Reader,
    schema::{DECIMAL, PRECISION, SPECIAL_DECIMAL, VARIABLE_DECIMAL},
};
use crate::decoding::{Raw, is_null, key_of, read, with_default};

/// For a decimal whose schema does not say. It holds any `money` or `BIGINT UNSIGNED`.
const USUAL_DIGITS: u16 = 38;

/// A table, and how to read each of its columns.
pub(super) struct Layout {
    pub(super) table: Arc<TableSchema>,
    pub(super) readers: Vec<Reader>,
    /// As JSON.
    pub(super) defaults: Vec<Option<String>>,
}

#[derive(Deserialize)]
struct Schema<'a> {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    optional: bool,
    /// It is optional only because this message lacks it.
    #[serde(default, rename = "cdc.required")]
    is_required: bool,
    #[serde(default)]
    name: String,
    #[serde(default)]
    field: String,
    #[serde(default)]
    parameters: HashMap<String, String>,
    #[serde(borrow)]
    default: Option<Raw<'a>>,
    #[serde(borrow, default)]
    fields: Vec<Schema<'a>>,
    #[serde(borrow)]
    items: Option<Box<Schema<'a>>>,
}

impl Layout {
    pub(super) fn given(table: Arc<TableSchema>, is_postgres: bool, modes: Modes) -> Self {
        let reader = |column: &Column| {
            let mut kind = column.data_type();
            while let DataType::Array(element) = kind {
                kind = element;
            }
            Reader { modes, has_millis: is_postgres && matches!(kind, DataType::Time(..=3)) }
        };
        let readers: Vec<_> = table.columns().iter().map(reader).collect();
        Self { defaults: vec![None; readers.len()], readers, table }
    }

    pub(super) fn described<'a>(
        namespace: &str,
        name: &str,
        schema: Raw<'_>,
        key: impl Iterator<Item = &'a str>,
    ) -> Result<Self> {
        let envelope: Schema<'_> = read(schema.get().as_bytes(), "a Kafka Connect schema")?;
        let row = envelope.fields.iter().find(|field| field.field == "after");
        let row = row.ok_or_else(|| Error::fatal("its schema has no field `after`"))?;
        let (mut columns, mut readers, mut defaults) = (Vec::new(), Vec::new(), Vec::new());
        for field in &row.fields {
            let mut element = field;
            while let Some(items) = &element.items {
                element = items;
            }
            let mut data_type = element.data_type().ok_or_else(|| {
                let Schema { kind, name, .. } = element;
                Error::fatal(format!("cannot read column {}, a {kind} {name}", field.field))
            })?;
            let reader =
                Reader { modes: Modes::default(), has_millis: data_type == DataType::Time(3) };
            if field.items.is_some() {
                data_type = DataType::Array(data_type.into());
            }
            let declared = field.parameters.get("__debezium.source.column.type");
            let source_type =
                declared.map_or_else(|| data_type.to_string(), |it| it.to_lowercase());
            let mut column = Column::new(&field.field, data_type.clone(), source_type)
                .with_nullable(field.optional && !field.is_required);
            if let Some(json) = field.default.filter(|json| !is_null(json)) {
                column = with_default(column, |row| reader.push(json, &data_type, 0, row))?;
            }
            columns.push(column);
            readers.push(reader);
            defaults.push(field.default.map(|json| json.get().into()));
        }
        let key = key_of(&columns, key)?;
        Ok(Self { table: TableSchema::new(namespace, name, columns, key)?, readers, defaults })
    }
}

impl Schema<'_> {
    fn data_type(&self) -> Option<DataType> {
        let parameter = |name: &str| self.parameters.get(name);
        let labels = || {
            let allowed = parameter("allowed")?.replace("\\,", "\0");
            Some(allowed.split(',').map(|label| label.replace('\0', ",")).collect())
        };
        let semantic = self.name.strip_prefix("io.debezium.");
        let semantic = semantic.or_else(|| self.name.strip_prefix("org.apache.kafka.connect."));
        Some(match (&*self.name, semantic.unwrap_or_default(), &*self.kind) {
            (VARIABLE_DECIMAL, ..) => DataType::Decimal(None),
            (SPECIAL_DECIMAL, ..) if self.parameters.is_empty() => DataType::Decimal(None),
            (DECIMAL | SPECIAL_DECIMAL, ..) => {
                let digits = parameter(PRECISION).map_or(Some(USUAL_DIGITS), |it| it.parse().ok());
                DataType::Decimal(Some((digits?, parameter("scale")?.parse().ok()?)))
            }
            (_, "data.Bits", _) => match parameter("length")?.parse() {
                Ok(length @ 1..=64) => DataType::Bits(length),
                _ => DataType::BitString,
            },
            (_, "data.Enum", _) => DataType::Enum(labels()?),
            (_, "data.EnumSet", _) => DataType::Set(labels()?),
            (_, "data.Json", _) => DataType::Json,
            (_, "data.Uuid", _) => DataType::Uuid,
            (_, "data.geometry.Geometry" | "data.geometry.Geography", _) => DataType::Geometry,
            (_, "data.geometry.Point", _) => DataType::Point,
            (_, "time.Year", _) => DataType::Year,
            (_, "time.Date" | "data.Date", _) => DataType::Date,
            (_, "time.Time" | "data.Time", _) => DataType::Time(3),
            (_, "time.MicroTime", _) => DataType::Time(6),
            (_, "time.Timestamp" | "data.Timestamp", _) => DataType::DateTime(3),
            (_, "time.MicroTimestamp", _) => DataType::DateTime(6),
            (_, "time.ZonedTimestamp", _) => DataType::Timestamp(6),
            (_, "time.ZonedTime", _) => DataType::ZonedTime,
            (_, "time.MicroDuration" | "time.Interval", _) => DataType::Interval,
            // Anything else keeps the form that it has in the message, such as a count of nanoseconds.
            (.., "boolean") => DataType::Bool,
            (.., "int8") => DataType::Int(8),
            (.., "int16") => DataType::Int(16),
            (.., "int32") => DataType::Int(32),
            (.., "int64") => DataType::Int(64),
            (.., "float" | "float32") => DataType::Float32,
            (.., "double" | "float64") => DataType::Float64,
            (.., "string") => DataType::Text,
            (.., "bytes") => DataType::Bytes,
            (.., "map" | "struct") => DataType::Json,
            _ => return None,
        })
    }
}
