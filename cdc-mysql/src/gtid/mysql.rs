//! MySQL numbers each server's transactions separately, and a set of them can have holes.

use std::{collections::BTreeMap, fmt, ops::Range, str::FromStr};

use cdc_core::{Error, Result};

use super::{entries, unreadable};
use crate::wire::{Reader, malformed, utf8};

const LONGEST_TAG: usize = 32;
/// In the first and the last byte of an encoded set's count.
const TAGGED_FORMAT: u64 = 1 << 56 | 1;

/// The server that a transaction first ran on, and the tag that its session chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Origin {
    server: [u8; 16],
    /// Padded with zeros.
    tag: [u8; LONGEST_TAG],
}

impl Origin {
    pub(crate) fn untagged(server: [u8; 16]) -> Self {
        Self { server, tag: [0; _] }
    }

    pub(crate) fn new(server: [u8; 16], tag: &str) -> Result<Self> {
        let mut origin = Self::untagged(server);
        let is_plain = tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let room = origin.tag.get_mut(..tag.len()).filter(|_| is_plain);
        room.ok_or_else(|| malformed("a GTID's tag is not one"))?
            .copy_from_slice(tag.to_ascii_lowercase().as_bytes());
        Ok(origin)
    }

    fn tag(&self) -> &str {
        str::from_utf8(&self.tag).unwrap_or_default().trim_end_matches('\0')
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = format!("{:032x}", u128::from_be_bytes(self.server));
        write!(
            f,
            "{}-{}-{}-{}-{}",
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..]
        )?;
        if self.tag().is_empty() { Ok(()) } else { write!(f, ":{}", self.tag()) }
    }
}

/// Each origin's ranges are in order, and neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct GtidSet(BTreeMap<Origin, Vec<Range<u64>>>);

impl GtidSet {
    pub(crate) fn insert(&mut self, origin: Origin, new: Range<u64>) {
        let ranges = self.0.entry(origin).or_default();
        let first = ranges.partition_point(|range| range.end < new.start);
        let end = ranges.partition_point(|range| range.start <= new.end);
        let merged = ranges[first..end]
            .iter()
            .fold(new, |all, range| all.start.min(range.start)..all.end.max(range.end));
        ranges.splice(first..end, [merged]);
    }

    pub(crate) fn add_all(&mut self, other: Self) {
        for (origin, ranges) in other.0 {
            ranges.into_iter().for_each(|range| self.insert(origin, range));
        }
    }

    pub(crate) fn contains_all(&self, other: &Self) -> bool {
        other.0.iter().all(|(origin, wanted)| {
            let ranges = self.0.get(origin).map_or(&[][..], Vec::as_slice);
            wanted.iter().all(|wanted| {
                let candidate = ranges.get(ranges.partition_point(|range| range.end < wanted.end));
                candidate.is_some_and(|range| range.start <= wanted.start)
            })
        })
    }

    /// The form that a dump request takes. Only a set with tags needs a server that knows them.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (count, has_tags) = (self.0.len() as u64, self.0.keys().any(|it| !it.tag().is_empty()));
        let mut bytes =
            if has_tags { count << 8 | TAGGED_FORMAT } else { count }.to_le_bytes().to_vec();
        for (origin, ranges) in &self.0 {
            bytes.extend(origin.server);
            if has_tags {
                bytes.push((origin.tag().len() as u8) << 1);
                bytes.extend(origin.tag().as_bytes());
            }
            bytes.extend((ranges.len() as u64).to_le_bytes());
            bytes.extend(
                ranges.iter().flat_map(|range| [range.start, range.end]).flat_map(u64::to_le_bytes),
            );
        }
        bytes
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let (mut reader, mut set) = (Reader::new(bytes), Self::default());
        let header = reader.u64()?;
        let has_tags = header >> 56 != 0;
        for _ in 0..if has_tags { header << 8 >> 16 } else { header } {
            let server = reader.array()?;
            let tag_length = if has_tags { reader.varying()? } else { 0 };
            let origin = Origin::new(server, utf8(reader.take(tag_length as usize)?)?)?;
            for _ in 0..reader.u64()? {
                match reader.u64()?..reader.u64()? {
                    range if range.is_empty() => {
                        return Err(malformed("a range of GTIDs is empty"));
                    }
                    range => set.insert(origin, range),
                }
            }
        }
        Ok(set)
    }
}

impl FromStr for GtidSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut set = Self::default();
        for entry in entries(text) {
            let unreadable =
                || unreadable(entry, "3e11fa47-71ca-11e1-9e33-c80aa9429562:1-57 for MySQL");
            let (server, parts) = entry.split_once(':').ok_or_else(unreadable)?;
            let digits = Some(server.trim().replace('-', "")).filter(|digits| digits.len() == 32);
            let server = digits.and_then(|digits| u128::from_str_radix(&digits, 16).ok());
            let mut origin = Origin::untagged(server.ok_or_else(unreadable)?.to_be_bytes());
            for part in parts.split(':').map(str::trim) {
                if part.starts_with(|first: char| !first.is_ascii_digit()) {
                    origin = Origin::new(origin.server, part).map_err(|_| unreadable())?;
                    continue;
                }
                let (first, last) = part.split_once('-').unwrap_or((part, part));
                match (first.parse::<u64>(), last.parse::<u64>()) {
                    (Ok(first @ 1..), Ok(last)) if first <= last && last < u64::MAX => {
                        set.insert(origin, first..last + 1)
                    }
                    _ => return Err(unreadable()),
                }
            }
        }
        Ok(set)
    }
}

impl fmt::Display for GtidSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut server = None;
        for (origin, ranges) in &self.0 {
            match server.replace(origin.server) {
                None => write!(f, "{origin}")?,
                Some(same) if same == origin.server => write!(f, ":{}", origin.tag())?,
                Some(_) => write!(f, ",{origin}")?,
            }
            for range in ranges {
                write!(f, ":{}", range.start)?;
                if range.end - range.start > 1 {
                    write!(f, "-{}", range.end - 1)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn random_set(random: &mut fastrand::Rng, inserts: usize) -> (GtidSet, BTreeSet<(u8, u64)>) {
        let (mut set, mut model) = (GtidSet::default(), BTreeSet::new());
        for _ in 0..inserts {
            let (origin, start) = (random.u8(..4), random.u64(1..30));
            let range = start..start + random.u64(1..5);
            model.extend(range.clone().map(|number| (origin, number)));
            set.insert(
                Origin::new([origin / 2; 16], ["", "tag"][usize::from(origin % 2)]).unwrap(),
                range,
            );
        }
        (set, model)
    }

    #[test]
    fn a_set_behaves_like_a_set_of_single_ids_and_survives_as_text() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let ((large, large_model), (small, small_model)) =
                (random_set(&mut random, 50), random_set(&mut random, 2));
            assert_eq!(
                large.contains_all(&small),
                large_model.is_superset(&small_model),
                "{large} and {small}"
            );
            assert_eq!(large.to_string().parse::<GtidSet>().unwrap(), large);
            assert_eq!(GtidSet::decode(&large.encode()).unwrap(), large);
        }
    }
}
