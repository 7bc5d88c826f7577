//! Replicas, and moves between hosts.

use std::time::Duration;

use cdc_mysql::MySqlSource;
use cdc_testkit::{
    Capture, MySql, Replica, Server, Version,
    capture::{assert_fatal, assert_found, check, lines, next_error, next_lines},
};

use crate::capture::{capture_of, executed_gtids, inserts, source};

const TABLE: &str = "CREATE TABLE t (id int)";
const FOREIGN: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";

fn both(first: &MySql, second: &MySql) -> MySqlSource {
    source(&format!("mysql://root@{},{}", first.address(), second.address()), "d")
}

async fn a_replica_gives_the_same_changes_with_the_same_ids(version: Version) {
    let (primary, replica) = Replica::with_primary(version, &[]).await;
    let (from_primary, mut session) = capture_of(&primary, "d", TABLE).await;
    replica.catch_up_with(&primary).await;
    let from_replica = Capture::start(source(replica.url(), "d")).await;
    session
        .each(&[
            "INSERT INTO t VALUES (1), (2)",
            "ALTER TABLE t ADD e enum('é') NOT NULL DEFAULT 'é' FIRST",
            "XA START 'x'; UPDATE t SET id = id + 2; XA END 'x'; XA PREPARE 'x'; XA COMMIT 'x'",
            "CREATE TABLE u LIKE t; INSERT INTO u SELECT * FROM t; TRUNCATE t; DROP TABLE u",
        ])
        .await;
    replica.catch_up_with(&primary).await;

    let mut outputs = Vec::new();
    for capture in [from_primary, from_replica] {
        let batches = capture.batches().await;
        let changes = batches.iter().flat_map(|batch| batch.changes());
        let ids: Vec<_> = changes.map(|change| change.meta().id().to_string()).collect();
        outputs.push((ids, batches.iter().flat_map(lines).collect::<Vec<_>>()));
    }
    assert_eq!((outputs[0].0.len(), outputs[0].1.len()), (6, 10));
    assert_eq!(outputs[0], outputs[1]);
}

crate::on_each_version!(a_replica_gives_the_same_changes_with_the_same_ids);

async fn a_host_that_is_behind_is_waited_for_and_then_refused(version: Version) {
    let (primary, replica) = Replica::with_primary(version, &[]).await;
    let (mut capture, mut session) = capture_of(&primary, "d", TABLE).await;
    replica.catch_up_with(&primary).await;
    capture.source = both(&primary, &replica);
    replica.control("STOP REPLICA IO_THREAD").await;
    session.execute("INSERT INTO t VALUES (1)").await;
    assert_eq!(capture.lines().await, inserts([1]));

    // A host that lacks part of the history is passed over.
    capture.source = both(&replica, &primary);
    session.execute("INSERT INTO t VALUES (2)").await;
    assert_eq!(capture.lines().await, inserts([2]));

    drop(primary);
    capture.source = source(replica.url(), "d");
    let error = capture.run(true).await.1.unwrap_err();
    assert!(error.to_string().contains("may yet catch up"), "{error}");

    // Once promoted it never will, however far its own history goes.
    replica.promote().await;
    replica.session().await.execute(&"INSERT INTO d.t VALUES (3);".repeat(9)).await;
    let (batches, outcome) = capture.run(true).await;
    assert!(batches.iter().all(|batch| batch.change_count() == 0));
    assert_fatal(outcome.unwrap_err(), "a server that still has this history");
}

crate::on_each_version!(a_host_that_is_behind_is_waited_for_and_then_refused: V5_7, V8_4, MariaDb);

async fn a_demoted_primary_that_stays_up_is_left(version: Version) {
    let (primary, replica) = Replica::with_primary(version, &[]).await;
    let (mut capture, mut session) = capture_of(&primary, "d", TABLE).await;
    capture.source = both(&primary, &replica).read_timeout(Duration::from_secs(2));
    let mut stream = capture.live().await;
    session.execute("INSERT INTO t VALUES (1); SET GLOBAL read_only = ON").await;
    replica.catch_up_with(&primary).await;
    replica.promote().await;
    replica.session().await.execute("INSERT INTO d.t VALUES (2)").await;
    assert_eq!(next_lines(&mut stream, 2).await, inserts([1, 2]));
}

crate::on_each_version!(a_demoted_primary_that_stays_up_is_left: V8_4, MariaDb);

