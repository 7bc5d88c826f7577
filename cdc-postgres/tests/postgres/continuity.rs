//! A resumed pipeline either has every change since its checkpoint, or stops.

use std::time::Duration;

use cdc_core::Pipeline;
use cdc_postgres::PostgresSource;
use cdc_testkit::{
    Capture, Postgres, Proxy, Server, Session,
    capture::{assert_fatal, assert_found, next_lines},
    soon,
};
use futures::TryStreamExt;

use crate::capture::{capture_of, source};

const TABLE: &str = "CREATE TABLE t (n int PRIMARY KEY)";

#[tokio::test]
async fn a_slot_or_publication_that_was_tampered_with_stops_it_until_it_is_removed() {
    let (drop, create) = (
        "SELECT pg_drop_replication_slot('cdc_@')",
        "SELECT pg_create_logical_replication_slot('cdc_@', 'pgoutput')",
    );
    let cases: [(&[&str], _); 6] = [
        (&[drop], "slot cdc_@ is gone"),
        (&[drop, create], "past the checkpoint"),
        (
            &["SELECT pg_replication_slot_advance('cdc_@', pg_current_wal_lsn())"],
            "past the checkpoint",
        ),
        (&["DROP PUBLICATION cdc_@"], "or its twin is gone"),
        (&["ALTER PUBLICATION cdc_@$updates SET (publish = 'update')"], "were altered"),
        (
            &[
                "DROP PUBLICATION cdc_@",
                "INSERT INTO t VALUES (9)",
                "CREATE PUBLICATION cdc_@ FOR TABLE t WITH (publish = 'insert, truncate', publish_via_partition_root)",
            ],
            "publication \"cdc_@\"",
        ),
    ];
    for (case, (statements, expected)) in cases.into_iter().enumerate() {
        let name = format!("tampered_{case}");
        let (capture, mut session) = capture_of(Postgres::shared(), &name, TABLE).await;
        session.execute("INSERT INTO t VALUES (1)").await;
        for statement in statements {
            session.execute(&statement.replace('@', &name)).await;
        }
        let expected = expected.replace('@', &name);
        let delivered = capture.stops_with(&expected).await;
        // Only reading the log shows that a publication was missing for a while.
        let before_the_gap = ["insert t [Int(1)]"];
        assert_eq!(delivered, before_the_gap[..usize::from(case == 5)]);
        let findings = capture.builder().check().await.unwrap();
        assert_eq!(
            findings.iter().any(|it| it.is_error() && it.problem().contains(&expected)),
            case < 5
        );

        capture.builder().remove().await.unwrap();
        assert_eq!(capture.lines().await, [""; 0]);
        session.execute("INSERT INTO t VALUES (2)").await;
        assert_eq!(capture.lines().await, ["insert t [Int(2)]"]);
    }
}

#[tokio::test]
async fn an_invalidated_slot_stops_it() {
    let server = Postgres::start(Postgres::usual(), &["max_slot_wal_keep_size = 0"]);
    let (capture, mut session) = capture_of(&server, "lost", TABLE).await;
    session
        .each(&[
            "INSERT INTO t VALUES (1)",
            "SELECT pg_switch_wal()",
            "INSERT INTO t VALUES (2)",
            "CHECKPOINT",
        ])
        .await;
    assert_eq!(capture.stops_with("invalidated slot cdc_lost").await, [""; 0]);
}

#[tokio::test]
async fn another_server_or_another_databases_slot_stops_it() {
    let [ours, theirs] =
        [Postgres::OLDEST, Postgres::NEWEST].map(|major| Postgres::start(major, &[]));
    let (mut capture, _) = capture_of(&ours, "shop", TABLE).await;
    capture_of(&theirs, "shop", TABLE).await;
    capture.source = source(&theirs, "shop");
    capture.stops_with("from another server").await;

    let mut session = ours.database("other").await;
    let namesake = || {
        Pipeline::builder("shop")
            .source(source(&ours, "other"))
            .offsets(cdc_core::MemoryOffsetStore::new())
    };
    assert_fatal(namesake().stream().await.err().unwrap(), "does not read this database");
    namesake().remove().await.unwrap();
    assert_eq!(session.texts("SELECT slot_name FROM pg_replication_slots").await, ["cdc_shop"]);
}

