//! A resumed pipeline either continues exactly, or stops.

use cdc_testkit::{Capture, MySql, Proxy, Server, Version, capture::assert_fatal, soon};
use futures::TryStreamExt;

use crate::capture::{capture_of, executed_gtids, head, inserts, purge, source};

const TABLE: &str = "CREATE TABLE t (id int)";
const BOTH_MODES: [&[&str]; 2] = [&[], MySql::GTID];

/// A server without GTIDs, if the version can do without, and one with them.
fn in_each_mode(version: Version) -> impl Iterator<Item = (MySql, bool)> {
    let modes = [false, true].into_iter().skip(usize::from(version == Version::MariaDb));
    modes.map(move |has_gtids| {
        let options = if has_gtids { MySql::with_gtids(version) } else { &[] };
        (MySql::start_of(version, options), has_gtids)
    })
}

async fn it_resumes_across_rotations_and_restarts_until_the_log_is_purged(version: Version) {
    for (mut server, has_gtids) in in_each_mode(version) {
        let (capture, mut session) = capture_of(&server, "d", TABLE).await;
        session.execute("INSERT INTO t VALUES (1); FLUSH BINARY LOGS; FLUSH BINARY LOGS").await;
        session.execute("INSERT INTO t VALUES (2)").await;
        server.restart(false).await;
        let mut session = server.session().await;
        assert_eq!(capture.lines().await, inserts([1, 2]));
        session.execute("INSERT INTO d.t VALUES (3)").await;
        assert_eq!(capture.lines().await, inserts([3]));
        assert!(capture.lines().await.is_empty());

        let (file, offset) = head(&mut session).await;
        let gtids = format!(", GTIDs [{}]", executed_gtids(&mut session, version).await);
        let gtids = if has_gtids { &gtids } else { "" };
        assert_eq!(capture.position().await, format!("{file}:{offset}{gtids}"));

        if has_gtids {
            // GTIDs can prove that nothing of the purged file is missing.
            purge(&mut session).await;
            session.execute("INSERT INTO d.t VALUES (4)").await;
            assert_eq!(capture.lines().await, inserts([4]));
        }
        session.execute("INSERT INTO d.t VALUES (5)").await;
        purge(&mut session).await;
        assert!(capture.stops_with("purged").await.is_empty());
    }
}

crate::on_each_version!(it_resumes_across_rotations_and_restarts_until_the_log_is_purged);

async fn a_reset_stops_it_even_once_the_log_has_grown_past_the_checkpoint(version: Version) {
    let reset = if version == Version::V8_4 { "BINARY LOGS AND GTIDS" } else { "MASTER" };
    for (server, _) in in_each_mode(version) {
        let (capture, mut session) = capture_of(&server, "d", TABLE).await;
        session.execute(&format!("RESET {reset}")).await;
        assert!(capture.stops_with("reset").await.is_empty());
        session.execute(&"INSERT INTO t VALUES (1);".repeat(50)).await;
        assert!(capture.stops_with("reset").await.is_empty());
    }
}

crate::on_each_version!(a_reset_stops_it_even_once_the_log_has_grown_past_the_checkpoint: V5_7, V8_4, MariaDb);

async fn so_does_one_in_the_second_in_which_the_file_was_created(version: Version) {
    let reset = if version == Version::V8_4 { "BINARY LOGS AND GTIDS" } else { "MASTER" };
    let reset = format!("RESET {reset}");
    for (server, _) in in_each_mode(version) {
        let mut session = server.database("d").await;
        // The checkpoint is at the top of the file, where the two logs are the same.
        session.each(&[TABLE, &reset]).await;
        let capture = Capture::start(source(server.url(), "d")).await;
        session.each(&["INSERT INTO t VALUES (1)", &reset]).await;
        assert!(capture.stops_with("reset").await.is_empty());

        // With the clock stopped, both have a commit of the same time and GTID at the checkpoint.
        session.each(&["SET timestamp = 1700000000", &reset]).await;
        let capture = Capture::start(source(server.url(), "d")).await;
        session.execute("INSERT INTO t VALUES (2)").await;
        assert_eq!(capture.lines().await, inserts([2]));
        session.each(&[&reset, "INSERT INTO t VALUES (3)", "INSERT INTO t VALUES (4)"]).await;
        assert!(capture.stops_with("reset").await.is_empty());
        // The checkpoint is in the middle of an event.
        let long = format!("INSERT INTO t VALUES (5){}", ", (5)".repeat(500));
        session.each(&[&reset, &long]).await;
        assert!(capture.stops_with("reset").await.is_empty());
    }
}

