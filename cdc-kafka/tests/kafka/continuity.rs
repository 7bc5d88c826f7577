//! A group that resumes either has every message since its position, in order, or stops.

use cdc_testkit::{Kafka, Message, Project, eventually, topics::reader};
use serde_json::{Value, json};

use super::{
    canal::foreign,
    source::{ids, insert},
};

const STORE: &str = "[offsets]\npath = 'state'";

/// A topic, and a group of the same name that has not run.
async fn new_reader(name: &str, partitions: i32, rest: &str) -> Project {
    Kafka::shared().create(name, partitions, &[]).await;
    reader(name, &format!("topics = '{name}'\nformat = 'canal'\n{rest}"))
}

/// Has it start, and then read the row 1.
fn read_first_row(reader: &Project, topic: &str) {
    reader.catch_up();
    Kafka::shared().send(topic, &[insert(1)]);
    reader.catch_up();
}

/// Has a reader log in with this account from now on.
pub(super) fn log_in(reader: &Project, user: &str, password: &str) {
    let kafka = Kafka::shared();
    let (url, authority) = kafka.secure_url();
    let url = format!(
        "{url}?security.protocol=SASL_SSL&sasl.mechanism=SCRAM-SHA-256&sasl.username={user}\
         &sasl.password={password}&ssl.ca.location={}",
        authority.display()
    );
    reader.folder.write("cdc.toml", reader.folder.read("cdc.toml").replace(&kafka.url(), &url));
}

