//! Existing rows.

use cdc_core::SnapshotMode;
use cdc_postgres::PostgresSource;
use cdc_testkit::{
    Capture, Postgres, Server, Session, TableCopy,
    capture::{assert_each_once, assert_found, copy_until, next_lines, until_put_off},
};

use crate::capture::{capture_of, source};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, a text); \
    INSERT INTO t SELECT n, 'row ' || n FROM generate_series(1, 1000) n";

async fn loading(
    server: &Postgres,
    database: &str,
    setup: &str,
) -> (Capture<PostgresSource>, Session) {
    let mut session = server.database(database).await;
    session.execute(setup).await;
    (Capture::with_snapshots(database, source(server, database)), session)
}

async fn copied(capture: &Capture<PostgresSource>) -> TableCopy {
    let mut copy = TableCopy::default();
    copy.apply(&capture.batches().await);
    copy
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_waits_for_a_commit_that_is_logged_and_does_not_show() {
    let server = Postgres::start(
        Postgres::usual(),
        &["synchronous_standby_names = nobody", "synchronous_commit = local"],
    );
    let (capture, mut session) = capture_of(
        &server,
        "d",
        "CREATE TABLE t (id int PRIMARY KEY, a int); INSERT INTO t VALUES (1, 0)",
    )
    .await;
    let mut stream = capture.live().await;
    // After these, the run no longer looks for the table's definition or its writers.
    session.execute("UPDATE t SET a = 0").await;
    assert_eq!(next_lines(&mut stream, 1).await, ["update t [Int(1), Int(0)]"]);
    stream.snapshot(["d.t"]).await.unwrap();
    assert_eq!(next_lines(&mut stream, 1).await, ["read t [Int(1), Int(0)]"]);
    let reading = async {
        assert_eq!(next_lines(&mut stream, 1).await, ["update t [Int(1), Int(1)]"]);
        stream.snapshot(["d.t"]).await.unwrap();
        until_put_off(&mut stream).await;
        // The next run does not know that the update was delivered.
        stream.close().await.unwrap();
        let mut stream = capture.live().await;
        until_put_off(&mut stream).await;
        let release =
            "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
        server.session().await.execute(release).await;
        assert_eq!(next_lines(&mut stream, 1).await, ["read t [Int(1), Int(1)]"]);
    };
    tokio::join!(session.execute("SET synchronous_commit = on; UPDATE t SET a = 1"), reading);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_rewritten_under_a_waiting_read_is_not_taken_for_empty() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let (capture, mut session) = capture_of(&server, "d", TABLE).await;
    let (mut stream, mut copy) = (capture.live().await, TableCopy::default());
    for round in 1..=2 {
        if round == 2 {
            session.execute("BEGIN; LOCK TABLE t").await;
        }
        stream.snapshot(["d.t"]).await.unwrap();
        if round == 2 {
            server.session().await.until("SELECT FROM pg_locks WHERE NOT granted").await;
            session.execute("ALTER TABLE t ALTER a TYPE text USING a || '!'; COMMIT").await;
        }
        copy_until(&mut stream, &mut copy, |copy| copy.ends.len() == round).await;
        copy.assert_equals(&mut session, "t").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_written_before_a_table_was_published_and_committed_after_are_read() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let (mut capture, mut session) = loading(&server, "d", TABLE).await;
    let whole = capture.source.clone();
    capture.source = whole.clone().exclude_tables(["d.t"]);
    let mut copy = copied(&capture).await;
    session.execute("BEGIN; INSERT INTO t VALUES (0, 'unpublished')").await;
    capture.source = whole;
    let mut stream = capture.live().await;
    until_put_off(&mut stream).await;
    session.execute("COMMIT").await;
    copy_until(&mut stream, &mut copy, |copy| !copy.ends.is_empty()).await;
    copy.assert_equals(&mut session, "t").await;
}

#[tokio::test]
async fn ddl_in_the_middle_of_a_snapshot_leaves_a_right_copy() {
    let cases = [
        ("ALTER TABLE t ADD b int NOT NULL DEFAULT 7", "t"),
        ("ALTER TABLE t DROP id", "t"),
        ("ALTER TABLE t RENAME TO u", "u"),
        ("TRUNCATE t; INSERT INTO t VALUES (1, 'again')", "t"),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id)", "t"),
        ("ALTER TABLE t ALTER a TYPE text COLLATE \"und-x-icu\"", "t"),
        ("ALTER TABLE t RENAME TO u; CREATE TABLE t (a text PRIMARY KEY)", "u"),
    ];
    let setup = "CREATE TABLE t (id int, a text COLLATE \"C\" PRIMARY KEY); \
        INSERT INTO t SELECT n, CASE n % 2 WHEN 0 THEN 'a' ELSE 'B' END || n FROM generate_series(1, 1000) n";
    // Some builds of the server have no ICU.
    let icu = "SELECT FROM pg_collation WHERE collname = 'und-x-icu'";
    let has_icu = !Postgres::shared().session().await.rows(icu).await.is_empty();
    let cases = cases.into_iter().filter(|(ddl, _)| has_icu || !ddl.contains("icu"));
    for (index, (ddl, table)) in cases.enumerate() {
        let (capture, mut session) =
            loading(Postgres::shared(), &format!("midway{index}"), setup).await;
        let slow = capture.builder().snapshot_rows_per_second(100);
        let (mut stream, mut copy) = (slow.stream().await.unwrap(), TableCopy::default());
        copy_until(&mut stream, &mut copy, |copy| copy.reads > 0).await;
        stream.close().await.unwrap();
        session.execute(ddl).await;
        copy.apply(&capture.batches().await);
        copy.assert_equals(&mut session, table).await;
        capture.builder().remove().await.unwrap();
    }
}

#[tokio::test]
async fn rows_that_ddl_rewrites_are_read_again() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, a text, b int) PARTITION BY RANGE (id); \
        CREATE TABLE p0 PARTITION OF t FOR VALUES FROM (0) TO (100); CREATE TABLE p1 PARTITION OF t FOR VALUES FROM (100) TO (200); \
        CREATE TABLE p2 PARTITION OF t DEFAULT; INSERT INTO t SELECT n, n, n FROM generate_series(1, 1000) n";
    let (capture, mut session) = loading(Postgres::shared(), "rewritten_read", setup).await;
    let mut copy = copied(&capture).await;
    for ddl in [
        "DROP TABLE p0",
        "TRUNCATE p1",
        "ALTER TABLE t ALTER a TYPE text USING a || '!'",
        // The server announces the very same columns.
        "ALTER TABLE t DROP b, ADD b int DEFAULT 5; UPDATE t SET a = 'new' WHERE id = 500",
        "ALTER TABLE t ADD c int DEFAULT random() * 100",
    ] {
        session.execute(ddl).await;
        let ends = copy.ends.len();
        copy.apply(&capture.batches().await);
        assert_eq!(copy.ends[ends..], ["t"], "{ddl}");
        copy.assert_equals(&mut session, "t").await;
    }
}