crate::on_each_version!(so_does_one_in_the_second_in_which_the_file_was_created: V5_7, V8_4, MariaDb);

#[tokio::test]
async fn another_servers_history_stops_it() {
    for (options, expected) in
        BOTH_MODES.into_iter().zip(["only GTIDs carry over", "transactions that this server lacks"])
    {
        let (first, second) = (MySql::start(options), MySql::start(options));
        let (mut capture, _) = capture_of(&first, "d", TABLE).await;
        second
            .database("d")
            .await
            .execute(&format!("{TABLE}; {}", "INSERT INTO t VALUES (1);".repeat(50)))
            .await;
        capture.source = source(second.url(), "d");
        assert!(capture.stops_with(expected).await.is_empty());
    }
}

#[tokio::test]
async fn by_gtid_it_continues_on_another_server_that_has_the_same_history() {
    let (first, second) = (MySql::start(MySql::GTID), MySql::start(MySql::GTID));
    let (mut capture, mut session) = capture_of(&first, "d", TABLE).await;
    let executed = session.text("SELECT @@gtid_executed").await;
    let restore = format!(
        "SET sql_log_bin = 0; CREATE DATABASE d; USE d; {TABLE}; SET GLOBAL gtid_purged = \
         '{executed}'; SET sql_log_bin = 1"
    );
    second.session().await.execute(&format!("{restore}; INSERT INTO t VALUES (1)")).await;
    capture.source = source(second.url(), "d");
    assert_eq!(capture.lines().await, ["insert t [Int(1)]"]);
    assert!(capture.lines().await.is_empty());
}

#[tokio::test]
async fn so_does_a_reset_to_another_file_number() {
    let server = MySql::start(MySql::GTID);
    let (capture, mut session) = capture_of(&server, "d", TABLE).await;
    session.execute("RESET BINARY LOGS AND GTIDS TO 100").await;
    session.execute(&"INSERT INTO t VALUES (1);".repeat(9)).await;
    assert!(capture.stops_with("reset").await.is_empty());
}

#[tokio::test]
async fn so_does_a_reset_while_it_is_reading() {
    let server = MySql::start(&[]);
    let (capture, mut session) = capture_of(&server, "d", "CREATE TABLE t (body longblob)").await;
    let mut stream = capture.live().await;
    // The reader is held up in the old file until the new log has a second one.
    session.execute(&"INSERT INTO t VALUES (REPEAT('x', 1000000));".repeat(60)).await;
    session.execute("FLUSH BINARY LOGS; DO SLEEP(1); RESET BINARY LOGS AND GTIDS").await;
    session.execute("INSERT INTO t VALUES ('skipped'); FLUSH BINARY LOGS").await;
    assert_fatal(
        soon((&mut stream).try_for_each(async |_batch| Ok(()))).await.unwrap_err(),
        "reset",
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_definition_is_never_read_from_another_server_behind_the_same_address() {
    let (first, second) = (MySql::start(&[]), MySql::start(&[]));
    let proxy = Proxy::to(first.address()).await;
    let mut session = first.database("d").await;
    let mut stream = Capture::start(source(&proxy.url_for(first.url()), "d")).await.live().await;
    second.database("d").await.execute("CREATE TABLE t (e enum('wrong'))").await;
    proxy.redirect(second.address());
    session
        .execute("SET sql_log_bin = 0; CREATE TABLE t (e enum('right')); SET sql_log_bin = 1")
        .await;
    session.execute("INSERT INTO t VALUES (1)").await;
    let nothing_arrives = (&mut stream).try_for_each(async |batch| {
        assert_eq!(batch.change_count(), 0);
        Ok(())
    });
    assert_fatal(soon(nothing_arrives).await.unwrap_err(), "only GTIDs carry over");
}
