//! The examples do what they say, on a real server.

use std::{
    io::BufRead,
    process::{Command, Stdio},
};

use cdc_testkit::{ClickHouse, Kafka, MySql, Process, Scratch, Server, eventually};

#[tokio::test]
async fn tail_prints_changes() {
    let mut session = MySql::shared().database("example_tail").await;
    let url = format!("{}/example_tail", MySql::shared().url());
    let mut tail =
        Process::spawn(Command::new(env!("CARGO_BIN_EXE_tail")).arg(url).stdout(Stdio::piped()));
    let mut lines = tail.stdout().lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "waiting for changes");
    session.execute("CREATE TABLE t (id int); INSERT INTO t VALUES (7)").await;
    assert_eq!(lines.next().unwrap(), r#"insert example_tail.t Some({"id": Int(7)})"#);
}

#[tokio::test]
async fn own_sink_logs_a_deletion_that_happened_while_it_was_stopped() {
    let (mut session, scratch) = (MySql::shared().database("example_sink").await, Scratch::new());
    session.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7)").await;
    let mut command = Command::new(env!("CARGO_BIN_EXE_own_sink"));
    command
        .arg(format!("{}/example_sink", MySql::shared().url()))
        .current_dir(scratch.path())
        .stdout(scratch.log("out"));

    let first = Process::spawn(&mut command);
    eventually("it is ready", async || scratch.read("out").contains("logging deletions")).await;
    drop(first);
    session.execute("DELETE FROM t").await;
    let _second = Process::spawn(&mut command);
    eventually("it logs the key", async || {
        scratch.read("deletions.log").ends_with(" example_sink.t {\"id\": Int(7)}\n")
    })
    .await;
}

#[tokio::test]
async fn mirror_copies_old_and_new_rows_to_clickhouse() {
    let (mut session, clickhouse) =
        (MySql::shared().database("example_mirror").await, ClickHouse::start());
    session.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7)").await;
    let mut command = Command::new(env!("CARGO_BIN_EXE_mirror"));
    let mut mirror =
        Process::spawn(command.args([&MySql::shared().url_of("example_mirror"), clickhouse.url()]));
    clickhouse.until("SELECT 1 FROM example_mirror.t FINAL WHERE id = 7").await;
    session.execute("UPDATE t SET id = 8").await;
    clickhouse.until("SELECT 1 FROM example_mirror.t FINAL HAVING groupArray(id) = [8]").await;
    mirror.signal("INT");
    assert!(mirror.wait().await.success());
}

#[tokio::test(flavor = "multi_thread")]
async fn consumer_applies_what_a_capture_wrote_to_kafka() {
    let (mysql, kafka, clickhouse) = (MySql::shared(), Kafka::start(), ClickHouse::start());
    let mut session = mysql.database("example_consumer").await;
    session.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7)").await;
    let capture = cdc_core::Pipeline::builder("capture")
        .source(cdc_mysql::MySqlSource::new(&mysql.url_of("example_consumer")).unwrap())
        .exactly_once_sink(cdc_sinks::KafkaSink::new(&kafka.url()).unwrap());
    capture.until_caught_up().spawn().join().await.unwrap();

    let mut command = Command::new(env!("CARGO_BIN_EXE_consumer"));
    let mut consumer = Process::spawn(command.args([&kafka.url(), "example_*", clickhouse.url()]));
    clickhouse.until("SELECT 1 FROM example_consumer.t FINAL WHERE id = 7").await;
    consumer.signal("INT");
    assert!(consumer.wait().await.success());
}
