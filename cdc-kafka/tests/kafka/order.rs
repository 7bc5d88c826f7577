//! Rows that could reach a mirror out of order.

use cdc_testkit::{
    ClickHouse, Kafka, Postgres, eventually,
    topics::{capture, following, to_clickhouse},
};

use super::scale_out::QUICK_GROUP;

#[tokio::test(flavor = "multi_thread")]
async fn an_update_does_not_overtake_its_row_after_partitions_are_added() {
    let (kafka, clickhouse) = (Kafka::shared(), ClickHouse::shared());
    let setup = "CREATE TABLE t (id int PRIMARY KEY, n int, big text); \
        ALTER TABLE t ALTER big SET STORAGE EXTERNAL; \
        INSERT INTO t SELECT id, 0, repeat('x', 3000) FROM generate_series(1, 200) AS id";
    let settings = "partitions = 2\nformat = 'debezium'\ninclude_schemas = true";
    let mut source = capture(Postgres::shared(), "spread", setup, &kafka.url(), settings).await;
    source.catch_up();
    kafka.grow(&format!("{}.t", source.name), 3).await;
    source.each(&["UPDATE t SET n = 1"]).await;
    source.catch_up();
    let sink = "flush_interval = '50ms'";
    to_clickhouse(&source.name, &kafka.url(), "format = 'debezium'", clickhouse.url(), sink)
        .catch_up();
    assert_eq!(source.difference(clickhouse).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn canals_changes_of_key_with_partial_rows_leave_no_old_row() {
    let (kafka, clickhouse) = (Kafka::shared(), ClickHouse::shared());
    let table = "CREATE TABLE placed (id int PRIMARY KEY, n int NOT NULL, m int)";
    let settings = "format = 'canal'\npartitions = 2\npartition_hash = '$db.placed:$pk$'";
    let mut source = following("displaced", table, settings).await;
    // Each row changes partitions, and another takes its old key.
    source
        .each(&[
            "SET binlog_row_image = MINIMAL",
            "INSERT INTO placed VALUES (1, 1, 1), (2, 2, 2), (5, 5, 5), (6, 6, 6)",
            "UPDATE placed SET id = 4 WHERE id = 1",
            "UPDATE placed SET id = 3 WHERE id = 2",
            "UPDATE placed SET id = 8 WHERE id = 5",
            "UPDATE placed SET id = 7 WHERE id = 6",
            "INSERT INTO placed VALUES (5, 51, 0), (6, 61, 0)",
        ])
        .await;
    source.catch_up();
    // It is read a message at a time, and each is inserted alone.
    let sink = format!("flush_interval = '1ms'\n{}", cdc_testkit::mix::OVERRIDES);
    to_clickhouse(&source.name, &kafka.url(), "format = 'canal'", clickhouse.url(), &sink)
        .catch_up();
    assert_eq!(source.difference(clickhouse).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumer_that_was_frozen_across_a_truncate_writes_no_earlier_row() {
    let (kafka, clickhouse) = (Kafka::shared(), ClickHouse::shared());
    let mut source = following("frozen", "CREATE TABLE t (id int PRIMARY KEY)", "").await;
    source.each(&["INSERT INTO t VALUES (1)"]).await;
    source.catch_up();
    let name = source.name.clone();
    let consumer =
        |sink: &str| to_clickhouse(&name, &kafka.url(), QUICK_GROUP, clickhouse.url(), sink);
    // The file shows that it has the row, which it keeps from ClickHouse until it stops.
    let sleeper = consumer(&format!("flush_interval = '1h'\n{}", cdc_testkit::JSONL));
    let mut process = sleeper.start();
    eventually("it has the row", async || sleeper.folder.read("changes.jsonl").contains("insert"))
        .await;
    process.signal("STOP");

    source.each(&["TRUNCATE t", "INSERT INTO t VALUES (2)"]).await;
    source.catch_up();
    consumer("flush_interval = '50ms'").catch_up();
    process.signal("TERM");
    process.signal("CONT");
    process.wait().await;
    assert_eq!(source.difference(clickhouse).await, None);
}
