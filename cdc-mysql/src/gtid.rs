//! Sets of global transaction ids.

use std::{collections::BTreeMap, fmt, ops::Range, str::FromStr};

use cdc_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// The server that a transaction first ran on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Origin(pub(crate) [u8; 16]);

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = format!("{:032x}", u128::from_be_bytes(self.0));
        write!(f, "{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }
}

/// Each origin's ranges are in order, and neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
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

    pub(crate) fn contains_all(&self, other: &Self) -> bool {
        other.0.iter().all(|(origin, wanted)| {
            let ranges = self.0.get(origin).map_or(&[][..], Vec::as_slice);
            wanted.iter().all(|wanted| {
                let candidate = ranges.get(ranges.partition_point(|range| range.end < wanted.end));
                candidate.is_some_and(|range| range.start <= wanted.start)
            })
        })
    }

    /// The form that `COM_BINLOG_DUMP_GTID` takes.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = (self.0.len() as u64).to_le_bytes().to_vec();
        for (origin, ranges) in &self.0 {
            bytes.extend(origin.0);
            bytes.extend((ranges.len() as u64).to_le_bytes());
            bytes.extend(
                ranges.iter().flat_map(|range| [range.start, range.end]).flat_map(u64::to_le_bytes),
            );
        }
        bytes
    }
}

impl FromStr for GtidSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut set = Self::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let unreadable = || {
                Error::fatal(format!("cannot read the GTIDs {entry:?}"))
                    .with_hint("tagged GTIDs are not supported")
            };
            let mut parts = entry.split(':');
            let origin =
                parts.next().and_then(|uuid| u128::from_str_radix(&uuid.replace('-', ""), 16).ok());
            let origin = Origin(origin.ok_or_else(unreadable)?.to_be_bytes());
            for part in parts {
                let (first, last) = part.split_once('-').unwrap_or((part, part));
                match (first.parse::<u64>(), last.parse::<u64>()) {
                    (Ok(first), Ok(last)) if first <= last && last < u64::MAX => {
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
        for (index, (origin, ranges)) in self.0.iter().enumerate() {
            write!(f, "{}{origin}", if index == 0 { "" } else { "," })?;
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

impl From<GtidSet> for String {
    fn from(set: GtidSet) -> Self {
        set.to_string()
    }
}

impl TryFrom<String> for GtidSet {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn random_set(random: &mut fastrand::Rng, inserts: usize) -> (GtidSet, BTreeSet<(u8, u64)>) {
        let (mut set, mut model) = (GtidSet::default(), BTreeSet::new());
        for _ in 0..inserts {
            let (origin, start) = (random.u8(..2), random.u64(1..30));
            let range = start..start + random.u64(1..5);
            model.extend(range.clone().map(|number| (origin, number)));
            set.insert(Origin([origin; 16]), range);
        }
        (set, model)
    }

    #[test]
    fn a_set_behaves_like_a_set_of_single_ids_and_survives_as_text() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let ((large, large_model), (small, small_model)) =
                (random_set(&mut random, 25), random_set(&mut random, 2));
            assert_eq!(
                large.contains_all(&small),
                large_model.is_superset(&small_model),
                "{large} and {small}"
            );
            assert_eq!(large.to_string().parse::<GtidSet>().unwrap(), large);
        }
    }
}
