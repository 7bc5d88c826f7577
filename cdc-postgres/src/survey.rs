//! The database's tables, and how each can be published. Reading it takes no lock on any.

use std::collections::HashMap;

use cdc_core::{Result, TableFilter};
use serde::Deserialize;

use crate::{
    client::{Connection, array},
    publication,
};

pub(crate) const FIRST_TO_NOTICE_ATTACHMENT: u32 = 15;
pub(crate) const FIRST_WITH_ROW_FILTERS: u32 = 15;
pub(crate) const FIRST_WITH_GENERATED_COLUMNS: u32 = 18;

pub(crate) struct Survey(pub(crate) Vec<TableTree>);

/// A table with all of its partitions.
pub(crate) struct TableTree {
    pub(crate) root: TableInfo,
    partitions: Vec<TableInfo>,
    pub(crate) is_captured: bool,
}

#[derive(Deserialize)]
pub(crate) struct TableInfo {
    pub(crate) oid: u32,
    root: u32,
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// Quoted as SQL needs it.
    pub(crate) sql_name: String,
    pub(crate) is_partitioned: bool,
    pub(crate) is_logged: bool,
    pub(crate) is_foreign: bool,
    /// The statement that would let this role act as its owner, unless it can already. It is never
    /// the grant of a superuser's role.
    pub(crate) lacking_grant: Option<String>,
    /// The statement that would let this role read all of its rows, unless it can already.
    pub(crate) lacking_read: Option<String>,
    /// If it can read only some columns, each of the others with the statement that would let it.
    pub(crate) denied_columns: Vec<(String, String)>,
    has_primary_key: bool,
    /// The server would let it be updated while its updates are published.
    pub(crate) has_identity: bool,
    pub(crate) has_full_identity: bool,
    /// It has an identity, though perhaps one that is of no use here.
    pub(crate) has_any_identity: bool,
    /// Generated columns that this server cannot send.
    pub(crate) unsent_columns: Vec<String>,
    /// The publications that name it.
    pub(crate) listed_in: Vec<String>,
    pub(crate) is_listed_for_updates: bool,
    /// Some publication has it, by name or among others.
    pub(crate) is_published: bool,
    /// Between them, the publications leave out a kind of change.
    pub(crate) lacks_operations: bool,
    /// One has only some of its rows.
    pub(crate) is_filtered: bool,
    /// A SELECT of it also reads tables that are not its partitions.
    pub(crate) has_child_tables: bool,
}

impl Survey {
    pub(crate) async fn read(
        connection: &mut Connection,
        publications: &[String],
        filter: &TableFilter,
    ) -> Result<Self> {
        let members: Vec<TableInfo> =
            connection.select(&query(publications, connection.version)).await?;
        let (roots, partitions): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|it| it.oid == it.root);
        let mut by_root = HashMap::<u32, Vec<TableInfo>>::new();
        for partition in partitions {
            by_root.entry(partition.root).or_default().push(partition);
        }
        let tree = |root: TableInfo| TableTree {
            partitions: by_root.remove(&root.oid).unwrap_or_default(),
            is_captured: filter.matches(&root.namespace, &root.name),
            root,
        };
        Ok(Self(roots.into_iter().map(tree).collect()))
    }

    pub(crate) fn captured(&self) -> impl Iterator<Item = &TableTree> {
        self.0.iter().filter(|tree| tree.is_captured)
    }
}

impl TableTree {
    pub(crate) fn members(&self) -> impl Iterator<Item = &TableInfo> {
        std::iter::once(&self.root).chain(&self.partitions)
    }

    /// Those that hold rows.
    pub(crate) fn leaves(&self) -> impl Iterator<Item = &TableInfo> {
        self.members().filter(|member| !member.is_partitioned)
    }

    /// Whether the root can stand for all of it, partitions yet to come included. Those inherit
    /// a primary key, and no other identity.
    pub(crate) fn has_identity_throughout(&self) -> bool {
        (self.root.has_primary_key || !self.root.is_partitioned)
            && self.leaves().all(|leaf| leaf.has_identity)
    }
}

