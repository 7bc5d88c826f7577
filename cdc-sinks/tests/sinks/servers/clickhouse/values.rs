//! Types, zones, and values that do not fit.

use cdc_testkit::{
    ClickHouse, Mirror, MySql, Postgres, Server, Version,
    every_type::{self, POSTGRES_TYPES},
    from_each_source,
    round_trip::{Column, create_table, insert_rows},
    run,
};
use fastrand::Rng;

fn by_release<T>(newest: T, lts: T) -> T {
    if ClickHouse::shared().is_lts() { lts } else { newest }
}

/// By a snapshot, by the log, by lookups of unchanged columns, and as the defaults of new columns.
async fn mirrors_every_type(mut mirror: Mirror, columns: &[Column], random: &mut Rng) {
    // The oracle goes by an array's elements, which only this policy keeps if one does not fit.
    mirror.configure(mirror.either("", "unfit_values = 'null'"));
    mirror.ignore_renames_of_objects();
    mirror.session.execute(&create_table(columns)).await;
    mirror.session.execute(&insert_rows(columns, random)).await;
    assert!(mirror.check().await.contains("clickhouse_unfit_value"));
    mirror.follows(&["DELETE FROM t", &insert_rows(columns, random)]).await;

    // Equal bytes are all that finds a row with no key.
    let whole_rows = mirror.either("DO 0", "ALTER TABLE bag REPLICA IDENTITY FULL");
    mirror.each(&["CREATE TABLE bag AS SELECT * FROM t", whole_rows]).await;
    mirror.check().await;
    mirror.follows(&["UPDATE bag SET id = -id", "DELETE FROM bag WHERE id % 2 = 0"]).await;

    let partial = mirror.either("SET binlog_row_image = MINIMAL", "SELECT");
    mirror
        .follows(&[partial, "UPDATE t SET id = id + 1000", "DELETE FROM t WHERE id > 1140"])
        .await;
    mirror.assert_verified();
}

