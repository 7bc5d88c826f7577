//! Checkpoints in MySQL and in Postgres, and one process taking over from another.

use std::time::Duration;

use cdc_core::{Checkpoint, OffsetStore, Position, StoreContext};
use cdc_mysql::MySqlOffsetStore;
use cdc_postgres::PostgresOffsetStore;
use cdc_testkit::{
    ClickHouse, Dialect, JSONL, Mirror, MySql, Postgres, Process, Server, Version, eventually,
    from_each_source, mix::Mix, run, soon,
};

/// In the source's own database, beside the captured tables.
fn section(source: &Mirror, takeover_after: &str) -> String {
    let (kind, url) = (source.either("mysql", "postgres"), &source.source_url);
    format!("[offsets]\ntype = '{kind}'\nurl = '{url}'\ntakeover_after = '{takeover_after}'\n")
}

fn table(source: &Mirror, name: &str) -> String {
    format!("{}.{name}", source.either(&source.name, "cdc"))
}

fn store(source: &Mirror) -> Box<dyn OffsetStore> {
    let (url, hour) = (&source.source_url, Duration::from_secs(3600));
    match source.dialect {
        Dialect::MySql => {
            Box::new(MySqlOffsetStore::new(url).unwrap().takeover_after(hour).unwrap())
        }
        Dialect::Postgres => {
            Box::new(PostgresOffsetStore::new(url).unwrap().takeover_after(hour).unwrap())
        }
    }
}

async fn a_store_beside_the_captured_tables_is_not_captured(server: &impl Server) {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, a text); INSERT INTO t VALUES (1, 'x')";
    let mut source = Mirror::of(server, "beside", setup).await;
    // With no `tables`, it captures the whole database. An orderly stop gives the lease up.
    let (name, url, offsets) = (&source.name, &source.source_url, section(&source, "1h"));
    let config = format!("name = '{name}'\n[source]\nurl = '{url}'\n{offsets}{JSONL}");
    source.project.folder.write("cdc.toml", config);
    assert!(run(&mut source.project.command("status")).contains("checkpoint: none"));
    source.catch_up();
    source.each(&["INSERT INTO t VALUES (2, 'y')", "ALTER TABLE t RENAME COLUMN a TO b"]).await;
    run(&mut source.project.command("snapshot"));
    let log = source.catch_up();
    let position = format!("SELECT position FROM {}", table(&source, "cdc_checkpoints"));
    assert!(
        log.contains(&format!("stopped at {} ", source.session.text(&position).await)),
        "{log}"
    );
    assert!(!source.catch_up().contains("snapshot"));
    let changes = source.project.changes();
    assert!(changes.iter().all(|it| it["table"] == format!("{}.t", source.name)), "{changes:?}");
    let insert = changes.iter().find(|it| it["op"] == "insert").unwrap();
    assert_eq!(insert["after"], serde_json::json!({"id": 2, "a": "y"}));
    assert_eq!(changes.iter().filter(|it| it["op"] == "read").count(), 3);

    run(&mut source.project.command("remove"));
    assert_eq!(source.session.text(&position).await, "");
    let schemas = format!("SELECT count(*) FROM {}", table(&source, "cdc_checkpoint_schemas"));
    assert_eq!(source.session.text(&schemas).await, "0");
    source.each(&[&format!("UPDATE {} SET format = 2", table(&source, "cdc_checkpoints"))]).await;
    source.stops_with("the offset store has format 2, and this release reads 1");
}
from_each_source!(a_store_beside_the_captured_tables_is_not_captured);

async fn one_of_many_owns_and_a_deposed_one_changes_nothing(server: &impl Server) {
    let mut source = Mirror::of(server, "racing", "SELECT 1").await;
    let cx = StoreContext::new("it's a \\ \"名\" ");
    let checkpoint = |text: &str| Checkpoint::at(Position::new(text, text, text.repeat(300_000)));
    let (old, new) = (checkpoint("'\\😀"), checkpoint("%_\"é"));
    let mut racers = tokio::task::JoinSet::new();
    for _ in 0..4 {
        let (store, cx) = (store(&source), cx.clone());
        racers.spawn(async move { store.acquire(&cx).await.unwrap() });
    }
    let mut winner = soon(racers.join_next()).await.unwrap().unwrap();
    winner.save(&old).await.unwrap();
    assert!(racers.try_join_next().is_none());
    for other in ["it's a \\ \"名\"", "IT'S A \\ \"名\" "] {
        assert_eq!(store(&source).peek(&StoreContext::new(other)).await.unwrap(), None);
    }

    let expire =
        format!("UPDATE {} SET owned_until = '2000-01-01'", table(&source, "cdc_checkpoints"));
    source.each(&[&expire]).await;
    let mut successor = soon(racers.join_next()).await.unwrap().unwrap();
    assert_eq!(successor.load().await.unwrap().as_ref(), Some(&old));
    successor.save(&new).await.unwrap();
    for outcome in
        [winner.save(&old).await, winner.save(&checkpoint("x")).await, winner.clear().await]
    {
        assert!(outcome.unwrap_err().to_string().contains("taken the pipeline over"));
    }
    winner.close().await;
    assert!(
        store(&source).peek(&cx).await.unwrap() == Some(new) && racers.try_join_next().is_none()
    );
    successor.save(&old).await.unwrap();
    let revisions =
        format!("SELECT DISTINCT revision FROM {}", table(&source, "cdc_checkpoint_schemas"));
    assert_eq!(source.session.texts(&revisions).await.len(), 1);
}
from_each_source!(one_of_many_owns_and_a_deposed_one_changes_nothing);