#[tokio::test]
async fn updates_that_were_not_published_are_made_good_once_they_can_be() {
    let setup = "CREATE TABLE t (id int NOT NULL, a int); INSERT INTO t VALUES (1, 1), (2, 2)";
    let (capture, mut session) = loading(Postgres::shared(), "late_key", setup).await;
    let mut copy = copied(&capture).await;
    session.execute("UPDATE t SET a = 3; ALTER TABLE t ADD PRIMARY KEY (id)").await;
    copy.apply(&capture.batches().await);
    copy.assert_equals(&mut session, "t").await;
}

#[tokio::test]
async fn a_role_that_only_reads_gets_what_its_publication_sends_and_no_hidden_row_passes() {
    let server = Postgres::start(Postgres::NEWEST, &[]);
    let setup = format!(
        "{TABLE}; ALTER TABLE t ADD secret text; CREATE TABLE heir () INHERITS (t); INSERT INTO heir VALUES (2, 'heir');
         CREATE PUBLICATION p FOR TABLE ONLY t (id, a) WHERE (id % 2 = 0); CREATE ROLE reader LOGIN REPLICATION;
         GRANT USAGE ON SCHEMA d TO reader; ALTER ROLE reader SET default_transaction_read_only = on"
    );
    let (mut capture, mut session) = loading(&server, "d", &setup).await;
    let url = server.url_of("d").replace("postgres@", "reader@");
    capture.source = PostgresSource::new(&url).unwrap().tables(["d.t"]).publication("p");
    let unreadable = "error: a snapshot cannot read every row of d.t\n  fix: ";
    assert_found(
        &capture.builder().check().await.unwrap(),
        &[&format!("{unreadable}GRANT SELECT")],
    );
    session.execute("GRANT SELECT ON t TO reader; ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (id < 5)").await;
    assert_found(
        &capture.builder().check().await.unwrap(),
        &[&format!("{unreadable}ALTER ROLE reader BYPASSRLS")],
    );
    assert_eq!(capture.stops_with("row-level security").await, [""; 0]);

    session.execute("ALTER ROLE reader BYPASSRLS").await;
    copied(&capture).await.assert_has(&mut session, "t", "ONLY t WHERE id % 2 = 0").await;
}

