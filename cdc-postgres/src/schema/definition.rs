//! A table as the catalog has it now. Reading it takes no lock on the table.

use std::collections::HashMap;

use cdc_core::{ErrorKind, Result};
use serde::Deserialize;

use super::Types;
use crate::{
    client::{Connection, array, literal},
    pgoutput::{Relation, SentColumn, TypeId},
    publication,
    selection::Selection,
    survey::FIRST_WITH_GENERATED_COLUMNS,
    values::only_element,
};

#[derive(Debug, Deserialize)]
pub(crate) struct Definition {
    pub(crate) oid: u32,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(super) has_full_identity: bool,
    is_logged: bool,
    /// The table under whose name its rows go, if it is a partition. One that is being detached is
    /// already a table of its own.
    pub(super) root: Option<u32>,
    /// Each leaf's oid and file.
    pub(super) files: Vec<(u32, u32)>,
    /// Some publication sends only a list of its columns.
    pub(super) has_column_list: bool,
    /// In the order of their numbers, with the dropped ones.
    pub(super) attributes: Vec<Attribute>,
    /// The replica identity's index, else the primary key, else a unique key on NOT NULL columns.
    pub(super) key: Vec<i16>,
    pub(super) key_is_later: bool,
    /// The oid of its constraint, which a reindex keeps, or else of its index. It is 0 with no key.
    pub(super) key_id: u32,
    /// This server sends NULL for a column's `fill` in the table's old rows. Postgres 14 does for
    /// partitions, and 15 and 16 did for every table until 15.6 and 16.2.
    pub(super) loses_fills: bool,
}

#[derive(Debug, Deserialize)]
pub(super) struct Attribute {
    pub(super) number: i16,
    /// It has none once it is dropped.
    pub(super) name: Option<String>,
    pub(super) type_id: TypeId,
    /// As it was declared. Its arrays can have any number.
    pub(super) dimensions: usize,
    pub(super) is_sent: bool,
    pub(super) not_null: bool,
    /// It was last changed by a transaction that began writing after the one being decoded.
    pub(super) is_later: bool,
    /// Only a constant one.
    pub(super) default: Option<String>,
    /// What the rows that are older than the column hold, until the table is rewritten.
    pub(super) fill: Option<String>,
}

/// Where the stream is, when it asks for a table.
#[derive(Clone, Copy)]
pub(super) struct StreamPosition {
    /// The transaction being decoded.
    pub(super) xid: u32,
    /// The number of the last column that the stream knows. All partitions are searched only for
    /// the `fill` of a later column.
    pub(super) last_column: i16,
    /// The partition that holds the next row, which can have a `fill` of its own.
    pub(super) partition: Option<u32>,
}

impl Definition {
    /// Leaves out the tables that are gone.
    pub(super) async fn load(
        connection: &mut Connection,
        oids: &[u32],
        publications: &[String],
        other_types: &[TypeId],
    ) -> Result<(Vec<Self>, Types)> {
        let types = (other_types, &mut Types::default());
        Self::load_at(connection, oids, publications, None, types).await
    }

