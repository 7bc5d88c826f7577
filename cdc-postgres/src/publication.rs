//! The publications that a pipeline keeps for itself.
//!
//! The server refuses to update a table with no replica identity while any publication has its
//! updates. So there are two: one of every captured table for inserts and truncates, and one for
//! updates and deletes, of only those tables that can bear it.

use std::time::Duration;

use cdc_core::{Error, Result};
use serde::Deserialize;

use crate::{
    client::{Connection, SessionKind, array, identifier, into_transient, literal},
    names::{Names, Origin, TEMPORARY_PREFIX},
    server::Server,
    survey::{FIRST_WITH_GENERATED_COLUMNS, TableInfo, TableTree},
};

pub(crate) const OWN_OPERATIONS: [&str; 2] = ["insert, truncate", "update, delete"];

const FIRST_WITH_PUBLISHED_SCHEMAS: u32 = 15;

/// SQL for whether publication `p` has the `pg_class` row `table`. `pg_publication_tables` would
/// say this, but it waits for a lock on each table.
pub(crate) fn covers(table: &str, version: u32) -> String {
    format!(
        "(p.puballtables OR EXISTS ({})
          OR EXISTS (SELECT FROM pg_publication_rel WHERE prpubid = p.oid AND prrelid = {table}.oid))",
        by_schema(table, version)
    )
}

/// SQL for the oid of the entry by which `p` has that table's schema.
pub(crate) fn by_schema(table: &str, version: u32) -> String {
    match version >= FIRST_WITH_PUBLISHED_SCHEMAS {
        true => format!(
            "SELECT oid FROM pg_publication_namespace WHERE pnpubid = p.oid AND pnnspid = {table}.relnamespace"
        ),
        false => "SELECT 0::oid AS oid WHERE false".into(),
    }
}

#[derive(Deserialize)]
pub(crate) struct Publication {
    pub(crate) name: String,
    /// As in `insert, truncate`.
    pub(crate) operations: String,
    pub(crate) names_roots: bool,
    pub(crate) has_all_tables: bool,
    pub(crate) is_owned: bool,
}

/// Those of the pipeline's that exist.
pub(crate) async fn read(connection: &mut Connection, names: &Names) -> Result<Vec<Publication>> {
    let sql = format!(
        "SELECT pubname AS name, pubviaroot AS names_roots, pg_has_role(pubowner, 'USAGE') AS is_owned,
           puballtables AS has_all_tables,
           concat_ws(', ', CASE WHEN pubinsert THEN 'insert' END, CASE WHEN pubupdate THEN 'update' END,
             CASE WHEN pubdelete THEN 'delete' END, CASE WHEN pubtruncate THEN 'truncate' END) AS operations
         FROM pg_publication WHERE pubname::text = ANY({})",
        array(&names.publications, "text")
    );
    connection.select(&sql).await
}

/// Takes an advisory lock, so that another pipeline of the same name cannot alter the publications
/// under a running one.
///
/// The server times out a lost session only once it streams. So a holder that has been idle for
/// longer than `timeout` is ended, and the next attempt succeeds.
pub(crate) async fn claim(holder: &mut Connection, names: &Names, timeout: Duration) -> Result<()> {
    let key = format!("hashtextextended({}, 0)", literal(&names.publications[0]));
    if names.publication_origin != Origin::Pipeline
        || holder.text(&format!("SELECT pg_try_advisory_lock({key})")).await? == "t"
    {
        return Ok(());
    }
    let end_if_lost = format!(
        "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
         WHERE locktype = 'advisory' AND granted AND objsubid = 1
           AND (classid::int8 << 32 | objid::int8) = {key}
           AND datname = current_database() AND usename = current_user AND state = 'idle'
           AND extract(epoch FROM now() - state_change) > {}",
        timeout.as_secs_f64()
    );
    holder.query(&end_if_lost).await?;
    Err(Error::transient(format!("another connection is reading slot {}", names.slot)))
}

/// Creates those that are missing, with no tables. They must be older than the slot.
pub(crate) async fn create(connection: &mut Connection, names: &Names) -> Result<()> {
    let existing = read(connection, names).await?;
    let generated = match connection.version >= FIRST_WITH_GENERATED_COLUMNS {
        true => ", publish_generated_columns = stored",
        false => "",
    };
    for (name, operations) in names.publications.iter().zip(OWN_OPERATIONS) {
        if existing.iter().all(|publication| publication.name != *name) {
            let options =
                format!("publish = '{operations}', publish_via_partition_root = true{generated}");
            connection
                .query(&format!("CREATE PUBLICATION {} WITH ({options})", identifier(name)))
                .await?;
        }
    }
    Ok(())
}

/// What must change for one table.
pub(crate) struct PublicationChange<'a> {
    pub(crate) tree: &'a TableTree,
    statements: Vec<String>,
    /// Some of its changes have not been published so far.
    pub(crate) publishes_more: bool,
}

