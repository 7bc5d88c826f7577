//! Canal's flat messages.

use cdc_testkit::{
    ClickHouse, Kafka, Message,
    topics::{following, reader, to_clickhouse},
};
use serde_json::{Value, json};

#[tokio::test(flavor = "multi_thread")]
async fn messages_have_canals_fields_and_the_servers_own_text() {
    let table = "CREATE TABLE t (a int unsigned, b varchar(9), d decimal(6,2), f double, e enum('x','y'), \
        s set('p','q','r'), bin varbinary(4), z date, at timestamp(3) NULL, tm time(2), y year, note text, \
        PRIMARY KEY (b, a))";
    let settings = "format = 'canal'\ntime_zone = 'Asia/Shanghai'\ntopic = 'flat'\npartitions = 2";
    let mut source = following("flat", table, settings).await;
    let insert = "INSERT INTO t VALUES \
        (1, 'é', 1.5, 1e10, 'y', 'p,r', x'00ff', '0000-00-00', '2024-02-29 20:00:00.5', '-1:02:03.4', 0, NULL), \
        (2, '', -0.01, 0.25, 'x', '', '', '2024-02-29', NULL, '838:00:00', 2024, 'n')";
    source.each(&[insert, "SET time_zone = '+08:00'"]).await;
    let printed = "SELECT JSON_OBJECT('a', CONCAT(a), 'b', b, 'd', CONCAT(d), 'f', f, 'e', CONCAT(e + 0), \
        's', CONCAT(s + 0), 'bin', CONVERT(bin USING latin1), 'z', CONCAT(z), 'at', CONCAT(at), \
        'tm', CONCAT(tm), 'y', LPAD(y, 4, '0'), 'note', note) FROM t ORDER BY a";
    let mut rows: Vec<Value> =
        source.session.texts(printed).await.iter().map(|it| it.parse().unwrap()).collect();
    let doubles: Vec<_> = rows.iter().map(|row| row["f"].to_string()).collect();
    rows.iter_mut()
        .zip(Kafka::ask_java("double", &doubles))
        .for_each(|(row, text)| row["f"] = text.into());
    let ddl = [
        ("ALTER", "ALTER TABLE t ADD n int"),
        ("CINDEX", "CREATE INDEX i ON t (n)"),
        ("DINDEX", "DROP INDEX i ON t"),
        ("TRUNCATE", "TRUNCATE TABLE `flat_mysql`.`t`"),
        ("RENAME", "RENAME TABLE t TO u"),
        ("ERASE", "DROP TABLE u"),
    ];
    source
        .each(&["UPDATE t SET note = 'new', a = 7 WHERE a = 1", "DELETE FROM t WHERE a = 2"])
        .await;
    source.each(&ddl.map(|(_, sql)| sql)).await;
    source.catch_up();

    let sent = Kafka::shared().read("flat");
    assert!(sent.iter().all(|message| message.key.is_none() && message.partition == 0));
    let mut messages: Vec<_> = sent.iter().map(Message::json).collect();
    for message in &mut messages {
        let [id, es, ts] = ["id", "es", "ts"].map(|name| message[name].take().as_u64().unwrap());
        assert!(
            id > 0
                && es <= ts
                && ts < es + 600_000
                && ts.abs_diff(sent[0].timestamp.unwrap() as u64) < 600_000
        );
    }
    let mut expected = json!({
        "id": null, "es": null, "ts": null, "database": "flat_mysql", "table": "t", "gtid": "",
        "type": "INSERT", "isDdl": false, "sql": "", "pkNames": ["a", "b"], "data": rows, "old": null,
        "mysqlType": {
            "a": "int unsigned", "b": "varchar(9)", "d": "decimal(6,2)", "f": "double", "e": "enum('x','y')",
            "s": "set('p','q','r')", "bin": "varbinary(4)", "z": "date", "at": "timestamp(3)",
            "tm": "time(2)", "y": "year", "note": "text",
        },
        "sqlType": {
            "a": -5, "b": 12, "d": 3, "f": 8, "e": 4, "s": -7, "bin": 2004, "z": 91, "at": 93, "tm": 92,
            "y": 12, "note": 2005,
        },
    });
    assert_eq!(messages[1], expected);
    assert!(
        sent[1].value.as_ref().unwrap().starts_with(r#"{"data":[{"a":"1","b":"é","d":"1.50","#)
    );
    (expected["type"], expected["data"]) = (json!("DELETE"), json!([rows[1]]));
    assert_eq!(messages[3], expected);
    (rows[0]["a"], rows[0]["note"]) = (json!("7"), json!("new"));
    (expected["type"], expected["data"]) = (json!("UPDATE"), json!([rows[0]]));
    expected["old"] = json!([{"a": "1", "note": null}]);
    assert_eq!(messages[2], expected);

    let statements = [&messages[..1], &messages[4..]].concat();
    assert_eq!(statements.len(), 1 + ddl.len());
    for (message, (kind, sql)) in statements.iter().zip([("CREATE", table)].iter().chain(&ddl)) {
        assert_eq!(
            [&message["type"], &message["isDdl"], &message["data"]],
            [&json!(kind), &json!(true), &Value::Null]
        );
        assert!(
            message["sql"]
                .as_str()
                .unwrap()
                .replace(['`', '"'], "")
                .starts_with(&sql.replace('`', "")),
            "{message}"
        );
    }
}

/// As Canal itself writes them, with no headers.
pub(super) fn foreign(
    database: &str,
    kind: &str,
    data: Value,
    old: Value,
    partition: i32,
) -> Message {
    let names = data[0].as_object().into_iter().flat_map(|row| row.keys());
    let declared =
        |name: &String| (name.clone(), json!(if name == "id" { "int(11)" } else { "varchar(20)" }));
    let flat = json!({
        "data": data, "database": database, "es": 1_798_211_000_000u64, "id": 3, "isDdl": data.is_null(),
        "mysqlType": Value::Object(names.map(declared).collect()), "old": old, "pkNames": ["id"], "sql": "",
        "sqlType": {}, "table": "t", "ts": 1_798_211_000_123u64, "type": kind,
    });
    Message { partition, ..Message::of(flat) }
}

#[tokio::test(flavor = "multi_thread")]
async fn canals_own_messages_are_mirrored_in_whatever_shapes_they_come() {
    let (kafka, clickhouse) = (Kafka::shared(), ClickHouse::shared());
    kafka.create("theirs.t", 2, &[]).await;
    let message = |kind, data, old, partition| foreign("theirs", kind, data, old, partition);
    let reader = to_clickhouse("theirs", &kafka.url(), "format = 'canal'", clickhouse.url(), "");
    let mirrored = async || {
        reader.catch_up();
        clickhouse.lines("SELECT id, a, b FROM theirs.t FINAL ORDER BY id").await
    };
    kafka.send(
        "theirs.t",
        &[
            message(
                "INSERT",
                json!([{"id": "1", "a": "x"}, {"id": "2", "a": "y"}]),
                Value::Null,
                0,
            ),
            message("ALTER", Value::Null, Value::Null, 0),
            // One row takes the key that the next then leaves.
            message(
                "UPDATE",
                json!([{"id": "3", "a": "y", "b": null}, {"id": "4", "a": "y", "b": "new"}]),
                json!([{"id": "2"}, {"id": "3", "b": null}]),
                0,
            ),
        ],
    );
    assert_eq!(mirrored().await, ["1\tx\t\\N", "4\ty\tnew"]);
    kafka.send("theirs.t", &[message("INSERT", json!([{"id": "9", "a": "late"}]), Value::Null, 1)]);
    assert_eq!(mirrored().await, ["1\tx\t\\N", "4\ty\tnew", "9\tlate\t\\N"]);

    kafka.send("theirs.t", &[message("TRUNCATE", Value::Null, Value::Null, 0)]);
    let log = reader.try_catch_up().stderr;
    assert!(
        cdc_testkit::text(&log).contains("theirs.t[0] at offset 3: it is about all of theirs.t")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn ddl_that_changes_existing_rows_stops_a_mirror_and_no_other_sink() {
    let (kafka, clickhouse) = (Kafka::shared(), ClickHouse::shared());
    let table = "CREATE TABLE t (id int PRIMARY KEY)";
    let mut source = following("erased", table, "format = 'canal'").await;
    source.each(&["INSERT INTO t VALUES (1)", "ALTER TABLE t ADD a int, ADD INDEX (a)"]).await;
    source.each(&["INSERT INTO t VALUES (2, 2)", "DROP TABLE t", table]).await;
    source.each(&["INSERT INTO t VALUES (3)"]).await;
    source.catch_up();

    let (name, topic) = (&source.name, format!("{}.t", source.name));
    let settings = format!("topics = '{topic}'\nformat = 'canal'");
    let messages = reader("erased", &settings);
    messages.catch_up();
    assert!(messages.folder.read("changes.jsonl").contains("DROP TABLE"));

    let mirror = to_clickhouse(name, &kafka.url(), "format = 'canal'", clickhouse.url(), "");
    mirror.stops_with("cannot follow in this format: DROP TABLE");
    mirror.stops_with(&format!("--topic {topic}:0 --reset-offsets --to-offset 5"));
    let rows = format!("SELECT id FROM {topic} FINAL ORDER BY id");
    assert_eq!(clickhouse.lines(&rows).await, ["1", "2"]);

    clickhouse.lines(&format!("DROP TABLE {topic}")).await;
    kafka.reset_offset(name, &topic, 5);
    mirror.catch_up();
    assert_eq!(clickhouse.lines(&rows).await, ["3"]);
}
