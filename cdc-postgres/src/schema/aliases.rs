//! Types such as `regclass`, which store an oid and show the name that its object has now.

use std::collections::{BTreeMap, BTreeSet};

use cdc_core::Result;

use super::ObservedTable;
use crate::client::Connection;

struct Alias {
    /// The type's oid, and that of its array type.
    oids: [u32; 2],
    /// SQL for what `SELECT` shows of each object.
    shown: &'static str,
    catalog: &'static str,
}

/// Temporary objects are left out, since applications make them all the time.
const ALIASES: [Alias; 12] = [
    Alias { oids: [24, 1008], shown: "oid::regproc", catalog: "pg_proc" },
    Alias { oids: [2202, 2207], shown: "oid::regprocedure", catalog: "pg_proc" },
    Alias { oids: [2203, 2208], shown: "oid::regoper", catalog: "pg_operator" },
    Alias { oids: [2204, 2209], shown: "oid::regoperator", catalog: "pg_operator" },
    Alias {
        oids: [2205, 2210],
        shown: "oid::regclass",
        catalog: "pg_class WHERE relpersistence <> 't' AND relnamespace <> 'pg_toast'::regnamespace",
    },
    Alias {
        oids: [2206, 2211],
        shown: "oid::regtype",
        catalog: "pg_type WHERE NOT pg_is_other_temp_schema(typnamespace)",
    },
    Alias { oids: [3734, 3735], shown: "oid::regconfig", catalog: "pg_ts_config" },
    Alias { oids: [3769, 3770], shown: "oid::regdictionary", catalog: "pg_ts_dict" },
    Alias {
        oids: [4089, 4090],
        shown: "nspname",
        catalog: "pg_namespace WHERE NOT pg_is_other_temp_schema(oid)",
    },
    Alias { oids: [4191, 4192], shown: "oid::regcollation", catalog: "pg_collation" },
    Alias { oids: [4096, 4097], shown: "rolname", catalog: "pg_roles" },
    // `aclitem`
    Alias { oids: [1033, 1034], shown: "rolname", catalog: "pg_roles" },
];

/// The oids of these types and of their arrays.
pub(super) fn oids() -> impl Iterator<Item = u32> {
    ALIASES.iter().flat_map(|alias| alias.oids)
}

/// By the oid of each table that has such a type, a digest of the names that its rows can show.
pub(crate) async fn name_digests(
    connection: &mut Connection,
    tables: &[ObservedTable],
) -> Result<BTreeMap<u32, String>> {
    let mut digests = BTreeMap::<u32, String>::new();
    for Alias { oids, shown, catalog } in &ALIASES {
        let uses = |table: &&ObservedTable| table.aliases.iter().any(|it| oids.contains(it));
        let users: BTreeSet<_> = tables.iter().filter(uses).map(|table| table.oid).collect();
        if users.is_empty() {
            continue;
        }
        let sql = format!("SELECT sum(hashtextextended({shown}::text, oid::int8)) FROM {catalog}");
        let digest = connection.text(&sql).await?;
        users.into_iter().for_each(|oid| digests.entry(oid).or_default().push_str(&digest));
    }
    Ok(digests)
}