#[tokio::test]
async fn an_xa_transaction_prepared_on_one_host_commits_on_the_other() {
    let (primary, replica) = Replica::with_primary(Version::V8_4, &[]).await;
    let (mut capture, mut session) = capture_of(&primary, "d", TABLE).await;
    capture.source = both(&primary, &replica);
    session.execute("XA START 'x'; INSERT INTO t VALUES (1); XA END 'x'; XA PREPARE 'x'").await;
    assert!(capture.lines().await.is_empty());
    replica.catch_up_with(&primary).await;
    drop(primary);
    replica.promote().await;
    replica.session().await.execute("XA COMMIT 'x'").await;
    assert_eq!(capture.lines().await, inserts([1]));
}

#[tokio::test]
async fn holes_and_tags_in_a_gtid_set_carry_over() {
    let (primary, replica) = Replica::with_primary(Version::V8_4, &[]).await;
    let (mut capture, mut session) = capture_of(&primary, "d", TABLE).await;
    capture.source = both(&primary, &replica);
    let insert = |(gtid, id): (&str, i32)| {
        format!(
            "SET gtid_next = '{gtid}'; INSERT INTO d.t VALUES ({id}); SET gtid_next = AUTOMATIC;"
        )
    };
    let [five, three, huge, four] =
        ["5", "Tag_1:3", "9223372036854775806", "4"].map(|number| format!("{FOREIGN}:{number}"));
    for step in [(&*five, 1), (&three, 2), ("AUTOMATIC:mine", 3), (&huge, 4)] {
        session.execute(&insert(step)).await;
        assert_eq!(capture.lines().await, inserts([step.1]));
    }
    replica.catch_up_with(&primary).await;
    drop(primary);
    replica.promote().await;

    let mut session = replica.session().await;
    session.execute(&[(&*four, 5), (&format!("{FOREIGN}:tag_1:1"), 6)].map(insert).concat()).await;
    assert_eq!(capture.lines().await, inserts([5, 6]));
    let executed = executed_gtids(&mut session, Version::V8_4).await;
    let position = capture.position().await;
    assert!(position.ends_with(&format!("GTIDs [{executed}]")), "{position} for {executed}");
    let from_text = Capture::unstarted(
        source(replica.url(), "d").start_after_gtids(executed.replace(',', ",\\n")),
    );
    session.execute(&insert(("AUTOMATIC", 7))).await;
    assert_eq!(from_text.lines().await, inserts([7]));
}

#[tokio::test]
async fn mariadb_resumes_each_of_its_domains() {
    let server = MySql::start_of(Version::MariaDb, &[]);
    let (capture, mut session) = capture_of(&server, "d", TABLE).await;
    let steps = ["gtid_domain_id = 7", "gtid_seq_no = 50", "gtid_domain_id = 0", "server_id = 9"];
    // Without `gtid_strict_mode`, a number can be lower than the one before it.
    let lower = "gtid_domain_id = 7, gtid_seq_no = 20";
    for (id, setting) in (0..).zip(steps.into_iter().chain([lower, "gtid_domain_id = 7"])) {
        session.execute(&format!("SET {setting}; INSERT INTO t VALUES ({id})")).await;
        assert_eq!(capture.lines().await, inserts([id]));
    }
    let executed = executed_gtids(&mut session, Version::MariaDb).await;
    assert!(capture.position().await.ends_with(&format!("GTIDs [{executed}]")));
}

#[tokio::test]
async fn every_host_is_checked_and_a_replica_must_log_what_it_applies() {
    let (primary, replica) =
        Replica::with_primary(Version::V8_4, &["--log-slave-updates=OFF"]).await;
    primary.database("d").await.execute(TABLE).await;
    replica.catch_up_with(&primary).await;
    let problem = format!("error: MySQL at {}: log_replica_updates is OFF", replica.address());
    assert_found(&check(both(&primary, &replica)).await.unwrap(), &[&problem]);
    let refusal = Capture::unstarted(source(replica.url(), "d")).run(true).await.1.unwrap_err();
    assert_fatal(refusal, "log_replica_updates is OFF");

    replica.control("STOP REPLICA").await;
    let impatient = source(replica.url(), "d").read_timeout(Duration::from_secs(2));
    let stream = Capture::unstarted(impatient).live().await;
    replica.control("START REPLICA").await;
    assert_fatal(next_error(stream).await, "log_replica_updates is OFF");

    let (source, down) =
        (both(&primary, &replica), format!("warning: MySQL at {}", replica.address()));
    drop(replica);
    assert_found(&check(source.clone()).await.unwrap(), &[&down]);
    drop(primary);
    assert!(check(source).await.unwrap_err().to_string().contains("refused"));
}
