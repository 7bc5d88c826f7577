//! Several tables share one mirror, also from different pipelines and servers.

use std::time::Duration;

use cdc_testkit::{
    ClickHouse, Gate, Kafka, Mirror, MySql, OpenSearch, Postgres, Server, Version, text, topics,
};
use fastrand::Rng;
use serde_json::Value;

use super::stores::{STORES, Store};

/// The tables `t…` of `source` go to `t`, and its tables `bag…` to `bag`, in the database `into`.
fn section(store: Store, into: &str) -> String {
    let each = ["t", "bag"].map(|name| {
        let place = match store {
            Store::ClickHouse => format!("database = '{into}'\nname = '{name}'"),
            Store::Search => format!("index = '{into}.{name}'"),
        };
        format!("[[sinks.tables]]\nmatch = '*.{name}*'\norigin_column = '_origin'\n{place}\n")
    });
    each.concat()
}

async fn shards(server: &impl Server, store: Store, name: &str, into: &str, count: u8) -> Mirror {
    let table = |n| {
        format!(
            "CREATE TABLE t{n} (id int PRIMARY KEY, n smallint, old text); INSERT INTO t{n} VALUES (1, {n}, 'a'), (2, 0, 'b')"
        )
    };
    let source =
        store.mirror(server, name, &(0..count).map(table).collect::<Vec<_>>().join(";")).await;
    store.configure(&source, "", &section(store, into));
    source
}

/// Each row's origin and these of its values, with `-` for NULL.
async fn merged(store: Store, into: &str, columns: &[&str]) -> Vec<String> {
    let columns = [&["_origin"], columns].concat();
    let mut rows = match store {
        Store::ClickHouse => {
            let values: Vec<_> =
                columns.iter().map(|it| format!("ifNull(toString({it}), '-')")).collect();
            ClickHouse::shared()
                .lines(&format!("SELECT {} FROM {into}.t FINAL", values.join(" || ' ' || ")))
                .await
        }
        Store::Search => {
            let text = |value: &Value| value.to_string().replace("null", "-").replace('"', "");
            let row =
                |row: Value| columns.iter().map(|it| text(&row[it])).collect::<Vec<_>>().join(" ");
            OpenSearch::shared()
                .documents(&format!("{into}.t"))
                .await
                .unwrap()
                .into_values()
                .map(row)
                .collect()
        }
    };
    rows.sort();
    rows
}

/// The same of the sources' own tables.
async fn union(sources: &mut [Mirror], columns: &[&str]) -> Vec<String> {
    let mut rows = Vec::new();
    for Mirror { name, session, .. } in sources {
        let tables = format!(
            "SELECT table_name FROM information_schema.tables WHERE table_schema = '{name}' AND table_name LIKE 't%'"
        );
        for table in session.texts(&tables).await {
            let own = format!(
                "SELECT column_name FROM information_schema.columns WHERE table_schema = '{name}' AND table_name = '{table}'"
            );
            let own = session.texts(&own).await;
            let value = |it: &&str| match own.iter().any(|own| own == it) {
                true => format!(", coalesce(nullif(concat({it}), ''), '-')"),
                false => ", '-'".into(),
            };
            let values: String = columns.iter().map(value).collect();
            rows.extend(
                session
                    .texts(&format!(
                        "SELECT concat_ws(' ', '{name}/{name}.{table}'{values}) FROM {table}"
                    ))
                    .await,
            );
        }
    }
    rows.sort();
    rows
}

