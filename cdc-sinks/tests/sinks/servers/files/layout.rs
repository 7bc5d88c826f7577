//! Records, partitions, and when a file ends.

use std::collections::BTreeSet;

use cdc_core::{Column, Event, Pipeline, Result, Value};
use cdc_mysql::MySqlSource;
use cdc_sinks::{FileFormat, FilesSink, HiveEngine, RecordWriter};
use cdc_testkit::{Mirror, MySql, Postgres, Spark, Version, eventually};

use super::{
    capture, lake,
    oracle::{self, Text},
    stores::Store,
};

#[tokio::test(flavor = "multi_thread")]
async fn each_change_has_its_records() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, a int, b int DEFAULT 7); INSERT INTO t VALUES (4, 1, 1)";
    let mut source = capture(MySql::shared(), "records", setup, "").await;
    source.catch_up();
    let statements = "SET binlog_row_image = MINIMAL; INSERT INTO t (id) VALUES (5); UPDATE t SET a = 2 WHERE id = 5;
        DELETE FROM t WHERE id = 5; SET binlog_row_image = FULL; UPDATE t SET id = 9 WHERE id = 4;
        ALTER TABLE t CHANGE a c int, MODIFY b bigint; UPDATE t SET c = 3; TRUNCATE t; DROP TABLE t";
    source.each(&[statements]).await;
    source.catch_up();
    let store = lake(&source.project);
    assert_eq!(
        store
            .lines("records_mysql/t/pt_hour=", "_cdc_op _cdc_fields id a b c b_2 _cdc_absent")
            .await,
        [
            "read 3 4 1 1 - - -",
            "insert 3 5 - 7 - - -",
            "update 3 5 2 - - - b",
            "delete 3 5 - - - - a,b",
            "update_before 3 4 1 1 - - -",
            "update 3 9 1 1 - - -",
            "update 5 9 - - 3 1 -",
            "truncate 5 - - - - - -",
            "drop 5 - - - - - -",
        ]
    );
    let identities = store.lines("records", "_cdc_id _cdc_version").await;
    assert_eq!((BTreeSet::from_iter(&identities).len(), &identities[4]), (8, &identities[5]));
    for path in store.paths("records").await {
        let widths = store.lines(&path, "_cdc_fields").await;
        assert!(widths.iter().all(|width| *width == widths[0]), "{widths:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn partitions_follow_the_commit_time_in_their_zone() {
    let keys = "time_zone = 'America/New_York'\npartition = 'dt=%Y-%m-%d/at=%H:%M'";
    let server = MySql::shared_of(Version::MariaDb);
    let mut source = capture(server, "zoned", "CREATE TABLE t (id int PRIMARY KEY)", keys).await;
    source.catch_up();
    for (id, time) in (1..).zip(["03:59:59", "05:30:00", "06:30:00", "07:00:00"]) {
        let clock = format!("SET timestamp = UNIX_TIMESTAMP('2024-11-03 {time}')");
        source.each(&[&clock, &format!("INSERT INTO t VALUES ({id})")]).await;
    }
    source.catch_up();
    for (partition, ids) in
        [("02/at=23%3A59", "1"), ("03/at=01%3A30", "2 3"), ("03/at=02%3A00", "4")]
    {
        let folder = format!("zoned_mysql/t/dt=2024-11-{partition}/");
        assert_eq!(lake(&source.project).lines(&folder, "id").await.join(" "), ids);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_ends_at_its_size_or_its_age() {
    let keys = "format = 'jsonl'\nfile_size = '100KB'\nfile_age = '1s'";
    let setup = "CREATE TABLE t (id int PRIMARY KEY, s text)";
    let mut source = capture(Postgres::shared(), "rolled", setup, keys).await;
    source.catch_up();
    let (store, _running) = (lake(&source.project), source.spawn());
    source.each(&["INSERT INTO t SELECT generate_series(1, 1000), repeat('x', 750)"]).await;
    let mut sizes = Vec::new();
    eventually("every row is there, with no stop", async || {
        let mut lines = 0;
        sizes.clear();
        for path in store.paths("rolled").await {
            let file = store.read(&path).await;
            lines += file.iter().filter(|byte| **byte == b'\n').count();
            sizes.push(file.len() / 2000 * 2000);
        }
        lines == 1000
    })
    .await;
    sizes.sort();
    assert!(sizes.len() >= 10 && sizes[1..].iter().all(|size| *size == 100_000), "{sizes:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn hundreds_of_tables_need_few_descriptors_and_end_their_files_early() {
    let each = |sql: &str| (0..300).map(|n| sql.replace('#', &n.to_string())).collect::<String>();
    let setup = each("CREATE TABLE t# (id int PRIMARY KEY, s text);");
    let mut source = capture(Postgres::shared(), "hundreds", &setup, "").await;
    source.catch_up();
    // One transaction of 48 MB, which is over what the open files of this size may take.
    super::configure(&source, "lake", "file_size = '16MiB'");
    let insert = |id| each(&format!("INSERT INTO t# VALUES ({id}, repeat('x', 40000));"));
    source.each(&[&(1..=4).map(insert).collect::<String>()]).await;
    let run = source.project.catch_up_command();
    let variables = run.get_envs().map(|(name, value)| (name, value.unwrap()));
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", "ulimit -n 64; exec \"$@\"", "sh"]);
    cdc_testkit::run(limited.arg(run.get_program()).args(run.get_args()).envs(variables));
    let store = lake(&source.project);
    assert!((301..600).contains(&store.paths("hundreds").await.len()));
    assert_eq!(store.records("hundreds").await.len(), 1200);
}

struct Csv(String);

impl RecordWriter for Csv {
    fn write(&mut self, record: &[Value<'_>]) -> Result<()> {
        self.0 += &format!("{:?},{:?}\n", record[2], record[8]);
        Ok(())
    }

    fn size(&self) -> usize {
        self.0.len()
    }

    fn finish(self: Box<Self>) -> Result<Vec<u8>> {
        Ok(self.0.into())
    }
}

fn by_region(event: Event<'_>) -> Result<Vec<String>> {
    let row = if let Event::Change(change) = event { change.after() } else { None };
    Ok(vec![match row.and_then(|row| row.get("region")) {
        Some(Value::Text(region)) => region.into(),
        _ => String::new(),
    }])
}

#[tokio::test(flavor = "multi_thread")]
async fn on_hdfs_every_file_and_folder_gets_the_file_mode() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)";
    let shop = Mirror::of(MySql::shared(), "hdfs_mode", setup).await;
    let Store::Hdfs { url, path, client } = Store::hdfs("mode") else { unreachable!() };
    let source = MySqlSource::new(&shop.source_url).unwrap();
    let sink = FilesSink::new(&url).unwrap().file_mode(0o640).unwrap();
    let pipeline = Pipeline::builder("mode").source(source).sink(sink).until_caught_up().spawn();
    pipeline.join().await.unwrap();
    let entries = client.list_status(&path, true).await.unwrap();
    assert!(entries.iter().any(|entry| entry.path.ends_with(".parquet")));
    for entry in entries {
        assert_eq!(entry.permission, if entry.isdir { 0o750 } else { 0o640 }, "{}", entry.path);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_program_brings_its_own_partitioner_and_writer() {
    let setup =
        "CREATE TABLE t (id int PRIMARY KEY, region text); INSERT INTO t VALUES (1, '../a=b')";
    let mut source = Mirror::of(MySql::shared(), "own_rules", setup).await;
    let (name, url) = (source.name.clone(), source.source_url.clone());
    let (store, parquet) = (lake(&source.project), source.project.folder.join("parquet"));
    let sink = |url: &str| FilesSink::new(url).unwrap().partitioner(["region"], by_region).unwrap();
    let catch_up = async |sink: FilesSink| {
        let source = MySqlSource::new(&url).unwrap().tables([format!("{name}.*")]);
        Pipeline::builder(&name).source(source).sink(sink).until_caught_up().spawn().join().await
    };
    let header =
        |columns: &[Column]| Ok(Csv(format!("{},{}\n", columns[2].name(), columns[8].name())));
    let custom = sink(&store.url()).format(FileFormat::custom("csv", header).unwrap());
    let script = custom.hive();
    catch_up(custom).await.unwrap();
    let path = &store.paths(&name).await[0];
    assert!(path.starts_with("own_rules_mysql/t/region=..%2Fa%3Db/") && path.ends_with(".csv"));
    assert_eq!(store.read(path).await, "_cdc_op,id\nText(\"read\"),Int(1)\n");
    assert!(script.ddl(HiveEngine::Hive).await.unwrap_err().to_string().contains("custom format"));

    let sink = || sink(parquet.to_str().unwrap());
    for statement in
        ["DO 0", "INSERT INTO t VALUES (2, '../a=b'), (3, 'é')", "DELETE FROM t WHERE id = 1"]
    {
        source.each(&[statement]).await;
        catch_up(sink()).await.unwrap();
        let statements = sink().hive().incremental_merge(HiveEngine::Spark).await.unwrap();
        Spark::shared().run(&statements.join(";")).await;
        oracle::assert_equal(&mut source, Text::Whole).await;
    }
    source.each(&["INSERT INTO t VALUES (4, REPEAT('x', 300))"]).await;
    assert!(catch_up(sink()).await.unwrap_err().to_string().contains("is over 255 bytes"));
}
