//! DDL with `sql_log_bin=0` that no table map gives away.

use std::time::Duration;

use cdc_core::Batch;
use cdc_testkit::{
    Capture, MySql, Server, Session, TableCopy, Version,
    capture::{assert_fatal, catch_up, lines, next_lines},
    soon,
};
use cdc_transforms::{Columns, Mask};

use crate::capture::{capture_of, source};

const SETUP: &str = "CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL, b int NOT NULL, \
                     e enum('x', 'y')); INSERT INTO t VALUES (1, 2, 3, 'x')";

async fn alter_unlogged(session: &mut Session, change: &str) {
    session.execute(&format!("SET sql_log_bin = 0; ALTER TABLE t {change}")).await;
    session.execute("SET sql_log_bin = 1").await;
}

async fn the_copy_follows_the_servers_definition(version: Version) {
    let server = MySql::shared_of(version);
    let mut session = server.database("drifted").await;
    session.execute(SETUP).await;
    let capture = Capture::with_snapshots("test", source(server.url(), "drifted"));
    let mut copy = TableCopy::default();
    copy.apply(&capture.batches().await);
    let cases = [
        ("CHANGE a c int NOT NULL", r#"[RenameColumn("a", "c")]"#),
        ("MODIFY b int NOT NULL AFTER id", "[]"),
        ("MODIFY e enum('y', 'x')", r#"[AlterColumn("e")]"#),
        ("DROP PRIMARY KEY, ADD PRIMARY KEY (id, b)", "[]"),
    ];
    for (id, (change, steps)) in (10..).zip(cases) {
        alter_unlogged(&mut session, change).await;
        session.execute(&format!("INSERT INTO t VALUES ({id}, 4, 5, 'y')")).await;
        let batches = capture.batches().await;
        let alters = batches.iter().flat_map(lines).filter(|it| it.starts_with("alter"));
        assert_eq!(Vec::from_iter(alters), [format!("alter t {steps} unlogged")], "{change}");
        copy.apply(&batches);
        copy.assert_equals(&mut session, "t").await;
        assert_eq!(capture.lines().await, [""; 0]);
    }
    alter_unlogged(&mut session, "ADD f int DEFAULT 6").await;
    copy.apply(&capture.batches().await);
    copy.assert_equals(&mut session, "t").await;
}
crate::on_each_version!(the_copy_follows_the_servers_definition: V5_7, V8_4, MariaDb);

#[tokio::test]
async fn a_running_pipeline_notices_it_and_a_replay_has_the_same_place_and_id() {
    let (mut capture, mut session) = capture_of(MySql::shared(), "drifted_live", SETUP).await;
    capture.source = capture.source.read_timeout(Duration::from_secs(2));
    let mut stream = capture.live().await;
    session.execute("DELETE FROM t").await;
    next_lines(&mut stream, 1).await;
    alter_unlogged(&mut session, "RENAME COLUMN a TO c").await;
    let batch = loop {
        let batch = soon(stream.try_next()).await.unwrap().unwrap();
        if !lines(&batch).is_empty() {
            break batch;
        }
        stream.commit(&batch);
    };
    assert_eq!(lines(&batch), [r#"alter t [RenameColumn("a", "c")] unlogged"#]);
    drop(stream);

    session.execute("INSERT INTO t VALUES (4, 5, 6, 'y')").await;
    let replay = capture.batches().await;
    let replay: Vec<_> = replay.iter().filter(|it| !lines(it).is_empty()).collect();
    let id = |batch: &Batch| Some(batch.events().find_map(|it| it.meta())?.id().to_string());
    assert_eq!((lines(replay[0]), id(replay[0])), (lines(&batch), id(&batch)));
    assert_eq!(replay.len(), 2);
}

/// On 9 the next row's table map has the names.
async fn it_cannot_take_a_column_out_of_its_mask(version: Version) {
    let (capture, mut session) = capture_of(MySql::shared_of(version), "drifted_mask", SETUP).await;
    let run =
        async || catch_up(capture.builder().transform(Columns::mask(["a"], Mask::null()))).await;
    run().await.1.unwrap();
    alter_unlogged(&mut session, "RENAME COLUMN a TO c").await;
    session.execute("INSERT INTO t VALUES (4, 777, 6, 'y')").await;
    let (batches, outcome) = run().await;
    assert_eq!(batches.iter().flat_map(lines).find(|line| line.contains("777")), None);
    assert_fatal(outcome.unwrap_err(), "a rename would deliver it as drifted_mask.t.c");
}
crate::on_each_version!(it_cannot_take_a_column_out_of_its_mask: V8_4, V9);
