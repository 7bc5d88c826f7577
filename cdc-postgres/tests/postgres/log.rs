//! What the log holds, and what it leaves out.

use std::collections::HashSet;

use cdc_core::{Batch, Event, Value};
use cdc_testkit::{Capture, Postgres, Server, capture::lines, soon};

use crate::capture::{capture_of, version};

fn ids(batches: &[Batch]) -> Vec<String> {
    batches.iter().flat_map(Batch::changes).map(|change| change.meta().id().to_string()).collect()
}

#[tokio::test]
async fn rows_that_share_an_lsn_have_their_own_ids_and_survive_a_restart_at_every_commit() {
    // Its own server, so that nothing else writes between a commit and the next insert.
    let server = Postgres::start(Postgres::usual(), &["autovacuum = off"]);
    let (capture, mut session) = capture_of(&server, "lsns", "CREATE TABLE t (n int)").await;
    let mut delivered = Vec::new();
    for _ in 0..3 {
        for sql in ["COPY t FROM PROGRAM 'seq 500'", "INSERT INTO t VALUES (0)"] {
            session.execute(sql).await;
            let replayed = ids(&capture.run(false).await.0);
            let batches = capture.batches().await;
            assert_eq!(ids(&batches), replayed);
            delivered.extend(batches);
        }
    }
    assert_eq!(ids(&delivered).into_iter().collect::<HashSet<_>>().len(), 1503);

    let metas: Vec<_> = delivered.iter().flat_map(Batch::changes).map(|it| it.meta()).collect();
    assert_eq!(metas.len(), 1503);
    assert!(metas.windows(2).any(|pair| pair[0].place().offset() == pair[1].place().offset()));
    let starts_at_commit = |meta: &cdc_core::Meta<'_>| {
        let here = ("previous_commit_lsn", Value::UInt(meta.place().offset()));
        meta.transaction().details().any(|detail| detail == here)
    };
    assert!(metas.iter().any(starts_at_commit));
}

#[tokio::test]
async fn each_replica_identity_gives_what_it_logs_and_no_false_null() {
    let tables = [
        ("plain", "DEFAULT"),
        ("whole", "FULL"),
        ("indexed", "USING INDEX indexed_code_key"),
        ("nothing", "NOTHING"),
    ];
    let create = |(name, identity)| {
        format!(
            "CREATE TABLE {name} (id int PRIMARY KEY, code int NOT NULL UNIQUE, note text); \
             ALTER TABLE {name} REPLICA IDENTITY {identity};"
        )
    };
    let (capture, mut session) =
        capture_of(Postgres::shared(), "identities", &tables.map(create).concat()).await;
    let expected: [(&[&str], _); 4] = [
        (
            &[
                "update [Int(1), Int(5), Text(\"a\")]",
                "update [Int(1), Absent, Absent] [Int(2), Int(6), Null]",
                "delete [Int(2), Absent, Absent]",
            ],
            "id",
        ),
        (
            &[
                "update [Int(1), Int(5), Null] [Int(1), Int(5), Text(\"a\")]",
                "update [Int(1), Int(5), Text(\"a\")] [Int(2), Int(6), Null]",
                "delete [Int(2), Int(6), Null]",
            ],
            "id",
        ),
        (
            &[
                "update [Int(1), Int(5), Text(\"a\")]",
                "update [Absent, Int(5), Absent] [Int(2), Int(6), Null]",
                "delete [Absent, Int(6), Absent]",
            ],
            "code",
        ),
        (&[], "id"),
    ];
    for ((name, _), (expected, key)) in tables.into_iter().zip(expected) {
        let sql = "INSERT INTO t VALUES (1, 5); UPDATE t SET note = 'a'; UPDATE t SET id = 2, code = 6, note = NULL; DELETE FROM t ";
        session.execute(&sql.replace(" t ", &format!(" {name} "))).await;
        let batches = capture.batches().await;
        let found: Vec<_> = batches
            .iter()
            .flat_map(lines)
            .map(|line| line.replace(&format!(" {name}"), ""))
            .collect();
        assert_eq!(found, [&["insert [Int(1), Int(5), Null]"], expected].concat());
        for change in batches.iter().flat_map(Batch::changes) {
            assert_eq!(
                change.key().iter().map(|(column, _)| column.name()).collect::<Vec<_>>(),
                [key]
            );
        }
    }
}

