//! Pipelines to and from Kafka.

use crate::{JSONL, Kafka, Mirror, MySql, Project, Server};

/// A database, and a pipeline from it to Kafka that has not run. `rest` continues the sink's
/// section, and `$db` in it is the database.
pub async fn capture(
    server: &impl Server,
    name: &str,
    setup: &str,
    kafka: &str,
    rest: &str,
) -> Mirror {
    let source = Mirror::of(server, name, setup).await;
    configure(&source, kafka, rest);
    source
}

pub fn configure(source: &Mirror, kafka: &str, rest: &str) {
    let config = format!(
        "name = '$db'\n[source]\nurl = '{}'\ntables = ['$db.*']\n\
         [[sinks]]\ntype = 'kafka'\nurl = '{kafka}'\n{rest}",
        source.source_url
    );
    source.project.folder.write("cdc.toml", config.replace("$db", &source.name));
}

/// The same on the shared servers, once it has run and its tables have been made.
pub async fn following(name: &str, tables: &str, rest: &str) -> Mirror {
    let mut source = capture(MySql::shared(), name, "DO 0", &Kafka::shared().url(), rest).await;
    source.catch_up();
    source.each(&[tables]).await;
    source
}

/// A pipeline from the shared Kafka to a file. `rest` continues the source's section.
pub fn reader(name: &str, rest: &str) -> Project {
    let url = Kafka::shared().url();
    Project::with_config(format!("name = '{name}'\n[source]\nurl = '{url}'\n{rest}\n{JSONL}"))
}

pub fn to_clickhouse(
    name: &str,
    kafka: &str,
    source: &str,
    clickhouse: &str,
    sink: &str,
) -> Project {
    let config = format!(
        "name = '$db'\n[source]\nurl = '{kafka}'\ntopics = ['$db.*']\n{source}\n\
         [[sinks]]\ntype = 'clickhouse'\nurl = '{clickhouse}'\n{sink}"
    );
    Project::with_config(config.replace("$db", name))
}
