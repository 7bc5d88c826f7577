//! No build of ClickHouse that a test can get will replicate. So one node stands behind a front that
//! notes each statement, refuses what replicas would, and takes out what only they can do.

use std::{
    io::Read,
    sync::{Arc, Mutex},
};

use axum::{
    Router,
    body::Bytes,
    http::{StatusCode, Uri},
};
use cdc_testkit::{ClickHouse, Gate, Mirror, MySql};
use tokio::{net::TcpListener, task::JoinSet};

const TABLES: &str = "CREATE TABLE t (id int PRIMARY KEY, \"it's\\\" int); INSERT INTO t VALUES (1, 1); \
    CREATE TABLE bag (n int); INSERT INTO bag VALUES (1), (1)";
const CHANGES: [&str; 5] = [
    "ALTER TABLE t ADD n int DEFAULT 5; DELETE FROM bag LIMIT 1",
    "ALTER TABLE t RENAME COLUMN n TO m; INSERT INTO t VALUES (2, 2, 2)",
    "ALTER TABLE t MODIFY m bigint; TRUNCATE bag",
    "ALTER TABLE t MODIFY id bigint; ALTER TABLE t DROP m",
    "RENAME TABLE t TO u; DROP TABLE bag",
];

/// Each statement, and the settings that it came with.
type Noted = Arc<Mutex<Vec<(String, String)>>>;

