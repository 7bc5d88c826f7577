//! What the source does to its server, and what it leaves there.

use std::time::Duration;

use cdc_core::{MemoryOffsetStore, Pipeline, sink_fn};
use cdc_postgres::PostgresSource;
use cdc_testkit::{
    Capture, Postgres, Proxy, Server,
    capture::{assert_fatal, assert_found, check, next_lines},
    eventually, soon,
};

use crate::capture::{capture_of, source};

const TABLE: &str = "CREATE TABLE t (n int PRIMARY KEY, pad text)";
const LEFT_BEHIND: &str = "SELECT pubname FROM pg_publication UNION ALL \
    SELECT slot_name FROM pg_replication_slots WHERE database = current_database() ORDER BY 1";

async fn the_slot_advances_while_only_other_tables_and_databases_are_busy(major: u32) {
    let server = Postgres::start(major, &[]);
    let (capture, mut session) = capture_of(&server, "idle", TABLE).await;
    let pipeline = capture.builder().sink(sink_fn(|_| async { Ok(()) })).spawn();
    for busy in [&mut session, &mut server.session().await] {
        busy.execute("CREATE TABLE public.busy AS SELECT generate_series(1, 20000)").await;
        let lsn = busy.text("SELECT pg_current_wal_lsn()").await;
        eventually("the server can free its log", async || {
            let freed = format!("SELECT FROM pg_replication_slots WHERE restart_lsn >= '{lsn}'");
            busy.execute("CHECKPOINT").await;
            !busy.rows(&freed).await.is_empty()
        })
        .await;
    }
    assert_eq!(pipeline.status().changes(), 0);
}
cdc_testkit::on_each_postgres!(the_slot_advances_while_only_other_tables_and_databases_are_busy);

