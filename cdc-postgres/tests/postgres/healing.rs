//! DDL that changes rows with nothing in the log, and what healing it costs.

use cdc_testkit::{
    Capture, Postgres, Server, Session,
    capture::{assert_fatal, assert_found, check, next_error},
    eventually, soon,
};
use futures::FutureExt;

use crate::{capture::source, mirrored::Mirrored};

/// With 100 rows in `filled`, and none in `empty`.
const PARTED: &str = "CREATE TABLE t (id int PRIMARY KEY, a int) PARTITION BY RANGE (id); \
    CREATE TABLE filled PARTITION OF t FOR VALUES FROM (0) TO (100); \
    CREATE TABLE empty PARTITION OF t FOR VALUES FROM (100) TO (200); \
    INSERT INTO t SELECT n, n FROM generate_series(0, 99) n";
const PLAIN: &str = "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE place AS (town text, zip int, m mood[]); \
    CREATE TABLE t (id int PRIMARY KEY, a int, b int, p place, net cidr, name varchar(9), at timestamp); \
    INSERT INTO t SELECT n, n, n, ('x', n, '{sad}')::place, '10.0.0.1/32', 'x', '2020-01-01' FROM generate_series(0, 99) n";
const NEW: &str = "CREATE TABLE public.p (LIKE t INCLUDING ALL)";
const SEED: &str = "INSERT INTO public.p SELECT generate_series(200, 209)";
const ATTACH: &str = "ALTER TABLE t ATTACH PARTITION public.p FOR VALUES FROM (200) TO (300)";
const CREATE: &str = "CREATE TABLE p PARTITION OF t FOR VALUES FROM (200) TO (300)";
/// Each writes a name into `t (id int, v regclass)` that no survey can see. They need a table `public.r`.
pub(crate) const PASSING_NAMES: [&str; 3] = [
    "CREATE TABLE gone (); INSERT INTO t VALUES (1, 'gone'); DROP TABLE gone",
    "ALTER TABLE public.r RENAME TO q; INSERT INTO t VALUES (2, 'public.q'); ALTER TABLE public.q RENAME TO r",
    "CREATE TEMPORARY TABLE brief () ON COMMIT DROP; INSERT INTO t VALUES (3, 'brief')",
];

/// Each case has transactions that run while the pipeline is stopped, and how many rows it then reads.
async fn assert_reads(name: &str, setup: &str, cases: &[(&[&str], usize)]) {
    for (case, (statements, expected)) in cases.iter().enumerate() {
        let mut mirrored =
            Mirrored::new(Postgres::shared(), &format!("{name}_{case}"), setup).await;
        assert_eq!(mirrored.reads_after(statements).await, *expected, "{statements:?}");
        assert_eq!(mirrored.catch_up().await, [""; 0], "{statements:?}");
    }
}

#[tokio::test]
async fn an_attached_partition_costs_its_own_rows() {
    let at_once = format!("{NEW}; {SEED}; {ATTACH}");
    let nested = "CREATE TABLE public.p (LIKE t INCLUDING ALL) PARTITION BY HASH (id); \
        CREATE TABLE public.even PARTITION OF public.p FOR VALUES WITH (MODULUS 2, REMAINDER 0); \
        CREATE TABLE public.odd PARTITION OF public.p FOR VALUES WITH (MODULUS 2, REMAINDER 1)";
    let large = "INSERT INTO public.p SELECT generate_series(200, 5199)";
    let detach = "ALTER TABLE t DETACH PARTITION public.p";
    let moves = "UPDATE t SET id = id + 20 WHERE id IN (99, 200); DELETE FROM t WHERE id = 220";
    let cases: [(&[&str], _); 9] = [
        (&[NEW, SEED, ATTACH, "INSERT INTO t VALUES (210)"], 11),
        (&[NEW, &format!("{SEED}; {ATTACH}; INSERT INTO t VALUES (210)")], 11),
        (&[NEW, SEED, ATTACH, moves], 9),
        (
            &[
                NEW,
                ATTACH,
                "INSERT INTO t VALUES (200)",
                detach,
                "UPDATE public.p SET a = 1",
                ATTACH,
            ],
            1,
        ),
        (&[&at_once], 10),
        (&[&at_once, "UPDATE t SET a = 1 WHERE id = 200", "DELETE FROM t WHERE id = 201"], 9),
        (&[nested, SEED, ATTACH], 10),
        (&[NEW, large, "ALTER TABLE t ATTACH PARTITION public.p DEFAULT"], 5000),
        (&[CREATE, "INSERT INTO t VALUES (200); ANALYZE t; INSERT INTO t VALUES (201)"], 0),
    ];
    assert_reads("attached", PARTED, &cases).await;
}

