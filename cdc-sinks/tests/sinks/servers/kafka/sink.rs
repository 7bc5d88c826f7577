//! Topics, partitions, headers, limits and security.

use cdc_testkit::{
    Kafka, Message, MySql, text,
    topics::{capture, configure, following, reader},
};
use serde_json::json;

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, name varchar(20))";

fn inserts(count: usize) -> String {
    let rows: Vec<_> = (0..count).map(|id| format!("({id}, 'é😀{}')", id % 7)).collect();
    format!("INSERT INTO t VALUES {}", rows.join(","))
}

fn rows(topic: &str) -> Vec<Message> {
    let mut messages = Kafka::shared().read(topic);
    messages.retain(|it| it.value.is_none() || it.json().get("key").is_some());
    messages
}

fn java(question: &str, lines: impl Iterator<Item = String>) -> Vec<i32> {
    let answers = Kafka::ask_java(question, &lines.collect::<Vec<_>>());
    answers.iter().map(|answer| answer.parse().unwrap()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_goes_where_java_puts_it_and_one_that_is_gone_gets_a_tombstone() {
    let settings = "partitions = 5\ntopic_config = { cleanup.policy = 'compact' }";
    let mut source = following("keyed", TABLE, settings).await;
    source
        .each(&[&inserts(40), "UPDATE t SET id = 99 WHERE id = 4", "DELETE FROM t WHERE id = 5"])
        .await;
    source.catch_up();
    assert_eq!(
        Kafka::shared().topics("keyed_").into_iter().collect::<Vec<_>>(),
        [("keyed_mysql.t".into(), 5)]
    );

    let messages = rows("keyed_mysql.t");
    let hashes = java("murmur2", messages.iter().map(|it| it.key.clone().unwrap()));
    assert_eq!(messages.len(), 44);
    for (message, hash) in messages.iter().zip(hashes) {
        assert_eq!(message.partition, hash % 5);
        if let Some(value) = message.json().as_object() {
            assert_eq!(message.key.as_ref().unwrap(), &value["key"].to_string());
            assert_eq!(
                (&value["id"], &value["version"]),
                (&json!(message.headers["cdc.id"]), &json!(message.headers["cdc.version"]))
            );
        }
    }
    let mut gone: Vec<_> =
        messages.iter().filter(|it| it.value.is_none()).flat_map(|it| it.key.clone()).collect();
    gone.sort();
    assert_eq!(gone, [r#"{"id":4}"#, r#"{"id":5}"#]);
    let ids: std::collections::HashSet<_> =
        messages.iter().map(|it| &it.headers["cdc.id"]).collect();
    assert_eq!(ids.len(), messages.len());

    configure(&source, &Kafka::shared().url(), "tombstones = false");
    source.each(&["DELETE FROM t WHERE id = 6"]).await;
    source.catch_up();
    assert_eq!(rows("keyed_mysql.t").len(), 45);
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_can_go_by_columns_by_table_or_be_fixed() {
    let kafka = Kafka::shared().url();
    let ways = [
        ("columns", r"partition_hash = 'other.t:id; $db\\..*:NAME^id'"),
        ("key", "partition_hash = '$db.t:$pk$'"),
        ("rule", r"partition_hash = '.*\..*'"),
        ("table", "partition_by = 'table'"),
        ("fixed", "fixed_partition = 3"),
    ];
    let sinks =
        ways.map(|(topic, keys)| format!("topic = 'spread.{topic}'\npartitions = 7\n{keys}\n"));
    let mut source = following(
        "spread",
        TABLE,
        &sinks.join(&format!("[[sinks]]\ntype = 'kafka'\nurl = '{kafka}'\n")),
    )
    .await;
    source.each(&[&inserts(30)]).await;
    source.catch_up();

    let texts = (0..30).flat_map(|id| [id.to_string(), format!("é😀{}", id % 7)]);
    let hashes = java("hashCode", texts.chain(["spread_mysql".into(), "t".into()]));
    let (database, table) = (hashes[60], hashes[61]);
    for (topic, _) in ways {
        let messages = rows(&format!("spread.{topic}"));
        assert_eq!(messages.len(), 30);
        for message in messages {
            let id = message.json()["key"]["id"].as_u64().unwrap() as usize;
            let hash = match topic {
                "columns" => database ^ hashes[2 * id] ^ hashes[2 * id + 1],
                "key" => database ^ hashes[2 * id],
                "fixed" => 3,
                _ => table,
            };
            assert_eq!(message.partition, hash.abs() % 7, "{topic}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_update_that_lacks_values_may_not_move_to_another_partition() {
    let table = "CREATE TABLE t (id int PRIMARY KEY, shop int, n int, note text)";
    let mut source =
        following("moving", table, "partitions = 2\npartition_hash = '$db.t:shop'").await;
    source.each(&["INSERT INTO t VALUES (1, 1, 0, 'a')", "UPDATE t SET shop = 2"]).await;
    source.each(&["SET binlog_row_image = NOBLOB", "UPDATE t SET n = 1"]).await;
    source.catch_up();
    source.each(&["UPDATE t SET shop = 1", "SET binlog_row_image = FULL"]).await;
    source.stops_with("an update of moving_mysql.t lacks some values and moves");
    assert_eq!(rows("moving_mysql.t").len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn topics_go_by_rules_and_then_by_the_template() {
    let tables = ["Orders", "order_lines", "users", r#""a.b/'c` é""#];
    let create = tables
        .map(|table| format!("CREATE TABLE {table} (id int); INSERT INTO {table} VALUES (1)"));
    let rules = r"dynamic_topic = 'routed.people:$db.USERS; $db\\.orders, other'";
    let template = format!("{rules}\ntopic = 'routed-{{pipeline}}-{{table}}'");
    let mut source = following("routed", &create.join(";"), &template).await;
    source.catch_up();
    configure(&source, &Kafka::shared().url(), "dynamic_topic = 'routed_m.*'");
    source.each(&["INSERT INTO users VALUES (2)"]).await;
    source.catch_up();

    let topics = Kafka::shared().topics("routed").into_keys();
    let found: Vec<_> =
        topics.map(|topic| format!("{topic} {}", rows(&topic)[0].json()["table"])).collect();
    let expected = [
        r#"routed-routed_mysql-a.b__c___ "routed_mysql.a.b/'c` é""#,
        r#"routed-routed_mysql-order_lines "routed_mysql.order_lines""#,
        r#"routed_mysql "routed_mysql.users""#,
        r#"routed_mysql_orders "routed_mysql.Orders""#,
        r#"routed_people "routed_mysql.users""#,
    ];
    assert_eq!(found, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_over_the_limit_is_named_and_set_aside_only_if_asked() {
    let (kafka, table) = (Kafka::shared(), "CREATE TABLE t (id int PRIMARY KEY, body longtext)");
    let small_topic =
        "topic_config = { 'max.message.bytes' = 50000 }\nproperties.compression.type = 'none'\n";
    let mut source = following("large", table, small_topic).await;
    source.each(&["INSERT INTO t VALUES (1, 'a'), (2, REPEAT('x', 90000)), (3, 'c')"]).await;
    source.stops_with("bytes: {\"id\":2}\nhint: raise the topic's max.message.bytes");

    let limit = format!("{small_topic}properties.message.max.bytes = 50000\n");
    configure(&source, &kafka.url(), &limit);
    source.stops_with("large_mysql.t: the insert of id=2 with id");
    assert!(kafka.topics("large_notes").is_empty());

    configure(&source, &kafka.url(), &format!("{limit}dead_letter_topic = 'large_notes'"));
    assert!(source.catch_up().contains("kafka_dead_letter"));
    let mut ids: Vec<_> =
        rows("large_mysql.t").iter().map(|it| it.json()["key"]["id"].as_u64()).collect();
    ids.sort();
    ids.dedup();
    assert_eq!(ids, [Some(1), Some(3)]);
    let notes = kafka.read("large_notes");
    assert_eq!((notes.len(), &notes[0].json()["key"]), (1, &json!("id=2")));
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_and_sasl_pass_through_and_no_log_has_the_password() {
    let (url, authority) = Kafka::shared().secure_url();
    let properties = |password: &str| {
        format!(
            "properties = {{ security.protocol = 'SASL_SSL', 'sasl.mechanism' = 'SCRAM-SHA-256', \
             sasl.username = 'cdc', sasl.password = '{password}', ssl.ca.location = {authority:?} }}"
        )
    };
    let setup = format!("{TABLE}; {}", inserts(3));
    let source = capture(MySql::shared(), "secure", &setup, &url, &properties("hunter3")).await;
    let refused =
        source.project.spawn(source.project.run_command().env(cdc_testkit::DEBUG_LOG, "1"));
    source.project.logs("Authentication failed").await;
    assert!(!source.project.folder.read("log").contains("hunter"));
    drop(refused);
    configure(&source, &url, &format!("exactly_once = true\n{}", properties("hunter2")));
    source.catch_up();

    let reader = reader("secure", &format!("topics = 'secure_mysql.t'\n{}", properties("hunter2")));
    reader
        .folder
        .write("cdc.toml", reader.folder.read("cdc.toml").replace(&Kafka::shared().url(), &url));
    assert!(!reader.findings().iter().any(|it| it.is_error()));
    reader.catch_up();
    assert_eq!(reader.changes().iter().filter(|it| it["op"] == "read").count(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_statement_about_many_tables_writes_to_each_topic_once() {
    let tables = ["a", "b", "c"].map(|name| format!("CREATE TABLE {name} (id int)")).join(";");
    let mut source = following("dropped", &tables, "").await;
    source.each(&["DROP TABLE a, b, c"]).await;
    source.catch_up();
    assert_eq!(Kafka::shared().read("dropped_mysql.b").len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn small_rows_are_not_joined_into_a_message_that_is_too_large() {
    let columns: String =
        (0..150).map(|index| format!(", an_optional_column_{index} int")).collect();
    let mut source =
        following("joined", &format!("CREATE TABLE t (id int{columns})"), "format = 'canal'").await;
    source.each(&[&format!("INSERT INTO t (id) VALUES {}", ["(1)"; 1000].join(","))]).await;
    source.catch_up();
    let messages = Kafka::shared().read("joined_mysql.t");
    let rows = messages.iter().map(|it| it.json()["data"].as_array().map_or(0, Vec::len));
    assert_eq!(rows.sum::<usize>(), 1000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_compacted_topic_that_refuses_a_truncate_says_how_to_go_on() {
    let settings = "format = 'debezium'\ntopic_config.cleanup.policy = 'compact'\n";
    let mut source = following("compacted", TABLE, settings).await;
    source.each(&["TRUNCATE t", &inserts(1)]).await;
    source.stops_with("refused a message with no key, as a compacted topic does");
    configure(&source, &Kafka::shared().url(), &format!("{settings}truncates = false"));
    assert!(source.catch_up().contains("debezium_truncate_skipped"));
    assert_eq!(Kafka::shared().read("compacted_mysql.t").last().unwrap().json()["op"], "c");
}

/// librdkafka's own log is the witness.
#[tokio::test(flavor = "multi_thread")]
async fn the_producer_is_idempotent_and_a_topic_that_cannot_be_made_is_named() {
    let (kafka, setup) = (Kafka::shared().url(), format!("{TABLE}; {}", inserts(1)));
    let source = capture(MySql::shared(), "acked", &setup, &kafka, "replication_factor = 3").await;
    let waiting = source.spawn();
    source.project.logs("cannot create topic acked_mysql.t: InvalidReplicationFactor").await;
    drop(waiting);

    configure(&source, &kafka, "properties.debug = 'eos,conf'");
    let mut command = source.project.catch_up_command();
    let output = command.env(cdc_testkit::DEBUG_LOG, "1").output().unwrap();
    for part in ["Acquired PID", "request.required.acks = -1"] {
        assert!(text(&output.stderr).contains(part), "{part}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_label_picks_the_topic_even_within_one_statement() {
    let settings = "format = 'canal'\n[[sinks.routes]]\nlabel = 'odd'\ntopic = '{database}.odd_{table}'\n\
                    [[transforms]]\ntype = 'rule'\nlabel = 'odd'\nwhen = 'new.id in [1, 3, 4]'";
    let mut source = following("labelled", TABLE, settings).await;
    source.each(&[&inserts(7)]).await;
    source.catch_up();
    let ids = |topic| {
        let messages = Kafka::shared().read(topic).into_iter().map(|it| it.json()["data"].take());
        let rows = messages.flat_map(|data| data.as_array().cloned().unwrap_or_default());
        rows.map(|row| row["id"].as_str().unwrap().to_string()).collect::<String>()
    };
    assert_eq!([ids("labelled_mysql.odd_t"), ids("labelled_mysql.t")], ["134", "0256"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cascade_goes_with_the_rows_of_its_table_and_reads_back() {
    let child =
        "CREATE TABLE c (id int PRIMARY KEY, FOREIGN KEY (id) REFERENCES t (id) ON DELETE CASCADE)";
    let settings = "partitions = 5\npartition_by = 'table'";
    let mut source = following("cascaded", &format!("{TABLE}; {child}"), settings).await;
    source.each(&[&inserts(2), "INSERT INTO c VALUES (1)", "DELETE FROM t WHERE id = 1"]).await;
    source.catch_up();
    let messages = Kafka::shared().read("cascaded_mysql.c");
    let [row, cascade] =
        ["insert", "cascade"].map(|op| messages.iter().find(|it| it.json()["op"] == op).unwrap());
    assert!(cascade.partition == row.partition && row.partition != 0);

    let reader = reader(&source.name, "topics = 'cascaded_mysql.c'\npartition_by = 'table'");
    reader.catch_up();
    assert_eq!(reader.changes().pop(), Some(cascade.json()));
}
