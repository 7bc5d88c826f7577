//! Leaves something in every stored format, and keeps it as a sample.

use std::{path::Path, process::Command};

use cdc_core::{FileOffsetStore, Pipeline};
use cdc_mysql::MySqlSource;
use cdc_sinks::{ClickHouseSink, ElasticsearchSink};
use cdc_testkit::{
    ClickHouse, Mirror, OpenSearch, Postgres, Server, eventually, refusing_address, run,
};

use super::{EXISTING, HISTORY, SPOOLED, SQL_STORES, Setting, jsonl, masked, servers};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it writes a sample"]
async fn a_sample() {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/samples")
        .join(std::env::var("CDC_TEST_SAMPLE").unwrap());
    std::fs::create_dir(&sample).unwrap();
    let mut setting = Setting::new().await;
    // A spool would otherwise note this machine's name and folder.
    let folder = &setting.source.project.folder;
    std::fs::create_dir(folder.join("spool")).unwrap();
    folder.write("spool/location", "spool 00000001, made at /var/lib/cdc/spool on cdc-1");
    for statements in [&HISTORY[..EXISTING], &HISTORY[EXISTING..]] {
        setting.commit(statements).await;
        for pipeline in ["mirrors", "kafka", "files"].into_iter().chain(SQL_STORES) {
            setting.catch_up(pipeline);
        }
        setting.configure(
            "spool",
            &format!(
                "[[sinks]]\ntype = 'clickhouse'\nurl = 'http://{}'\n{SPOOLED}",
                refusing_address()
            ),
        );
        setting.source.stops_with("wait for the next run");
    }
    setting.consume("sample_consumer", "[offsets]\npath = 'state'");
    setting.source.catch_up();
    leave_a_repair(&setting).await;
    leave_a_snapshot(&setting).await;
    leave_a_postgres_checkpoint(&setting).await;

    servers::dump(&mut setting, &sample).await;
    let folder = &setting.source.project.folder;
    for name in SQL_STORES.map(|store| format!("{store}.jsonl")).iter().map(|it| &**it).chain([
        "cdc.toml",
        "log",
        "postgres_source.jsonl",
        "consumed.jsonl",
    ]) {
        let _ = std::fs::remove_file(folder.join(name));
    }
    run(Command::new("cp").arg("-R").arg(folder.path()).arg(sample.join("folder")));
    // A report names the host and the folder.
    let script = format!(
        "grep -rlI process . | xargs sed -i -E 's/(process [0-9]+ on )[A-Za-z0-9._-]+/\\1cdc-1/g; s|{}|/var/lib/cdc|g'",
        folder.path().display()
    );
    run(Command::new("sh").args(["-c", &script]).current_dir(&sample));
}

async fn leave_a_repair(setting: &Setting) {
    setting.source.query("INSERT INTO $db.t (id, _version) VALUES (99, 1)").await;
    setting
        .source
        .query("ALTER TABLE $db.t UPDATE n = -1 WHERE id = 3 SETTINGS mutations_sync = 2")
        .await;
    let builder = Pipeline::builder("sample_mirrors")
        .source(MySqlSource::new(&setting.server.url_of(&setting.source.name)).unwrap())
        .sink(ClickHouseSink::new(ClickHouse::shared().url()).unwrap())
        .sink(ElasticsearchSink::new(&OpenSearch::shared().url()).unwrap())
        .offsets(FileOffsetStore::new(setting.source.project.folder.join("state")));
    assert_eq!(builder.repair(["*"], drop).await.unwrap().differences(), 2);
}

async fn leave_a_snapshot(setting: &Setting) {
    setting.configure(
        "reading",
        &format!("snapshot_rows_per_second = 10\nsnapshot_parallelism = 1\n{}", masked()),
    );
    let mut pipeline = setting.source.spawn();
    eventually("some are read", async || {
        setting.source.project.folder.read("reading.jsonl").lines().count() > 5
    })
    .await;
    pipeline.signal("TERM");
    assert!(pipeline.wait().await.success());
}

async fn leave_a_postgres_checkpoint(setting: &Setting) {
    let setup = "CREATE TYPE mood AS ENUM ('sad', 'glad');
        CREATE TABLE t (id uuid PRIMARY KEY, price numeric(9,2) DEFAULT 1.5, tags text[], made timestamptz, mood mood)";
    let other = Mirror::of(Postgres::shared(), "sample", setup).await;
    let config = format!(
        "name = 'sample_postgres_source'\n[source]\nurl = '{}'\n{}",
        other.source_url,
        jsonl("postgres_source")
    );
    setting.source.project.folder.write("cdc.toml", config);
    setting.source.catch_up();
}