#[tokio::test]
async fn an_attached_partition_costs_the_table_if_too_many_keys_are_written_before_it_is_seen() {
    let setup = "CREATE TABLE t (id text PRIMARY KEY) PARTITION BY LIST (id); \
        CREATE TABLE first PARTITION OF t FOR VALUES IN ('a'); INSERT INTO t VALUES ('a')";
    let attach = "ALTER TABLE t ATTACH PARTITION public.p DEFAULT";
    let write = |rows| {
        format!("INSERT INTO t SELECT lpad(n::text, 1900) FROM generate_series(1, {rows}) n")
    };
    let (few, many) = (write(2000), write(2200));
    let cases: [(&[&str], _); 2] = [(&[NEW, attach, &few], 2000), (&[NEW, attach, &many], 2201)];
    assert_reads("many_keys", setup, &cases).await;
}

#[tokio::test]
async fn an_attached_partition_with_no_key_costs_its_own_rows_unless_the_log_has_some() {
    let setup = PARTED.replace(" PRIMARY KEY", "")
        + "; ALTER TABLE filled REPLICA IDENTITY FULL; \
        ALTER TABLE empty REPLICA IDENTITY FULL; ALTER TABLE t REPLICA IDENTITY FULL";
    let new = format!("{NEW}; ALTER TABLE public.p REPLICA IDENTITY FULL; {SEED}; {ATTACH}");
    let cases: [(&[&str], _); 3] = [
        (&[&new], 10),
        (&[&new, "DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (100)"], 10),
        (&[&new, "INSERT INTO t VALUES (200)"], 111),
    ];
    assert_reads("keyless", &setup, &cases).await;
}

#[tokio::test]
async fn a_partition_with_no_key_is_not_repeated_after_a_crash_or_beside_a_write() {
    let setup = PARTED.replace(" PRIMARY KEY", "");
    let mut mirrored = Mirrored::new(Postgres::shared(), "keyless_again", &setup).await;
    mirrored.session.execute(&format!("{NEW}; {SEED}; {ATTACH}")).await;
    let mut stream = mirrored.capture.live().await;
    while mirrored.copy.reads == 100 {
        let batch = soon(stream.try_next()).await.unwrap().unwrap();
        mirrored.copy.apply(&batch);
        if mirrored.copy.reads == 100 {
            stream.commit(&batch);
        }
    }
    stream.close().await.unwrap();
    assert_eq!(mirrored.reads_after(&[]).await, 110);

    // A read of all of it has to wait until the stream has seen the partition.
    mirrored.capture.request_snapshot().await;
    let attach = "CREATE TABLE public.r (LIKE t); INSERT INTO public.r VALUES (-1); \
        ALTER TABLE t ATTACH PARTITION public.r FOR VALUES FROM (-9) TO (0)";
    assert_eq!(mirrored.reads_after(&[attach]).await, 111);

    // The lock keeps the read from starting until the row is committed.
    let mut stream = mirrored.capture.live().await;
    let attach = "CREATE TABLE public.q (LIKE t); INSERT INTO public.q VALUES (300); \
        ALTER TABLE t ATTACH PARTITION public.q DEFAULT";
    mirrored.session.execute(&format!("BEGIN; {attach}; COMMIT; BEGIN; LOCK ONLY t")).await;
    eventually("the read is owed", async || {
        while let Some(batch) = stream.try_next().now_or_never() {
            let batch = batch.unwrap().unwrap();
            mirrored.copy.apply(&batch);
            stream.commit(&batch);
        }
        !stream.status().snapshots().is_empty()
    })
    .await;
    mirrored
        .session
        .execute("INSERT INTO t VALUES (301); COMMIT; INSERT INTO t VALUES (302)")
        .await;
    mirrored.converge(&mut stream).await;
    stream.close().await.unwrap();
    mirrored.catch_up().await;
}