impl<'a> PublicationChange<'a> {
    pub(crate) fn of(tree: &'a TableTree, names: &Names) -> Option<Self> {
        let own =
            Some(&names.publications[..]).filter(|_| names.publication_origin != Origin::Given);
        let [inserts, updates] = own? else { return None };
        let is_whole = tree.has_identity_throughout();
        let belongs = |member: &TableInfo, publication: &String| {
            let is_root = member.oid == tree.root.oid;
            let stands_alone = !member.is_partitioned && member.has_identity;
            let fits = if publication == inserts || is_whole { is_root } else { stands_alone };
            tree.is_captured && member.is_logged && fits
        };
        let mut change = Self { tree, statements: Vec::new(), publishes_more: false };
        for publication in [inserts, updates] {
            for member in tree.members() {
                let verb =
                    match (belongs(member, publication), member.listed_in.contains(publication)) {
                        (true, false) if member.lacking_grant.is_none() => "ADD",
                        (false, true) => "DROP",
                        _ => continue,
                    };
                change.publishes_more |=
                    verb == "ADD" && !tree.root.listed_in.contains(publication);
                let publication = identifier(publication);
                let table = &member.sql_name;
                change
                    .statements
                    .push(format!("ALTER PUBLICATION {publication} {verb} TABLE ONLY {table}"));
            }
        }
        Some(change).filter(|change| !change.statements.is_empty())
    }

    /// Makes all of these in one transaction, or none if a table is locked. It must not wait, since it
    /// holds the locks of the others.
    pub(crate) async fn apply_together(
        changes: &[Self],
        connection: &mut Connection,
    ) -> Result<()> {
        let statements: Vec<_> = changes.iter().map(|it| it.statements.join("; ")).collect();
        let sql = format!("SET LOCAL lock_timeout = 1; {}", statements.join("; "));
        connection.query(&sql).await.map(drop)
    }

    /// Returns whether the table may have had changes that were not published. The lock that it
    /// needs does not block reads or writes, and it waits for that lock only if `waits_for_lock`.
    pub(crate) async fn apply(
        &self,
        connection: &mut Connection,
        waits_for_lock: bool,
    ) -> Result<bool> {
        let leaves = array(self.tree.leaves().map(|leaf| leaf.oid), "oid");
        let written = format!("SELECT FROM unnest({leaves}) leaf WHERE pg_relation_size(leaf) > 0");
        let short_timeout = if waits_for_lock { "" } else { "SET LOCAL lock_timeout = 10; " };
        let rows = connection
            .query(&format!("{short_timeout}{}; {written}", self.statements.join("; ")))
            .await;
        // Most likely the table is locked, or has changed since the survey.
        let rows = rows.map_err(|error| {
            into_transient(error).context(format_args!("publishing {}", self.tree.root.sql_name))
        })?;
        Ok(self.publishes_more && !rows.is_empty())
    }
}

/// There are no temporary publications, so the server is left a loop that drops them once `holder`
/// has ended, however that happens. It commits on every turn, so as not to hold up vacuum.
pub(crate) async fn drop_when_closed(
    holder: &mut Connection,
    server: &Server,
    names: &Names,
) -> Result<()> {
    let Origin::Temporary(key) = names.publication_origin else { return Ok(()) };
    holder.query(&format!("SELECT pg_advisory_lock({key})")).await?;
    let mut cleaner = server.connect(SessionKind::Rows).await?;
    drop_abandoned(&mut cleaner).await?;
    let body = format!(
        "BEGIN
           WHILE NOT pg_try_advisory_lock({key}) LOOP COMMIT; PERFORM pg_sleep(0.25); END LOOP;
           {};
         END",
        drop_sql(&names.publications)
    );
    cleaner.raw()?.submit(&format!("DO {}", literal(&body))).await
}

/// Drops the temporary ones whose loop a restart of the server has ended.
pub(crate) async fn drop_abandoned(connection: &mut Connection) -> Result<()> {
    let sql = format!(
        "SELECT pubname FROM pg_publication WHERE pg_has_role(pubowner, 'USAGE')
         AND pg_try_advisory_xact_lock(substring(pubname FROM {})::int8)",
        literal(&format!("^{}([0-9]{{1,18}})(?![0-9])", TEMPORARY_PREFIX.replace('$', "[$]")))
    );
    let abandoned: Vec<String> =
        connection.query(&sql).await?.into_iter().flatten().flatten().collect();
    if !abandoned.is_empty() {
        connection.query(&drop_sql(&abandoned)).await?;
    }
    Ok(())
}

pub(crate) fn drop_sql(publications: &[String]) -> String {
    let quoted: Vec<_> = publications.iter().map(|name| identifier(name)).collect();
    format!("DROP PUBLICATION IF EXISTS {}", quoted.join(", "))
}
