//! The spool, through outages, crashes and a disk that takes no more.

use std::{io::Write, process::Command};

use cdc_testkit::{
    Folded, Mirror, MySql, Postgres, RabbitMq, Scratch, Server, Workload, eventually,
    queues::{TABLE, bind, keys, publish, publishing},
    shop::{configure, id, json},
    text,
};

/// A pipeline that has run once, on a workload that has not.
async fn loaded<S: Server>(server: &S, name: &str, sink: &str) -> (Mirror, Workload) {
    let shop = Mirror::of(server, name, "SELECT 1").await;
    let database = format!("{}_load", shop.name);
    let mut workload = Workload::create(server, &database).await;
    workload.burst = 600;
    let shop = Mirror { source_url: server.url_of(&database), ..shop };
    configure(&shop, &format!("snapshot = 'never'\n{sink}[sinks.spool]\npath = 'spool'"));
    shop.catch_up();
    (shop, workload)
}

fn field(status: &str, name: &str) -> String {
    let mut values =
        status.lines().rev().filter_map(|line| line.trim().strip_prefix(name)?.strip_prefix(": "));
    values.next().unwrap_or_else(|| panic!("{name} is not in {status}")).into()
}

fn count(shop: &Mirror, name: &str) -> u64 {
    field(&status(shop), name).split(' ').next().unwrap().parse().unwrap()
}

async fn checkpoint_advances(shop: &Mirror) {
    let (at, pending) = (field(&status(shop), "checkpoint"), count(shop, "pending"));
    eventually("it advances", async || {
        field(&status(shop), "checkpoint") != at && count(shop, "pending") > pending
    })
    .await;
}

/// What the spool repeats has the version that it had.
fn fold(lines: impl Iterator<Item = String>) -> Folded {
    let mut seen = std::collections::HashSet::new();
    Folded::from_lines(
        &lines.filter(|line| seen.insert(line.clone())).map(|line| line + "\n").collect::<String>(),
    )
}

