//! Debezium's rows change their shape with no DDL. A mirror follows that, or stops.

use cdc_testkit::{
    ClickHouse, Kafka, Message, OpenSearch, Project,
    topics::{following, reader, to_clickhouse},
};
use serde_json::{Value, json};

const DEBEZIUM: &str = "format = 'debezium'";

fn nullable(name: &str) -> Value {
    json!({"field": name, "type": "int32", "optional": true})
}

fn with_default(name: &str) -> Value {
    json!({"field": name, "type": "int32", "default": 5})
}

/// As Debezium itself writes it. The id is also the minute of its commit, and every other value.
fn insert(database: &str, columns: &[Value], id: i64, partition: i32) -> Message {
    let fields = [&[json!({"field": "id", "type": "int32"})], columns].concat();
    let row = fields.iter().map(|it| (it["field"].as_str().unwrap().to_string(), json!(id)));
    let source = json!({"connector": "mysql", "db": database, "table": "t", "ts_ms": id * 60_000});
    let envelope = json!({
        "schema": {"type": "struct", "fields": [{"type": "struct", "field": "after", "fields": fields}]},
        "payload": {"op": "c", "after": Value::Object(row.collect()), "source": source},
    });
    Message { key: Some(json!({"id": id}).to_string()), partition, ..Message::of(envelope) }
}

async fn mirror_of(name: &str, rest: &str) -> Project {
    Kafka::shared().create(&format!("{name}.t"), 2, &[]).await;
    let (kafka, clickhouse) = (Kafka::shared().url(), ClickHouse::shared().url());
    let settings = format!("{DEBEZIUM}\n{rest}");
    to_clickhouse(name, &kafka, &settings, clickhouse, "flush_interval = '50ms'")
}

async fn to_other_mirror(name: &str, sink: &str) -> Project {
    Kafka::shared().create(name, 2, &[]).await;
    let url = Kafka::shared().url();
    Project::with_config(format!(
        "name = '{name}'\n[source]\nurl = '{url}'\ntopics = '{name}'\n{DEBEZIUM}\n[[sinks]]\n{sink}"
    ))
}

fn full_merge(project: &Project) -> String {
    let statements = project.call(async |config| {
        config.hive_scripts()?.remove(0).1.full_merge(cdc_sinks::HiveEngine::Spark).await
    });
    statements.concat()
}

