//! A commit is in the log before it shows, and a row that is read in between would stay stale.

use cdc_testkit::{
    JSONL, Mirror, MySql, Postgres, Server, Version, eventually, users,
    views::{configure, view},
};

use super::{folded, follow, viewing};

/// Returns the roles of user 2, when they are first delivered after this many events.
async fn next_roles(source: &Mirror, earlier: usize) -> String {
    eventually("the view has a change", async || source.project.changes().len() > earlier).await;
    folded(source, "v")["2"]["role"].to_string()
}

async fn waits_for_a_late_commit(version: Version, options: &[&str], grant: &str) {
    let server = MySql::start_of(version, options);
    let account = format!(
        "CREATE USER reader@'127.0.0.1'; GRANT SELECT ON {grant} TO reader@'127.0.0.1';
         GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO reader@'127.0.0.1'"
    );
    let mut source = viewing(&server, "d", &format!("{}; {account}", users::TABLES), "").await;
    source.source_url = source.source_url.replace("root", "reader");
    configure(&source, &format!("{}{JSONL}", view("'id'", users::SQL)));
    let earlier = follow(&mut source, &users::ORACLE, &[]).await.len();
    let _pipeline = source.spawn();
    source.project.logs("following the log").await;
    let delay = match version {
        Version::MariaDb => {
            "rpl_semi_sync_master_wait_point = AFTER_SYNC, GLOBAL rpl_semi_sync_master_timeout = 1000, \
             GLOBAL rpl_semi_sync_master_enabled = 1"
        }
        _ => "binlog_group_commit_sync_delay = 1000000",
    };
    source.each(&[&format!("SET GLOBAL {delay}"), "DELETE FROM roles WHERE id = 20"]).await;
    assert_eq!(next_roles(&source, earlier).await, "[null]", "{version:?} {options:?} {grant}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`cargo test-all` runs it"]
async fn on_the_oldest_mysql_a_query_waits_for_a_commit_to_show() {
    waits_for_a_late_commit(Version::V5_7, &[], "*.*").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql_a_query_waits_for_a_commit_to_show() {
    waits_for_a_late_commit(Version::V8_4, MySql::GTID, "d_mysql.*").await;
    waits_for_a_late_commit(Version::V8_4, &[], "*.*").await;
    waits_for_a_late_commit(Version::MariaDb, &[], "d_mysql.*").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn so_it_does_on_postgres() {
    let server = Postgres::start(
        Postgres::usual(),
        &["synchronous_standby_names = nobody", "synchronous_commit = local"],
    );
    let mut source = viewing(&server, "d", users::TABLES, &view("'id'", users::SQL)).await;
    let mut earlier = follow(&mut source, &users::ORACLE, &[]).await.len();
    let _pipeline = source.spawn();
    // After this, the stream itself no longer waits to see the table's definition.
    source.each(&["UPDATE roles SET name = 'x' WHERE id = 10"]).await;
    next_roles(&source, earlier).await;
    earlier += 1;

    let mut writer = cdc_testkit::Session::to(&source.source_url).await;
    let release = async {
        source.project.logs("d_postgres.v waits: transaction").await;
        let cancel =
            "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        server.session().await.execute(cancel).await;
    };
    tokio::join!(
        writer.execute("SET synchronous_commit = on; DELETE FROM d_postgres.roles WHERE id = 20"),
        release
    );
    assert_eq!(next_roles(&source, earlier).await, "[null]");
}