#[tokio::test]
async fn an_empty_partition_costs_nothing() {
    let mut mirrored = Mirrored::new(Postgres::shared(), "empties", PARTED).await;
    for statement in [
        NEW,
        ATTACH,
        "VACUUM FULL public.p",
        "TRUNCATE empty",
        "ALTER TABLE t DETACH PARTITION public.p CONCURRENTLY",
        "DROP TABLE empty",
        CREATE,
        "DROP TABLE p",
        // Nor does a full one that only moves to another file.
        "VACUUM FULL t",
        "CLUSTER filled USING filled_pkey",
        "REINDEX TABLE CONCURRENTLY t",
    ] {
        mirrored.session.execute(statement).await;
        assert_eq!(mirrored.catch_up().await, [""; 0], "{statement}");
    }
}

#[tokio::test]
async fn the_rows_of_a_partition_go_with_it_however_far_behind_the_reader_is() {
    let write = "INSERT INTO t VALUES (100), (101)";
    let detach = "ALTER TABLE t DETACH PARTITION empty";
    let cases: [(&[&str], _); 7] = [
        (&[write, "DROP TABLE empty"], 100),
        (&[write, "TRUNCATE empty", "INSERT INTO t VALUES (102)"], 101),
        (&[write, detach], 102),
        (
            &[
                write,
                detach,
                "DELETE FROM empty WHERE id = 100",
                "ALTER TABLE t ATTACH PARTITION empty DEFAULT",
            ],
            101,
        ),
        (&[CREATE, "INSERT INTO t VALUES (200)", "DROP TABLE p"], 100),
        (
            &[&format!(
                "{CREATE}; INSERT INTO t VALUES (200); TRUNCATE p; INSERT INTO t VALUES (201)"
            )],
            101,
        ),
        (
            &[
                "ALTER TABLE filled SET UNLOGGED",
                "UPDATE t SET a = 0",
                "ALTER TABLE filled SET LOGGED",
            ],
            100,
        ),
    ];
    assert_reads("leaving", PARTED, &cases).await;
}

#[tokio::test]
async fn ddl_that_changes_what_select_shows_has_the_table_read_once() {
    let after_update = |ddl: &str| format!("UPDATE t SET a = 7 WHERE id < 10; {ddl}");
    let cases: [(&[&str], _); 8] = [
        (&[&after_update("ALTER TABLE t ALTER b TYPE int USING b * 100")], 100),
        (&[&after_update("ALTER TABLE t DROP b; ALTER TABLE t ADD b int")], 100),
        (&[&after_update("ALTER TYPE place DROP ATTRIBUTE zip, ADD ATTRIBUTE floor int")], 100),
        (&[&after_update("ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")], 100),
        (
            &[
                "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
                "UPDATE t SET a = 0",
                "ALTER TYPE mood RENAME VALUE 'blue' TO 'sad'",
            ],
            100,
        ),
        (&["ALTER TABLE t ALTER net TYPE inet"], 100),
        (&["SET TimeZone = UTC; ALTER TABLE t ALTER at TYPE timestamptz"], 100),
        (
            &[
                "ALTER TABLE t ADD g int GENERATED ALWAYS AS (a + 1) STORED",
                "ALTER TABLE t ALTER g DROP EXPRESSION",
            ],
            100,
        ),
    ];
    assert_reads("converted", PLAIN, &cases).await;
}

