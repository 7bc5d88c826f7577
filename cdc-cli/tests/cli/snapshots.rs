//! Existing rows, under concurrent writers and crashes.

use std::{process::Command, time::Duration};

use cdc_testkit::{
    Dialect, JSONL, MySql, Postgres, Project, Server, Session, Version, Workload, eventually,
    fold_with_snapshots, run, text,
};
use serde_json::json;

const KILLS: usize = 12;
const MYSQL_DELAY: &str = "--binlog-group-commit-sync-delay=2000";

/// It leaves `snapshot` to its default.
fn project(url: &str, keys: &str) -> Project {
    Project::with_config(format!("name = 'snap'\n[source]\nurl = '{url}'\n{keys}\n{JSONL}"))
}

fn count(project: &Project, op: &str) -> usize {
    project.folder.read("changes.jsonl").matches(&format!("{{\"op\":\"{op}\"")).count()
}

async fn table_of_2000(server: &impl Server, database: &str) -> Session {
    let mut session = server.database(database).await;
    let rows: Vec<_> = (0..2000).map(|id| format!("({id})")).collect();
    session.execute("CREATE TABLE t (id int PRIMARY KEY)").await;
    session.execute(&format!("INSERT INTO t VALUES {}", rows.join(","))).await;
    session
}

/// `delay` is run over and over, where no setting makes commits show late.
async fn survives<S: Server>(server: S, delay: Option<&'static str>, seed: u64) {
    let (mut workload, mut random) =
        (Workload::create(&server, "shop").await, fastrand::Rng::with_seed(seed));
    let mut session = Session::to(&server.url_of("shop")).await;
    let rows: Vec<_> = (0..330).map(|id| format!("({id}, 0, 'old')")).collect();
    session.execute(&format!("INSERT INTO accounts VALUES {}", rows.join(","))).await;
    if S::DIALECT == Dialect::Postgres {
        session.execute("ALTER DATABASE shop SET synchronous_commit = on").await;
    }
    let delayer = tokio::spawn(async move {
        while let Some(sql) = delay {
            session.execute(sql).await;
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    });
    workload.burst = 30;
    workload.start(seed);
    workload.commits(20).await;

    let project = project(&server.url_of("shop"), "snapshot_rows_per_second = 20000");
    let config = project.folder.read("cdc.toml");
    // Chunks of a few rows.
    project.folder.write("cdc.toml", format!("memory_budget = '64KiB'\n{config}"));
    let mut process = project.start();
    project.logs("following the log").await;
    for _ in 0..KILLS {
        let reads = count(&project, "read") + random.usize(..200);
        run(project.command("snapshot").arg(["shop.accounts", "shop.*"][random.usize(..2)]));
        drop(process);
        process = project.start();
        eventually("rows are read", async || {
            assert!(process.exited().is_none(), "{}", project.folder.read("log"));
            count(&project, "read") > reads || project.folder.read("log").contains("is complete")
        })
        .await;
        drop(process);
        process = project.start();
        project.logs("following the log").await;
        workload.commits(random.u64(..20)).await;
    }
    drop(process);
    run(&mut project.command("snapshot"));
    process = project.start();
    project.logs("the snapshot is complete").await;
    workload.commits(20).await;
    let tables = workload.finish().await;
    drop(process);
    project.catch_up();
    delayer.abort();

    assert!(
        fold_with_snapshots(&project.folder.read("changes.jsonl")) == tables,
        "the tables differ"
    );
    assert!(
        count(&project, "snapshot_start") > count(&project, "snapshot_end"),
        "no snapshot was cut short"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn without_gtids_a_snapshot_survives_writers_and_kills() {
    survives(MySql::start(&[MYSQL_DELAY]), None, 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_gtids_a_snapshot_survives_writers_and_kills() {
    survives(MySql::start(&[MySql::GTID, &[MYSQL_DELAY]].concat()), None, 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_locking_reads_a_snapshot_survives_writers_and_kills() {
    survives(MySql::start_of(Version::V5_7, &[MYSQL_DELAY]), None, 3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mariadb_a_snapshot_survives_writers_and_kills() {
    let options =
        ["--rpl-semi-sync-master-wait-point=AFTER_SYNC", "--rpl-semi-sync-master-timeout=3"];
    // It gives up on the missing replica after one commit.
    let delay =
        "SET GLOBAL rpl_semi_sync_master_enabled = 0; SET GLOBAL rpl_semi_sync_master_enabled = 1";
    survives(MySql::start_of(Version::MariaDb, &options), Some(delay), 4).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_a_snapshot_survives_writers_and_kills() {
    let settings = [
        "synchronous_standby_names = nobody",
        "synchronous_commit = local",
        "deadlock_timeout = 20ms",
    ];
    let delay = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    survives(Postgres::start(Postgres::usual(), &settings), Some(delay), 5).await;
}

async fn resumes_at_the_chunk(server: &impl Server) {
    table_of_2000(server, "resumed").await;
    let project = project(
        &server.url_of("resumed"),
        "snapshot_rows_per_second = 500\nsnapshot_parallelism = 2",
    );
    let process = project.start();
    let saved = || {
        let state = std::fs::read(project.folder.join("state/snap/checkpoint.json")).ok()?;
        serde_json::from_slice::<serde_json::Value>(&state).ok()?["snapshots"]["reading"][0]["rows"]
            .as_u64()
    };
    eventually("a chunk is saved", async || saved() > Some(0)).await;
    drop(process);
    let (saved, before) = (saved().unwrap() as usize, count(&project, "read"));
    project.folder.write("cdc.toml", project.folder.read("cdc.toml").replace("= 500", "= 50000"));
    project.catch_up();

    assert_eq!(count(&project, "read") - before, 2000 - saved);
    assert_eq!((count(&project, "snapshot_start"), count(&project, "snapshot_end")), (1, 1));
    assert_eq!(fold_with_snapshots(&project.folder.read("changes.jsonl"))["resumed.t"].len(), 2000);
}

#[tokio::test]
async fn after_a_kill_it_resumes_at_the_chunk() {
    resumes_at_the_chunk(MySql::shared()).await;
    resumes_at_the_chunk(Postgres::shared()).await;
}

#[tokio::test]
async fn a_snapshot_can_be_asked_of_a_running_or_a_stopped_pipeline() {
    table_of_2000(MySql::shared(), "asked")
        .await
        .execute("CREATE TABLE other AS SELECT 1 AS a")
        .await;
    let project = project(&MySql::shared().url_of("asked"), "snapshot = 'never'");
    project.catch_up();
    let typo = project.command("snapshot").arg("asked.tt").output().unwrap();
    assert!(
        !typo.status.success() && text(&typo.stderr).contains("asked.tt matches no captured table")
    );
    assert_eq!(count(&project, "read"), 0);

    run(project.command("snapshot").arg("asked.t"));
    project.catch_up();
    project.catch_up();
    assert_eq!(count(&project, "read"), 2000);

    let _process = project.start();
    project.logs("following the log").await;
    run(&mut project.command("snapshot"));
    eventually("both are read", async || count(&project, "snapshot_end") == 3).await;
    assert_eq!(count(&project, "read"), 4001);
}

#[tokio::test]
async fn a_terminal_gets_a_progress_bar() {
    table_of_2000(MySql::shared(), "shown").await.execute("ANALYZE TABLE t").await;
    let project = project(&MySql::shared().url_of("shown"), "snapshot_rows_per_second = 1000");
    let command = format!(
        "stty cols 120 rows 20; {} run cdc.toml --until-caught-up",
        env!("CARGO_BIN_EXE_cdc")
    );
    let mut script = Command::new("script");
    let screen = run(script
        .args(["-qec", &command, "/dev/null"])
        .env("TERM", "xterm")
        .current_dir(project.folder.path()));
    for expected in ["shown.t", "█", " of about 2,000 rows, ", " left", "the snapshot is complete"]
    {
        assert!(screen.contains(expected), "no {expected:?} in {screen}");
    }
}

async fn read_by_debezium_consumers(server: &impl Server, connector: &str, position: &str) {
    table_of_2000(server, "as_debezium").await;
    let project = project(&server.url_of("as_debezium"), "");
    project.folder.write(
        "cdc.toml",
        project.folder.read("cdc.toml").replace("'snap'", "'dbz'") + "format = 'debezium'",
    );
    project.catch_up();
    let messages = project.changes();
    assert_eq!(messages.len(), 2000);
    for (message, source) in messages.iter().map(|message| (message, &message["source"])) {
        let found = json!([
            message["op"],
            message["before"],
            source["snapshot"],
            source["connector"],
            source["table"]
        ]);
        assert_eq!(found, json!(["r", null, "true", connector, "t"]));
        assert!(
            message["after"]["id"].is_u64() && source[position].as_u64() > Some(0),
            "{message}"
        );
    }
}

#[tokio::test]
async fn in_debeziums_format_a_snapshot_is_reads_alone() {
    read_by_debezium_consumers(MySql::shared(), "mysql", "pos").await;
    read_by_debezium_consumers(Postgres::shared(), "postgresql", "lsn").await;
}