#[tokio::test(flavor = "multi_thread")]
async fn sixteen_shards_of_two_servers_equal_their_union_after_kills_and_a_rolling_alter() {
    let mut random =
        Rng::with_seed(std::env::var("CDC_TEST_SEED").map_or(1, |it| it.parse().unwrap()));
    for store in STORES {
        let into = format!("sixteen_{store:?}").to_lowercase();
        let mut sources = [
            shards(MySql::shared(), store, "east", &into, 8).await,
            shards(Postgres::shared(), store, "west", &into, 8).await,
        ];
        let mut running = sources.each_ref().map(Mirror::spawn);
        let mut order: Vec<_> = (0..16).collect();
        random.shuffle(&mut order);
        for (turn, shard) in order.into_iter().enumerate() {
            let source = &mut sources[shard / 8];
            let wider = source.either(
                "MODIFY n bigint, MODIFY id bigint",
                "ALTER n TYPE bigint, ALTER id TYPE bigint",
            );
            let alter = format!(
                "ALTER TABLE t{0} ADD tier int NOT NULL DEFAULT 7, ADD note text, DROP old, {wider}; \
                UPDATE t{0} SET n = 5000000000, note = 'x' WHERE id = 1",
                shard % 8
            );
            source.each(&[&alter]).await;
            for _ in 0..20 {
                let (table, id) = (random.u8(..8), random.u8(2..20));
                let write = match random.u8(..20) {
                    0 => format!("TRUNCATE t{table}"),
                    1..4 => format!("DELETE FROM t{table} WHERE id = {id}"),
                    4..6 => {
                        format!("UPDATE t{table} SET id = {} WHERE id = {id}", random.u8(2..20))
                    }
                    6..10 => format!("UPDATE t{table} SET n = n + 1"),
                    _ => format!("INSERT INTO t{table} (id, n) VALUES ({id}, {table})"),
                };
                // A key may be taken.
                let _ = sources[random.usize(..2)].session.try_execute(write).await;
            }
            tokio::time::sleep(Duration::from_millis(random.u64(..600))).await;
            let victim = random.usize(..2);
            assert_eq!(
                running[victim].exited(),
                None,
                "{}",
                sources[victim].project.folder.read("log")
            );
            running[victim].signal("KILL");
            running[victim].wait().await;
            if turn % 8 == 7 {
                drop(running);
                sources.iter().for_each(|it| drop(it.project.catch_up()));
                let columns = ["id", "n", "old", "tier", "note"];
                assert_eq!(
                    merged(store, &into, &columns).await,
                    union(&mut sources, &columns).await
                );
                sources.iter().for_each(Mirror::assert_verified);
                running = sources.each_ref().map(Mirror::spawn);
            } else {
                running[victim] = sources[victim].spawn();
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_happens_to_one_shard_leaves_the_others_alone() {
    for store in STORES {
        let into = format!("alone_{store:?}").to_lowercase();
        let mut sources = [shards(MySql::shared_of(Version::V8_4), store, "apart", &into, 4).await];
        let setup = "CREATE TABLE bag0 (n int); CREATE TABLE bag1 (n int); INSERT INTO bag0 VALUES (1), (1); INSERT INTO bag1 VALUES (1), (1);
            CREATE TABLE parent (id int PRIMARY KEY); INSERT INTO parent VALUES (1), (2);
            ALTER TABLE t3 ADD FOREIGN KEY (id) REFERENCES parent (id) ON DELETE CASCADE";
        sources[0].each(&[setup]).await;
        assert!(sources[0].project.findings().iter().all(|it| !it.is_error()));
        sources[0].catch_up();
        for (statement, is_read) in [
            ("DELETE FROM parent WHERE id = 2", false),
            ("ALTER TABLE t0 ADD day date; UPDATE t0 SET day = '0000-00-00'", false),
            (
                "SET binlog_row_image = MINIMAL; UPDATE t1 SET id = 3 WHERE id = 2; SET binlog_row_image = FULL",
                true,
            ),
            ("TRUNCATE t1", false),
            ("ALTER TABLE t3 ADD is_deleted int; UPDATE t3 SET is_deleted = 1", false),
            ("DELETE FROM bag0 LIMIT 1", matches!(store, Store::Search)),
            ("DROP TABLE t0", false),
            ("CREATE TABLE t0 (id int PRIMARY KEY, n int); INSERT INTO t0 VALUES (9, 9)", false),
            ("ALTER TABLE t2 RENAME COLUMN old TO new", true),
            ("RENAME TABLE t2 TO t7", true),
            ("RENAME TABLE t7 TO outside", true),
            ("RENAME TABLE outside TO t2", true),
        ] {
            sources[0].each(&[statement]).await;
            let log = sources[0].catch_up();
            assert!(is_read || !log.contains("snapshot"), "{statement}: {log}");
            let columns = ["id", "n", "old"];
            assert_eq!(
                merged(store, &into, &columns).await,
                union(&mut sources, &columns).await,
                "{statement}"
            );
            sources[0].assert_verified();
        }

        let hidden = "SET sql_log_bin = 0; DELETE FROM t2 WHERE id = 1; UPDATE t2 SET n = 8; SET sql_log_bin = 1";
        sources[0].each(&[hidden]).await;
        sources[0].project.request_snapshot("*.t2");
        sources[0].catch_up();
        assert_eq!(
            merged(store, &into, &["id", "n"]).await,
            union(&mut sources, &["id", "n"]).await
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repair_touches_one_origin() {
    for store in STORES {
        let into = format!("repair_{store:?}").to_lowercase();
        let mut sources = [shards(MySql::shared(), store, "repaired", &into, 2).await];
        sources[0].catch_up();
        sources[0]
            .each(&["SET sql_log_bin = 0; DELETE FROM t0 WHERE id = 1; UPDATE t0 SET n = 8"])
            .await;
        let (_running, mut wrong) = (sources[0].spawn(), Vec::new());
        sources[0].project.logs("following the log").await;
        sources[0].project.call(async |config| {
            config.pipeline()?.repair(["*"], |it| wrong.push(it.table().to_string())).await
        });
        assert_eq!(wrong, vec![format!("{}.t0", sources[0].name); 2]);
        let log = sources[0].project.folder.read("log");
        assert_eq!(
            merged(store, &into, &["id", "n"]).await,
            union(&mut sources, &["id", "n"]).await,
            "{log}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shard_that_does_not_suit_pauses_until_the_mirror_is_made_again() {
    for store in STORES {
        let into = format!("unsuited_{store:?}").to_lowercase();
        let mut sources = [
            shards(MySql::shared(), store, "odd", &into, 2).await,
            shards(Postgres::shared(), store, "odd", &into, 1).await,
        ];
        sources.iter().for_each(|it| drop(it.catch_up()));
        sources[0].each(&["ALTER TABLE t0 MODIFY n text", "UPDATE t1 SET n = 9"]).await;
        sources[0].stops_with("t0 is paused");
        assert_eq!(
            merged(store, &into, &["n"]).await.iter().filter(|it| it.ends_with("t1 9")).count(),
            2
        );

        sources[0].each(&["ALTER TABLE t1 MODIFY n text"]).await;
        sources[0].stops_with("is paused");
        sources[1].each(&["ALTER TABLE t0 ALTER n TYPE text"]).await;
        match store {
            Store::ClickHouse => {
                drop(ClickHouse::shared().lines(&format!("DROP TABLE {into}.t")).await)
            }
            Store::Search => {
                drop(OpenSearch::shared().ask(&format!("DELETE /{into}.t"), Value::Null).await)
            }
        }
        sources.iter().for_each(|it| drop(it.project.catch_up()));
        assert_eq!(
            merged(store, &into, &["id", "n"]).await,
            union(&mut sources, &["id", "n"]).await
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn another_server_under_the_same_names_is_refused() {
    for store in STORES {
        let into = format!("copied_{store:?}").to_lowercase();
        let mut first = [shards(MySql::shared(), store, "copy", &into, 1).await];
        let other = MySql::start(&[]);
        let mut second = shards(&other, store, "copy", &into, 1).await;
        second.each(&["DELETE FROM t0"]).await;
        first[0].catch_up();
        second.stops_with("give one of the two pipelines another name");
        store.configure(
            &second,
            "",
            &section(store, &into).replace("origin_column = '_origin'", ""),
        );
        let output = second.project.try_catch_up();
        assert!(!output.status.success(), "{}", text(&output.stderr));
        assert_eq!(merged(store, &into, &["id"]).await, union(&mut first, &["id"]).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pipeline_under_a_new_name_is_refused_until_it_adopts_the_rows() {
    for store in STORES {
        let into = format!("renamed_{store:?}").to_lowercase();
        let mut sources = [shards(MySql::shared(), store, "renamed", &into, 2).await];
        let (folder, name) = (&sources[0].project.folder, &sources[0].name);
        let config = folder.read("cdc.toml");
        let earlier = config.replacen(name, "earlier", 1);
        assert!(earlier.starts_with("name = 'earlier'"), "{earlier}");
        folder.write("cdc.toml", earlier);
        sources[0].catch_up();
        sources[0].each(&["DELETE FROM t0 WHERE id = 1"]).await;
        sources[0].project.folder.write("cdc.toml", config);
        sources[0].stops_with("from the pipeline earlier");
        for keys in ["adopt = true\n", ""] {
            store.configure(&sources[0], "", &format!("{keys}{}", section(store, &into)));
            sources[0].each(&["UPDATE t1 SET n = n + 1"]).await;
            sources[0].catch_up();
            let columns = ["id", "n"];
            assert_eq!(merged(store, &into, &columns).await, union(&mut sources, &columns).await);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn shards_swap_their_names_whichever_statement_a_crash_follows() {
    let (store, into) = (Store::ClickHouse, "swapped");
    let mut sources = [shards(MySql::shared(), store, "swap", into, 3).await];
    sources[0].catch_up();
    let mut gate = Gate::to(ClickHouse::shared()).await;
    for last in 0.. {
        let statements =
            ["UPDATE t0 SET n = n + 10", "RENAME TABLE t0 TO t9, t1 TO t0, t2 TO t1, t9 TO t2"];
        sources[0].each(&statements).await;
        sources[0].configure_for(gate.url(), &section(store, into));
        let project = &sources[0].project;
        let (mut running, mut writes) = (project.spawn(&mut project.catch_up_command()), 0);
        let has_ended = loop {
            let held = tokio::select! {
                held = gate.next() => held,
                _ = running.wait() => break true,
            };
            writes += usize::from(held.statement.starts_with("ALTER"));
            if writes > last {
                held.run_unanswered().await;
                break false;
            }
            held.pass();
        };
        drop(running);
        store.configure(&sources[0], "", &section(store, into));
        sources[0].catch_up();
        let columns = ["id", "n"];
        assert_eq!(
            merged(store, into, &columns).await,
            union(&mut sources, &columns).await,
            "{last}"
        );
        if has_ended {
            return assert!(last >= 3);
        }
    }
}

/// Each is what another pipeline does if it has read the mirror just before this one altered it.
#[tokio::test(flavor = "multi_thread")]
async fn what_another_pipeline_undoes_is_healed() {
    let (store, into, clickhouse) = (Store::ClickHouse, "undone", ClickHouse::shared());
    let mut sources = [shards(Postgres::shared(), store, "raced", into, 1).await];
    sources[0].catch_up();
    let comment =
        format!("SELECT comment FROM system.tables WHERE database = '{into}' AND name = 't'");
    let stale = clickhouse.lines(&comment).await.remove(0);
    let _running = sources[0].spawn();
    for (undoing, statement) in [
        (
            String::new(),
            "CREATE TABLE t1 (id int PRIMARY KEY, n bigint, old text); INSERT INTO t1 VALUES (1, 5000000000)",
        ),
        (
            format!("MODIFY COMMENT '{stale}'"),
            "ALTER TABLE t1 ADD tier int DEFAULT 7, ADD tags text[]",
        ),
        ("MODIFY COLUMN n Nullable(Int32)".into(), "INSERT INTO t1 VALUES (2, 2)"),
    ] {
        if !undoing.is_empty() {
            clickhouse.lines(&format!("ALTER TABLE {into}.t {undoing}")).await;
        }
        sources[0].each(&[statement]).await;
        let columns = if undoing.is_empty() { &["id", "n"][..] } else { &["id", "n", "tier"] };
        clickhouse.until(&format!("SELECT {} FROM {into}.t", columns.join(", "))).await;
        let expected = union(&mut sources, columns).await;
        cdc_testkit::eventually(statement, async || merged(store, into, columns).await == expected)
            .await;
    }
    sources[0].assert_verified();
}

#[tokio::test(flavor = "multi_thread")]
async fn behind_kafka_each_group_has_its_own_origins_and_a_rename_loses_nothing() {
    let (store, into, kafka) = (Store::ClickHouse, "grouped", Kafka::shared().url());
    let tables = "CREATE TABLE t0 (id int PRIMARY KEY); INSERT INTO t0 VALUES (1)";
    let mut source = topics::following("grouped", tables, "").await;
    let consumer = |group: &str| {
        let group = format!("group = '{group}'");
        topics::to_clickhouse(
            "grouped_mysql",
            &kafka,
            &group,
            ClickHouse::shared().url(),
            &section(store, into),
        )
    };
    let [east, west] = ["shards_east", "shards_west"].map(consumer);
    source.catch_up();
    west.catch_up();
    source.each(&["TRUNCATE t0", "INSERT INTO t0 VALUES (2)"]).await;
    source.catch_up();
    east.catch_up();
    source.each(&["RENAME TABLE t0 TO t1"]).await;
    source.catch_up();
    east.stops_with("needs its rows again");
    let expected = ["shards_east/grouped_mysql.t0 2", "shards_west/grouped_mysql.t0 1"];
    assert_eq!(merged(store, into, &["id"]).await, expected);
}
