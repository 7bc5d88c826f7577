//! What the catalog has of a table that can change its rows with nothing in the log.
//!
//! It is made of oids, file numbers and the ids of the transactions that wrote catalog rows. None
//! of those comes back, so DDL that is undone again still leaves a difference. Reading it takes no
//! lock on the table.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use cdc_core::Result;
use serde::{Deserialize, Serialize};

use super::{Table, aliases};
use crate::{
    client::{Connection, Row, array, execute_by_index, from_json},
    publication,
};

/// Lower oids are those of built-in types, which never change.
const FIRST_USER_OID: u32 = 16384;
const PARAMETERS: &str = "oid[], name[]";

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    /// It changes when any column is altered, even to the same type.
    pub(super) columns: u64,
    /// The highest `attnum` so far.
    pub(super) last_column: i16,
    /// The `pg_publication_rel` rows that list it.
    pub(super) memberships: Vec<u32>,
    /// The versions of the publications that have it, and of the other ways in which they do.
    pub(super) publications: Vec<u32>,
    /// By oid, the table itself or each of its partitions that holds rows.
    pub(super) leaves: BTreeMap<u32, Leaf>,
    /// By oid, the version of each enum label and composite type in its columns, at any depth.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) types: BTreeMap<u32, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub(super) struct Leaf {
    /// A rewrite or a truncate replaces it. The first has the number of the table's oid.
    pub(super) file: u32,
    /// The transactions that attached it, and each partition above it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) links: Vec<u32>,
    /// The `pg_publication_rel` rows that list a partition by itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) memberships: Vec<u32>,
}

/// A table's fingerprint now.
#[derive(Deserialize)]
pub(crate) struct ObservedTable {
    pub(crate) oid: u32,
    pub(crate) fingerprint: Fingerprint,
    /// Every transaction before this had ended.
    pub(super) horizon: u64,
    /// Those of its `types` that were added or altered after their type was created.
    pub(super) altered_types: Vec<AlteredType>,
    /// The oids of the [aliases] in its columns, at any depth.
    pub(super) aliases: Vec<u32>,
    /// It changes with the table's name, its identity and its indexes.
    definition: String,
}

#[derive(Deserialize)]
pub(super) struct AlteredType {
    pub(super) oid: u32,
    /// The number of a column that has it.
    pub(super) column: i16,
    /// It is inside text that the decoder does not look into, such as a composite's or a range's.
    pub(super) is_opaque: bool,
}

impl Fingerprint {
    /// Returns SQL for the table's current fingerprint, to send along with other statements.
    ///
    /// A snapshot runs it for every chunk, so an unpartitioned table of built-in types skips the
    /// recursive lookups. It cannot gain partitions, and a column of another type changes `columns`.
    pub(crate) async fn statement(
        connection: &mut Connection,
        oid: u32,
        table: &Table,
        publications: &[String],
    ) -> Result<String> {
        let known = table.baseline.as_ref().map(|baseline| &baseline.fingerprint);
        let is_plain = known.is_some_and(|it| it.has_leaf(oid) && it.types.is_empty())
            && table.type_ids().all(|(type_oid, _)| type_oid < FIRST_USER_OID);
        let name = if is_plain { "plain_fingerprint" } else { "full_fingerprint" };
        let version = connection.version;
        let sql = || {
            let select = if is_plain { plain_query(version) } else { query(version) };
            format!("SELECT fingerprint FROM ({select}) observed")
        };
        connection.prepare(name, PARAMETERS, sql).await?;
        Ok(execute_by_index(name, &[array([oid], "oid"), array(publications, "name")]))
    }

    /// Parses the row of [`statement`](Self::statement).
    pub(crate) fn from_row(row: &Row) -> Result<Self> {
        #[derive(Deserialize)]
        struct Answer {
            fingerprint: Fingerprint,
        }
        from_json(row).map(|answer: Answer| answer.fingerprint)
    }

    pub(crate) fn leaves(&self) -> impl Iterator<Item = u32> {
        self.leaves.keys().copied()
    }

    pub(crate) fn has_leaf(&self, oid: u32) -> bool {
        self.leaves.contains_key(&oid)
    }
}

impl ObservedTable {
    /// Leaves out the tables that are gone.
    pub(crate) async fn load(
        connection: &mut Connection,
        oids: &[u32],
        publications: &[String],
    ) -> Result<Vec<Self>> {
        let sql = query(connection.version);
        let arguments = [array(oids, "oid"), array(publications, "name")];
        connection.select_prepared(("fingerprints", PARAMETERS), &sql, &arguments).await
    }

    /// It changes with any DDL on the table. It is not stored.
    pub(crate) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (&self.fingerprint, &self.definition).hash(&mut hasher);
        hasher.finish()
    }
}

fn plain_query(version: u32) -> String {
    let leaves = "json_build_object(c.oid, json_build_object('file', c.relfilenode::int8))";
    let fingerprint = fingerprint_sql(version, leaves, "'{}'::json");
    format!("SELECT {fingerprint} AS fingerprint FROM pg_class c WHERE c.oid = ANY($1)")
}

