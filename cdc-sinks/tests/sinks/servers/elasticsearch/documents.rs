//! What rows become.

use cdc_testkit::{
    JSONL, Mirror, MySql, OpenSearch, Postgres, SearchRelease, Server, Session, Version,
    every_type::{self, POSTGRES_TYPES},
    from_each_source,
    round_trip::{Column, create_table, insert_rows},
    search::documents,
    views::{as_text, difference},
};
use fastrand::Rng;
use serde_json::{Value, json};

use super::{follow, indexing};

async fn the_last_commit_wins_and_an_old_key_goes(server: &impl Server) {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, n int, at date); INSERT INTO t VALUES (1, 0, '2020-01-01'), (4, 0, NULL)";
    let mut source = indexing(server, "latest", setup, "").await;
    follow(&mut source, &[]).await;
    let mut late = Session::to(&source.source_url).await;
    late.execute(&format!("BEGIN; INSERT INTO {}.t VALUES (2, 0, NULL)", source.name)).await;
    let many: String = (0..300).map(|n| format!("UPDATE t SET n = {n} WHERE id = 1;")).collect();
    source.each(&[&many]).await;
    late.execute(&format!("UPDATE {}.t SET n = -1, at = NULL WHERE id = 1; COMMIT", source.name))
        .await;
    follow(&mut source, &["UPDATE t SET id = 9 WHERE id = 4"]).await;

    let all = documents(&source, OpenSearch::shared(), "t").await.unwrap();
    assert_eq!(all.keys().collect::<Vec<_>>(), ["1", "2", "9"]);
    assert_eq!(all["1"], json!({"id": "1", "n": "-1", "at": null}));
}
from_each_source!(the_last_commit_wins_and_an_old_key_goes);

/// With no snapshots, nothing but the stored documents has those columns.
async fn absent_columns_keep_their_values(server: &impl Server) {
    let mut source =
        Mirror::of(server, "absent", "CREATE TABLE t (id int PRIMARY KEY, n int, big text)").await;
    let sink = format!("[[sinks]]\ntype = 'elasticsearch'\nurl = '{}'", OpenSearch::shared().url());
    cdc_testkit::views::configure(&source, &format!("snapshot = 'never'\n{sink}"));
    source
        .each(&[source.either(
            "SET binlog_row_image = MINIMAL",
            "ALTER TABLE t ALTER big SET STORAGE EXTERNAL",
        )])
        .await;
    source.each(&["INSERT INTO t VALUES (99, 0, repeat('x', 3000))"]).await;
    source.catch_up();
    let rows: Vec<_> = (1..40).map(|id| format!("({id}, 0, repeat('{id}é\"', 1000))")).collect();
    source.each(&["UPDATE t SET n = 1"]).await;
    assert!(source.catch_up().contains("elasticsearch_row_unknown"));
    follow(&mut source, &["DELETE FROM t", &format!("INSERT INTO t VALUES {}", rows.join(","))])
        .await;
    let chain: String =
        (1..40).map(|id| format!("UPDATE t SET id = id - 1 WHERE id = {id};")).collect();
    let within_one_flush =
        "INSERT INTO t VALUES (50, 0, repeat('y', 3000)); UPDATE t SET n = 5 WHERE id = 50;
        DELETE FROM t WHERE id = 3; UPDATE t SET id = 3 WHERE id = 50; UPDATE t SET n = n + 1";
    let log = follow(&mut source, &["UPDATE t SET n = 2", &chain, within_one_flush]).await;
    assert!(!log.contains("elasticsearch_"), "{log}");
}
from_each_source!(absent_columns_keep_their_values);

/// The builds of Elasticsearch that can be had lack that type.
fn needs_unsigned_long(kind: &str) -> bool {
    let kind = kind.to_lowercase();
    ["bigint unsigned", "bit(64)", "xid8"].iter().any(|it| kind.starts_with(it))
}

