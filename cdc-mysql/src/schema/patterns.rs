use cdc_core::{Result, TableFilter, offsets::sql::STORE_TABLES};
use serde::{Deserialize, Serialize};

use super::shadow::is_shadow;

/// Which tables are captured. It is stored, to tell the tables that a new filter adds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Patterns {
    pub(crate) include: Vec<String>,
    pub(crate) exclude: Vec<String>,
    /// The inputs of views.
    pub(crate) also: Vec<(String, String)>,
}

pub(crate) fn filter_of(patterns: &Patterns, ignores_case: bool) -> Result<TableFilter> {
    let parse = if ignores_case { TableFilter::ignoring_case } else { TableFilter::new };
    let exclude = [&patterns.exclude[..], &STORE_TABLES.map(String::from)].concat();
    Ok(parse(&patterns.include, &exclude)?.outside_wildcards(is_shadow).with_tables(&patterns.also))
}
