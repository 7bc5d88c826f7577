//! A mirror has one writer, and nothing deletes what another put there.

use cdc_core::Finding;
use cdc_testkit::{Kafka, MySql, OpenSearch, Postgres, Project, Server, capture::assert_found};
use serde_json::json;

use super::stores::{STORES, Store};

const TABLE: &str =
    "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2)";
const OTHER_TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7)";

/// The pipelines have one name, and so do their databases.
async fn a_config_that_is_copied_for_another_server(one: &impl Server, other: &impl Server) {
    for store in STORES {
        let mut first = store.mirror(one, "copied", TABLE).await;
        let mut second = store.mirror(other, "copied", OTHER_TABLE).await;
        let (name, (setting, value)) = (first.name.clone(), store.elsewhere());
        first.catch_up();
        second.stops_with(&format!("belongs to the pipeline {name} from "));
        second.stops_with(&format!("give one of the two another `{setting}`"));
        assert!(second.project.findings().iter().any(Finding::is_error));
        assert_eq!(store.ids(&name).await, ["1", "2"]);

        let overrides = format!("[[sinks.tables]]\nmatch = '$db.t'\n{setting} = '{value}'");
        store.configure(&second, "", &overrides);
        second.catch_up();
        assert_eq!(store.ids(&format!("{name}_2")).await, ["7"]);

        // With no snapshot, its first contact with the mirror is a truncate or a drop.
        for statement in ["TRUNCATE t", "DROP TABLE t"] {
            second.project.remove();
            store.configure(&second, "snapshot = 'never'", "");
            second.catch_up();
            second.each(&[statement]).await;
            second.project.try_catch_up();
            assert_eq!(store.ids(&name).await, ["1", "2"], "{statement}");
        }

        // What a refused pipeline has spooled is delivered before its source has connected.
        second.each(&[OTHER_TABLE]).await;
        second.project.remove();
        store.configure(&second, "", "spool.path = 'spool'");
        second.stops_with("belongs to the pipeline");
        std::fs::remove_dir_all(second.project.folder.join("state")).unwrap();
        let config = second.project.folder.read("cdc.toml");
        let config = config.replace(
            &second.source_url,
            &second.source_url.replace(other.address(), "127.0.0.1:1"),
        );
        second.project.folder.write("cdc.toml", config);
        let spooled = second.spawn();
        second.project.logs("the source has yet to say which server it reads").await;
        drop(spooled);
        assert_eq!(store.ids(&name).await, ["1", "2"]);

        // The owner is still the owner when it starts afresh.
        first.project.remove();
        first.each(&["UPDATE t SET id = 3 WHERE id = 1"]).await;
        first.project.catch_up();
        assert_eq!(store.ids(&name).await, ["2", "3"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_mysql_is_refused() {
    a_config_that_is_copied_for_another_server(MySql::shared(), &MySql::start(&[])).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_second_postgres_is_refused() {
    let other = Postgres::start(Postgres::usual(), &[]);
    a_config_that_is_copied_for_another_server(Postgres::shared(), &other).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pipeline_of_another_name_is_refused_unless_it_adopts() {
    for store in STORES {
        let mut first = store.mirror(MySql::shared(), "renamed_owner", TABLE).await;
        let name = first.name.clone();
        let config = first.project.folder.read("cdc.toml").replacen(&name, "other", 1);
        let second = Project::with_config(&config);
        first.catch_up();
        let refusal = format!("belongs to the pipeline {name} from MySQL at");
        assert!(second.findings().iter().any(|it| it.problem().contains(&refusal)));
        second.stops_with(&refusal);
        first.each(&["DELETE FROM t WHERE id = 1"]).await;
        first.catch_up();
        assert_eq!(store.ids(&name).await, ["2"]);

        // The new owner starts after this, and so must find it by a snapshot.
        first.each(&["UPDATE t SET id = 3"]).await;
        second.remove();
        second.folder.write("cdc.toml", config + "\nadopt = true");
        assert!(!second.findings().iter().any(Finding::is_error));
        second.catch_up();
        assert_eq!(store.ids(&name).await, ["3"]);
        first.stops_with("belongs to the pipeline other");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn documents_of_another_tool_stay_unless_the_index_is_adopted() {
    for (name, keys) in [("filled", ""), ("filled_unread", "snapshot = 'never'")] {
        let mut source = Store::Search.mirror(MySql::shared(), name, TABLE).await;
        let request = format!("PUT /{}.t/_doc/theirs", source.name);
        OpenSearch::shared().ask(&request, json!({"n": 1})).await;
        Store::Search.configure(&source, keys, "");
        let refusal = "has rows that no pipeline put there";
        assert!(source.project.findings().iter().any(|it| it.problem().contains(refusal)));
        source.project.try_catch_up();
        source.each(&["UPDATE t SET n = 5 WHERE id = 1"]).await;
        source.stops_with(refusal);
        assert_eq!(Store::Search.ids(&source.name).await, ["theirs"]);

        Store::Search.configure(&source, keys, "adopt = true");
        source.catch_up();
        assert_eq!(Store::Search.ids(&source.name).await, ["1", "2"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumer_of_kafka_and_a_direct_pipeline_refuse_each_others_mirrors() {
    let kafka = Kafka::shared().url();
    for store in STORES {
        let mut direct = store.mirror(MySql::shared(), "rerouted", TABLE).await;
        let (name, url) = (direct.name.clone(), direct.source_url.clone());
        direct.catch_up();
        direct.each(&["UPDATE t SET id = 3 WHERE id = 1"]).await;
        let capture = format!(
            "name = 'capture'\nsource.url = '{url}'\nsinks = [{{ type = 'kafka', url = '{kafka}' }}]"
        );
        Project::with_config(capture).catch_up();

        let config = direct.project.folder.read("cdc.toml");
        let sink = &config[config.find("[[sinks]]").unwrap()..];
        let config =
            format!("name = '{name}'\nsource = {{ url = '{kafka}', topics = '{name}.t' }}\n{sink}");
        let consumer = Project::with_config(&config);
        consumer.stops_with(&format!("belongs to the pipeline {name} from MySQL"));
        assert_eq!(store.ids(&name).await, ["1", "2"]);
        consumer.folder.write("cdc.toml", config + "\nadopt = true");
        consumer.catch_up();
        assert_eq!(store.ids(&name).await, ["2", "3"]);
        direct.stops_with("belongs to a pipeline from Kafka");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_kept_after_its_drop_is_still_its_owners() {
    let mut first = Store::ClickHouse.mirror(MySql::shared(), "kept", TABLE).await;
    Store::ClickHouse.configure(&first, "", "keep_dropped = true");
    first.catch_up();
    first.each(&["DROP TABLE t"]).await;
    first.catch_up();
    first.each(&[OTHER_TABLE]).await;
    let config = first.project.folder.read("cdc.toml").replacen(&first.name, "other", 1);
    Project::with_config(config).stops_with("belongs to the pipeline kept");
    assert_eq!(Store::ClickHouse.ids(&first.name).await, ["1", "2"]);
}

/// The table is laid out as Altinity's connector does it.
#[tokio::test(flavor = "multi_thread")]
async fn an_adopted_table_ends_equal_whatever_versions_it_had() {
    for (name, keys) in [("adopted", ""), ("adopted_unread", "snapshot = 'never'")] {
        let mut source = Store::ClickHouse.mirror(MySql::shared(), name, TABLE).await;
        for sql in [
            "CREATE DATABASE $db",
            "CREATE TABLE $db.t (id Int32, n Nullable(Int32), _version UInt64, is_deleted UInt8) \
             ENGINE = ReplacingMergeTree(_version, is_deleted) PRIMARY KEY id ORDER BY id",
            "INSERT INTO $db.t VALUES (1, 9, 18000000000000000000, 0), (2, 9, 5, 1), (8, 9, 5, 0), \
             (9, 9, 18000000000000000000, 0)",
        ] {
            source.query(sql).await;
        }
        Store::ClickHouse.configure(&source, keys, "adopt = true");
        source.catch_up();
        source.each(&["INSERT INTO t VALUES (3, 3)"]).await;
        source.check().await;
        source.follows(&["UPDATE t SET n = 5"]).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_adopted_table_keeps_its_types_and_partitions() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY, at datetime NOT NULL, day date, span time, y year, data blob);
        INSERT INTO t VALUES (1, '2020-01-01 10:00', '0000-00-00', '01:02:03', 2020, 'ab')";
    let source = Store::ClickHouse.mirror(MySql::shared(), "adopted_types", setup).await;
    for sql in [
        "CREATE DATABASE $db",
        "CREATE TABLE $db.t (id Int32, at DateTime64(0), day Nullable(Date32), span Nullable(String), \
         y Nullable(Int32), data Nullable(String), _version UInt64, is_deleted UInt8) \
         ENGINE = ReplacingMergeTree(_version, is_deleted) PARTITION BY toYear(at) ORDER BY id",
        "INSERT INTO $db.t VALUES (1, '2019-01-01', '1900-01-01', '', 1, '6162', 5, 0)",
    ] {
        source.query(sql).await;
    }
    Store::ClickHouse.configure(&source, "", "adopt = true");
    assert!(source.project.findings().iter().all(|it| !it.is_error()));
    assert!(!source.catch_up().contains("rebuilt"));
    source.assert_verified();
    assert_eq!(
        source.query("SELECT at, day, _cdc_unfit_day, span, y, data FROM $db.t FINAL").await,
        ["2020-01-01 10:00:00\t\\N\t0000-00-00\t01:02:03\t2020\tab"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_check_names_a_mistyped_match_and_two_tables_with_one_mirror() {
    for (store, setting) in [(Store::ClickHouse, "name"), (Store::Search, "index")] {
        let setup = format!("{TABLE}; CREATE TABLE u LIKE t");
        let source = store.mirror(MySql::shared(), "aimed", &setup).await;
        let overrides =
            |pattern| format!("[[sinks.tables]]\nmatch = '{pattern}'\n{setting} = 'all'\n");
        store.configure(&source, "", &(overrides("$db.*") + &overrides("$db.tt")));
        let mut findings = source.project.findings();
        findings.retain(|it| it.problem().starts_with("sink "));
        let (name, kind) =
            (&source.name, if setting == "name" { "clickhouse" } else { "elasticsearch" });
        let expected = [
            &*format!("warning: sink {kind}: the overrides for {name}.tt match none of its tables"),
            &*format!("error: sink {kind}: {name}.t and {name}.u would both go to "),
        ];
        assert_found(&findings, &expected);
    }
}