/// A primary, and a standby that has the pipeline's slot. The source lists the standby first.
async fn pair() -> (Postgres, Postgres, Capture<PostgresSource>, Session) {
    let primary = Postgres::start(Postgres::NEWEST, &[]);
    let (mut capture, mut session) = capture_of(&primary, "shop", TABLE).await;
    let standby = primary.standby(&["hot_standby_feedback = on", "sync_replication_slots = on"]);
    let mut replica = standby.session().await;
    // A slot can be copied only once it has moved past what the standby lacks.
    cdc_testkit::eventually("the standby has the slot", async || {
        session.execute("SELECT pg_current_xact_id(), pg_log_standby_snapshot()").await;
        capture.batches().await;
        replica.execute("SELECT pg_reload_conf()").await;
        !replica
            .rows("SELECT FROM pg_replication_slots WHERE synced AND NOT temporary")
            .await
            .is_empty()
    })
    .await;
    let url = format!("postgres://postgres@{},{}/shop", standby.address(), primary.address());
    capture.source = PostgresSource::new(&url).unwrap();
    (primary, standby, capture, session)
}

#[tokio::test]
async fn it_follows_its_slot_to_a_promoted_standby() {
    let (mut primary, standby, capture, mut session) = pair().await;
    session.execute("INSERT INTO t VALUES (1)").await;
    assert_eq!(capture.lines().await, ["insert t [Int(1)]"]);
    session.execute("INSERT INTO t VALUES (2)").await;
    let mut promoted = Session::to(&standby.url_of("shop")).await;
    promoted.until("SELECT FROM t WHERE n = 2").await;
    primary.stop(false).await;
    promoted.each(&["SELECT pg_promote()", "INSERT INTO t VALUES (3)"]).await;

    assert_eq!(capture.lines().await, ["insert t [Int(2)]", "insert t [Int(3)]"]);
    promoted.execute("INSERT INTO t VALUES (4)").await;
    assert_eq!(capture.lines().await, ["insert t [Int(4)]"]);
}

#[tokio::test]
async fn a_standby_that_was_promoted_behind_the_checkpoint_stops_it() {
    let (primary, standby, mut capture, mut session) = pair().await;
    let mut promoted = Session::to(&standby.url_of("shop")).await;
    promoted.each(&["SELECT pg_promote()", "INSERT INTO t SELECT generate_series(10, 5000)"]).await;
    session.execute("INSERT INTO t VALUES (1)").await;
    capture.source = source(&primary, "shop");
    assert_eq!(capture.lines().await, ["insert t [Int(1)]"]);

    capture.source = source(&standby, "shop");
    capture.stops_with("does not reach the checkpoint").await;
    assert_found(
        &capture.builder().check().await.unwrap(),
        &["error: the server's log does not reach"],
    );
}

#[tokio::test]
async fn an_ephemeral_pipeline_that_loses_its_slot_says_so() {
    let server = Postgres::shared();
    let mut session = server.database("fleeting").await;
    session.execute(TABLE).await;
    let proxy = Proxy::to(server.address()).await;
    let source = PostgresSource::new(&proxy.url_for(&server.url_of("fleeting"))).unwrap();
    let pipeline = Pipeline::builder("tail").source(source).retry_for(Duration::from_secs(60));
    let mut stream = pipeline.stream().await.unwrap();
    session.execute("INSERT INTO t VALUES (1)").await;
    assert_eq!(next_lines(&mut stream, 1).await, ["insert t [Int(1)]"]);
    proxy.cut();
    assert_fatal(soon(stream.try_collect::<Vec<_>>()).await.unwrap_err(), "temporary slot ended");
}
