//! `kill -9` of the pipeline and of ClickHouse, under writes and DDL.

use std::{collections::HashMap, time::Duration};

use cdc_testkit::{
    ClickHouse, Gate, Mirror, MySql, Postgres, Server, from_each_source,
    mix::{Mix, OVERRIDES},
};
use fastrand::Rng;

fn seed() -> u64 {
    std::env::var("CDC_TEST_SEED").map_or(1, |seed| seed.parse().unwrap())
}

/// The checkpoint is in ClickHouse too.
async fn kills_at_random_moments_change_no_value(server: &impl Server) {
    let (mut clickhouse, mut random) = (ClickHouse::start(), Rng::with_seed(seed()));
    let mut mirror = Mirror::of(server, "killed", "SELECT 1").await;
    let offsets = format!(
        "[offsets]\ntype = 'clickhouse'\nurl = '{}'\ntakeover_after = '300ms'",
        clickhouse.url()
    );
    mirror
        .configure_for(clickhouse.url(), &format!("flush_interval = '50ms'\n{OVERRIDES}{offsets}"));
    let mut mix = Mix::create(&mut mirror, seed()).await;
    let mut pipeline = mirror.spawn();
    for (round, ddl) in [mix.shuffled_ddl(), mix.shuffled_ddl()].concat().into_iter().enumerate() {
        mix.write(&mut mirror, 15).await;
        mix.alter(&mut mirror, ddl).await;
        mix.write(&mut mirror, random.usize(..15)).await;
        tokio::time::sleep(Duration::from_millis(random.u64(..600))).await;
        assert!(pipeline.exited().is_none(), "{}", mirror.project.folder.read("log"));
        let victims = random.u8(..6);
        if victims < 2 {
            clickhouse.kill();
            clickhouse.launch();
        }
        if victims > 0 {
            drop(pipeline);
            pipeline = mirror.spawn();
        }
        // Before a later snapshot can mend it.
        if round % 4 == 3 {
            mirror.converges(&clickhouse).await;
        }
    }
    assert!(!mirror.project.folder.join("state").exists());
}

from_each_source!(kills_at_random_moments_change_no_value, usually mysql);

/// What tells a statement from others, and is the same on a replay.
fn ddl_in(statement: &str) -> Option<String> {
    let is_read_or_insert = statement.starts_with("SELECT") || statement.starts_with("INSERT");
    let parts = statement.split(',').filter(|part| !part.starts_with("\"change\""));
    (!is_read_or_insert).then(|| parts.collect::<String>().replace(char::is_numeric, ""))
}

async fn so_do_kills_just_before_and_after_each_ddl_statement(server: &impl Server) {
    let (mut clickhouse, mut random) = (ClickHouse::start(), Rng::with_seed(seed()));
    let (mut mirror, mut gate) =
        (Mirror::of(server, "gated", "SELECT 1").await, Gate::to(&clickhouse).await);
    mirror.configure_for(gate.url(), OVERRIDES);
    let mut mix = Mix::create(&mut mirror, seed()).await;
    for ddl in [None].into_iter().chain(mix.shuffled_ddl().map(Some)) {
        if let Some(ddl) = ddl {
            mix.write(&mut mirror, 10).await;
            mix.alter(&mut mirror, ddl).await;
            mix.write(&mut mirror, 10).await;
        }
        let mut sightings = HashMap::<String, u8>::new();
        let project = &mirror.project;
        let catch_up = || project.spawn(&mut project.catch_up_command());
        let mut pipeline = catch_up();
        let status = loop {
            let held = tokio::select! {
                held = gate.next() => held,
                status = pipeline.wait() => break status,
            };
            let count =
                ddl_in(&held.statement).map(|statement| sightings.entry(statement).or_default());
            match count.map(|count| std::mem::replace(count, count.saturating_add(1))) {
                Some(0) if ddl.is_some() => {}
                Some(0 | 1) => held.run_unanswered().await,
                _ => {
                    held.pass();
                    continue;
                }
            }
            drop(pipeline);
            if random.u8(..5) == 0 {
                clickhouse.kill();
                clickhouse.launch();
            }
            pipeline = catch_up();
        };
        let log = project.folder.read("log");
        assert!(status.success(), "{ddl:?}: {log}");
        assert_eq!(mirror.difference(&clickhouse).await, None, "{ddl:?}: {sightings:#?}\n{log}");
    }
}

from_each_source!(so_do_kills_just_before_and_after_each_ddl_statement, usually postgres);

