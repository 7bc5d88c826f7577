//! Every type, and the names that Postgres cannot take.

use cdc_testkit::{
    MySql, Postgres, Version,
    every_type::{self, POSTGRES_TYPES},
    round_trip::{Column, create_table, insert_rows},
};
use fastrand::Rng;

use super::Pair;

/// By a snapshot, by the log, with no key, and by lookups of unchanged columns.
async fn mirrors_every_type(pair: &mut Pair, columns: &[Column], selected: &str, random: &mut Rng) {
    let source = &pair.source;
    let whole_rows = source.either("DO 0", "ALTER TABLE bag REPLICA IDENTITY FULL");
    let partial = source.either("SET binlog_row_image = MINIMAL", "SELECT");
    source.ignore_renames_of_objects();
    let (create, first, second) =
        (create_table(columns), insert_rows(columns, random), insert_rows(columns, random));
    for (table, statements) in [
        ("t", &[&*create, &first][..]),
        ("t", &["DELETE FROM t", &second]),
        ("bag", &["CREATE TABLE bag AS SELECT * FROM t", whole_rows]),
        ("bag", &["UPDATE bag SET id = -id", "DELETE FROM bag WHERE id % 2 = 0"]),
        ("t", &[partial, "UPDATE t SET id = id + 1000", "DELETE FROM t WHERE id > 1140"]),
    ] {
        pair.source.each(statements).await;
        pair.agree_on(&format!("SELECT {selected} FROM {table} ORDER BY id")).await;
        pair.source.assert_verified();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_postgres_has_the_sources_text() {
    let (mut pair, random) =
        (Pair::of(Postgres::shared(), "types", POSTGRES_TYPES).await, &mut Rng::with_seed(6));
    let mut columns = every_type::of_postgres(Postgres::usual(), random);
    // These are written differently as numerics, or as arrays of the usual kind.
    columns.retain(|(name, _)| !["money", "money[]", "box[]", "list[]"].contains(&&**name));
    mirrors_every_type(&mut pair, &columns, "*", random).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_mysql_is_verified() {
    let (mut pair, random) =
        (Pair::of(MySql::shared_of(Version::V9), "types", "DO 0").await, &mut Rng::with_seed(6));
    mirrors_every_type(&mut pair, &every_type::of_mysql(Version::V9, random), "id", random).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn built_in_types_of_postgres_stay_as_they_are() {
    let columns = "id bigint, a character varying(5), b character(2), c numeric(5,2), d jsonb, e inet, \
        f timestamp(3) with time zone, g integer[], h int4range, i interval day to second(1), j uuid";
    let setup = format!(
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t ({columns}, k mood, l money, m box[], PRIMARY KEY (id));
         INSERT INTO t (id, k, l, m) VALUES (1, 'ok', 1.5, '{{(1,1),(0,0);(2,2),(0,0)}}')"
    );
    let mut pair = Pair::of(Postgres::shared(), "own", &setup).await;
    pair.agree_on("SELECT k, l::numeric, m[2] FROM t").await;
    assert_eq!(pair.types_of("t").await, format!("{columns}, k text, l numeric(19,2), m text[]"));
}

#[tokio::test(flavor = "multi_thread")]
async fn values_of_mysql_are_kept_exactly_beside_columns_that_cannot_hold_them() {
    let setup = r#"CREATE TABLE t (id varchar(9) COLLATE utf8mb4_bin PRIMARY KEY, a bigint unsigned, b int unsigned,
          c decimal(65,30), d text, e date, f time(1), g datetime(6), h timestamp NULL, i json, j set('x','y'), k blob);
        INSERT INTO t VALUES ('a', 18446744073709551615, 4294967295, -0.5, 'tab\there\\', '1000-01-01', '23:59:59.9',
          '9999-12-31 23:59:59.999999', '2038-01-19 03:14:07', '{"a": 1.0}', 'x,y', x'00ff')"#;
    let mut pair = Pair::of(MySql::shared(), "values", setup).await;
    pair.agree_on("SELECT id, a, b, c, d, e, f, g, j FROM t").await;
    let types = "id text, a numeric(20,0), b bigint, c numeric(65,30), d text, e date, \
        f time(1) without time zone, g timestamp(6) without time zone, h timestamp(0) with time zone, i json, j text, k bytea";
    assert_eq!(pair.types_of("t").await, types);
    let rest = "SELECT concat_ws(' ', h, i::jsonb, k) FROM t";
    assert_eq!(pair.target.text(rest).await, r#"2038-01-19 03:14:07+00 {"a": 1.0} \x00ff"#);

    pair.source
        .each(&[
            r"INSERT INTO t (id, d, e, f) VALUES ('A', 'a\0b', '2023-02-31', '-838:00:00')",
            "ALTER TABLE t ADD l date DEFAULT '0000-00-00', ADD m int DEFAULT 7",
        ])
        .await;
    assert!(pair.agree_on("SELECT count(*), sum(m) FROM t").await.contains("postgres_unfit_value"));
    let unfit = "SELECT concat_ws(' ', d, e, f, l, _cdc_unfit_d, _cdc_unfit_e, _cdc_unfit_f, _cdc_unfit_l) FROM t WHERE id = 'A'";
    assert_eq!(
        pair.target.text(unfit).await,
        r#""a\u0000b" "2023-02-31" "-838:00:00" "0000-00-00""#
    );
    pair.source.assert_verified();
}

#[tokio::test(flavor = "multi_thread")]
async fn long_names_stay_apart_and_odd_ones_stay_text() {
    let long = "n".repeat(63);
    let setup = format!(
        r#"CREATE TABLE {long}a (id int PRIMARY KEY, {long}a int, {long}b date, xmin int, "'; --""$1" int);
           CREATE TABLE {long}b LIKE {long}a; INSERT INTO {long}a VALUES (1, 2, '0000-00-00', 4, 5)"#
    );
    let mut pair = Pair::of(MySql::shared(), "names", &setup).await;
    pair.source.catch_up();
    pair.source
        .each(&[
            &format!("ALTER TABLE {long}a RENAME COLUMN {long}a TO {long}c"),
            &format!("INSERT INTO {long}b SELECT * FROM {long}a"),
        ])
        .await;
    assert!(!pair.source.catch_up().contains("snapshot"));
    pair.source.assert_verified();
    let tables = pair
        .target
        .texts("SELECT tablename FROM pg_tables WHERE schemaname = current_schema")
        .await;
    assert_eq!(tables.len(), 2);
    for table in tables {
        assert_eq!(
            pair.target.text(&format!("SELECT t::text FROM {table} t")).await,
            r#"(1,2,,4,5,"""0000-00-00""")"#
        );
    }
}
