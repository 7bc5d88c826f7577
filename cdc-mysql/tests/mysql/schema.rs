//! Every row is decoded with the schema of its time, or not at all.

use cdc_core::{Batch, Event};
use cdc_mysql::MySqlSource;
use cdc_testkit::{Capture, MySql, Server, Version, capture::lines, soon};

use crate::capture::{capture_of, source};

async fn rows_on_either_side_of_a_reordering_keep_their_columns(version: Version) {
    let setup = "CREATE TABLE t (a int, b int, e enum('x','y'))";
    let (capture, mut session) = capture_of(MySql::shared_of(version), "reordered", setup).await;
    let insert = "INSERT INTO t (a, b, e) VALUES (1, 2, 'x')";
    let reorder = "ALTER TABLE t MODIFY b int FIRST, MODIFY e enum('y','x')";
    session.each(&[insert, reorder, insert, "DROP TABLE t"]).await;
    let batches = capture.batches().await;
    let rows =
        batches.iter().flat_map(Batch::changes).map(|it| format!("{:?}", it.after().unwrap()));
    assert_eq!(
        rows.collect::<Vec<_>>(),
        [
            r#"{"a": Int(1), "b": Int(2), "e": Text("x")}"#,
            r#"{"b": Int(2), "a": Int(1), "e": Text("x")}"#
        ]
    );
}

crate::on_each_version!(rows_on_either_side_of_a_reordering_keep_their_columns);