#[tokio::test]
async fn a_value_that_shows_an_objects_name_follows_it() {
    let setup = "CREATE SCHEMA s; CREATE TABLE s.r (); CREATE TYPE s.e AS ENUM (); \
        CREATE FUNCTION s.f(int, int) RETURNS int RETURN 1; \
        CREATE OPERATOR s.=== (FUNCTION = s.f, LEFTARG = int, RIGHTARG = int); \
        CREATE TEXT SEARCH CONFIGURATION s.c (COPY = simple); \
        CREATE TEXT SEARCH DICTIONARY s.d (TEMPLATE = simple); CREATE COLLATION s.o FROM \"C\"; \
        CREATE ROLE named_in_rows; CREATE DOMAIN owner AS regrole; CREATE TYPE owned AS (by owner[])";
    let values = [
        ("regclass", "s.r"),
        ("regclass[]", "{s.r}"),
        ("regtype", "s.e"),
        ("regproc", "s.f"),
        ("regprocedure", "s.f(int, int)"),
        ("regoper", "s.==="),
        ("regoperator", "s.===(int, int)"),
        ("regconfig", "s.c"),
        ("regdictionary", "s.d"),
        ("regcollation", "s.o"),
        ("regnamespace", "s"),
        ("aclitem", "named_in_rows=r/named_in_rows"),
        ("owned", "({named_in_rows})"),
    ];
    let tables = values.iter().enumerate().map(|(n, (kind, value))| {
        format!("; CREATE TABLE t{n} (id int PRIMARY KEY, v {kind}); INSERT INTO t{n} VALUES (1, '{value}')")
    });
    // A server of its own, since other tests make roles.
    let server = Postgres::start(Postgres::usual(), &[]);
    let setup = setup.to_string() + &tables.collect::<String>();
    let mut mirrored = Mirrored::new(&server, "named", &setup).await;
    // The setup's own counts can come after the first start.
    mirrored.catch_up().await;
    for (statement, expected) in [
        ("ANALYZE; UPDATE t0 SET v = v", 0),
        ("ALTER TABLE s.r RENAME TO q", 5),
        ("ALTER ROLE named_in_rows RENAME TO renamed_in_rows", 2),
        ("ALTER SCHEMA s RENAME TO z", 11),
        ("DROP TABLE z.q", 5),
    ] {
        assert_eq!(mirrored.reads_after(&[statement]).await, expected, "{statement}");
    }
}

#[tokio::test]
async fn a_name_that_comes_and_goes_does_not_stay_in_a_row() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, v regclass); CREATE TABLE public.r ()";
    let mut mirrored = Mirrored::new(Postgres::shared(), "passing_names", setup).await;
    let mut stream = mirrored.capture.live().await;
    for statement in PASSING_NAMES {
        // A session reports its counts when it ends.
        Session::to(&Postgres::shared().url_of("passing_names")).await.execute(statement).await;
        mirrored.converge(&mut stream).await;
    }
}

/// Postgres 14 sends NULL for it in a partition's old row.
#[tokio::test]
async fn an_added_columns_default_does_not_turn_into_null_in_an_old_row() {
    let server = Postgres::start(Postgres::OLDEST, &[]);
    let history = ["ALTER TABLE t ADD c int DEFAULT 16", "INSERT INTO t VALUES (101, 0, NULL)"];
    let full = "; ALTER TABLE filled REPLICA IDENTITY FULL; ALTER TABLE empty REPLICA IDENTITY FULL; \
        ALTER TABLE t REPLICA IDENTITY FULL";
    let mut keyed = Mirrored::new(&server, "keyed", &format!("{PARTED}{full}")).await;
    assert_eq!(keyed.reads_after(&history).await, 0);
    keyed.session.each(&["DELETE FROM t WHERE id = 1", "VACUUM FULL t"]).await;
    assert_eq!(keyed.catch_up().await, ["delete t [Int(1), Int(1), Absent]"]);

    // The catalog has forgotten this one by the time that the row is decoded.
    let late = ["ALTER TABLE t ADD d int DEFAULT 3", "DELETE FROM t WHERE id = 2", "VACUUM FULL t"];
    keyed.session.each(&late).await;
    let deleted = "delete t [Int(2), Int(2), Int(16), Absent]".to_string();
    assert!(keyed.catch_up().await.contains(&deleted));

    // This one is the partition's own.
    let mut attached = Mirrored::new(&server, "attached", &format!("{PARTED}{full}")).await;
    let own = "CREATE TABLE public.p (id int PRIMARY KEY); INSERT INTO public.p VALUES (200); \
        ALTER TABLE public.p ADD a int DEFAULT 16, REPLICA IDENTITY FULL";
    attached.reads_after(&[own]).await;
    attached.session.each(&[ATTACH, "DELETE FROM t WHERE id = 200"]).await;
    let delivered = attached.catch_up().await;
    assert!(delivered.contains(&"delete t [Int(200), Absent]".into()), "{delivered:?}");

    // And the catalog has forgotten it. Once the stream is past that, NULL is a value again.
    let mut forgotten = Mirrored::new(&server, "forgotten", &format!("{PARTED}{full}")).await;
    forgotten.reads_after(&[own]).await;
    forgotten.session.each(&[ATTACH, "DELETE FROM t WHERE id = 200", "VACUUM FULL t"]).await;
    let delivered = forgotten.catch_up().await;
    assert!(delivered.contains(&"delete t [Int(200), Absent]".into()), "{delivered:?}");
    forgotten.reads_after(&["INSERT INTO t VALUES (200, NULL)"]).await;
    forgotten.session.execute("DELETE FROM t WHERE id = 200").await;
    assert_eq!(forgotten.catch_up().await, ["delete t [Int(200), Null]"]);

    let mut keyless =
        Mirrored::new(&server, "keyless", &(PARTED.replace(" PRIMARY KEY", "") + full)).await;
    assert_eq!(keyless.reads_after(&history).await, 0);
    assert_eq!(keyless.reads_after(&["UPDATE t SET c = 2 WHERE id = 1"]).await, 101);
    assert_eq!(keyless.reads_after(&["DELETE FROM t WHERE id = 1"]).await, 0);
    assert_eq!(keyless.reads_after(&["DELETE FROM t WHERE id = 2", "VACUUM FULL t"]).await, 99);
}

