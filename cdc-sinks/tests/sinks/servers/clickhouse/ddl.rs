//! Schema changes.

use cdc_testkit::{ClickHouse, Mirror, MySql, Server, from_each_source};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, a int, b varchar(9), c decimal(5,2)); \
    INSERT INTO t VALUES (1, 1, 'x', 1.5), (2, NULL, NULL, NULL)";

async fn columns_are_altered_in_place(server: &impl Server) {
    let mut mirror = Mirror::of(server, "columns", TABLE).await;
    mirror.check().await;
    let swap = mirror.either(
        "ALTER TABLE t RENAME COLUMN z TO b, RENAME COLUMN b TO z",
        "ALTER TABLE t RENAME z TO y; ALTER TABLE t RENAME b TO z; ALTER TABLE t RENAME y TO b",
    );
    let widen = mirror
        .either("ALTER TABLE t MODIFY c decimal(30,2)", "ALTER TABLE t ALTER c TYPE decimal(30,2)");
    let add = mirror
        .either("ALTER TABLE t ADD d int DEFAULT 4 FIRST", "ALTER TABLE t ADD d int DEFAULT 4");
    let alters = [
        "ALTER TABLE t RENAME COLUMN a TO z",
        swap,
        widen,
        add,
        "ALTER TABLE t DROP z",
        "ALTER TABLE t ADD z int",
    ];
    for (id, alter) in (10..).step_by(2).zip(alters) {
        let insert = |id| format!("INSERT INTO t (id, c) VALUES ({id}, {id})");
        mirror.follows(&[&insert(id), alter, &insert(id + 1)]).await;
    }
}

from_each_source!(columns_are_altered_in_place);

async fn a_column_never_narrows(server: &impl Server) {
    let mut mirror = Mirror::of(server, "narrow", TABLE).await;
    mirror.check().await;
    let (widen, narrow) = (
        mirror.either("ALTER TABLE t MODIFY a bigint", "ALTER TABLE t ALTER a TYPE bigint"),
        mirror.either(
            "ALTER TABLE t MODIFY a smallint NOT NULL",
            "ALTER TABLE t ALTER a TYPE smallint, ALTER a SET NOT NULL",
        ),
    );
    for statements in
        [[widen, "INSERT INTO t (id, a) VALUES (3, 5000000000)"], ["UPDATE t SET a = 0", narrow]]
    {
        mirror.each(&statements).await;
        mirror.check().await;
        assert!(mirror.columns("t").await.contains("a Nullable(Int64)"));
    }
}

from_each_source!(a_column_never_narrows);

#[tokio::test(flavor = "multi_thread")]
async fn a_wider_type_keeps_every_value_with_no_snapshot() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, a int unsigned NOT NULL DEFAULT 3, b datetime(1), c time, d float, \
        e decimal(9,2), f enum('x')); INSERT INTO t VALUES \
        (1, 4294967295, '1000-01-01 00:00:00.1', '-838:59:59', 0.1, -9999999.99, 'x'), \
        (2, 0, '9999-12-31 23:59:59.9', '00:00:01', NULL, NULL, NULL)";
    let mut mirror = Mirror::of(MySql::shared(), "wider", setup).await;
    mirror.check().await;
    let config = mirror
        .project
        .folder
        .read("cdc.toml")
        .replace("[[sinks]]", "snapshot = 'never'\n[[sinks]]");
    mirror.project.folder.write("cdc.toml", config);
    mirror.each(&[
        "ALTER TABLE t ADD g datetime(2) DEFAULT '1000-01-01 00:00:00.01', ADD h decimal(4,1) DEFAULT 1.5, ADD i float DEFAULT 0.1",
        "ALTER TABLE t MODIFY a bigint, MODIFY b datetime(6), MODIFY c time(6), MODIFY d double, \
         MODIFY e decimal(60,20), MODIFY f varchar(9), MODIFY g datetime(6), MODIFY h decimal(30,9), MODIFY i double",
    ]).await;
    assert!(!mirror.check().await.contains("a snapshot was requested"));
}

