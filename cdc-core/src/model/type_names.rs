//! A [`DataType`] as text, for messages and configs.

use std::{fmt, str::FromStr};

use super::schema::DataType;
use crate::error::{Error, Result};

const PLAIN: [(&str, DataType); 15] = [
    ("bool", DataType::Bool),
    ("bitstring", DataType::BitString),
    ("f32", DataType::Float32),
    ("f64", DataType::Float64),
    ("decimal", DataType::Decimal(None)),
    ("text", DataType::Text),
    ("uuid", DataType::Uuid),
    ("bytes", DataType::Bytes),
    ("json", DataType::Json),
    ("year", DataType::Year),
    ("date", DataType::Date),
    ("zonedtime", DataType::ZonedTime),
    ("interval", DataType::Interval),
    ("geometry", DataType::Geometry),
    ("point", DataType::Point),
];
const DEEPEST_ARRAY: usize = 8;

/// As in `i32`, `u8`, `bits(10)`, `f64`, `decimal(12,2)`, `enum('a','b')`, `datetime(6)` and
/// `text[]`. The others are the variant's name in lower case.
impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let quoted = |labels: &[String]| {
            let each = labels.iter().map(|label| format!("'{}'", label.replace('\'', "''")));
            each.collect::<Vec<_>>().join(",")
        };
        match self {
            Self::Int(bits) => write!(f, "i{bits}"),
            Self::UInt(bits) => write!(f, "u{bits}"),
            Self::Bits(bits) => write!(f, "bits({bits})"),
            Self::Decimal(Some((digits, scale))) => write!(f, "decimal({digits},{scale})"),
            Self::Enum(labels) => write!(f, "enum({})", quoted(labels)),
            Self::Set(labels) => write!(f, "set({})", quoted(labels)),
            Self::Time(digits) => write!(f, "time({digits})"),
            Self::DateTime(digits) => write!(f, "datetime({digits})"),
            Self::Timestamp(digits) => write!(f, "timestamp({digits})"),
            Self::Array(element) => write!(f, "{element}[]"),
            _ => f.write_str(PLAIN.iter().find(|(_, it)| it == self).ok_or(fmt::Error)?.0),
        }
    }
}

/// Reads what `Display` writes.
impl FromStr for DataType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let element = text.trim().trim_end_matches("[]");
        let depth = (text.trim().len() - element.len()) / 2;
        let element = scalar(element).filter(|_| depth <= DEEPEST_ARRAY).ok_or_else(|| {
            Error::fatal(format!("there is no type {text:.100}")).with_hint(format!(
                "the types are i8 to i64, u8 to u64, bits(N), decimal(P,S), enum('a','b'), \
                 set('a','b'), time(P), datetime(P), timestamp(P), {}, and arrays, as in i32[]",
                PLAIN.map(|(name, _)| name).join(", ")
            ))
        })?;
        Ok((0..depth).fold(element, |element, _| Self::Array(element.into())))
    }
}

fn scalar(text: &str) -> Option<DataType> {
    let width = |bits: &str| bits.trim().parse().ok().filter(|bits| (1..=64).contains(bits));
    let Some((name, rest)) = text.split_once('(') else {
        let name = text.to_ascii_lowercase();
        let plain = PLAIN.into_iter().find(|(plain, _)| *plain == name).map(|(_, it)| it);
        return plain
            .or_else(|| width(name.strip_prefix('i')?).map(DataType::Int))
            .or_else(|| width(name.strip_prefix('u')?).map(DataType::UInt));
    };
    let inside = rest.strip_suffix(')')?.trim();
    let digits = || inside.parse().ok().filter(|digits| *digits <= 6);
    match &*name.trim().to_ascii_lowercase() {
        "bits" => width(inside).map(DataType::Bits),
        "decimal" => {
            let (digits, scale) = inside.split_once(',').unwrap_or((inside, "0"));
            Some(DataType::Decimal(Some((digits.trim().parse().ok()?, scale.trim().parse().ok()?))))
        }
        "enum" => labels(inside).map(DataType::Enum),
        "set" => labels(inside).map(DataType::Set),
        "time" => digits().map(DataType::Time),
        "datetime" => digits().map(DataType::DateTime),
        "timestamp" => digits().map(DataType::Timestamp),
        _ => None,
    }
}

fn labels(mut rest: &str) -> Option<Vec<String>> {
    let mut labels = Vec::new();
    while !rest.is_empty() {
        let mut pieces = Vec::new();
        while let Some(open) = rest.strip_prefix('\'') {
            let piece;
            (piece, rest) = open.split_once('\'')?;
            pieces.push(piece);
        }
        labels.push(Some(pieces.join("'")).filter(|_| !pieces.is_empty())?);
        rest = rest.trim_start();
        rest = rest.strip_prefix(',').unwrap_or(rest).trim_start();
    }
    Some(labels)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_reads_back_and_others_are_refused() {
        let labels = vec!["it's".into(), String::new(), "a,b)[]".into(), "''".into()];
        let others = [
            DataType::Int(24),
            DataType::UInt(64),
            DataType::Bits(1),
            DataType::Decimal(Some((3, -2))),
            DataType::Set(Vec::new()),
            DataType::Time(0),
            DataType::DateTime(3),
            DataType::Timestamp(6),
            DataType::Array(DataType::Array(DataType::Enum(labels).into()).into()),
        ];
        for data_type in PLAIN.map(|(_, it)| it).into_iter().chain(others) {
            assert_eq!(data_type.to_string().parse::<DataType>().unwrap(), data_type);
        }
        for name in ["int", "i65", "timestamp", "time(7)", "enum(a)", "enum('a)", "[]", ""] {
            assert!(name.parse::<DataType>().is_err(), "{name}");
        }
    }
}
