//! Reads the protocol's integers and strings. Running out of bytes is an error, never a panic.

use cdc_core::Result;
pub(crate) use cdc_net::malformed;

#[derive(Clone, Copy)]
pub(crate) struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub(crate) fn rest(&self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(crate) fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(|| malformed("it ends too early"))
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) =
            self.0.split_first_chunk().ok_or_else(|| malformed("it ends too early"))?;
        self.0 = rest;
        Ok(*first)
    }

    #[inline]
    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// A little-endian integer of up to eight bytes.
    #[inline]
    pub(crate) fn little(&mut self, width: usize) -> Result<u64> {
        Ok(self.take(width)?.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// A big-endian integer of up to eight bytes.
    #[inline]
    pub(crate) fn big(&mut self, width: usize) -> Result<u64> {
        Ok(self.take(width)?.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// A length-encoded integer.
    #[inline]
    pub(crate) fn packed(&mut self) -> Result<usize> {
        let number = match self.u8()? {
            small @ ..=0xfa => small.into(),
            0xfc => self.little(2)?,
            0xfd => self.little(3)?,
            0xfe => self.little(8)?,
            _ => return Err(malformed("a length has no valid prefix")),
        };
        number.try_into().map_err(|_| malformed("a length is too large"))
    }

    /// An integer whose first byte has a low 1 bit for each byte that follows.
    pub(crate) fn varying(&mut self) -> Result<u64> {
        match { *self }.u8()?.trailing_ones() as usize {
            8 => self.u8().and_then(|_| self.u64()),
            more => Ok(self.little(more + 1)? >> (more + 1)),
        }
    }

    /// Bytes after their length-encoded count.
    pub(crate) fn packed_bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.packed()?;
        self.take(length)
    }

    /// Bytes after their little-endian count of `width` bytes.
    #[inline]
    pub(crate) fn counted(&mut self, width: usize) -> Result<&'a [u8]> {
        let length = self.little(width)?;
        self.take(length as usize)
    }

    /// Bytes up to a zero byte, which is skipped, or up to the end.
    pub(crate) fn until_nul(&mut self) -> &'a [u8] {
        let mut halves = self.0.splitn(2, |byte| *byte == 0);
        let first = halves.next().unwrap_or_default();
        self.0 = halves.next().unwrap_or_default();
        first
    }
}

/// Bit `index` of a bitmap whose bytes start with their lowest bit.
#[inline]
pub(crate) fn bit(bitmap: &[u8], index: usize) -> bool {
    bitmap.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}

pub(crate) fn utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| malformed("text is not UTF-8"))
}
