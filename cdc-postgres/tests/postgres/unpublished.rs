//! Changes that the server does not publish, and only counts.

use std::time::Duration;

use cdc_core::{Pipeline, sink_fn};
use cdc_testkit::{Capture, Postgres, Server, Session, capture::assert_fatal, soon};

use crate::{capture::source, mirrored::Mirrored};

const TABLES: &str = "CREATE TABLE keyless (n int); CREATE UNLOGGED TABLE unlogged (n int PRIMARY KEY); \
    CREATE TABLE parted (n int) PARTITION BY LIST (n); CREATE TABLE p PARTITION OF parted (PRIMARY KEY (n)) DEFAULT";

fn on_each(statement: &str) -> String {
    ["keyless", "unlogged", "parted"].map(|table| statement.replace('@', table)).join("; ")
}

async fn a_table_with_no_identity_or_no_log_converges(major: u32) {
    let server = Postgres::start(major, &[]);
    let mut mirrored = Mirrored::new(&server, "polled", TABLES).await;
    let mut stream = mirrored.capture.live().await;
    for statement in [
        "INSERT INTO @ VALUES (1), (2), (3)",
        "UPDATE @ SET n = 4 WHERE n = 1",
        "DELETE FROM @ WHERE n = 2",
    ] {
        mirrored.session.execute(&on_each(statement)).await;
        mirrored.converge(&mut stream).await;
    }
}
cdc_testkit::on_each_postgres!(a_table_with_no_identity_or_no_log_converges);

#[tokio::test]
async fn catching_up_waits_for_the_counts_and_reads_only_what_changed() {
    let mut server = Postgres::start(Postgres::NEWEST, &[]);
    let mut mirrored = Mirrored::new(&server, "counted", TABLES).await;
    // The session stays open, and reports the second of these only after ten seconds.
    let statements = [&on_each("INSERT INTO @ VALUES (1), (2)"), "UPDATE keyless SET n = 3"];
    assert_eq!(mirrored.reads_after(&statements).await, 4);

    // A crash empties an unlogged table, and the counts too.
    server.restart(false).await;
    mirrored.session = server.session().await;
    let batches = mirrored.capture.batches().await;
    batches.iter().for_each(|batch| mirrored.copy.apply(batch));
    assert_eq!(
        mirrored.copy.difference(&mut Session::to(&server.url_of("counted")).await).await,
        None
    );
}

#[tokio::test]
async fn with_snapshots_off_it_is_refused_unless_it_is_declared_insert_only() {
    let server = Postgres::shared();
    let mut session = server.database("refused").await;
    session.execute("CREATE TABLE t (n int); INSERT INTO t VALUES (1)").await;
    let mut capture = Capture::with_snapshots("refused", source(server, "refused"));
    capture.mode = cdc_core::SnapshotMode::Never;
    capture.stops_with("ALTER TABLE refused.t REPLICA IDENTITY FULL; or exclude refused.t, or list it in insert_only_tables").await;
    capture.source = capture.source.clone().insert_only_tables(["refused.t"]);
    capture.batches().await;
    session.execute("INSERT INTO t VALUES (2)").await;
    assert_eq!(capture.lines().await, ["insert t [Int(2)]"]);

    // One with no checkpoint goes on until a change is missed.
    let fleeting =
        Pipeline::builder("fleeting").source(source(server, "refused")).retry_for(Duration::ZERO);
    let fleeting = fleeting.sink(sink_fn(|_| async { Ok(()) })).spawn();
    fleeting.ready().await.unwrap();
    session.execute("DELETE FROM t").await;
    drop(session);
    assert_fatal(soon(fleeting.join()).await.unwrap_err(), "has had changes that the log lacks");
}

#[tokio::test]
async fn changes_that_nothing_counts_are_refused() {
    let server = Postgres::start(Postgres::usual(), &["track_counts = off"]);
    let mut session = server.database("uncounted").await;
    session.execute("CREATE TABLE t (n int)").await;
    let capture = Capture::with_snapshots("uncounted", source(&server, "uncounted"));
    capture.stops_with("track_counts is off").await;
    session
        .execute(
            "DROP TABLE t; CREATE FOREIGN DATA WRAPPER none; CREATE SERVER far FOREIGN DATA WRAPPER none; \
             CREATE TABLE t (n int) PARTITION BY LIST (n); CREATE FOREIGN TABLE p PARTITION OF t DEFAULT SERVER far",
        )
        .await;
    capture.stops_with("uncounted.p is a foreign table").await;
}