/// Both sources share the broker, since each start of one takes seconds.
#[tokio::test(flavor = "multi_thread")]
async fn with_the_broker_down_the_log_moves_on_and_after_kills_all_arrives_in_order() {
    let mut broker = RabbitMq::start_in(Scratch::new());
    let sink = format!("[[sinks]]\ntype = 'rabbitmq'\nurl = '{}'\nqueue = '$db'\n", broker.url());
    let (mysql, mut one) = loaded(MySql::shared(), "outage", &sink).await;
    let (mut postgres, mut other) = loaded(Postgres::shared(), "outage", &sink).await;
    let mut processes = [mysql.spawn(), postgres.spawn()];
    one.start(1);
    other.start(2);
    let arrives = async |broker: &RabbitMq, shop: &Mirror| {
        let before = broker.depth(&shop.name).await.unwrap();
        eventually("more arrives", async || broker.depth(&shop.name).await.unwrap() > before + 300)
            .await;
    };
    arrives(&broker, &mysql).await;
    arrives(&broker, &postgres).await;

    broker.kill();
    for _ in 0..2 {
        for shop in [&mysql, &postgres] {
            eventually("it fails", async || count(shop, "failed attempts") > 1).await;
            assert!(field(&status(shop), "last error").contains("Connection refused"));
            checkpoint_advances(shop).await;
        }
        let slot = "FROM pg_replication_slots WHERE slot_name = 'cdc_outage_postgres'";
        let head = postgres.session.text("SELECT pg_current_wal_lsn()").await;
        postgres
            .session
            .until(&format!("SELECT 1 {slot} AND confirmed_flush_lsn >= '{head}'"))
            .await;

        drop(processes);
        for shop in [&mysql, &postgres] {
            let files =
                shop.project.folder.join("spool").read_dir().unwrap().map(|it| it.unwrap().path());
            let last =
                files.filter(|it| it.extension().is_some_and(|it| it == "segment")).max().unwrap();
            std::fs::File::options()
                .append(true)
                .open(last)
                .unwrap()
                .write_all(b"\x40\0\0\0torn")
                .unwrap();
        }
        processes = [mysql.spawn(), postgres.spawn()];
    }
    let expected = [one.finish().await, other.finish().await];

    // Both die again, in the middle of the backlog.
    drop(processes);
    tokio::task::block_in_place(|| broker.launch());
    processes = [mysql.spawn(), postgres.spawn()];
    arrives(&broker, &mysql).await;
    drop(processes);
    broker.kill();
    tokio::task::block_in_place(|| broker.launch());

    for (shop, expected) in [mysql, postgres].iter().zip(expected) {
        shop.catch_up();
        assert_eq!(count(shop, "pending"), 0);
        let messages = broker.drain(&shop.name).await;
        assert!(messages.iter().all(|it| json(it)["id"] == id(it)));
        let folded = fold(messages.iter().map(|it| text(&it.data).into()));
        assert!(folded.tables == expected && folded.changes > 1000, "{} differs", shop.name);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_the_disk_cuts_short_is_not_acknowledged() {
    // The file's limit would hold for the sink's file too, but not for a pipe.
    let (shop, mut workload) =
        loaded(MySql::shared(), "full", "[[sinks]]\ntype = 'stdout'\n").await;
    workload.burst = 6000;
    let mut limited = Command::new("sh");
    limited.args([
        "-c",
        r#"trap '' XFSZ; ulimit -f 128; exec "$0" run "$1""#,
        env!("CARGO_BIN_EXE_cdc"),
    ]);
    limited.arg(shop.project.folder.join("cdc.toml")).stdout(std::process::Stdio::piped());
    let mut process = shop.project.spawn(&mut limited);
    let output = process.stdout();
    let lines = std::thread::spawn(|| std::io::read_to_string(output).unwrap());
    workload.start(3);
    eventually("it keeps failing", async || {
        shop.project.folder.read("log").matches("File too large").count() > 3
    })
    .await;
    let expected = workload.finish().await;
    drop(process);

    let early = lines.join().unwrap();
    let lines =
        early[..early.rfind('\n').map_or(0, |end| end + 1)].to_string() + &shop.project.catch_up();
    assert!(fold(lines.lines().map(String::from)).tables == expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_message_that_is_too_large_or_unroutable_is_named_and_may_be_set_aside() {
    let routes = "queue = '$db'\n[[sinks.routes]]\ntables = '$db.u'\nexchange = '$db'\n";
    let mut shop = publishing("aside", &format!("{TABLE}; CREATE TABLE u LIKE t"), routes).await;
    let large = format!(
        "INSERT INTO t VALUES (1, ''), (2, REPEAT('x', {})), (3, '')",
        RabbitMq::LARGEST_MESSAGE
    );
    shop.each(&[&large]).await;
    shop.stops_with("the insert of aside_mysql.t id=2");

    shop.each(&["INSERT INTO u VALUES (4, '')", "INSERT INTO t VALUES (5, '')"]).await;
    publish(
        &shop,
        &RabbitMq::shared().url(),
        &format!(
            "{routes}[[sinks.routes]]\nlabel = 'typo'\nqueue = 'typo'\n[sinks.spool]\npath = 'spool'\nset_aside = true"
        ),
    );
    assert!(
        shop.catch_up().contains("no rule gives the label that sinks[1].routes[2].label names")
    );
    assert_eq!(keys("aside_mysql").await, [1, 3, 5]);
    let listed = status(&shop);
    let expected = [
        "pending: 0 changes",
        "set aside: 2",
        "insert aside_mysql.t id=2",
        "max size",
        "insert aside_mysql.u id=4",
        "has no queue",
    ];
    assert!(expected.iter().all(|it| listed.contains(it)), "{listed}");

    let _process = shop.spawn();
    shop.project.logs("following the log").await;
    bind("aside-u", "aside_mysql", "#").await;
    cdc_testkit::run(&mut shop.project.command("retry"));
    eventually("one is left", async || status(&shop).contains("set aside: 1")).await;
    assert_eq!(keys("aside-u").await, [4]);
}

fn status(shop: &Mirror) -> String {
    cdc_testkit::run(&mut shop.project.command("status"))
}