#[tokio::test]
async fn a_run_that_ends_has_confirmed_its_checkpoint_and_no_more() {
    let (capture, mut session) = capture_of(Postgres::shared(), "confirms", TABLE).await;
    let slot = "SELECT confirmed_flush_lsn || ' in slot ' || slot_name FROM pg_replication_slots \
        WHERE database = current_database() AND NOT active";
    session.execute("INSERT INTO t VALUES (1)").await;
    for commit in [false, true] {
        let batches = capture.run(commit).await.0;
        assert_eq!(batches.iter().flat_map(|batch| batch.changes()).count(), 1);
        assert_eq!(session.text(slot).await, capture.position().await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_whose_connection_is_lost_lets_go_of_its_table() {
    let server = Postgres::shared();
    // The server is left waiting for the next statement, or for room to send the rest of the rows.
    for (database, marker) in [("lost_idle", "is_partitioned"), ("lost_sending", "padding")] {
        let mut session = server.database(database).await;
        let fill = "INSERT INTO t SELECT n, repeat('padding', 5000) FROM generate_series(1, 900) n";
        session.each(&[TABLE, fill]).await;
        let proxy = Proxy::to(server.address()).await;
        proxy.freeze_at(marker).await;
        let source = PostgresSource::new(&proxy.url_for(&server.url_of(database))).unwrap();
        let capture =
            Capture::with_snapshots(database, source.read_timeout(Duration::from_secs(2)));
        let _pipeline = capture.builder().sink(sink_fn(|_| async { Ok(()) })).spawn();
        eventually("the read is cut off", async || proxy.has_found_marker()).await;
        soon(session.execute("ALTER TABLE t ADD later int")).await;
    }
}

#[tokio::test]
async fn a_stalled_sink_keeps_its_connection_and_shows_the_retained_log() {
    let mut server = Postgres::start(Postgres::usual(), &[]);
    let (mut capture, mut session) = capture_of(&server, "stall", TABLE).await;
    capture.source = capture.source.clone().read_timeout(Duration::from_secs(2));
    let mut stream = capture.builder().memory_budget(1 << 16).stream().await.unwrap();
    let fill = "INSERT INTO t SELECT n, repeat('x', 1000) FROM generate_series(1, 20000) n";
    session.execute(fill).await;

    // Twice the session's `wal_sender_timeout`.
    let now = session.text("SELECT now()").await;
    session
        .until(&format!(
            "SELECT FROM pg_stat_replication WHERE reply_time > '{now}'::timestamptz + '4s'"
        ))
        .await;
    let retained = "SELECT pg_current_wal_insert_lsn() - restart_lsn FROM pg_replication_slots";
    let retained: u64 = session.text(retained).await.parse().unwrap();
    assert!((20_000_000..=retained).contains(&stream.status().retained_log_bytes().unwrap()));
    assert_eq!(next_lines(&mut stream, 20_000).await.len(), 20_000);
    assert_eq!(stream.status().retries(), 0);

    // A server that shuts down waits for its readers to confirm, which a stalled one cannot.
    session.each(&["TRUNCATE t", fill]).await;
    server.restart(true).await;
}

async fn publishing_never_makes_a_write_fail(major: u32) {
    let server = Postgres::start(major, &[]);
    let generated = "(n int, twice int GENERATED ALWAYS AS (2 * n)";
    let mut setup = format!(
        "CREATE TABLE keyless (n int); CREATE TABLE deferred (n int PRIMARY KEY DEFERRABLE); \
             CREATE TABLE nothing (n int PRIMARY KEY); ALTER TABLE nothing REPLICA IDENTITY NOTHING; \
             CREATE TABLE parent (n int PRIMARY KEY); CREATE TABLE public.child () INHERITS (parent); \
             CREATE TABLE stored {generated} STORED PRIMARY KEY); CREATE UNLOGGED TABLE unlogged (n int); \
             CREATE TABLE parted (n int) PARTITION BY LIST (n); ALTER TABLE parted REPLICA IDENTITY FULL; \
             CREATE TABLE one PARTITION OF parted FOR VALUES IN (1); ALTER TABLE one REPLICA IDENTITY FULL;"
    );
    let mut tables =
        vec!["keyless", "deferred", "nothing", "public.child", "stored", "unlogged", "parted"];
    if major >= 18 {
        setup += &format!(
            "CREATE TABLE unstored {generated} VIRTUAL); ALTER TABLE unstored REPLICA IDENTITY FULL"
        );
        tables.push("unstored");
    }
    let (capture, mut session) = capture_of(&server, "writes", &setup).await;
    session.execute("CREATE TABLE two PARTITION OF parted DEFAULT").await;
    for table in tables {
        let sql = format!(
            "INSERT INTO {table} VALUES (1), (2); UPDATE {table} SET n = n; DELETE FROM {table}"
        );
        session.execute(&sql).await;
    }
    let found = capture.lines().await;
    let of = |table: &str| -> Vec<_> { found.iter().filter(|line| line.contains(table)).collect() };
    assert_eq!(of("keyless"), ["insert keyless [Int(1)]", "insert keyless [Int(2)]"]);
    assert_eq!(of("parted")[2..], ["update parted [Int(1)] [Int(1)]", "delete parted [Int(1)]"]);
}
cdc_testkit::on_each_postgres!(publishing_never_makes_a_write_fail);

#[tokio::test]
async fn a_table_that_loses_or_gains_its_identity_is_moved_and_reported() {
    let (capture, mut session) = capture_of(Postgres::shared(), "identity", TABLE).await;
    let mut stream = capture.live().await;
    let published = "SELECT FROM pg_publication_tables WHERE pubname = 'cdc_identity$updates'";
    session.execute("ALTER TABLE t DROP CONSTRAINT t_pkey").await;
    session.until(&format!("SELECT WHERE NOT EXISTS ({published})")).await;
    session.execute("INSERT INTO t VALUES (1); UPDATE t SET n = 2").await;
    assert_eq!(next_lines(&mut stream, 2).await, ["alter t []", "insert t [Int(1), Null]"]);

    session.execute("ALTER TABLE t REPLICA IDENTITY FULL").await;
    session.until(published).await;
    session.execute("DELETE FROM t").await;
    // The delete can come before the survey that shows the change.
    let mut delivered = next_lines(&mut stream, 2).await;
    delivered.sort();
    assert_eq!(delivered, ["alter t [] unlogged", "delete t [Int(2), Null]"]);
    let expected = [("postgres_rows_missed", 1), ("postgres_rows_rewritten", 1)]
        .map(|(name, count)| (name.into(), count))
        .into();
    eventually("all are counted", async || *stream.status().warnings() == expected).await;
}

#[tokio::test]
async fn a_new_or_recreated_table_is_captured_and_what_it_missed_is_reported() {
    let (mut capture, mut session) = capture_of(Postgres::shared(), "newcomers", TABLE).await;
    let mut stream = capture.live().await;
    session.execute("CREATE TABLE u (n int PRIMARY KEY); CREATE TABLE public.other (n int)").await;
    assert_eq!(next_lines(&mut stream, 1).await, ["create u unlogged"]);
    session.execute("INSERT INTO u VALUES (1)").await;
    assert_eq!(next_lines(&mut stream, 1).await, ["insert u [Int(1)]"]);
    assert!(stream.status().warnings().is_empty());
    stream.close().await.unwrap();

    session.execute("INSERT INTO t VALUES (1); DROP TABLE t; CREATE TABLE t (a text PRIMARY KEY); INSERT INTO t VALUES ('missed')").await;
    // A table that only the filter has lost is not dropped.
    capture.source = capture.source.clone().exclude_tables(["*.u"]);
    let mut stream = capture.live().await;
    session.execute("INSERT INTO u VALUES (2); INSERT INTO t VALUES ('a')").await;
    let expected =
        ["insert t [Int(1), Null]", "drop t", "create t unlogged", r#"insert t [Text("a")]"#];
    assert_eq!(next_lines(&mut stream, 4).await, expected);
    assert_eq!(*stream.status().warnings(), [("postgres_rows_missed".into(), 1)].into());
    assert_eq!(session.texts("SELECT DISTINCT tablename FROM pg_publication_tables").await, ["t"]);
}

#[tokio::test]
async fn a_locked_table_does_not_hold_up_the_source() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let setup = "CREATE TABLE t (n int PRIMARY KEY DEFAULT 5) PARTITION BY LIST (n); \
        CREATE TABLE p PARTITION OF t DEFAULT";
    let (capture, mut session) = capture_of(&server, "locks", setup).await;
    session.each(&["INSERT INTO t VALUES (1)", "BEGIN; LOCK t"]).await;
    assert_eq!(capture.lines().await, ["insert t [Int(1)]"]);
}

#[tokio::test]
async fn a_first_run_that_waits_for_one_table_holds_no_lock_on_the_others() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let mut session = server.database("waits").await;
    session.each(&[TABLE, "CREATE TABLE u (LIKE t INCLUDING ALL)", "BEGIN; LOCK u"]).await;
    let release = async {
        let is_waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'relation' \
            AND query NOT LIKE '%waits.t;%' AND application_name = 'cdc'";
        server.session().await.until(is_waiting).await;
        session.execute("LOCK t NOWAIT; COMMIT").await;
    };
    let (capture, ()) = tokio::join!(Capture::named("waits", source(&server, "waits")), release);
    session.each(&["INSERT INTO t VALUES (1)", "INSERT INTO u VALUES (2)"]).await;
    assert_eq!(capture.lines().await, ["insert t [Int(1), Null]", "insert u [Int(2), Null]"]);
}

#[tokio::test]
async fn an_ephemeral_pipeline_leaves_nothing_behind() {
    let mut server = Postgres::start(Postgres::usual(), &[]);
    let mut session = server.database("fleeting").await;
    session.execute(TABLE).await;
    let tail = source(&server, "fleeting");
    let start = async || Pipeline::builder("tail").source(tail.clone()).stream().await.unwrap();
    let (mut first, second) = (start().await, start().await);
    assert_eq!(session.texts("SELECT temporary FROM pg_replication_slots").await, ["t", "t"]);

    drop(second);
    session.until(&format!("SELECT FROM ({LEFT_BEHIND}) it HAVING count(*) = 3")).await;
    session.execute("INSERT INTO t VALUES (1)").await;
    assert_eq!(next_lines(&mut first, 1).await, ["insert t [Int(1), Null]"]);
    let inserted = session.text("SELECT xmin FROM t").await;
    let holds_up_vacuum =
        format!("SELECT FROM pg_stat_activity WHERE age(backend_xmin) >= age('{inserted}'::xid)");
    session.until(&format!("SELECT WHERE NOT EXISTS ({holds_up_vacuum})")).await;

    // A crash of the server leaves the publications, for the next such pipeline to drop.
    server.restart(false).await;
    drop(first);
    let mut session = cdc_testkit::Session::to(&server.url_of("fleeting")).await;
    start().await.close().await.unwrap();
    session.until(&format!("SELECT FROM ({LEFT_BEHIND}) it HAVING count(*) = 0")).await;
}

#[tokio::test]
async fn remove_takes_what_a_stopped_pipeline_created() {
    let (capture, mut session) = capture_of(Postgres::shared(), "removal", TABLE).await;
    let stream = capture.live().await;
    assert_fatal(capture.builder().remove().await.unwrap_err(), "running");
    // As from a machine that does not share the offset store.
    let elsewhere = Pipeline::builder("removal").source(capture.source.clone()).remove();
    assert!(elsewhere.await.unwrap_err().to_string().contains("stop the pipeline first"));
    assert_eq!(
        session.texts(LEFT_BEHIND).await,
        ["cdc_removal", "cdc_removal", "cdc_removal$updates"]
    );

    soon(stream.close()).await.unwrap();
    for _ in 0..2 {
        capture.builder().remove().await.unwrap();
        assert_eq!(session.texts(LEFT_BEHIND).await, [""; 0]);
    }
}

#[tokio::test]
async fn an_existing_slot_and_publication_need_no_privilege_but_replication() {
    let server = Postgres::start(Postgres::NEWEST, &[]);
    let mut session = server.database("given").await;
    session
        .each(&[
            "CREATE TABLE t (n int PRIMARY KEY, secret text, shown text); CREATE TABLE skipped (n int); \
             CREATE ROLE reader LOGIN REPLICATION; CREATE PUBLICATION \"Theirs\" FOR TABLE t (n, shown) WHERE (n > 0), skipped",
            "SELECT pg_create_logical_replication_slot('theirs', 'pgoutput')",
        ])
        .await;
    let source =
        PostgresSource::new(&format!("postgres://reader@{}/given", server.address())).unwrap();
    let capture =
        Capture::start(source.tables(["given.t"]).slot("theirs").publication("Theirs")).await;
    session
        .each(&[
            "INSERT INTO t VALUES (0, 'a', 'b'), (1, 'a', 'b'); INSERT INTO skipped VALUES (1)",
            "ALTER TABLE t RENAME shown TO public; ALTER TABLE t ADD hidden int; INSERT INTO t VALUES (2)",
        ])
        .await;
    assert_eq!(
        capture.lines().await,
        [
            r#"insert t [Int(1), Text("b")]"#,
            r#"alter t [RenameColumn("shown", "public")]"#,
            "insert t [Int(2), Null]"
        ]
    );

    session.execute("INSERT INTO t VALUES (3)").await;
    capture.builder().remove().await.unwrap();
    assert_eq!(session.texts(LEFT_BEHIND).await, ["Theirs", "theirs"]);
    assert_eq!(capture.lines().await, ["create t unlogged", "insert t [Int(3), Null]"]);
}

#[tokio::test]
async fn a_first_start_outwaits_a_long_transaction() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let mut writer = server.database("patient").await;
    writer.each(&[TABLE, "BEGIN; INSERT INTO t VALUES (1)"]).await;
    let start = Capture::start(source(&server, "patient").read_timeout(Duration::from_secs(1)));
    let commit = async {
        server
            .session()
            .await
            .until("SELECT FROM pg_stat_activity WHERE query LIKE 'SELECT pg_blocking_pids%'")
            .await;
        writer.execute("COMMIT").await;
    };
    let (capture, ()) = tokio::join!(start, commit);
    writer.execute("INSERT INTO t VALUES (2)").await;
    assert_eq!(capture.lines().await, ["insert t [Int(2), Null]"]);
}

#[tokio::test]
async fn a_namesake_with_another_filter_cannot_unpublish_a_running_pipelines_table() {
    let (capture, mut session) = capture_of(Postgres::shared(), "namesake", TABLE).await;
    let mut stream = capture.live().await;
    let namesake =
        Pipeline::builder("namesake").source(capture.source.clone().tables(["namesake.other"]));
    let namesake = namesake.offsets(MemoryOffsetStore::new()).retry_for(Duration::ZERO);
    assert!(namesake.stream().await.err().unwrap().to_string().contains("another connection"));
    session.execute("INSERT INTO t VALUES (1)").await;
    assert_eq!(next_lines(&mut stream, 1).await, ["insert t [Int(1), Null]"]);
}

#[tokio::test]
async fn a_table_is_taken_out_whoever_owns_it_and_a_partition_needs_the_roots_key() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let mut session = server.database("owners").await;
    session
        .execute(&format!(
            "CREATE ROLE reader LOGIN REPLICATION; GRANT ALL ON DATABASE owners TO reader; \
             GRANT ALL ON SCHEMA owners TO reader; SET ROLE reader; {TABLE}; \
             CREATE TABLE parted (id int PRIMARY KEY, u int NOT NULL) PARTITION BY LIST (id); \
             CREATE TABLE p PARTITION OF parted (UNIQUE (u)) DEFAULT; \
             ALTER TABLE p REPLICA IDENTITY USING INDEX p_u_key; RESET ROLE"
        ))
        .await;
    let source = PostgresSource::new(&format!("postgres://reader@{}/owners", server.address()));
    let source = source.unwrap();
    assert_found(
        &check(source.clone()).await.unwrap(),
        &["warning: owners.p has no replica identity"],
    );
    let capture = Capture::start(source.insert_only_tables(["*"])).await;
    session.execute("ALTER TABLE t OWNER TO postgres, DROP CONSTRAINT t_pkey").await;
    capture.batches().await;
    session
        .execute("UPDATE t SET n = 1; INSERT INTO parted VALUES (1, 1); DELETE FROM parted")
        .await;
    assert_eq!(capture.lines().await, ["insert parted [Int(1), Int(1)]"]);
}

