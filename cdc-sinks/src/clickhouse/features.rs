//! What an older server lacks. It is asked for each feature, since a setting can decide as well as a
//! version.

use std::collections::BTreeSet;

use cdc_core::Result;
use serde::{Deserialize, Serialize};

use super::client::Client;

/// Their names are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Feature {
    /// The type `Time64`.
    Time,
    /// Without it, a date outside 1900 to 2299 shows as one of those years.
    AllYears,
    /// Without it, a column `a.b` is taken for a part of a nested one.
    DottedNames,
}

pub(crate) type Features = BTreeSet<Feature>;

const PROBE: &str = "SELECT \
    EXISTS (SELECT 1 FROM system.data_type_families WHERE name = 'Time64') AND NOT EXISTS \
      (SELECT 1 FROM system.settings WHERE name = 'enable_time_time64_type' AND value = '0'), \
    toString(addDays(toDate32('1970-01-01'), 2932896)) = '9999-12-31' AND \
      toString(fromUnixTimestamp64Milli(toInt64(-62135596800000), 'UTC')) LIKE '0001-%', \
    EXISTS (SELECT 1 FROM system.merge_tree_settings WHERE name = 'share_nested_offsets')";

pub(super) async fn missing(client: &Client) -> Result<Features> {
    let answer = client.rows::<[u8; 3]>(PROBE).await?.pop().unwrap_or_default();
    let all = [Feature::Time, Feature::AllYears, Feature::DottedNames];
    Ok(all.into_iter().zip(answer).filter(|(_, has)| *has == 0).map(|(it, _)| it).collect())
}
