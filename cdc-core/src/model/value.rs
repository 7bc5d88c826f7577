use std::fmt;

use super::{
    Date, DateTime, Time,
    cells::{Cell, Heap},
};

/// One column of one row, exactly as the database holds it. It borrows from its batch.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value<'a> {
    /// The source did not send this column. It says nothing about the value, and is not `Null`.
    Absent,
    /// SQL's NULL.
    Null,
    /// A boolean.
    Bool(bool),
    /// A signed integer of any width.
    Int(i64),
    /// An unsigned integer of any width, or a bit field.
    UInt(u64),
    /// A single-precision float, which may be NaN or infinite.
    Float32(f32),
    /// A double-precision float, which may be NaN or infinite.
    Float64(f64),
    /// Every digit of a decimal, as in `-12.50`, with no exponent. It may be `NaN`, `Infinity` or
    /// `-Infinity`.
    Decimal(&'a str),
    /// Text, whatever its character set was, or the labels of an enum or a set.
    Text(&'a str),
    /// Bytes.
    Bytes(&'a [u8]),
    /// A valid JSON document, as text.
    Json(&'a str),
    /// A date.
    Date(Date),
    /// A time of day, or a signed length of time.
    Time(Time),
    /// What a wall clock showed, in no particular zone.
    DateTime(DateTime),
    /// An instant, as its date and time in UTC.
    Timestamp(DateTime),
    /// A date, an instant or a length of time that is after every other.
    Infinity,
    /// One that is before every other.
    NegativeInfinity,
    /// A list of values, which may be lists themselves.
    Array(Array<'a>),
}

/// The elements of [`Value::Array`].
#[derive(Clone, Copy)]
pub struct Array<'a>(Elements<'a>);

#[derive(Clone, Copy)]
enum Elements<'a> {
    Given(&'a [Value<'a>]),
    Stored { heap: &'a Heap, cell: &'a Cell },
}

impl<'a> Array<'a> {
    /// An array to write into a batch.
    pub fn new(elements: &'a [Value<'a>]) -> Self {
        Self(Elements::Given(elements))
    }

    pub(super) fn stored(heap: &'a Heap, cell: &'a Cell) -> Self {
        Self(Elements::Stored { heap, cell })
    }

    /// The index that the database gives the first element. It is 1 unless a Postgres user chose
    /// another.
    pub fn lower_bound(self) -> i32 {
        match self.0 {
            Elements::Stored { cell: Cell::Array(_, lower_bound), .. } => *lower_bound,
            _ => 1,
        }
    }

    /// The elements, in order.
    pub fn iter(self) -> impl ExactSizeIterator<Item = Value<'a>> {
        let length = match self.0 {
            Elements::Given(values) => values.len(),
            Elements::Stored { heap, cell } => heap.elements(cell).len(),
        };
        (0..length).map(move |index| match self.0 {
            Elements::Given(values) => values[index],
            Elements::Stored { heap, cell } => heap.read(&heap.elements(cell)[index]),
        })
    }
}

impl PartialEq for Array<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.lower_bound() == other.lower_bound() && self.iter().eq(other.iter())
    }
}

impl fmt::Debug for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.lower_bound() != 1 {
            write!(f, "from {}: ", self.lower_bound())?;
        }
        f.debug_list().entries(self.iter()).finish()
    }
}