/// The native format's values are compared with the server's own elsewhere.
async fn holds_every_type(mut source: Mirror, columns: &[Column], random: &mut Rng) {
    let search = OpenSearch::shared();
    super::configure(&source, &search.url(), JSONL);
    source.ignore_renames_of_objects();
    source.each(&[&create_table(columns), &insert_rows(columns, random)]).await;
    assert!(source.catch_up().contains("elasticsearch_unindexed_value"));
    fn without_bounds(value: &Value) -> Value {
        match value {
            Value::Object(fields) if fields.contains_key("lower_bound") => {
                without_bounds(&fields["elements"])
            }
            Value::Object(fields) => {
                fields.iter().map(|(name, it)| (name, without_bounds(it))).collect()
            }
            Value::Array(elements) => elements.iter().map(without_bounds).collect(),
            other => as_text(other),
        }
    }
    let lines = source.project.changes();
    let rows = lines.iter().filter(|line| line["op"] == "read");
    let expected =
        rows.map(|line| (line["key"]["id"].to_string(), without_bounds(&line["after"]))).collect();
    assert_eq!(difference(&documents(&source, search, "t").await.unwrap(), &expected), None);
    source.assert_verified();
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_mysql_is_stored() {
    let (source, random) = (
        Mirror::of(MySql::shared_of(Version::V9), "indexed_types", "DO 0").await,
        &mut Rng::with_seed(9),
    );
    let mut columns = every_type::of_mysql(Version::V9, random);
    if OpenSearch::shared().release() != SearchRelease::OpenSearch {
        columns.retain(|(kind, _)| !needs_unsigned_long(kind));
    }
    holds_every_type(source, &columns, random).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_postgres_is_stored() {
    let (source, random) = (
        Mirror::of(Postgres::shared(), "indexed_types", POSTGRES_TYPES).await,
        &mut Rng::with_seed(9),
    );
    let mut columns = cdc_testkit::views::of_postgres(random);
    if OpenSearch::shared().release() != SearchRelease::OpenSearch {
        columns.retain(|(kind, _)| !needs_unsigned_long(kind));
    }
    holds_every_type(source, &columns, random).await;
}

async fn names_and_keys_stay_text(server: &impl Server) {
    let setup = r#"CREATE TABLE "A/b,*'""`?" (x varchar(600), y varchar(9), "a.b" int, "c""/`" int, PRIMARY KEY (x, y));
        INSERT INTO "A/b,*'""`?" VALUES ('a|', 'b', 1, 2), ('a', '|b', 3, 4), (repeat('x', 600), '', 5, 6);
        CREATE TABLE u (k varchar(9) PRIMARY KEY); INSERT INTO u VALUES (''), ('"/é')"#;
    let mut source = indexing(server, "odd_names", setup, "").await;
    source.catch_up();
    source.each(&[r#"DELETE FROM "A/b,*'""`?" WHERE y = ''"#]).await;
    source.catch_up();
    let all = documents(&source, OpenSearch::shared(), "a_b__'_`_").await.unwrap();
    assert_eq!(all.keys().collect::<Vec<_>>(), [r"a\||b", r"a|\|b"]);
    assert_eq!(all[r"a\||b"], json!({"x": "a|", "y": "b", "a.b": "1", "c\"/`": "2"}));
    let all = documents(&source, OpenSearch::shared(), "u").await.unwrap();
    assert_eq!(
        all.keys().map(|id| id.chars().take(11).collect()).collect::<Vec<String>>(),
        ["\"/é", "sha256:e3b0"]
    );
}
from_each_source!(names_and_keys_stay_text);

#[tokio::test(flavor = "multi_thread")]
async fn a_table_with_no_key_is_read_again_after_a_delete() {
    let mut source = indexing(
        MySql::shared(),
        "unkeyed",
        "CREATE TABLE t (n int); INSERT INTO t VALUES (1), (1)",
        "",
    )
    .await;
    source.catch_up();
    source.each(&["INSERT INTO t VALUES (1)"]).await;
    source.catch_up();
    source.project.request_snapshot("*");
    source.catch_up();
    assert_eq!(documents(&source, OpenSearch::shared(), "t").await.unwrap().len(), 3);
    source.each(&["DELETE FROM t LIMIT 1"]).await;
    source.catch_up();
    assert_eq!(documents(&source, OpenSearch::shared(), "t").await.unwrap().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn json_that_the_server_refuses_can_go_as_text() {
    let (search, twice) = (OpenSearch::shared(), r#"{"a": 1, "a": 1e400}"#);
    let setup =
        format!("CREATE TABLE t (id int PRIMARY KEY, j json); INSERT INTO t VALUES (1, '{twice}')");
    let source = indexing(Postgres::shared(), "twice", &setup, "").await;
    source.stops_with("document \"1\" of twice_postgres.t: ");
    search.ask("DELETE /twice_postgres.t", Value::Null).await;
    super::configure(&source, &search.url(), "[[sinks.tables]]\nmatch = '*'\nmappings.j = 'text'");
    source.catch_up();
    assert_eq!(documents(&source, search, "t").await.unwrap()["1"]["j"], twice);
}
