//! Mistakes in the overrides that say where each table goes.

use std::{collections::HashMap, sync::Arc};

use cdc_core::{Finding, TablePattern, TableSchema};

use super::Location;

/// Reports the overrides that match no table, and the tables that would share a mirror. `tables` is
/// empty if the source cannot list them. `mirror_of` also gives the column of a shard's origin. `setting` is the one that names a mirror.
pub(super) fn check_naming<'a>(
    tables: &[Arc<TableSchema>],
    patterns: impl Iterator<Item = &'a TablePattern>,
    mirror_of: impl Fn(&TableSchema) -> Option<(Location, Option<String>)>,
    setting: &str,
) -> Vec<Finding> {
    let Some(example) = tables.first() else { return Vec::new() };
    let is_unused = |pattern: &&TablePattern| {
        !tables.iter().any(|table| pattern.matches(table.namespace(), table.name()))
    };
    let unused = patterns.filter(is_unused).map(|pattern| {
        Finding::warning(
            format!("the overrides for {pattern} match none of its tables"),
            format!("in `match`, write the source's name, as in {}", example.full_name()),
        )
    });
    let mut first_tables = HashMap::new();
    let shared = tables.iter().filter_map(|table| {
        let (mirror, origin) = mirror_of(table)?;
        let (first, its_origin) =
            &*first_tables.entry(mirror.clone()).or_insert((table, origin.clone()));
        let are_shards = origin.is_some() && origin == *its_origin;
        (!first.has_name_of(table) && !are_shards).then(|| {
            Finding::error(
                format!(
                    "{} and {} would both go to {mirror}",
                    first.full_name(),
                    table.full_name()
                ),
                format!("give one of them another {setting}, or both the same `origin_column`"),
            )
        })
    });
    unused.chain(shared).collect()
}
