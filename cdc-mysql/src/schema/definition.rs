//! A table as the server describes it, and what follows from that for the log and for the model.

use std::sync::Arc;

use cdc_core::{Column, DataType, Error, Result, TableSchema};
use serde::{Deserialize, Serialize};

use super::TableName;
use crate::binlog::{LoggedColumn, Storage};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Definition {
    pub(super) columns: Vec<ColumnDefinition>,
    pub(super) key: Vec<usize>,
    /// A logged statement may have redefined the table since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) in_doubt: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct ColumnDefinition {
    pub(super) name: String,
    /// As in `decimal(10,2) unsigned`.
    #[serde(rename = "type")]
    pub(super) type_text: String,
    pub(super) nullable: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) charset: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) max_bytes: Option<u64>,
    /// In a binary column, each character stands for one byte.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) labels: Vec<String>,
}

impl ColumnDefinition {
    pub(super) fn base_type(&self) -> &str {
        self.type_text.split(['(', ' ']).next().unwrap_or_default()
    }

    fn argument(&self, index: usize) -> u8 {
        let argument = self.type_text.split(['(', ',', ')']).nth(index + 1);
        argument.and_then(|digits| digits.parse().ok()).unwrap_or(0)
    }

    fn is_unsigned(&self) -> bool {
        self.type_text.contains(" unsigned")
    }

    pub(super) fn storage(&self) -> Result<Storage> {
        let max_bytes = self.max_bytes.and_then(|bytes| bytes.try_into().ok()).unwrap_or(0);
        Ok(match self.base_type() {
            "tinyint" => Storage::Integer { bytes: 1 },
            "smallint" => Storage::Integer { bytes: 2 },
            "mediumint" => Storage::Integer { bytes: 3 },
            "int" => Storage::Integer { bytes: 4 },
            "bigint" => Storage::Integer { bytes: 8 },
            "float" => Storage::Float,
            "double" => Storage::Double,
            "decimal" => Storage::Decimal { precision: self.argument(0), scale: self.argument(1) },
            "bit" => Storage::Bit { bits: self.argument(0) },
            "year" => Storage::Year,
            "date" => Storage::Date,
            "time" => Storage::Time { digits: self.argument(0) },
            "datetime" => Storage::DateTime { digits: self.argument(0) },
            "timestamp" => Storage::Timestamp { digits: self.argument(0) },
            "char" | "binary" => Storage::Char { max_bytes },
            "varchar" | "varbinary" => Storage::VarChar { max_bytes },
            "tinytext" | "tinyblob" => Storage::Blob { length_bytes: 1 },
            "text" | "blob" => Storage::Blob { length_bytes: 2 },
            "mediumtext" | "mediumblob" => Storage::Blob { length_bytes: 3 },
            "longtext" | "longblob" => Storage::Blob { length_bytes: 4 },
            "enum" => Storage::Enum { bytes: if self.labels.len() > 255 { 2 } else { 1 } },
            "set" => Storage::Set {
                bytes: if self.labels.len() > 32 { 8 } else { self.labels.len().div_ceil(8) as u8 },
            },
            "json" => Storage::Json,
            "vector" => Storage::Vector,
            "geometry" | "point" | "linestring" | "polygon" | "multipoint" | "multilinestring"
            | "multipolygon" | "geomcollection" | "geometrycollection" => Storage::Geometry,
            other => {
                return Err(Error::fatal(format!(
                    "column {} has the unsupported type {other}",
                    self.name
                )));
            }
        })
    }

    fn data_type(&self) -> Result<DataType> {
        let is_text = self.charset.is_some();
        Ok(match self.storage()? {
            Storage::Integer { bytes } if self.is_unsigned() => DataType::UInt(8 * bytes),
            Storage::Integer { bytes } => DataType::Int(8 * bytes),
            Storage::Float => DataType::Float32,
            Storage::Double => DataType::Float64,
            Storage::Decimal { precision, scale } => {
                DataType::Decimal(Some((precision.into(), scale.into())))
            }
            Storage::Bit { bits } => DataType::Bits(bits),
            Storage::Year => DataType::Year,
            Storage::Date => DataType::Date,
            Storage::Time { digits } => DataType::Time(digits),
            Storage::DateTime { digits } => DataType::DateTime(digits),
            Storage::Timestamp { digits } => DataType::Timestamp(digits),
            Storage::Enum { .. } if is_text => DataType::Enum(self.labels.clone()),
            Storage::Set { .. } if is_text => DataType::Set(self.labels.clone()),
            Storage::Json => DataType::Json,
            Storage::Geometry if self.base_type() == "point" => DataType::Point,
            Storage::Geometry => DataType::Geometry,
            Storage::Vector => DataType::Array(Box::new(DataType::Float32)),
            _ if is_text => DataType::Text,
            _ => DataType::Bytes,
        })
    }

    fn difference(
        &self,
        logged: &LoggedColumn,
        logged_charset: Option<&str>,
    ) -> Result<Option<String>> {
        let has_sign = !matches!(logged.storage, Storage::Year);
        // Servers before 8.0.30 call it by the other name.
        let same_charset = |logged: &str| {
            logged.replace("mb3", "")
                == self.charset.as_deref().unwrap_or("binary").replace("mb3", "")
        };
        Ok(Some(match logged {
            LoggedColumn { name: Some(name), .. } if *name != self.name => {
                format!("the name {name}")
            }
            _ if logged.storage != self.storage()? => format!("another type, {:?}", logged.storage),
            _ if logged.nullable != self.nullable => "another nullability".into(),
            _ if has_sign
                && logged.unsigned.is_some_and(|unsigned| unsigned != self.is_unsigned()) =>
            {
                "another signedness".into()
            }
            _ if !logged_charset.is_none_or(same_charset) => "another character set".into(),
            _ => return Ok(None),
        }))
    }
}

impl Definition {
    pub(crate) fn schema(&self, name: &TableName) -> Result<Arc<TableSchema>> {
        let columns = self.columns.iter().map(|column| {
            Ok(Column::new(&column.name, column.data_type()?, &column.type_text)
                .with_nullable(column.nullable))
        });
        let columns = columns.collect::<Result<_>>().map_err(|error| error.context(name))?;
        TableSchema::new(&name.database, &name.table, columns, self.key.clone())
    }

    /// The first way in which a table map disagrees with this.
    pub(super) fn difference<'a>(
        &self,
        logged: &[LoggedColumn],
        charset_of: impl Fn(u16) -> Option<&'a str>,
    ) -> Result<Option<String>> {
        if logged.len() != self.columns.len() {
            return Ok(Some(format!(
                "it has {} columns in the log and {} in the stored schema",
                logged.len(),
                self.columns.len()
            )));
        }
        for (column, logged) in self.columns.iter().zip(logged) {
            if let Some(found) =
                column.difference(logged, logged.collation.and_then(&charset_of))?
            {
                return Ok(Some(format!(
                    "column {} is stored as {}, and has {found} in the log",
                    column.name, column.type_text
                )));
            }
        }
        Ok(None)
    }

    pub(super) fn has_same_names_and_key(&self, other: &Self) -> bool {
        self.key == other.key
            && self
                .columns
                .iter()
                .map(|column| &column.name)
                .eq(other.columns.iter().map(|column| &column.name))
    }
}
