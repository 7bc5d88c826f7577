//! Transforms, reloads, RabbitMQ and the spool.

mod config;
mod library;
mod outage;
mod rabbitmq;
mod reload;
mod rules;
mod transforms;

use cdc_testkit::{Delivery, Server};
use serde_json::Value;

use crate::{clickhouse::mirror::Mirror, project::text};

const SKU: &str =
    "CREATE TABLE sku (id int PRIMARY KEY, name text, stock int, price decimal(12,2))";

/// A database with these tables, each of which logs whole old rows.
async fn shop(server: &impl Server, name: &str, tables: &str) -> Mirror {
    let mut shop = Mirror::of(server, name, tables).await;
    let listing =
        "SELECT table_name FROM information_schema.tables WHERE table_schema = current_schema";
    for table in shop.session.texts(shop.either("SELECT 1 FROM DUAL WHERE false", listing)).await {
        shop.each(&[&format!("ALTER TABLE \"{table}\" REPLICA IDENTITY FULL")]).await;
    }
    shop
}

/// `rest` continues the source's section, and `$db` in it is the database.
fn configure(shop: &Mirror, rest: &str) {
    let config = format!("name = '$db'\n[source]\nurl = '{}'\n{rest}", shop.source_url);
    shop.project.folder.write("cdc.toml", config.replace("$db", &shop.name));
}

/// Edits the config of a running pipeline, and returns what the log says of that.
async fn edit(shop: &Mirror, rest: &str) -> String {
    let start = shop.project.folder.read("log").len();
    configure(shop, rest);
    let news = || shop.project.folder.read("log").split_off(start);
    cdc_testkit::eventually("the edit is answered", async || {
        assert!(!format!("\n{}", news()).contains("\nerror: "), "{}", news());
        ["reloaded", "the old settings stay"].iter().any(|it| news().contains(it))
    })
    .await;
    news()
}

async fn reload(shop: &Mirror, rest: &str) {
    let log = edit(shop, rest).await;
    assert!(log.contains("reloaded"), "{log}");
}

fn status(shop: &Mirror) -> String {
    cdc_testkit::run(&mut shop.project.command("status"))
}

fn json(message: &Delivery) -> Value {
    text(&message.data).parse().unwrap()
}

fn id(message: &Delivery) -> String {
    message.properties.message_id().as_ref().unwrap().to_string()
}

/// As in `update {"id":1}`, or `schema ["id"]`.
fn brief(message: &Value) -> String {
    let op = message["op"].as_str().unwrap();
    match op {
        "schema" => {
            let columns = message["after"]["columns"].as_array().into_iter().flatten();
            format!("{op} {}", Value::from_iter(columns.map(|it| it["name"].clone())))
        }
        "delete" => format!("{op} {}", message["before"]),
        _ if message["after"].is_object() => format!("{op} {}", message["after"]),
        _ => op.into(),
    }
}
