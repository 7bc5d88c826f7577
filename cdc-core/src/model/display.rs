//! Values and rows, for people.

use std::fmt::{self, Display};

use super::{row::Row, value::Value};

/// Longer text and bytes are cut short.
const SHOWN_LENGTH: usize = 200;

/// It is for people: text is quoted, and cut short after 200 bytes.
impl Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let more = |length: usize| {
            fmt::from_fn(move |f| match length > SHOWN_LENGTH {
                true => write!(f, "… ({length} bytes)"),
                false => Ok(()),
            })
        };
        let start = |text: &str| text.floor_char_boundary(SHOWN_LENGTH);
        match *self {
            Self::Absent => f.write_str("?"),
            Self::Null => f.write_str("NULL"),
            Self::Bool(truth) => truth.fmt(f),
            Self::Int(number) => number.fmt(f),
            Self::UInt(number) => number.fmt(f),
            Self::Float32(number) => write!(f, "{number:?}"),
            Self::Float64(number) => write!(f, "{number:?}"),
            Self::Decimal(digits) => digits.fmt(f),
            Self::Text(text) => write!(f, "{:?}{}", &text[..start(text)], more(text.len())),
            Self::Json(text) => write!(f, "{}{}", &text[..start(text)], more(text.len())),
            Self::Bytes(bytes) => {
                f.write_str("0x")?;
                bytes.iter().take(SHOWN_LENGTH).try_for_each(|byte| write!(f, "{byte:02x}"))?;
                more(bytes.len()).fmt(f)
            }
            Self::Date(date) => date.fmt(f),
            Self::Time(time) => time.fmt(f),
            Self::DateTime(at) => at.fmt(f),
            Self::Timestamp(at) => write!(f, "{at}Z"),
            Self::Infinity => f.write_str("infinity"),
            Self::NegativeInfinity => f.write_str("-infinity"),
            Self::Array(array) => {
                f.write_str("[")?;
                for (index, element) in array.iter().enumerate() {
                    write!(f, "{}{element}", if index > 0 { ", " } else { "" })?;
                }
                f.write_str("]")
            }
        }
    }
}

/// It is for people, as in `id=7, name="pen"`.
impl Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().enumerate().try_for_each(|(index, (column, value))| {
            write!(f, "{}{}={value}", if index > 0 { ", " } else { "" }, column.name())
        })
    }
}