async fn tables_are_created_renamed_swapped_truncated_and_dropped(server: &impl Server) {
    let mut mirror = Mirror::of(server, "tables", TABLE).await;
    mirror.check().await;
    mirror
        .each(&["CREATE TABLE u (id bigint PRIMARY KEY, x text)", "INSERT INTO u VALUES (1, 'u')"])
        .await;
    mirror.check().await;
    let swap = mirror.either(
        "RENAME TABLE t TO spare, v TO t, spare TO v",
        "ALTER TABLE t RENAME TO spare; ALTER TABLE v RENAME TO t; ALTER TABLE spare RENAME TO v",
    );
    mirror.follows(&["ALTER TABLE u RENAME TO v", "INSERT INTO v VALUES (2, 'v')"]).await;
    mirror.follows(&[swap, "INSERT INTO t VALUES (3, 't')"]).await;
    mirror
        .follows(&[
            "INSERT INTO t VALUES (4, 'gone')",
            "TRUNCATE t",
            "INSERT INTO t VALUES (1, 'new')",
        ])
        .await;
    mirror.follows(&["DROP TABLE v"]).await;
    mirror
        .each(&["DROP TABLE t", "CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (9)"])
        .await;
    mirror.check().await;
}

from_each_source!(tables_are_created_renamed_swapped_truncated_and_dropped);

async fn what_cannot_be_altered_is_rebuilt(server: &impl Server) {
    let mut mirror = Mirror::of(server, "rebuild", TABLE).await;
    mirror.check().await;
    for alter in [
        mirror.either("ALTER TABLE t MODIFY id bigint", "ALTER TABLE t ALTER id TYPE bigint"),
        mirror.either(
            "ALTER TABLE t DROP PRIMARY KEY",
            "ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL",
        ),
        "ALTER TABLE t ADD PRIMARY KEY (id)",
    ] {
        mirror.each(&[alter, "UPDATE t SET id = id + 10 WHERE a = 1"]).await;
        let log = mirror.check().await;
        assert!(log.contains("clickhouse_table_rebuilt"), "{alter}\n{log}");
    }
    mirror
        .each(&[mirror.either("ALTER TABLE t MODIFY c text", "ALTER TABLE t ALTER c TYPE text")])
        .await;
    assert!(mirror.check().await.contains("clickhouse_table_rebuilt"));
    assert!(mirror.columns("t").await.contains("c Nullable(String)"));

    mirror.query("DROP TABLE $db.t").await;
    mirror.each(&["INSERT INTO t (id) VALUES (99)"]).await;
    mirror.check().await;
}

from_each_source!(what_cannot_be_altered_is_rebuilt);

async fn an_option_keeps_what_is_dropped(server: &impl Server) {
    let mut mirror = Mirror::of(server, "kept", TABLE).await;
    mirror.configure("keep_dropped = true");
    mirror.check().await;
    for (statements, query, expected) in [
        (
            ["ALTER TABLE t DROP b", "INSERT INTO t (id) VALUES (3)"],
            "SELECT b FROM $db.t FINAL WHERE id = 1",
            "x",
        ),
        (
            ["ALTER TABLE t ADD b int", "INSERT INTO t (id) VALUES (4)"],
            "SELECT b, b_dropped_1 FROM $db.t FINAL WHERE id = 1",
            "\\N\tx",
        ),
        (["DELETE FROM t WHERE id = 4", "DROP TABLE t"], "SELECT count() FROM $db.t FINAL", "3"),
        (
            ["CREATE TABLE t (id int PRIMARY KEY)", "INSERT INTO t VALUES (7)"],
            "SELECT (SELECT sum(id) FROM $db.t FINAL), count() FROM $db.t_dropped_1 FINAL",
            "7\t3",
        ),
        (
            ["ALTER TABLE t RENAME COLUMN id TO k", "INSERT INTO t VALUES (8)"],
            "SELECT (SELECT sum(k) FROM $db.t FINAL), sum(id) FROM $db.t_dropped_2 FINAL",
            "15\t7",
        ),
    ] {
        mirror.each(&statements).await;
        mirror.catch_up();
        assert_eq!(mirror.query(query).await, [expected], "{statements:?}");
    }
}

from_each_source!(an_option_keeps_what_is_dropped);

async fn one_pipeline_mirrors_several_databases(server: &impl Server) {
    let mut mirror = Mirror::of(server, "several", TABLE).await;
    let other =
        "DROP SCHEMA IF EXISTS $db2; CREATE SCHEMA $db2; CREATE TABLE $db2.u (id int PRIMARY KEY)";
    mirror.each(&[other, "INSERT INTO $db2.u VALUES (5)"]).await;
    mirror.check().await;
    assert_eq!(mirror.query("SELECT id FROM $db2.u FINAL").await, ["5"]);
    mirror
        .follows(&[mirror.either("RENAME TABLE $db2.u TO u", "ALTER TABLE $db2.u SET SCHEMA $db")])
        .await;
    assert_eq!(mirror.query("SHOW TABLES FROM $db2").await, [""; 0]);
}

