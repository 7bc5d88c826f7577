//! Which type each column gets, and which types can take a column's values.

use cdc_core::{Column, DataType};

/// Built-in types whose values arrive as the text that the server wrote.
const AS_WRITTEN: &str = "cidr,circle,datemultirange,daterange,inet,int4multirange,int4range,\
    int8multirange,int8range,jsonpath,line,lseg,macaddr,macaddr8,nummultirange,numrange,path,pg_lsn,\
    polygon,tsmultirange,tsquery,tsrange,tstzmultirange,tstzrange,tsvector,xml,time with time zone,\
    interval,interval year,interval month,interval day,interval hour,interval minute,interval second,\
    interval year to month,interval day to hour,interval day to minute,interval day to second,\
    interval hour to minute,interval hour to second,interval minute to second";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scalar {
    Bool,
    /// Of so many bits.
    Int(u32),
    Float32,
    Float64,
    /// With its precision and scale.
    Numeric(Option<(i32, i32)>),
    /// Of at most so many characters.
    Text(Option<i32>),
    Char(i32),
    Uuid,
    Bytes,
    Json,
    Jsonb,
    Date,
    /// These three have their digits of fraction.
    Time(i32),
    DateTime(i32),
    Timestamp(i32),
    Bit(i32),
    VarBit(Option<i32>),
    Point,
    /// Only the server knows its values.
    Opaque,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Type {
    pub(super) scalar: Scalar,
    pub(super) is_array: bool,
}

impl Scalar {
    /// Knows the built-in types, as `format_type` spells them.
    fn parse(text: &str) -> Option<Self> {
        let (name, modifiers) = match text.split_once('(') {
            Some((before, rest)) => {
                let (inside, after) = rest.split_once(')')?;
                let number = |it: &str| it.parse().ok().filter(|it| (-1000..1 << 27).contains(it));
                (format!("{before}{after}"), inside.split(',').map(number).collect::<Option<_>>()?)
            }
            None => (text.into(), Vec::<i32>::new()),
        };
        let first = modifiers.first().copied();
        let digits = first.unwrap_or(6).clamp(0, 6);
        Some(match &*name {
            "boolean" => Self::Bool,
            "smallint" if first.is_none() => Self::Int(16),
            "integer" if first.is_none() => Self::Int(32),
            "bigint" if first.is_none() => Self::Int(64),
            "real" => Self::Float32,
            "double precision" => Self::Float64,
            "numeric" => Self::Numeric(first.map(|it| (it, modifiers.get(1).map_or(0, |it| *it)))),
            "text" | "character varying" => Self::Text(first),
            "character" => Self::Char(first?),
            "uuid" => Self::Uuid,
            "bytea" => Self::Bytes,
            "json" => Self::Json,
            "jsonb" => Self::Jsonb,
            "date" => Self::Date,
            "time without time zone" => Self::Time(digits),
            "timestamp without time zone" => Self::DateTime(digits),
            "timestamp with time zone" => Self::Timestamp(digits),
            "bit" => Self::Bit(first?),
            "bit varying" => Self::VarBit(first),
            "point" => Self::Point,
            name => AS_WRITTEN.split(',').any(|it| it == name).then_some(Self::Opaque)?,
        })
    }

    /// Whether it has a place for such values, of which some may still not fit.
    fn takes(self, data_type: &DataType) -> bool {
        use DataType as D;
        match (self, data_type) {
            (Self::Bool, D::Bool | D::Int(_) | D::UInt(_) | D::Bits(1))
            | (Self::Int(_) | Self::Numeric(_), D::Int(_) | D::UInt(_) | D::Year)
            | (Self::Numeric(_), D::Decimal(_))
            | (Self::Float32, D::Float32)
            | (Self::Float64, D::Float64)
            | (Self::Text(_), D::Set(_) | D::Uuid | D::Json | D::BitString)
            | (Self::Text(_) | Self::Opaque, D::Text | D::Enum(_) | D::Interval | D::ZonedTime)
            | (Self::Char(_), D::Text)
            | (Self::Uuid, D::Uuid | D::Text)
            | (Self::Bytes, D::Bytes | D::Geometry | D::Point)
            | (Self::Json | Self::Jsonb, D::Json)
            | (Self::Date, D::Date)
            | (Self::Time(_), D::Time(_))
            | (Self::DateTime(_), D::DateTime(_))
            | (Self::Timestamp(_), D::Timestamp(_))
            | (Self::Bit(_) | Self::VarBit(_), D::BitString)
            | (Self::Point, D::Point) => true,
            (Self::Bit(length), D::Bits(width)) => length == i32::from(*width),
            _ => false,
        }
    }
}

impl Type {
    pub(super) fn parse(text: &str) -> Self {
        let element = text.strip_suffix("[]");
        let scalar = Scalar::parse(element.unwrap_or(text)).unwrap_or(Scalar::Opaque);
        Self { scalar, is_array: element.is_some() }
    }

    pub(super) fn takes(self, data_type: &DataType) -> bool {
        let (element, is_array) = element_of(data_type);
        is_array == self.is_array && self.scalar.takes(element)
    }

    /// Whether `=` is sure to be there.
    pub(super) fn has_equality(self) -> bool {
        !matches!(self.scalar, Scalar::Json | Scalar::Point | Scalar::Opaque)
    }

    /// Whether an `ALTER` to `new` keeps every value. In a key it must keep their text too.
    pub(super) fn widens_to(self, new: Self, is_key: bool) -> bool {
        use Scalar::*;
        self.is_array == new.is_array
            && match (self.scalar, new.scalar) {
                (Int(old), Int(new)) => old <= new,
                (Text(_), Text(None)) | (Numeric(_), Numeric(None)) => true,
                (Text(Some(old)), Text(Some(new)))
                | (Time(old), Time(new))
                | (DateTime(old), DateTime(new))
                | (Timestamp(old), Timestamp(new)) => old <= new,
                (Numeric(Some(old)), Numeric(Some(new))) => {
                    old.0 - old.1 <= new.0 - new.1 && (old.1 == new.1 || old.1 < new.1 && !is_key)
                }
                _ => false,
            }
    }
}

pub(super) fn element_of(data_type: &DataType) -> (&DataType, bool) {
    match data_type {
        DataType::Array(element) => (element_of(element).0, true),
        other => (other, false),
    }
}

/// The source's own if that is a built-in type of Postgres, and otherwise the nearest.
pub(super) fn type_name(column: &Column, is_key: bool) -> Option<String> {
    let (element, is_array) = element_of(column.data_type());
    let own = column.source_type().trim_end_matches("[]");
    let name = match element {
        // Neither `point` nor `json` can be indexed.
        DataType::Point if is_key => "bytea".into(),
        DataType::Json if is_key && own != "jsonb" => "text".into(),
        _ if Scalar::parse(own).is_some_and(|it| it.takes(element)) => own.into(),
        DataType::Bool => "boolean".into(),
        DataType::Int(..=16) | DataType::UInt(..=8) | DataType::Year => "smallint".into(),
        DataType::Int(..=32) | DataType::UInt(..=24) => "integer".into(),
        DataType::Int(_) | DataType::UInt(..=32) => "bigint".into(),
        DataType::UInt(_) => "numeric(20,0)".into(),
        DataType::Bits(width) => format!("bit({width})"),
        DataType::BitString => "bit varying".into(),
        DataType::Float32 => "real".into(),
        DataType::Float64 => "double precision".into(),
        DataType::Decimal(Some((precision @ 1..=1000, scale)))
            if (0..=*precision as i16).contains(scale) =>
        {
            format!("numeric({precision},{scale})")
        }
        DataType::Decimal(_) => "numeric".into(),
        DataType::Text | DataType::Enum(_) | DataType::Set(_) => "text".into(),
        DataType::Uuid => "uuid".into(),
        DataType::Bytes | DataType::Geometry => "bytea".into(),
        DataType::Point => "point".into(),
        DataType::Json => "json".into(),
        DataType::Date => "date".into(),
        DataType::Time(digits) => format!("time({digits}) without time zone"),
        DataType::ZonedTime => "time with time zone".into(),
        DataType::Interval => "interval".into(),
        DataType::DateTime(digits) => format!("timestamp({digits}) without time zone"),
        DataType::Timestamp(digits) => format!("timestamp({digits}) with time zone"),
        _ => return None,
    };
    Some(if is_array { name + "[]" } else { name })
}
