//! Kafka Connect's schemas for a table.
//!
//! Its converter refuses a value that the schema does not describe, and Debezium alters such values
//! to suit. Here they are kept, and the one message has a schema that suits them.

use cdc_core::{Column, DataType, Error, Result, Row, TableSchema, Value, Warnings};

use super::{
    BinaryMode, Connector, DecimalMode, Modes,
    decimal::is_special,
    values::{Field, stand_in},
};
use crate::json::{Json, unknown};

pub(super) const DECIMAL: &str = "org.apache.kafka.connect.data.Decimal";
pub(super) const VARIABLE_DECIMAL: &str = "io.debezium.data.VariableScaleDecimal";
/// A precise decimal's place when it holds NaN or an infinity. It has the same parameters.
pub(super) const SPECIAL_DECIMAL: &str = "cdc.SpecialDecimal";
pub(super) const PRECISION: &str = "connect.decimal.precision";

/// Each is a field's name and type, with `?` if it is optional.
const SOURCE_START: &str = "version:string connector:string name:string ts_ms:int64";
const SOURCE_MIDDLE: &str = "db:string sequence:string? ts_us:int64? ts_ns:int64?";
const MYSQL_SOURCE: &str = "table:string? server_id:int64 gtid:string? file:string pos:int64 \
    row:int32 thread:int64? query:string?";
const POSTGRES_SOURCE: &str = "schema:string table:string txId:int64? lsn:int64? xmin:int64? \
    origin:string? origin_lsn:int64?";
const SNAPSHOT: &str = concat!(
    r#"{"type":"string","optional":true,"name":"io.debezium.data.Enum","version":1,"parameters":"#,
    r#"{"allowed":"true,first,first_in_data_collection,last_in_data_collection,last,false,incremental"},"#,
    r#""default":"false","field":"snapshot"},"#
);

pub(super) struct Schemas<'a> {
    pub(super) name: &'a str,
    pub(super) connector: Connector,
    pub(super) modes: &'a Modes,
    pub(super) warnings: &'a Warnings,
}

