//! Every row is decoded with the schema of its time, or not at all.

use cdc_core::Value;
use cdc_testkit::{MySql, Server, capture::next_lines};

use crate::capture::{capture_of, source};

#[tokio::test]
async fn a_table_map_that_disagrees_with_the_stored_schema_stops_the_pipeline() {
    let cases = [
        ("ADD c int", "it has 3 columns in the log and 2 in the stored schema"),
        ("MODIFY a bigint", "column a is stored as int, and has another type"),
        ("MODIFY a int unsigned", "another signedness"),
        ("MODIFY a int NOT NULL", "another nullability"),
        ("MODIFY b varchar(5) CHARACTER SET cp1251", "another character set"),
    ];
    for (alteration, expected) in cases {
        for logged in [true, false] {
            let (capture, mut session) = capture_of(
                MySql::shared(),
                "disagrees",
                "CREATE TABLE t (a int, b varchar(5) CHARACTER SET latin1)",
            )
            .await;
            session
                .execute(&format!(
                    "INSERT INTO t VALUES (1, 'x'); SET sql_log_bin = {logged}; ALTER TABLE t \
                     {alteration}; SET sql_log_bin = 1; DELETE FROM t"
                ))
                .await;
            assert_eq!(capture.stops_with(expected).await, [r#"insert t [Int(1), Text("x")]"#]);
        }
    }
}

#[tokio::test]
async fn so_does_a_change_that_no_table_map_shows() {
    for alteration in ["RENAME COLUMN a TO c", "MODIFY b int NOT NULL FIRST", "ADD PRIMARY KEY (b)"]
    {
        let (capture, mut session) = capture_of(
            MySql::shared(),
            "unseen",
            "CREATE TABLE t (a int NOT NULL, b int NOT NULL)",
        )
        .await;
        session
            .execute(&format!(
                "INSERT INTO t VALUES (1, 2); ALTER TABLE t {alteration}; DELETE FROM t"
            ))
            .await;
        assert_eq!(
            capture.stops_with("cannot decode unseen.t").await,
            ["insert t [Int(1), Int(2)]"]
        );
    }
}

#[tokio::test]
async fn a_reordered_enum_has_the_label_that_was_valid_at_each_position() {
    let (capture, mut session) =
        capture_of(MySql::shared(), "reordered", "CREATE TABLE t (e enum('a','b'))").await;
    session
        .execute(
            "INSERT INTO t VALUES ('a'); ALTER TABLE t MODIFY e enum('b','a'); INSERT INTO t \
             VALUES ('a')",
        )
        .await;
    assert_eq!(capture.lines().await, [r#"insert t [Text("a")]"#; 2]);

    // The server ends up as the stored schema has it, but the row in between was written otherwise.
    session
        .execute(
            "ALTER TABLE t MODIFY e enum('a','b'); INSERT INTO t VALUES ('a'); ALTER TABLE t \
             MODIFY e enum('b','a')",
        )
        .await;
    assert!(capture.stops_with("its schema here is unknown").await.is_empty());
}

#[tokio::test]
async fn doubt_about_a_schema_survives_a_restart() {
    let (capture, mut session) = capture_of(
        MySql::shared(),
        "doubted",
        "CREATE TABLE t (e enum('a','b')); CREATE TABLE shadow (e enum('b','a'))",
    )
    .await;
    session.execute("RENAME TABLE t TO old, shadow TO t").await;
    assert!(capture.lines().await.is_empty());
    session.execute("INSERT INTO t VALUES ('a')").await;
    assert_eq!(capture.lines().await, [r#"insert t [Text("a")]"#]);
}

#[tokio::test]
async fn new_tables_and_new_indexes_do_not_interrupt_capture() {
    let (capture, mut session) =
        capture_of(MySql::shared(), "growing", "CREATE TABLE t (a int)").await;
    let mut stream = capture.live().await;
    let steps = [
        (
            "CREATE TABLE u (a int); ALTER TABLE u ADD b int; INSERT INTO u VALUES (1, 2)",
            "insert u [Int(1), Int(2)]",
        ),
        (
            "ALTER TABLE t ADD UNIQUE (a), ALTER a SET DEFAULT 1; INSERT INTO t VALUES (3); \
             CREATE INDEX i ON t ((a + 1))",
            "insert t [Int(3)]",
        ),
        ("CREATE TABLE v AS SELECT * FROM t", "insert v [Int(3)]"),
        ("DELETE FROM t", "delete t [Int(3)]"),
    ];
    for (statements, expected) in steps {
        session.execute(statements).await;
        assert_eq!(next_lines(&mut stream, 1).await, [expected]);
    }
}

#[tokio::test]
async fn a_new_table_that_changed_again_before_it_was_read_is_not_guessed_at() {
    let (mut capture, mut session) =
        capture_of(MySql::shared(), "guessed", "CREATE TABLE t (a int)").await;
    session
        .execute(
            "CREATE TABLE u (a int); INSERT INTO u VALUES (1); ALTER TABLE u RENAME COLUMN a TO \
             b; INSERT INTO t VALUES (2)",
        )
        .await;
    assert!(capture.stops_with("Exclude the table, run until caught up").await.is_empty());

    // The way forward that the hint gives.
    capture.source = capture.source.exclude_tables(["guessed.u"]);
    assert_eq!(capture.lines().await, ["insert t [Int(2)]"]);
    capture.source = source(MySql::shared().url(), "guessed");
    session.execute("INSERT INTO u VALUES (3)").await;
    assert_eq!(capture.lines().await, ["insert u [Int(3)]"]);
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

#[tokio::test]
async fn invisible_and_generated_columns_are_delivered() {
    let setup = "SET sql_generate_invisible_primary_key = ON; CREATE TABLE t (a int, b int AS (a \
                 + 1), c int AS (a + 2) STORED, d int DEFAULT 4 INVISIBLE)";
    let (capture, mut session) = capture_of(MySql::shared(), "hidden", setup).await;
    session.execute("INSERT INTO t (a) VALUES (1)").await;
    let batches = capture.batches().await;
    let change = batches.iter().flat_map(|batch| batch.changes()).next().unwrap();
    assert_eq!(
        format!("{:?}", change.after().unwrap()),
        r#"{"my_row_id": UInt(1), "a": Int(1), "b": Int(2), "c": Int(3), "d": Int(4)}"#
    );
    assert_eq!(change.key().get("my_row_id"), Some(Value::UInt(1)));
}

#[tokio::test]
async fn statements_that_cannot_change_a_table_never_stop_it() {
    let (capture, mut session) = capture_of(MySql::shared(), "harmless", "DO 0").await;
    for id in [1, 2] {
        session.execute("CREATE TABLE IF NOT EXISTS t (a int)").await;
        session.execute("/*!40000 ALTER TABLE t DISABLE KEYS */").await;
        session.execute(&format!("INSERT INTO t VALUES ({id})")).await;
        session.execute("/*!40000 ALTER TABLE t ENABLE KEYS */; ALTER TABLE t ADD INDEX (a)").await;
    }
    assert_eq!(capture.lines().await, ["insert t [Int(1)]", "insert t [Int(2)]"]);
}

#[tokio::test]
async fn a_locked_table_is_named_and_leaves_no_query_waiting() {
    let server = MySql::shared();
    let (mut capture, mut session) = capture_of(server, "locked", "DO 0").await;
    capture.source = capture.source.read_timeout(std::time::Duration::from_secs(3));
    session.execute("CREATE TABLE t (a int); INSERT INTO t VALUES (1); LOCK TABLES t WRITE").await;
    let error = capture.run(true).await.1.unwrap_err();
    session.execute("UNLOCK TABLES").await;
    assert!(error.to_string().contains("locked.t: Lock wait timeout"), "{error}");
    assert_eq!(capture.lines().await, ["insert t [Int(1)]"]);
}
