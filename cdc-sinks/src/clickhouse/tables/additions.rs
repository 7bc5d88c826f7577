//! Gives a rebuilt table what people had added to the old one.

use cdc_core::Result;

use super::{HASH, design::RECORD};
use crate::{
    clickhouse::{
        destination::ClickHouse,
        names::fitted,
        sql::{expressions, identifier, literal, qualified, split_before},
    },
    mirror::{Location, Prepared},
};

impl ClickHouse {
    /// One that no longer applies, as when its column is gone, is left out with a warning.
    pub(in crate::clickhouse) async fn copy_additions(
        &self,
        old: &Location,
        new: &Prepared,
    ) -> Result<()> {
        let old = &fitted(old);
        let sql = format!(
            "SELECT create_table_query FROM system.tables WHERE database = {} AND name = {}",
            literal(&old.database),
            literal(&old.name)
        );
        let Some((definition,)) = self.ddl().rows::<(String,)>(&sql).await?.pop() else {
            return Ok(());
        };
        let mirrored: Vec<_> = new.record.columns().iter().map(|it| identifier(&it.name)).collect();
        let on_cluster = self.replication(&new.location).await?.on_cluster;
        for clause in clauses(&definition, &mirrored) {
            let sql = format!("ALTER TABLE {}{on_cluster} {clause}", qualified(&new.location));
            match self.ddl().execute(&sql).await {
                Err(error)
                    if error.downcast_ref::<crate::ClickHouseError>().is_some_and(is_final)
                        || error.is_refusal() =>
                {
                    self.warnings().announce(
                        "clickhouse_addition_lost",
                        format_args!("the new {old} cannot {clause}: {error}"),
                    )
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }
}

/// Errors that elsewhere mean that a table has changed, and is to be looked at again.
fn is_final(error: &crate::ClickHouseError) -> bool {
    const NOT_FOUND_COLUMN_IN_BLOCK: u32 = 10;
    const NO_SUCH_COLUMN_IN_TABLE: u32 = 16;
    const TYPE_MISMATCH: u32 = 53;
    const INCORRECT_QUERY: u32 = 80;
    const NO_COMMON_TYPE: u32 = 386;
    const READONLY_SETTING: u32 = 472;
    matches!(
        error.code,
        NOT_FOUND_COLUMN_IN_BLOCK
            | NO_SUCH_COLUMN_IN_TABLE
            | TYPE_MISMATCH
            | INCORRECT_QUERY
            | NO_COMMON_TYPE
            | READONLY_SETTING
    )
}

/// `definition` is a CREATE TABLE as the server spells it, and `mirrored` are quoted names.
fn clauses(definition: &str, mirrored: &[String]) -> Vec<String> {
    let (elements, engine) = split_before(split_before(definition, &["("]).1, &[" ENGINE = "]);
    let engine = split_before(engine, &[" COMMENT "]).0;
    let (engine, settings) = split_before(engine, &[" SETTINGS "]);
    // A TTL can need a storage policy, so the settings come first.
    let settings = settings.strip_prefix(" SETTINGS ").map(expressions).unwrap_or_default();
    let settings = settings.iter().filter(|it| {
        !it.starts_with("index_granularity") && !it.starts_with("share_nested_offsets")
    });
    let mut clauses: Vec<_> = settings.map(|it| format!("MODIFY SETTING {it}")).collect();
    for element in expressions(elements) {
        let (name, rest) = split_before(&element, &[" "]);
        let is_computed = !split_before(rest, &[" MATERIALIZED ", " ALIAS "]).1.is_empty();
        let options = split_before(rest, &[" COMMENT ", " CODEC(", " TTL "]).1;
        clauses.extend(match name {
            _ if [HASH, RECORD].contains(&name.trim_matches('`')) => None,
            "INDEX" if rest.split_whitespace().next() == Some(HASH) => None,
            "INDEX" | "CONSTRAINT" | "PROJECTION" => Some(format!("ADD {element}")),
            _ if is_computed && !mirrored.iter().any(|it| it == name) => {
                Some(format!("ADD COLUMN {element}"))
            }
            _ if !options.is_empty() => Some(format!("MODIFY COLUMN IF EXISTS {name}{options}")),
            _ => None,
        });
    }
    let ttl = split_before(engine, &[" TTL "]).1;
    clauses.extend((!ttl.is_empty()).then(|| format!("MODIFY{ttl}")));
    clauses
}
