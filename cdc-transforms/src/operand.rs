//! Values as rules compare them and compute with them. Decimals keep every digit.

use std::{borrow::Cow, cmp::Ordering};

use bigdecimal::{BigDecimal, Zero};
use cdc_core::{DateTime, Error, Result, Time, Value};

#[derive(Clone, Debug)]
pub(crate) enum Operand<'a> {
    Null,
    Bool(bool),
    Int(i128),
    /// Digits, perhaps with a minus and a point.
    Decimal(Cow<'a, str>),
    Float(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// A date, or a date and a time.
    Moment(DateTime),
    Time(Time),
    /// A date that comes so before or after every other.
    Endless(Ordering),
    List(Vec<Operand<'a>>),
    /// A JSON object, as text.
    Object(&'a str),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl<'a> Operand<'a> {
    #[inline]
    pub(crate) fn of(value: Value<'a>) -> Result<Self> {
        Ok(match value {
            Value::Null => Self::Null,
            Value::Bool(truth) => Self::Bool(truth),
            Value::Int(number) => Self::Int(number.into()),
            Value::UInt(number) => Self::Int(number.into()),
            // By its digits, so that a column that shows 0.1 equals 0.1.
            Value::Float32(number) => {
                Self::Float(number.to_string().parse().map_err(Error::fatal)?)
            }
            Value::Float64(number) => Self::Float(number),
            Value::Decimal(digits) => Self::number(digits.into())?,
            Value::Text(text) => Self::Text(text.into()),
            Value::Bytes(bytes) => Self::Bytes(bytes.into()),
            Value::Json(document) => Self::json(document)?,
            Value::Date(date) => Self::Moment(DateTime::new(date, Time::from_micros(0))),
            Value::Time(time) => Self::Time(time),
            Value::DateTime(at) | Value::Timestamp(at) => Self::Moment(at),
            Value::Infinity => Self::Endless(Ordering::Greater),
            Value::NegativeInfinity => Self::Endless(Ordering::Less),
            Value::Array(array) => Self::List(array.iter().map(Self::of).collect::<Result<_>>()?),
            _ => return Err(Error::fatal("the value is of a kind that rules cannot read")),
        })
    }

    /// It is exact unless it has an exponent, or is not finite.
    pub(crate) fn number(text: Cow<'a, str>) -> Result<Self> {
        let unsigned = text.strip_prefix('-').unwrap_or(&text);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let mut digits = whole.bytes().chain(fraction.bytes()).peekable();
        if digits.peek().is_some() && digits.all(|byte| byte.is_ascii_digit()) {
            return Ok(Self::Decimal(text));
        }
        text.parse().map(Self::Float).map_err(|_| Error::fatal("the text is not a number"))
    }

    pub(crate) fn json(document: &'a str) -> Result<Self> {
        let document = document.trim();
        Ok(match document.as_bytes().first() {
            Some(b'{') => Self::Object(document),
            Some(b'[') => {
                let elements: Vec<&serde_json::value::RawValue> = parse_json(document)?;
                // This recurses, and a raw value is parsed with no limit on its depth.
                parse_json::<serde_json::Value>(document)?;
                Self::List(elements.iter().map(|it| Self::json(it.get())).collect::<Result<_>>()?)
            }
            Some(b'"') => Self::Text(parse_json::<String>(document)?.into()),
            Some(b't' | b'f') => Self::Bool(parse_json(document)?),
            Some(b'n') => Self::Null,
            _ => Self::number(document.into())?,
        })
    }

    #[inline]
    pub(crate) fn borrowed(&self) -> Operand<'_> {
        match self {
            Self::Decimal(digits) => Operand::Decimal((&**digits).into()),
            Self::Text(text) => Operand::Text((&**text).into()),
            Self::Bytes(bytes) => Operand::Bytes((&**bytes).into()),
            Self::List(elements) => Operand::List(elements.iter().map(Self::borrowed).collect()),
            other => other.clone(),
        }
    }

    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Int(_) | Self::Decimal(_) | Self::Float(_) => "a number",
            Self::Text(_) => "text",
            Self::Bytes(_) => "bytes",
            Self::Moment(_) | Self::Endless(_) => "a date",
            Self::Time(_) => "a time",
            Self::List(_) => "a list",
            Self::Object(_) => "an object",
        }
    }

    pub(crate) fn float(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::Decimal(digits) => digits.parse().ok(),
            Self::Float(number) => Some(*number),
            _ => None,
        }
    }

    fn digits<'b>(&'b self, buffer: &'b mut itoa::Buffer) -> Option<&'b str> {
        match self {
            Self::Int(number) => Some(buffer.format(*number)),
            Self::Decimal(digits) => Some(digits),
            _ => None,
        }
    }

    /// There is none with NULL or NaN.
    #[inline]
    pub(crate) fn order(&self, other: &Self) -> Result<Option<Ordering>> {
        Ok(Some(match (self, other) {
            (Self::Int(left), Self::Int(right)) => left.cmp(right),
            (Self::Null, _) | (_, Self::Null) => return Ok(None),
            (Self::Bool(left), Self::Bool(right)) => left.cmp(right),
            (Self::Text(left), Self::Text(right)) => left.cmp(right),
            (Self::Bytes(left), Self::Bytes(right)) => left.cmp(right),
            (Self::Moment(left), Self::Moment(right)) => left.cmp(right),
            (Self::Time(left), Self::Time(right)) => left.cmp(right),
            (Self::Endless(left), Self::Endless(right)) => left.cmp(right),
            (Self::Endless(order), _) => *order,
            (_, Self::Endless(order)) => order.reverse(),
            _ => {
                let [left, right] = &mut [itoa::Buffer::new(); 2];
                match (self.digits(left).zip(other.digits(right)), self, other) {
                    (Some((left, right)), ..) => order_digits(left, right),
                    (None, left, right) => {
                        let floats = left.float().zip(right.float());
                        let (left, right) =
                            floats.ok_or_else(|| self.type_mismatch("compare", other))?;
                        return Ok(left.partial_cmp(&right));
                    }
                }
            }
        }))
    }

    /// Values of different kinds are unequal. NULL equals NULL, and NaN equals NaN.
    pub(crate) fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Float(left), Self::Float(right)) if left.is_nan() => right.is_nan(),
            (Self::Object(left), Self::Object(right)) => left == right,
            (Self::List(left), Self::List(right)) => {
                left.len() == right.len() && left.iter().zip(right).all(|(a, b)| a.equals(b))
            }
            _ => self.order(other).is_ok_and(|order| order == Some(Ordering::Equal)),
        }
    }

    /// With NULL, and on division by zero, it gives NULL, as MySQL does.
    pub(crate) fn compute(self, operation: Arithmetic, other: Self) -> Result<Self> {
        use Arithmetic::*;
        let divides = matches!(operation, Divide | Remainder);
        Ok(match (self, other) {
            (Self::Null, _) | (_, Self::Null) => Self::Null,
            (Self::Text(left), Self::Text(right)) if operation == Add => Self::Text(left + right),
            (Self::List(left), Self::List(right)) if operation == Add => {
                Self::List(left.into_iter().chain(right).collect())
            }
            (Self::Int(_), Self::Int(0)) if divides => Self::Null,
            (Self::Int(left), Self::Int(right)) => {
                let result = match operation {
                    Add => left.checked_add(right),
                    Subtract => left.checked_sub(right),
                    Multiply => left.checked_mul(right),
                    Divide => left.checked_div(right),
                    Remainder => left.checked_rem(right),
                };
                Self::Int(result.ok_or_else(|| Error::fatal("an integer outgrew 128 bits"))?)
            }
            (left, right) => {
                let exact = |it: &Self| it.digits(&mut itoa::Buffer::new())?.parse().ok();
                match (exact(&left).zip(exact(&right)), left.float().zip(right.float())) {
                    (Some::<(BigDecimal, BigDecimal)>((_, zero)), _)
                        if divides && zero.is_zero() =>
                    {
                        Self::Null
                    }
                    (Some((left, right)), _) => {
                        Self::Decimal(apply(operation, left, right).to_plain_string().into())
                    }
                    (None, Some((_, 0.0))) if divides => Self::Null,
                    (None, Some((left, right))) => Self::Float(apply(operation, left, right)),
                    (None, None) => return Err(left.type_mismatch("do arithmetic on", &right)),
                }
            }
        })
    }

    #[cold]
    pub(crate) fn type_mismatch(&self, verb: &str, other: &Self) -> Error {
        Error::fatal(format!("cannot {verb} {} and {}", self.kind(), other.kind()))
    }
}