    /// The same, perhaps for the stream, and with the built-in types that are known.
    pub(super) async fn load_at(
        connection: &mut Connection,
        oids: &[u32],
        publications: &[String],
        position: Option<StreamPosition>,
        (other_types, known_types): (&[TypeId], &mut Types),
    ) -> Result<(Vec<Self>, Types)> {
        let xid = position.map_or("NULL".into(), |it| format!("'{}'", it.xid));
        let last_column = position.map_or(0, |it| it.last_column).to_string();
        let partition = array(position.and_then(|it| it.partition), "oid");
        let arguments =
            [array(oids, "oid"), array(publications, "name"), xid, last_column, partition];
        let sql = query(connection.version);
        let mut tables: Vec<Self> = connection
            .select_prepared(("definitions", "oid[], name[], xid, int, oid[]"), &sql, &arguments)
            .await?;
        let attributes = tables.iter().flat_map(|table| &table.attributes);
        let wanted: Vec<_> = attributes
            .map(|attribute| attribute.type_id)
            .chain(other_types.iter().copied())
            .collect();
        let types = Types::load_beyond(known_types, connection, &wanted).await?;

        let mut evaluated = HashMap::new();
        for attribute in tables.iter_mut().flat_map(|table| &mut table.attributes) {
            attribute.fill = attribute.fill.as_deref().and_then(only_element);
            attribute.default = attribute.default.as_deref().and_then(constant);
            // `DEFAULT 5` can stand for `5.00`. Only a built-in type is asked, since casting to
            // another can run its owner's code.
            let built_in = types.get(attribute.type_id).and_then(|found| found.built_in.as_ref());
            if let Some((text, built_in)) = attribute.default.as_ref().zip(built_in) {
                let sql = format!("SELECT {}::{built_in}", literal(text));
                if !evaluated.contains_key(&sql) {
                    let value = match connection.text(&sql).await {
                        Err(error) if error.kind() == ErrorKind::Transient => return Err(error),
                        value => value.ok(),
                    };
                    evaluated.insert(sql.clone(), value);
                }
                attribute.default.clone_from(&evaluated[&sql]);
            }
        }
        Ok((tables, types))
    }

    pub(super) fn is_in(&self, selection: &Selection) -> bool {
        selection.filter.matches(&self.namespace, &self.name)
            && self.root.is_none()
            && (self.is_logged || selection.takes_unlogged_tables())
    }

    /// What the server would send before a row that is written now.
    pub(crate) fn relation(&self) -> Relation {
        let column = |attribute: &Attribute| {
            let name = attribute.name.clone().filter(|_| attribute.is_sent)?;
            Some(SentColumn { name, type_id: attribute.type_id, in_identity: false })
        };
        Relation {
            oid: self.oid,
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            has_full_identity: self.has_full_identity,
            columns: self.attributes.iter().filter_map(column).collect(),
        }
    }

    /// Whether this partition may have had a `fill` that the server sends as NULL. The catalog
    /// forgets it when the partition is dropped, or is rewritten and so leaves its first file.
    pub(super) fn may_have_forgotten_fill(&self, leaf: u32) -> bool {
        self.loses_fills && !self.files.contains(&(leaf, leaf))
    }

    pub(super) fn attribute(&self, number: i16) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.number == number)
    }
}