#[tokio::test(flavor = "multi_thread")]
async fn a_delete_with_no_key_that_lands_after_its_sender_is_killed_takes_one_row() {
    let setup = "CREATE TABLE bag (a int); INSERT INTO bag VALUES (1), (1), (1)";
    let mut mirror = Mirror::of(MySql::shared(), "late_delete", setup).await;
    mirror.check().await;
    let mut gate = Gate::to(ClickHouse::shared()).await;
    mirror.configure_for(gate.url(), "");
    mirror.query("ALTER TABLE $db.bag ADD CONSTRAINT slow CHECK sleep(2) = 0").await;
    mirror.each(&["DELETE FROM bag LIMIT 1"]).await;
    let run = || mirror.project.spawn(&mut mirror.project.catch_up_command());
    let first = run();
    let insert = loop {
        match gate.next().await {
            held if held.statement.starts_with("INSERT") => break held,
            held => held.pass(),
        }
    };
    let mut landing = Some(tokio::spawn(async move { insert.run_unanswered().await }));
    let is_running = "SELECT 1 FROM system.processes WHERE query_id LIKE '%late_delete%bag%'";
    ClickHouse::shared().until(is_running).await;
    drop(first);
    let mut second = run();
    loop {
        tokio::select! {
            held = gate.next() => {
                // It lands after the look for receipts, unless that look waits for it.
                if let Some(landing) = landing.take_if(|_| held.statement.contains(" FINAL ")) {
                    landing.await.unwrap();
                }
                held.pass();
            }
            status = second.wait() => break assert!(status.success()),
        }
    }
    assert_eq!(mirror.difference(ClickHouse::shared()).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_change_partition_with_unsent_values_survive_a_kill_between_parts() {
    let rows: Vec<_> = (0..100).map(|id| format!("({id}, {id}, 'text {id}')")).collect();
    let setup =
        "CREATE TABLE t (id int PRIMARY KEY, p int NOT NULL, big text); INSERT INTO t VALUES ";
    let mut mirror =
        Mirror::of(MySql::shared(), "parts", &(setup.to_string() + &rows.join(","))).await;
    let mut clickhouse = ClickHouse::start();
    mirror.configure_for(clickhouse.url(), "[[sinks.tables]]\nmatch = '*'\npartition_by = 'p'");
    mirror.catch_up();
    let folder = "SELECT data_paths[1] FROM system.tables WHERE database = 'parts_mysql'";
    let folder = clickhouse.lines(folder).await.remove(0);
    let parts = || {
        let names = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name());
        names.filter(|name| !name.to_string_lossy().starts_with("tmp")).count()
    };
    let before = parts();
    mirror.each(&["SET binlog_row_image = NOBLOB", "UPDATE t SET p = p + 1000"]).await;
    let (process, started) = (mirror.spawn(), std::time::Instant::now());
    while parts() < before + 10 {
        assert!(started.elapsed() < cdc_testkit::TEST_TIMEOUT);
    }
    clickhouse.kill();
    drop(process);
    clickhouse.launch();
    mirror.catch_up();
    assert_eq!(mirror.difference(&clickhouse).await, None);
}

/// Postgres logs no DDL, so the run after the kill finds other names than the one before it did.
#[tokio::test(flavor = "multi_thread")]
async fn tables_that_swap_again_after_a_kill_at_any_step_of_a_swap_keep_their_mirrors() {
    let setup = "CREATE TABLE a (id int PRIMARY KEY, x int); CREATE TABLE b (id text PRIMARY KEY);
        INSERT INTO a VALUES (1, 2); INSERT INTO b VALUES ('b')";
    let swap = "ALTER TABLE a RENAME TO c; ALTER TABLE b RENAME TO a; ALTER TABLE c RENAME TO b";
    let mut mirror = Mirror::of(Postgres::shared(), "swaps", setup).await;
    let mut gate = Gate::to(ClickHouse::shared()).await;
    mirror.check().await;
    // Each of the three renames is an ALTER of the comment, and a RENAME.
    for last_step in 0..6 {
        mirror.each(&[swap]).await;
        mirror.configure_for(gate.url(), "");
        let (pipeline, mut steps) = (mirror.spawn(), 0..last_step);
        loop {
            match gate.next().await {
                held if ddl_in(&held.statement).is_none() => held.pass(),
                held if held.statement.starts_with("CREATE DATABASE") => held.pass(),
                held if steps.next().is_some() => held.pass(),
                held => break held.run_unanswered().await,
            }
        }
        drop(pipeline);
        mirror.each(&[swap]).await;
        mirror.configure_for(ClickHouse::shared().url(), "");
        let pipeline = mirror.spawn();
        mirror.converges(ClickHouse::shared()).await;
        drop(pipeline);
        mirror.check().await;
    }
}