#[tokio::test]
async fn ddl_that_leaves_the_rows_alone_has_none_read() {
    let mut mirrored = Mirrored::new(Postgres::shared(), "untouched", PLAIN).await;
    let write = "UPDATE t SET a = a + 1 WHERE id < 3";
    for statement in [
        "ALTER TABLE t ADD c int NOT NULL DEFAULT 5",
        "CREATE TYPE state AS ENUM ('new', 'paid'); ALTER TABLE t ADD s state DEFAULT 'new'",
        "ALTER TYPE state ADD VALUE 'sent'; ALTER TYPE state ADD VALUE 'lost'",
        "ALTER TYPE place RENAME ATTRIBUTE zip TO code",
        "ALTER TABLE t ALTER name TYPE varchar(99)",
        "ALTER TABLE t ALTER name TYPE text",
        "ALTER TABLE t RENAME b TO x",
        "ALTER TABLE t DROP x",
        "CREATE INDEX CONCURRENTLY ON t (a)",
        "VACUUM FULL t",
        "ANALYZE t",
    ] {
        let statements = if statement.contains("ADD VALUE") {
            &[statement][..]
        } else {
            &[write, statement, write]
        };
        assert_eq!(mirrored.reads_after(statements).await, 0, "{statement}");
    }
}

#[tokio::test]
async fn rows_that_could_be_of_either_of_two_columns_are_read_again_by_key() {
    let swap = "SAVEPOINT s; ALTER TABLE t DROP at, ADD at timestamp; RELEASE s; \
        UPDATE t SET at = '2021-01-01' WHERE id < 3; ALTER TABLE t RENAME at TO later";
    assert_reads("either", PLAIN, &[(&[&format!("BEGIN; {swap}; COMMIT")], 3)]).await;
}

#[tokio::test]
async fn a_table_that_becomes_a_partition_is_dropped_and_one_that_comes_back_is_healed() {
    let setup =
        format!("{PARTED}; CREATE TABLE p (LIKE t INCLUDING ALL); INSERT INTO p VALUES (200)");
    let mut mirrored = Mirrored::new(Postgres::shared(), "absorbed", &setup).await;
    let attach = ATTACH.replace("public.", "");
    mirrored
        .reads_after(&[&attach, "INSERT INTO t VALUES (201)", "ALTER TABLE t DETACH PARTITION p"])
        .await;
    mirrored.session.execute(&attach).await;
    assert!(mirrored.catch_up().await.contains(&"drop p".into()));
}

