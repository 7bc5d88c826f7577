//! Mirrors can be queried as they are.

use cdc_testkit::{Mirror, MySql, Postgres};

#[tokio::test(flavor = "multi_thread")]
async fn a_numeric_with_no_precision_can_be_summed() {
    let setup = "CREATE TABLE t (id numeric PRIMARY KEY, price numeric, list numeric[]);
        INSERT INTO t VALUES (1, 0.1, '{1.5}'), (2, 1 / 3.0, '{2, NULL}'), (1e90, -1e20, '{}'), (4, NULL, '{}')";
    let mut source = Mirror::of(Postgres::shared(), "summed", setup).await;
    source.catch_up();
    let sum = source.session.text("SELECT sum(price) FROM t").await;
    assert_eq!(
        source.query("SELECT sum(price), sumArray(list) FROM $db.t FINAL").await,
        [format!("{sum}\t3.5")]
    );

    source.each(&["INSERT INTO t VALUES (5, 'NaN', '{}'), (6, 1e-31, '{}')"]).await;
    source.catch_up();
    source.assert_verified();
    let unfit = "SELECT _cdc_unfit_price FROM $db.t FINAL WHERE id IN ('5', '6') AND price IS NULL ORDER BY id";
    assert_eq!(source.query(unfit).await, ["NaN".into(), format!("0.{}1", "0".repeat(30))]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_array_has_the_dimensions_that_its_column_declares() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, grid int[][] NOT NULL);
        INSERT INTO t VALUES (1, '{{1, 2}, {3, NULL}}'), (2, '{}')";
    let mut source = Mirror::of(Postgres::shared(), "nested", setup).await;
    source.catch_up();
    source
        .each(&[
            "ALTER TABLE t ADD cube text[][][] DEFAULT '{{{a}}}'",
            "INSERT INTO t VALUES (3, '{5}', '{{{b, c}}}')",
        ])
        .await;
    assert!(!source.catch_up().contains("snapshot"));
    source.assert_verified();
    assert_eq!(
        source.query("SELECT grid, _cdc_unfit_grid, cube FROM $db.t FINAL ORDER BY id").await,
        ["[[1,2],[3,NULL]]\t\\N\t[[['a']]]", "[]\t\\N\t[[['a']]]", "[]\t{\"5\"}\t[[['b','c']]]"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_view_shows_what_the_source_does_through_every_schema_change() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, day date); INSERT INTO t VALUES (1, '2020-01-01'), (2, '0000-00-00');
        CREATE TABLE bag (n int); INSERT INTO bag VALUES (1), (1); CREATE TABLE taken (id int PRIMARY KEY)";
    let mut source = Mirror::of(MySql::shared(), "viewed", setup).await;
    source.catch_up();
    source.query("CREATE VIEW $db.taken_live AS SELECT 'mine'").await;
    source.configure("view_suffix = '_live'");
    assert!(source.catch_up().contains("clickhouse_view_refused"));
    assert_eq!(source.query("SELECT * FROM $db.bag_live").await, ["1", "1"]);
    assert_eq!(source.query("SELECT * FROM $db.t_live WHERE id = 2").await, ["2\t\\N"]);
    for (statement, table) in [
        ("DELETE FROM t WHERE id = 2; UPDATE t SET day = '2021-01-01'", "t"),
        ("ALTER TABLE t ADD n int DEFAULT 5", "t"),
        ("ALTER TABLE t DROP day, RENAME COLUMN n TO m", "t"),
        ("ALTER TABLE t MODIFY id bigint", "t"),
        ("RENAME TABLE t TO u; DROP TABLE bag, taken", "u"),
    ] {
        source.each(&[statement]).await;
        source.catch_up();
        let text = |row: Vec<Option<Vec<u8>>>| {
            String::from_utf8(row.into_iter().flatten().collect::<Vec<_>>().join(&b'\t')).unwrap()
        };
        let rows: Vec<_> = source
            .session
            .rows(&format!("SELECT * FROM {table}"))
            .await
            .into_iter()
            .map(text)
            .collect();
        assert_eq!(
            source.query(&format!("SELECT * FROM $db.{table}_live")).await,
            rows,
            "{statement}"
        );
    }
    assert_eq!(source.query("SHOW TABLES FROM $db").await, ["taken_live", "u", "u_live"]);
    assert_eq!(source.query("SELECT * FROM $db.taken_live").await, ["mine"]);
}