#[tokio::test]
async fn a_table_map_that_disagrees_with_the_stored_schema_stops_the_pipeline() {
    let cases = [
        ("ADD c int", "it has 3 columns in the log and 2 in the stored schema"),
        ("MODIFY a bigint", "column a is stored as int, and has another type"),
        ("MODIFY a int unsigned", "another signedness"),
        ("MODIFY a int NOT NULL", "another nullability"),
        ("MODIFY b varchar(5) CHARACTER SET cp1251", "another character set"),
    ];
    let setup = "CREATE TABLE t (a int, b varchar(5) CHARACTER SET latin1)";
    for (alteration, expected) in cases {
        let (mut capture, mut session) = capture_of(MySql::shared(), "disagrees", setup).await;
        session.execute("INSERT INTO t VALUES (1, 'x')").await;
        session.execute(&format!("SET sql_log_bin = 0; ALTER TABLE t {alteration}")).await;
        session.execute("SET sql_log_bin = 1; DELETE FROM t").await;
        assert_eq!(capture.stops_with(expected).await, [r#"insert t [Int(1), Text("x")]"#]);

        // The way forward that the hint gives.
        capture.source = capture.source.exclude_tables(["disagrees.t"]);
        assert!(capture.lines().await.is_empty());
        capture.source = source(MySql::shared().url(), "disagrees");
        session.execute("INSERT INTO t (a) VALUES (3)").await;
        assert_eq!(capture.lines().await.len(), 1);
    }
}

#[tokio::test]
async fn with_full_metadata_it_follows_the_table_map_even_within_a_transaction() {
    let setup = "CREATE TABLE t (a int, b int); CREATE TABLE u (id int)";
    let (capture, mut session) = capture_of(MySql::shared_of(Version::V9), "adopted", setup).await;
    let unlogged =
        |change| format!("SET sql_log_bin = 0; ALTER TABLE t {change}; SET sql_log_bin = 1");
    session.execute(&unlogged("RENAME COLUMN b TO c")).await;
    session.execute("BEGIN; INSERT INTO u VALUES (1); INSERT INTO t VALUES (2, 3)").await;
    session.execute("INSERT INTO u VALUES (4); COMMIT").await;
    session.execute(&unlogged("DROP a")).await;
    assert_eq!(
        resumed_after_each_change_of_schema(&capture).await,
        [
            "insert u [Int(1)]",
            r#"alter t [RenameColumn("b", "c")] unlogged"#,
            "insert t [Int(2), Int(3)]",
            "insert u [Int(4)]",
            r#"alter t [DropColumn("a")] unlogged"#,
        ]
    );
}

#[tokio::test]
async fn a_column_can_take_the_name_of_one_that_was_dropped_with_the_log_off() {
    let setup = "CREATE TABLE t (a int, b int)";
    let (capture, mut session) = capture_of(MySql::shared(), "namesake", setup).await;
    session.execute("SET sql_log_bin = 0; ALTER TABLE t DROP b; SET sql_log_bin = 1").await;
    session.execute("ALTER TABLE t RENAME COLUMN a TO b; INSERT INTO t VALUES (1)").await;
    assert_eq!(
        capture.lines().await,
        [r#"alter t [DropColumn("a")] unlogged"#, "insert t [Int(1)]"]
    );
}

/// A table that was made with the log off splits the transaction that first writes to it.
async fn a_split_loses_no_held_row_and_delivers_none_that_is_undone(version: Version) {
    let server = MySql::start_of(version, &[]);
    let undone = "INSERT INTO t VALUES (0, ''); INSERT INTO u VALUES (0); CREATE TEMPORARY TABLE \
                  spare (a int); DROP TEMPORARY TABLE spare";
    let large = "INSERT INTO t VALUES (1, REPEAT('x', 60000));".repeat(20);
    for (transactions, rows_before) in [
        (format!("BEGIN; {undone}; ROLLBACK; BEGIN; INSERT INTO t VALUES (1, '');"), 1),
        (format!("BEGIN; {large}"), 20),
        (format!("BEGIN; {large} SAVEPOINT s; {undone}; ROLLBACK TO s; {large}"), 40),
    ] {
        let (capture, mut session) =
            capture_of(&server, "d", "CREATE TABLE t (id int, padding text)").await;
        session.execute("SET sql_log_bin = 0; CREATE TABLE u (id int); SET sql_log_bin = 1").await;
        session.execute(&format!("{transactions} INSERT INTO u VALUES (2); COMMIT")).await;
        let lines = resumed_after_each_change_of_schema(&capture).await;
        let (before, after) = lines.split_at(lines.len() - 2);
        assert_eq!(after, ["create u unlogged", "insert u [Int(2)]"]);
        assert!(before.iter().all(|line| line.starts_with("insert t [Int(1)")));
        assert_eq!(before.len(), rows_before);
    }
}

crate::on_each_version!(a_split_loses_no_held_row_and_delivers_none_that_is_undone: V5_7, V8_4, MariaDb);

async fn a_table_made_by_a_select_comes_before_its_rows(version: Version) {
    let server = MySql::start_of(version, &[]);
    let (capture, mut session) = capture_of(&server, "d", "DO 0").await;
    session
        .execute("CREATE TABLE t AS SELECT 1 AS a UNION SELECT 2; ALTER TABLE t DROP a, ADD b int")
        .await;
    assert_eq!(
        resumed_after_each_change_of_schema(&capture).await,
        [
            "create t",
            "insert t [Int(1)]",
            "insert t [Int(2)]",
            r#"alter t [DropColumn("a"), AddColumn("b")]"#
        ]
    );
}

crate::on_each_version!(a_table_made_by_a_select_comes_before_its_rows);

/// Also asserts that the ids are those of an unbroken run.
async fn resumed_after_each_change_of_schema(capture: &Capture<MySqlSource>) -> Vec<String> {
    let ids = |batches: &[Batch]| -> Vec<_> {
        batches.iter().flat_map(Batch::changes).map(|it| it.meta().id().to_string()).collect()
    };
    let (unbroken, mut batches) = (capture.run(false).await.0, Vec::new());
    let mut stream = capture.builder().until_caught_up().stream().await.unwrap();
    while let Some(batch) = soon(stream.try_next()).await.unwrap() {
        stream.commit(&batch);
        if batch.events().any(|event| matches!(event, Event::Schema(..))) {
            stream.close().await.unwrap();
            stream = capture.builder().until_caught_up().stream().await.unwrap();
        }
        batches.push(batch);
        assert!(batches.len() < 99, "it makes no progress");
    }
    assert_eq!(ids(&batches), ids(&unbroken));
    batches.iter().flat_map(lines).collect()
}

async fn names_follow_a_server_that_ignores_their_case(version: Version) {
    let server = MySql::start_of(version, &["--lower-case-table-names=1"]);
    let (capture, mut session) = capture_of(&server, "Shop", "CREATE TABLE Été (a int)").await;
    session.execute("ALTER TABLE SHOP.éTÉ ADD B int; INSERT INTO shop.été VALUES (1, 2)").await;
    session.execute("RENAME TABLE ÉTÉ TO sHop.Sku; TRUNCATE SKU; DROP DATABASE SHOP").await;
    assert_eq!(
        capture.lines().await,
        [
            r#"alter été [AddColumn("B")]"#,
            "insert été [Int(1), Int(2)]",
            "alter été to sku []",
            "truncate sku",
            "drop sku"
        ]
    );
}

crate::on_each_version!(names_follow_a_server_that_ignores_their_case: V5_7, V8_4, MariaDb);

async fn each_of_many_tables_gets_its_own_definition(version: Version) {
    let names = || (0..51).flat_map(|it| [format!("t{it}"), format!("T{it}")]).enumerate();
    let setup: String =
        names().map(|(at, it)| format!("CREATE TABLE {it} (c{at} int, z int);")).collect();
    let (capture, mut session) = capture_of(MySql::shared_of(version), "many", &setup).await;
    session
        .execute(
            &names().map(|(_, it)| format!("INSERT INTO {it} () VALUES ();")).collect::<String>(),
        )
        .await;
    let batches = capture.batches().await;
    let columns = batches.iter().flat_map(Batch::changes).map(|change| {
        change.meta().schema().columns().iter().map(|it| it.name().to_string()).collect::<Vec<_>>()
    });
    let expected = names().map(|(at, _)| vec![format!("c{at}"), "z".into()]);
    assert_eq!(columns.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
}

crate::on_each_version!(each_of_many_tables_gets_its_own_definition);

#[tokio::test]
async fn otherwise_case_tells_tables_apart() {
    let setup = "CREATE TABLE t (a int); CREATE TABLE T (a int)";
    let (capture, mut session) = capture_of(MySql::shared(), "cased", setup).await;
    session.execute("ALTER TABLE T ADD b int; INSERT INTO t VALUES (1)").await;
    assert_eq!(capture.lines().await, [r#"alter T [AddColumn("b")]"#, "insert t [Int(1)]"]);
}

#[tokio::test]
async fn the_key_is_the_primary_one_or_else_a_unique_one_with_no_nulls() {
    let cases = [
        ("a int NOT NULL UNIQUE, b int, c int, PRIMARY KEY (c, b)", "c b"),
        ("a int UNIQUE, b int NOT NULL, c int NOT NULL, UNIQUE ((c + 1)), UNIQUE (c, b)", "c b"),
        ("a int UNIQUE, b int NOT NULL, c int, KEY (b)", ""),
    ];
    for (columns, expected) in cases {
        let (capture, mut session) =
            capture_of(MySql::shared(), "keyed", &format!("CREATE TABLE t ({columns})")).await;
        session.execute("INSERT INTO t VALUES (1, 2, 3)").await;
        let batches = capture.batches().await;
        let key = batches.iter().flat_map(|batch| batch.changes()).next().unwrap().key();
        assert_eq!(
            key.iter().map(|(column, _)| column.name()).collect::<Vec<_>>().join(" "),
            expected
        );
    }
}

/// The row's key and its columns, with a definition from the server and with one from the log.
async fn assert_delivered(version: Version, create: &str, expected: &str) {
    for is_from_log in [false, true] {
        let (before, after) = if is_from_log { ("DO 0", create) } else { (create, "DO 0") };
        let (capture, mut session) = capture_of(MySql::shared_of(version), "hidden", before).await;
        session.each(&[after, "INSERT INTO t (a) VALUES (1)", "DROP TABLE t"]).await;
        let batches = capture.batches().await;
        let change = batches.iter().flat_map(Batch::changes).next().unwrap();
        assert_eq!(format!("{:?} {:?}", change.key(), change.after().unwrap()), expected);
    }
}

#[tokio::test]
async fn invisible_and_generated_columns_are_delivered_and_the_servers_hidden_ones_are_not() {
    let columns = "a int, b int AS (a + 1), c int AS (a + 2) STORED, d int DEFAULT 4 INVISIBLE";
    let row = r#""a": Int(1), "b": Int(2), "c": Int(3), "d": Int(4)"#;
    let generated_key = format!(
        "SET sql_generate_invisible_primary_key = ON; CREATE TABLE t ({columns}, KEY ((a * 2)))"
    );
    let key = r#""my_row_id": UInt(1)"#;
    for version in [Version::V8_0, Version::V8_4, Version::V9] {
        assert_delivered(version, &generated_key, &format!("{{{key}}} {{{key}, {row}}}")).await;
    }
    let hashed = format!("CREATE TABLE t ({columns}, h blob UNIQUE, UNIQUE (a, c) USING HASH)");
    assert_delivered(Version::MariaDb, &hashed, &format!(r#"{{}} {{{row}, "h": Null}}"#)).await;
}

#[tokio::test]
async fn a_locked_table_is_named_and_leaves_no_query_waiting() {
    let server = MySql::shared();
    let (mut capture, mut session) = capture_of(server, "locked", "DO 0").await;
    capture.source = capture.source.read_timeout(std::time::Duration::from_secs(3));
    session.execute("SET sql_log_bin = 0; CREATE TABLE t (a int); SET sql_log_bin = 1").await;
    session.execute("INSERT INTO t VALUES (1); LOCK TABLES t WRITE").await;
    let error = capture.run(true).await.1.unwrap_err();
    session.execute("UNLOCK TABLES").await;
    assert!(error.to_string().contains("locked.t: Lock wait timeout"), "{error}");
    assert_eq!(capture.lines().await, ["create t unlogged", "insert t [Int(1)]"]);
}