#[tokio::test]
async fn generated_columns_are_as_in_the_log() {
    for (major, more) in
        [(Postgres::OLDEST, ""), (Postgres::NEWEST, ", v int GENERATED ALWAYS AS (id + 2) VIRTUAL")]
    {
        let server = Postgres::start(major, &[]);
        let setup = format!(
            "CREATE TABLE t (id int PRIMARY KEY, s int GENERATED ALWAYS AS (id + 1) STORED{more})"
        );
        let (logging, mut session) = capture_of(&server, "d", &setup).await;
        session.execute("INSERT INTO t VALUES (10)").await;
        let read = Capture::with_snapshots("reading", logging.source.clone()).lines().await;
        assert_eq!(read, [logging.lines().await[0].replace("insert", "read")]);
    }
}

#[tokio::test]
async fn awkward_keys_give_every_row_once() {
    let keys = [
        ("k bigint PRIMARY KEY", "(-2::numeric) ^ (id % 60) * 3 + id / 60"),
        ("k uuid PRIMARY KEY", "md5(a)::uuid"),
        ("k bytea PRIMARY KEY", "sha256(a::bytea)"),
        ("k citext PRIMARY KEY", "CASE id % 2 WHEN 0 THEN 'a' ELSE 'B' END || id"),
        ("k citext, PRIMARY KEY (k, id)", "(ARRAY['a', 'B', 'b', 'c'])[id % 4 + 1]"),
        ("k mild, PRIMARY KEY (k, id)", "(ARRAY['sad', 'ok', 'glad'])[id % 3 + 1]::mood"),
        // It is no key, since `SET k = k + 1` logs 1→2 before 2→3.
        ("k int PRIMARY KEY DEFERRABLE", "id"),
    ];
    let setup = format!(
        "{TABLE}; CREATE EXTENSION citext; CREATE TYPE mood AS ENUM ('sad', 'ok', 'glad'); CREATE DOMAIN mild AS mood"
    );
    let (capture, mut session) = loading(Postgres::shared(), "awkward", &setup).await;
    for (index, (key, value)) in keys.iter().enumerate() {
        let table = format!("\"k '\"\"{index}\"");
        let or_skip = if key.contains("DEFERRABLE") { "" } else { "ON CONFLICT DO NOTHING" };
        session.execute(&format!("CREATE TABLE {table} (id int, {key}); INSERT INTO {table} SELECT id, {value} FROM t {or_skip}")).await;
    }
    let batches = capture.batches().await;
    for index in 0..keys.len() {
        let ids = session.texts(&format!("SELECT id FROM \"k '\"\"{index}\"")).await;
        assert_each_once(&batches, &format!("awkward.k '\"{index}"), ids);
    }
}