async fn from_mysql(version: Version) {
    let (server, random) = (MySql::shared_of(version), &mut Rng::with_seed(6));
    let mirror = Mirror::of(server, &format!("types_{version:?}"), "DO 0").await;
    mirrors_every_type(mirror, &every_type::of_mysql(version, random), random).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_mysql_is_mirrored() {
    from_mysql(Version::V9).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_mariadb_is_mirrored() {
    from_mysql(Version::MariaDb).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_postgres_is_mirrored() {
    let random = &mut Rng::with_seed(6);
    let mirror = Mirror::of(Postgres::shared(), "types", POSTGRES_TYPES).await;
    let mut columns = every_type::of_postgres(Postgres::usual(), random);
    // The oracle compares only one level of elements.
    columns.retain(|(type_text, _)| type_text != "list[]");
    mirrors_every_type(mirror, &columns, random).await;
}

async fn columns_have_native_types(server: &impl Server) {
    let mut mirror = Mirror::of(server, "native", "CREATE TABLE t (id int PRIMARY KEY)").await;
    let (columns, expected) = match mirror.either("mysql", "") {
        "mysql" => (
            "a tinyint NOT NULL, b mediumint unsigned, c float NOT NULL, d decimal(65,30), \
             e enum('x'), f date NOT NULL, g time(2), h datetime(6), i timestamp NULL, j bit(9), k json",
            "a Int8, b Nullable(UInt32), c Float32, d Nullable(Decimal(65, 30)), \
             e LowCardinality(Nullable(String)), f Date32, g Nullable(Time64(2)), \
             h Nullable(DateTime64(6, 'UTC')), i Nullable(DateTime64(0, 'UTC')), \
             j Nullable(UInt16), k Nullable(String)",
        ),
        _ => (
            "a bool NOT NULL, b uuid, c numeric, d numeric(12,2) NOT NULL, e int8[], f timestamptz",
            "a Bool, b Nullable(UUID), c Nullable(Decimal(76, 30)), d Decimal(12, 2), \
             e Array(Nullable(Int64)), f Nullable(DateTime64(6, 'UTC'))",
        ),
    };
    mirror.each(&[&format!("CREATE TABLE u (x int, y int, {columns}, PRIMARY KEY (y, x))")]).await;
    mirror.check().await;
    let expected = expected.replace("Time64(2)", by_release("Time64(2)", "String"));
    let own = "_version UInt64, is_deleted UInt8";
    assert_eq!(mirror.columns("u").await, format!("x Int32, y Int32, {expected}, {own}"));
    let engine = mirror
        .query("SELECT engine_full FROM system.tables WHERE database = '$db' AND name = 'u'")
        .await;
    let expected = "ReplacingMergeTree(_version, is_deleted) ORDER BY (y, x) ";
    assert!(engine[0].starts_with(expected), "{engine:?}");
}

from_each_source!(columns_have_native_types);

async fn old_rows_show_the_default_of_a_new_column(server: &impl Server) {
    let setup = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)";
    let mut mirror = Mirror::of(server, "defaults", setup).await;
    mirror.check().await;
    let common = "bigint DEFAULT -9223372036854775807; smallint NOT NULL DEFAULT 7; int; \
        decimal(40,20) DEFAULT -12345678901234567890.01234567890123456789; decimal(5,2) DEFAULT 1.5; \
        double precision DEFAULT 0.1; date DEFAULT '1000-01-01'; date NOT NULL DEFAULT '9999-12-31'; \
        time(3) DEFAULT '12:34:56.789'; varchar(20) DEFAULT 'it''s `é`'; bool DEFAULT true";
    let own = mirror.either(
        "datetime(6) DEFAULT '1000-01-01 00:00:00.000001'; timestamp(2) NULL DEFAULT '2024-02-29 01:02:03.04'; \
         float DEFAULT 1.1; varbinary(4) DEFAULT x'00ff5c27'; enum('a','b') NOT NULL; int NOT NULL; \
         time(1) DEFAULT '-838:00:00.5'; bit(9) DEFAULT b'101'; bigint unsigned DEFAULT 18446744073709551615",
        "timestamp DEFAULT '9999-12-31 23:59:59.999999'; timestamptz DEFAULT now(); float4 DEFAULT 'NaN'; \
         bytea DEFAULT '\\x00ff5c27'; uuid DEFAULT '123e4567-e89b-12d3-a456-426655440000'; \
         int[] DEFAULT '{1,NULL}'; text[] DEFAULT '{}'; jsonb DEFAULT '{\"a\": 1}'",
    );
    let each = common.split("; ").chain(own.split("; ")).enumerate();
    let adds: Vec<_> = each.map(|(at, column)| format!("ADD c{at} {column}")).collect();
    let alter = format!("ALTER TABLE t {}", adds.join(", "));
    mirror.follows(&[&alter, "INSERT INTO t (id) VALUES (3)"]).await;
    mirror
        .follows(&["ALTER TABLE t ALTER c1 SET DEFAULT 8", "INSERT INTO t (id) VALUES (4)"])
        .await;
}

from_each_source!(old_rows_show_the_default_of_a_new_column);

async fn time_is_right_in_any_zone(server: &impl Server) {
    let mut mirror = Mirror::of(server, "zones", "SELECT 1").await;
    let (types, zone) = (
        mirror.either(
            "wall datetime(6), instant timestamp(6) NULL",
            "wall timestamp, instant timestamptz",
        ),
        mirror.either("SET time_zone = '+05:45'", "SET TimeZone = 'Asia/Kathmandu'"),
    );
    mirror.each(&[zone, &format!("CREATE TABLE t (id int PRIMARY KEY, {types})")]).await;
    let times = [
        by_release("1000-01-01 00:00:00.000001", "1900-01-01 00:00:00.000000"),
        by_release("9999-12-31 23:59:59.999999", "2299-12-31 23:59:59.999999"),
        "2024-11-03 01:30:00.000000",
        "1969-12-31 23:59:59.500000",
    ];
    let select = "SELECT wall, toUnixTimestamp64Micro(instant), toString(instant) FROM $db.t FINAL ORDER BY id";
    for (setting, shown) in
        [("", "2024-07-01 06:15"), ("time_zone = 'America/New_York'", "2024-07-01 02:15")]
    {
        mirror.configure(setting);
        // One row of each by the log, after any snapshot that the new zone calls for.
        for first in [0, 10] {
            for (id, wall) in (first..).zip(times) {
                let insert =
                    format!("INSERT INTO t VALUES ({id}, '{wall}', '2024-07-01 12:00:00.25')");
                mirror.each(&[&format!("DELETE FROM t WHERE id = {id}"), &insert]).await;
            }
            run(mirror.project.catch_up_command().env("TZ", "Australia/Lord_Howe"));
        }
        let expected = times.map(|wall| format!("{wall}\t1719814500250000\t{shown}:00.250000"));
        assert_eq!(mirror.query(select).await, [expected.clone(), expected].concat(), "{setting}");
    }
    mirror.each(&["INSERT INTO t (id, wall) VALUES (20, '2024-03-10 02:30:00')"]).await;
    mirror.catch_up();
    let skipped = mirror.query("SELECT wall, _cdc_unfit_wall FROM $db.t FINAL WHERE id = 20").await;
    assert_eq!(skipped, ["\\N\t2024-03-10 02:30:00"]);
}

from_each_source!(time_is_right_in_any_zone);

#[tokio::test(flavor = "multi_thread")]
async fn a_value_that_does_not_fit_follows_the_policy() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, a date, b datetime NOT NULL, c int); \
        INSERT INTO t VALUES (1, '2023-02-31', '0000-00-00', 300)";
    let mut mirror = Mirror::of(MySql::shared(), "unfit", setup).await;
    let narrow = "[[sinks.tables]]\nmatch = '$db.t'\ncolumn_types = { c = 'UInt8'";
    mirror.configure(&format!("unfit_values = 'stop'\n{narrow} }}"));
    mirror.stops_with("unfit_mysql.t, column a, in row id=1: Nullable(Date32) cannot hold");
    for (rest, expected) in [
        (format!("unfit_values = 'null'\n{narrow} }}"), "\\N\t0000-01-01 00:00:00\t\\N"),
        (format!("unfit_values = 'nearest'\n{narrow} }}"), "2023-02-28\t0000-01-01 00:00:00\t255"),
    ] {
        mirror.configure(&rest);
        mirror.each(&["UPDATE t SET id = id + 1"]).await;
        assert!(mirror.catch_up().contains("clickhouse_unfit_value"));
        let expected = expected.replace("0000", by_release("0000", "1900"));
        assert_eq!(mirror.query("SELECT a, b, c FROM $db.t FINAL").await, [expected]);
    }
    mirror.configure(
        "[[sinks.tables]]\nmatch = '$db.t'\ncolumn_types = { a = 'String', b = 'String' }",
    );
    mirror.each(&["INSERT INTO t VALUES (9, '2024-00-00', '2024-01-02 03:04:05', 1)"]).await;
    mirror.check().await;

    mirror.configure("unfit_values = 'nearest'");
    mirror
        .each(&["CREATE TABLE k (day date PRIMARY KEY)", "INSERT INTO k VALUES ('2024-00-00')"])
        .await;
    mirror.stops_with("hint: give the column the type String");
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres_reads_back_any_array_that_is_mirrored_as_a_string() {
    let random = &mut Rng::with_seed(7);
    let mut mirror = Mirror::of(Postgres::shared(), "strings", POSTGRES_TYPES).await;
    let mut columns = every_type::of_postgres(Postgres::usual(), random);
    let chosen = ["text[]", "float8[]", "bool[]", "numeric[]", "jsonb[]"];
    columns.retain(|(type_text, _)| chosen.contains(&&**type_text));
    mirror.each(&[&create_table(&columns), &insert_rows(&columns, random)]).await;
    let types: String = (0..chosen.len()).map(|at| format!("c{at} = 'String'\n")).collect();
    mirror
        .configure(&format!("[[sinks.tables]]\nmatch = '*'\n[sinks.tables.column_types]\n{types}"));
    mirror.catch_up();
    for (at, (type_text, _)) in columns.iter().enumerate() {
        let sql =
            format!("SELECT ifNull(hex(c{at}), 'N') FROM {}.t FINAL ORDER BY id", mirror.name);
        let mut ours = Vec::new();
        for digits in ClickHouse::shared().lines(&sql).await {
            let text = format!("convert_from(decode(nullif('{digits}', 'N'), 'hex'), 'UTF8')");
            ours.extend(mirror.session.rows(&format!("SELECT {text}::{type_text}")).await);
        }
        assert!(
            ours == mirror.session.rows(&format!("SELECT c{at} FROM t ORDER BY id")).await,
            "{type_text}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn arrays_nest_and_those_with_dotted_names_differ_in_length() {
    let setup = r#"CREATE DOMAIN list AS int[]; CREATE TABLE t (id int PRIMARY KEY, "a.x" list[], "a.y" int[]);
        INSERT INTO t VALUES (1, '{"{1,NULL}","{}"}', '{7}'), (2, '{}', NULL)"#;
    let mut mirror = Mirror::of(Postgres::shared(), "nested", setup).await;
    assert!(mirror.catch_up().contains("clickhouse_null_array"));
    let select = |names: &str| {
        format!("SELECT {} FROM $db.t FINAL ORDER BY id", names.replace('.', by_release(".", "_")))
    };
    let rows = mirror.query(&select("`a.x`, `a.y`")).await;
    assert_eq!(rows, ["[[1,NULL],[]]\t[7]", "[]\t[]"]);
    mirror.each(&["INSERT INTO t VALUES (3, '{}', '{{1},{2}}')"]).await;
    mirror.catch_up();
    let rows = mirror.query(&select("`a.y`, `_cdc_unfit_a.y`")).await;
    assert_eq!(rows, ["[7]\t\\N", "[]\tNULL", "[]\t{{\"1\"},{\"2\"}}"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_insert_that_leaves_out_an_unreported_default_is_read() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, e enum('a','b') NOT NULL, n int, \
        b varbinary(4) DEFAULT 'ab', q varchar(9) DEFAULT 'why?', at timestamp NULL DEFAULT '2020-01-01')";
    let mut mirror = Mirror::of(MySql::shared(), "unreported", setup).await;
    mirror.check().await;
    let whole = "INSERT INTO t (id, e, b, q, at) VALUES (1, 'b', '', '', NULL)";
    mirror.each(&["SET binlog_row_image = MINIMAL", whole]).await;
    assert!(!mirror.check().await.contains("clickhouse_default_unknown"));
    mirror.each(&["INSERT INTO t (id) VALUES (2)"]).await;
    assert!(mirror.check().await.contains("clickhouse_default_unknown"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_zone_whose_past_the_server_disagrees_about_is_a_warning() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, _row_exists datetime); \
        INSERT INTO t VALUES (1, '1930-06-01 12:00:00')";
    for (index, zone) in ["Europe/Amsterdam", "America/New_York"].into_iter().enumerate() {
        let mirror = Mirror::of(MySql::shared(), &format!("past{index}"), setup).await;
        mirror.configure(&format!("time_zone = '{zone}'"));
        let is_warned = mirror.catch_up().contains("clickhouse_zone_differs");
        let shown = mirror.query("SELECT __row_exists FROM $db.t").await;
        assert_eq!(is_warned, shown != ["1930-06-01 12:00:00"], "{zone}: {shown:?}");
    }
}

async fn a_value_that_does_not_fit_is_kept_beside_its_column(server: &impl Server) {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, day date NOT NULL, n int); \
        INSERT INTO t VALUES (1, '2024-01-02', 0)";
    let mut mirror = Mirror::of(server, "aside", setup).await;
    mirror.check().await;
    let (odd, partial) = (
        mirror.either("0000-00-00", "infinity"),
        mirror.either("SET binlog_row_image = MINIMAL", "SELECT"),
    );
    let select = "SELECT id, day, _cdc_unfit_day FROM $db.t FINAL ORDER BY id";
    mirror.follows(&[&format!("INSERT INTO t VALUES (2, '{odd}', 0)")]).await;
    mirror.follows(&[partial, "UPDATE t SET n = 1"]).await;
    assert_eq!(mirror.query(select).await, ["1\t2024-01-02\t\\N", &format!("2\t\\N\t{odd}")]);
    mirror.assert_verified();
    mirror
        .follows(&[
            "ALTER TABLE t RENAME COLUMN day TO due",
            "UPDATE t SET due = '2025-01-01' WHERE id = 2",
        ])
        .await;
    assert_eq!(mirror.query("SELECT count(_cdc_unfit_due) FROM $db.t FINAL").await, ["0"]);

    // Old rows get such a default, and an empty table has none.
    let add = |table| format!("ALTER TABLE {table} ADD late date NOT NULL DEFAULT '{odd}'");
    mirror.each(&["CREATE TABLE e (id int PRIMARY KEY)"]).await;
    mirror.check().await;
    mirror.follows(&[&add("t"), &add("e")]).await;
    assert_eq!(mirror.query("SELECT DISTINCT _cdc_unfit_late FROM $db.t FINAL").await, [odd]);
    assert_eq!(
        mirror.columns("e").await,
        "id Int32, late Date32, _version UInt64, is_deleted UInt8"
    );
    mirror.follows(&["ALTER TABLE t DROP late", "ALTER TABLE t DROP due"]).await;
    assert!(!mirror.columns("t").await.contains("unfit"));
}

from_each_source!(a_value_that_does_not_fit_is_kept_beside_its_column);
