//! What a reader sees while the pipeline is killed or replaced.

use cdc_testkit::{MySql, Postgres, Server, eventually};
use fastrand::Rng;

use super::Pair;

const TOTAL: &str = "SELECT sum(n) FROM (SELECT n FROM a UNION ALL SELECT n FROM b) both_tables";
const LOG: &str = "SELECT n, count(*) FROM moves GROUP BY n ORDER BY n";

async fn ledger(server: &impl Server, name: &str) -> Pair {
    let accounts = Vec::from_iter((0..500).map(|id| format!("({id}, 100)"))).join(", ");
    let setup = format!(
        "CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (id int PRIMARY KEY, n int);
         CREATE TABLE moves (n int); INSERT INTO a VALUES {accounts}; INSERT INTO b VALUES {accounts}"
    );
    let mut pair = Pair::of(server, name, &setup).await;
    let whole_rows = pair.source.either("DO 0", "ALTER TABLE moves REPLICA IDENTITY FULL");
    pair.source.each(&[whole_rows]).await;
    pair.configure("takeover_after = '300ms'\nflush_interval = '5ms'");
    pair.source.catch_up();
    pair
}

async fn a_reader_always_sees_the_same_total(server: &impl Server) {
    let (mut pair, mut random) = (ledger(server, "ledger").await, Rng::with_seed(1));
    for _ in 0..5 {
        let _killed_at_the_end = pair.source.spawn();
        let (seen, mut turns) = (pair.target.text("SELECT count(*) FROM moves").await, 0);
        let most = random.u32(5..40);
        eventually("it has moved on", async || {
            let (amount, count) = (random.u8(1..4), random.u32(1..500));
            let transfer = format!(
                "BEGIN; UPDATE a SET n = n - {amount} WHERE id < {count}; INSERT INTO moves VALUES ({amount});
                 UPDATE b SET n = n + {amount} WHERE id < {count}; COMMIT"
            );
            pair.source.each(&[&transfer]).await;
            for _ in 0..10 {
                assert_eq!(pair.target.text(TOTAL).await, "100000");
            }
            turns += u32::from(pair.target.text("SELECT count(*) FROM moves").await != seen);
            turns > most
        })
        .await;
    }
    // A replay would add to the table with no key, unless that were read again.
    assert!(!pair.agree_on(LOG).await.contains("snapshot"));
    pair.agree_on("SELECT * FROM a JOIN b USING (id) ORDER BY id").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn from_mysql_a_reader_always_sees_the_same_total() {
    a_reader_always_sees_the_same_total(MySql::shared()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn from_postgres_a_reader_always_sees_the_same_total() {
    a_reader_always_sees_the_same_total(Postgres::shared()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_that_froze_with_rows_written_is_replaced_and_commits_nothing() {
    let mut pair = ledger(MySql::shared(), "frozen").await;
    pair.source.each(&["CREATE TABLE c (id int PRIMARY KEY, d date)"]).await;
    pair.source.catch_up();
    pair.configure("takeover_after = '300ms'\nflush_interval = '1h'");
    let mut frozen = pair.source.spawn();
    // A value that needs a side column has the rows before it sent, and no flush comes.
    pair.source
        .each(&[
            "UPDATE a SET n = 0",
            "INSERT INTO moves VALUES (1)",
            "UPDATE b SET n = 200",
            "INSERT INTO moves VALUES (2)",
            "INSERT INTO c VALUES (1, NULL), (2, '0000-00-00')",
        ])
        .await;
    let holder =
        "SELECT 1 FROM pg_locks WHERE relation = 'moves'::regclass AND mode = 'RowExclusiveLock'";
    pair.target.until(holder).await;
    frozen.signal("STOP");
    pair.configure("takeover_after = '300ms'");
    pair.agree_on(LOG).await;
    frozen.signal("CONT");
    pair.source.project.logs("retrying").await;
    drop(frozen);
    pair.agree_on(LOG).await;
    pair.agree_on(TOTAL).await;
}
