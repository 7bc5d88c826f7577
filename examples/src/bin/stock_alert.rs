//! Sends one alert when a product's stock falls below 30, and every other change to a general queue.
//! While RabbitMQ is down, the changes wait on disk.
//!
//! `cargo run --bin stock_alert -- mysql://user:password@127.0.0.1/shop amqp://user:password@127.0.0.1`
//!
//! Type the columns to deliver, as in `id stock price`, to change them while it runs.

use cdc_core::{Error, FileOffsetStore, Pipeline, PipelineBuilder, Result, Transform};
use cdc_mysql::MySqlSource;
use cdc_sinks::{RabbitMqRoute, RabbitMqSink, Spool};
use cdc_transforms::{Columns, Rows, Rule};

fn transforms(columns: &str) -> Result<Vec<Box<dyn Transform>>> {
    Ok(vec![
        Box::new(Columns::keep(columns.split_whitespace())),
        Box::new(Rows::skip_unchanged()),
        Box::new(Rule::when("low", "fell_below('stock', 30)")?),
    ])
}

#[tokio::main]
async fn main() -> Result<()> {
    let [_, mysql, rabbitmq] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err(Error::fatal("usage: stock_alert MYSQL_URL RABBITMQ_URL"));
    };
    let database = mysql.rsplit('/').next().unwrap_or_default();
    let queues = RabbitMqSink::new(rabbitmq)?
        .route(RabbitMqRoute::queue("alerts")?.label("low"))
        .route(RabbitMqRoute::queue("changes")?);
    let builder = Pipeline::builder("stock")
        .source(MySqlSource::new(mysql)?.tables([format!("{database}.sku")]))
        .sink(Spool::new("spool", queues))
        .offsets(FileOffsetStore::new("state"));
    let pipeline =
        transforms("id name stock")?.into_iter().fold(builder, PipelineBuilder::transform).spawn();
    pipeline.ready().await?;
    println!("watching the stock");

    let (reloader, runtime) = (pipeline.reloader(), tokio::runtime::Handle::current());
    std::thread::spawn(move || {
        for columns in std::io::stdin().lines().map_while(std::io::Result::ok) {
            match transforms(&columns).and_then(|it| runtime.block_on(reloader.reload(it))) {
                Ok(()) => println!("now delivering {columns}"),
                Err(error) => println!("the old columns stay: {error}"),
            }
        }
    });
    tokio::select! {
        outcome = pipeline.join() => outcome,
        _ = tokio::signal::ctrl_c() => pipeline.shutdown().await,
    }
}
