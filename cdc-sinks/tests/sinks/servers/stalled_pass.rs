//! A sink that stalls in the middle of a table with no key does not hold up DDL on it.

use cdc_core::Source;
use cdc_mysql::MySqlSource;
use cdc_postgres::PostgresSource;
use cdc_testkit::{Capture, MySql, Postgres, Server, TableCopy, capture::copy_until};

const NAME: &str = "stalled_pass";

/// `lock_timeout` is shorter than any time after which the server would end the read.
async fn alters_while_stalled(
    server: &impl Server,
    source: impl Source + Clone,
    lock_timeout: &str,
) {
    let mut session = server.database(NAME).await;
    // It is more than the sockets between the two can hold.
    let rows: Vec<_> = (0..1000).map(|id| format!("({id}, REPEAT(MD5('{id}'), 1500))")).collect();
    let fill = format!("INSERT INTO t VALUES {}", rows.join(","));
    session.each(&["CREATE TABLE t (id int, pad text)", &fill, lock_timeout]).await;
    let capture = Capture::with_snapshots(NAME, source);
    let (mut stream, mut copy) = (capture.live().await, TableCopy::default());
    copy_until(&mut stream, &mut copy, |copy| copy.reads > 0).await;

    session.each(&["ALTER TABLE t ADD later int", "INSERT INTO t VALUES (-1, '', 7)"]).await;
    copy_until(&mut stream, &mut copy, |copy| !copy.ends.is_empty()).await;
    assert!(stream.status().last_error().is_none());
    stream.close().await.unwrap();
    copy.apply(&capture.batches().await);
    copy.assert_equals(&mut session, "t").await;
    capture.builder().remove().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mysql() {
    let server = MySql::shared();
    let source = MySqlSource::new(&server.url_of(NAME)).unwrap();
    alters_while_stalled(server, source, "SET lock_wait_timeout = 25").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres() {
    let server = Postgres::shared();
    let source = PostgresSource::new(&server.url_of(NAME)).unwrap();
    alters_while_stalled(server, source, "SET lock_timeout = '25s'").await;
}
