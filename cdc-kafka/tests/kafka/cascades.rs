//! A mirror behind Kafka gets what MySQL's foreign keys change unlogged.

use cdc_testkit::{ClickHouse, Kafka, Mirror, eventually, topics, users};
use fastrand::Rng;

use super::scale_out::{Consumer, converges};

/// A chain with a composite key, a self-reference and a `SET NULL`.
async fn shop(name: &str, settings: &str) -> Mirror {
    let setup = format!(
        "{}; CREATE TABLE users (id int PRIMARY KEY);
         CREATE TABLE orders (id int, user int, part_of int, PRIMARY KEY (user, id), UNIQUE (id),
             FOREIGN KEY (user) REFERENCES users (id) ON DELETE CASCADE ON UPDATE CASCADE,
             FOREIGN KEY (part_of) REFERENCES orders (id) ON DELETE CASCADE);
         CREATE TABLE items (id int PRIMARY KEY, user int, of_order int, packer int,
             FOREIGN KEY (user, of_order) REFERENCES orders (user, id) ON DELETE CASCADE ON UPDATE CASCADE,
             FOREIGN KEY (packer) REFERENCES users (id) ON DELETE SET NULL);
         INSERT INTO users SELECT n FROM numbers WHERE n < 200;
         INSERT INTO orders SELECT n, n DIV 2, NULL FROM numbers WHERE n < 400;
         UPDATE orders SET part_of = id - 3 WHERE id % 10 IN (3, 6);
         INSERT INTO items SELECT n, n DIV 4, n DIV 2, n * 7 % 200 FROM numbers WHERE n < 800; DROP TABLE numbers",
        users::numbers()
    );
    topics::following(name, &setup, settings).await
}

fn catch_up(source: &Mirror, keys: &str) -> String {
    let (kafka, clickhouse) = (Kafka::shared().url(), ClickHouse::shared());
    let log = source.catch_up();
    topics::to_clickhouse(&source.name, &kafka, keys, clickhouse.url(), "").catch_up();
    log
}

