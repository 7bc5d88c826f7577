//! A first run that starts in the past.

use std::time::{Duration, SystemTime};

use cdc_mysql::MySqlSource;
use cdc_testkit::{
    Capture, MySql, Server, Version,
    capture::{assert_fatal, check},
};

use crate::capture::{executed_gtids, head, inserts, purge, source};

async fn refuses(source: MySqlSource, expected: &str) {
    let findings = check(source.clone()).await.unwrap();
    assert!(
        findings.iter().any(|it| it.is_error() && it.problem().contains(expected)),
        "{findings:?}"
    );
    assert_fatal(Capture::unstarted(source).run(true).await.1.expect_err(expected), expected);
}

async fn at_gtids_a_position_or_a_time(version: Version) {
    let server = MySql::start_of(version, MySql::with_gtids(version));
    let (mut session, source) = (server.database("d").await, source(server.url(), "d"));
    session.execute("CREATE TABLE t (id int)").await;
    let mut places = Vec::new();
    for id in 0..4 {
        // Some servers log times in whole seconds.
        session.execute("DO SLEEP(1.01 - MICROSECOND(NOW(6)) / 1e6)").await;
        let (file, offset) = head(&mut session).await;
        places.push([
            source.clone().start_after_gtids(executed_gtids(&mut session, version).await),
            source.clone().start_at_position(file, offset),
            source.clone().start_at_time(SystemTime::now()),
        ]);
        let then = if id == 1 { "FLUSH BINARY LOGS" } else { "DO 0" };
        session.execute(&format!("INSERT INTO t VALUES ({id}); {then}")).await;
    }
    let (executed, (file, end)) =
        (executed_gtids(&mut session, version).await, head(&mut session).await);
    for (first, sources) in (0..).zip(&places) {
        for source in sources {
            let capture = Capture::unstarted(source.clone());
            assert_eq!(capture.lines().await, inserts(first..4));
            assert!(capture.lines().await.is_empty(), "a checkpoint wins over the option");
            let position = capture.position().await;
            assert!(position.ends_with(&format!("GTIDs [{executed}]")), "{position}");
        }
    }

    let top = Capture::unstarted(source.clone().start_at_position(format!("./{file}"), 4));
    assert!(!check(top.source.clone()).await.unwrap().iter().any(|it| it.is_error()));
    assert_eq!(top.lines().await, inserts(2..4));
    let a_day = Duration::from_secs(86_400);
    refuses(source.clone().start_at_position(&file, end - 31), "is inside a transaction").await;
    refuses(source.clone().start_at_position(&file, end + 1), "has no position").await;
    refuses(source.clone().start_at_position("other.000001", 4), "has no position").await;
    refuses(source.clone().start_at_time(SystemTime::now() + a_day), "is in the future").await;
    refuses(source.clone().start_at_time(SystemTime::now() - a_day), "log starts at").await;
    refuses(source.clone().start_after_gtids(format!("{executed}9")), "this server lacks").await;
    refuses(source.start_after_gtids("yesterday"), "GTID").await;

    purge(&mut session).await;
    for (source, expected) in
        places.remove(0).into_iter().zip(["purged", "no position", "starts at"])
    {
        refuses(source, expected).await;
    }
}

crate::on_each_version!(at_gtids_a_position_or_a_time);

#[tokio::test]
async fn a_position_is_good_on_a_server_that_was_restored_from_a_backup() {
    let server = MySql::start(MySql::GTID);
    let mut session = server.database("d").await;
    session.execute("SET GLOBAL gtid_purged = '+3e11fa47-71ca-11e1-9e33-c80aa9429562:1-5'").await;
    session.execute("CREATE TABLE t (id int); FLUSH BINARY LOGS").await;
    let (file, offset) = head(&mut session).await;
    session.execute("INSERT INTO t VALUES (1)").await;
    let capture = Capture::unstarted(source(server.url(), "d").start_at_position(file, offset));
    assert_eq!(capture.lines().await, inserts([1]));
}

#[tokio::test]
async fn gtids_need_a_server_that_has_them() {
    let gtids = "3e11fa47-71ca-11e1-9e33-c80aa9429562:1-5";
    refuses(source(MySql::shared().url(), "d").start_after_gtids(gtids), "gtid_mode=ON").await;
}

#[tokio::test]
async fn todays_definition_is_not_used_for_rows_that_precede_it() {
    for (metadata, has_names) in [("MINIMAL", false), ("FULL", true)] {
        let server = MySql::start(&[&format!("--binlog-row-metadata={metadata}")]);
        let mut session = server.database("d").await;
        session.execute("CREATE TABLE t (e enum('old', 'new'))").await;
        let (file, offset) = head(&mut session).await;
        session.execute("CREATE TABLE u (a int); INSERT INTO u VALUES (1); DROP TABLE u").await;
        session
            .execute("INSERT INTO t VALUES (1); ALTER TABLE t MODIFY e enum('new', 'old')")
            .await;

        let capture = Capture::unstarted(source(server.url(), "d").start_at_position(file, offset));
        let created_since = ["create u", "insert u [Int(1)]", "drop u"];
        if has_names {
            let lines = capture.lines().await;
            assert_eq!(lines[..3], created_since);
            assert!(lines.contains(&r#"insert t [Text("old")]"#.into()), "{lines:?}");
        } else {
            assert_eq!(capture.stops_with("its schema here is unknown").await, created_since);
        }
    }
}
