//! DDL, read as it happens and long after.

use cdc_core::{Batch, DataType, Event, SchemaChange, Value};
use cdc_postgres::PostgresSource;
use cdc_testkit::{
    Capture, Postgres, Server,
    capture::{lines, next_lines},
    soon,
};

use crate::capture::{capture_of, source, warnings};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, a int, b int)";

fn schema_changes(batches: &[Batch]) -> Vec<&SchemaChange> {
    let change = |event| match event {
        Event::Schema(_, change) => Some(change),
        _ => None,
    };
    batches.iter().flat_map(Batch::events).filter_map(change).collect()
}

/// The reader comes after all of the statements, and then once more.
async fn late(database: &str, setup: &str, statements: &[&str]) -> Vec<Batch> {
    let (capture, mut session) = capture_of(Postgres::shared(), database, setup).await;
    session.each(statements).await;
    let batches = capture.batches().await;
    assert_eq!(capture.lines().await, [""; 0]);
    batches
}

fn all_lines(batches: &[Batch]) -> Vec<String> {
    batches.iter().flat_map(lines).collect()
}

#[tokio::test]
async fn each_row_has_the_schema_of_its_time() {
    let statements = [
        "INSERT INTO t VALUES (1, 2, 3)",
        "ALTER TABLE t ADD c numeric(5,2) NOT NULL DEFAULT 5",
        "INSERT INTO t VALUES (2)",
        "ALTER TABLE t RENAME a TO x",
        "INSERT INTO t VALUES (3)",
        "ALTER TABLE t DROP b",
        "INSERT INTO t VALUES (4, 7)",
        "ALTER TABLE t ALTER x TYPE text",
        "INSERT INTO t VALUES (5, 7)",
        "ALTER TABLE t RENAME TO u",
        "INSERT INTO u VALUES (6)",
        "DROP TABLE u",
    ];
    let batches = late("in_order", TABLE, &statements[..11]).await;
    let expected = [
        "insert t [Int(1), Int(2), Int(3)]",
        r#"alter t [AddColumn("c")]"#,
        r#"insert t [Int(2), Null, Null, Decimal("5.00")]"#,
        r#"alter t [RenameColumn("a", "x")]"#,
        r#"insert t [Int(3), Null, Null, Decimal("5.00")]"#,
        r#"alter t [DropColumn("b")]"#,
        r#"insert t [Int(4), Int(7), Decimal("5.00")]"#,
        r#"alter t [AlterColumn("x")] unlogged"#,
        r#"insert t [Int(5), Text("7"), Decimal("5.00")]"#,
        "alter t to u []",
        r#"insert u [Int(6), Null, Decimal("5.00")]"#,
        "drop u",
    ];
    // The rewrite for `x` hides when `c` got its default and its NOT NULL.
    let found: Vec<_> =
        all_lines(&batches).iter().map(|line| line.replace(r#", AlterColumn("c")"#, "")).collect();
    // It also shows only once the stream has reached the catalog's time.
    assert_eq!(found, [&expected[..11], &["alter u [] unlogged"]].concat());
    let added = &schema_changes(&batches)[0].after().unwrap().columns()[3];
    assert_eq!(
        (added.source_type(), added.default_value()),
        ("numeric(5,2)", Some(Value::Decimal("5.00")))
    );

    // A reader that keeps up needs no row to follow the DDL.
    let (capture, mut session) = capture_of(Postgres::shared(), "in_step", TABLE).await;
    let mut stream = capture.live().await;
    for (statement, expected) in statements.into_iter().zip(expected) {
        session.execute(statement).await;
        assert_eq!(next_lines(&mut stream, 1).await, [expected]);
    }
}

#[tokio::test]
async fn a_rename_is_told_from_a_drop_and_an_add() {
    let cases: [(&[&str], &[&str]); 6] = [
        (&["RENAME b TO c"], &[r#"[RenameColumn("b", "c")]"#]),
        (&["DROP b, ADD c int"], &[r#"[DropColumn("b"), AddColumn("c")]"#]),
        (
            &["SET (fillfactor = 90)", "DROP b, ADD b int"],
            &["", r#"[DropColumn("b"), AddColumn("b")] unlogged"#],
        ),
        (
            &["RENAME b TO c", "DROP c, ADD d int", "RENAME d TO b"],
            &[
                r#"[RenameColumn("b", "c")]"#,
                r#"[DropColumn("c"), AddColumn("d")]"#,
                r#"[RenameColumn("d", "b")]"#,
            ],
        ),
        (
            &["DROP a; ALTER TABLE t RENAME b TO a"],
            &[r#"[DropColumn("a"), RenameColumn("b", "a")]"#],
        ),
        (
            &["RENAME a TO z; ALTER TABLE t RENAME b TO a; ALTER TABLE t RENAME z TO b"],
            &[r#"[RenameColumn("a", "a~"), RenameColumn("b", "a"), RenameColumn("a~", "b")]"#],
        ),
    ];
    for (case, (alterations, steps)) in cases.into_iter().enumerate() {
        let with_row =
            |(id, sql)| [format!("ALTER TABLE t {sql}"), format!("INSERT INTO t VALUES ({id})")];
        let statements: Vec<_> = alterations.iter().enumerate().flat_map(with_row).collect();
        let statements: Vec<_> = statements.iter().map(String::as_str).collect();
        let found = all_lines(&late(&format!("renames_{case}"), TABLE, &statements).await);
        let before_each_row = found.split_inclusive(|line| line.starts_with("insert"));
        let found: Vec<_> = before_each_row
            .map(|lines| lines[..lines.len() - 1].concat().replace("alter t ", ""))
            .collect();
        assert_eq!(found, steps, "{alterations:?}");
    }
}

#[tokio::test]
async fn an_added_columns_default_is_what_the_server_shows_for_old_rows() {
    let partitioned =
        "CREATE TABLE t (id int) PARTITION BY LIST (id); CREATE TABLE p PARTITION OF t DEFAULT";
    let cases = [
        (TABLE, "ADD c text DEFAULT 'it''s {\"'", Some("it's {\"")),
        (TABLE, "ADD c text NOT NULL DEFAULT 'NULL'; ALTER TABLE t ALTER c DROP DEFAULT", None),
        (TABLE, "ADD c text; ALTER TABLE t ALTER c SET DEFAULT 'new'", Some("new")),
        (TABLE, "ADD c text DEFAULT now()::text", None),
        (TABLE, "ADD c text DEFAULT 'kept', ALTER a TYPE bigint", Some("kept")),
        (
            partitioned,
            "ADD c text DEFAULT 'old'; ALTER TABLE t ALTER c SET DEFAULT 'new'",
            Some("new"),
        ),
    ];
    for (case, (table, alteration, last_default)) in cases.into_iter().enumerate() {
        let setup = format!("{table}; INSERT INTO t VALUES (1)");
        let (capture, mut session) =
            capture_of(Postgres::shared(), &format!("defaults_{case}"), &setup).await;
        session.execute(&format!("ALTER TABLE t {alteration}")).await;
        let shown = session
            .rows("SELECT c FROM t")
            .await
            .remove(0)
            .remove(0)
            .map(|it| String::from_utf8(it).unwrap());
        let batches = capture.batches().await;
        let defaults: Vec<_> = schema_changes(&batches)
            .iter()
            .map(|it| it.after().unwrap().columns().last().unwrap().default_value())
            .collect();
        assert_eq!(defaults[0], shown.as_deref().map(Value::Text), "{alteration}");
        assert_eq!(defaults[defaults.len() - 1], last_default.map(Value::Text), "{alteration}");
    }
}

#[tokio::test]
async fn no_row_contradicts_its_schema_however_far_the_catalog_has_moved() {
    let setup =
        "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TABLE t (id int PRIMARY KEY, m mood[])";
    let statements = [
        "INSERT INTO t VALUES (1, '{sad}')",
        "ALTER TABLE t ADD c int; INSERT INTO t VALUES (2); UPDATE t SET c = 0; ALTER TABLE t ALTER c SET NOT NULL",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
        "ALTER TYPE mood ADD VALUE 'fine' BEFORE 'glad'",
        "INSERT INTO t VALUES (3, '{fine}', 0)",
    ];
    let batches = late("contradictions", setup, &statements).await;
    let labels = |data_type: &DataType| match data_type {
        DataType::Array(element) => match &**element {
            DataType::Enum(labels) => labels.clone(),
            other => panic!("{other:?}"),
        },
        other => panic!("{other:?}"),
    };
    let changes: Vec<_> = batches.iter().flat_map(Batch::changes).collect();
    assert_eq!(changes.len(), 5);
    for (column, value) in changes.iter().flat_map(|change| change.after().unwrap().iter()) {
        match value {
            Value::Null => assert!(column.is_nullable()),
            Value::Array(moods) => {
                let labels = labels(column.data_type());
                assert!(
                    moods.iter().all(|mood| labels.iter().any(|label| mood == Value::Text(label)))
                );
            }
            _ => {}
        }
    }
    let last = schema_changes(&batches).pop().unwrap().after().unwrap().columns();
    assert_eq!(labels(last[1].data_type()), ["blue", "fine", "glad"]);
    assert!(!last[2].is_nullable());
}

#[tokio::test]
async fn ddl_inside_a_transaction_is_a_barrier_that_a_restart_resumes_from() {
    let (capture, mut session) = capture_of(Postgres::shared(), "splits", TABLE).await;
    session
        .execute(
            "INSERT INTO t VALUES (1), (2); ALTER TABLE t DROP a; INSERT INTO t VALUES (3); \
             ALTER TABLE t RENAME b TO c; TRUNCATE t; INSERT INTO t VALUES (4)",
        )
        .await;
    let whole = capture.run(false).await.0;
    let expected = [
        "insert t [Int(1), Null, Null]",
        "insert t [Int(2), Null, Null]",
        r#"alter t [DropColumn("a")]"#,
        "insert t [Int(3), Null]",
        r#"alter t [RenameColumn("b", "c")]"#,
        "truncate t",
        "insert t [Int(4), Null]",
        // A new file beside altered columns is all that a rewrite would show.
        "alter t [] unlogged",
    ];
    assert_eq!(all_lines(&whole), expected);

    // One batch on each run, and so a restart at every position.
    let mut resumed = Vec::new();
    while all_lines(&resumed).len() < expected.len() {
        let mut stream = capture.live().await;
        loop {
            let batch = soon(stream.try_next()).await.unwrap().unwrap();
            stream.commit(&batch);
            if !lines(&batch).is_empty() {
                assert!(matches!(batch.events().next_back(), Some(Event::Commit(_))));
                break resumed.push(batch);
            }
        }
        stream.close().await.unwrap();
    }
    assert_eq!(all_lines(&resumed), expected);
    let ids = |batches: &[Batch]| -> Vec<String> {
        let id = |event| match event {
            Event::Change(change) => Some(change.meta().id().to_string()),
            Event::Schema(meta, _) | Event::Truncate(meta) => Some(meta.id().to_string()),
            _ => None,
        };
        batches.iter().flat_map(Batch::events).filter_map(id).collect()
    };
    assert_eq!(ids(&resumed), ids(&whole));
}

#[tokio::test]
async fn ddl_that_is_logged_but_not_yet_visible_is_waited_for() {
    let server = Postgres::start(
        Postgres::usual(),
        &["synchronous_standby_names = 'absent'", "synchronous_commit = local"],
    );
    let (capture, mut writer) = capture_of(&server, "unseen", TABLE).await;
    let mut stream = capture.live().await;
    let commit = writer.try_execute(
        "SET synchronous_commit = on; ALTER TABLE t ADD c int DEFAULT 5; INSERT INTO t VALUES (1)",
    );
    let release = async {
        let mut session = server.session().await;
        session.until("SELECT FROM pg_stat_activity WHERE application_name = 'cdc' AND query = 'SELECT pg_current_snapshot()'").await;
        session
            .execute(
                "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
            )
            .await;
    };
    tokio::join!(commit, release).0.unwrap();
    let mut batches = Vec::new();
    while schema_changes(&batches).is_empty() {
        batches.push(soon(stream.try_next()).await.unwrap().unwrap());
    }
    assert_eq!(
        schema_changes(&batches)[0].after().unwrap().columns()[3].default_value(),
        Some(Value::Int(5))
    );
}

#[tokio::test]
async fn tables_that_swap_names_are_followed() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id text PRIMARY KEY); CREATE TABLE v ()";
    let swap = "ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u";
    let batches = late(
        "swaps",
        setup,
        &[swap, "INSERT INTO t VALUES ('a')", "ALTER TABLE v SET SCHEMA public"],
    )
    .await;
    let mut tables = vec![
        ("t".to_string(), "integer".to_string()),
        ("u".into(), "text".into()),
        ("v".into(), "".into()),
    ];
    for change in schema_changes(&batches) {
        let at =
            tables.iter().position(|(name, _)| name == change.before().unwrap().name()).unwrap();
        let (_, first_type) = tables.remove(at);
        if let Some(after) = change.after() {
            assert!(
                tables.iter().all(|(name, _)| name != after.name()),
                "two tables have one name"
            );
            tables.push((after.name().into(), first_type));
        }
    }
    tables.sort();
    assert_eq!(tables, [("t".into(), "text".into()), ("u".into(), "integer".into())]);
}

/// Commits so many schema changes, and stops with the next one delivered and not committed.
async fn stop_after(capture: &Capture<PostgresSource>, committed: usize) -> (String, SchemaChange) {
    let (mut stream, mut to_commit) = (capture.live().await, 0..committed);
    loop {
        let batch = soon(stream.try_next()).await.unwrap().unwrap();
        if let Some(Event::Schema(meta, change)) = batch.events().next()
            && to_commit.next().is_none()
        {
            stream.close().await.unwrap();
            return (meta.id().to_string(), change.clone());
        }
        stream.commit(&batch);
    }
}

#[tokio::test]
async fn a_change_that_replays_is_the_same_though_the_table_has_changed_again() {
    let (capture, mut session) = capture_of(Postgres::shared(), "again", TABLE).await;
    session.execute("ALTER TABLE t RENAME TO u; ALTER TABLE u ADD c int DEFAULT 3").await;
    let first = stop_after(&capture, 0).await;
    session.execute("ALTER TABLE u RENAME TO t; ALTER TABLE t DROP c").await;
    assert_eq!(stop_after(&capture, 0).await, first);
    let (_, undoing) = stop_after(&capture, 1).await;
    assert_eq!((undoing.before(), undoing.after()), (first.1.after(), first.1.before()));
}

#[tokio::test]
async fn a_table_that_is_set_aside_in_a_swap_stays_in_a_filter_of_exact_names() {
    let mut session = Postgres::shared().database("aside").await;
    session
        .execute("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE u (id text PRIMARY KEY)")
        .await;
    let source = source(Postgres::shared(), "aside").tables(["aside.t", "aside.u"]);
    let capture = Capture::named("aside", source).await;
    let swap = "ALTER TABLE t RENAME TO x; ALTER TABLE u RENAME TO t; ALTER TABLE x RENAME TO u";
    session.execute(swap).await;
    let (_, first) = stop_after(&capture, 0).await;
    assert!(first.table().name().contains('~'), "{first:?}");
    stop_after(&capture, 1).await;
    assert_eq!(stop_after(&capture, 1).await.1.before(), first.after());
}

#[tokio::test]
async fn ddl_that_changes_rows_unlogged_is_reported() {
    let cases = [
        ("ALTER TABLE t ADD c int DEFAULT 5, ALTER a SET NOT NULL", false),
        ("TRUNCATE t", false),
        ("ALTER TABLE t ADD d float DEFAULT random(); ALTER TABLE t ALTER d DROP DEFAULT", true),
        ("ALTER TABLE t ALTER a TYPE int USING a + 1", true),
        ("ALTER TABLE t DROP b, ADD b int", true),
        (
            "CREATE TABLE one PARTITION OF parted FOR VALUES IN (1); CREATE TABLE public.two (LIKE parted)",
            false,
        ),
        ("ALTER TABLE parted ATTACH PARTITION public.two DEFAULT", false),
        ("TRUNCATE one", false),
        ("INSERT INTO parted VALUES (1), (2)", false),
        ("TRUNCATE one", true),
        ("ALTER TABLE parted DETACH PARTITION public.two", true),
        ("INSERT INTO one VALUES (1); DROP TABLE one", true),
    ];
    let setup = format!("{TABLE}; CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id)");
    let (capture, mut session) = capture_of(Postgres::shared(), "rewrites", &setup).await;
    for (statement, is_reported) in cases {
        session.execute(statement).await;
        let warnings = warnings(&capture).await;
        assert_eq!(
            warnings.get("postgres_rows_rewritten"),
            is_reported.then_some(&1),
            "{statement}"
        );
    }

    session.execute("ALTER TABLE t SET SCHEMA public; INSERT INTO public.t VALUES (1, 1); ALTER TABLE public.t SET SCHEMA rewrites").await;
    assert_eq!(warnings(&capture).await, [("postgres_rows_missed".into(), 1)].into());
}
