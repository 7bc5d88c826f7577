//! Mappings, schema changes, and indexes that others have touched.

use cdc_testkit::{MySql, OpenSearch, Server, run};
use serde_json::{Value, json};

use super::{configure, converges, difference, documents, follow, indexing};
use crate::{
    config::assert_refused,
    views::{users, view},
};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, n int, s varchar(9)); INSERT INTO t VALUES (1, 1, 'a'), (2, NULL, NULL)";

async fn found(index: &str, query: Value) -> Vec<String> {
    OpenSearch::shared().search(index, query).await.unwrap().into_keys().collect()
}

async fn schema_changes_reach_old_documents(server: &impl Server) {
    let mut source = indexing(server, "altered", TABLE, "").await;
    follow(&mut source, &[]).await;
    let retype = |to: &str| {
        source
            .either(
                &format!("ALTER TABLE t MODIFY n {to}"),
                &format!("ALTER TABLE t ALTER n TYPE {to}"),
            )
            .to_string()
    };
    let (wider, text) = (retype("bigint"), retype("varchar(20)"));
    let in_place = [
        "ALTER TABLE t ADD d decimal(4,2) NOT NULL DEFAULT 1.25, ADD e date",
        "ALTER TABLE t RENAME COLUMN s TO r",
        "ALTER TABLE t DROP e",
    ];
    for statement in in_place {
        assert!(!follow(&mut source, &[statement]).await.contains("snapshot"), "{statement}");
    }
    follow(&mut source, &[&wider, "INSERT INTO t VALUES (3, 5000000000, 'c', 2)"]).await;
    follow(&mut source, &[&text, "INSERT INTO t VALUES (4, 'not a number', 'd', 3)"]).await;
    let index = format!("{}.t", source.name);
    assert_eq!(found(&index, json!({"match": {"n": "number"}})).await, ["4"]);
    assert_eq!(found(&index, json!({"range": {"d": {"lt": 1.5}}})).await, ["1", "2"]);

    follow(&mut source, &["ALTER TABLE t RENAME TO u"]).await;
    assert!(documents(&source, OpenSearch::shared(), "t").await.is_none());
    assert!(
        !follow(&mut source, &["TRUNCATE u", "INSERT INTO u (id) VALUES (2)"])
            .await
            .contains("snapshot")
    );
    follow(&mut source, &["DROP TABLE u"]).await;
    assert!(documents(&source, OpenSearch::shared(), "u").await.is_none());
}
from_each_source!(schema_changes_reach_old_documents);

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_sweeps_and_a_deleted_index_comes_back_whole() {
    let (search, fill) = (
        OpenSearch::shared(),
        "INSERT INTO t SELECT 10 + a.n * 1000 + b.n, 0, '' FROM numbers a, numbers b WHERE a.n < 6",
    );
    let mut source =
        indexing(MySql::shared(), "swept", &format!("{TABLE}; {}; {fill}", users::numbers()), "")
            .await;
    follow(&mut source, &[]).await;
    search.ask("PUT /swept_mysql.t/_doc/stray", json!({"id": 0})).await;
    run(&mut source.project.command("snapshot"));
    follow(
        &mut source,
        &["SET sql_log_bin = 0", "DELETE FROM t WHERE id > 10", "SET sql_log_bin = 1"],
    )
    .await;

    search.ask("DELETE /swept_mysql.t", Value::Null).await;
    follow(&mut source, &["UPDATE t SET n = 7 WHERE id = 1"]).await;
    let _pipeline = source.spawn();
    for is_deleted in [false, true] {
        if is_deleted {
            search.ask("DELETE /swept_mysql.t", Value::Null).await;
        }
        source.each(&["UPDATE t SET n = n + 1 WHERE id = 1"]).await;
        converges(&mut source, async |source| difference(source, search).await).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn overrides_decide_how_a_view_is_searched() {
    let overrides = "[[sinks.tables]]\nmatch = '$db.v'\nindex = '{database}-People'
        settings = { number_of_replicas = 0, analysis.analyzer.starts = { tokenizer = 'edge_ngram', filter = ['lowercase'] } }
        mappings = { name = { analyzer = 'starts' }, nick = 'keyword', typo = '{\"type\": \"long\"}' }\n";
    let nested = view("'_id'", &users::SQL.replace("u.id,", "u.id as _id, upper(u.name) as nick,"))
        + "nest.roles = ['role_id', 'role']";
    let source =
        indexing(MySql::shared(), "mapped", users::TABLES, &format!("{overrides}{nested}")).await;
    assert!(source.catch_up().contains("mapped_mysql.v has no column typo to map"));
    let index = "mapped_mysql-people";
    assert_eq!(found(index, json!({"term": {"name": "bo"}})).await, ["2"]);
    assert_eq!(found(index, json!({"term": {"nick": "CY"}})).await, ["3"]);
    for (id, expected) in [(10, &["1"][..]), (20, &[])] {
        let both = json!([{"term": {"roles.role_id": id}}, {"match": {"roles.role": "admin"}}]);
        assert_eq!(
            found(index, json!({"nested": {"path": "roles", "query": {"bool": {"must": both}}}}))
                .await,
            expected
        );
    }
    assert_eq!(found("mapped_mysql.users", json!({"term": {"name.keyword": "ann"}})).await, ["1"]);

    let mut source = source;
    source.each(&["UPDATE users SET name = 'al' WHERE id = 1"]).await;
    for (right, wrong, expected) in [
        ("'keyword'", "'text'", "nick should be mapped as text"),
        (
            "analyzer = 'starts' }",
            "analyzer = 'english' }",
            "a field cannot change: delete the index",
        ),
        ("'{database}-People'", "'$db.users'", "is that of mapped_mysql.users"),
        ("'{database}-People'", "'_all'", "an index cannot be called \"_all\""),
        ("'{database}-People'", "'{db}'", "has no placeholder but"),
    ] {
        configure(
            &source,
            &OpenSearch::shared().url(),
            &format!("{}{nested}", overrides.replace(right, wrong)),
        );
        source.stops_with(expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_index_of_the_users_keeps_its_mappings_and_is_never_deleted() {
    let (search, mappings) = (
        OpenSearch::shared(),
        json!({"_meta": {"owner": "search"}, "properties": {"s": {"type": "long"}}}),
    );
    let mut source = indexing(MySql::shared(), "adopted", &TABLE.replace("'a'", "'5'"), "").await;
    search
        .ask("PUT /adopted-1", json!({"aliases": {"adopted_mysql.t": {}}, "mappings": mappings}))
        .await;
    search.ask("PUT /adopted-1/_doc/stale", json!({"s": 1})).await;
    follow(&mut source, &[]).await;
    assert_eq!(found("adopted-1", json!({"range": {"s": {"lt": 10}}})).await, ["1"]);

    source.each(&["UPDATE t SET s = 'five' WHERE id = 2"]).await;
    source.stops_with("document \"2\" of adopted_mysql.t: failed to parse field [s]");
    run(&mut source.project.command("remove"));
    follow(&mut source, &["DELETE FROM t WHERE id = 2"]).await;
    follow(&mut source, &["DROP TABLE t"]).await;
    assert_eq!(search.documents("adopted-1").await.unwrap().len(), 0);
    let mappings = search.ask("GET /adopted-1/_mapping", Value::Null).await;
    assert_eq!(mappings["adopted-1"]["mappings"]["_meta"]["owner"], "search");
}

#[test]
fn a_mistake_in_the_section_is_named() {
    let valid = "name = 'n'\n[source]\nurl = 'mysql://cdc@127.0.0.1:1'\n[[sinks]]\ntype = 'elasticsearch'\n\
        url = 'http://127.0.0.1:1'\nconcurrency = 2\n[[sinks.tables]]\nmatch = 'a.b'\nmappings.c = 'text'\n";
    assert_refused(
        valid,
        &[
            (
                "'http://127.0.0.1:1'",
                "'elastic:hunter2@127.0.0.1:1'",
                "an Elasticsearch URL starts with http://",
            ),
            (
                "'http://127.0.0.1:1'",
                "'http://127.0.0.1:1?api_key=hunter2'",
                "can have no parameters but",
            ),
            (
                "concurrency = 2",
                "concurrency = 65",
                "line 7: sinks.concurrency: the concurrency must be from 1 to 64",
            ),
            ("concurrency = 2", "api_key = 'id:hunter2'", "give what the server calls `encoded`"),
            (
                "//127.0.0.1:1'\nconcurrency = 2",
                "//a:hunter2@127.0.0.1:1'\napi_key = 'a2V5'",
                "both an API key and an account",
            ),
            (
                "'text'",
                "'{type: text}'",
                "line 10: sinks.tables.mappings.c: it is not a JSON object",
            ),
            ("mappings.c = 'text'", "settings = [1]", "it is not a JSON object"),
            ("mappings.c = 'text'", "settings.a = nan", "expected a value that JSON has"),
        ],
    );
}
