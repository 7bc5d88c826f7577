//! A partition that leaves the source leaves each mirror, with no table read again.

use cdc_testkit::{
    AllMirrors, JSONL, Mirror, MySql, Postgres, Server, Version, from_each_source,
    on_each_postgres, on_each_version, users,
};
use fastrand::Rng;
use serde_json::json;

use super::stores::{STORES, Store};

/// Runs each statement and then the pipeline, which must read no whole table.
async fn assert_followed(source: &mut Mirror, statements: &[&str]) {
    for statement in statements {
        source.each(&statement.split("; ").collect::<Vec<_>>()).await;
        let log = source.catch_up();
        assert!(!log.contains("again"), "{statement}: {log}");
        assert!(log.contains("has lost a partition"), "{statement}: {log}");
        assert!(!log.contains("complete") || statement.contains("INSERT"), "{statement}: {log}");
        source.assert_verified();
    }
}

/// 400 rows, six hours apart from the start of 2020.
fn fill(table: &str, at: &str) -> String {
    format!("INSERT INTO {table} SELECT n, {at} FROM numbers WHERE n < 400")
}

async fn mysqls_are_deleted_by_their_limits(version: Version) {
    let at = "TIMESTAMP('2020-01-01') + INTERVAL n * 6 HOUR";
    let ranges = |limit: &str| {
        let each = ["01-05", "01-20", "02-01", "03-01"].iter().zip(1..);
        let each = each.map(|(day, n)| {
            format!(
                "PARTITION p{n} VALUES LESS THAN ({})",
                limit.replace('@', &format!("'2020-{day}'"))
            )
        });
        format!(
            "({}, PARTITION rest VALUES LESS THAN (MAXVALUE))",
            each.collect::<Vec<_>>().join(", ")
        )
    };
    let tables = [
        ("days", "date", format!("RANGE (TO_DAYS(at)) {}", ranges("TO_DAYS(@)"))),
        ("seconds", "datetime(3)", format!("RANGE (TO_SECONDS(at)) {}", ranges("TO_SECONDS(@)"))),
        ("typed", "datetime", format!("RANGE COLUMNS (at) {}", ranges("@"))),
        (
            "stamps",
            "timestamp",
            format!(
                "RANGE (UNIX_TIMESTAMP(at)) SUBPARTITION BY HASH (id) SUBPARTITIONS 2 {}",
                ranges("UNIX_TIMESTAMP(@)")
            ),
        ),
    ];
    let create = |(name, kind, by): &(&str, &str, String)| {
        format!(
            "CREATE TABLE {name} (id int, at {kind} DEFAULT '2020-01-01', PRIMARY KEY (id, at)) PARTITION BY {by}; {}",
            fill(name, at)
        )
    };
    let each = |clause: &str| {
        tables
            .iter()
            .map(|(name, ..)| format!("ALTER TABLE {name} {clause}"))
            .collect::<Vec<_>>()
            .join("; ")
    };
    for store in STORES {
        let setup = format!(
            "SET time_zone = '+05:30', sql_mode = ''; {}; {}; {};
             CREATE TABLE years (id int, at date, PRIMARY KEY (id, at)) PARTITION BY LIST (YEAR(at))
                 (PARTITION odd VALUES IN (2019, 2021), PARTITION even VALUES IN (2020, 2022)); {};
             CREATE TABLE bag (id int, n int) PARTITION BY RANGE (n) (PARTITION low VALUES LESS THAN (-5),
                 PARTITION middle VALUES LESS THAN (100), PARTITION high VALUES LESS THAN (400)); {}",
            users::numbers(),
            create(&tables[0]),
            create(&tables[2]),
            fill("years", "DATE('2019-12-01') + INTERVAL n * 2 DAY"),
            fill("bag", "NULLIF(n - 10, 7)"),
        );
        let mut source =
            store.mirror(MySql::shared_of(version), &format!("kept_{version:?}"), &setup).await;
        source.catch_up();
        // These are known from the log, and the others from the server.
        source.each(&[&create(&tables[1]), &create(&tables[3])]).await;
        source.catch_up();
        let split = "ALTER TABLE days REORGANIZE PARTITION rest INTO (PARTITION p5 VALUES LESS THAN \
            (TO_DAYS('2020-03-09')), PARTITION rest VALUES LESS THAN MAXVALUE)";
        let statements = [
            &format!(
                "{}; {}; ALTER TABLE years DROP PARTITION odd",
                each("TRUNCATE PARTITION p3"),
                each("DROP PARTITION p1")
            ),
            &format!(
                "{split}; ALTER TABLE days DROP PARTITION p2, p5; INSERT INTO days VALUES (1, '2020-01-01')"
            ),
            "ALTER TABLE bag ADD PARTITION (PARTITION top VALUES LESS THAN (500)); INSERT INTO bag VALUES (1, 450), (2, 450); \
             DELETE FROM bag WHERE n IN (150, 450) AND id <> 2; ALTER TABLE bag TRUNCATE PARTITION low, middle",
            "ALTER TABLE bag DROP PARTITION top; ALTER TABLE typed TRUNCATE PARTITION rest",
        ];
        // Elasticsearch cannot follow a delete with no key.
        let statements = statements.map(|it| match store {
            Store::Search => {
                it.replace("DELETE FROM bag WHERE n IN", "SELECT 1 FROM bag WHERE n IN")
            }
            Store::ClickHouse => it.into(),
        });
        assert_followed(&mut source, &statements.each_ref().map(|it| &**it)).await;
    }
}
on_each_version!(mysqls_are_deleted_by_their_limits: V5_7, V8_4, MariaDb);