from_each_source!(one_pipeline_mirrors_several_databases);

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_not_ours_is_left_alone_unless_it_is_empty() {
    let mut mirror = Mirror::of(MySql::shared(), "foreign", TABLE).await;
    let create = "CREATE TABLE $db.t (id Int64, b Nullable(String) CODEC(ZSTD), _version UInt64, is_deleted UInt8) ENGINE =";
    mirror.query("CREATE DATABASE $db").await;
    mirror.query(&format!("{create} MergeTree ORDER BY id AS SELECT 1, 'theirs', 0, 0")).await;
    let _pipeline = mirror.spawn();
    mirror.project.logs("foreign_mysql.t has rows that no pipeline put there").await;
    assert_eq!(mirror.query("SELECT b FROM $db.t").await, ["theirs"]);
    mirror.query("TRUNCATE $db.t").await;
    mirror.project.logs("must be a ReplacingMergeTree(_version, is_deleted) with `id` in").await;
    let replace = create.replace("CREATE", "REPLACE");
    mirror.query(&format!("{replace} ReplacingMergeTree(_version, is_deleted) ORDER BY id")).await;
    mirror.converges(ClickHouse::shared()).await;
    assert!(
        mirror.columns("t").await.starts_with("id Int64, a Nullable(Int32), b Nullable(String)")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_of_a_later_format_is_refused() {
    let mut mirror = Mirror::of(MySql::shared(), "format", TABLE).await;
    mirror.check().await;
    mirror.query(r#"ALTER TABLE $db.t MODIFY COMMENT '{"cdc_format":3}'"#).await;
    mirror.each(&["DROP TABLE t"]).await;
    mirror.stops_with("the table has format 3, and this release reads up to 2");
    assert_eq!(mirror.query("SELECT count() FROM $db.t").await, ["2"]);
}

/// The pipeline reads ahead of the sink, and is past the rename when the request comes.
async fn a_rename_does_not_lose_the_snapshot_of_a_rebuilt_table(server: &impl Server) {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL); INSERT INTO t VALUES (1, 1)";
    let mut mirror = Mirror::of(server, "overtaken", setup).await;
    mirror.check().await;
    mirror.configure("[[sinks.tables]]\nmatch = '*'\norder_by = ['n']");
    mirror
        .each(&[
            "INSERT INTO t VALUES (2, 2)",
            "ALTER TABLE t RENAME TO u",
            "INSERT INTO u VALUES (3, 3)",
        ])
        .await;
    assert!(mirror.check().await.contains("clickhouse_table_rebuilt"));
}
from_each_source!(a_rename_does_not_lose_the_snapshot_of_a_rebuilt_table);

#[tokio::test(flavor = "multi_thread")]
async fn a_name_that_is_too_long_for_the_server_is_shortened() {
    let [one, other] = ["一", "二"].map(|end| "表".repeat(24) + end);
    // It fits, and its shadow's name does not.
    let barely = "字".repeat(21) + "abc";
    let mut mirror = Mirror::of(MySql::shared(), "long_names", "DO 0").await;
    for (id, name) in [(1, &one), (2, &other), (3, &barely)] {
        let create = format!("CREATE TABLE {name} (id int PRIMARY KEY, n int NOT NULL)");
        mirror.each(&[&create, &format!("INSERT INTO {name} VALUES ({id}, 0)")]).await;
    }
    mirror.catch_up();
    let rekey = |name| format!("ALTER TABLE {name} DROP PRIMARY KEY, ADD PRIMARY KEY (n, id)");
    mirror.each(&[&rekey(&one), &rekey(&barely), &format!("DROP TABLE {other}")]).await;
    mirror.catch_up();
    let names = mirror.query("SHOW TABLES FROM $db").await;
    assert!(
        matches!(&names[..], [kept, cut] if *kept == barely && cut.starts_with("表表表")),
        "{names:?}"
    );
    assert_eq!(mirror.query(&format!("SELECT id FROM $db.`{}` FINAL", names[1])).await, ["1"]);
    mirror.assert_verified();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_over_the_servers_limit_for_a_drop_is_rebuilt_and_dropped() {
    let mut mirror = Mirror::of(MySql::shared(), "too_large", TABLE).await;
    mirror.configure_for(&format!("{}?max_table_size_to_drop=1", ClickHouse::shared().url()), "");
    for statement in ["DO 0", "ALTER TABLE t MODIFY a text", "DROP TABLE t"] {
        mirror.each(&[statement]).await;
        mirror.check().await;
    }
}
