//! Pipelines to RabbitMQ.

use lapin::types::FieldTable;

use crate::{
    Mirror, MySql, RabbitMq,
    shop::{configure, id, json, shop},
};

pub const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, body longtext)";

pub fn publish(shop: &Mirror, url: &str, rest: &str) {
    configure(
        shop,
        &format!("snapshot = 'never'\n[[sinks]]\ntype = 'rabbitmq'\nurl = '{url}'\n{rest}"),
    );
}

/// It has run once. `rest` continues the sink's section.
pub async fn publishing(name: &str, tables: &str, rest: &str) -> Mirror {
    let shop = shop(MySql::shared(), name, tables).await;
    publish(&shop, &RabbitMq::shared().url(), rest);
    shop.catch_up();
    shop
}

pub async fn bind(queue: &str, exchange: &str, key: &str) {
    let (broker, (options, arguments)) = (RabbitMq::shared(), Default::default());
    broker.declare(queue, FieldTable::default()).await;
    broker
        .channel()
        .await
        .queue_bind(queue.into(), exchange.into(), key.into(), options, arguments)
        .await
        .unwrap();
}

/// Without repeats.
pub async fn keys(queue: &str) -> Vec<i64> {
    let (mut seen, messages) =
        (std::collections::HashSet::new(), RabbitMq::shared().drain(queue).await);
    messages
        .iter()
        .filter(|it| seen.insert(id(it)))
        .filter_map(|it| json(it)["key"]["id"].as_i64())
        .collect()
}
