//! The snapshot of a table with no key that is always being written to.

use std::sync::atomic::{AtomicBool, Ordering};

use cdc_core::{ChangeStream, Result};
use cdc_mysql::MySqlSource;
use cdc_testkit::{
    Capture, MySql, Server, Session, TableCopy, Version,
    capture::{assert_fatal, copy_until},
    eventually, soon,
};
use futures::future::join_all;

use crate::capture::source;

const LOCKING_ROWS: &str = "SELECT id FROM information_schema.processlist \
    WHERE user = 'reader' AND info LIKE '%LOCK IN SHARE MODE'";

/// The account can only select. The session has locked the table, so that every read misses.
async fn missing(server: &MySql) -> (Capture<MySqlSource>, ChangeStream, Session) {
    let mut session = server.database("d").await;
    session
        .execute(
            "CREATE TABLE t (a int); INSERT INTO t VALUES (0);
             CREATE USER reader@'127.0.0.1'; GRANT SELECT ON d.* TO reader@'127.0.0.1';
             GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO reader@'127.0.0.1'",
        )
        .await;
    let capture = Capture::start(source(&server.url().replace("root", "reader"), "d")).await;
    let mut stream = capture.live().await;
    session.execute("LOCK TABLES t WRITE").await;
    stream.snapshot(["d.t"]).await.unwrap();
    (capture, stream, session)
}

async fn a_busy_one_is_read_without_lock_tables(version: Version) {
    let slow_commits = match version {
        Version::MariaDb => ["--binlog-commit-wait-count=9", "--binlog-commit-wait-usec=20000"],
        _ => ["--sync-binlog=1", "--binlog-group-commit-sync-delay=20000"],
    };
    let server = MySql::start_of(version, &[MySql::with_gtids(version), &slow_commits].concat());
    let (capture, mut stream, mut session) = missing(&server).await;
    let (is_busy, mut copy) = (AtomicBool::new(true), TableCopy::default());
    let writers = join_all((1..=8).map(async |writer| {
        let mut session = server.session().await;
        while is_busy.load(Ordering::Relaxed) {
            session.execute(&format!("INSERT INTO d.t VALUES ({writer});").repeat(20)).await;
        }
    }));
    let reading = async {
        server.session().await.until(LOCKING_ROWS).await;
        session.execute("UNLOCK TABLES").await;
        soon(copy_until(&mut stream, &mut copy, |copy| !copy.ends.is_empty())).await;
        is_busy.store(false, Ordering::Relaxed);
    };
    tokio::join!(reading, writers);
    stream.close().await.unwrap();
    copy.apply(&capture.batches().await);
    copy.assert_equals(&mut session, "t").await;
}
crate::on_each_version!(a_busy_one_is_read_without_lock_tables: V5_7, V8_4, MariaDb);

/// Each scan is cut short, as that of a large table is by its time limit.
#[tokio::test(flavor = "multi_thread")]
async fn one_whose_rows_cannot_be_locked_is_refused_with_the_grant() {
    let server = MySql::start(MySql::GTID);
    let (_capture, mut stream, _locking) = missing(&server).await;
    let mut session = server.session().await;
    let interrupting = eventually("it is refused", async || {
        for id in session.texts(LOCKING_ROWS).await {
            let _may_be_gone = session.try_execute(format!("KILL QUERY {id}")).await;
        }
        false
    });
    let reading = async {
        while stream.try_next().await?.is_some() {}
        Ok(())
    };
    let outcome: Result<()> = tokio::select! {
        outcome = reading => outcome,
        () = interrupting => unreachable!(),
    };
    assert_fatal(outcome.unwrap_err(), "GRANT LOCK TABLES ON `d`.*");
}
