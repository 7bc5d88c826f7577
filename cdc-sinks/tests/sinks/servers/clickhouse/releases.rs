//! The LTS releases, and an upgrade from one.

use cdc_testkit::{ClickHouse, ClickHouseRelease, Mirror, Postgres, Scratch, text};

use crate::servers::pass_with;

fn passes_on(release: ClickHouseRelease) {
    let modules = ["cluster", "crashes", "ddl", "overrides", "queries", "rows", "values"]
        .map(|it| format!("::clickhouse::{it}::"));
    // It needs two statements at once.
    let skipped = "a_delete_with_no_key_that_lands_after_its_sender_is_killed";
    pass_with((ClickHouseRelease::VARIABLE, release), &modules, skipped);
}

#[test]
#[ignore = "`cargo test-all` runs it"]
fn values_ddl_and_crashes_on_24_8() {
    passes_on(ClickHouseRelease::Lts24);
}

#[test]
#[ignore = "`cargo test-all` runs it"]
fn values_ddl_and_crashes_on_25_8() {
    passes_on(ClickHouseRelease::Lts25);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`cargo test-all` runs it"]
async fn a_mirror_keeps_its_columns_and_finds_its_rows_through_upgrades() {
    let setup = r#"CREATE TABLE bag (n int, day date, at time, "a.x" int[], "a.y" int[]);
        ALTER TABLE bag REPLICA IDENTITY FULL;
        INSERT INTO bag SELECT n, '9999-12-31', '12:00', '{1}', '{}' FROM generate_series(1, 3) n"#;
    let mut mirror = Mirror::of(Postgres::shared(), "upgraded", setup).await;
    let mut server = ClickHouse::start_of(ClickHouseRelease::Lts24, Scratch::new());
    mirror.configure_for(server.url(), "");
    let findings = mirror.project.call(async |config| config.pipeline()?.check().await);
    assert!(findings.iter().all(|it| !it.is_error()), "{findings:?}");
    mirror.catch_up();
    let select = "SELECT n, day, _cdc_unfit_day, at, toTypeName(at), a_x, a_y \
        FROM upgraded_postgres.bag FINAL ORDER BY n";
    for (first, release) in [(1, ClickHouseRelease::Lts25), (2, ClickHouseRelease::Newest)] {
        server.upgrade(release);
        mirror.each(&[&format!("UPDATE bag SET n = n + 3 WHERE n = {first}")]).await;
        let log = mirror.catch_up();
        assert!(!log.contains("snapshot"), "{log}");
        let row = |n| format!("{n}\t\\N\t9999-12-31\t12:00:00\tNullable(String)\t[1]\t[]");
        assert_eq!(server.lines(select).await, [1, 2, 3].map(|it| row(first + it)));
        mirror.assert_verified();
    }
    mirror.each(&["CREATE TABLE t AS SELECT day, at FROM bag LIMIT 1"]).await;
    mirror.catch_up();
    let newer = server.lines("SELECT day, toTypeName(at) FROM upgraded_postgres.t").await;
    assert_eq!(newer, ["9999-12-31\tNullable(Time64(6))"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`cargo test-all` runs it"]
async fn only_a_table_to_which_the_first_release_gave_far_dates_is_read_again() {
    let setup = "CREATE TABLE near (id int PRIMARY KEY, day date, at timestamp[]);
        INSERT INTO near VALUES (1, '2299-12-31', '{1900-01-01, NULL}');
        CREATE TABLE far (LIKE near INCLUDING ALL); CREATE TABLE far_array (LIKE near INCLUDING ALL)";
    let mut mirror = Mirror::of(Postgres::shared(), "far_dates", setup).await;
    let server = ClickHouse::start_of(ClickHouseRelease::Lts24, Scratch::new());
    mirror.configure_for(server.url(), "");
    mirror.catch_up();
    let tables = ["near", "far", "far_array"];
    for table in tables {
        let sql = format!(
            r#"SELECT hex(replaceRegexpOne(comment, '"lacks":\\[[^]]*\\],', '')) FROM system.tables
               WHERE database = 'far_dates_postgres' AND name = '{table}'"#
        );
        let pairs = server.lines(&sql).await.remove(0).into_bytes();
        let comment: String = pairs.chunks(2).map(|it| format!("\\x{}", text(it))).collect();
        let alter = format!("ALTER TABLE far_dates_postgres.{table} MODIFY COMMENT '{comment}'");
        server.lines(&alter).await;
    }
    for (table, values) in [
        ("far", "addDays(toDate32('1970-01-01'), 120530), []"),
        ("far_array", "NULL, [fromUnixTimestamp64Micro(toInt64(-2208988800000001), 'UTC')]"),
    ] {
        server
            .lines(&format!("INSERT INTO far_dates_postgres.{table} SELECT 1, {values}, 1, 0"))
            .await;
    }
    for table in tables {
        mirror.each(&[&format!("INSERT INTO {table} VALUES (2, NULL, '{{}}')")]).await;
    }
    let log = mirror.catch_up();
    assert_eq!(mirror.difference(&server).await, None, "{log}");
    assert!(!log.contains("near"), "{log}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "`cargo test-all` runs it"]
async fn a_mirror_with_a_name_that_only_24_8_allows_is_not_left_behind() {
    let name = "表".repeat(25);
    let setup = format!("CREATE TABLE {name} (id int PRIMARY KEY); INSERT INTO {name} VALUES (1)");
    let mirror = Mirror::of(cdc_testkit::MySql::shared(), "old_name", &setup).await;
    let server = ClickHouse::start_of(ClickHouseRelease::Lts24, Scratch::new());
    mirror.configure_for(server.url(), "");
    mirror.catch_up();
    let short = server.lines("SHOW TABLES FROM old_name_mysql").await.remove(0);
    let [long, short] = [name, short].map(|it| format!("`old_name_mysql`.`{it}`"));
    server.lines(&format!("RENAME TABLE {short} TO {long}")).await;
    let fix = format!("RENAME TABLE {long} TO {short}");
    mirror.stops_with(&fix);
    server.lines(&fix).await;
    mirror.catch_up();
    mirror.assert_verified();
}
