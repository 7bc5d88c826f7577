//! A view has the values that its tables are delivered with.

use cdc_testkit::{
    Dialect, JSONL, Mirror, MySql, Postgres, Server, Version,
    every_type::{self, POSTGRES_TYPES},
    from_each_source,
    round_trip::{Column, create_table, insert_rows},
    views::{configure, difference, of_postgres, view},
};
use fastrand::Rng;
use serde_json::json;

use super::{folded, viewing};

async fn has_every_type(mut source: Mirror, columns: &[Column], random: &mut Rng) {
    source.each(&[&create_table(columns), &insert_rows(columns, random)]).await;
    let select = |each: &dyn Fn(usize) -> String| (0..columns.len()).map(each).collect::<String>();
    let arrays = format!(
        "SELECT p.id {} FROM t p JOIN t c ON c.id BETWEEN p.id AND p.id + 1",
        select(&|it| format!(", c.c{it}"))
    );
    let computed = format!(
        "SELECT id {} FROM t",
        select(&|it| match columns[it].0.to_lowercase().starts_with("bit")
            && source.dialect == Dialect::MySql
        {
            true => format!(", c{it} + 0 AS c{it}"),
            false => format!(", CASE WHEN id >= 0 THEN c{it} END AS c{it}"),
        })
    );
    let named = |name: &str, sql: &str| view("'id'", sql).replace("$db.v", &format!("$db.{name}"));
    let views =
        [named("v", "SELECT * FROM t"), named("arrays", &arrays), named("computed", &computed)];
    configure(&source, &format!("tables = ['$db.t']\n{}{JSONL}", views.concat()));

    for statements in [&[][..], &["DELETE FROM t", &insert_rows(columns, random)]] {
        source.each(statements).await;
        source.catch_up();
        let table = folded(&source, "t");
        assert_eq!(difference(&folded(&source, "v"), &table), None);
        assert_eq!(folded(&source, "computed").len(), table.len());
        let (arrays, rows) = (folded(&source, "arrays"), [&table["7"], &table["8"]]);
        for name in (0..columns.len()).map(|index| format!("c{index}")) {
            assert_eq!(arrays["7"][&name], json!(rows.map(|row| &row[&name])), "{name}");
        }
    }
}

async fn every_type_of_mysql(version: Version) {
    let random = &mut Rng::with_seed(9);
    let source =
        Mirror::of(MySql::shared_of(version), &format!("view_types_{version:?}"), "DO 0").await;
    has_every_type(source, &every_type::of_mysql(version, random), random).await;
}
cdc_testkit::on_each_version!(every_type_of_mysql: V5_7, V8_4, V9, MariaDb);

#[tokio::test(flavor = "multi_thread")]
async fn every_type_of_postgres() {
    let (source, random) = (
        Mirror::of(Postgres::shared(), "view_types", POSTGRES_TYPES).await,
        &mut Rng::with_seed(9),
    );
    has_every_type(source, &of_postgres(random), random).await;
}

async fn names_and_keys_stay_text(server: &impl Server) {
    let setup = r#"CREATE TABLE "a`'"".b" ("k`'""" varchar(20) PRIMARY KEY, "n.m" varchar(20));
        CREATE TABLE "c\d" ("k`'""" varchar(20) PRIMARY KEY, at date, day int)"#;
    let mut source = viewing(server, "awkward", setup, "").await;
    let sql = source.either(
        r#"SELECT `x``y`.`k``'"` AS `Key`, concat(`n.m`, '\\', "''") AS `a"b`, timestampdiff(DAY, at, '2020-01-03') + day AS days
           FROM `a``'".b` `x``y` LEFT JOIN `c\d` USING (`k``'"`) -- a comment"#,
        r#"SELECT "x""y"."k`'""" AS "Key", "n.m" || '\' || E'\'\'' AS "a""b", (ARRAY[date '2020-01-03' - at])[1] + DAY AS Days
           FROM "a`'"".b" "x""y" LEFT JOIN "c\d" USING ("k`'""") -- a comment"#,
    );
    configure(&source, &format!("{}{JSONL}", view("'Key'", sql)));
    source.catch_up();
    let key = source.either(r"'\\''); --é'", r"'\''); --é'");
    source.each(&[&format!(r#"INSERT INTO "a`'"".b" VALUES ({key}, 'n')"#)]).await;
    source.catch_up();
    source.each(&[&format!(r#"INSERT INTO "c\d" VALUES ({key}, '2020-01-01', 10)"#)]).await;
    source.catch_up();
    let rows: Vec<_> = folded(&source, "v").into_values().collect();
    assert_eq!(rows, [json!({"Key": r"\'); --é", "a\"b": r"n\''", "days": "12"})]);
}
from_each_source!(names_and_keys_stay_text);