const DAILY: &str = "CREATE TABLE t (id int, at timestamptz, PRIMARY KEY (id, at)) PARTITION BY RANGE (at);
    CREATE TABLE d1 PARTITION OF t FOR VALUES FROM (MINVALUE) TO ('2020-01-02 00:00+02');
    CREATE TABLE d2 PARTITION OF t FOR VALUES FROM ('2020-01-02 00:00+02') TO ('2020-01-03') PARTITION BY HASH (id);
    CREATE TABLE d2a PARTITION OF d2 FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE d2b PARTITION OF d2 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    CREATE TABLE d3 PARTITION OF t FOR VALUES FROM ('2020-01-03') TO ('2020-01-04');
    CREATE TABLE later PARTITION OF t FOR VALUES FROM ('2020-01-04') TO ('2021-01-01') PARTITION BY RANGE (at);
    CREATE TABLE d4 PARTITION OF later FOR VALUES FROM (MINVALUE) TO ('2020-01-05');
    CREATE TABLE d5 PARTITION OF later FOR VALUES FROM ('2020-01-05') TO (MAXVALUE);
    CREATE TABLE rest PARTITION OF t DEFAULT;
    INSERT INTO t SELECT n, '2020-01-01'::timestamptz + n * interval '1 hour' FROM generate_series(0, 199) n";