#[tokio::test(flavor = "multi_thread")]
async fn added_columns_are_followed_and_a_renamed_one_stops_a_mirror_and_no_other_sink() {
    let (kafka, clickhouse) = (Kafka::shared(), ClickHouse::shared());
    let table = "CREATE TABLE t (id int PRIMARY KEY, a int)";
    let settings = format!("{DEBEZIUM}\ninclude_schemas = true");
    let mut source = following("reshaped", table, &settings).await;
    let (name, topic) = (source.name.clone(), format!("{}.t", source.name));
    let mirror = to_clickhouse(&name, &kafka.url(), DEBEZIUM, clickhouse.url(), "");
    let alter = "ALTER TABLE t ADD b int, ADD c int NOT NULL DEFAULT 5, MODIFY a bigint";
    source.each(&["INSERT INTO t VALUES (1, 1)", alter, "INSERT INTO t VALUES (2, 2, 2, 2)"]).await;
    source.catch_up();
    mirror.catch_up();
    assert_eq!(source.difference(clickhouse).await, None);

    source.each(&["ALTER TABLE t RENAME COLUMN a TO z", "INSERT INTO t VALUES (3, 3, 3, 3)"]).await;
    source.catch_up();
    for _ in 0..2 {
        mirror.stops_with("its column a was dropped or renamed");
    }
    let messages = reader("reshaped", &format!("topics = '{topic}'\n{DEBEZIUM}"));
    messages.catch_up();
    assert_eq!(messages.changes().len(), 3);

    source.query("DROP TABLE $db.t").await;
    kafka.reset_offset(&name, &topic, 3);
    source.project.request_snapshot("*");
    source.catch_up();
    mirror.catch_up();
    assert_eq!(source.difference(clickhouse).await, None);
    source.each(&["INSERT INTO t VALUES (4, 4, 4, 4)"]).await;
    source.catch_up();
    mirror.catch_up();
    assert_eq!(source.difference(clickhouse).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_row_gets_the_default_of_an_added_column_and_shows_a_dropped_one() {
    let mirror = mirror_of("belated", "").await;
    let send = |columns: &[Value], id, partition| {
        Kafka::shared().send("belated.t", &[insert("belated", columns, id, partition)]);
    };
    send(&[nullable("a"), with_default("b")], 20, 0);
    mirror.catch_up();
    send(&[], 10, 1);
    mirror.catch_up();
    let rows = ClickHouse::shared().lines("SELECT id, a, b FROM belated.t FINAL ORDER BY id").await;
    assert_eq!(rows, ["10\t\\N\t5", "20\t20\t20"]);

    send(&[nullable("a"), with_default("b"), nullable("c")], 15, 1);
    mirror.stops_with("its column c was dropped or renamed");
}

#[tokio::test(flavor = "multi_thread")]
async fn shapes_are_remembered_by_an_account_that_may_only_read() {
    let mirror = mirror_of("recalled", "[offsets]\npath = 'state'").await;
    Kafka::shared().grant_reading("recalled");
    super::continuity::log_in(&mirror, "reader", "hunter2");
    Kafka::shared().send("recalled.t", &[insert("recalled", &[], 1, 0)]);
    mirror.catch_up();
    let required = json!({"field": "a", "type": "int32"});
    Kafka::shared().send("recalled.t", &[insert("recalled", &[required], 2, 0)]);
    mirror.stops_with("nothing says what its existing rows have in the new column a");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_column_of_a_given_schema_that_is_no_longer_sent_stops_a_mirror() {
    let given = "[[source.schemas]]\ntable = 'given.t'\nkey = ['id']\n\
        columns = { id = 'i32', a = 'i32', b = 'i32' }";
    let mirror = mirror_of("given", given).await;
    let send = |columns: &[Value], id| {
        let message = insert("given", columns, id, 0);
        Kafka::shared().send("given.t", &[Message::of(&message.json()["payload"])]);
    };
    send(&[nullable("a")], 1);
    send(&[nullable("a"), nullable("b")], 2);
    mirror.catch_up();
    send(&[nullable("b")], 3);
    mirror.stops_with("its column a was dropped or renamed");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_index_stops_where_documents_would_lack_a_default() {
    let sink = format!("type = 'elasticsearch'\nurl = '{}'", OpenSearch::shared().url());
    for (name, first) in [("undefaulted0", 0), ("undefaulted1", 1)] {
        let mirror = to_other_mirror(name, &sink).await;
        let rows = [insert(name, &[], 10, 0), insert(name, &[with_default("a")], 20, 1)];
        Kafka::shared().send(name, &rows[first..=first]);
        mirror.catch_up();
        Kafka::shared().send(name, &rows[1 - first..=1 - first]);
        mirror.stops_with("would lack the default of the new column a");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn files_keep_a_wider_type_and_stop_at_one_of_another_kind() {
    let mirror = to_other_mirror("narrowed", "type = 'files'\nurl = 'lake'").await;
    let wide = json!({"field": "a", "type": "int64", "optional": true});
    let rows = [insert("narrowed", &[wide], 1, 0), insert("narrowed", &[nullable("a")], 2, 0)];
    Kafka::shared().send("narrowed", &rows);
    mirror.catch_up();
    let sql = full_merge(&mirror);
    assert!(sql.contains("try_cast(`a_2` AS BIGINT)"), "{sql}");

    let flag = json!({"field": "a", "type": "boolean", "optional": true});
    let row = insert("narrowed", &[flag], 3, 0);
    let value = row.value.as_ref().map(|it| it.replace("\"a\":3", "\"a\":true"));
    Kafka::shared().send("narrowed", &[Message { value, ..row }]);
    mirror.stops_with("the column a has a type that is not wider");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_another_tool_moves_to_another_topic_stops_a_mirror() {
    let (kafka, mirror) = (Kafka::shared(), mirror_of("rerouted", "").await);
    kafka.send("rerouted.t", &[1, 2].map(|id| insert("rerouted", &[], id, 0)));
    mirror.catch_up();
    kafka.delete("rerouted.t").await;
    kafka.create("rerouted.new", 1, &[]).await;
    kafka.send("rerouted.new", &[insert("rerouted", &[], 2, 0)]);
    mirror.stops_with("rerouted.t has rows in the topics rerouted.t and rerouted.new");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_refuses_another_topics_offsets_under_a_new_group_too() {
    let sinks = [
        format!("type = 'clickhouse'\nurl = '{}'", ClickHouse::shared().url()),
        format!("type = 'elasticsearch'\nurl = '{}'", OpenSearch::shared().url()),
        "type = 'files'\nurl = 'lake'".into(),
    ];
    for (case, sink) in sinks.iter().enumerate() {
        let (kafka, name) = (Kafka::shared(), &format!("relocated{case}"));
        let mirror = to_other_mirror(name, sink).await;
        kafka.send(name, &[1, 2].map(|id| insert(name, &[], id, 0)));
        mirror.catch_up();
        // As on another cluster, it has the same name and the group has no past.
        kafka.recreate(name).await;
        kafka.send(name, &[insert(name, &[], 2, 0)]);
        let config = mirror.folder.read("cdc.toml");
        let group = format!("group = '{name}_new'\n[[sinks]]");
        mirror.folder.write("cdc.toml", config.replace("[[sinks]]", &group));
        mirror.stops_with(&format!("its mirror has versions from the offsets of topic {name}"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn in_the_native_format_a_table_with_a_new_key_is_not_merged_until_its_snapshot() {
    let mut source =
        following("unmerged", "CREATE TABLE t (a int PRIMARY KEY, b int NOT NULL)", "").await;
    let (name, url) = (source.name.clone(), Kafka::shared().url());
    let files = Project::with_config(format!(
        "name = '{name}'\n[source]\nurl = '{url}'\ntopics = '{name}.t'\n\
         [[sinks]]\ntype = 'files'\nurl = 'lake'"
    ));
    let is_merged = || {
        files.catch_up();
        let sql = full_merge(&files);
        sql.contains(&format!("`{name}`.`t`"))
    };
    source.each(&["INSERT INTO t VALUES (1, 1)"]).await;
    source.catch_up();
    assert!(is_merged());
    source.each(&["ALTER TABLE t DROP PRIMARY KEY, ADD PRIMARY KEY (b)"]).await;
    source.catch_up();
    assert!(!is_merged());
    source.project.request_snapshot("*");
    source.catch_up();
    assert!(is_merged());
}
