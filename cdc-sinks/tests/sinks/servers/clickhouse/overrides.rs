//! Names, types, sorting, partitions and engines of the user's choice.

use cdc_testkit::{ClickHouse, Mirror, MySql, Server, from_each_source};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, shop int, day date NOT NULL, note text); \
    INSERT INTO t VALUES (1, 1, '2024-01-05', 'a'), (2, NULL, '2024-02-05', 'b'), (3, 3, '2024-03-05', 'c')";
const LAYOUT: &str = "SELECT engine_full FROM system.tables WHERE database = '$db'";

#[tokio::test(flavor = "multi_thread")]
async fn names_and_types_can_be_chosen() {
    let mut mirror = Mirror::of(MySql::shared(), "chosen", TABLE).await;
    mirror.configure(
        "[[sinks.tables]]\nmatch = '*'\ndatabase = 'raw_{database}'\nname = 'unused'\n\
         column_types = { note = 'LowCardinality(String)' }\n\
         [[sinks.tables]]\nmatch = '$db.t'\nname = '{database}-{table}'\n\
         engine = 'ReplacingMergeTree(_version)'\ncolumn_names = { id = 'key', typo = 'x' }\n\
         column_types = { shop = 'Decimal(12, 1)', day = \"DateTime('Asia/Tokyo')\" }",
    );
    assert!(mirror.catch_up().contains("the overrides name typo, which chosen_mysql.t lacks"));
    mirror.each(&["DELETE FROM t WHERE id > 1", "UPDATE t SET id = 4"]).await;
    mirror.catch_up();
    let select =
        "SELECT key, shop, day, toTypeName(shop), toTypeName(note) FROM raw_$db.`$db-t` FINAL";
    let types = "Nullable(Decimal(12, 1))\tLowCardinality(Nullable(String))";
    assert_eq!(mirror.query(select).await, [format!("4\t1\t2024-01-05 00:00:00\t{types}")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_engine_goes_to_the_server_with_its_own_arguments() {
    let mirror = Mirror::of(MySql::shared(), "engine", TABLE).await;
    let mut gate = cdc_testkit::Gate::to(ClickHouse::shared()).await;
    let engine = "ReplicatedReplacingMergeTree('/tables/{uuid}', '{replica}'";
    mirror.configure_for(
        gate.url(),
        &format!("[[sinks.tables]]\nmatch = '*'\nengine = \"{engine})\""),
    );
    let _pipeline = mirror.spawn();
    let create = loop {
        match cdc_testkit::soon(gate.next()).await {
            held if held.statement.starts_with("CREATE TABLE") => break held.statement,
            held => held.pass(),
        }
    };
    assert!(create.contains(&format!("ENGINE = {engine},_version, is_deleted)")), "{create}");
}

#[tokio::test(flavor = "multi_thread")]
async fn two_tables_cannot_share_a_mirror() {
    let setup = format!("{TABLE}; CREATE TABLE u LIKE t; INSERT INTO u SELECT * FROM t");
    let mirror = Mirror::of(MySql::shared(), "shared", &setup).await;
    mirror.configure_for(
        &format!("{}/$db_all", ClickHouse::shared().url()),
        "[[sinks.tables]]\nmatch = '*'\nname = 'one'",
    );
    let _pipeline = mirror.spawn();
    mirror.project.logs("shared_mysql_all.one mirrors shared_mysql.").await;
}

async fn a_row_that_moves_leaves_nothing_behind(server: &impl Server) {
    let mut mirror = Mirror::of(server, "moves", TABLE).await;
    mirror.configure(
        "[[sinks.tables]]\nmatch = '*'\norder_by = '(shop, id)'\npartition_by = 'toYYYYMM(day)'",
    );
    mirror.check().await;
    assert!(
        mirror.query(LAYOUT).await[0]
            .replace(['(', ')'], "")
            .contains(" PARTITION BY toYYYYMMday ORDER BY shop, id ")
    );
    // With whole old rows, and then with only their keys.
    for images in [
        mirror.either("DO 0", "ALTER TABLE t REPLICA IDENTITY FULL"),
        mirror.either("SET binlog_row_image = MINIMAL", "ALTER TABLE t REPLICA IDENTITY DEFAULT"),
    ] {
        let moves = [
            "UPDATE t SET shop = COALESCE(shop, 0) + 1",
            "UPDATE t SET day = day + INTERVAL '1' MONTH",
            "UPDATE t SET day = day + INTERVAL '1' DAY",
            "UPDATE t SET shop = NULL WHERE id = 2",
            "UPDATE t SET note = 'same place'",
            "DELETE FROM t WHERE id = 3",
            "INSERT INTO t VALUES (3, 9, '2020-01-01', 'back')",
        ];
        mirror.each(&[images]).await;
        for statements in moves.chunks(1).chain([&moves[..]]) {
            mirror.follows(statements).await;
        }
        // Each partition must be right by itself, since no merge joins two.
        mirror.query("OPTIMIZE TABLE $db.t FINAL").await;
        assert_eq!(mirror.query("SELECT count() FROM $db.t WHERE NOT is_deleted").await, ["3"]);
    }

    mirror.configure("[[sinks.tables]]\nmatch = '*'\norder_by = ['day']");
    mirror.each(&["UPDATE t SET note = 'new layout' WHERE id = 1"]).await;
    assert!(mirror.check().await.contains("clickhouse_table_rebuilt"));
    assert!(mirror.query(LAYOUT).await[0].contains(") ORDER BY (day, id) "));
}

from_each_source!(a_row_that_moves_leaves_nothing_behind);
