//! What the servers hold, as statements and messages by which to make it again.

use std::path::Path;

use cdc_testkit::{ClickHouse, Kafka, Message, Mirror, OpenSearch, text};
use serde_json::{Value, json};

use super::{DATABASE, Setting};

const FILE: &str = "servers.json";
const TABLES: [&str; 3] = ["cdc_checkpoints", "cdc_checkpoint_schemas", "cdc_checkpoint_requests"];
const TOPICS: [&str; 3] =
    ["cdc-checkpoints-sample_kafka", "sample_mysql.t", "cdc-checkpoints-group.sample_consumer"];

pub(super) async fn dump(setting: &mut Setting, sample: &Path) {
    let [mysql, postgres] = &mut setting.keepers;
    let message = |it: Message| json!({"key": it.key, "value": it.value, "headers": it.headers});
    let topics = TOPICS
        .map(|name| (name, Kafka::shared().read(name).into_iter().map(message).collect::<Value>()));
    let (search, index) = (OpenSearch::shared(), format!("{DATABASE}.t"));
    let hits =
        search.ask(&format!("POST /{index}/_search"), json!({"size": 100, "version": true})).await;
    let all = json!({
        "mysql": dump_store(mysql).await,
        "postgres": dump_store(postgres).await,
        "clickhouse": dump_clickhouse().await,
        "kafka": Value::from_iter(topics),
        "mappings": search.ask(&format!("GET /{index}/_mapping"), Value::Null).await[&index]["mappings"],
        "documents": hits["hits"]["hits"],
    });
    std::fs::write(sample.join(FILE), format!("{all:#}\n")).unwrap();
}

async fn dump_store(keeper: &mut Mirror) -> Vec<String> {
    let is_mysql = keeper.dialect == cdc_testkit::Dialect::MySql;
    let mut statements = Vec::from_iter((!is_mysql).then(|| "CREATE SCHEMA cdc".to_string()));
    for name in TABLES {
        let (schema, table) = (
            keeper.either(&keeper.name, "cdc").to_string(),
            format!("{}{name}", keeper.either("", "cdc.")),
        );
        let columns = format!(
            "FROM information_schema.columns WHERE table_schema = '{schema}' AND table_name = '{name}' ORDER BY ordinal_position"
        );
        statements.push(match is_mysql {
            true => text(keeper.session.rows(&format!("SHOW CREATE TABLE {table}")).await[0][1].as_ref().unwrap()).into(),
            false => {
                let defined = keeper.session.texts(&format!("SELECT column_name || ' ' || data_type {columns}")).await;
                let key = format!("SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid = '{table}'::regclass AND contype = 'p'");
                format!("CREATE TABLE {table} ({}, {})", defined.join(", "), keeper.session.text(&key).await)
            }
        });
        let quote = keeper.either("quote", "quote_nullable");
        let names = keeper.session.texts(&format!("SELECT column_name {columns}")).await;
        let quoted: Vec<_> = names.iter().map(|name| format!("{quote}({name})")).collect();
        let rows = keeper
            .session
            .texts(&format!("SELECT concat_ws(', ', {}) FROM {table}", quoted.join(", ")))
            .await;
        statements.extend(rows.iter().map(|row| format!("INSERT INTO {table} VALUES ({row})")));
    }
    statements
}

async fn dump_clickhouse() -> Vec<String> {
    let (clickhouse, mut statements) = (ClickHouse::shared(), Vec::new());
    for database in [DATABASE, "sample_offsets"] {
        statements.push(format!("CREATE DATABASE {database}"));
        let tables = format!("FROM system.tables WHERE database = '{database}' FORMAT TSVRaw");
        statements.extend(clickhouse.lines(&format!("SELECT create_table_query {tables}")).await);
        for table in clickhouse.lines(&format!("SELECT database || '.' || name {tables}")).await {
            let rows =
                clickhouse.lines(&format!("SELECT * FROM {table} FINAL FORMAT Values")).await;
            statements.extend(rows.iter().map(|rows| format!("INSERT INTO {table} VALUES {rows}")));
        }
    }
    statements
}

pub(super) async fn restore(setting: &mut Setting, sample: &Path) {
    let all: Value = std::fs::read_to_string(sample.join(FILE)).unwrap().parse().unwrap();
    let statements =
        |name: &str| all[name].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
    for (keeper, name) in setting.keepers.iter_mut().zip(["mysql", "postgres"]) {
        keeper.session.each(&Vec::from_iter(statements(name))).await;
    }
    for statement in statements("clickhouse") {
        ClickHouse::shared().lines(statement).await;
    }
    for topic in all["kafka"].as_object().unwrap().keys() {
        let message = |it: &Value| Message {
            partition: 0,
            key: it["key"].as_str().map(Into::into),
            value: it["value"].as_str().map(Into::into),
            headers: serde_json::from_value(it["headers"].clone()).unwrap(),
            timestamp: None,
        };
        Kafka::shared().create(topic, 1, &[]).await;
        Kafka::shared().send(
            topic,
            &Vec::from_iter(all["kafka"][topic].as_array().unwrap().iter().map(message)),
        );
    }

    // The mark is tied to the index's own id, which a restored one cannot have.
    let (search, index, mut mappings) =
        (OpenSearch::shared(), format!("{DATABASE}.t"), all["mappings"].clone());
    search.ask(&format!("PUT /{index}"), Value::Null).await;
    mappings["_meta"]["cdc"]["uuid"] = search.ask(&format!("GET /{index}"), Value::Null).await
        [&index]["settings"]["index"]["uuid"]
        .take();
    search.ask(&format!("PUT /{index}/_mapping"), mappings).await;
    for hit in all["documents"].as_array().unwrap() {
        let request = format!(
            "PUT /{index}/_doc/{}?version_type=external&version={}",
            hit["_id"].as_str().unwrap(),
            hit["_version"]
        );
        search.ask(&request, hit["_source"].clone()).await;
    }
}

/// Makes room for the next sample.
pub(super) async fn clear() {
    for database in [DATABASE, "sample_offsets"] {
        ClickHouse::shared().lines(&format!("DROP DATABASE {database} SYNC")).await;
    }
    for topic in TOPICS.into_iter().filter(|it| Kafka::shared().topics(it).contains_key(*it)) {
        Kafka::shared().delete(topic).await;
    }
    OpenSearch::shared().ask(&format!("DELETE /{DATABASE}.t"), Value::Null).await;
}