fn query(publications: &[String], version: u32) -> String {
    let publications = array(publications, "name");
    let unsent = if version >= FIRST_WITH_GENERATED_COLUMNS { "'v'" } else { "'s'" };
    let covers = publication::covers("c", version);
    let filtered = if version >= FIRST_WITH_ROW_FILTERS { "prqual IS NOT NULL" } else { "false" };
    // A partition's identity is of use only if it is the root's key.
    let usable_index = format!(
        "FROM pg_index i WHERE i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
         AND NOT EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = c.oid
           AND a.attnum = ANY((i.indkey::int2[])[:i.indnkeyatts - 1]) AND a.attgenerated = {unsent})
         AND coalesce((SELECT k.indexrelid = coalesce(pg_partition_root(i.indexrelid), 0) FROM pg_index k
           WHERE k.indrelid = pg_partition_root(c.oid) AND (k.indrelid <> c.oid OR NOT c.relispartition) AND k.indisunique AND k.indisvalid
           ORDER BY k.indisreplident DESC, k.indisprimary DESC, k.indexrelid LIMIT 1), pg_partition_root(c.oid) IS NULL OR pg_partition_root(c.oid) = c.oid)"
    );
    format!(
        "SELECT c.oid::int8, coalesce(pg_partition_root(c.oid), c.oid)::oid::int8 AS root,
           n.nspname AS namespace, c.relname AS name, format('%I.%I', n.nspname, c.relname) AS sql_name,
           c.relkind = 'p' AS is_partitioned, c.relkind <> 'f' AND c.relpersistence = 'p' AS is_logged,
           c.relkind = 'f' AS is_foreign,
           CASE WHEN pg_has_role(c.relowner, 'USAGE') THEN NULL
             WHEN (SELECT rolsuper FROM pg_roles WHERE oid = c.relowner)
               THEN format('ALTER TABLE %I.%I OWNER TO %I', n.nspname, c.relname, current_user)
             ELSE format('GRANT %s TO %I', c.relowner::regrole, current_user) END AS lacking_grant,
           CASE WHEN NOT has_schema_privilege(n.oid, 'USAGE')
               THEN format('GRANT USAGE ON SCHEMA %I TO %I', n.nspname, current_user)
             WHEN NOT has_any_column_privilege(c.oid, 'SELECT')
               THEN format('GRANT SELECT ON %I.%I TO %I', n.nspname, c.relname, current_user)
             WHEN c.relrowsecurity AND row_security_active(c.oid)
               THEN format('ALTER ROLE %I BYPASSRLS', current_user) END AS lacking_read,
           CASE WHEN has_table_privilege(c.oid, 'SELECT') THEN '{{}}' ELSE ARRAY(
             SELECT json_build_array(attname,
               format('GRANT SELECT (%I) ON %I.%I TO %I', attname, n.nspname, c.relname, current_user))
             FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
               AND NOT has_column_privilege(c.oid, attnum, 'SELECT') ORDER BY attnum) END AS denied_columns,
           EXISTS (SELECT {usable_index} AND i.indisprimary) AS has_primary_key,
           CASE c.relreplident
             WHEN 'd' THEN EXISTS (SELECT {usable_index} AND i.indisprimary)
             WHEN 'i' THEN EXISTS (SELECT {usable_index} AND i.indisreplident)
             WHEN 'f' THEN NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v')
             ELSE false END AS has_identity,
           c.relreplident = 'f' AS has_full_identity,
           c.relreplident = 'f' OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate
             AND CASE c.relreplident WHEN 'd' THEN indisprimary ELSE indisreplident END) AS has_any_identity,
           ARRAY(SELECT attname FROM pg_attribute
                 WHERE attrelid = c.oid AND attgenerated = {unsent} ORDER BY attnum) AS unsent_columns,
           ARRAY(SELECT pubname FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                 WHERE r.prrelid = c.oid AND pubname = ANY({publications})) AS listed_in,
           EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                   WHERE r.prrelid = c.oid AND pubname = ANY({publications}) AND pubupdate) AS is_listed_for_updates,
           EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
                   WHERE r.prrelid = c.oid AND pubname = ANY({publications}) AND {filtered}) AS is_filtered,
           (SELECT coalesce(NOT (bool_or(pubinsert) AND bool_or(pubupdate) AND bool_or(pubdelete) AND bool_or(pubtruncate)), false)
            FROM pg_publication WHERE pubname = ANY({publications})) AS lacks_operations,
           c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid) AS has_child_tables,
           EXISTS (SELECT FROM pg_publication p WHERE p.pubname = ANY({publications}) AND {covers}) AS is_published
         FROM pg_class c
         JOIN pg_namespace n ON n.oid = c.relnamespace
         WHERE c.oid >= 16384 AND c.relpersistence <> 't'
           AND (c.relkind IN ('r', 'p') OR c.relkind = 'f' AND c.relispartition)
         ORDER BY n.nspname, c.relname"
    )
}