async fn postgress_are_deleted_outside_those_that_stay(major: u32) {
    let server = Postgres::start(major, &[]);
    let listed = "CREATE TABLE bag (n int, day date) PARTITION BY LIST (n);
        CREATE TABLE b1 PARTITION OF bag FOR VALUES IN (-1, 1); CREATE TABLE b2 PARTITION OF bag FOR VALUES IN (0, NULL);
        CREATE TABLE b3 PARTITION OF bag FOR VALUES IN (2); INSERT INTO bag VALUES (-1), (0), (1), (2), (NULL);
        ALTER TABLE b1 REPLICA IDENTITY FULL; ALTER TABLE b2 REPLICA IDENTITY FULL; ALTER TABLE b3 REPLICA IDENTITY FULL";
    for store in STORES {
        let mut source =
            store.mirror(&server, &format!("kept_{major}"), &format!("{DAILY}; {listed}")).await;
        store.configure(&source, "exclude_tables = ['*.d3']", "");
        source.catch_up();
        let statements = [
            "DROP TABLE d1; DROP TABLE b1",
            "ALTER TABLE t DETACH PARTITION d3; DROP TABLE b2",
            "TRUNCATE d4; INSERT INTO t VALUES (1, '2020-01-04 12:00')",
            // It comes back with other bounds, and goes again, between two runs.
            "ALTER TABLE later DETACH PARTITION d4; TRUNCATE d4; \
             ALTER TABLE t ATTACH PARTITION d4 FOR VALUES FROM ('2010-01-01') TO ('2011-01-01'); \
             INSERT INTO t VALUES (1, '2010-06-01'), (2, '2030-01-01'); DROP TABLE d4",
            "DROP TABLE d2; INSERT INTO t VALUES (3, '2020-01-02 12:00')",
        ];
        for statement in statements {
            if major > Postgres::OLDEST || !statement.contains("ATTACH") {
                assert_followed(&mut source, &[statement]).await;
            } else {
                // It cannot tell whether a row was written before its partition was detached.
                source.each(&statement.split("; ").collect::<Vec<_>>()).await;
                source.catch_up();
                source.assert_verified();
            }
        }
    }
}
on_each_postgres!(postgress_are_deleted_outside_those_that_stay);

/// The oldest sends such a row as the root's.
async fn a_row_that_a_partition_gets_after_its_detach_is_not_kept(major: u32) {
    let server = Postgres::start(major, &[]);
    let mut source = Store::ClickHouse.mirror(&server, &format!("stray_{major}"), DAILY).await;
    source.catch_up();
    source
        .each(&[
            "INSERT INTO d3 VALUES (-1, '2020-01-03 12:00')",
            "ALTER TABLE t DETACH PARTITION d3",
            "INSERT INTO d3 VALUES (-2, '2020-01-04 12:00')",
            "DROP TABLE d3",
        ])
        .await;
    source.check().await;
}
on_each_postgres!(a_row_that_a_partition_gets_after_its_detach_is_not_kept);

