//! Mappings, schema changes, and indexes that others have touched.

use cdc_testkit::{
    MySql, OpenSearch, Project, Server, from_each_source,
    search::{converges, difference, documents},
    text, users,
    views::view,
};
use serde_json::{Value, json};

use super::{configure, follow, indexing};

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
    source.project.request_snapshot("*");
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
    let remapped = overrides
        .replace("'keyword'", "'text'")
        .replace("name = { analyzer = 'starts'", "name = { analyzer = 'english'");
    configure(&source, &OpenSearch::shared().url(), &format!("{remapped}{nested}"));
    source.each(&["UPDATE users SET name = 'running' WHERE id = 1"]).await;
    assert!(source.catch_up().contains("elasticsearch_table_rebuilt"));
    assert_eq!(found(index, json!({"term": {"name": "run"}})).await, ["1"]);
    assert_eq!(found(index, json!({"term": {"nick": "cy"}})).await, ["3"]);

    source.each(&["UPDATE users SET name = 'al' WHERE id = 1"]).await;
    for (right, wrong, expected) in [
        ("'{database}-People'", "'$db.users'", "mirrors mapped_mysql.users"),
        ("'{database}-People'", "'_all'", "an index cannot be called \"_all\""),
        ("'{database}-People'", "'{db}'", "the placeholders are {database}, {table}"),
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
    let mut source =
        indexing(MySql::shared(), "adopted", &TABLE.replace("'a'", "'5'"), "adopt = true").await;
    search
        .ask("PUT /adopted-1", json!({"settings": {"number_of_shards": 3}, "aliases": {"adopted_mysql.t": {}}, "mappings": mappings}))
        .await;
    for routing in ["a", "b", "c"] {
        search.ask(&format!("PUT /adopted-1/_doc/stale?routing={routing}"), json!({"s": 1})).await;
    }
    follow(&mut source, &[]).await;
    assert_eq!(found("adopted-1", json!({"range": {"s": {"lt": 10}}})).await, ["1"]);

    source.each(&["UPDATE t SET s = 'five' WHERE id = 2"]).await;
    let log = source.project.stops_with("document \"2\" of adopted_mysql.t: ");
    assert!(log.contains("failed to parse field [s]"), "{log}");
    source.project.remove();
    follow(&mut source, &["DELETE FROM t WHERE id = 2"]).await;
    follow(&mut source, &["DROP TABLE t"]).await;
    assert_eq!(search.documents("adopted-1").await.unwrap().len(), 0);
    let mappings = search.ask("GET /adopted-1/_mapping", Value::Null).await;
    assert_eq!(mappings["adopted-1"]["mappings"]["_meta"]["owner"], "search");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_index_is_one_pipelines_and_a_copy_of_its_mappings_is_not_that_index() {
    let (search, mut source) =
        (OpenSearch::shared(), indexing(MySql::shared(), "owned", TABLE, "").await);
    follow(&mut source, &[]).await;
    let config =
        source.project.folder.read("cdc.toml").replace("name = 'owned_mysql'", "name = 'other'");
    let log = Project::with_config(config).try_catch_up().stderr;
    assert!(
        text(&log).contains("owned_mysql.t belongs to the pipeline owned_mysql"),
        "{}",
        text(&log)
    );

    let copy = search.ask("GET /owned_mysql.t/_mapping", Value::Null).await["owned_mysql.t"].take();
    search.ask("DELETE /owned_mysql.t", Value::Null).await;
    search.ask("PUT /owned_mysql.t", copy).await;
    follow(&mut source, &["INSERT INTO t (id) VALUES (3)"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_field_that_is_not_stored_is_never_written_away() {
    let (search, mut source) =
        (OpenSearch::shared(), indexing(MySql::shared(), "unstored", TABLE, "").await);
    search
        .ask("PUT /unstored_mysql.t", json!({"mappings": {"_source": {"excludes": ["s"]}}}))
        .await;
    source.catch_up();
    source.each(&["ALTER TABLE t ADD d int DEFAULT 4"]).await;
    source.catch_up();
    let both = json!({"bool": {"must": [{"match": {"s": "a"}}, {"term": {"d": 4}}]}});
    assert_eq!(found("unstored_mysql.t", both).await, ["1"]);
    source.each(&["SET binlog_row_image = MINIMAL", "UPDATE t SET n = 9"]).await;
    source.stops_with("an update leaves out s, and so does the index's _source");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_nest_is_mapped_by_its_columns_and_follows_their_types() {
    let setup = r#"CREATE TABLE a (k int PRIMARY KEY); INSERT INTO a VALUES (1), (2);
        CREATE TABLE b (k int PRIMARY KEY, a int, price decimal(5,2), code int, extra json);
        INSERT INTO b VALUES (1, 1, 9.5, 1, '{"x": 1}'), (2, 2, 100, 2, '{"x": "y"}')"#;
    let nested = view("'k'", "SELECT a.k, price, code, extra FROM a JOIN b ON b.a = a.k")
        + "nest.bs = ['price', 'code', 'extra']";
    let mut source = indexing(MySql::shared(), "nested", setup, &nested).await;
    let having = async |query: Value| {
        found("nested_mysql.v", json!({"nested": {"path": "bs", "query": query}})).await
    };
    source.catch_up();
    assert_eq!(having(json!({"range": {"bs.price": {"gt": 2, "lt": 50}}})).await, ["1"]);
    source
        .each(&["ALTER TABLE b MODIFY code varchar(9)", "UPDATE b SET code = 'A1' WHERE k = 2"])
        .await;
    source.catch_up();
    assert_eq!(having(json!({"term": {"bs.code.keyword": "A1"}})).await, ["2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn json_follows_its_mapping_through_a_rename_and_large_documents_are_rewritten() {
    let setup = format!(
        r#"{}; CREATE TABLE j (k int PRIMARY KEY, a json, tags json, c json); INSERT INTO j VALUES (1, '{{}}', '["x", "y"]', '{{}}');
        CREATE TABLE t (id int PRIMARY KEY, s mediumtext, d int);
        INSERT INTO t SELECT n, IF(n < 60, '', repeat('-', 500000)), 1 FROM numbers WHERE n < 100"#,
        users::numbers()
    );
    let overrides =
        "[[sinks.tables]]\nmatch = '$db.j'\nmappings = { b = 'text', tags = 'keyword' }";
    let (search, mut source) =
        (OpenSearch::shared(), indexing(MySql::shared(), "quoted", &setup, overrides).await);
    source.catch_up();
    follow(&mut source, &["ALTER TABLE j RENAME COLUMN a TO b", "ALTER TABLE t DROP d"]).await;
    assert_eq!(documents(&source, search, "j").await.unwrap()["1"]["b"], "{}");
    assert_eq!(found("quoted_mysql.j", json!({"term": {"tags": "y"}})).await, ["1"]);

    configure(&source, &search.url(), &overrides.replace("b = ", "c = 'object', b = "));
    source.each(&[r#"UPDATE j SET c = '{"x": 5}'"#]).await;
    source.catch_up();
    assert_eq!(found("quoted_mysql.j", json!({"term": {"c.x": 5}})).await, ["1"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_swapped_in_is_read_even_with_snapshots_off() {
    let mut source = indexing(MySql::shared(), "swapped", TABLE, "").await;
    follow(&mut source, &[]).await;
    let sink = format!("[[sinks]]\ntype = 'elasticsearch'\nurl = '{}'", OpenSearch::shared().url());
    cdc_testkit::views::configure(
        &source,
        &format!("tables = ['$db.t']\nsnapshot = 'never'\n{sink}"),
    );
    let swap = [
        "CREATE TABLE u LIKE t",
        "INSERT INTO u VALUES (1, 5, 'new')",
        "RENAME TABLE t TO bag, u TO t",
    ];
    follow(&mut source, &swap).await;
}

#[test]
fn a_mistake_in_the_section_is_named() {
    let valid = "name = 'n'\n[source]\nurl = 'mysql://cdc@127.0.0.1:1'\n[[sinks]]\ntype = 'elasticsearch'\n\
        url = 'http://127.0.0.1:1'\nconcurrency = 2\n[[sinks.tables]]\nmatch = 'a.b'\nmappings.c = 'text'\n";
    Project::assert_refused(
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
