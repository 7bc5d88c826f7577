//! A resumed pipeline either has every change since its checkpoint, or stops.

use std::time::Duration;

use cdc_core::{ErrorKind, Pipeline, SnapshotMode};
use cdc_postgres::PostgresSource;
use cdc_testkit::{
    Capture, Postgres, Proxy, Server, Session,
    capture::{assert_fatal, assert_found, next_lines},
    soon,
};
use futures::TryStreamExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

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
        (&["DROP PUBLICATION cdc_@"], "or its `$updates` publication is gone"),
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
async fn it_waits_for_a_synchronized_standby_and_keeps_its_slot() {
    let mut server = Postgres::start(Postgres::NEWEST, &[]);
    let (mut capture, mut session) = capture_of(&server, "shop", TABLE).await;
    let read_timeout = Duration::from_secs(2);
    capture.source = source(&server, "shop").read_timeout(read_timeout);
    capture.mode = SnapshotMode::WhenNeeded;
    capture.batches().await;
    let waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'WaitForStandbyConfirmation'";
    session
        .each(&[
            "SELECT pg_create_physical_replication_slot('standby', true)",
            "ALTER SYSTEM SET synchronized_standby_slots = 'standby'",
            "SELECT pg_reload_conf()",
        ])
        .await;
    session.until("SELECT WHERE current_setting('synchronized_standby_slots') <> ''").await;
    session.execute("INSERT INTO t VALUES (1)").await;

    let mut stream = capture.live().await;
    let twice_the_timeout = format!("{waiting} AND now() - query_start > '{:?}'", 2 * read_timeout);
    session.until(&twice_the_timeout).await;
    assert_eq!(stream.status().retries(), 0);

    // The warning becomes an error at a shutdown, and has another SQLSTATE for a missing slot.
    let reset = "ALTER SYSTEM RESET synchronized_standby_slots";
    let restarts = async {
        for next in ["SELECT pg_drop_replication_slot('standby')", reset] {
            server.restart(true).await;
            session = Session::to(&server.url_of("shop")).await;
            session.until(waiting).await;
            session.execute(next).await;
        }
    };
    tokio::select! {
        lines = next_lines(&mut stream, 1) => panic!("it did not wait: {lines:?}"),
        () = restarts => session.execute("SELECT pg_reload_conf()").await,
    }
    assert_eq!(next_lines(&mut stream, 1).await, ["insert t [Int(1)]"]);
    assert!(!stream.status().warnings().contains_key("log_lost"));
}

/// Relays connections to `server`, and answers `START_REPLICATION` with an error of these fields.
async fn refuse_replication(listener: &TcpListener, server: &str, fields: &str) {
    let body = fields.replace('|', "\0") + "\0\0";
    let error = [&b"E"[..], &(body.len() as u32 + 4).to_be_bytes(), body.as_bytes()].concat();
    let mut connections = JoinSet::<std::io::Result<()>>::new();
    while let Ok((client, _)) = listener.accept().await {
        let (mut client, error) = (client, error.clone());
        let mut server = TcpStream::connect(server).await.unwrap();
        connections.spawn(async move {
            let (mut request, mut answer) = (Vec::new(), Vec::new());
            while tokio::select! {
                length = client.read_buf(&mut request) => length? > 0,
                length = server.read_buf(&mut answer) => length? > 0,
            } {
                match String::from_utf8_lossy(&request).contains("START_REPLICATION") {
                    true => answer.extend(&error),
                    false => server.write_all(&request).await?,
                }
                request.clear();
                client.write_all(&std::mem::take(&mut answer)).await?;
            }
            Ok(())
        });
    }
}

#[tokio::test]
async fn a_refusal_is_retried_if_it_can_pass_and_is_never_taken_for_a_lost_log() {
    let passing = [
        "C55000|MWAL-Sender im Stoppmodus|Rexec_replication_command",
        "C55000|MSlot wird gerade synchronisiert|RCreateDecodingContext",
        "C40001|MKonflikt mit der Wiederherstellung|RProcessRecoveryConflictInterrupt",
        "C55000|Mreplication slots cannot be used on RO (Read Only) node",
        "CXX000|MInternal error encountered during logical decoding: 131",
        "CXX000|Mcould not read from reorderbuffer spill file: Bad address",
        "C58P01|Mcould not open file|RSnapBuildSerialize",
        "CXX000|Mserver closed the connection unexpectedly|RNeonWALPageRead",
        "CXX000|MCouldn't connect to compute node",
    ];
    let lasting = [
        "C55000|Mlogical decoding requires wal_level|RCheckLogicalDecodingRequirements",
        "C53400|Mall replication slots are in use|RReplicationSlotCreate",
        "C42704|Mtype does not exist|RtypenameType",
        "CXX000|Minvalid memory alloc request size 1073741824|Rpalloc",
        "CXX000|MInternal error encountered during logical decoding of aborted sub-transaction\
         |Hincrease logical_decoding_work_mem",
        "CXX000|MYour account or project has exceeded the compute time quota.",
        "CXX000|MControl plane request failed: endpoint is disabled",
    ];
    let server = Postgres::shared();
    let (mut capture, mut session) = capture_of(server, "refusals", TABLE).await;
    capture.mode = SnapshotMode::WhenNeeded;
    capture.batches().await;
    session.execute("INSERT INTO t VALUES (1)").await;

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let relay = listener.local_addr().unwrap().to_string();
    let url = server.url_of("refusals").replace(server.address(), &relay) + "?sslmode=disable";
    capture.source = PostgresSource::new(&url).unwrap().tables(["refusals.*"]);
    for (cases, kind) in [(&passing[..], ErrorKind::Transient), (&lasting, ErrorKind::Fatal)] {
        for fields in cases {
            let error = tokio::select! {
                (_, outcome) = capture.run(true) => outcome.expect_err(fields),
                () = refuse_replication(&listener, server.address(), fields) => panic!("no relay"),
            };
            assert!(error.kind() == kind && error.to_string().contains(&fields[1..6]), "{error}");
        }
    }
    capture.source = source(server, "refusals");
    assert_eq!(capture.lines().await, ["insert t [Int(1)]"]);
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
