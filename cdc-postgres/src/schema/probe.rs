//! What a table or partition holds, and where it came from. It is asked only of one that changed.

use std::collections::HashMap;

use cdc_core::Result;
use serde::Deserialize;

use crate::{
    client::{Connection, array, code, error_code},
    server::QUICK_RETRY,
};

/// Transaction ids compare only while they are less than 2^31 apart.
const OLDEST_COMPARABLE: u64 = 1 << 30;
/// Bounds the search for an old row, since a rewritten table has none.
const ROWS_SEARCHED: u32 = 10_000;

#[derive(Clone, Default, Deserialize)]
pub(super) struct Probe {
    oid: u32,
    sql_name: String,
    /// Its file is not empty, or a lock hides that.
    pub(super) may_have_rows: bool,
    pub(super) is_logged: bool,
    /// It and the partitions above it were created in their place, and never attached.
    pub(super) is_created_as_partition: bool,
    /// The transaction that created it.
    pub(super) created_by: u32,
    /// It was created after the pipeline first started.
    pub(super) is_new: bool,
    pub(super) is_readable: bool,
    is_locked: bool,
    next_xid: u64,
    /// It still has a row from before its baseline, so it was neither truncated nor rewritten.
    #[serde(skip)]
    pub(super) has_old_rows: bool,
}

/// By oid. It lacks what has been dropped.
pub(super) type Probes = HashMap<u32, Probe>;

/// `since` is the first transaction after the pipeline's first start.
pub(super) async fn load(connection: &mut Connection, oids: &[u32], since: u64) -> Result<Probes> {
    // System columns are written once, at creation. ATTACH PARTITION updates every other column.
    let sql = format!(
        "SELECT c.oid::int8, c.oid::regclass::text AS sql_name, is_locked, next_xid,
           c.relpersistence = 'p' AND c.relkind <> 'f' AS is_logged,
           CASE WHEN is_locked OR c.relkind = 'f' THEN true
             ELSE coalesce(pg_relation_size(c.oid) > 0, false) END AS may_have_rows,
           coalesce(has_any_column_privilege(c.oid, 'SELECT'), false) AS is_readable,
           birth.xmin::text::int8 AS created_by,
           age(birth.xmin) BETWEEN 0 AND age(greatest($2, next_xid - {OLDEST_COMPARABLE})::text::xid8::xid) AS is_new,
           c.relispartition AND NOT EXISTS (
             SELECT FROM pg_partition_ancestors(c.oid) above JOIN pg_class part ON part.oid = above.relid
             WHERE part.relispartition AND NOT EXISTS (
               SELECT FROM pg_attribute a JOIN pg_attribute system USING (attrelid)
               WHERE attrelid = part.oid AND system.attnum = -1 AND a.attnum > 0
                 AND a.xmin = system.xmin AND a.cmin = system.cmin AND a.xmax = 0)) AS is_created_as_partition
         FROM pg_class c
         JOIN pg_attribute birth ON birth.attrelid = c.oid AND birth.attnum = -1
         CROSS JOIN LATERAL (SELECT
           c.oid IN (SELECT relation FROM pg_locks
                     WHERE mode = 'AccessExclusiveLock' AND locktype = 'relation') AS is_locked,
           pg_snapshot_xmax(pg_current_snapshot())::text::int8 AS next_xid) now
         WHERE c.oid = ANY($1)"
    );
    let arguments = [array(oids, "oid"), since.to_string()];
    let mut attempts = 0;
    loop {
        match connection.select_prepared(("probes", "oid[], int8"), &sql, &arguments).await {
            // The lock came after the look at `pg_locks`, and the next look shows it.
            Err(error) if error_code(&error) == Some(code::LOCKED) => attempts += 1,
            found => return Ok(found?.into_iter().map(|it: Probe| (it.oid, it)).collect()),
        }
        tokio::time::sleep(QUICK_RETRY.delay(attempts)).await;
    }
}

impl Probe {
    /// `VACUUM FULL` and `CLUSTER` keep each row's transaction id, and no other new file does.
    pub(super) async fn look_for_rows_before(
        &mut self,
        horizon: u64,
        connection: &mut Connection,
    ) -> Result<()> {
        let is_comparable = horizon > 0 && self.next_xid < horizon + OLDEST_COMPARABLE;
        if !(self.may_have_rows && self.is_readable && is_comparable) || self.is_locked {
            return Ok(());
        }
        let sql = format!(
            "SELECT FROM (SELECT xmin AS writer, tableoid FROM ONLY {} LIMIT {ROWS_SEARCHED}) first
             WHERE age(writer) > age('{horizon}'::xid8::xid) AND tableoid = {} LIMIT 1",
            self.sql_name, self.oid
        );
        // With no proof, the table is read again.
        self.has_old_rows = connection.has_rows(&sql).await? == Some(true);
        Ok(())
    }
}
