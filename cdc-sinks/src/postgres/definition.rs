//! A table as the catalog has it, and whether it can be a mirror.

use cdc_core::{Column, DataType, Error, Result};
use cdc_postgres::sql::{Session, classify, identifier};
use serde::Deserialize;
use tokio_postgres::types::Type as Parameter;

use super::types::{Scalar, Type, element_of};
use crate::mirror::{Location, Prepared};

const LONGEST_NAME: usize = 63;
const SYSTEM_COLUMNS: [&str; 6] = ["cmax", "cmin", "ctid", "tableoid", "xmax", "xmin"];

const DEFINITION: &str = "SELECT json_build_object('oid', c.oid::int8, 'is_table',
    c.relkind = 'p' OR c.relkind = 'r' AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid),
  'columns', ARRAY(SELECT json_build_object('name', attname, 'type_name', format_type(atttypid, atttypmod),
      'base', base.name, 'is_enum', base.is_enum, 'equals', base.equals,
      'is_generated', attgenerated <> '',
      'is_identity', attidentity = 'a', 'is_nullable', NOT attnotnull,
      'is_deterministic', coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true))
    FROM pg_attribute, LATERAL (WITH RECURSIVE chain (oid, modifier, depth, suffix) AS (
        SELECT atttypid, atttypmod, 0, ''
        UNION ALL SELECT CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
          CASE typtype WHEN 'd' THEN typtypmod ELSE modifier END, depth + 1,
          CASE typtype WHEN 'd' THEN suffix ELSE '[]' END
        FROM chain JOIN pg_type USING (oid) WHERE typtype = 'd' OR typoutput = 'array_out'::regproc)
      SELECT format_type(oid, modifier) || suffix AS name, typtype = 'e' AS is_enum,
        coalesce((SELECT format('OPERATOR(%s.=)', typnamespace::regnamespace) FROM pg_operator WHERE suffix = ''
          AND (oprname, oprleft, oprright, oprnamespace) = ('=', chain.oid, chain.oid, typnamespace)), '=') AS equals
      FROM chain JOIN pg_type USING (oid) ORDER BY depth DESC LIMIT 1) base
    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
  'keys', ARRAY(SELECT json_build_object('name', relname, 'is_primary', indisprimary, 'columns',
      ARRAY(SELECT attname FROM unnest(indkey[:indnkeyatts - 1]) WITH ORDINALITY k (attnum, place)
        JOIN pg_attribute USING (attnum) WHERE attrelid = c.oid ORDER BY place))
    FROM pg_index JOIN pg_class i ON i.oid = indexrelid WHERE indrelid = c.oid
      AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL),
  'fires_triggers', current_setting('session_replication_role') <> 'replica' AND EXISTS (SELECT FROM pg_trigger
    WHERE tgrelid = ANY(ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)) || c.oid) AND tgenabled = 'O'))::text
  FROM pg_class c WHERE c.oid = to_regclass($1)";

#[derive(Deserialize)]
pub(super) struct Definition {
    pub(super) oid: u32,
    is_table: bool,
    pub(super) columns: Vec<Attribute>,
    /// The indexes that an upsert can go by.
    pub(super) keys: Vec<UniqueIndex>,
    /// Foreign keys are triggers too.
    fires_triggers: bool,
}

#[derive(Clone, Deserialize)]
pub(super) struct Attribute {
    pub(super) name: String,
    pub(super) type_name: String,
    /// With no domains.
    pub(super) base: String,
    is_enum: bool,
    /// Its type's operator, which the empty `search_path` would not find for an extension's.
    pub(super) equals: String,
    pub(super) is_generated: bool,
    /// `GENERATED ALWAYS`, so no update can set it.
    pub(super) is_identity: bool,
    pub(super) is_nullable: bool,
    is_deterministic: bool,
}

#[derive(Deserialize)]
pub(super) struct UniqueIndex {
    pub(super) name: String,
    is_primary: bool,
    pub(super) columns: Vec<String>,
}

/// The server would cut a long name, and so could make two alike.
pub(super) fn stored_name(name: &str) -> String {
    if name.len() <= LONGEST_NAME && !SYSTEM_COLUMNS.contains(&name) {
        return name.into();
    }
    let start = &name[..name.floor_char_boundary(LONGEST_NAME - 9)];
    format!("{start}_{:08x}", crc32fast::hash(name.as_bytes()))
}

