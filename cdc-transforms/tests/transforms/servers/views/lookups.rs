//! A logged value must find the rows that the join gave it.

use cdc_testkit::{
    JSONL, Mirror, MySql, Postgres, Server, Version,
    views::{Oracle, configure, view},
};

use super::{follow, viewing};

/// The type and a value for `u.x`, the same for `r.x`, and an ON by which they meet.
type Case<'a> = (&'a str, &'a str, &'a str, &'a str, &'a str);

/// Each has tables of its own in one view, and a change of its `r` must be found by a lookup.
async fn finds_each(server: &impl Server, name: &str, setup: &str, cases: &[Case<'_>]) {
    let mut source = viewing(server, name, setup, "").await;
    let (mut columns, mut joins, mut own, mut values) =
        (String::new(), String::new(), String::new(), String::new());
    for (turn, (own_type, own_value, other_type, other_value, on)) in cases.iter().enumerate() {
        let table =
            format!("CREATE TABLE r{turn} (id int PRIMARY KEY, x {other_type}, name varchar(9))");
        let whole_rows = format!("ALTER TABLE r{turn} REPLICA IDENTITY FULL");
        source
            .each(&[
                &table,
                &format!("INSERT INTO r{turn} VALUES (1, {other_value}, 'old')"),
                source.either("DO 0", &whole_rows),
            ])
            .await;
        columns += &format!(", r{turn}.name AS n{turn}");
        joins += &format!(
            " LEFT JOIN r{turn} ON {}",
            on.replace("r.x", &format!("r{turn}.x")).replace("u.x", &format!("u.x{turn}"))
        );
        own += &format!(", x{turn} {own_type}");
        values += &format!(", {own_value}");
    }
    source
        .each(&[
            &format!("CREATE TABLE u (id int PRIMARY KEY{own})"),
            &format!("INSERT INTO u VALUES (1{values})"),
        ])
        .await;
    configure(
        &source,
        &format!("{}{JSONL}", view("'id'", &format!("SELECT u.id{columns} FROM u{joins}"))),
    );
    source.catch_up();
    for (turn, case) in cases.iter().enumerate() {
        source.each(&[&format!("UPDATE r{turn} SET name = 'new'")]).await;
        let log = source.catch_up();
        let last = source.project.changes().pop().unwrap();
        assert!(
            last["op"] == "update" && last["after"][format!("n{turn}")][0] == "new",
            "{case:?}: {last}\n{log}"
        );
    }
}

async fn on_mysql_a_value_keeps_its_type_and_its_collation(version: Version) {
    let (text, equal) = ("varchar(9) CHARSET utf8mb4 COLLATE utf8mb4_unicode_ci", "r.x = u.x");
    let cases = [
        ("varchar(9) CHARSET ascii", "'US'", text, "'us'", equal),
        ("varchar(9) CHARSET latin1", "'strasse'", text, "'straße'", equal),
        (text, "'straße'", "varchar(9) CHARSET latin1", "'strasse'", equal),
        ("int", "1", text, "'U1 '", "r.x = concat('u', u.x)"),
        (text, "'a,B'", text, "'b'", "find_in_set(r.x, u.x)"),
        ("int", "20200102", "date", "'2020-01-02'", equal),
        ("varchar(30)", "'2020-1-2 3:4:5'", "datetime(3)", "'2020-01-02 03:04:05'", equal),
        ("date", "'0000-00-00'", "date", "'0000-00-00'", equal),
        (text, "'b'", "enum('a', 'b') CHARSET utf8mb4 COLLATE utf8mb4_unicode_ci", "'b'", equal),
        ("int", "3", "int", "2", "r.x = u.x & 0x2"),
        ("decimal(5,3)", "1.5", "decimal(4,1)", "1.5", equal),
    ];
    finds_each(
        MySql::shared_of(version),
        &format!("found_{version:?}"),
        "SET NAMES utf8mb4",
        &cases,
    )
    .await;
}
cdc_testkit::on_each_version!(on_mysql_a_value_keeps_its_type_and_its_collation: V5_7, V8_4, MariaDb);

#[tokio::test(flavor = "multi_thread")]
async fn so_it_does_on_postgres() {
    let setup = "CREATE TYPE level AS ENUM ('low', 'high');
        CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)";
    let cases = [
        ("text", "'US'", "text COLLATE caseless", "'us'", "r.x = u.x"),
        ("varchar(9)", "'a '", "char(4)", "'a'", "r.x = u.x"),
        ("level", "'low'", "level", "'high'", "coalesce(r.x, r.x) > u.x"),
        ("int[]", "'{4,5}'", "bigint", "5", "r.x = ANY(u.x)"),
        ("int", "-5", "int", "5", "-r.x = u.x"),
    ];
    finds_each(Postgres::shared(), "found", setup, &cases).await;
}