async fn so_it_is_on_other_servers(version: Version) {
    one_of_many_owns_and_a_deposed_one_changes_nothing(MySql::shared_of(version)).await;
}
cdc_testkit::on_each_version!(so_it_is_on_other_servers: V5_7, MariaDb);

async fn a_standby_takes_over_under_load(server: &impl Server) {
    let mut source = Mirror::of(server, "failover", "SELECT 1").await;
    // Another database, which the comparison does not see.
    let mut keeper = Mirror::of(server, "keeper_of_failover", "SELECT 1").await;
    source.configure(&section(&keeper, "2s"));
    // Only an eviction can then free a frozen owner's slot in time.
    let config = source.project.folder.read("cdc.toml");
    source
        .project
        .folder
        .write("cdc.toml", config.replace("[source]", "[source]\nread_timeout = '1h'"));
    let seed = std::env::var("CDC_TEST_SEED").map_or(11, |seed| seed.parse().unwrap());
    let mut mix = Mix::create(&mut source, seed).await;
    let spawn = |source: &Mirror| {
        Process::spawn(source.project.command("run").stderr(source.project.folder.log("log")))
    };
    let mut leader = spawn(&source);
    source.converges(ClickHouse::shared()).await;
    let owner = format!("SELECT owner FROM {}", table(&keeper, "cdc_checkpoints"));
    let waits =
        |source: &Mirror| source.project.folder.read("log").matches("another process owns").count();

    let mut standby = None;
    for (round, ddl) in mix.shuffled_ddl().into_iter().take(4).enumerate() {
        let mut next = standby.take().unwrap_or_else(|| spawn(&source));
        eventually("a standby waits", async || waits(&source) > round).await;
        mix.write(&mut source, 30).await;
        mix.alter(&mut source, ddl).await;
        mix.write(&mut source, 30).await;
        let is_frozen = round % 2 == 0;
        leader.signal(if is_frozen { "STOP" } else { "KILL" });
        eventually("the standby owns the pipeline", async || {
            mix.write(&mut source, 1).await;
            keeper.session.text(&owner).await.starts_with(&format!("process {} ", next.id()))
        })
        .await;
        source.converges(ClickHouse::shared()).await;
        std::mem::swap(&mut leader, &mut next);
        if is_frozen {
            next.signal("CONT");
            mix.write(&mut source, 30).await;
            standby = Some(next);
        }
    }
    source.converges(ClickHouse::shared()).await;
}
from_each_source!(a_standby_takes_over_under_load);

#[tokio::test(flavor = "multi_thread")]
async fn the_store_follows_the_host_that_can_be_written() {
    let (mut first, second) = (MySql::start(&[]), MySql::shared());
    let mut source = Mirror::of(second, "writable", "SELECT 1").await;
    first.session().await.execute("SET GLOBAL super_read_only = 1").await;
    let both = source
        .source_url
        .replace(second.address(), &format!("{},{}", first.address(), second.address()));
    let (store, cx) = (MySqlOffsetStore::new(&both).unwrap(), StoreContext::new("p"));
    let mut lease = store.acquire(&cx).await.unwrap();
    lease.save(&Checkpoint::at(Position::new("1", "one", String::new()))).await.unwrap();
    assert_eq!(source.session.text("SELECT position FROM cdc_checkpoints").await, "one");

    let alone = MySqlOffsetStore::new(first.url()).unwrap();
    let error = alone.acquire(&cx).await.err().unwrap();
    assert!(
        error.kind() == cdc_core::ErrorKind::Transient && error.to_string().contains("read-only")
    );
    first.restart(true).await;
    alone.acquire(&cx).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_account_that_cannot_create_uses_tables_that_are_there() {
    let setup = "DROP ROLE IF EXISTS keeper; CREATE ROLE keeper LOGIN PASSWORD 'p'";
    let (server, cx) = (Postgres::shared(), StoreContext::new("p"));
    let mut source = Mirror::of(server, "kept", setup).await;
    let url = format!("postgres://keeper:p@{}/{}", server.address(), source.name);
    let limited = PostgresOffsetStore::new(&url).unwrap();
    let error = limited.acquire(&cx).await.err().unwrap().to_string();
    assert!(error.contains("permission denied") && error.contains("run once with one"), "{error}");
    store(&source).acquire(&StoreContext::new("other")).await.unwrap();
    let grants = "GRANT USAGE ON SCHEMA cdc TO keeper;
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA cdc TO keeper";
    source.each(&[grants]).await;
    let saved = Checkpoint::at(Position::new("1", "one", "schemas".into()));
    limited.acquire(&cx).await.unwrap().save(&saved).await.unwrap();
    assert_eq!(limited.peek(&cx).await.unwrap(), Some(saved));
}
