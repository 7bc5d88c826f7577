//! What an application gets: whole rows, transactions and an outbox's messages.

use cdc_core::Event;
use cdc_mysql::MySqlSource;
use cdc_testkit::{
    Capture, MySql, Server,
    capture::{catch_up, lines},
    soon,
};
use cdc_transforms::Outbox;

#[tokio::test]
async fn minimal_images_give_whole_rows_and_lose_no_message() {
    let (server, now) = (MySql::shared(), "at timestamp DEFAULT now()");
    let mut session = server.database("whole").await;
    let tables = format!(
        "CREATE TABLE t (id int PRIMARY KEY, a int DEFAULT 5, b int);
         CREATE TABLE outbox (id int PRIMARY KEY, aggregatetype char(9) DEFAULT 'order', aggregateid int, payload blob, {now})"
    );
    session.execute(&tables).await;
    let capture = Capture::start(MySqlSource::new(&server.url_of("whole")).unwrap()).await;
    session.execute("SET binlog_row_image = MINIMAL; INSERT INTO t (id) VALUES (1); UPDATE t SET id = 2; UPDATE t SET b = 7").await;
    session.execute("INSERT INTO outbox (id, payload) VALUES (1, 'x')").await;
    let pipeline = capture.builder().whole_rows().transform(Outbox::new(["whole.outbox"]));
    let (batches, outcome) = catch_up(pipeline).await;
    outcome.unwrap();
    let rows: Vec<_> = batches.iter().flat_map(lines).collect();
    let expected = [
        "insert t [Int(1), Int(5), Null]",
        "delete t [Int(1), Absent, Absent]",
        "read t [Int(2), Int(5), Int(7)]",
    ];
    assert_eq!(rows, expected);
    let events = batches.iter().flat_map(|batch| batch.events());
    let sent = events.filter_map(|it| {
        if let Event::Message(_, it) = it { Some((it.topic(), it.payload())) } else { None }
    });
    assert_eq!(Vec::from_iter(sent), [("outbox.event.order", Some(&b"x"[..]))]);
}

#[tokio::test]
async fn a_backlog_comes_a_transaction_at_a_time() {
    let server = MySql::shared();
    let mut session = server.database("one_by_one").await;
    session.execute("CREATE TABLE t (n int)").await;
    let capture = Capture::start(MySqlSource::new(&server.url_of("one_by_one")).unwrap()).await;
    session.execute("INSERT INTO t VALUES (1); BEGIN; INSERT INTO t VALUES (2); DELETE FROM t; COMMIT; INSERT INTO t VALUES (3), (4)").await;
    let (mut stream, mut sizes) =
        (capture.builder().until_caught_up().transactions(1 << 20), Vec::new());
    while let Some(transaction) = soon(stream.try_next()).await.unwrap() {
        sizes.extend(Some(transaction.changes().count()).filter(|it| *it > 0));
        stream.commit(&transaction);
    }
    stream.close().await.unwrap();
    assert_eq!((sizes, capture.lines().await), (vec![1, 3, 2], vec![]));
}