/// A reader that has not run, with an account that cannot back up its offsets.
async fn read_only_reader(name: &str, rest: &str) -> Project {
    let reader = new_reader(name, 1, rest).await;
    Kafka::shared().grant_reading(name);
    log_in(&reader, "reader", "hunter2");
    reader
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recreated_topic_stops_it_until_its_offsets_are_reset() {
    let kafka = Kafka::shared();
    let readers = [
        new_reader("remade0", 1, "start = 'latest'").await,
        new_reader("remade1", 1, STORE).await,
        read_only_reader("remade2", STORE).await,
    ];
    for (case, reader) in readers.into_iter().enumerate() {
        let name = format!("remade{case}");
        read_first_row(&reader, &name);
        kafka.recreate(&name).await;
        kafka.send(&name, &[insert(2), insert(3)]);
        for _ in 0..2 {
            reader.stops_with(&format!("topic {name} was deleted and created again"));
        }
        assert_eq!(ids(&reader), [1]);

        kafka.reset_offset(&name, &name, 0);
        reader.catch_up();
        kafka.send(&name, &[insert(4)]);
        reader.catch_up();
        assert_eq!(ids(&reader), [1, 2, 3, 4]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_topic_that_is_recreated_under_a_running_reader_stops_it() {
    let kafka = Kafka::shared();
    let reader = new_reader("swapped", 1, "").await;
    kafka.send("swapped", &[insert(1)]);
    let mut process = reader.start();
    eventually("it has read", async || kafka.committed("swapped", "swapped") == 1).await;
    // It never sees the topic gone, and its offset is in the new one's range.
    process.signal("STOP");
    kafka.recreate("swapped").await;
    kafka.send("swapped", &[insert(2), insert(3)]);
    process.signal("CONT");
    assert!(!process.wait().await.success());
    let (log, expected) =
        (reader.folder.read("log"), "topic swapped was deleted and created again");
    assert!(log.contains(expected), "{log}");
    reader.stops_with(expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_group_whose_offsets_expired_goes_on_where_it_was_unless_its_messages_did_too() {
    let kafka = Kafka::shared();
    let readers = [
        new_reader("idle0", 1, "").await,
        new_reader("idle1", 1, "start = 'latest'").await,
        read_only_reader("idle2", &format!("start = 'latest'\n{STORE}")).await,
    ];
    for (case, reader) in readers.into_iter().enumerate() {
        let name = format!("idle{case}");
        read_first_row(&reader, &name);
        kafka.forget_group(&name).await;
        kafka.send(&name, &[insert(2)]);
        reader.catch_up();
        assert_eq!(ids(&reader), [1, 2]);

        kafka.forget_group(&name).await;
        kafka.send(&name, &[insert(3), insert(4)]);
        kafka.expire(&name, 3).await;
        reader.stops_with(&format!("is at offset 2 of {name}[0], which now goes from 3 to 4"));
        assert_eq!(ids(&reader), [1, 2]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn with_no_backup_and_no_offset_store_it_runs_only_while_the_group_has_offsets() {
    let kafka = Kafka::shared();
    let reader = read_only_reader("unbacked", "start = 'latest'").await;
    let expected = "cannot back up the group's offsets in topic cdc-checkpoints-group.unbacked";
    reader.stops_with(expected);
    kafka.reset_offset("unbacked", "unbacked", 0);
    read_first_row(&reader, "unbacked");

    kafka.forget_group("unbacked").await;
    kafka.send("unbacked", &[insert(2)]);
    reader.stops_with(expected);
    assert_eq!(ids(&reader), [1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn expired_offsets_stop_it_if_the_broker_gave_no_topic_id() {
    let (kafka, backup) = (Kafka::shared(), "cdc-checkpoints-group.nameless");
    let reader = new_reader("nameless", 1, "").await;
    read_first_row(&reader, "nameless");
    // As a broker before 2.8 leaves it.
    let latest = kafka.read(backup).pop().unwrap();
    let mut entry = latest.json();
    assert!(entry["value"]["topic"]["id"].take().is_string());
    kafka.send(backup, &[Message { key: latest.key, ..Message::of(entry) }]);
    kafka.forget_group("nameless").await;
    reader.stops_with("group nameless has lost its offset of nameless[0]");

    kafka.reset_offset("nameless", "nameless", 1);
    kafka.send("nameless", &[insert(2)]);
    reader.catch_up();
    assert_eq!(ids(&reader), [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_password_or_a_missing_right_is_not_retried() {
    let mistaken = new_reader("denied", 1, "").await;
    log_in(&mistaken, "cdc", "hunter3");
    mistaken.stops_with("check the properties sasl.username and sasl.password");

    let stranger = read_only_reader("allowed", &format!("group = 'denied'\n{STORE}")).await;
    stranger.stops_with("grant the account that right");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_first_topic_that_is_newer_than_the_group_is_read_whole() {
    let reader = reader("early", "topics = 'early'\nformat = 'canal'\nstart = 'latest'");
    reader.catch_up();
    Kafka::shared().create("early", 1, &[]).await;
    Kafka::shared().send("early", &[insert(1)]);
    reader.catch_up();
    assert_eq!(ids(&reader), [1]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_checkpoint_of_the_first_format_resumes() {
    let reader = new_reader("upgraded", 1, STORE).await;
    Kafka::shared().send("upgraded", &[insert(1), insert(2)]);
    let value =
        json!({"group": "old", "partitions": [[["upgraded", 0], {"offset": 1, "progress": 0}]]});
    let cursor = json!({"source": "Kafka", "format": 1, "value": value});
    reader.catch_up();
    let path = "state/upgraded/checkpoint.json";
    let mut checkpoint: Value = reader.folder.read(path).parse().unwrap();
    checkpoint["cursor"] = cursor.to_string().into();
    reader.folder.write(path, checkpoint.to_string());
    reader.folder.write("changes.jsonl", "");
    // This group has no offsets, so only the checkpoint can say where it is.
    let config = reader.folder.read("cdc.toml").replace("[offsets]", "group = 'old'\n[offsets]");
    reader.folder.write("cdc.toml", config);
    reader.catch_up();
    assert_eq!(ids(&reader), [2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn another_tools_topic_that_gains_partitions_stops_it() {
    let kafka = Kafka::shared();
    let reader = new_reader("widened", 1, "").await;
    read_first_row(&reader, "widened");
    kafka.grow("widened", 2).await;
    kafka.send("widened", &[Message { partition: 1, ..insert(2) }]);
    reader.stops_with("topic widened has more partitions than the 1 that it had");
    assert_eq!(ids(&reader), [1]);

    kafka.reset_offset("widened", "widened", 1);
    reader.catch_up();
    assert_eq!(ids(&reader), [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn another_tools_change_of_key_stops_it_unless_tables_keep_to_one_partition() {
    let stopping = new_reader("rekeyed", 2, "").await;
    let update = foreign("db", "UPDATE", json!([{"id": "2"}]), json!([{"id": "1"}]), 1);
    Kafka::shared().send("rekeyed", &[insert(1), update]);
    stopping.stops_with("a row of db.t has a new key in rekeyed[1]");
    assert!(!ids(&stopping).contains(&2));

    let declared =
        reader("rekeyed", "topics = 'rekeyed'\nformat = 'canal'\npartition_by = 'table'");
    declared.catch_up();
    assert!(ids(&declared).contains(&2));
}
