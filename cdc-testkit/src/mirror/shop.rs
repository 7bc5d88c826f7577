//! A database that logs whole old rows, and short forms of its messages.

use serde_json::Value;

use crate::{Delivery, Mirror, Server, text};

pub const SKU: &str =
    "CREATE TABLE sku (id int PRIMARY KEY, name text, stock int, price decimal(12,2))";

/// A database with these tables, each of which logs whole old rows.
pub async fn shop(server: &impl Server, name: &str, tables: &str) -> Mirror {
    let mut shop = Mirror::of(server, name, tables).await;
    let listing =
        "SELECT table_name FROM information_schema.tables WHERE table_schema = current_schema";
    for table in shop.session.texts(shop.either("SELECT 1 FROM DUAL WHERE false", listing)).await {
        shop.each(&[&format!("ALTER TABLE \"{table}\" REPLICA IDENTITY FULL")]).await;
    }
    shop
}

/// `rest` continues the source's section, and `$db` in it is the database.
pub fn configure(shop: &Mirror, rest: &str) {
    let config = format!("name = '$db'\n[source]\nurl = '{}'\n{rest}", shop.source_url);
    shop.project.folder.write("cdc.toml", config.replace("$db", &shop.name));
}

pub fn json(message: &Delivery) -> Value {
    text(&message.data).parse().unwrap()
}

pub fn id(message: &Delivery) -> String {
    message.properties.message_id().as_ref().unwrap().to_string()
}

/// As in `update {"id":1}`, or `schema ["id"]`.
pub fn brief(message: &Value) -> String {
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
