//! Which messages are read, and those that cannot be.

use std::time::{Duration, SystemTime};

use cdc_testkit::{Kafka, Message, Project, eventually, topics::reader};
use serde_json::{Value, json};

use super::canal::foreign;

pub(super) fn insert(id: u32) -> Message {
    foreign("db", "INSERT", json!([{"id": id.to_string()}]), Value::Null, 0)
}

pub(super) fn ids(reader: &Project) -> Vec<u64> {
    let mut ids: Vec<_> =
        reader.changes().iter().map(|it| it["key"]["id"].as_u64().unwrap()).collect();
    ids.sort();
    ids
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_group_starts_at_the_earliest_the_latest_or_a_time() {
    let kafka = Kafka::shared();
    kafka.create("starts", 2, &[]).await;
    let at = |hours: u64| SystemTime::now() - Duration::from_secs(3600 * hours);
    let millis = |hours| jiff::Timestamp::try_from(at(hours)).unwrap().as_millisecond();
    let old =
        |id, hours, partition| Message { timestamp: Some(millis(hours)), partition, ..insert(id) };
    kafka.send("starts", &[old(1, 5, 0), old(2, 2, 0), old(3, 4, 1)]);
    let time = format!("start_at_time = '{}'", jiff::Timestamp::try_from(at(3)).unwrap());
    let cases = [("", &[1, 2, 3, 4, 5][..]), ("start = 'latest'", &[4, 5]), (&time, &[2, 4, 5])];
    let readers = [0, 1, 2].map(|index| {
        reader(
            "starts",
            &format!(
                "topics = ['starts*']\nformat = 'canal'\ngroup = 'starts{index}'\n{}",
                cases[index].0
            ),
        )
    });
    readers.iter().for_each(|reader| drop(reader.catch_up()));

    // A topic that is newer than the group is read whole.
    kafka.create("starts.later", 1, &[]).await;
    kafka.send("starts.later", &[insert(4)]);
    kafka.send("starts", &[old(5, 0, 1)]);
    for (reader, (_, expected)) in readers.iter().zip(cases) {
        reader.catch_up();
        assert_eq!(ids(reader), expected);
        assert!(!reader.folder.join("state").exists());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn topics_go_by_names_and_patterns_and_new_ones_are_found() {
    let kafka = Kafka::shared();
    for (id, topic) in (1..).zip([
        "picked.a",
        "picked.b",
        "picked.tmp1",
        "pickedXc",
        "named",
        "named2",
        "shard_07",
    ]) {
        kafka.create(topic, 1, &[]).await;
        kafka.send(topic, &[insert(id)]);
    }
    let settings = r"topics = ['picked.*', 'named', '/shard_\d+/', 'missing']
        exclude_topics = ['*.tmp?', 'picked.b']
        format = 'canal'
        properties.topic.metadata.refresh.interval.ms = 200";
    let reader = reader("picked", settings);
    let mut process = reader.start();
    reader.logs("no topic matches missing yet").await;
    kafka.create("picked.new", 1, &[]).await;
    kafka.send("picked.new", &[insert(8)]);
    eventually("it reads the new topic", async || {
        reader.folder.read("changes.jsonl").matches('\n').count() >= 4
    })
    .await;
    process.signal("TERM");
    assert!(process.wait().await.success());
    assert_eq!(ids(&reader), [1, 5, 7, 8]);
    assert_eq!(kafka.committed("picked", "picked.new"), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_cannot_be_read_is_named_or_set_aside() {
    let kafka = Kafka::shared();
    kafka.create("faulty", 1, &[]).await;
    let half = foreign("db", "INSERT", json!([{"id": "7"}, {"id": "seven"}]), Value::Null, 0);
    let half =
        Message { key: Some("k".into()), headers: [("h".into(), "v".into())].into(), ..half };
    kafka.send("faulty", &[insert(1), half.clone(), Message::of("{"), insert(2)]);
    let stopping = reader("faulty", "topics = ['faulty*']\nformat = 'canal'");
    for _ in 0..2 {
        stopping.stops_with("faulty[0] at offset 1: db.t, column id: \"seven\" is not a i32");
        assert_eq!((ids(&stopping), kafka.committed("faulty", "faulty")), (vec![1], 1));
    }

    let going_on = reader(
        "faulty",
        "topics = ['faulty*']\nformat = 'canal'\ndead_letter_topic = 'faulty.dead'",
    );
    going_on.catch_up();
    going_on.catch_up();
    assert_eq!(ids(&going_on), [2]);
    let dead = kafka.read("faulty.dead");
    assert_eq!((dead.len(), &dead[0].key, &dead[0].value), (2, &half.key, &half.value));
    assert_eq!(
        (&*dead[0].headers["h"], &*dead[0].headers["cdc.from"]),
        ("v", "faulty[0] at offset 1")
    );
    assert!(dead[1].headers["cdc.error"].starts_with("it is not a Canal flat message"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_foreign_message_has_the_same_id_and_version_for_every_reader() {
    let kafka = Kafka::shared();
    kafka.create("stable", 1, &[]).await;
    let two = foreign("db", "INSERT", json!([{"id": "2"}, {"id": "3"}]), Value::Null, 0);
    kafka.send("stable", &[insert(1), two, insert(4)]);
    let [first, second] = ["stable1", "stable2"].map(|name| {
        let reader = reader(name, "topics = 'stable'\nformat = 'canal'");
        reader.catch_up();
        reader.changes()
    });
    assert_eq!(first, second);
    let versions: Vec<u64> =
        first.iter().map(|it| it["version"].as_str().unwrap().parse().unwrap()).collect();
    assert_eq!(versions, [0, 1 << 20, (1 << 20) + 1, 2 << 20]);
    assert_eq!(first.iter().map(|it| &it["id"]).collect::<std::collections::HashSet<_>>().len(), 4);
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_that_expired_unread_are_an_error() {
    let kafka = Kafka::shared();
    kafka.create("expiring", 1, &[]).await;
    kafka.send("expiring", &[insert(1)]);
    let reader = reader("expiring", "topics = 'expiring'\nformat = 'canal'");
    reader.catch_up();
    kafka.send("expiring", &[insert(2), insert(3)]);
    kafka.expire("expiring", 2).await;
    reader.stops_with("is at offset 1 of expiring[0], which now goes from 2 to 3");
    assert_eq!(ids(&reader), [1]);
}