/// Columns that older servers lack are read through `to_jsonb`. Publications that have yet to be
/// created will send generated columns if the server can. Another's publication, which is a single
/// one, can list a partition and not its root, and the partition is then a table of its own.
fn query(version: u32) -> String {
    let covers = publication::covers("top", version);
    let oids = "$1";
    let publications = "$2";
    let xid = "$3";
    // The lower bound rules out rows so old that their number has come round again.
    let is_later =
        |row: &str| format!("coalesce(age({row}.xmin) BETWEEN 0 AND age({xid})::int8 - 1, false)");
    let attribute_is_later = is_later("a");
    let key_is_later = is_later("i");
    format!(
        "SELECT c.oid::int8, n.nspname AS namespace, c.relname AS name,
           c.relreplident = 'f' AS has_full_identity,
           c.relpersistence = 'p' AS is_logged,
           server.loses_fills,
           (SELECT top.oid::int8 FROM pg_class top
            WHERE c.relispartition AND top.oid = nullif(pg_partition_root(c.oid), c.oid)
              AND (cardinality({publications}) > 1 OR EXISTS (
                SELECT FROM pg_publication p WHERE p.pubname = ANY({publications}) AND {covers}))) AS root,
           ARRAY(SELECT json_build_array(oid::int8, relfilenode::int8) FROM pg_class
                 WHERE oid = ANY(tree.oids) AND relkind = 'r') AS files,
           coalesce(best.id::int8, 0) AS key_id,
           list.numbers IS NOT NULL AS has_column_list,
           ARRAY(
             SELECT json_build_object(
               'number', a.attnum,
               'name', CASE WHEN NOT a.attisdropped THEN a.attname END,
               'type_id', json_build_array(a.atttypid::int8, a.atttypmod),
               'dimensions', least(a.attndims, 6),
               'is_sent', coalesce(a.attnum = ANY(list.numbers),
                 a.attgenerated = '' OR a.attgenerated = 's' AND coalesce(
                   (SELECT bool_or(to_jsonb(p) ->> 'pubgencols' IS NOT DISTINCT FROM 's')
                    FROM pg_publication p WHERE p.pubname = ANY({publications})),
                   current_setting('server_version_num')::int / 10000 >= {FIRST_WITH_GENERATED_COLUMNS})),
               'not_null', a.attnotnull AND NOT EXISTS (SELECT FROM pg_constraint
                 WHERE conrelid = c.oid AND contype = 'n' AND conkey[1] = a.attnum AND NOT convalidated),
               'is_later', {attribute_is_later},
               'default', (SELECT pg_get_expr(adbin, 0) FROM pg_attrdef
                           WHERE adrelid = c.oid AND adnum = a.attnum AND a.attgenerated = ''),
               'fill', (SELECT attmissingval::text FROM pg_attribute
                        WHERE attrelid = ANY(tree.oids) AND attname = a.attname AND atthasmissing
                        LIMIT 1))
             FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 ORDER BY a.attnum
           ) AS attributes,
           coalesce(best.numbers, '{{}}') AS key, coalesce(best.is_later, false) AS key_is_later
         FROM pg_class c
         JOIN pg_namespace n ON n.oid = c.relnamespace
         CROSS JOIN LATERAL (
           SELECT v < 150000 AND c.relkind = 'p' OR v BETWEEN 150000 AND 150005 OR v BETWEEN 160000 AND 160001
             AS loses_fills
           FROM CAST(current_setting('server_version_num') AS int) v) server
         CROSS JOIN LATERAL (
           WITH RECURSIVE member (oid) AS (
             SELECT c.oid
             UNION ALL
             SELECT inhrelid FROM pg_inherits JOIN member ON inhparent = oid
             WHERE c.relkind = 'p' AND NOT inhdetachpending AND EXISTS (
               SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > $4 AND NOT attisdropped))
           SELECT array_agg(oid) || CASE WHEN server.loses_fills THEN $5 END AS oids FROM member) tree
         CROSS JOIN LATERAL (
           SELECT array_agg(number::int2) AS numbers
           FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid,
             jsonb_array_elements_text(nullif(to_jsonb(r) -> 'prattrs', 'null')) number
           WHERE r.prrelid = c.oid AND p.pubname = ANY({publications})) list
         LEFT JOIN LATERAL (
           SELECT numbers, {key_is_later} AS is_later,
             coalesce((SELECT oid FROM pg_constraint WHERE conrelid = c.oid AND conindid = i.indexrelid
                       AND contype IN ('p', 'u')), i.indexrelid) AS id
           FROM pg_index i, LATERAL (SELECT (i.indkey::int2[])[:i.indnkeyatts - 1] AS numbers) k
           WHERE i.indrelid = c.oid AND i.indisunique AND i.indisvalid AND i.indimmediate
             AND i.indpred IS NULL AND i.indexprs IS NULL
             AND NOT EXISTS (SELECT FROM pg_attribute
                             WHERE attrelid = c.oid AND attnum = ANY(numbers) AND NOT attnotnull)
           ORDER BY i.indisreplident DESC, i.indisprimary DESC, i.indexrelid LIMIT 1) best ON true
         WHERE c.oid = ANY({oids})"
    )
}

/// The text of an expression that is one literal: `5`, `true` or `'it''s'::text`.
fn constant(expression: &str) -> Option<String> {
    let Some(quoted) = expression.strip_prefix('\'') else {
        let is_number = expression.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        return (is_number || matches!(expression, "true" | "false")).then(|| expression.into());
    };
    // The server puts any larger expression in parentheses, so only a cast can follow.
    let (text, _type) = quoted.rsplit_once("'::")?;
    Some(text.replace("''", "'"))
}
