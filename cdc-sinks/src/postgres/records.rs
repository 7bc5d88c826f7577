//! The sink's own tables, in the schema `cdc`.

use std::collections::HashSet;

use cdc_core::Result;
use cdc_postgres::sql::{Session, classify, literal};

use super::{
    definition::{qualified, quote, stored_name},
    link::{execute, exists},
    sweep::{self, WRITTEN},
};
use crate::mirror::{Prepared, Record};

/// It goes by `regclass`, so a record follows a rename or a dump, and is not that of a later table.
pub(super) const RECORDS: &str = "cdc.cdc_mirrors";

/// A table's record, and whether the user made the table.
pub(super) async fn record_of(session: &Session, oid: u32) -> Result<Option<(Record, bool)>> {
    if !exists(session, &format!("SELECT WHERE to_regclass('{RECORDS}') IS NOT NULL")).await? {
        return Ok(None);
    }
    let sql = format!("SELECT record, is_users FROM {RECORDS} WHERE mirror = {oid}::regclass");
    let Some(row) = session.query_typed_opt(&sql, &[]).await.map_err(classify)? else {
        return Ok(None);
    };
    let record = Record::from_json(row.try_get(0).map_err(classify)?)?;
    Ok(record.zip(row.try_get(1).ok()))
}

/// SQL that stores a record. A table that had none has no rows, unless it is being adopted.
pub(super) fn save(
    Prepared { location, record, change_version, .. }: &Prepared,
    is_users: bool,
) -> String {
    let (name, oldest) = (literal(&qualified(location)), change_version.unwrap_or(record.run));
    format!(
        "INSERT INTO {RECORDS} VALUES ({name}::regclass, {}, {is_users}, {oldest}, NULL, NULL) \
         ON CONFLICT (mirror) DO UPDATE SET record = excluded.record",
        literal(&record.to_json())
    )
}

pub(super) fn forget(oid: u32) -> String {
    format!("{}; DELETE FROM {RECORDS} WHERE mirror = {oid}::regclass", sweep::untrack(oid, None))
}

/// Making one that is there would need a privilege.
pub(super) async fn ensure_schema(session: &Session, name: &str) -> Result<()> {
    let sql = format!("SELECT FROM pg_namespace WHERE nspname = {}", literal(&stored_name(name)));
    match exists(session, &sql).await? {
        true => Ok(()),
        false => execute(session, &format!("CREATE SCHEMA {}", quote(name))).await,
    }
}

/// Returns the tracked tables.
pub(super) async fn set_up(session: Session) -> Result<HashSet<u32>> {
    if !exists(&session, &format!("SELECT WHERE to_regclass('{RECORDS}') IS NOT NULL")).await? {
        ensure_schema(&session, "cdc").await?;
        let tables = format!(
            "CREATE TABLE {RECORDS} (mirror regclass PRIMARY KEY, record text NOT NULL, \
               is_users boolean NOT NULL, oldest bigint NOT NULL, tracked_since bigint, read_since bigint); \
             CREATE TABLE {WRITTEN} (mirror regclass NOT NULL, id bytea NOT NULL, version bigint NOT NULL); \
             ALTER TABLE {WRITTEN} REPLICA IDENTITY FULL; CREATE INDEX ON {WRITTEN} (mirror)"
        );
        execute(&session, &tables).await?;
    }
    let tidy = format!(
        "WITH gone AS (DELETE FROM {RECORDS} WHERE mirror NOT IN (SELECT oid FROM pg_class) RETURNING mirror) \
         DELETE FROM {WRITTEN} WHERE mirror IN (SELECT mirror FROM gone)"
    );
    execute(&session, &tidy).await?;
    let sql = format!("SELECT mirror::oid FROM {RECORDS} WHERE tracked_since IS NOT NULL");
    let rows = session.query_typed(&sql, &[]).await.map_err(classify)?;
    rows.iter().map(|row| row.try_get(0).map_err(classify)).collect()
}