pub(crate) fn parse_json<'a, T: serde::Deserialize<'a>>(text: &'a str) -> Result<T> {
    serde_json::from_str(text).map_err(|cause| Error::fatal(cause).context("reading JSON"))
}

fn apply<T: bigdecimal::num_traits::NumOps>(operation: Arithmetic, left: T, right: T) -> T {
    match operation {
        Arithmetic::Add => left + right,
        Arithmetic::Subtract => left - right,
        Arithmetic::Multiply => left * right,
        Arithmetic::Divide => left / right,
        Arithmetic::Remainder => left % right,
    }
}

/// It allocates nothing, since a threshold is tested on every update.
pub(crate) fn order_digits(left: &str, right: &str) -> Ordering {
    fn parts(digits: &str) -> (bool, (usize, &str, &str)) {
        let unsigned = digits.trim_start_matches('-');
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
        let is_zero = whole.is_empty() && fraction.is_empty();
        (digits.starts_with('-') && !is_zero, (whole.len(), whole, fraction))
    }
    match (parts(left), parts(right)) {
        ((false, left), (false, right)) => left.cmp(&right),
        ((true, left), (true, right)) => right.cmp(&left),
        ((left, _), (right, _)) => right.cmp(&left),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_are_ordered_as_a_decimal_library_orders_them() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut number = || {
            let sign = if random.bool() { "-" } else { "" };
            let mut digits =
                || (0..random.usize(1..4)).map(|_| random.digit(3)).collect::<String>();
            let (whole, fraction) = (digits(), digits());
            if random.bool() {
                format!("{sign}{whole}")
            } else {
                format!("{sign}{whole}.{fraction}")
            }
        };
        for _ in 0..20_000 {
            let (left, right) = (number(), number());
            let exact = |text: &str| text.parse::<BigDecimal>().unwrap();
            assert_eq!(
                order_digits(&left, &right),
                exact(&left).cmp(&exact(&right)),
                "{left} {right}"
            );
        }
    }
}
