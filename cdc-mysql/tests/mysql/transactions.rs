//! Only what commits is delivered: through savepoints, XA, compression and logged rollbacks.

use std::collections::{BTreeMap, BTreeSet};

use cdc_core::{Batch, Row, Value};
use cdc_testkit::{Capture, MySql, Server, Session, Version};
use fastrand::Rng;

use crate::capture::{capture_of, inserts, logged, purge, source};

const TABLE: &str = "CREATE TABLE t (id int)";
/// Each writer has a table to itself, so that none waits for another's locks.
const WRITTEN: [&str; 3] = ["t0", "t1", "t2"];
const COLUMNS: &str = "(id int AUTO_INCREMENT PRIMARY KEY, n int, padding text)";
const STEPS: usize = 150;

#[derive(Default)]
struct Mirror {
    rows: BTreeMap<(String, i64), i64>,
    ids: BTreeSet<String>,
}

impl Mirror {
    fn apply(&mut self, batches: &[Batch]) {
        for change in batches.iter().flat_map(Batch::changes) {
            let entry = |row: Row<'_>| match (row.get("id"), row.get("n")) {
                (Some(Value::Int(id)), Some(Value::Int(n))) => {
                    ((change.meta().schema().name().to_string(), id), n)
                }
                other => panic!("{other:?}"),
            };
            assert!(self.ids.insert(change.meta().id().to_string()), "an id is used twice");
            if let Some((key, n)) = change.before().map(entry) {
                assert_eq!(self.rows.remove(&key), Some(n), "{key:?}");
            }
            if let Some((key, n)) = change.after().map(entry) {
                assert_eq!(self.rows.insert(key, n), None);
            }
        }
    }

    async fn assert_equals(&self, session: &mut Session) {
        let mut expected = Vec::new();
        for table in ["plain"].iter().chain(&WRITTEN) {
            let sql = format!("SELECT CONCAT('{table} ', id, ' ', n) FROM {table} ORDER BY id");
            expected.extend(session.texts(&sql).await);
        }
        let found = self.rows.iter().map(|((table, id), n)| format!("{table} {id} {n}"));
        assert_eq!(found.zip(&expected).find(|(found, expected)| found != *expected), None);
        assert_eq!(self.rows.len(), expected.len());
    }
}

/// What lies between a transaction's start and its end.
fn statements(table: &str, is_xa: bool, random: &mut Rng) -> String {
    let (mut sql, mut savepoints) = (String::new(), Vec::new());
    for _ in 0..random.u8(1..10) {
        let (n, name) = (random.u16(..), ["a", "B", "`c d`", "`é```"][random.usize(..4)]);
        sql += &match random.u8(..16) {
            0..4 => format!("INSERT INTO {table} (n) VALUES ({n}), (0);"),
            4 => format!("UPDATE {table} SET n = n + 1 ORDER BY id DESC LIMIT 3;"),
            5 => format!("DELETE FROM {table} ORDER BY id LIMIT 40;"),
            // Several batches' worth.
            6 => format!(
                "INSERT INTO {table} (n, padding) VALUES {};",
                vec![format!("({n}, REPEAT('x', 20000))"); 40].join(",")
            ),
            7..10 => {
                savepoints.retain(|set| *set != name);
                savepoints.push(name);
                format!("SAVEPOINT {name};")
            }
            10..13 if !savepoints.is_empty() => {
                savepoints.truncate(random.usize(1..=savepoints.len()));
                format!("ROLLBACK TO {};", savepoints.last().unwrap().to_uppercase())
            }
            // What cannot be undone makes the server log a rollback, where it would drop the rows.
            13 if !is_xa => {
                "CREATE TEMPORARY TABLE spare (a int); DROP TEMPORARY TABLE spare;".into()
            }
            14 => format!(
                "UPDATE {table} AS a, plain AS b SET a.n = {n}, b.n = {n} WHERE a.id % 50 = 1 AND \
                 b.id = 1;"
            ),
            _ => format!("INSERT INTO plain (n) VALUES ({n});"),
        };
    }
    sql
}