#[tokio::test]
async fn a_table_that_the_stream_shows_first_keeps_no_row_of_a_partition_that_is_gone() {
    let server = Postgres::shared();
    let mut session = server.database("early").await;
    session
        .execute("CREATE PUBLICATION theirs FOR ALL TABLES WITH (publish_via_partition_root)")
        .await;
    let mut mirrored =
        Mirrored::unstarted("early", source(server, "early").publication("theirs"), session);
    mirrored.catch_up().await;
    let backlog = "INSERT INTO t SELECT generate_series(100, 199); UPDATE t SET a = 0";
    assert_eq!(mirrored.reads_after(&[PARTED, backlog, "DROP TABLE empty"]).await, 100);
}

#[tokio::test]
async fn a_table_that_leaves_anothers_publication_for_a_while_is_healed() {
    let server = Postgres::shared();
    let mut session = server.database("churned").await;
    session.each(&[PLAIN, "CREATE PUBLICATION theirs FOR TABLE t"]).await;
    let mut mirrored =
        Mirrored::unstarted("churned", source(server, "churned").publication("theirs"), session);
    mirrored.catch_up().await;
    for [off, on] in [
        ["DROP TABLE t", "ADD TABLE t"],
        ["SET (publish = 'insert')", "SET (publish = 'insert, update, delete, truncate')"],
    ] {
        let [off, on] = [off, on].map(|it| format!("ALTER PUBLICATION theirs {it}"));
        assert_eq!(mirrored.reads_after(&[&off, "UPDATE t SET a = a + 1", &on]).await, 100);
    }
}

#[tokio::test]
async fn a_publication_that_lacks_a_copys_changes_stops_the_pipeline_until_it_has_them() {
    let server = Postgres::shared();
    let mut session = server.database("narrowed").await;
    session.each(&[PLAIN, "CREATE PUBLICATION theirs FOR TABLE t"]).await;
    let source = source(server, "narrowed").publication("theirs");
    let mut mirrored = Mirrored::unstarted("narrowed", source.clone(), session);
    mirrored.catch_up().await;
    let every = "SET (publish = 'insert, update, delete, truncate')";
    for (off, on, problem) in [
        ("DROP TABLE t", "ADD TABLE t", "narrowed.t has left publication"),
        ("SET (publish = 'insert, update, delete')", every, "leaves out some kinds"),
    ] {
        let [off, on] = [off, on].map(|it| format!("ALTER PUBLICATION theirs {it}"));
        let stream = mirrored.capture.live().await;
        mirrored.session.each(&[&off, "UPDATE t SET a = a + 1"]).await;
        assert_fatal(next_error(stream).await, problem);
        mirrored.capture.stops_with(problem).await;
        assert_eq!(mirrored.reads_after(&[&on]).await, 100);
    }

    let session = &mut mirrored.session;
    session.execute("ALTER PUBLICATION theirs SET (publish = 'insert'); CREATE TABLE u ()").await;
    let declared = source.insert_only_tables(["narrowed.t"]);
    let found = check(declared.clone()).await.unwrap();
    assert_found(&found, &["warning: narrowed.u is not in publication"]);
    let named = Capture::unstarted(declared.tables(["narrowed.t", "narrowed.u"]));
    named.stops_with("narrowed.u is not in publication").await;
}

#[tokio::test]
async fn a_table_whose_partitions_alone_have_keys_converges_in_anothers_publication() {
    let server = Postgres::shared();
    let mut session = server.database("templated").await;
    let publish = "CREATE PUBLICATION theirs FOR ALL TABLES WITH (publish_via_partition_root)";
    session.each(&[&PARTED.replace(" PRIMARY KEY", ""), publish]).await;
    let mut mirrored = Mirrored::unstarted(
        "templated",
        source(server, "templated").publication("theirs"),
        session,
    );
    mirrored.catch_up().await;
    let [key, unkey] = ["ADD PRIMARY KEY (id)", "DROP CONSTRAINT filled_pkey"]
        .map(|it| format!("ALTER TABLE filled {it}"));
    let update = "UPDATE filled SET a = a + 1 WHERE id = 1";
    let cases: [(&[&str], _); 6] = [
        (&[&key, update, &unkey], 100),
        (&[&key], 100),
        (&["INSERT INTO t VALUES (100)"], 0),
        (&[update], 101),
        (&["DELETE FROM filled WHERE id = 2"], 100),
        (&[update, &unkey], 100),
    ];
    for (statements, expected) in cases {
        assert_eq!(mirrored.reads_after(statements).await, expected, "{statements:?}");
    }
}