/// Its databases have this engine, and `family` goes before that of its tables. Every fifth insert
/// finds an earlier one's quorum unmet.
async fn front(
    engine: &'static str,
    family: &'static str,
    shards: u8,
) -> (String, Noted, JoinSet<()>) {
    let noted = Noted::default();
    let notes = noted.clone();
    let handle = async move |uri: Uri, compressed: Bytes| {
        let mut body = Vec::new();
        lz4_flex::frame::FrameDecoder::new(&compressed[..]).read_to_end(&mut body).unwrap();
        let (sql, data) = body.split_at(body.iter().position(|it| *it == b'\n').unwrap());
        let (sql, settings) = (str::from_utf8(sql).unwrap(), uri.query().unwrap());
        let count = {
            let mut notes = notes.lock().unwrap();
            notes.push((sql.into(), settings.into()));
            notes.iter().filter(|it| it.0.starts_with("INSERT")).count()
        };
        let refusal = |code| {
            (StatusCode::INTERNAL_SERVER_ERROR, [("X-ClickHouse-Exception-Code", code)], Vec::new())
        };
        if sql.starts_with("INSERT") && count % 5 == 1 {
            return refusal("286");
        }
        // The server's own parser has the last word on what is taken out.
        if sql.contains(" ON CLUSTER ") {
            ClickHouse::shared().lines(&format!("EXPLAIN AST {sql}")).await;
        }
        let local = sql
            .replace(" ON CLUSTER `main`", "")
            .replace("= ReplicatedReplacing", "= Replacing")
            .replace(" engine_full, total_rows", &format!(" '{family}' || engine_full, total_rows"))
            .replace("SELECT engine FROM", &format!("SELECT '{engine}' FROM"))
            .replace(
                "system.clusters",
                &format!("(SELECT 'main' AS cluster, number AS shard_num FROM numbers({shards}))"),
            );
        match ClickHouse::shared().send(settings, [local.as_bytes(), data].concat()).await {
            Ok(answer) => (StatusCode::OK, [("X-ClickHouse-Query-Id", "1")], answer),
            Err(error) if error.starts_with("Code: 216.") => refusal("216"),
            Err(error) => panic!("{error}\nin: {sql}"),
        }
    };
    let (listener, mut task) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), JoinSet::new());
    let url = format!("http://default@{}", listener.local_addr().unwrap());
    task.spawn(async { axum::serve(listener, Router::new().fallback(handle)).await.unwrap() });
    (url, noted, task)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_statement_reaches_every_replica() {
    for (engine, keys) in
        [("Atomic", "cluster = 'main'"), ("Replicated", ""), ("Shared", "cluster = 'main'")]
    {
        let mut source = Mirror::of(MySql::shared(), &format!("replicas_{engine}"), TABLES).await;
        let (url, noted, _front) = front(engine, "Replicated", 1).await;
        source.configure_for(&url, &format!("{keys}\ntimeout = '4s'\nview_suffix = '_live'"));
        source.catch_up();
        for change in CHANGES {
            source.each(&[change]).await;
            let log = source.catch_up();
            assert_eq!(log.contains("snapshot"), change.contains("MODIFY id"), "{change}: {log}");
            source.assert_verified();
        }
        let noted = noted.lock().unwrap();
        let creations = noted.iter().filter(|it| it.0.starts_with("CREATE DATABASE")).count();
        assert_eq!(creations > 1, engine == "Atomic", "a replica may lack the database");
        for start in [
            "CREATE TABLE",
            "CREATE OR REPLACE VIEW",
            "RENAME",
            "EXCHANGE",
            "DROP TABLE",
            "DROP VIEW",
        ] {
            let sent: Vec<_> = noted.iter().filter(|it| it.0.starts_with(start)).collect();
            let is_right = |(sql, _): &&(String, _)| {
                sql.contains(" ON CLUSTER `main`") == (engine == "Atomic")
            };
            assert!(!sent.is_empty() && sent.iter().all(is_right), "{start}: {sent:#?}");
        }
        for (sql, settings) in noted.iter() {
            assert!(
                !sql.starts_with("CREATE TABLE") || sql.contains("ENGINE = ReplicatedReplacing"),
                "{sql}"
            );
            assert!(!sql.contains("MODIFY COMMENT"), "it reaches one replica: {sql}");
            let wanted = "insert_quorum=auto insert_quorum_parallel=0 select_sequential_consistency=1 alter_sync=2 mutations_sync=2";
            assert!(
                wanted.split(' ').all(|it| settings.split('&').any(|own| own == it)),
                "{settings}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_whose_record_is_in_its_comment_goes_on_among_replicas() {
    let mut source = Mirror::of(MySql::shared(), "converted", TABLES).await;
    source.catch_up();
    let (url, noted, _front) = front("Replicated", "Replicated", 1).await;
    source.configure_for(&format!("{url}/?insert_quorum=2"), "");
    for change in &CHANGES[..2] {
        source.follows(&[change]).await;
    }
    let noted = noted.lock().unwrap();
    assert!(
        noted
            .iter()
            .all(|(sql, settings)| !sql.contains("COMMENT") && !settings.contains("quorum=auto"))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_from_before_the_replicas_is_paused_until_it_is_dropped() {
    let mut source = Mirror::of(MySql::shared(), "unreplicated", TABLES).await;
    source.catch_up();
    source.each(&["INSERT INTO t VALUES (2, 2)"]).await;
    let (url, _, _front) = front("Atomic", "", 1).await;
    source.configure_for(&url, "cluster = 'main'");
    source.stops_with("is not replicated");
    source.query("DROP TABLE $db.t").await;
    let (url, _, _front) = front("Atomic", "Replicated", 1).await;
    source.configure_for(&url, "cluster = 'main'\ntimeout = '4s'");
    source.check().await;
}

/// No lock of one replica holds on another.
#[tokio::test(flavor = "multi_thread")]
async fn an_insert_that_a_killed_process_left_on_another_replica_does_not_outlive_a_truncate() {
    let mut source = Mirror::of(MySql::shared(), "late_insert", TABLES).await;
    source.catch_up();
    source.each(&["INSERT INTO t VALUES (2, 2)"]).await;
    let mut gate = Gate::to(ClickHouse::shared()).await;
    source.configure_for(gate.url(), "");
    let killed = source.spawn();
    let late = loop {
        match gate.next().await {
            held if held.statement.starts_with("INSERT") => break held,
            held => held.pass(),
        }
    };
    drop(killed);
    source.each(&["TRUNCATE t"]).await;
    let (url, noted, _front) = front("Replicated", "Replicated", 1).await;
    source.configure_for(&url, "timeout = '8s'");
    let mut running = source.project.spawn(&mut source.project.catch_up_command());
    source.project.logs("waits for any insert").await;
    late.run_unanswered().await;
    assert!(running.wait().await.success());
    assert_eq!(source.query("SELECT count() FROM $db.t FINAL").await, ["0"]);
    for (sql, settings) in noted.lock().unwrap().iter() {
        assert_eq!(settings.contains("max_execution_time=8"), sql.starts_with("INSERT"), "{sql}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_must_be_known_and_have_one_shard() {
    let source = Mirror::of(MySql::shared(), "sharded", TABLES).await;
    let (url, _, _front) = front("Atomic", "", 2).await;
    for (name, problem) in
        [("main", "the cluster main has 2 shards"), ("mian", "knows no cluster mian")]
    {
        source.configure_for(&url, &format!("cluster = '{name}'"));
        source.stops_with(problem);
    }
}

/// A spool and Kafka replay a change with its version, so an insert can equal an earlier one whose rows
/// have gone since. One node can be told to drop such an insert, as a replicated table does unasked.
#[tokio::test(flavor = "multi_thread")]
async fn an_insert_that_equals_an_earlier_one_is_not_dropped() {
    let mut source = Mirror::of(MySql::shared(), "repeated", TABLES).await;
    let (url, noted, _front) = front("Atomic", "", 1).await;
    source.configure_for(&url, "");
    source.check().await;
    let inserts: Vec<_> =
        noted.lock().unwrap().iter().filter(|it| it.0.starts_with("INSERT")).cloned().collect();
    source.query("CREATE TABLE $db.twice (n Int8) ENGINE = MergeTree ORDER BY n SETTINGS non_replicated_deduplication_window = 100").await;
    let insert = format!("INSERT INTO {}.twice VALUES (1)", source.name);
    for settings in ["", ""].into_iter().chain(inserts.iter().map(|it| &*it.1)) {
        ClickHouse::shared().send(settings, insert.clone().into()).await.unwrap();
    }
    assert_eq!(
        source.query("SELECT count() FROM $db.twice").await,
        [(1 + inserts.len()).to_string()]
    );
    assert!(inserts.len() > 1);
}
