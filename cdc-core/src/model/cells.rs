//! How values are stored: a 16-byte cell each, with whatever is longer in shared buffers.

use super::{Array, Date, DateTime, Time, Value};

/// A range of one of the heap's buffers. The builder refuses a batch that outgrows 32 bits.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Span {
    start: u32,
    end: u32,
}

impl Span {
    #[inline]
    pub(super) fn new(start: usize, end: usize) -> Self {
        Self { start: start as u32, end: end as u32 }
    }

    #[inline]
    pub(super) fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Cell {
    Absent,
    Null,
    Bool(bool),
    Int(i64),
    UInt(u64),
    Float32(f32),
    Float64(f64),
    Decimal(Span),
    Text(Span),
    Bytes(Span),
    Json(Span),
    Date(Date),
    Time(Time),
    // Spelled out so that the tag fits in `Date`'s padding.
    DateTime {
        utc: bool,
        year: i32,
        month: u8,
        day: u8,
        time: Time,
    },
    Infinity,
    NegativeInfinity,
    /// With its lower bound.
    Array(Span, i32),
}

const _: () = assert!(size_of::<Cell>() == 16);

#[derive(Clone, Debug, Default)]
pub(super) struct Heap {
    pub(super) text: String,
    pub(super) bytes: Vec<u8>,
    pub(super) elements: Vec<Cell>,
}

impl Heap {
    #[inline(always)]
    pub(super) fn write(&mut self, value: Value<'_>) -> Cell {
        let date_time = |utc, at: DateTime| {
            let (date, time) = (at.date(), at.time());
            Cell::DateTime { utc, year: date.year(), month: date.month(), day: date.day(), time }
        };
        match value {
            Value::Absent => Cell::Absent,
            Value::Null => Cell::Null,
            Value::Bool(value) => Cell::Bool(value),
            Value::Int(value) => Cell::Int(value),
            Value::UInt(value) => Cell::UInt(value),
            Value::Float32(value) => Cell::Float32(value),
            Value::Float64(value) => Cell::Float64(value),
            Value::Decimal(digits) => Cell::Decimal(self.write_text(digits)),
            Value::Text(text) => Cell::Text(self.write_text(text)),
            Value::Json(text) => Cell::Json(self.write_text(text)),
            Value::Bytes(bytes) => {
                self.bytes.extend_from_slice(bytes);
                Cell::Bytes(Span::new(self.bytes.len() - bytes.len(), self.bytes.len()))
            }
            Value::Date(date) => Cell::Date(date),
            Value::Time(time) => Cell::Time(time),
            Value::DateTime(at) => date_time(false, at),
            Value::Timestamp(at) => date_time(true, at),
            Value::Infinity => Cell::Infinity,
            Value::NegativeInfinity => Cell::NegativeInfinity,
            Value::Array(array) => self.write_array(array),
        }
    }

    #[inline]
    pub(super) fn write_text(&mut self, text: &str) -> Span {
        self.text.push_str(text);
        Span::new(self.text.len() - text.len(), self.text.len())
    }

    /// Takes the slots first, so that nested arrays land after them.
    fn write_array(&mut self, array: Array<'_>) -> Cell {
        let start = self.elements.len();
        let end = start + array.iter().len();
        self.elements.resize(end, Cell::Null);
        for (slot, element) in (start..).zip(array.iter()) {
            self.elements[slot] = self.write(element);
        }
        Cell::Array(Span::new(start, end), array.lower_bound())
    }

    #[inline(always)]
    pub(super) fn read<'a>(&'a self, cell: &'a Cell) -> Value<'a> {
        match *cell {
            Cell::Absent => Value::Absent,
            Cell::Null => Value::Null,
            Cell::Bool(value) => Value::Bool(value),
            Cell::Int(value) => Value::Int(value),
            Cell::UInt(value) => Value::UInt(value),
            Cell::Float32(value) => Value::Float32(value),
            Cell::Float64(value) => Value::Float64(value),
            Cell::Decimal(span) => Value::Decimal(self.read_text(span)),
            Cell::Text(span) => Value::Text(self.read_text(span)),
            Cell::Json(span) => Value::Json(self.read_text(span)),
            Cell::Bytes(span) => Value::Bytes(&self.bytes[span.range()]),
            Cell::Date(date) => Value::Date(date),
            Cell::Time(time) => Value::Time(time),
            Cell::DateTime { utc, year, month, day, time } => {
                let at = DateTime::new(Date::new(year, month, day), time);
                if utc { Value::Timestamp(at) } else { Value::DateTime(at) }
            }
            Cell::Infinity => Value::Infinity,
            Cell::NegativeInfinity => Value::NegativeInfinity,
            Cell::Array(..) => Value::Array(Array::stored(self, cell)),
        }
    }

    #[inline]
    pub(super) fn read_text(&self, span: Span) -> &str {
        &self.text[span.range()]
    }

    pub(super) fn elements(&self, array: &Cell) -> &[Cell] {
        match array {
            Cell::Array(span, _) => &self.elements[span.range()],
            _ => &[],
        }
    }
}