#[tokio::test]
async fn a_sink_that_stalls_after_catching_up_does_not_hold_up_a_shutdown() {
    let mut server = Postgres::start(Postgres::usual(), &[]);
    let (mut capture, mut session) = capture_of(&server, "drains", TABLE).await;
    session.execute("INSERT INTO t VALUES (1)").await;
    capture.source = capture.source.clone().read_timeout(Duration::from_secs(2));
    let pipeline = capture.builder().sink(sink_fn(|batch| async move {
        if batch.change_count() > 0 {
            std::future::pending::<()>().await;
        }
        Ok(())
    }));
    let pipeline = pipeline.until_caught_up().spawn();
    eventually("the row is read", async || pipeline.status().changes() == 1).await;
    server.restart(true).await;
}

#[tokio::test]
async fn it_stops_rather_than_become_a_synchronous_standby() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let (capture, mut session) = capture_of(&server, "syncs", TABLE).await;
    let pipeline = capture.builder().sink(sink_fn(|_| async { Ok(()) })).spawn();
    pipeline.ready().await.unwrap();
    session
        .each(&["ALTER SYSTEM SET synchronous_standby_names = '*'", "SELECT pg_reload_conf()"])
        .await;
    assert_fatal(soon(pipeline.join()).await.unwrap_err(), "commits could wait");
}
