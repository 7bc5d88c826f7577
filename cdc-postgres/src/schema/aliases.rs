//! Types such as `regclass`, which store an oid and show the name that its object has now.

use std::collections::BTreeMap;

use cdc_core::Result;

use super::ObservedTable;
use crate::{
    client::{Connection, array},
    poll::STATISTICS_RESET,
};

/// Each type's oid with that of its array type, SQL for what it shows of an object, and the
/// catalogs that this comes from. The first has the objects.
const ALIASES: [([u32; 2], &str, &[&str]); 12] = [
    ([24, 1008], "oid::regproc", &["pg_proc", "pg_namespace"]),
    ([2202, 2207], "oid::regprocedure", &["pg_proc", "pg_type", "pg_namespace"]),
    ([2203, 2208], "oid::regoper", &["pg_operator", "pg_namespace"]),
    ([2204, 2209], "oid::regoperator", &["pg_operator", "pg_type", "pg_namespace"]),
    ([2205, 2210], "oid::regclass", &["pg_class", "pg_namespace"]),
    ([2206, 2211], "oid::regtype", &["pg_type", "pg_namespace"]),
    ([3734, 3735], "oid::regconfig", &["pg_ts_config", "pg_namespace"]),
    ([3769, 3770], "oid::regdictionary", &["pg_ts_dict", "pg_namespace"]),
    ([4089, 4090], "nspname", &["pg_namespace"]),
    ([4191, 4192], "oid::regcollation", &["pg_collation", "pg_namespace"]),
    ([4096, 4097], "rolname", &["pg_roles", "pg_authid"]),
    // `aclitem`
    ([1033, 1034], "rolname", &["pg_roles", "pg_authid"]),
];

/// The oids of these types and of their arrays.
pub(super) fn oids() -> impl Iterator<Item = u32> {
    ALIASES.iter().flat_map(|(oids, ..)| *oids)
}

/// By the oid of each table that has such a type, a text that changes whenever a name may have.
///
/// A digest of the names shows a change at once, but misses a name that comes and goes between two
/// surveys. The server's count of its catalogs' changes has that too, some seconds later. Where
/// there are no counts, any transaction may have been such a change.
pub(crate) async fn name_versions(
    connection: &mut Connection,
    tables: &[&ObservedTable],
    has_counts: bool,
) -> Result<BTreeMap<u32, String>> {
    let mut versions = BTreeMap::<u32, String>::new();
    for (oids, shown, catalogs) in ALIASES {
        let uses = |table: &&&ObservedTable| table.aliases.iter().any(|it| oids.contains(it));
        let users: Vec<_> = tables.iter().filter(uses).map(|table| table.oid).collect();
        if users.is_empty() {
            continue;
        }
        let changes = match has_counts {
            true => format!(
                "{STATISTICS_RESET}, (SELECT sum(pg_stat_get_tuples_updated(it) + pg_stat_get_tuples_deleted(it))
                   FROM unnest({}) it)",
                array(catalogs, "regclass")
            ),
            false => "pg_last_xact_replay_timestamp(), pg_current_snapshot()".into(),
        };
        let sql = format!(
            "SELECT hashtextextended(concat_ws(' ', sum(hashtextextended({shown}::text, oid::int8)), {changes}), 0)
             FROM {}",
            catalogs[0]
        );
        let version = connection.text(&sql).await?;
        users.into_iter().for_each(|oid| versions.entry(oid).or_default().push_str(&version));
    }
    Ok(versions)
}
