//! Text in any of the server's character sets, as UTF-8.
//!
//! Apart from the Unicode encodings, each mapping is read from the server itself. MySQL's tables
//! differ from the standard ones in places, and several of its character sets are in no library.

use std::{collections::HashMap, ops::RangeInclusive};

use cdc_core::Result;

use crate::client::{Connection, identifier};

pub(crate) enum Charset {
    Utf8,
    Utf16 {
        big_endian: bool,
    },
    /// Each character is one big-endian number of so many bytes.
    Fixed(usize),
    Mapped(Box<Mapping>),
}

pub(crate) struct Mapping {
    keeps_ascii: bool,
    is_gb18030: bool,
    /// Indexed by the bytes as a big-endian number.
    short: Vec<Sequence>,
    long: HashMap<u32, Sequence>,
}

#[derive(Clone, Copy, PartialEq)]
enum Sequence {
    Invalid,
    /// Well formed, but it stands for no Unicode character.
    Unassigned,
    Is(char),
}

impl Charset {
    /// The text, or `None` if some of it has no Unicode equivalent. `scratch` then has the text
    /// with U+FFFD in those places.
    #[inline]
    pub(crate) fn decode<'a>(&self, bytes: &'a [u8], scratch: &'a mut String) -> Option<&'a str> {
        let is_utf8 = match self {
            Self::Utf8 => true,
            Self::Mapped(mapping) => mapping.keeps_ascii && bytes.is_ascii(),
            _ => false,
        };
        if is_utf8 && let Ok(text) = simdutf8::basic::from_utf8(bytes) {
            return Some(text);
        }
        self.convert(bytes, scratch).then_some(scratch)
    }

    /// The fewest bytes that a character takes.
    pub(crate) fn shortest(&self) -> usize {
        match self {
            Self::Utf16 { .. } => 2,
            Self::Fixed(width) => *width,
            Self::Utf8 | Self::Mapped(_) => 1,
        }
    }

    fn convert(&self, mut bytes: &[u8], out: &mut String) -> bool {
        out.clear();
        let mut exact = true;
        let mut push = |character: Option<char>| {
            exact &= character.is_some();
            out.push(character.unwrap_or(char::REPLACEMENT_CHARACTER));
        };
        match self {
            Self::Utf8 => {
                for chunk in bytes.utf8_chunks() {
                    chunk.valid().chars().map(Some).for_each(&mut push);
                    chunk.invalid().first().into_iter().for_each(|_| push(None));
                }
            }
            Self::Utf16 { big_endian } => {
                let (pairs, odd) = bytes.as_chunks();
                let unit = if *big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
                char::decode_utf16(pairs.iter().copied().map(unit))
                    .for_each(|character| push(character.ok()));
                odd.iter().for_each(|_| push(None));
            }
            Self::Fixed(width) => {
                bytes.chunks(*width).for_each(|unit| {
                    push(char::from_u32(number(unit)).filter(|_| unit.len() == *width))
                });
            }
            Self::Mapped(mapping) => {
                while !bytes.is_empty() {
                    let (character, length) = mapping.first_character(bytes);
                    push(character);
                    bytes = &bytes[length..];
                }
            }
        }
        exact
    }
}

fn number(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |number, byte| number << 8 | u32::from(*byte))
}

impl Mapping {
    fn first_character(&self, bytes: &[u8]) -> (Option<char>, usize) {
        for length in 1..=bytes.len().min(4) {
            match self.sequence(&bytes[..length]) {
                Sequence::Invalid => {}
                Sequence::Unassigned => return (None, length),
                Sequence::Is(character) => return (Some(character), length),
            }
        }
        (None, 1)
    }

    fn sequence(&self, bytes: &[u8]) -> Sequence {
        match *bytes {
            [_] | [0x80..=0xff, _] => self.short.get(number(bytes) as usize).copied(),
            // Past the first plane, GB 18030 counts through Unicode in order.
            [a @ 0x90..=0xfe, b @ 0x30..=0x39, c @ 0x81..=0xfe, d @ 0x30..=0x39]
                if self.is_gb18030 =>
            {
                let [a, b, c, d] = [a - 0x90, b - 0x30, c - 0x81, d - 0x30].map(u32::from);
                Some(
                    char::from_u32(0x1_0000 + ((a * 10 + b) * 126 + c) * 10 + d)
                        .map_or(Sequence::Unassigned, Sequence::Is),
                )
            }
            _ => self.long.get(&number(bytes)).copied(),
        }
        .unwrap_or(Sequence::Invalid)
    }

    pub(super) async fn load(
        connection: &mut Connection,
        name: &str,
        longest: u64,
    ) -> Result<Self> {
        let is_gb18030 = name == "gb18030";
        let mut shapes = vec![vec![0x00..=0xff]];
        if longest > 1 {
            shapes.push(vec![0x80..=0xff, 0x30..=0xff]);
        }
        if longest == 3 {
            shapes.push(vec![0x8f..=0x8f, 0xa1..=0xfe, 0xa1..=0xfe]);
        }
        if is_gb18030 {
            shapes.push(vec![0x81..=0x84, 0x30..=0x39, 0x81..=0xfe, 0x30..=0x39]);
        }

        let short = vec![Sequence::Invalid; if longest > 1 { 1 << 16 } else { 1 << 8 }];
        let mut mapping = Self { keeps_ascii: false, is_gb18030, short, long: HashMap::new() };
        for shape in shapes {
            for row in connection.query(&conversion_query(name, &shape)).await? {
                let (bytes, mut characters) =
                    (row.bytes(0).unwrap_or_default(), row.text(1)?.chars());
                let sequence = match (characters.next(), characters.next()) {
                    (Some('?'), None) if bytes != b"?" => Sequence::Unassigned,
                    (Some(char::REPLACEMENT_CHARACTER), None) if !is_gb18030 => {
                        Sequence::Unassigned
                    }
                    (Some(character), None) => Sequence::Is(character),
                    _ => continue,
                };
                match mapping.short.get_mut(number(bytes) as usize) {
                    Some(slot) => *slot = sequence,
                    None => drop(mapping.long.insert(number(bytes), sequence)),
                }
            }
        }
        mapping.keeps_ascii =
            (0..0x80).all(|byte| mapping.sequence(&[byte]) == Sequence::Is(byte.into()));
        Ok(mapping)
    }
}

/// Selects every sequence with one byte from each range, beside what the server converts it to.
fn conversion_query(charset: &str, shape: &[RangeInclusive<u8>]) -> String {
    let tables = shape.iter().enumerate().map(|(index, range)| {
        let rows: Vec<_> = range.clone().map(|byte| format!("SELECT x'{byte:02x}' b")).collect();
        format!("({}) t{index}", rows.join(" UNION ALL "))
    });
    let bytes = (0..shape.len()).map(|index| format!("t{index}.b")).collect::<Vec<_>>().join(", ");
    let text = format!("CONVERT(CONCAT({bytes}) USING {})", identifier(charset));
    // MariaDB mends a sequence that is not well formed, where MySQL gives nothing for it.
    format!(
        "SELECT CONCAT({bytes}), CONVERT({text} USING utf8mb4) FROM {} WHERE HEX({text}) = \
         HEX(CONCAT({bytes}))",
        tables.collect::<Vec<_>>().join(", ")
    )
}
