//! Debezium's own messages, read into ClickHouse. The same SQL, mirrored straight from the
//! database, is the oracle.

use cdc_testkit::{ClickHouse, Dialect, JSONL, Kafka, Message, MySql, Postgres, Project, Server};
use serde_json::Value;

use super::{MODES, payload, recording};

/// As Kafka Connect sends it.
fn message(recorded: &Value) -> Message {
    let text = |value: &Value| Some(value).filter(|it| !it.is_null()).map(Value::to_string);
    let header = |(name, value): (&String, &Value)| {
        let value = payload(&mut value.clone()).take();
        (name.clone(), value.as_str().map_or_else(|| value.to_string(), String::from))
    };
    let headers = recorded.get("headers").and_then(Value::as_object).into_iter().flatten();
    let (key, value) = (text(&recorded["key"]), text(&recorded["value"]));
    Message { key, value, headers: headers.map(header).collect(), ..Message::default() }
}

fn mirror_sink(database: &str) -> String {
    let url = ClickHouse::shared().url();
    format!("[[sinks]]\ntype = 'clickhouse'\nurl = '{url}/{database}'\nunfit_values = 'null'\n")
}

/// What a user would write, from the columns that the pipeline says a table has.
fn schemas(created: &[Value]) -> String {
    let section = |table: &Value| {
        let column = |it: &Value| format!("{} = {}\n", it["name"], it["data_type"]);
        let columns: String = table["columns"].as_array().unwrap().iter().map(column).collect();
        let (name, key) = (&table["table"], &table["key"]);
        format!(
            "[[source.schemas]]\ntable = {name}\nkey = {key}\n[source.schemas.columns]\n{columns}"
        )
    };
    let latest = created
        .iter()
        .filter(|it| it["op"] == "schema")
        .map(|it| (it["table"].to_string(), &it["after"]));
    latest.collect::<std::collections::BTreeMap<_, _>>().into_values().map(section).collect()
}

/// Each table's rows, without the columns that Debezium alters, which `lost` names as `table.column`
/// or `variant:table.column`.
async fn rows(database: &str, variant: &str, lost: &str) -> Vec<String> {
    let (clickhouse, mut rows) = (ClickHouse::shared(), Vec::new());
    let sql = format!(
        "SELECT table, name, type FROM system.columns WHERE database = '{database}' \
         AND name NOT IN ('_id', '_version', 'is_deleted') ORDER BY table, position"
    );
    for line in clickhouse.lines(&sql).await {
        let [table, column, kind] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let name = format!("{table}.{column}");
        if lost.split(' ').any(|it| it.trim_start_matches(&format!("{variant}:")) == name) {
            continue;
        }
        // A schema does not give a time's digits, or tell one bit from a boolean.
        let value = match kind.trim_start_matches("Nullable(") {
            kind if kind.starts_with("DateTime") => format!("toDateTime64({column}, 6)"),
            kind if kind.starts_with("Time") => format!("toTime64({column}, 6)"),
            kind if kind.starts_with("Bool") => format!("toUInt8({column})"),
            _ => column.into(),
        };
        let order = if ["edge", "no_pk"].contains(&table) { "a" } else { "id" };
        let sql = format!(
            "SELECT toString(tuple({value})) FROM {database}.{table} FINAL ORDER BY {order}"
        );
        rows.push(format!("{name}: {:?}", clickhouse.lines(&sql).await));
    }
    rows
}

/// The recordings are fed up to the point of each stage in turn, which its SQL reaches too.
async fn reads_back<S: Server>(
    server: &S,
    url: &str,
    setup: &str,
    stages: &[(&str, usize)],
    lost: &str,
) {
    let source = if S::DIALECT == Dialect::MySql { "mysql" } else { "postgres" };
    let direct = format!("direct_{source}");
    let config = format!("name = 'direct'\n[source]\nurl = '{url}'\ntables = ['golden.*']\n");
    let oracle = Project::with_config(format!("{config}{JSONL}{}", mirror_sink(&direct)));
    oracle.catch_up();
    let mut session = server.session().await;
    session.execute(setup).await;
    let mut sent = [0; 3];
    for (sql, changes_left) in stages {
        session.execute(sql).await;
        oracle.catch_up();
        for (variant, sent) in ["default", "schemas", "strings"].into_iter().zip(&mut sent) {
            let name = format!("recorded_{source}_{variant}");
            let mut all =
                ["snapshot", "stream"].map(|part| recording(source, variant, part)).concat();
            let changes =
                all.iter_mut().map(|it| payload(&mut it["value"].clone()).get("op").is_some());
            let changes: Vec<_> =
                changes.enumerate().filter(|(_, is_one)| *is_one).map(|(at, _)| at).collect();
            let end = changes.get(changes.len() - changes_left).copied().unwrap_or(all.len());
            if *sent == 0 {
                Kafka::shared().create(&name, 1, &[]).await;
            }
            let messages: Vec<_> =
                all[std::mem::replace(sent, end)..end].iter().map(message).collect();
            Kafka::shared().send(&name, &messages);
            let given = match variant {
                "default" => schemas(&oracle.changes()),
                "strings" => MODES.to_string() + &schemas(&oracle.changes()),
                _ => String::new(),
            };
            Project::with_config(format!(
                "name = '{name}'\n[source]\nurl = '{}'\ntopics = ['{name}']\nformat = 'debezium'\n{given}{}",
                Kafka::shared().url(),
                mirror_sink(&name)
            ))
            .catch_up();
            let (ours, expected) =
                (rows(&name, variant, lost).await, rows(&direct, variant, lost).await);
            let wrong = ours.iter().zip(&expected).filter(|(ours, expected)| ours != expected);
            let wrong: Vec<_> =
                wrong.map(|(ours, expected)| format!("{ours:.300}\n{expected:.300}")).collect();
            assert!(
                wrong.is_empty() && ours.len() == expected.len(),
                "{variant}:\n{}",
                wrong.join("\n")
            );
            assert!(ours.len() > 40);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn from_mysql() {
    let server = MySql::start(&[]);
    let (changes, last) = include_str!("mysql/change.sql").split_once("BEGIN;").unwrap();
    let last = format!("BEGIN;{last}");
    let stages = [(include_str!("mysql/insert.sql"), 7), (changes, 3), (&*last, 0)];
    let lost =
        "all_types.j edge.zd edge.zdt edge.zts default:edge.n schemas:edge.n schemas:all_types.u64";
    reads_back(&server, server.url(), include_str!("mysql/schema.sql"), &stages, lost).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn from_postgres() {
    let server = Postgres::start(Postgres::usual(), &[]);
    let (changes, last) =
        include_str!("postgres/change.sql").split_once("DELETE FROM toast_default;").unwrap();
    let last = format!("DELETE FROM toast_default;{last}");
    let stages = [(include_str!("postgres/insert.sql"), 15), (changes, 5), (&*last, 0)];
    let lost = "all_types.a_2d schemas:all_types.vbit all_types.ttz all_types.iv default:all_types.num schemas:all_types.num \
        default:toast_default.dflt schemas:toast_default.dflt default:toast_full.dflt schemas:toast_full.dflt";
    let url = server.url_of("postgres");
    reads_back(&server, &url, include_str!("postgres/schema.sql"), &stages, lost).await;
}