#[tokio::test]
async fn a_lost_slot_is_recovered_from_only_when_that_is_asked() {
    let losses = [
        "SELECT pg_drop_replication_slot('cdc_d')",
        "SELECT pg_replication_slot_advance('cdc_d', pg_current_wal_flush_lsn())",
        "DROP PUBLICATION cdc_d",
    ];
    let server = Postgres::start(Postgres::usual(), &[]);
    let (mut capture, mut session) = loading(&server, "d", TABLE).await;
    let mut copy = copied(&capture).await;
    for (round, loss) in losses.into_iter().enumerate() {
        session
            .execute(&format!(
                "DELETE FROM t WHERE id % 4 = {round}; ALTER TABLE t ADD b{round} int DEFAULT 4"
            ))
            .await;
        session.until("SELECT FROM pg_replication_slots WHERE NOT active").await;
        session.execute(loss).await;
        capture.mode = SnapshotMode::Initial;
        capture.stops_with("snapshot = \"when_needed\"").await;
        capture.mode = SnapshotMode::WhenNeeded;
        assert_found(&capture.builder().check().await.unwrap(), &["warning: "]);
        copy.apply(&capture.batches().await);
        copy.assert_equals(&mut session, "t").await;
    }
    session.execute("DELETE FROM t WHERE id = 3").await;
    assert_eq!(capture.lines().await.len(), 1);
}

#[tokio::test]
async fn recovery_drops_no_table_that_is_only_excluded_and_replaces_no_slot_of_the_users() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let setup = format!("{TABLE}; CREATE TABLE u AS TABLE t; CREATE PUBLICATION p FOR TABLE t");
    let (mut own, mut session) = loading(&server, "d", &setup).await;
    let create = "SELECT pg_create_logical_replication_slot('given', 'pgoutput')";
    session.execute(create).await;
    let mut given =
        Capture::with_snapshots("given", own.source.clone().publication("p").slot("given"));
    let mut copy = copied(&own).await;
    copied(&given).await.assert_equals(&mut session, "t").await;
    session.until("SELECT FROM pg_replication_slots HAVING NOT bool_or(active)").await;
    session
        .each(&["SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots", create])
        .await;

    (own.mode, given.mode) = (SnapshotMode::WhenNeeded, SnapshotMode::WhenNeeded);
    assert_eq!(given.stops_with("is not this pipeline's to replace").await, [""; 0]);
    own.source = own.source.clone().exclude_tables(["d.u"]);
    copy.apply(&own.batches().await);
    assert_eq!(copy.tables(), ["t", "u"]);
}

#[tokio::test]
async fn a_row_that_enters_a_row_filter_is_read_for_its_toast_value() {
    let server = Postgres::start(Postgres::NEWEST, &[]);
    let setup = "CREATE TABLE t (id int PRIMARY KEY, a text); ALTER TABLE t ALTER a SET STORAGE EXTERNAL; \
        INSERT INTO t VALUES (1, repeat('x', 9000)); CREATE PUBLICATION p FOR TABLE t WHERE (id > 100)";
    let (mut capture, mut session) = loading(&server, "d", setup).await;
    capture.source = capture.source.clone().publication("p");
    let mut copy = copied(&capture).await;
    session.execute("UPDATE t SET id = 200").await;
    copy.apply(&capture.batches().await);
    copy.assert_equals(&mut session, "t").await;
}

#[tokio::test]
async fn a_name_that_a_table_had_only_for_a_while_does_not_hold_its_snapshot_up() {
    let (capture, mut session) = loading(Postgres::shared(), "renamed_back", TABLE).await;
    let mut copy = copied(&capture).await;
    session
        .each(&["ALTER TABLE t RENAME TO u", "UPDATE u SET a = 'new'", "ALTER TABLE u RENAME TO t"])
        .await;
    capture.request_snapshot().await;
    copy.apply(&capture.batches().await);
    assert_eq!(copy.tables(), ["t"]);
    copy.assert_equals(&mut session, "t").await;
}

#[tokio::test]
async fn more_moved_rows_than_a_checkpoint_holds_are_made_good_by_reading_the_table() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, a text); ALTER TABLE t ALTER a SET STORAGE EXTERNAL; \
        INSERT INTO t SELECT n, repeat(n || 'x', 1500) FROM generate_series(1, 1100) n";
    let (mut capture, mut session) = loading(Postgres::shared(), "many_moves", setup).await;
    capture.memory = 1 << 20;
    let mut copy = copied(&capture).await;
    session.execute("UPDATE t SET id = -id").await;
    copy.apply(&capture.batches().await);
    assert_eq!(copy.ends, ["t", "t"]);
    copy.assert_equals(&mut session, "t").await;
}