async fn random_transactions(version: Version) {
    let mut server = MySql::start_of(version, &[]);
    let mut observer = server.database("d").await;
    observer.execute(&format!("CREATE TABLE plain {COLUMNS} ENGINE = MyISAM")).await;
    let mut writers = Vec::new();
    for table in WRITTEN {
        observer.execute(&format!("CREATE TABLE {table} {COLUMNS}")).await;
        writers.push((Session::to(&server.url_of("d")).await, false));
    }
    let capture = Capture::start(source(server.url(), "d")).await;
    let (mut mirror, mut random) = (Mirror::default(), Rng::with_seed(version as u64));
    let is_8_or_later = !matches!(version, Version::V5_7 | Version::MariaDb);

    for _ in 0..STEPS {
        let writer = random.usize(..WRITTEN.len());
        let ((session, is_prepared), table) = (&mut writers[writer], WRITTEN[writer]);
        // The same name is used again and again.
        let (xid, outcome) =
            (format!("'{table}', 'b''', 7"), ["COMMIT", "COMMIT", "ROLLBACK"][random.usize(..3)]);
        if is_8_or_later && !*is_prepared {
            session
                .execute(&format!("SET binlog_transaction_compression = {}", random.bool()))
                .await;
        }
        let sql = if std::mem::take(is_prepared) {
            format!("XA {outcome} {xid}")
        } else if random.bool() {
            format!("BEGIN; {} {outcome}", statements(table, false, &mut random))
        } else {
            *is_prepared = random.u8(..4) > 0;
            let end = match *is_prepared {
                true => format!("XA PREPARE {xid}"),
                false => format!("XA COMMIT {xid} ONE PHASE"),
            };
            format!("XA START {xid}; {} XA END {xid}; {end}", statements(table, true, &mut random))
        };
        session.execute(&sql).await;
        match random.u8(..20) {
            0 => observer.execute("FLUSH BINARY LOGS").await,
            1..4 => {
                mirror.apply(&capture.batches().await);
                mirror.assert_equals(&mut observer).await;
            }
            _ => {}
        }
    }
    mirror.apply(&capture.batches().await);
    mirror.assert_equals(&mut observer).await;
    // Since 8.0, MySQL cuts what is rolled back out of its log.
    let undoing = if is_8_or_later { "SAVEPOINT" } else { "ROLLBACK TO" };
    for text in [undoing, "XA ROLLBACK", "XA COMMIT"] {
        assert!(logged(&mut observer, text).await > 0, "the log has no {text}");
    }
    assert_eq!(logged(&mut observer, "Transaction_payload").await > 0, is_8_or_later);

    // A prepared transaction outlasts the server's process, and the reader's.
    observer.execute("CREATE TABLE t (id int)").await;
    observer.execute("XA START 'x'; INSERT INTO t VALUES (1); XA END 'x'; XA PREPARE 'x'").await;
    assert_eq!(capture.lines().await, ["create t"]);
    server.restart(true).await;
    server.session().await.execute("INSERT INTO d.t VALUES (2); XA COMMIT 'x'").await;
    assert_eq!(capture.lines().await, inserts([2, 1]));
}

crate::on_each_version!(random_transactions);

#[tokio::test]
async fn an_xa_transaction_prepared_before_the_first_start_is_delivered_or_missed_loudly() {
    let server = MySql::start(&[]);
    let mut session = server.database("d").await;
    let prepare = |id| {
        format!("XA START '{id}'; INSERT INTO t VALUES ({id}); XA END '{id}'; XA PREPARE '{id}';")
    };
    session.execute(&format!("{TABLE}; {} {} FLUSH BINARY LOGS", prepare(1), prepare(2))).await;
    let capture = Capture::start(source(server.url(), "d")).await;
    session.execute("XA COMMIT '1'").await;
    assert_eq!(capture.lines().await, inserts([1]));

    session.execute("PURGE BINARY LOGS BEFORE NOW() + INTERVAL 1 DAY; XA COMMIT '2'").await;
    assert!(capture.stops_with("its rows are no longer in the log").await.is_empty());
}

#[tokio::test]
async fn the_rollback_of_an_xa_transaction_needs_none_of_its_rows() {
    let server = MySql::start(MySql::GTID);
    let (capture, mut session) = capture_of(&server, "d", TABLE).await;
    session.execute("XA START 'x'; INSERT INTO t VALUES (1); XA END 'x'; XA PREPARE 'x'").await;
    assert!(capture.lines().await.is_empty());
    purge(&mut session).await;
    session.execute("XA ROLLBACK 'x'; INSERT INTO t VALUES (2)").await;
    assert_eq!(capture.lines().await, inserts([2]));
}

#[tokio::test]
async fn a_table_that_is_swapped_under_a_prepared_transaction_stops_the_pipeline() {
    let server = MySql::start_of(Version::V5_7, &[]);
    for (xid, flushes) in [("followed", false), ("searched", false), ("searched far", true)] {
        let setup = "CREATE TABLE t (a int, b int); CREATE TABLE _new (b int, a int)";
        let (mut capture, mut session) = capture_of(&server, "d", setup).await;
        let prepare = format!(
            "XA START '{xid}'; INSERT INTO t VALUES (1, 2); XA END '{xid}'; XA PREPARE '{xid}'"
        );
        Session::to(&server.url_of("d")).await.execute(&prepare).await;
        session.execute(if flushes { "FLUSH BINARY LOGS" } else { "DO 0" }).await;
        session.execute("RENAME TABLE t TO _old, _new TO t").await;
        if xid != "followed" {
            capture.batches().await;
        }
        session.execute(&format!("XA COMMIT '{xid}'")).await;
        let delivered = capture.stops_with("d.t was redefined while an XA transaction").await;
        assert!(delivered.iter().all(|line| line.starts_with("alter")), "{delivered:?}");

        capture.source = capture.source.exclude_tables(["d.t"]);
        assert!(capture.lines().await.is_empty());
    }
}

#[tokio::test]
async fn savepoints_that_the_server_may_take_for_one_stop_the_pipeline() {
    let setup = "CREATE TABLE t (id int); CREATE TABLE plain (id int) ENGINE = MyISAM";
    let (capture, mut session) =
        capture_of(MySql::shared_of(Version::MariaDb), "accents", setup).await;
    session.execute("BEGIN; INSERT INTO t VALUES (1); SAVEPOINT é; INSERT INTO t VALUES (2)").await;
    session.execute("SAVEPOINT e; INSERT INTO plain VALUES (3); ROLLBACK TO é; COMMIT").await;
    assert_eq!(capture.stops_with("which savepoint").await, ["insert plain [Int(3)]"]);
}
