//! Types, casts and literals, and where the two engines differ in them.

use std::fmt::Write;

use cdc_core::DataType;

use crate::files::format::{Encoding, Literal};

/// What runs a [`HiveScript`](crate::HiveScript).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HiveEngine {
    /// Hive 4 or later. It has no type for an instant, so it should run in UTC.
    Hive,
    /// Spark 3.4 or later, with a Hive metastore.
    Spark,
}

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    pub(super) engine: HiveEngine,
    pub(super) encoding: Encoding,
}

/// Whatever a shell of either engine might act on, such as `;` or `${`, is escaped.
pub(super) fn string(text: &str) -> String {
    let mut literal = String::from("'");
    for unit in text.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii_alphanumeric() || b" _./:=+-,".contains(&byte) => {
                literal.push(byte.into());
            }
            _ => _ = write!(literal, "\\u{unit:04x}"),
        }
    }
    literal + "'"
}

pub(super) fn strings<'a>(texts: impl IntoIterator<Item = &'a str>) -> String {
    texts.into_iter().map(string).collect::<Vec<_>>().join(", ")
}

fn is_number(field: &DataType) -> bool {
    use DataType::*;
    matches!(field, Int(_) | UInt(_) | Decimal(Some(_)) | Float32 | Float64)
}

impl Dialect {
    pub(super) fn is_spark(self) -> bool {
        self.engine == HiveEngine::Spark
    }

    /// Without these, a date before 1582 is refused or moved, and so is a time that the engine's zone
    /// skips.
    pub(super) fn settings(self) -> Vec<String> {
        let hive = [
            "hive.parquet.date.proleptic.gregorian=true",
            "hive.parquet.date.proleptic.gregorian.default=true",
            "hive.parquet.write.int64.timestamp=true",
        ];
        let spark = [
            "spark.sql.parquet.datetimeRebaseModeInRead=CORRECTED",
            "spark.sql.parquet.datetimeRebaseModeInWrite=CORRECTED",
            "spark.sql.parquet.outputTimestampType=TIMESTAMP_MICROS",
        ];
        self.pick(hive, spark).map(|setting| format!("SET {setting}")).into()
    }

    /// Each engine reads these its own way from text, so the merge converts them.
    fn is_logged_as_string(self, field: &DataType) -> bool {
        use DataType::*;
        self.encoding != Encoding::Parquet
            && matches!(field, Date | DateTime(_) | Timestamp(_) | Bytes)
    }

    pub(super) fn logged_type(self, field: &DataType) -> String {
        match field {
            DataType::Array(element) => format!("ARRAY<{}>", self.logged_type(element)),
            _ if self.is_logged_as_string(field) => "STRING".into(),
            _ => self.merged_type(field),
        }
    }

    /// Hive cannot convert each element of an array.
    fn merged_element(self, element: &DataType) -> &DataType {
        if self.is_logged_as_string(element) && !self.is_spark() {
            &DataType::Text
        } else {
            element
        }
    }

    fn merged_type(self, field: &DataType) -> String {
        match field {
            DataType::Decimal(Some((digits, scale))) => {
                return format!("DECIMAL({digits},{scale})");
            }
            DataType::Array(element) => {
                return format!("ARRAY<{}>", self.merged_type(self.merged_element(element)));
            }
            DataType::Bool => "BOOLEAN",
            DataType::Int(8) => "TINYINT",
            DataType::Int(16) => "SMALLINT",
            DataType::Int(32) => "INT",
            DataType::Int(_) => "BIGINT",
            DataType::UInt(_) => "DECIMAL(20,0)",
            DataType::Float32 => "FLOAT",
            DataType::Float64 => "DOUBLE",
            DataType::Bytes => "BINARY",
            DataType::Date => "DATE",
            DataType::DateTime(_) if self.is_spark() => "TIMESTAMP_NTZ",
            DataType::DateTime(_) | DataType::Timestamp(_) => "TIMESTAMP",
            _ => "STRING",
        }
        .into()
    }

    /// From a field's type in the log to its type in a merged table.
    pub(super) fn decode(self, logged: String, field: &DataType) -> String {
        match (field, self.encoding) {
            (DataType::Array(element), _)
                if self.is_logged_as_string(self.merged_element(element)) =>
            {
                format!(
                    "transform({logged}, `_cdc_it` -> {})",
                    self.decode("`_cdc_it`".into(), element)
                )
            }
            _ if !self.is_logged_as_string(field) => logged,
            (DataType::DateTime(_) | DataType::Timestamp(_), Encoding::JsonLines) => {
                self.parse(format!("translate({logged}, 'TZ', ' ')"), field)
            }
            _ => self.parse(logged, field),
        }
    }

    /// From the form that Hive's text has.
    fn parse(self, text: String, field: &DataType) -> String {
        match (field, &*self.merged_type(field)) {
            (DataType::Bytes, _) => format!("unbase64({text})"),
            (DataType::Timestamp(_), _) if self.is_spark() => {
                format!("CAST(concat({text}, 'Z') AS TIMESTAMP)")
            }
            (_, "STRING") => text,
            (_, name) => format!("CAST({text} AS {name})"),
        }
    }

    pub(super) fn literal(self, value: &Literal, field: &DataType) -> String {
        let (Literal::List(values), DataType::Array(kind)) = (value, field) else {
            let text = if let Literal::Text(text) = value { string(text) } else { "NULL".into() };
            return self.parse(text, field);
        };
        let kind = self.merged_element(kind);
        let element = |value: &Option<Literal>| match value {
            Some(value) => self.literal(value, kind),
            None => format!("CAST(NULL AS {})", self.merged_type(kind)),
        };
        match &values[..] {
            // Neither `array()` nor a cast gives an empty array its type in both engines.
            [] => format!("{}(array({}), 1, 0)", self.pick("array_slice", "slice"), element(&None)),
            _ => format!("array({})", values.iter().map(element).collect::<Vec<_>>().join(", ")),
        }
    }

    pub(super) fn pick<T>(self, hive: T, spark: T) -> T {
        if self.is_spark() { spark } else { hive }
    }

    /// From one merged type to another, or NULL for a value that has no such form.
    pub(super) fn convert(self, value: String, from: &DataType, to: &DataType) -> Option<String> {
        let (cast, name) = (self.pick("CAST", "try_cast"), self.merged_type(to));
        match (from, to) {
            _ if self.merged_type(from) == name => Some(value),
            _ if is_number(from) && is_number(to) => Some(format!("{cast}({value} AS {name})")),
            (DataType::Array(_), _) | (_, DataType::Array(_)) => None,
            _ => Some(format!("{cast}(CAST({value} AS STRING) AS {name})")),
        }
    }
}
