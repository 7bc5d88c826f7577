//! A decimal is stored as big-endian groups of nine digits, with a shorter group at each far end.
//! The first bit is flipped, and for a negative number so are all the others.

use cdc_core::Result;

use crate::wire::{Reader, malformed};

const GROUP: usize = 9;
const BYTES_FOR_DIGITS: [usize; GROUP + 1] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];
/// Columns stop at 65 digits, but a decimal inside JSON can have the server's internal maximum.
const MAX_DIGITS: usize = 81;

/// Room for every digit, a sign, a zero before the point, and the point.
pub(super) struct Digits([u8; MAX_DIGITS + 3]);

impl Digits {
    pub(super) fn new() -> Self {
        Self([0; _])
    }

    /// The decimal as the server prints it.
    #[inline]
    pub(super) fn read(
        &mut self,
        reader: &mut Reader<'_>,
        precision: u8,
        scale: u8,
    ) -> Result<&[u8]> {
        let (precision, scale) = (usize::from(precision), usize::from(scale));
        if scale > precision || precision > MAX_DIGITS {
            return Err(malformed("a decimal's precision or scale is out of range"));
        }
        let negative = reader.rest().first().is_some_and(|first| first & 0x80 == 0);
        let mut groups = Groups { reader, negative, first: true };
        let point = 2 + precision - scale;
        let end = if scale == 0 { point } else { point + 1 + scale };
        let text = &mut self.0[..end];

        text[1] = b'0';
        text[2..point].rchunks_mut(GROUP).rev().try_for_each(|digits| groups.read(digits))?;
        if let [dot, fraction @ ..] = &mut text[point..] {
            *dot = b'.';
            fraction.chunks_mut(GROUP).try_for_each(|digits| groups.read(digits))?;
        }
        let start = 1 + text[1..point - 1].iter().take_while(|digit| **digit == b'0').count();
        text[start - 1] = b'-';
        Ok(&text[start - usize::from(negative)..])
    }
}

struct Groups<'r, 'a> {
    reader: &'r mut Reader<'a>,
    negative: bool,
    first: bool,
}

impl Groups<'_, '_> {
    #[inline]
    fn read(&mut self, digits: &mut [u8]) -> Result<()> {
        let width = BYTES_FOR_DIGITS[digits.len()];
        let top_bit = 1u32 << (8 * width - 1);
        let mut number = self.reader.big(width)? as u32;
        if std::mem::take(&mut self.first) {
            number ^= top_bit;
        }
        if self.negative {
            number ^= top_bit | (top_bit - 1);
        }
        for digit in digits.iter_mut().rev() {
            *digit = b'0' + (number % 10) as u8;
            number /= 10;
        }
        if number == 0 { Ok(()) } else { Err(malformed("a decimal has too many digits")) }
    }
}
