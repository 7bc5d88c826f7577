//! A resumed pipeline either continues exactly, or stops.

use cdc_core::TryStreamExt;
use cdc_testkit::{Capture, MySql, Proxy, Server, Session, capture::assert_fatal, soon};

use crate::capture::{capture_of, source};

const TABLE: &str = "CREATE TABLE t (id int)";
const BOTH_MODES: [&[&str]; 2] = [&[], MySql::GTID];

async fn purge(session: &mut Session) {
    // A file that a reader still has open is skipped, and a reader's end is not instant.
    session.execute("FLUSH BINARY LOGS").await;
    let newest = session.text("SHOW BINARY LOG STATUS").await;
    cdc_testkit::eventually("the old files are purged", async || {
        for id in session
            .texts(
                "SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'",
            )
            .await
        {
            let _may_be_gone = session.try_execute(format!("KILL {id}")).await;
        }
        session.execute(&format!("PURGE BINARY LOGS TO '{newest}'")).await;
        session.texts("SHOW BINARY LOGS").await.len() == 1
    })
    .await;
}

#[tokio::test]
async fn it_resumes_across_rotations_and_restarts_and_ends_where_the_server_is() {
    for options in BOTH_MODES {
        let mut server = MySql::start(options);
        let (capture, mut session) = capture_of(&server, "d", TABLE).await;
        session
            .execute(
                "INSERT INTO t VALUES (1); FLUSH BINARY LOGS; FLUSH BINARY LOGS; INSERT INTO t \
                 VALUES (2)",
            )
            .await;
        server.restart(false).await;
        let mut session = server.session().await;
        assert_eq!(capture.lines().await, ["insert t [Int(1)]", "insert t [Int(2)]"]);
        session.execute("INSERT INTO d.t VALUES (3)").await;
        assert_eq!(capture.lines().await, ["insert t [Int(3)]"]);
        assert!(capture.lines().await.is_empty());

        let status = session.rows("SHOW BINARY LOG STATUS").await.remove(0);
        let [file, offset, gtids] =
            [0, 1, 4].map(|index| String::from_utf8(status[index].clone().unwrap()).unwrap());
        let gtids = if options.is_empty() { gtids } else { format!(", GTIDs [{gtids}]") };
        assert_eq!(capture.position().await, format!("{file}:{offset}{gtids}"));
    }
}

#[tokio::test]
async fn a_purged_log_stops_it() {
    for options in BOTH_MODES {
        let server = MySql::start(options);
        let (capture, mut session) = capture_of(&server, "d", TABLE).await;
        if !options.is_empty() {
            // GTIDs can prove that nothing of the purged file is missing.
            purge(&mut session).await;
            session.execute("INSERT INTO t VALUES (1)").await;
            assert_eq!(capture.lines().await, ["insert t [Int(1)]"]);
        }
        session.execute("INSERT INTO t VALUES (2)").await;
        purge(&mut session).await;
        assert!(capture.stops_with("purged").await.is_empty());
    }
}

#[tokio::test]
async fn a_log_that_was_reset_stops_it_even_once_it_has_grown_past_the_checkpoint() {
    for options in BOTH_MODES {
        let server = MySql::start(options);
        let (capture, mut session) = capture_of(&server, "d", TABLE).await;
        // Files are told apart by the second in which they were created.
        session.execute("DO SLEEP(1); RESET BINARY LOGS AND GTIDS").await;
        assert!(capture.stops_with("reset").await.is_empty());
        session.execute(&"INSERT INTO t VALUES (1);".repeat(50)).await;
        assert!(capture.stops_with("reset").await.is_empty());
    }
}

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
    session.execute("CREATE TABLE t (e enum('right')); INSERT INTO t VALUES (1)").await;
    let nothing_arrives = (&mut stream).try_for_each(async |batch| {
        assert_eq!(batch.change_count(), 0);
        Ok(())
    });
    assert_fatal(soon(nothing_arrives).await.unwrap_err(), "only GTIDs carry over");
}
