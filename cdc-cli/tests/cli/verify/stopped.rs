//! With nothing running, and mirrors that are spoilt in odd ways.

use cdc_testkit::{
    ClickHouse, JSONL, Mirror, MySql, Postgres, Server, from_each_source, mix::OVERRIDES, text,
    users, views,
};

use super::{assert_verified, verify};

const TABLE: &str =
    "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)";

async fn a_stopped_pipeline_is_run_for_the_repair(server: &impl Server) {
    let more = "CREATE TABLE placed (id int PRIMARY KEY, n int NOT NULL); INSERT INTO placed VALUES (1, 1), (2, 2), (3, 3);
        CREATE TABLE bag (n int); INSERT INTO bag VALUES (1), (1), (NULL);
        CREATE TABLE gone (id int PRIMARY KEY); INSERT INTO gone VALUES (7)";
    let mut source = Mirror::of(server, "mended", &format!("{TABLE}; {more}")).await;
    source.configure(OVERRIDES);
    source.check().await;
    assert_verified(&source).await;
    for sql in [
        // No write of the pipeline's could outrank these.
        "INSERT INTO $db.t VALUES (1, -1, 18446744073709551615, 0), (9, 9, 18446744073709551615, 0)",
        "INSERT INTO $db.placed VALUES (1, 5, 1, 0)",
        "INSERT INTO $db.placed SELECT 2, 2 + number, (SELECT max(_version) + 2 FROM $db.placed), 1 - number FROM numbers(2)",
        // Its twin has the same version.
        "INSERT INTO $db.placed SELECT id, 99, _version, 0 FROM $db.placed WHERE id = 3",
        "INSERT INTO $db.bag VALUES (1, 'third', 1, 0)",
        "ALTER TABLE $db.bag DELETE WHERE n IS NULL SETTINGS mutations_sync = 2",
        "DROP TABLE $db.gone",
    ] {
        source.query(sql).await;
    }
    source.each(&["UPDATE t SET n = 30 WHERE id = 3"]).await;

    let output =
        source.project.command("verify").arg(format!("{}.t", source.name)).output().unwrap();
    let (listed, log) = (text(&output.stdout), text(&output.stderr));
    assert!(
        listed.contains(&format!("different {}.t id=1 in sink clickhouse: n\n", source.name)),
        "{listed}{log}"
    );
    assert!(
        listed.ends_with("3 rows compared, 3 wrong; 0 others were changing meanwhile\n"),
        "{listed}"
    );
    assert!(
        output.status.code() == Some(1) && log.contains("the pipeline is not running"),
        "{log}"
    );

    let rounds = verify(&source, &["--repair"]).await;
    rounds[0].assert_lists([
        "different 1 t id=1 n",
        "extra 1 placed id=3",
        "extra 1 t id=9",
        "extra 1 placed id=1",
        "different 1 placed id=2 n",
        "extra 1 bag n=1",
        "missing 1 bag n=NULL",
    ]);
    rounds[1].assert_clean();
    assert_eq!(source.difference(ClickHouse::shared()).await, None);
    source.follows(&["INSERT INTO t VALUES (9, 90)", "UPDATE t SET n = 10 WHERE id = 1"]).await;
    if source.dialect == cdc_testkit::Dialect::Postgres {
        source.session.until("SELECT 1 FROM pg_replication_slots WHERE database = current_database() HAVING count(*) = 1").await;
    }
}
from_each_source!(a_stopped_pipeline_is_run_for_the_repair);

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_the_transforms_keep_are_not_extra() {
    let mut source = Mirror::of(MySql::shared(), "archived", TABLE).await;
    source.configure("[[transforms]]\ntype = 'skip_operations'\noperations = ['delete']");
    source.catch_up();
    source.each(&["DELETE FROM t WHERE id = 1"]).await;
    source.catch_up();
    source.query("INSERT INTO $db.t SELECT 2, -2, max(_version) + 2, 0 FROM $db.t").await;
    verify(&source, &["--repair"]).await[0].assert_lists(["different 1 t id=2 n"]);
    assert_eq!(source.query("SELECT n FROM $db.t FINAL ORDER BY id").await, ["1", "2", "3"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_with_very_many_wrong_rows_is_read_again() {
    let fill =
        "INSERT INTO t SELECT 4 + 1000 * a.n + b.n, 0 FROM numbers a, numbers b WHERE a.n < 20";
    let setup = format!("{TABLE}; {}; {fill}; DROP TABLE numbers", users::numbers());
    let mut source = Mirror::of(MySql::shared(), "emptied", &setup).await;
    source.catch_up();
    source.query("TRUNCATE TABLE $db.t").await;
    let output = source.project.command("verify").arg("--repair").output().unwrap();
    let log = text(&output.stderr);
    assert!(output.status.success() && log.contains(".t is read again in full"), "{log}");
    assert_eq!(text(&output.stdout).matches("missing").count(), 20_003);
    assert_eq!(source.difference(ClickHouse::shared()).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_cannot_be_verified_is_named() {
    let mut source = Mirror::of(Postgres::shared(), "unverified", TABLE).await;
    let refuses = |source: &Mirror, arguments: &[&str], expected: &str| {
        let output = source.project.command("verify").args(arguments).output().unwrap();
        let said = format!("{}{}", text(&output.stdout), text(&output.stderr));
        assert!(
            output.status.code() == Some(1) && said.contains(expected),
            "{expected} is not in: {said}"
        );
    };
    refuses(&source, &[], "has no checkpoint");
    source.check().await;
    refuses(&source, &["no.such"], "no.such matches no captured table");

    // A repair must not take another table's rows for extra ones.
    source.query("CREATE TABLE $db.theirs ENGINE = MergeTree ORDER BY id AS SELECT 5 AS id").await;
    source.configure("[[sinks.tables]]\nmatch = '*'\nname = 'theirs'");
    refuses(&source, &["--repair"], "has rows that no pipeline put there");
    source.configure("");
    source.query("ALTER TABLE $db.t DROP COLUMN n").await;
    refuses(&source, &[], "has lost its column n");
    views::configure(&source, JSONL);
    refuses(&source, &[], "no sink of this pipeline can be verified");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_is_delivered_before_any_row_is_taken_for_extra() {
    let mut source = Mirror::of(MySql::shared(), "rotated", TABLE).await;
    source.catch_up();
    source
        .each(&["RENAME TABLE t TO old; CREATE TABLE t LIKE old; INSERT INTO t VALUES (4, 4)"])
        .await;
    verify(&source, &["$db.t", "--repair"]).await[0].assert_clean();
    assert_eq!(source.difference(ClickHouse::shared()).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removal_that_is_refused_does_not_hold_up_the_log() {
    let mut source = Mirror::of(MySql::shared(), "constrained", TABLE).await;
    source.catch_up();
    source.query("INSERT INTO $db.t VALUES (9, -1, 1, 0)").await;
    source.query("ALTER TABLE $db.t ADD CONSTRAINT positive CHECK n >= 0").await;
    let _pipeline = source.spawn();
    source.project.logs("following the log").await;
    verify(&source, &["--repair"]).await[1].assert_lists(["extra 1 t id=9"]);
    source.project.logs("wrong rows of constrained_mysql.t stay in sink clickhouse").await;
    source.each(&["INSERT INTO t VALUES (9, 9)"]).await;
    source.converges(ClickHouse::shared()).await;
}
