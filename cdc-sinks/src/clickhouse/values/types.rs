//! The types that can be written, their names, and which of them holds which.

use std::fmt;

use cdc_core::{DataType, Error, Result};

use super::{Zone, time::Years};
use crate::clickhouse::features::{Feature, Features};

const MOST_DIGITS: u8 = 76;
const LONGEST_NAME: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Type {
    pub(super) base: Base,
    pub(crate) is_nullable: bool,
    is_low_cardinality: bool,
    pub(super) years: Years,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Base {
    Bool,
    Int { bits: u8, is_signed: bool },
    Float32,
    Float64,
    Decimal { digits: u8, scale: u8 },
    String,
    FixedString(u16),
    Uuid,
    Date,
    Date32,
    DateTime(Zone),
    DateTime64(u8, Zone),
    Time64(u8),
    Array(Box<Type>),
}

impl Type {
    fn plain(base: Base) -> Self {
        Self { base, is_nullable: false, is_low_cardinality: false, years: Years::All }
    }

    /// The one that a column has by default, before its nullability.
    pub(crate) fn of(data_type: &DataType, zone: &Zone) -> Self {
        let int = |bits: u8, is_signed| Base::Int {
            bits: bits.clamp(8, 64).next_power_of_two(),
            is_signed,
        };
        let base = match *data_type {
            DataType::Bool => Base::Bool,
            DataType::Int(bits) => int(bits, true),
            DataType::UInt(bits) | DataType::Bits(bits) => int(bits, false),
            DataType::Year => int(16, false),
            DataType::Float32 => Base::Float32,
            DataType::Float64 => Base::Float64,
            DataType::Decimal(Some((digits, scale))) => {
                // Postgres allows a scale below zero, or above the precision.
                let whole = (i32::from(digits) - i32::from(scale)).max(0);
                let scale = i32::from(scale.max(0));
                decimal((whole + scale).into(), scale.into()).unwrap_or(Base::String)
            }
            DataType::Uuid => Base::Uuid,
            DataType::Date => Base::Date32,
            DataType::Time(digits) => Base::Time64(digits.min(9)),
            DataType::DateTime(digits) | DataType::Timestamp(digits) => {
                Base::DateTime64(digits.min(9), zone.clone())
            }
            DataType::Array(ref element) => {
                Base::Array(Box::new(Self::of(element, zone).or_null(true)))
            }
            _ => Base::String,
        };
        Self { is_low_cardinality: matches!(data_type, DataType::Enum(_)), ..Self::plain(base) }
    }

    fn map_elements(self, change: &impl Fn(Self) -> Self) -> Self {
        match self.base {
            Base::Array(element) => {
                Self { base: Base::Array(element.map_elements(change).into()), ..self }
            }
            _ => change(self),
        }
    }

    pub(crate) fn with_time_as_text(self) -> Self {
        self.map_elements(&|it| match it.base {
            Base::Time64(_) => Self { base: Base::String, ..it },
            _ => it,
        })
    }

    /// The same type, which holds only what it can without these.
    pub(crate) fn without(self, features: &Features) -> Self {
        let years = if features.contains(&Feature::AllYears) { Years::Near } else { Years::All };
        self.map_elements(&|it| Self { years, ..it })
    }

    /// SQL for whether a value of it is outside the [near](Years::Near) years, if one can be.
    pub(crate) fn is_far_date(&self, value: &str) -> Option<String> {
        let (count, (least, most)) = match &self.base {
            Base::Array(element) => {
                let is_far = element.is_far_date("element")?;
                return Some(format!("arrayExists(element -> ifNull({is_far}, 0), {value})"));
            }
            Base::Date32 => ("toInt32", Years::Near.days()),
            Base::DateTime64(_, zone) => ("toUnixTimestamp64Micro", Years::Near.micros(zone)),
            _ => return None,
        };
        Some(format!("({count}({value}) NOT BETWEEN {least} AND {most})"))
    }

    /// An array cannot be NULL.
    pub(crate) fn or_null(self, is_nullable: bool) -> Self {
        let is_nullable = self.is_nullable || (is_nullable && !self.is_array());
        Self { is_nullable, ..self }
    }

    pub(super) fn is_array(&self) -> bool {
        matches!(self.base, Base::Array(_))
    }

    pub(crate) fn is_string(&self) -> bool {
        self.base == Base::String
    }

    /// A TTL can go by such a column.
    pub(crate) fn is_temporal(&self) -> bool {
        matches!(self.base, Base::Date | Base::Date32 | Base::DateTime(_) | Base::DateTime64(..))
    }

    /// SQL that compares a column of this type with a value of the source's, as
    /// [`RemovedRows`](cdc_core::model::RemovedRows) counts it. Counts are compared, since a literal
    /// outside the type's range would be clamped.
    pub(crate) fn comparison(
        &self,
        column: &str,
        operator: &str,
        source: &DataType,
        count: i64,
    ) -> Option<String> {
        let (counted, count) = match (&self.base, source) {
            (Base::Int { .. }, DataType::Int(_) | DataType::UInt(_)) => (column.into(), count),
            (Base::Date | Base::Date32, DataType::Date) => (format!("toInt32({column})"), count),
            (Base::DateTime64(_, zone), DataType::DateTime(_) | DataType::Timestamp(_)) => {
                let count = match source {
                    DataType::DateTime(_) => zone.instant(count).filter(|(_, exists)| *exists)?.0,
                    _ => count,
                };
                (format!("toUnixTimestamp64Micro({column})"), count)
            }
            _ => return None,
        };
        Some(format!("{counted} {operator} {count}"))
    }

    /// Whether ClickHouse converts every value of `other` to this type with no change.
    pub(crate) fn holds(&self, other: &Self) -> bool {
        use Base::*;
        let holds_values = match (&self.base, &other.base) {
            (Int { bits, is_signed }, Int { bits: fewer, is_signed: was_signed }) => {
                (bits >= fewer && is_signed == was_signed) || (bits > fewer && *is_signed)
            }
            (Float64, Float32) => true,
            (Decimal { digits, scale }, Decimal { digits: fewer, scale: less }) => {
                scale >= less && digits - scale >= fewer - less
            }
            (DateTime64(digits @ ..=6, zone), DateTime64(fewer, same)) => {
                digits >= fewer && zone == same
            }
            (Time64(digits), Time64(fewer)) => digits >= fewer,
            (Array(element), Array(narrower)) => element.holds(narrower),
            (base, other) => base == other,
        };
        holds_values && (self.is_nullable || !other.is_nullable)
    }

    /// A date and time that names no zone is in `zone`.
    pub(crate) fn parse(name: &str, zone: &Zone) -> Result<Self> {
        let parsed = Some(name).filter(|name| name.len() <= LONGEST_NAME);
        parsed.and_then(|name| Self::recognise(name, zone)).ok_or_else(|| {
            Error::fatal(format!("cannot write the type {name:.LONGEST_NAME$}")).with_hint(
                "the types are Bool, Int8 to UInt64, Float32, Float64, Decimal(P, S), String, \
                 FixedString(N), UUID, Date, Date32, DateTime('zone'), DateTime64(P, 'zone'), \
                 Time64(P), and Array, Nullable and LowCardinality of those",
            )
        })
    }

    fn recognise(text: &str, default_zone: &Zone) -> Option<Self> {
        let (name, inside) = match text.trim().split_once('(') {
            Some((name, rest)) => (name.trim(), rest.strip_suffix(')')?.trim()),
            None => (text.trim(), ""),
        };
        let name = name.to_ascii_lowercase();
        let inner = || Self::recognise(inside, default_zone);
        let zone = |quoted: &[&str]| match quoted {
            [] => Some(default_zone.clone()),
            [quoted] => Zone::named(quoted.strip_prefix('\'')?.strip_suffix('\'')?).ok(),
            _ => None,
        };
        let fraction = |digits: &str| digits.parse().ok().filter(|digits| *digits <= 9);
        let arguments: Vec<_> = inside.split_terminator(',').map(str::trim).collect();
        Some(Self::plain(match (&*name, &arguments[..]) {
            ("nullable", _) => return inner().map(|inner| inner.or_null(true)),
            ("lowcardinality", _) => {
                let inner = inner().filter(|inner| !inner.is_array())?;
                return Some(Self { is_low_cardinality: true, ..inner });
            }
            ("array", _) => Base::Array(Box::new(inner()?)),
            ("bool" | "boolean", []) => Base::Bool,
            ("float32", []) => Base::Float32,
            ("float64", []) => Base::Float64,
            ("decimal", [digits, scale]) => decimal(digits.parse().ok()?, scale.parse().ok()?)?,
            ("decimal32", [scale]) => decimal(9, scale.parse().ok()?)?,
            ("decimal64", [scale]) => decimal(18, scale.parse().ok()?)?,
            ("decimal128", [scale]) => decimal(38, scale.parse().ok()?)?,
            ("decimal256", [scale]) => decimal(76, scale.parse().ok()?)?,
            ("string", []) => Base::String,
            ("fixedstring", [length]) => Base::FixedString(length.parse().ok()?),
            ("uuid", []) => Base::Uuid,
            ("date", []) => Base::Date,
            ("date32", []) => Base::Date32,
            ("datetime", quoted) => Base::DateTime(zone(quoted)?),
            ("datetime64", [digits, quoted @ ..]) => {
                Base::DateTime64(fraction(digits)?, zone(quoted)?)
            }
            ("time64", [digits]) => Base::Time64(fraction(digits)?),
            (name, []) => {
                let bits = name.strip_prefix('u').unwrap_or(name).strip_prefix("int")?.parse();
                let bits = bits.ok().filter(|bits| [8, 16, 32, 64].contains(bits))?;
                Base::Int { bits, is_signed: !name.starts_with('u') }
            }
            _ => return None,
        }))
    }
}

fn decimal(digits: i64, scale: i64) -> Option<Base> {
    let (digits, scale) = (u8::try_from(digits).ok()?, u8::try_from(scale).ok()?);
    ((1..=MOST_DIGITS).contains(&digits) && scale <= digits)
        .then_some(Base::Decimal { digits, scale })
}

impl Base {
    /// The bytes that a value takes, unless that varies.
    #[inline]
    pub(super) fn width(&self) -> Option<usize> {
        Some(match *self {
            Self::Bool => 1,
            Self::Int { bits, .. } => usize::from(bits / 8),
            Self::Date => 2,
            Self::Float32 | Self::Date32 | Self::DateTime(_) => 4,
            Self::Float64 | Self::DateTime64(..) | Self::Time64(_) => 8,
            Self::Uuid => 16,
            Self::Decimal { digits: ..=9, .. } => 4,
            Self::Decimal { digits: ..=18, .. } => 8,
            Self::Decimal { digits: ..=38, .. } => 16,
            Self::Decimal { .. } => 32,
            Self::FixedString(length) => length.into(),
            Self::String | Self::Array(_) => return None,
        })
    }
}

impl fmt::Display for Base {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool => f.write_str("Bool"),
            Self::Int { bits, is_signed: true } => write!(f, "Int{bits}"),
            Self::Int { bits, is_signed: false } => write!(f, "UInt{bits}"),
            Self::Float32 => f.write_str("Float32"),
            Self::Float64 => f.write_str("Float64"),
            Self::Decimal { digits, scale } => write!(f, "Decimal({digits}, {scale})"),
            Self::String => f.write_str("String"),
            Self::FixedString(length) => write!(f, "FixedString({length})"),
            Self::Uuid => f.write_str("UUID"),
            Self::Date => f.write_str("Date"),
            Self::Date32 => f.write_str("Date32"),
            Self::DateTime(zone) => write!(f, "DateTime('{zone}')"),
            Self::DateTime64(digits, zone) => write!(f, "DateTime64({digits}, '{zone}')"),
            Self::Time64(digits) => write!(f, "Time64({digits})"),
            Self::Array(element) => write!(f, "Array({element})"),
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let base = &self.base;
        match (self.is_low_cardinality, self.is_nullable) {
            (true, true) => write!(f, "LowCardinality(Nullable({base}))"),
            (true, false) => write!(f, "LowCardinality({base})"),
            (false, true) => write!(f, "Nullable({base})"),
            (false, false) => base.fmt(f),
        }
    }
}
