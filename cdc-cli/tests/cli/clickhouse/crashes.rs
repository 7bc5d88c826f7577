//! `kill -9` of the pipeline and of ClickHouse, under writes and DDL.

use std::{collections::HashMap, time::Duration};

use cdc_testkit::{ClickHouse, Gate, Server};
use fastrand::Rng;

use super::{
    mirror::Mirror,
    mix::{Mix, OVERRIDES},
};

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

from_each_source!(kills_at_random_moments_change_no_value);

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
        let catch_up = || project.spawn(project.command("run").arg("--until-caught-up"));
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

from_each_source!(so_do_kills_just_before_and_after_each_ddl_statement);