pub(super) fn quote(name: &str) -> String {
    identifier(&stored_name(name))
}

pub(super) fn qualified(Location { database, name }: &Location) -> String {
    format!("{}.{}", quote(database), quote(name))
}

pub(super) fn refusal(problem: String, hint: impl Into<String>) -> Error {
    Error::fatal(problem).with_hint(hint).into_refusal()
}

impl Definition {
    /// Takes a qualified name.
    pub(super) async fn of(session: &Session, name: &str) -> Result<Option<Self>> {
        let row = session.query_typed_opt(DEFINITION, &[(&name, Parameter::TEXT)]).await;
        let Some(row) = row.map_err(classify)? else { return Ok(None) };
        let own: Self =
            serde_json::from_str(row.try_get(0).map_err(classify)?).map_err(Error::fatal)?;
        match own.is_table {
            true => Ok(Some(own)),
            false => Err(refusal(
                format!("{name} is not a table, or others inherit from it"),
                "make it a plain or a partitioned table",
            )),
        }
    }

    pub(super) async fn load(session: &Session, location: &Location) -> Result<Self> {
        let gone = || Error::transient(format!("{location} is gone"));
        Self::of(session, &qualified(location)).await?.ok_or_else(gone)
    }

    pub(super) fn column(&self, name: &str) -> Option<&Attribute> {
        let name = stored_name(name);
        self.columns.iter().find(|it| it.name == name)
    }

    pub(super) fn primary_key(&self) -> Option<&UniqueIndex> {
        self.keys.iter().find(|it| it.is_primary)
    }

    /// Fails if it would alter values or merge rows. It may lack columns.
    pub(super) fn check(&self, Prepared { location, table, record, .. }: &Prepared) -> Result<()> {
        let mut key = Vec::new();
        for own in record.columns().iter().filter(|it| !it.is_side) {
            let Some(index) = own.source_in(table) else { continue };
            let is_key = table.key().contains(&index);
            key.extend(is_key.then(|| stored_name(&own.name)));
            let Some(actual) = self.column(&own.name) else { continue };
            let name = format!("{location}.{}", own.name);
            if !actual.takes(&table.columns()[index], &own.type_name) {
                let problem =
                    format!("{name} is {}, which would alter its values", actual.type_name);
                return Err(refusal(problem, format!("make it {}", own.type_name)));
            }
            if is_key && !actual.is_deterministic {
                let problem = format!("the collation of {name} can make two keys equal");
                return Err(refusal(problem, "give it a deterministic one"));
            }
        }
        let is_on_key = |it: &UniqueIndex| {
            it.columns.len() == key.len() && key.iter().all(|name| it.columns.contains(name))
        };
        if !key.is_empty() && !self.keys.iter().any(is_on_key) {
            let problem = format!("{location} has no unique index on the source's key");
            return Err(refusal(
                problem,
                format!("add one on ({}), which is not deferrable", key.join(", ")),
            ));
        }
        self.check_triggers(location)
    }

    /// A foreign key's action could delete the user's own rows.
    pub(super) fn check_triggers(&self, location: impl std::fmt::Display) -> Result<()> {
        if self.fires_triggers {
            let problem =
                format!("{location} has triggers or foreign keys, which its rows would set off");
            return Err(refusal(
                problem,
                "GRANT SET ON PARAMETER session_replication_role to the sink's account, and restart",
            ));
        }
        Ok(())
    }
}

impl Attribute {
    /// `usual` is the type that the sink would give it.
    fn takes(&self, source: &Column, usual: &str) -> bool {
        let own = Type::parse(&self.base);
        let is_enum = self.is_enum && matches!(element_of(source.data_type()).0, DataType::Enum(_));
        // These pad or respell a text that is not of their own type.
        let is_plain = !matches!(own.scalar, Scalar::Opaque | Scalar::Char(_));
        own.takes(source.data_type())
            && (is_plain || is_enum || [usual, source.source_type()].contains(&&*self.type_name))
    }
}
