//! Concurrent writers, and every way to interrupt the pipeline.

use std::time::Duration;

use cdc_testkit::{
    Folded, JSONL, MySql, Postgres, Project, Proxy, Replica, Server, Version, Workload, eventually,
};

/// `CDC_TEST_FAULTS` raises it, for a long run.
const FAULTS: usize = 40;
const SHORT_FILES: &str = "--max-binlog-size=200000";
const QUICK_DEADLOCKS: &str = "deadlock_timeout = 20ms";

async fn survives(mut server: impl Server, seed: u64) {
    let (proxy, mut random) = (Proxy::to(server.address()).await, fastrand::Rng::with_seed(seed));
    let mut workload = Workload::create(&server, "shop").await;
    let sinks = format!(
        "read_timeout = '2s'\n{JSONL}[[sinks]]\ntype = 'jsonl'\npath = 'second/changes.jsonl'"
    );
    let project = Project::new(&proxy.url_for(&server.url_of("shop")), "shop", &sinks);
    project.catch_up();
    workload.start(seed);

    let written = || std::fs::metadata(project.folder.join("changes.jsonl")).unwrap().len();
    let mut process = project.start();
    for fault in 0..std::env::var("CDC_TEST_FAULTS").map_or(FAULTS, |count| count.parse().unwrap())
    {
        // Most faults should land while changes flow, and the rest while it starts.
        if random.u8(..4) > 0 {
            let before = written();
            eventually("changes flow", async || {
                assert!(process.exited().is_none(), "{}", project.folder.read("log"));
                written() > before
            })
            .await;
            workload.commits(random.u64(..60)).await;
        }
        tokio::time::sleep(Duration::from_micros(random.u64(..40_000))).await;
        assert!(process.exited().is_none(), "{}", project.folder.read("log"));
        match (fault % FAULTS, random.u8(..3)) {
            (10, _) => server.restart(true).await,
            (20, _) => proxy.freeze(),
            (30, _) => server.restart(false).await,
            (_, 0) => proxy.cut(),
            _ => {
                drop(process);
                process = project.start();
            }
        }
    }
    let tables = workload.finish().await;
    drop(process);
    project.catch_up();

    for file in ["changes.jsonl", "second/changes.jsonl"] {
        let folded = Folded::from_lines(&project.folder.read(file));
        println!("{file}: {} changes, {} repeats", folded.changes, folded.repeats);
        assert!(folded.tables == tables, "{file} does not fold to the source's tables");
        assert!(folded.changes > 1000 && folded.repeats > 0, "the faults interrupted nothing");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn by_file_and_position_the_output_folds_to_the_tables() {
    survives(MySql::start(&[SHORT_FILES]), 1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn by_gtid_the_output_folds_to_the_tables() {
    survives(MySql::start(&[MySql::GTID, &[SHORT_FILES]].concat()), 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_mariadb_the_output_folds_to_the_tables() {
    survives(MySql::start_of(Version::MariaDb, &[SHORT_FILES]), 6).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn on_the_newest_postgres_the_output_folds_to_the_tables() {
    survives(Postgres::start(Postgres::NEWEST, &[QUICK_DEADLOCKS]), 4).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`cargo test-all` runs it"]
async fn on_the_oldest_postgres_the_output_folds_to_the_tables() {
    survives(Postgres::start(Postgres::OLDEST, &[QUICK_DEADLOCKS]), 5).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_deploy_hands_over_with_no_gap() {
    hands_over(MySql::shared()).await;
    hands_over(&Postgres::start(Postgres::usual(), &[QUICK_DEADLOCKS])).await;
}

async fn hands_over(server: &impl Server) {
    let mut workload = Workload::create(server, "rolling").await;
    let project = Project::new(&server.url_of("rolling"), "rolling", JSONL);
    let mut owner = project.start();
    project.logs("following the log").await;
    workload.start(3);
    for signal in ["TERM", "INT"] {
        let standby = project.start();
        project.logs("another process owns").await;
        workload.commits(50).await;
        owner.signal(signal);
        assert!(owner.wait().await.success());
        owner = standby;
        project.logs("following the log").await;
    }
    let tables = workload.finish().await;
    owner.signal("TERM");
    assert!(owner.wait().await.success());
    project.catch_up();

    assert!(Folded::from_lines(&project.folder.read("changes.jsonl")).tables == tables);
}

/// The writers never pause. The primary is fenced and killed, and they move to the replica.
async fn it_follows_a_promotion_under_load(version: Version) {
    let (primary, replica) = Replica::with_primary(version, &[SHORT_FILES]).await;
    let (mut workload, router) =
        (Workload::create(&primary, "shop").await, Proxy::to(primary.address()).await);
    workload.route_through(&router);
    let (reader, written) = (Proxy::to(primary.address()).await, "changes.jsonl");
    let url = format!("{},{}", reader.url_for(primary.url()), replica.address());
    let project = Project::new(&url, "shop", &format!("read_timeout = '2s'\n{JSONL}"));
    let mut process = project.start();
    project.logs("following the log").await;
    workload.start(version as u64);
    workload.commits(200).await;

    // The reader falls behind, so that it must find its place in the replica's files.
    reader.freeze();
    workload.commits(50).await;
    let mut fence = primary.session().await;
    fence.execute("FLUSH TABLES WITH READ LOCK").await;
    replica.catch_up_with(&primary).await;
    drop(primary);
    replica.promote().await;
    router.redirect(replica.address());
    workload.commits(200).await;

    let tables = workload.finish().await;
    replica.session().await.execute("CREATE TABLE shop.last (id int)").await;
    eventually("the last change arrives", async || {
        assert!(process.exited().is_none(), "{}", project.folder.read("log"));
        project.folder.read(written).ends_with("}\n")
            && project.folder.read(written).contains("shop.last")
    })
    .await;
    let output = project.folder.read(written);
    let folded = Folded::from_lines(&output[..=output.trim_end().rfind('\n').unwrap()]);
    assert!(folded.tables == tables, "the output does not fold to the new primary's tables");
}

cdc_testkit::on_each_version!(it_follows_a_promotion_under_load: V5_7, V8_4, MariaDb);
