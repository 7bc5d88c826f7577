//! A column's `mysqlType` and `sqlType`.

use cdc_core::{Column, DataType};

/// Its own declaration if that reads back as its type, and otherwise the nearest that MySQL has.
pub(super) fn mysql_type(column: &Column) -> String {
    use DataType::*;
    if data_type(column.source_type()).as_ref() == Some(column.data_type()) {
        return column.source_type().into();
    }
    let integer = |bits| match bits {
        ..=8 => "tinyint",
        9..=16 => "smallint",
        17..=24 => "mediumint",
        25..=32 => "int",
        _ => "bigint",
    };
    match column.data_type() {
        Bool => "tinyint(1)".into(),
        Int(bits) => integer(*bits).into(),
        UInt(bits) => format!("{} unsigned", integer(*bits)),
        Bits(bits) => format!("bit({bits})"),
        Float32 => "float".into(),
        Float64 => "double".into(),
        Uuid => "char(36)".into(),
        Bytes => "longblob".into(),
        Array(_) => "json".into(),
        same @ (Decimal(_) | Enum(_) | Set(_) | Json | Year | Date | Time(_) | DateTime(_)
        | Timestamp(_) | Geometry | Point) => same.to_string(),
        _ => "longtext".into(),
    }
}

/// The code in `java.sql.Types`. That of an unsigned integer is of the next wider type.
pub(super) fn sql_type(mysql_type: &str) -> i32 {
    use DataType::*;
    match data_type(mysql_type) {
        Some(Int(..=8)) => -6,
        Some(Int(..=16) | UInt(..=8)) => 5,
        Some(Int(..=32) | UInt(..=24) | Enum(_)) => 4,
        Some(Int(_) | UInt(..=32)) => -5,
        Some(UInt(_) | Decimal(_)) => 3,
        Some(Bits(_) | Set(_)) => -7,
        Some(Float32) => 7,
        Some(Float64) => 8,
        Some(Date) => 91,
        Some(Time(_)) => 92,
        Some(DateTime(_) | Timestamp(_)) => 93,
        Some(Bytes | Geometry | Point) => 2004,
        Some(Text) if mysql_type.contains("text") => 2005,
        Some(Text) if mysql_type.starts_with("char") => 1,
        _ => 12,
    }
}

pub(super) fn data_type(mysql_type: &str) -> Option<DataType> {
    let lower = mysql_type.trim().to_ascii_lowercase();
    let name = lower.split(['(', ' ']).next()?;
    let inside = lower.split(['(', ')']).nth(1);
    let integer = |bits| match lower.contains("unsigned") || lower.contains("zerofill") {
        true => DataType::UInt(bits),
        false => DataType::Int(bits),
    };
    let with =
        |name: &str, default: &str| format!("{name}({})", inside.unwrap_or(default)).parse().ok();
    Some(match name {
        "tinyint" | "bool" | "boolean" => integer(8),
        "smallint" => integer(16),
        "mediumint" => integer(24),
        "int" | "integer" => integer(32),
        "bigint" => integer(64),
        "bit" if !lower.contains("varying") => with("bits", "1")?,
        "float" => DataType::Float32,
        "double" | "real" => DataType::Float64,
        "decimal" | "numeric" if inside.is_none() => DataType::Decimal(None),
        "decimal" | "numeric" => with("decimal", "")?,
        "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => DataType::Text,
        "uuid" | "inet4" | "inet6" => DataType::Text,
        "binary" | "varbinary" | "tinyblob" | "blob" | "mediumblob" | "longblob" | "vector" => {
            DataType::Bytes
        }
        "enum" | "set" => mysql_type[..=mysql_type.rfind(')')?].parse().ok()?,
        "json" => DataType::Json,
        "year" => DataType::Year,
        "date" => DataType::Date,
        "time" | "datetime" | "timestamp" if !lower.contains("zone") => with(name, "0")?,
        "point" => DataType::Point,
        "geometry" | "linestring" | "polygon" | "multipoint" | "multilinestring"
        | "multipolygon" | "geometrycollection" | "geomcollection" => DataType::Geometry,
        _ => return None,
    })
}
