//! How values are stored: a 16-byte cell each, with whatever is longer in shared buffers.

use super::time::{Date, Time};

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
