//! A database, Kafka, several consumers and ClickHouse.

use std::time::{Duration, Instant};

use cdc_testkit::{
    ClickHouse, Kafka, Mirror, MySql, Postgres, Process, Project, Server, TEST_TIMEOUT, eventually,
    mix::{Ddl, Mix, OVERRIDES},
    topics::{capture, following, to_clickhouse},
};
use fastrand::Rng;

pub(super) const QUICK_GROUP: &str = "properties = { session.timeout.ms = 2000, heartbeat.interval.ms = 200, \
    topic.metadata.refresh.interval.ms = 500 }";

pub(super) struct Consumer {
    project: Project,
    process: Process,
}

impl Consumer {
    pub(super) fn start(source: &Mirror, kafka: &str, format: &str) -> Self {
        let (settings, sink) =
            (format!("{format}\n{QUICK_GROUP}"), format!("flush_interval = '50ms'\n{OVERRIDES}"));
        let project =
            to_clickhouse(&source.name, kafka, &settings, ClickHouse::shared().url(), &sink);
        Self { process: project.start(), project }
    }
}

pub(super) async fn converges(
    source: &mut Mirror,
    consumers: &mut [Consumer],
    when: impl std::fmt::Debug,
) {
    let started = Instant::now();
    while let Some(difference) = source.difference(ClickHouse::shared()).await {
        let is_running = consumers.iter_mut().all(|consumer| consumer.process.exited().is_none());
        let projects = consumers.iter().map(|consumer| &consumer.project).chain([&source.project]);
        let logs: Vec<_> = projects.map(|project| project.folder.read("log")).collect();
        assert!(
            is_running && started.elapsed() < TEST_TIMEOUT,
            "{when:?}: {difference}\n{}",
            logs.join("\n\n")
        );
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

async fn survives(server: &impl Server) {
    let seed = std::env::var("CDC_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut kafka, mut random) = (Kafka::start(), Rng::with_seed(seed));
    let once = format!("partitions = 4\nexactly_once = {}", u64::is_multiple_of(seed, 2));
    let mut source = capture(server, "scaled", "SELECT 1", &kafka.url(), &once).await;
    let mut mix = Mix::create(&mut source, seed).await;
    let mut producer = source.spawn();
    let mut consumers = [(); 2].map(|()| Consumer::start(&source, &kafka.url(), ""));
    converges(&mut source, &mut consumers, "at first").await;

    // The others need the table read again, which a consumer cannot do.
    let all =
        mix.shuffled_ddl().into_iter().filter(|ddl| !matches!(ddl, Ddl::Retype | Ddl::WidenKey));
    for (round, ddl) in all.enumerate() {
        mix.write(&mut source, 15).await;
        mix.alter(&mut source, ddl).await;
        mix.write(&mut source, 15).await;
        tokio::time::sleep(Duration::from_millis(random.u64(..600))).await;
        match round {
            5 => {
                kafka.kill();
                mix.write(&mut source, 15).await;
                kafka.launch();
            }
            2 | 9 => {
                drop(producer);
                producer = source.spawn();
            }
            _ if round % 3 == 1 => {
                consumers[random.usize(..2)] = Consumer::start(&source, &kafka.url(), "")
            }
            _ => {}
        }
        if round % 3 == 2 {
            converges(&mut source, &mut consumers, ddl).await;
        }
    }
    eventually("both have partitions", async || kafka.members(&source.name) == 2).await;
    assert!(producer.exited().is_none());
}

#[tokio::test(flavor = "multi_thread")]
async fn from_mysql_the_mirror_survives_kills_of_consumers_the_producer_and_the_broker() {
    survives(MySql::shared()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`cargo test-all` runs it"]
async fn so_it_does_from_postgres() {
    survives(Postgres::shared()).await;
}

/// Its partitions are read at different speeds, and one consumer's after the other's.
async fn a_backlog_is_applied_in_order(name: &str, format: &str, writing: &str, ddl: &[Ddl]) {
    let kafka = Kafka::shared().url();
    let settings = format!("partitions = 4\n{format}\n{writing}");
    let mut source = capture(MySql::shared(), name, "DO 0", &kafka, &settings).await;
    let mut mix = Mix::create(&mut source, 3).await;
    source.catch_up();
    for ddl in ddl {
        mix.write(&mut source, 30).await;
        mix.alter(&mut source, *ddl).await;
    }
    mix.write(&mut source, 30).await;
    source.catch_up();
    let mut consumers = [(); 2].map(|()| Consumer::start(&source, &kafka, format));
    let last = to_clickhouse(
        &source.name,
        &kafka,
        format,
        ClickHouse::shared().url(),
        &format!("flush_interval = '50ms'\n{OVERRIDES}"),
    );
    last.catch_up();
    converges(&mut source, &mut consumers, name).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn schema_changes_and_truncates_wait_for_every_partition() {
    use Ddl::*;
    let ddl = [RenameColumn, Truncate, SwapTables, DropColumn, Recreate, AddWithDefault];
    a_backlog_is_applied_in_order("ordered", "", "", &ddl).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn so_do_truncates_in_the_other_formats() {
    let ddl = [Ddl::Truncate, Ddl::AddNullable, Ddl::Truncate, Ddl::TruncateKeyless];
    a_backlog_is_applied_in_order(
        "ordered_d",
        "format = 'debezium'",
        "include_schemas = true",
        &ddl,
    )
    .await;
    a_backlog_is_applied_in_order(
        "ordered_c",
        "format = 'canal'",
        r"partition_hash = '.*\..*:$pk$'",
        &ddl,
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_that_must_be_rebuilt_stops_its_consumer_which_says_how_to_go_on() {
    let (kafka, clickhouse) = (Kafka::shared().url(), ClickHouse::shared());
    let setup = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2), (3)";
    let mut source = capture(MySql::shared(), "rekeyed", setup, &kafka, "partitions = 2").await;
    source.catch_up();
    source.each(&["ALTER TABLE t MODIFY id bigint", "DELETE FROM t WHERE id = 2"]).await;
    source.catch_up();
    let consumer =
        to_clickhouse(&source.name, &kafka, "", clickhouse.url(), "flush_interval = '50ms'");
    let log = consumer.try_catch_up().stderr;
    assert!(
        cdc_testkit::text(&log)
            .contains("hint: drop the mirror, start again, and run `cdc snapshot`")
    );
    assert_eq!(source.query("SELECT count() FROM $db.t").await, ["3"]);

    source.query("DROP TABLE $db.t").await;
    consumer.catch_up();
    // The snapshot's end also sweeps away what the source lacks.
    source.query("INSERT INTO $db.t VALUES (9, 1, 0)").await;
    source.project.request_snapshot("*");
    source.catch_up();
    consumer.catch_up();
    assert_eq!(source.difference(clickhouse).await, None);
}

fn consumer(source: &Mirror, settings: &str) -> Project {
    let (kafka, clickhouse) = (Kafka::shared().url(), ClickHouse::shared().url());
    to_clickhouse(&source.name, &kafka, settings, clickhouse, "flush_interval = '50ms'")
}

#[tokio::test(flavor = "multi_thread")]
async fn no_partition_runs_ahead_of_a_create_that_it_has_no_copy_of() {
    let ways = [
        ("grown", "partitions = 2"),
        ("pinned", "partitions = 4\nfixed_partition = 0\npartition_hash = '$db.t:$pk$'"),
    ];
    for (name, settings) in ways {
        let mut source = following(name, "CREATE TABLE t (id int PRIMARY KEY)", settings).await;
        source.catch_up();
        Kafka::shared().grow(&format!("{}.t", source.name), 5).await;
        let rows: Vec<_> = (0..100).map(|id| format!("({id})")).collect();
        source.each(&[&format!("INSERT INTO t VALUES {}", rows.join(","))]).await;
        source.catch_up();
        consumer(&source, "").catch_up();
        assert_eq!(source.difference(ClickHouse::shared()).await, None);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_group_does_not_repeat_old_schema_changes_on_a_mirror() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, a int); INSERT INTO t VALUES (1, 1), (2, 2)";
    let mut source = capture(MySql::shared(), "regrouped", setup, &Kafka::shared().url(), "").await;
    source.catch_up();
    source.each(&["ALTER TABLE t RENAME COLUMN a TO b", "ALTER TABLE t ADD c int"]).await;
    source.catch_up();
    consumer(&source, "").catch_up();
    let again = consumer(&source, "group = 'again'");
    let _process = again.start();
    again.logs("has taken in a schema change that is later than these messages").await;
    assert_eq!(source.difference(ClickHouse::shared()).await, None);

    source.query("DROP TABLE $db.t").await;
    again.catch_up();
    assert_eq!(source.difference(ClickHouse::shared()).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_of_key_that_overtakes_its_row_deletes_it_from_a_mirror_with_its_own_order() {
    let (kafka, canal) = (Kafka::shared(), "format = 'canal'");
    let table = "CREATE TABLE placed (id int PRIMARY KEY, n int NOT NULL)";
    let mut source = following("overtaken", table, canal).await;
    source.each(&["INSERT INTO placed VALUES (1, 5)", "UPDATE placed SET id = 2"]).await;
    source.catch_up();
    let topic = format!("{}.placed", source.name);
    let messages = kafka.read(&topic);
    let [.., insert, update] = &messages[..] else { panic!("{messages:?}") };
    kafka.expire(&topic, messages.len() as i64).await;

    let clickhouse = ClickHouse::shared();
    let consumer = to_clickhouse(&source.name, &kafka.url(), canal, clickhouse.url(), OVERRIDES);
    for message in [update, insert] {
        kafka.send(&topic, std::slice::from_ref(message));
        consumer.catch_up();
    }
    assert_eq!(source.query("SELECT id FROM $db.placed FINAL").await, ["2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_alter_that_was_cut_short_stops_a_consumer_only_if_clickhouse_has_restarted() {
    let (kafka, mut clickhouse) = (Kafka::shared().url(), ClickHouse::start());
    let mut source = following("cut_short", "CREATE TABLE t (id int PRIMARY KEY)", "").await;
    let name = source.name.clone();
    let consumer = to_clickhouse(&name, &kafka, "", clickhouse.url(), "flush_interval = '50ms'");
    source.catch_up();
    consumer.catch_up();
    // An earlier restart does not count. Times are in whole seconds.
    clickhouse.kill();
    clickhouse.launch();
    clickhouse.until("SELECT 1 WHERE uptime() > 2").await;
    for is_restarted in [false, true] {
        let sql = format!("SELECT comment FROM system.tables WHERE database = '{name}' FORMAT Raw");
        let comment = clickhouse.lines(&sql).await.concat();
        let comment = comment.replace("\"owes_snapshot\":false", "\"owes_snapshot\":true");
        clickhouse.lines(&format!("ALTER TABLE {name}.t MODIFY COMMENT '{comment}'")).await;
        source.each(&[&format!("INSERT INTO t VALUES ({is_restarted})")]).await;
        source.catch_up();
        if is_restarted {
            clickhouse.kill();
            clickhouse.launch();
            consumer.stops_with("its server has restarted since");
        } else {
            consumer.catch_up();
            assert_eq!(source.difference(&clickhouse).await, None);
        }
    }
}