#[tokio::test(flavor = "multi_thread")]
async fn chains_are_followed_in_commit_order_with_no_table_read_again() {
    let mut source = shop("chain", "partitions = 3").await;
    source
        .each(&[
            "UPDATE items SET user = 50, of_order = 100 WHERE id = 1",
            "UPDATE items SET user = 0, of_order = 0 WHERE id = 400",
            "DELETE FROM users WHERE id < 20",
            "INSERT INTO users VALUES (0); INSERT INTO orders VALUES (0, 0, NULL); INSERT INTO items VALUES (0, 0, 0, 0)",
            "DELETE FROM orders WHERE id = 60",
        ])
        .await;
    let log = catch_up(&source, "");
    assert!(!log.contains("again"), "{log}");
    assert_eq!(source.difference(ClickHouse::shared()).await, None);

    source
        .each(&[
            "UPDATE IGNORE users SET id = -id WHERE id > 100",
            "UPDATE items SET packer = NULL",
            "UPDATE users SET id = 999 WHERE id = 70",
        ])
        .await;
    assert!(catch_up(&source, "").contains("cascade_read_again"));
    assert_eq!(source.difference(ClickHouse::shared()).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_parent_costs_no_read_where_its_child_has_one_partition() {
    let tables = "CREATE TABLE p (id int PRIMARY KEY);
        CREATE TABLE c (id int PRIMARY KEY, p int, n int, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE)";
    let mut source =
        topics::following("alone", tables, "partitions = 3\npartition_by = 'table'").await;
    for id in 0..100 {
        let (parent, gone) = (id % 7, (id + 3) % 7);
        let sql = format!(
            "INSERT IGNORE INTO p VALUES ({parent}); INSERT INTO c VALUES ({id}, {parent}, 0); DELETE FROM p WHERE id = {gone}"
        );
        source.each(&[&sql]).await;
    }
    let partial = "SET binlog_row_image = MINIMAL; INSERT INTO p VALUES (10), (11); INSERT INTO c VALUES (100, 10, 0);
        UPDATE c SET n = 1 WHERE id = 100; DELETE FROM p WHERE id = 11; INSERT INTO p VALUES (11);
        UPDATE c SET p = 11 WHERE id = 100";
    source.each(&[partial]).await;
    // The second group takes the messages again, and finds the mirror ahead of it.
    for group in ["", "group = 'alone_again'"] {
        let log = catch_up(&source, group);
        assert!(!log.contains("again"), "{log}");
        assert_eq!(source.difference(ClickHouse::shared()).await, None);
        source.each(&["UPDATE c SET n = n + 1 WHERE id = 100"]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_of_the_consumers_and_the_writer_leave_no_orphan() {
    let seed = std::env::var("CDC_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (kafka, mut random) = (Kafka::shared().url(), Rng::with_seed(seed));
    let mut source = shop(&format!("killed{seed}"), "partitions = 3").await;
    let mut writer = source.spawn();
    let mut consumers = [(); 2].map(|()| Consumer::start(&source, &kafka, ""));
    converges(&mut source, &mut consumers, "at first").await;
    for round in 0..6 {
        let (user, item) = (random.u32(..200), random.u32(..800));
        let statements = format!(
            "UPDATE IGNORE items SET user = {user}, of_order = {user} * 2 WHERE id = {item};
             DELETE FROM users WHERE id BETWEEN {user} AND {user} + 5; INSERT INTO users VALUES ({user});
             INSERT INTO orders VALUES ({user} * 2, {user}, NULL); UPDATE items SET packer = {user} WHERE id % 50 = {round}"
        );
        source.each(&[&statements]).await;
        tokio::time::sleep(std::time::Duration::from_millis(random.u64(..1500))).await;
        match round {
            1 | 3 => consumers[random.usize(..2)] = Consumer::start(&source, &kafka, ""),
            4 => {
                converges(&mut source, &mut consumers, "after the consumers' kills").await;
                assert!(!source.project.folder.read("log").contains("again"));
            }
            5 => {
                drop(writer);
                writer = source.spawn();
            }
            _ => {}
        }
    }
    converges(&mut source, &mut consumers, "at last").await;
    assert!(writer.exited().is_none());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_stops_at_one_that_its_writer_has_not_provided_for() {
    let (kafka, clickhouse) = (Kafka::shared().url(), ClickHouse::shared());
    let mut source = shop("orphans", "reread_cascades = false").await;
    source.each(&["DELETE FROM users WHERE id = 1"]).await;
    source.catch_up();
    topics::to_clickhouse(&source.name, &kafka, "", clickhouse.url(), "")
        .stops_with("set reread_cascades = true on the topic's writer");

    topics::configure(&source, &kafka, "reread_cascades = true");
    source.project.request_snapshot("*");
    catch_up(&source, "skip_cascades = true");
    source.each(&["DELETE FROM users WHERE id = 2"]).await;
    catch_up(&source, "");
    assert_eq!(source.difference(clickhouse).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumer_follows_into_a_mirror_that_another_has_altered() {
    let kafka = Kafka::shared().url();
    let mut source = shop("altered", "partitions = 2").await;
    let _writer = source.spawn();
    let mut consumers = [(); 2].map(|()| Consumer::start(&source, &kafka, ""));
    eventually("both have partitions", async || Kafka::shared().members(&source.name) == 2).await;
    converges(&mut source, &mut consumers, "at first").await;
    source.each(&["ALTER TABLE orders ADD n int; ALTER TABLE items ADD due date; DELETE FROM users WHERE id = 9"]).await;
    converges(&mut source, &mut consumers, "new columns").await;
    // Only one consumer gets that row, and adds a column to keep its date.
    for id in [100, 101, 102] {
        let statements = format!(
            "ALTER TABLE items ADD d{id} date; UPDATE items SET d{id} = '2020-01-01' WHERE id > 700;
             UPDATE items SET d{id} = '0000-00-00' WHERE id = {id}; DELETE FROM users WHERE id = {id} * 7 % 200"
        );
        source.each(&[&statements]).await;
        let sql = format!(
            "SELECT _cdc_unfit_d{id} FROM {}.items FINAL WHERE id = {id} AND packer IS NULL",
            source.name
        );
        eventually("it has kept its date", async || {
            ClickHouse::shared().try_query(&sql).await.is_ok_and(|it| it == b"0000-00-00\n")
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writer_whose_state_is_restored_leaves_no_orphan() {
    let mut source = shop("rewound", "").await;
    source.project.back_up_state(None);
    let statements =
        ["INSERT INTO items VALUES (-1, 1, 2, NULL)", "DELETE FROM users WHERE id = 1"];
    source.each(&statements).await;
    assert!(!catch_up(&source, "").contains("again"));
    source.project.restore_state();
    catch_up(&source, "");
    assert_eq!(source.difference(ClickHouse::shared()).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn nor_does_one_that_stops_before_it_has_replayed_the_chain() {
    let mut source = shop("rewound_twice", "").await;
    source.each(&["CREATE TABLE notes (id int PRIMARY KEY, body text)"]).await;
    catch_up(&source, "");
    source.project.back_up_state(None);
    let statements = [
        "INSERT INTO notes VALUES (1, repeat('a', 9000))",
        "INSERT INTO items VALUES (-1, 1, 2, NULL)",
        "DELETE FROM users WHERE id = 1",
    ];
    source.each(&statements).await;
    assert!(!catch_up(&source, "").contains("again"));
    source.project.restore_state();
    let kafka = Kafka::shared().url();
    topics::configure(&source, &kafka, "properties = { 'message.max.bytes' = '8000' }");
    source.stops_with("too large");
    topics::configure(&source, &kafka, "");
    catch_up(&source, "");
    assert_eq!(source.difference(ClickHouse::shared()).await, None);
}
