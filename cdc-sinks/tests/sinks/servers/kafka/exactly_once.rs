//! The checkpoint in the sink's own transactions.

use std::{collections::HashSet, time::Duration};

use cdc_testkit::{
    Folded, Kafka, MySql, Postgres, Project, Server, Workload, eventually, topics::following,
};

async fn each_change_is_seen_once(server: &impl Server, name: &str) {
    let (kafka, mut random) = (Kafka::shared(), fastrand::Rng::with_seed(1));
    let mut workload = Workload::create(server, name).await;
    let sink = format!(
        "[[sinks]]\ntype = 'kafka'\nurl = '{}'\nexactly_once = true\ntopic = '{name}'\npartitions = 3",
        kafka.url()
    );
    let project = Project::new(&server.url_of(name), name, &sink);
    project
        .folder
        .write("cdc.toml", project.folder.read("cdc.toml").replace("'peer'", &format!("'{name}'")));
    project.catch_up();
    workload.start(1);
    for _ in 0..15 {
        let mut process = project.start();
        if random.u8(..5) > 0 {
            project.logs("following the log").await;
            workload.commits(random.u64(..40)).await;
        }
        tokio::time::sleep(Duration::from_millis(random.u64(..250))).await;
        assert!(process.exited().is_none(), "{}", project.folder.read("log"));
    }
    let tables = workload.finish().await;
    project.catch_up();

    let mut messages = kafka.read(name);
    let ids: HashSet<_> = messages.iter().map(|message| &message.headers["cdc.id"]).collect();
    assert_eq!(ids.len(), messages.len());
    assert!(
        kafka.read_as(name, "read_uncommitted").len() > messages.len(),
        "no kill cut a transaction short"
    );
    messages.sort_by_key(|message| message.headers["cdc.version"].clone());
    let lines: String =
        messages.into_iter().flat_map(|message| Some(message.value? + "\n")).collect();
    let folded = Folded::from_lines(&lines);
    assert!(folded.tables == tables && folded.changes > 500 && folded.repeats == 0);
    assert!(!project.folder.join("state").exists());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`cargo test-all` runs it"]
async fn across_kills_each_change_of_mysql_is_seen_once() {
    each_change_is_seen_once(MySql::shared(), "once_mysql").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn across_kills_each_change_of_postgres_is_seen_once() {
    let server = Postgres::start(Postgres::usual(), &["deadlock_timeout = 20ms"]);
    each_change_is_seen_once(&server, "once_postgres").await;
}

fn ops(topic: &str) -> Vec<String> {
    let messages = Kafka::shared().read(topic);
    let op = |json: serde_json::Value| {
        Some(format!("{} {}", json["op"].as_str()?, json.get("key")?["id"]))
    };
    messages.iter().filter_map(|message| op(message.json())).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deposed_producer_is_fenced_and_stops() {
    let mut source =
        following("fenced", "CREATE TABLE t (id int PRIMARY KEY)", "exactly_once = true").await;
    let mut old = source.spawn();
    source.each(&["INSERT INTO t VALUES (1)"]).await;
    eventually("the first row is in", async || ops("fenced_mysql.t") == ["insert 1"]).await;
    old.signal("STOP");
    source.each(&["INSERT INTO t VALUES (2)"]).await;
    source.catch_up();
    old.signal("CONT");
    assert!(!old.wait().await.success());
    assert!(source.project.folder.read("log").contains("this process is fenced"));
    source.each(&["INSERT INTO t VALUES (3)"]).await;
    source.catch_up();
    assert_eq!(ops("fenced_mysql.t"), ["insert 1", "insert 2", "insert 3"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn it_stores_requests_and_large_schemas_and_can_be_removed() {
    let columns: Vec<_> =
        (0..900).map(|index| format!("column_with_a_long_name_{index} int")).collect();
    let wide = ["a", "b", "c"].map(|name| format!("CREATE TABLE {name} ({})", columns.join(",")));
    let tables = format!(
        "{}; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)",
        wide.join(";")
    );
    let mut source = following("stored", &tables, "exactly_once = true").await;
    source.catch_up();
    let records = Kafka::shared().read("cdc-checkpoints-stored_mysql");
    assert!(records.iter().any(|record| record.key.as_deref() == Some("schemas 1")));

    source.project.request_snapshot("stored_mysql.t");
    source.catch_up();
    source.each(&["DROP TABLE a, b, c"]).await;
    source.catch_up();
    assert_eq!(ops("stored_mysql.t"), ["insert 1", "read 1"]);

    source.project.remove();
    source.each(&["INSERT INTO t VALUES (2)"]).await;
    source.catch_up();
    assert_eq!(ops("stored_mysql.t"), ["insert 1", "read 1", "read 1", "read 2"]);
}