#[tokio::test]
async fn with_snapshots_off_seed_rows_come_and_existing_rows_do_not() {
    let server = Postgres::shared();
    let mut session = server.database("seeded").await;
    session
        .execute(
            "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id); \
             CREATE TABLE public.old (id int PRIMARY KEY); INSERT INTO public.old VALUES (1)",
        )
        .await;
    let mut mirrored =
        Mirrored::unstarted("seeded", source(server, "seeded"), session).without_snapshots();
    mirrored.capture.batches().await;
    let migration = "CREATE TABLE roles (id int PRIMARY KEY); INSERT INTO roles VALUES (1), (2)";
    assert_eq!(mirrored.reads_after(&[migration, &format!("{NEW}; {SEED}; {ATTACH}")]).await, 12);

    let mut stream = mirrored.capture.live().await;
    mirrored.session.execute(&migration.replace("roles", "plans")).await;
    mirrored.converge(&mut stream).await;
    stream.close().await.unwrap();

    mirrored.capture.source = mirrored.capture.source.clone().tables(["*"]);
    let delivered = mirrored.capture.lines().await;
    assert!(
        delivered.contains(&"create old unlogged".into())
            && !delivered.concat().contains("read old"),
        "{delivered:?}"
    );
}

#[tokio::test]
async fn a_slot_that_is_taken_over_delivers_a_partitions_rows_under_the_root() {
    let server = Postgres::shared();
    for (database, tables) in [("takeover_root", "t"), ("takeover_all", "*")] {
        let mut session = server.database(database).await;
        session
            .each(&[
                "CREATE TABLE t (id int PRIMARY KEY, a text) PARTITION BY RANGE (id); \
                 CREATE TABLE p (a text, id int NOT NULL); ALTER TABLE t ATTACH PARTITION p DEFAULT; \
                 CREATE PUBLICATION dbz FOR ALL TABLES",
                &format!("SELECT pg_create_logical_replication_slot('{database}', 'pgoutput')"),
                "INSERT INTO t VALUES (1, 'a'), (2, 'b'); UPDATE t SET a = 'c' WHERE id = 1; DELETE FROM t WHERE id = 2",
                "ALTER PUBLICATION dbz SET (publish_via_partition_root = true)",
                "INSERT INTO t VALUES (3, 'd')",
            ])
            .await;
        let source = source(server, database)
            .tables([format!("{database}.{tables}")])
            .slot(database)
            .publication("dbz");
        let expected = [
            "create t unlogged",
            r#"insert t [Int(1), Text("a")]"#,
            r#"insert t [Int(2), Text("b")]"#,
            r#"update t [Int(1), Text("c")]"#,
            "delete t [Int(2), Absent]",
            r#"insert t [Int(3), Text("d")]"#,
        ];
        assert_eq!(
            Mirrored::unstarted(database, source, session).without_snapshots().catch_up().await,
            expected
        );
    }
}

#[tokio::test]
async fn rows_that_are_attached_at_or_under_a_default_partition_are_read_on_14() {
    let server = Postgres::start(Postgres::OLDEST, &[]);
    for (name, bounds, strategy, place) in [
        ("under_default", "DEFAULT", "LIST", "FOR VALUES IN (3, 7)"),
        ("as_default", "FOR VALUES FROM (0) TO (10)", "RANGE", "DEFAULT"),
    ] {
        let sibling = if strategy == "LIST" { "IN (5)" } else { "FROM (5) TO (6)" };
        let setup = format!(
            "CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
             CREATE TABLE teens PARTITION OF t FOR VALUES FROM (10) TO (20);
             CREATE TABLE middle PARTITION OF t {bounds} PARTITION BY {strategy} (id);
             CREATE TABLE five PARTITION OF middle FOR VALUES {sibling};
             INSERT INTO t VALUES (5), (15)"
        );
        let mut mirrored = Mirrored::new(&server, name, &setup).await;
        let attach = format!(
            "CREATE TABLE p (LIKE t INCLUDING ALL); INSERT INTO p VALUES (3), (7);
             ALTER TABLE middle ATTACH PARTITION p {place}"
        );
        assert_eq!(mirrored.reads_after(&[&attach]).await, 2, "{name}");
    }
}
