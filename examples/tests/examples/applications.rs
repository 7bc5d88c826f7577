//! The short examples of the guide to applications.

use std::{fs, process::Command};

use cdc_testkit::{Kafka, Postgres, Process, Scratch, Server, eventually};

fn start(program: &str, arguments: &[&str], scratch: &Scratch) -> Process {
    scratch.write("out", "");
    Process::spawn(
        Command::new(program)
            .args(arguments)
            .current_dir(scratch.path())
            .stdout(scratch.log("out")),
    )
}

#[test]
fn each_has_at_most_forty_lines() {
    for file in [
        "src/bin/typed_cache",
        "src/bin/outbox_relay",
        "src/bin/projection",
        "tests/examples/handler",
    ] {
        let text = fs::read_to_string(format!("{}/{file}.rs", env!("CARGO_MANIFEST_DIR"))).unwrap();
        assert!(text.lines().count() <= 40, "{file}");
    }
}

#[tokio::test]
async fn typed_cache_has_large_values_with_the_default_replica_identity() {
    let (server, scratch) = (Postgres::shared(), Scratch::new());
    let mut session = server.database("example_typed").await;
    let setup = "CREATE TABLE articles (id int PRIMARY KEY, title text, body text);
        INSERT INTO articles SELECT 1, 'a', string_agg(md5(n::text), '') FROM generate_series(1, 512) n";
    session.execute(setup).await;
    let _cache =
        start(env!("CARGO_BIN_EXE_typed_cache"), &[&server.url_of("example_typed")], &scratch);
    for (statement, expected) in [
        ("SELECT 1", r#"[(1, "a", 16384)]"#),
        ("UPDATE articles SET title = 'b'", r#"[(1, "b", 16384)]"#),
        ("UPDATE articles SET id = 2", r#"[(2, "b", 16384)]"#),
        ("DELETE FROM articles", "[]"),
    ] {
        session.execute(statement).await;
        eventually(statement, async || scratch.read("out").lines().last() == Some(expected)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn outbox_relay_sends_each_event_once_through_a_crash() {
    let (server, kafka, scratch) = (Postgres::shared(), Kafka::shared(), Scratch::new());
    let mut session = server.database("example_outbox").await;
    session.execute("CREATE TABLE outbox (id int PRIMARY KEY, aggregatetype text, aggregateid int, type text, payload json)").await;
    let run = || {
        start(
            env!("CARGO_BIN_EXE_outbox_relay"),
            &[&server.url_of("example_outbox"), &kafka.url()],
            &scratch,
        )
    };
    for id in 1..=2 {
        let _relay = run();
        eventually("it is ready", async || scratch.read("out").contains("relaying")).await;
        let event = format!(
            "INSERT INTO outbox VALUES ({id}, 'order', 7, 'paid', '[{id}]'); DELETE FROM outbox"
        );
        session
            .execute(&format!(
                "{event}; SELECT pg_logical_emit_message(true, 'order.note', '{id}')"
            ))
            .await;
        let is_sent =
            async || !kafka.topics("order.note").is_empty() && kafka.read("order.note").len() == id;
        eventually("it is sent", is_sent).await;
    }
    let sent = kafka.read("outbox.event.order");
    let sent = sent.iter().map(|it| format!("{:?} {} {}", it.key, it.headers["type"], it.json()));
    assert_eq!(Vec::from_iter(sent), [r#"Some("7") paid [1]"#, r#"Some("7") paid [2]"#]);
}

#[tokio::test]
async fn projection_counts_each_payment_once_through_crashes() {
    let (server, scratch) = (Postgres::shared(), Scratch::new());
    let mut session = server.database("example_totals").await;
    session.execute("CREATE TABLE payments (id serial PRIMARY KEY, account int, cents int)").await;
    let run =
        || start(env!("CARGO_BIN_EXE_projection"), &[&server.url_of("example_totals")], &scratch);
    for round in 0..5 {
        let _projection = run();
        eventually("it has stored a checkpoint", async || !scratch.read("out").is_empty()).await;
        for n in 0..40 {
            session
                .execute(&format!(
                    "INSERT INTO payments (account, cents) VALUES ({n} % 3, {round}), (9, {n})"
                ))
                .await;
        }
    }
    let (projection, end) = (run(), session.text("SELECT pg_current_wal_lsn()").await);
    session.until(&format!("SELECT 1 FROM pg_replication_slots WHERE database = 'example_totals' AND confirmed_flush_lsn >= '{end}'")).await;
    drop(projection);
    let copy = rusqlite::Connection::open(scratch.join("totals.db")).unwrap();
    let sql = "SELECT group_concat(account || ' ' || cents, ',' ORDER BY account) FROM totals";
    let totals: String = copy.query_row(sql, [], |row| row.get(0)).unwrap();
    assert_eq!(totals, session.texts("SELECT account || ' ' || sum(cents) FROM payments GROUP BY account ORDER BY account").await.join(","));
}