impl Schemas<'_> {
    pub(super) fn key(&self, table: &TableSchema) -> Result<Vec<u8>> {
        let mut out = b"{\"type\":\"struct\",\"fields\":[".to_vec();
        for index in table.key() {
            self.column(table, &table.columns()[*index], None, &mut out)?;
        }
        out.close(b']').raw(",\"optional\":false");
        self.named(table, "Key", &mut out).raw("}");
        Ok(out)
    }

    /// It suits these rows, and every row that is not [odd](Self::is_odd).
    pub(super) fn envelope(
        &self,
        table: &TableSchema,
        images: [Option<Row<'_>>; 2],
    ) -> Result<Vec<u8>> {
        let mut out = b"{\"type\":\"struct\",\"fields\":[".to_vec();
        for (field, row) in ["before", "after"].into_iter().zip(images) {
            out.raw("{\"type\":\"struct\",\"fields\":[");
            let mut values = row.iter().flat_map(Row::values);
            for column in table.columns() {
                let has_stand_in = stand_in(self.connector, column.data_type(), field == "before")
                    .is_some_and(|it| it != Value::Null);
                let odd = values.next().filter(|value| self.is_odd_value(column, *value));
                let odd = odd.filter(|odd| *odd != Value::Absent || !has_stand_in);
                self.column(table, column, odd, &mut out)?;
            }
            out.close(b']').raw(",\"optional\":true");
            self.named(table, "Value", &mut out).raw(",\"field\":").string(field).raw("},");
        }
        plain(SOURCE_START, out.raw("{\"type\":\"struct\",\"fields\":[")).raw(SNAPSHOT);
        let own = if self.connector == Connector::MySql { MYSQL_SOURCE } else { POSTGRES_SOURCE };
        plain(own, plain(SOURCE_MIDDLE, &mut out)).close(b']').raw(",\"optional\":false");
        let source = format!("io.debezium.connector.{}.Source", self.connector.name());
        semantic(&source, &mut out).raw(",\"field\":\"source\"},{\"type\":\"struct\",\"fields\":[");
        plain("id:string total_order:int64 data_collection_order:int64", &mut out).close(b']');
        semantic("event.block", out.raw(",\"optional\":true")).raw(",\"field\":\"transaction\"},");
        plain("op:string ts_ms:int64? ts_us:int64? ts_ns:int64?", &mut out).close(b']');
        self.named(table, "Envelope", out.raw(",\"optional\":false")).raw(",\"version\":2}");
        Ok(out)
    }

    pub(super) fn is_odd(&self, row: Row<'_>) -> bool {
        row.iter().any(|(column, value)| self.is_odd_value(column, value))
    }

    fn is_odd_value(&self, column: &Column, value: Value<'_>) -> bool {
        match (value, column.data_type()) {
            (Value::Null | Value::Absent, _) => !column.is_nullable(),
            (Value::Decimal(_), _) => self.has_special(value),
            (Value::Array(array), DataType::Array(element)) => {
                array.iter().any(|value| match value {
                    Value::Array(_) => true,
                    Value::Null => matches!(**element, DataType::Enum(_)),
                    _ => self.has_special(value),
                })
            }
            _ => false,
        }
    }

    fn has_special(&self, value: Value<'_>) -> bool {
        match value {
            Value::Decimal(text) => self.modes.decimals == DecimalMode::Precise && is_special(text),
            Value::Array(array) => array.iter().any(|element| self.has_special(element)),
            _ => false,
        }
    }

    fn named<'o>(&self, table: &TableSchema, part: &str, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
        out.raw(",\"name\":").string(&format!("{}.{}.{part}", self.name, table.full_name()))
    }

    fn column(
        &self,
        table: &TableSchema,
        column: &Column,
        odd: Option<Value<'_>>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let Self { connector, modes, warnings, .. } = *self;
        if odd.is_some_and(|odd| matches!(odd, Value::Array(_)) && self.has_special(odd)) {
            let (table, column) = (table.full_name(), column.name());
            return Err(Error::fatal(format!(
                "{table}.{column}: no schema allows NaN in this array"
            ))
            .with_hint("write decimals as strings"));
        }
        let is_optional = column.is_nullable() || matches!(odd, Some(Value::Null | Value::Absent));
        self.open(column, column.data_type(), is_optional, odd, out)?;
        if is_optional && !column.is_nullable() {
            out.raw(",\"cdc.required\":true");
        }
        let can_be_default = |value: &Value<'_>| match *value {
            Value::Null | Value::Array(_) => false,
            Value::Date(date) => date.unix_days().is_some(),
            Value::DateTime(at) | Value::Timestamp(at) => at.unix_micros().is_some(),
            _ => !self.has_special(*value) && !odd.is_some_and(|odd| self.has_special(odd)),
        };
        if let Some(default) = column.default_value().filter(can_be_default) {
            let field = Field { connector, modes, table: table.full_name(), column, warnings };
            field.write(column.data_type(), default, out.raw(",\"default\":"))?;
        }
        out.raw(",\"field\":").string(column.name()).raw("},");
        Ok(())
    }

    /// Writes all but the closing brace.
    fn open(
        &self,
        column: &Column,
        data_type: &DataType,
        is_optional: bool,
        odd: Option<Value<'_>>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let inner = match odd {
            Some(Value::Array(array)) => Some(array.iter().next().unwrap_or(Value::Null)),
            _ => None,
        };
        let element = match data_type {
            DataType::Array(element) => Some(&**element),
            _ => inner.map(|_| data_type),
        };
        let optional = if is_optional { ",\"optional\":true" } else { ",\"optional\":false" };
        if let Some(element) = element {
            let is_optional = odd.is_some() || !matches!(element, DataType::Enum(_));
            out.raw("{\"type\":\"array\",\"items\":");
            self.open(column, element, is_optional, inner, out)?;
            out.raw("}").raw(optional);
            return Ok(());
        }

        let is_special = odd.is_some_and(|odd| self.has_special(odd));
        let (kind, name, parameters) = self.scalar(column, data_type)?;
        let (kind, name) = if is_special { ("string", SPECIAL_DECIMAL) } else { (kind, name) };
        let (fields, doc) = match name {
            VARIABLE_DECIMAL => ("scale:int32 value:bytes", "Variable scaled decimal"),
            _ if *data_type == DataType::Geometry => ("wkb:bytes srid:int32?", "Geometry"),
            _ => ("x:double y:double wkb:bytes? srid:int32?", "Geometry (POINT)"),
        };
        out.raw("{\"type\":").string(kind);
        if kind == "struct" {
            plain(fields, out.raw(",\"fields\":[")).close(b']').raw(",\"doc\":").string(doc);
        }
        out.raw(optional);
        if !name.is_empty() {
            semantic(name, out);
        }
        if !parameters.is_empty() {
            out.raw(",\"parameters\":{");
            for (name, value) in parameters {
                out.string(name).raw(":").string(&value).raw(",");
            }
            out.close(b'}');
        }
        Ok(())
    }

    /// Its type, its semantic name if it has one, and its parameters.
    fn scalar(&self, column: &Column, data_type: &DataType) -> Result<Scalar> {
        use DataType::*;
        let Modes { decimals, binary, has_precise_unsigned, has_string_intervals, .. } =
            *self.modes;
        let allowed = |labels: &[String]| {
            let labels: Vec<_> = labels.iter().map(|label| label.replace(',', "\\,")).collect();
            vec![("allowed", labels.join(","))]
        };
        let bits = |length| ("bytes", "io.debezium.data.Bits", vec![("length", length)]);
        let (kind, name) = match *data_type {
            Bool | Bits(1) => ("boolean", ""),
            Int(..=16) | UInt(..=8) => ("int16", ""),
            Int(..=32) | UInt(..=24) => ("int32", ""),
            UInt(64) if has_precise_unsigned => {
                return Ok(("bytes", DECIMAL, vec![("scale", "0".into())]));
            }
            Int(_) | UInt(_) => ("int64", ""),
            Bits(length) => return Ok(bits(length.to_string())),
            BitString => {
                let length = column.source_type().split(['(', ')']).nth(1);
                return Ok(bits(length.map_or_else(|| i32::MAX.to_string(), String::from)));
            }
            Float32 => ("float", ""),
            Float64 => ("double", ""),
            Decimal(_) if decimals == DecimalMode::String => ("string", ""),
            Decimal(_) if decimals == DecimalMode::Double => ("double", ""),
            Decimal(None) => ("struct", VARIABLE_DECIMAL),
            Decimal(Some((digits, scale))) => {
                let mut parameters = vec![("scale", scale.to_string())];
                if column.source_type() != "money" {
                    parameters.push((PRECISION, digits.to_string()));
                }
                return Ok(("bytes", DECIMAL, parameters));
            }
            Text if column.source_type() == "xml" => ("string", "io.debezium.data.Xml"),
            Text => ("string", ""),
            Uuid => ("string", "io.debezium.data.Uuid"),
            Enum(ref labels) => return Ok(("string", "io.debezium.data.Enum", allowed(labels))),
            Set(ref labels) => return Ok(("string", "io.debezium.data.EnumSet", allowed(labels))),
            Bytes => (if binary == BinaryMode::Bytes { "bytes" } else { "string" }, ""),
            Json => ("string", "io.debezium.data.Json"),
            Year => ("int32", "io.debezium.time.Year"),
            Date => ("int32", "io.debezium.time.Date"),
            Time(..=3) if self.connector == Connector::Postgres => {
                ("int32", "io.debezium.time.Time")
            }
            Time(_) => ("int64", "io.debezium.time.MicroTime"),
            ZonedTime => ("string", "io.debezium.time.ZonedTime"),
            Interval if has_string_intervals => ("string", "io.debezium.time.Interval"),
            Interval => ("int64", "io.debezium.time.MicroDuration"),
            DateTime(..=3) => ("int64", "io.debezium.time.Timestamp"),
            DateTime(_) => ("int64", "io.debezium.time.MicroTimestamp"),
            Timestamp(_) => ("string", "io.debezium.time.ZonedTimestamp"),
            Geometry => ("struct", "io.debezium.data.geometry.Geometry"),
            Point => ("struct", "io.debezium.data.geometry.Point"),
            _ => return unknown(data_type),
        };
        Ok((kind, name, Vec::new()))
    }
}

type Scalar = (&'static str, &'static str, Vec<(&'static str, String)>);

fn semantic<'o>(name: &str, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
    out.raw(",\"name\":").string(name).raw(",\"version\":1")
}

fn plain<'o>(fields: &str, out: &'o mut Vec<u8>) -> &'o mut Vec<u8> {
    for (name, kind) in fields.split(' ').filter_map(|field| field.split_once(':')) {
        out.raw("{\"type\":").string(kind.trim_end_matches('?'));
        out.raw(",\"optional\":")
            .display(kind.ends_with('?'))
            .raw(",\"field\":")
            .string(name)
            .raw("},");
    }
    out
}