#[tokio::test(flavor = "multi_thread")]
async fn other_sinks_get_the_table_again_unless_they_are_to_be_told_the_range() {
    let mut source = Store::ClickHouse.mirror(Postgres::shared(), "told", DAILY).await;
    let renamed = "[[sinks.transforms]]\ntype = 'rename_columns'\nnames = { at = 'seen' }";
    let run = async |source: &mut Mirror, keys: &str, statement: &str| {
        Store::ClickHouse.configure(source, keys, &format!("{JSONL}{renamed}"));
        source.catch_up();
        let (earlier, versions) =
            (source.project.changes().len(), "SELECT max(_version) FROM $db.t");
        let newest = source.query(versions).await;
        source.each(&[statement]).await;
        source.catch_up();
        source.assert_verified();
        assert_eq!(source.query(versions).await, newest, "the mirror was written to");
        source.project.changes().split_off(earlier)
    };
    let told = run(&mut source, "", "DROP TABLE d3").await;
    assert_eq!((&told[0]["unlogged_rows"], told[0].get("removed_rows")), (&json!(true), None));
    assert_eq!(told.iter().filter(|it| it["op"] == "read").count(), 200 - 24);

    let told = run(&mut source, "reread_after_partitions = false", "DROP TABLE d1").await;
    let [change] = &told[..] else { panic!("{told:?}") };
    let removed = &change["removed_rows"];
    assert_eq!(
        (&removed["column"], &removed["ranges"][0]),
        (&json!("seen"), &json!([null, 1_577_916_000_000_000i64]))
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_that_no_range_can_find_have_the_table_read_again() {
    let setup = "SET sql_mode = ''; CREATE TABLE t (id int, at date) PARTITION BY RANGE (TO_DAYS(at))
            (PARTITION old VALUES LESS THAN (TO_DAYS('2020-01-01')), PARTITION new VALUES LESS THAN MAXVALUE);
        INSERT INTO t VALUES (1, '0000-00-00'), (2, '2019-01-01'), (3, '2021-00-00'), (4, '2021-01-01');
        CREATE TABLE hashed (id int PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 2; INSERT INTO hashed VALUES (1), (2)";
    for store in STORES {
        let mut source = store.mirror(MySql::shared(), "unfound", setup).await;
        source.catch_up();
        source
            .each(&[
                "ALTER TABLE t TRUNCATE PARTITION new",
                "ALTER TABLE hashed TRUNCATE PARTITION p0",
            ])
            .await;
        let log = source.catch_up();
        assert!(
            log.contains("partition_read_again") && !log.contains("has lost a partition"),
            "{log}"
        );
        source.assert_verified();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_that_skips_deletes_or_reads_keeps_a_dropped_partition() {
    for operation in ["delete", "read"] {
        let mut source =
            Store::ClickHouse.mirror(Postgres::shared(), &format!("no_{operation}"), DAILY).await;
        source.catch_up();
        let skip =
            format!("[[transforms]]\ntype = 'skip_operations'\noperations = ['{operation}']");
        Store::ClickHouse.configure(&source, "", &skip);
        source.each(&["INSERT INTO t VALUES (1, '2030-01-01')", "DROP TABLE d1"]).await;
        source.catch_up();
        assert_eq!(source.query("SELECT count() FROM $db.t FINAL").await, ["201"]);
    }
}

async fn ddl_that_changes_the_limits_on_the_side_is_noticed(version: Version) {
    let setup = format!(
        "{}; CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id)
             (PARTITION p VALUES LESS THAN (300), PARTITION rest VALUES LESS THAN MAXVALUE); {};
         CREATE TABLE listed (id int PRIMARY KEY) PARTITION BY LIST (id)
             (PARTITION p VALUES IN (1, 2), PARTITION q VALUES IN (3), PARTITION many VALUES IN ({}));
         INSERT INTO listed VALUES (1), (2), (3), (4)",
        users::numbers(),
        fill("t", "1"),
        (2..4000).map(|it| (it * 2).to_string()).collect::<Vec<_>>().join(",")
    );
    let mut source =
        Mirror::of(MySql::shared_of(version), &format!("aside_{version:?}"), &setup).await;
    source.catch_up();
    let by = |limit| {
        format!(
            "PARTITION BY RANGE (id) (PARTITION p VALUES LESS THAN ({limit}), PARTITION rest VALUES LESS THAN MAXVALUE)"
        )
    };
    let split = "PARTITION rest INTO (PARTITION q VALUES LESS THAN (350), PARTITION rest VALUES LESS THAN MAXVALUE)";
    for statements in [
        format!("ALTER TABLE t ADD CHECK (n > 0) {}; ALTER TABLE t TRUNCATE PARTITION p", by(10)),
        format!("ALTER TABLE t ORDER BY n {}; ALTER TABLE t TRUNCATE PARTITION p", by(20)),
        format!(
            "SET sql_log_bin = 0; ALTER TABLE t REORGANIZE {split}; SET sql_log_bin = 1; ALTER TABLE t TRUNCATE PARTITION rest"
        ),
        "ALTER TABLE listed REORGANIZE PARTITION p INTO (PARTITION p VALUES IN (1))".into(),
        "ALTER TABLE listed DROP PARTITION many".into(),
    ] {
        source.each(&[&statements]).await;
        source.check().await;
    }
}
on_each_version!(ddl_that_changes_the_limits_on_the_side_is_noticed: V8_4, MariaDb);

/// `{p}` is a partition, `{n}` a key, and `{from}` and `{to}` are limits. The server refuses many.
const MYSQL_MAINTENANCE: [&str; 7] = [
    "ALTER TABLE t ADD PARTITION (PARTITION {p} VALUES LESS THAN ({to}))",
    "ALTER TABLE t REORGANIZE PARTITION {p} INTO (PARTITION {p} VALUES LESS THAN ({from}), PARTITION {p} VALUES LESS THAN ({to}))",
    "ALTER TABLE t REORGANIZE PARTITION {p}, {p} INTO (PARTITION {p} VALUES LESS THAN ({to}))",
    "ALTER TABLE t DROP PARTITION {p}",
    "ALTER TABLE t TRUNCATE PARTITION {p}",
    "ALTER TABLE t TRUNCATE PARTITION {p}, {p}",
    "ALTER TABLE t PARTITION BY RANGE (id) (PARTITION {p} VALUES LESS THAN ({from}), PARTITION {p} VALUES LESS THAN ({to}), PARTITION {p} VALUES LESS THAN (90))",
];
const POSTGRES_MAINTENANCE: [&str; 7] = [
    "CREATE TABLE {p} PARTITION OF t FOR VALUES FROM ({from}) TO ({to})",
    "CREATE TABLE {p} PARTITION OF t FOR VALUES FROM ({from}) TO ({to})",
    "CREATE TABLE {p} PARTITION OF t DEFAULT",
    "ALTER TABLE t ATTACH PARTITION {p} FOR VALUES FROM ({from}) TO ({to})",
    "ALTER TABLE t DETACH PARTITION {p}",
    "DROP TABLE {p}",
    "TRUNCATE {p}",
];
const WRITES: [&str; 3] = [
    "INSERT INTO t VALUES ({n}, 0)",
    "UPDATE t SET id = {n}, n = n + 1 WHERE id = {n}",
    "UPDATE t SET n = n + 1 WHERE id >= {from} AND id < {to}",
];

async fn random_maintenance_under_kills_leaves_the_mirrors_equal<S: Server>(server: &S) {
    let number = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (seed, name) =
        (number("CDC_TEST_SEED", 1), format!("maintained_{:?}", S::DIALECT).to_lowercase());
    let (maintenance, partitions) = match S::DIALECT {
        cdc_testkit::Dialect::MySql => (MYSQL_MAINTENANCE, "(PARTITION p0 VALUES LESS THAN (30))"),
        _ => (POSTGRES_MAINTENANCE, ""),
    };
    let mut session = server.database(&name).await;
    session
        .execute(&format!(
            "CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id) {partitions}"
        ))
        .await;
    let mut mirrors = AllMirrors::new(&name, &server.url_of(&name), &format!("'{name}.t'")).await;
    let (mut random, mut history) = (Rng::with_seed(seed), Vec::new());
    while (history.len() as u64) < number("CDC_TEST_STATEMENTS", 600) / 3 {
        for _ in 0..3 {
            mirrors.crash(&mut random).await;
            for _ in 0..60 {
                let all = if random.u8(..4) == 0 { &maintenance[..] } else { &WRITES };
                let from = random.u8(..8) * 10;
                let mut sql = random.choice(all).unwrap().replace("{from}", &from.to_string());
                sql = sql.replace("{to}", &(from + random.u8(1..3) * 10).to_string());
                while sql.contains('{') {
                    sql = sql.replacen("{p}", &format!("p{}", random.u8(..6)), 1);
                    sql = sql.replacen("{n}", &random.u8(..90).to_string(), 1);
                }
                history.extend(session.try_execute(&sql).await.map(|_| sql));
            }
        }
        mirrors.compare().unwrap_or_else(|problem| panic!("seed {seed}: {problem}\n{history:#?}"));
    }
    eprintln!(
        "{} statements, {} rows compared, {} removals",
        history.len(),
        mirrors.compared.0,
        mirrors.log.matches("has lost a partition").count()
    );
    assert_eq!(mirrors.compared.1, 0, "a table was paused");
}
from_each_source!(random_maintenance_under_kills_leaves_the_mirrors_equal);