#[tokio::test]
async fn a_key_has_its_own_order_and_a_deferrable_or_nullable_one_is_none() {
    let setup = "CREATE TABLE ordered (a int, b int, c int, PRIMARY KEY (b, a) INCLUDE (c)); \
        CREATE TABLE deferred (a int PRIMARY KEY DEFERRABLE); CREATE TABLE nullable (a int UNIQUE); \
        CREATE TABLE uniquely (z int, a int NOT NULL UNIQUE DEFAULT 1); CREATE TABLE bare ()";
    let (capture, mut session) = capture_of(Postgres::shared(), "keys", setup).await;
    session
        .execute(
            "INSERT INTO ordered VALUES (1, 1); INSERT INTO deferred VALUES (1); INSERT INTO nullable VALUES (1); \
             INSERT INTO uniquely VALUES (1); INSERT INTO bare DEFAULT VALUES",
        )
        .await;
    let batches = capture.batches().await;
    let keys: Vec<_> =
        batches.iter().flat_map(Batch::changes).map(|it| it.meta().schema().key()).collect();
    assert_eq!(keys, [&[1, 0][..], &[], &[], &[1], &[]]);
}

#[tokio::test]
async fn an_unchanged_toast_value_is_absent_or_filled_from_the_old_row() {
    let setup = "CREATE TABLE plain (id text PRIMARY KEY, n int, big text); \
        ALTER TABLE plain ALTER id SET STORAGE EXTERNAL, ALTER big SET STORAGE EXTERNAL; \
        CREATE TABLE whole (LIKE plain INCLUDING ALL); ALTER TABLE whole REPLICA IDENTITY FULL; \
        INSERT INTO plain VALUES ('a', 0, repeat('x', 9000)), (repeat('k', 2500), 0, NULL); \
        INSERT INTO whole SELECT * FROM plain WHERE id = 'a'";
    let (capture, mut session) = capture_of(Postgres::shared(), "toast", setup).await;
    session.execute("UPDATE plain SET n = 1; UPDATE whole SET n = 1").await;
    let short =
        |line: &String| line.replace(&"x".repeat(9000), "X").replace(&"k".repeat(2500), "K");
    assert_eq!(
        capture.lines().await.iter().map(short).collect::<Vec<_>>(),
        [
            r#"update plain [Text("a"), Int(1), Absent]"#,
            r#"update plain [Text("K"), Absent, Absent] [Text("K"), Int(1), Null]"#,
            r#"update whole [Text("a"), Int(0), Text("X")] [Text("a"), Int(1), Text("X")]"#,
        ]
    );
}

#[tokio::test]
async fn partitions_appear_under_their_root_whatever_their_columns_order() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, note text) PARTITION BY RANGE (id); \
        CREATE TABLE low (note text, id int NOT NULL); ALTER TABLE t ATTACH PARTITION low FOR VALUES FROM (0) TO (10); \
        ALTER TABLE t REPLICA IDENTITY FULL";
    let (capture, mut session) = capture_of(Postgres::shared(), "partitions", setup).await;
    session
        .each(&[
            "CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (99) PARTITION BY HASH (id); \
             CREATE TABLE public.deep PARTITION OF high FOR VALUES WITH (MODULUS 1, REMAINDER 0)",
            "INSERT INTO low VALUES ('a', 1); UPDATE t SET id = 11; UPDATE public.deep SET note = 'b'",
            "TRUNCATE t",
        ])
        .await;
    // The root's FULL identity is not its partitions', whose old rows have only the key.
    assert_eq!(
        capture.lines().await,
        [
            r#"insert t [Int(1), Text("a")]"#,
            "delete t [Int(1), Absent]",
            r#"insert t [Int(11), Text("a")]"#,
            r#"update t [Int(11), Text("b")]"#,
            "truncate t",
            // Its partitions have new files, which is all that truncating one of them would show.
            "alter t [] unlogged",
        ]
    );
}

#[tokio::test]
async fn a_truncate_names_each_captured_table_in_its_place() {
    let setup = "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int REFERENCES a); \
        CREATE TABLE public.other (id int REFERENCES a)";
    let (capture, mut session) = capture_of(Postgres::shared(), "truncates", setup).await;
    session.execute("INSERT INTO a VALUES (1); TRUNCATE a CASCADE; INSERT INTO a VALUES (2)").await;
    let batches = capture.batches().await;
    let found: Vec<_> = batches.iter().flat_map(lines).collect();
    assert_eq!(found, ["insert a [Int(1)]", "truncate a", "truncate b", "insert a [Int(2)]"]);
    let id = |event| match event {
        Event::Truncate(meta) => Some(meta.id()),
        _ => None,
    };
    assert_eq!(
        batches.iter().flat_map(Batch::events).filter_map(id).collect::<HashSet<_>>().len(),
        2
    );
}