const OWNERS: &str = "CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1), (2);
    CREATE TABLE r (id int PRIMARY KEY, kind varchar(9), ref varchar(9) UNIQUE); INSERT INTO r VALUES (5, 'user', '1')";

async fn is_read_again(source: &mut Mirror, references: &str, statements: &[&str]) -> bool {
    let oracle =
        Oracle { scalars: (&["id"], "SELECT id, id FROM u"), arrays: &[("refs", references)] };
    follow(source, &oracle, statements).await.contains(&"snapshot_end".into())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_logged_value_that_the_server_refuses_does_not_stop_the_pipeline() {
    let sql =
        "SELECT u.id, r.id AS refs FROM u LEFT JOIN r ON r.kind = 'user' AND r.ref::int = u.id";
    let setup = format!("{OWNERS}; ALTER TABLE r REPLICA IDENTITY FULL");
    let mut source = viewing(Postgres::shared(), "poisoned", &setup, &view("'id'", sql)).await;
    let references = "SELECT ref, id FROM r WHERE kind = 'user'";
    is_read_again(&mut source, references, &[]).await;
    assert!(
        !is_read_again(&mut source, references, &["INSERT INTO r VALUES (6, 'page', 'home')"])
            .await
    );
    let passing = ["INSERT INTO r VALUES (7, 'user', '')", "UPDATE r SET ref = '2' WHERE id = 7"];
    assert!(is_read_again(&mut source, references, &passing).await);
    source.each(&["INSERT INTO r VALUES (8, 'user', 'x')"]).await;
    source.stops_with("error: view poisoned_postgres.v: invalid input syntax");
}

#[tokio::test(flavor = "multi_thread")]
async fn unique_texts_that_are_one_number_are_an_array_and_a_row_that_never_fits_is_fatal() {
    let sql = "SELECT u.id, r.id AS refs FROM u LEFT JOIN r ON r.ref = u.id";
    let mut source = viewing(MySql::shared(), "coerced", OWNERS, &view("'id'", sql)).await;
    is_read_again(
        &mut source,
        "SELECT ref + 0, id FROM r ORDER BY id",
        &["INSERT INTO r VALUES (6, '', '01')"],
    )
    .await;
    configure(&source, &format!("{}{JSONL}", view("'id'", &format!("{sql} + 0"))));
    source.stops_with("error: view coerced_mysql.v: refs has several values");
}

#[tokio::test(flavor = "multi_thread")]
async fn ddl_of_a_collation_or_a_foreign_key_is_noticed() {
    let setup = "CREATE TABLE u (id int PRIMARY KEY, code varchar(9)); INSERT INTO u VALUES (1, 'A'), (2, 'b');
        CREATE TABLE r (id int PRIMARY KEY, code varchar(9), u int); INSERT INTO r VALUES (5, 'a', 2), (6, 'b', 1), (7, 'A', 1)";
    let sql = "SELECT u.id, r.id AS refs FROM u LEFT JOIN r ON r.code = u.code";
    let mut source = viewing(MySql::shared(), "constrained", setup, &view("'id'", sql)).await;
    let references = "SELECT u.id, r.id FROM u JOIN r ON r.code = u.code ORDER BY r.id";
    is_read_again(&mut source, references, &[]).await;
    assert!(
        is_read_again(
            &mut source,
            references,
            &["ALTER TABLE r MODIFY code varchar(9) COLLATE utf8mb4_bin"]
        )
        .await
    );
    let passing = [
        "ALTER TABLE r ADD CONSTRAINT f FOREIGN KEY (u) REFERENCES u (id) ON DELETE CASCADE",
        "DELETE FROM u WHERE id = 1",
        "ALTER TABLE r DROP FOREIGN KEY f",
    ];
    assert!(is_read_again(&mut source, references, &passing).await);
    assert!(!is_read_again(&mut source, references, &["CREATE INDEX i ON r (code)"]).await);
}
