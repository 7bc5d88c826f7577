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
    let mut lines = source.project.changes();
    for (index, _) in columns.iter().enumerate().filter(|(_, (kind, _))| {
        kind.to_lowercase().starts_with("set(") && !kind.ends_with("binary")
    }) {
        for set in lines.iter_mut().filter_map(|line| line.pointer_mut(&format!("/after/c{index}")))
        {
            *set = set.as_str().map(|it| Vec::from_iter(it.split_terminator(','))).into();
        }
    }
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
async fn json_that_the_server_refuses_is_kept() {
    let (search, twice) = (OpenSearch::shared(), r#"{"a": 1, "a": 1e400}"#);
    let setup = format!(
        "CREATE TABLE t (id int PRIMARY KEY, j json, b jsonb, n int); INSERT INTO t VALUES
         (1, '{twice}', '[1]'), (2, '[2]', '{{\"a\": 1e1000}}'), (3, '{twice}', '[1e1000]'),
         (4, NULL, (repeat('[', 130) || repeat(']', 130))::jsonb),
         (5, NULL, (repeat('{{\"a\":', 2000) || 1 || repeat('}}', 2000))::jsonb)"
    );
    let mut source = indexing(Postgres::shared(), "twice", &setup, "").await;
    for statement in ["SELECT 1", "UPDATE t SET n = 1", "ALTER TABLE t ADD d int DEFAULT 5"] {
        source.each(&[statement]).await;
        source.catch_up();
        source.assert_verified();
    }
    let first = search.ask("GET /twice_postgres.t/_source/1", Value::Null).await;
    assert_eq!((&first["j"], &first["b"]), (&json!({"_cdc_unfit": twice}), &json!([1])));

    source.each(&["DELETE FROM t WHERE id > 1"]).await;
    super::configure(&source, &search.url(), "[[sinks.tables]]\nmatch = '*'\nmappings.j = 'text'");
    source.catch_up();
    assert_eq!(documents(&source, search, "t").await.unwrap()["1"]["j"], twice);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_search_finds_each_member_of_a_set() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, s set('a', 'b c', 'd'));
        INSERT INTO t VALUES (1, 'a,b c'), (2, 'b c'), (3, ''), (4, NULL), (5, 'd')";
    let mut source = indexing(MySql::shared(), "members", setup, "").await;
    let (search, index) = (OpenSearch::shared(), "members_mysql.t");
    let sets = async || {
        let found = search.search(index, json!({"term": {"s": "b c"}})).await;
        Vec::from_iter(found.unwrap().into_values().map(|mut it| it["s"].take()))
    };
    source.catch_up();
    source.assert_verified();
    assert_eq!(sets().await, [json!(["a", "b c"]), json!(["b c"])]);

    // As the first release left it.
    let owner = json!({"pipeline": "members_mysql", "namespace": "members_mysql", "table": "t"});
    let meta = json!({"_meta": {"cdc": {"format": 1, "is_created": true, "owner": owner}}});
    search.ask(&format!("PUT /{index}/_mapping"), meta).await;
    let version = search.ask(&format!("GET /{index}/_doc/1"), Value::Null).await["_version"].take();
    let put = format!("PUT /{index}/_doc/1?version_type=external_gte&version={version}&refresh");
    search.ask(&put, json!({"id": 1, "s": "a,b c"})).await;
    assert_eq!(sets().await, [json!(["b c"])]);
    for (change, is_read) in
        [("DELETE FROM t WHERE id = 5", true), ("DELETE FROM t WHERE id = 4", false)]
    {
        source.each(&[change]).await;
        assert_eq!(source.catch_up().contains("snapshot"), is_read);
        source.assert_verified();
        assert_eq!(sets().await, [json!(["a", "b c"]), json!(["b c"])]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn names_that_the_server_would_refuse_are_made_safe() {
    let setup = r#"CREATE TABLE t (id int PRIMARY KEY, _id int, __id int, _version int, _source int, "price.net" int,
            "a..b" int, ".c" int, " " int, "_index.x" int, _routing int, _seq_no int, _type int, _size int, long text);
        ALTER TABLE t ALTER long SET STORAGE EXTERNAL;
        INSERT INTO t VALUES (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, repeat('x', 9000));
        CREATE TABLE "U" (id int PRIMARY KEY); INSERT INTO "U" VALUES (1)"#;
    let mut source = indexing(Postgres::shared(), "unsafe", setup, "").await;
    for statement in [
        "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (2)",
        "ALTER TABLE t ADD price int DEFAULT 15",
        "ALTER TABLE t RENAME long TO _ignored",
        "UPDATE t SET _version = 0",
        "INSERT INTO u VALUES (3); TRUNCATE \"U\"",
        "DROP TABLE \"U\"; INSERT INTO u VALUES (4)",
        "ALTER TABLE u RENAME TO \"U\"",
    ] {
        source.each(&[statement]).await;
        source.catch_up();
        source.assert_verified();
        assert_eq!(
            source.project.findings().iter().find(|it| it.is_error()).map(|it| it.problem()),
            None
        );
    }
    let row = &OpenSearch::shared().documents("unsafe_postgres.t").await.unwrap()["1"];
    let fields = ["___id", "__id", "__version", "price_net", "price"].map(|it| row[it].as_u64());
    assert_eq!(fields, [2, 3, 0, 6, 15].map(Some));
    assert!(!source.catch_up().contains("snapshot"));
}