#[tokio::test]
async fn only_what_commits_arrives_and_in_commit_order() {
    let server = Postgres::start(
        Postgres::usual(),
        &["max_prepared_transactions = 2", "wal_writer_delay = 200ms"],
    );
    let (capture, mut session) = capture_of(&server, "commits", "CREATE TABLE t (n int)").await;
    session
        .each(&[
            "BEGIN; INSERT INTO t VALUES (1); PREPARE TRANSACTION 'late'",
            "BEGIN; INSERT INTO t VALUES (2); PREPARE TRANSACTION 'never'",
            "BEGIN; INSERT INTO t VALUES (3); SAVEPOINT s; INSERT INTO t VALUES (4); ROLLBACK TO s; COMMIT",
            "BEGIN; INSERT INTO t VALUES (5); ROLLBACK",
        ])
        .await;
    assert_eq!(capture.lines().await, ["insert t [Int(3)]"]);
    session.each(&["ROLLBACK PREPARED 'never'", "COMMIT PREPARED 'late'"]).await;
    // The first is visible before it is flushed, and the second keeps the log's end unflushed.
    session
        .each(&[
            "SET synchronous_commit = off; INSERT INTO t VALUES (6)",
            "BEGIN; INSERT INTO t VALUES (7)",
        ])
        .await;
    assert_eq!(capture.lines().await, ["insert t [Int(1)]", "insert t [Int(6)]"]);
}

#[tokio::test]
async fn a_stop_inside_a_large_transaction_replays_all_of_it() {
    let (capture, mut session) =
        capture_of(Postgres::shared(), "large", "CREATE TABLE t (n int, pad text)").await;
    session
        .execute("INSERT INTO t SELECT n, repeat('x', 200) FROM generate_series(1, 5000) n")
        .await;
    let mut stream = capture.live().await;
    let mut seen = 0;
    while seen == 0 {
        let batch = soon(stream.try_next()).await.unwrap().unwrap();
        seen += batch.change_count();
        stream.commit(&batch);
    }
    stream.close().await.unwrap();
    assert!(seen < 5000);
    assert_eq!(capture.lines().await.len(), 5000);
}

async fn a_generated_column_has_its_value_or_is_left_out(major: u32) {
    let server = Postgres::start(major, &[]);
    let setup = "CREATE TABLE t (a int, twice int GENERATED ALWAYS AS (2 * a) STORED, b int); \
            ALTER TABLE t REPLICA IDENTITY FULL; \
            CREATE TABLE keyed (a int, b int, twice int GENERATED ALWAYS AS (2 * b) STORED, PRIMARY KEY (a, twice))";
    let (capture, mut session) = capture_of(&server, "generated", setup).await;
    session
        .execute(
            "INSERT INTO t (a) VALUES (1); UPDATE t SET a = 2; INSERT INTO keyed VALUES (1, 2)",
        )
        .await;
    let batches = capture.batches().await;
    let key = batches.iter().flat_map(Batch::changes).next_back().unwrap().meta().schema().key();
    let found: Vec<_> = batches.iter().flat_map(lines).collect();
    if version(&mut session).await < 18 {
        assert_eq!(
            found[1..],
            ["update t [Int(1), Null] [Int(2), Null]", "insert keyed [Int(1), Int(2)]"]
        );
        assert_eq!(key, [0; 0], "half a key would merge rows");
        let asking = capture.builder().transform(cdc_transforms::Columns::keep(["a", "twice"]));
        let refusal = cdc_testkit::capture::catch_up(asking).await.1.unwrap_err();
        cdc_testkit::capture::assert_fatal(refusal, "twice");
    } else {
        assert_eq!(found[1], "update t [Int(1), Int(2), Null] [Int(2), Int(4), Null]");
        assert_eq!(key, [0, 2]);
    }
}
cdc_testkit::on_each_postgres!(a_generated_column_has_its_value_or_is_left_out);

#[tokio::test]
async fn odd_names_and_another_encoding_arrive_as_text() {
    let server = Postgres::start(Postgres::usual(), &[]);
    server
        .session()
        .await
        .execute(r#"CREATE DATABASE "d'b/é" ENCODING 'LATIN1' TEMPLATE template0"#)
        .await;
    let url = server.url_of("d'b%2F%C3%A9");
    let mut session = cdc_testkit::Session::to(&url).await;
    let table = r#""s.""; --"."t'\é""#;
    session.execute(&format!(r#"CREATE SCHEMA "s.""; --"; CREATE TABLE {table} ("a"",b" text PRIMARY KEY DEFAULT '''::é')"#)).await;
    let capture =
        Capture::named("my shop/é\"", cdc_postgres::PostgresSource::new(&url).unwrap()).await;
    session.execute(&format!("INSERT INTO {table} VALUES ('ÿ')")).await;
    let batches = capture.batches().await;
    let change = batches.iter().flat_map(Batch::changes).next().unwrap();
    assert_eq!(
        (change.table(), change.key().get("a\",b")),
        (r#"s."; --.t'\é"#, Some(Value::Text("ÿ")))
    );
    assert_eq!(change.meta().schema().columns()[0].default_value(), Some(Value::Text("'::é")));
}
