//! An application's messages reach each sink of messages as they are, and no mirror.

use cdc_testkit::{ClickHouse, Kafka, Mirror, Postgres, RabbitMq};
use serde_json::json;

#[tokio::test(flavor = "multi_thread")]
async fn an_outbox_and_logical_messages_reach_kafka_rabbitmq_and_a_file() {
    let tables = "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE events (id int PRIMARY KEY, kind text, who text, body bytea)";
    let mut source = Mirror::of(Postgres::shared(), "relayed", tables).await;
    let (kafka, rabbitmq) = (Kafka::shared(), RabbitMq::shared());
    source.configure(&format!(
        "[[sinks]]\ntype = 'kafka'\nurl = '{}'\nformat = 'debezium'\npartitions = 3\ntombstones = false
         [[sinks]]\ntype = 'rabbitmq'\nurl = '{}'\nspool.path = 'spool'\ninclude_tables = '$db.events'
         [[sinks]]\ntype = 'jsonl'\npath = 'changes.jsonl'\nexclude_tables = '$db.t'
         [[transforms]]\ntype = 'outbox'\ntables = '$db.events'\ntopic = 'relayed.{{kind}}'\nkey = 'who'\npayload = 'body'
         headers = {{ event = 'id' }}",
        kafka.url(),
        rabbitmq.url()
    ));
    let config = source
        .project
        .folder
        .read("cdc.toml")
        .replace("[source]", "[source]\nmessages = 'relayed.*'");
    source.project.folder.write("cdc.toml", config);
    source.catch_up();
    let statements = [
        "INSERT INTO t VALUES (1); INSERT INTO events VALUES (1, 'paid', 'ann', 'one'), (2, 'paid', 'ann', NULL)",
        r"SELECT pg_logical_emit_message(true, 'relayed.note', 'two'); INSERT INTO events VALUES (3, 'raw', NULL, '\xff')",
    ];
    source.each(&statements).await;
    source.catch_up();
    source.project.request_snapshot("*");
    source.catch_up();
    source.assert_verified();
    assert_eq!(
        ClickHouse::shared().lines(&format!("SHOW TABLES FROM {}", source.name)).await,
        ["t"]
    );

    let paid = kafka.read("relayed.paid");
    let brief =
        paid.iter().map(|it| (it.key.as_deref(), it.value.as_deref(), &*it.headers["event"]));
    assert_eq!(Vec::from_iter(brief), [(Some("ann"), Some("one"), "1"), (Some("ann"), None, "2")]);
    assert_eq!(
        Vec::from_iter(kafka.read("relayed.note").into_iter().map(|it| it.value)),
        [Some("two".into())]
    );

    for (queue, bodies) in
        [("paid", &[&b"one"[..], b""][..]), ("note", &[b"two"]), ("raw", &[b"\xff"])]
    {
        let messages = rabbitmq.drain(&format!("relayed.{queue}")).await;
        assert_eq!(Vec::from_iter(messages.iter().map(|it| &it.data[..])), bodies);
        let headers = messages[0].properties.headers().as_ref().unwrap();
        assert_eq!(
            [headers.contains_key("event"), headers.contains_key("cdc.key")],
            [queue != "note", queue == "paid"]
        );
    }

    let lines = source.project.changes();
    let brief = lines.iter().map(|it| {
        json!([
            it["op"],
            it["topic"],
            it["key"],
            it["payload"],
            it["payload_base64"],
            it["headers"]
        ])
    });
    let expected = json!([
        ["message", "relayed.paid", "ann", "one", null, {"event": "1"}],
        ["message", "relayed.paid", "ann", null, null, {"event": "2"}],
        ["message", "relayed.note", null, "two", null, {}],
        ["message", "relayed.raw", null, null, "/w==", {"event": "3"}],
    ]);
    assert_eq!(serde_json::Value::from_iter(brief), expected);

    source.each(&["INSERT INTO events VALUES (4, repeat('x', 300), NULL, 'long')"]).await;
    source.catch_up();
    let name = format!("_relayed.{}", "x".repeat(192));
    assert_eq!((kafka.read(&name).len(), rabbitmq.drain(&name).await.len()), (1, 1));
}
