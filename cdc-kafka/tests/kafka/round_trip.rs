//! Every type, through Kafka and back.

use cdc_testkit::{
    ClickHouse, JSONL, Kafka, Mirror, MySql, Postgres, Server, Version,
    every_type::{self, POSTGRES_TYPES},
    round_trip::{Column, create_table, insert_rows},
    topics::{capture, reader, to_clickhouse},
};
use fastrand::Rng;

/// A snapshot, and then inserts, updates and deletes.
async fn write(source: &mut Mirror, columns: &[Column], random: &mut Rng) {
    source.ignore_renames_of_objects();
    source.each(&[&create_table(columns)]).await;
    source.session.execute(&insert_rows(columns, random)).await;
    source.catch_up();
    source.each(&["UPDATE t SET id = id + 1000", "DELETE FROM t WHERE id > 1140"]).await;
    source.session.execute(&insert_rows(columns, random)).await;
    source.catch_up();
}

/// The file that the reader writes is the one that the capture wrote itself, to the byte.
async fn native_is_exact(server: &impl Server, setup: &str, columns: &[Column], random: &mut Rng) {
    let mut source = capture(server, "exact", setup, &Kafka::shared().url(), JSONL).await;
    write(&mut source, columns, random).await;
    source.each(&["ALTER TABLE t ADD extra int DEFAULT 5", "TRUNCATE t", "DROP TABLE t"]).await;
    source.catch_up();
    let reader = reader(&source.name, &format!("topics = '{}.t'", source.name));
    reader.catch_up();
    let [direct, read] = [&source.project, &reader].map(|it| it.folder.read("changes.jsonl"));
    assert!(direct.lines().count() > 400 && direct.contains("json_text"));
    for (direct, read) in direct.lines().zip(read.lines()) {
        let same = direct.chars().zip(read.chars()).take_while(|(a, b)| a == b).count();
        let around =
            |line: &str| line.chars().skip(same.saturating_sub(80)).take(160).collect::<String>();
        assert_eq!(around(read), around(direct));
    }
    assert_eq!(direct.len(), read.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn native_messages_lose_nothing_of_mysql() {
    let random = &mut Rng::with_seed(7);
    let columns = every_type::of_mysql(Version::V9, random);
    native_is_exact(MySql::shared_of(Version::V9), "DO 0", &columns, random).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn native_messages_lose_nothing_of_postgres() {
    let random = &mut Rng::with_seed(7);
    let columns = every_type::of_postgres(Postgres::usual(), random);
    native_is_exact(Postgres::shared(), POSTGRES_TYPES, &columns, random).await;
}

/// The source's own answer is the oracle. It expects a vector as an array, and a bit as a number.
async fn mirrors_mysql(name: &str, format: &str, writing: &str, is_held: fn(&str) -> bool) {
    let (kafka, clickhouse, random) =
        (Kafka::shared().url(), ClickHouse::shared(), &mut Rng::with_seed(7));
    let mut columns = every_type::of_mysql(Version::V9, random);
    columns.retain(|(type_text, _)| is_held(&type_text.to_lowercase()));
    let settings = format!("partitions = 3\n{format}\n{writing}");
    let mut source = capture(MySql::shared_of(Version::V9), name, "DO 0", &kafka, &settings).await;
    write(&mut source, &columns, random).await;
    to_clickhouse(&source.name, &kafka, format, clickhouse.url(), "unfit_values = 'null'")
        .catch_up();
    assert_eq!(source.difference(clickhouse).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn canal_messages_mirror_every_type_of_mysql() {
    let format = "format = 'canal'\ntime_zone = 'Asia/Kolkata'";
    mirrors_mysql("via_canal", format, "partition_hash = '$db.t:$pk$'", |it| {
        !it.starts_with("vector")
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn so_do_debeziums() {
    let writing = "include_schemas = true\nbigint_unsigned_handling_mode = 'precise'";
    mirrors_mysql("via_debezium", "format = 'debezium'", writing, |it| it != "bit(1)").await;
}
