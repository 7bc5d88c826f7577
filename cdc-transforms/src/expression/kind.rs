//! What is known of a value before any row is seen, so that a mismatch is found at start-up.

use cdc_core::{DataType, Date, DateTime, Error, Result, Time};

use crate::operand::Operand;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// NULL, a part of a JSON document, or an element of a list.
    Any,
    Bool,
    Number,
    Text,
    Bytes,
    Moment,
    Time,
    List,
}

impl Kind {
    pub(super) fn of(data_type: &DataType) -> Self {
        use DataType::*;
        match data_type {
            Bool => Self::Bool,
            Int(_) | UInt(_) | Bits(_) | Float32 | Float64 | Decimal(_) | Year => Self::Number,
            BitString | Text | Uuid | Enum(_) | Set(_) | ZonedTime | Interval => Self::Text,
            Bytes | Geometry | Point => Self::Bytes,
            Date | DateTime(_) | Timestamp(_) => Self::Moment,
            Time(_) => Self::Time,
            Array(_) => Self::List,
            _ => Self::Any,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Any => "anything",
            Self::Bool => "a boolean",
            Self::Number => "a number",
            Self::Text => "text",
            Self::Bytes => "bytes",
            Self::Moment => "a date",
            Self::Time => "a time",
            Self::List => "a list",
        }
    }

    /// Fails unless it can be one of these. `user` is the operator or the function that wants it.
    pub(super) fn require(self, allowed: &[Self], user: &str) -> Result<()> {
        if self == Self::Any || allowed.contains(&self) || allowed.contains(&Self::Any) {
            return Ok(());
        }
        let names: Vec<_> = allowed.iter().map(|kind| kind.name()).collect();
        let error =
            Error::fatal(format!("{user} needs {}, and has {}", names.join(" or "), self.name()));
        Err(match (self, allowed) {
            (Self::Number, [Self::Bool]) if !user.starts_with(['<', '>']) => {
                error.with_hint("MySQL's BOOLEAN is a number, so compare it with 1")
            }
            _ => error,
        })
    }

    /// For a text constant that meets a date or a time.
    pub(super) fn parse(self, text: &str) -> Result<Option<Operand<'static>>> {
        let since_midnight = |time: jiff::civil::Time| {
            Time::from_micros(time.duration_since(jiff::civil::Time::MIN).as_micros() as i64)
        };
        let operand = match self {
            Self::Time => text.parse().map(since_midnight).map(Operand::Time),
            Self::Moment => match text.parse::<jiff::Timestamp>() {
                Ok(at) => Ok(Operand::Moment(DateTime::from_unix_micros(at.as_microsecond()))),
                Err(_) => text.parse().map(|at: jiff::civil::DateTime| {
                    let date = Date::new(at.year().into(), at.month() as u8, at.day() as u8);
                    Operand::Moment(DateTime::new(date, since_midnight(at.time())))
                }),
            },
            _ => return Ok(None),
        };
        operand.map(Some).map_err(|_| {
            Error::fatal(format!("{text:?} is not {}", self.name()))
                .with_hint("write it as in 2026-01-31, 09:00:00 or 2026-01-31T09:00:00Z")
        })
    }
}