fn query(version: u32) -> String {
    let of_leaf = memberships("nullif(part.oid, c.oid)");
    let leaves = format!(
        "(WITH RECURSIVE member (oid, links) AS (
            SELECT c.oid, ARRAY[]::int8[]
            UNION ALL
            SELECT inhrelid, links || link.xmin::text::int8
            FROM member JOIN pg_inherits link ON inhparent = member.oid
            WHERE c.relkind = 'p' AND NOT inhdetachpending)
          SELECT coalesce(json_object_agg(part.oid, json_build_object(
            'file', part.relfilenode::int8, 'links', links, 'memberships', {of_leaf})), '{{}}')
          FROM member JOIN pg_class part USING (oid) WHERE part.relkind <> 'p')"
    );
    let aliases = array(aliases::oids(), "oid");
    let fingerprint = fingerprint_sql(version, &leaves, "coalesce(types.versions, '{}')");
    format!(
        "SELECT c.oid::int8, pg_snapshot_xmin(pg_current_snapshot())::text::int8 AS horizon,
           concat_ws(' ', c.xmin, (SELECT xmin FROM pg_namespace WHERE oid = c.relnamespace),
             (SELECT sum(xmin::text::int8) FROM pg_index WHERE indrelid = c.oid)) AS definition,
           coalesce(types.altered, '[]') AS altered_types, types.aliases, {fingerprint} AS fingerprint
         FROM pg_class c, LATERAL (
           WITH RECURSIVE used (number, oid, is_opaque) AS (
             SELECT attnum, atttypid, false FROM pg_attribute
             WHERE attrelid = c.oid AND attnum > 0
               AND (atttypid >= {FIRST_USER_OID} OR atttypid = ANY({aliases}))
             UNION
             SELECT number, inside.oid, used.is_opaque OR inside.is_opaque
             FROM used JOIN pg_type t USING (oid), LATERAL (
               VALUES (t.typbasetype, false), (t.typelem, false)
               UNION ALL SELECT atttypid, true FROM pg_attribute WHERE attrelid = t.typrelid
               UNION ALL SELECT rngsubtype, true FROM pg_range WHERE rngtypid = t.oid
               UNION ALL SELECT rngtypid, true FROM pg_range WHERE rngmultitypid = t.oid
             ) inside (oid, is_opaque)
             WHERE inside.oid >= {FIRST_USER_OID} OR inside.oid = ANY({aliases}))
           SELECT json_object_agg(part.oid, part.version) AS versions,
             ARRAY(SELECT oid::int8 FROM used WHERE oid < {FIRST_USER_OID}) AS aliases,
             json_agg(json_build_object('oid', part.oid::int8, 'column', number,
               'is_opaque', is_opaque OR t.typtype = 'c')) FILTER (WHERE part.is_altered) AS altered
           FROM used JOIN pg_type t USING (oid), LATERAL (
             SELECT e.oid, e.xmin::text::int8, NOT (e.xmin = t.xmin AND e.cmin = t.cmin)
             FROM pg_enum e WHERE e.enumtypid = t.oid
             UNION ALL
             SELECT t.typrelid, count(*) << 44 | sum(atttypid::int8)::int8,
               NOT bool_and(a.xmin = t.xmin AND a.cmin = t.cmin)
             FROM pg_attribute a WHERE attrelid = t.typrelid AND attnum > 0 HAVING count(*) > 0
           ) part (oid, version, is_altered)) types
         WHERE c.oid = ANY($1)"
    )
}

/// SQL for the oids of the entries by which the publications in `$2` list `table`.
fn memberships(table: &str) -> String {
    format!(
        "ARRAY(SELECT r.oid::int8 FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
               WHERE r.prrelid = {table} AND p.pubname = ANY($2) ORDER BY 1)"
    )
}

/// SQL for the fingerprint of the `pg_class` row `c`, as JSON.
fn fingerprint_sql(version: u32, leaves: &str, types: &str) -> String {
    let memberships = memberships("c.oid");
    let covers = publication::covers("c", version);
    let by_schema = publication::by_schema("c", version);
    format!(
        "json_build_object(
           'columns', (SELECT sum(xmin::text::int8) FROM pg_attribute WHERE attrelid = c.oid),
           'last_column', c.relnatts,
           'memberships', {memberships},
           'publications', ARRAY(
             SELECT p.xmin::text::int8 FROM pg_publication p WHERE p.pubname = ANY($2) AND {covers}
             UNION
             SELECT unnest(ARRAY[entry.oid::int8, moved.xmin::text::int8])
             FROM pg_publication p, LATERAL ({by_schema}) entry, pg_depend moved
             WHERE p.pubname = ANY($2) AND moved.classid = 'pg_class'::regclass
               AND moved.objid = c.oid AND moved.refclassid = 'pg_namespace'::regclass
             ORDER BY 1),
           'leaves', {leaves}, 'types', {types})"
    )
}
