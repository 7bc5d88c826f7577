//! What sinks say about themselves. None of them is opened.

use std::{collections::HashSet, time::Duration};

use cdc_core::{Result, Sink};
use cdc_sinks::*;

fn describe(sink: impl Sink) -> (&'static str, String) {
    (sink.kind().unwrap(), sink.destination().unwrap())
}

#[test]
fn sinks_that_write_to_different_places_have_different_destinations() -> Result<()> {
    let clickhouse = |path| ClickHouseSink::new(&format!("http://u:hunter2@127.0.0.1:8123{path}"));
    let elasticsearch = || ElasticsearchSink::new("http://u:hunter2@127.0.0.1:9200");
    let kafka = || KafkaSink::new("kafka://127.0.0.1:9092?sasl.password=hunter2");
    let rabbitmq = |path| RabbitMqSink::new(&format!("amqp://u:hunter2@127.0.0.1{path}"));
    let s3 = |rest| FilesSink::new(&format!("s3://bucket/{rest}&secret_access_key=hunter2"));
    let sinks = [
        describe(clickhouse("")?),
        describe(clickhouse("/other")?),
        describe(clickhouse("")?.table(ClickHouseTable::matching("a.*")?.name("{table}_2")?)),
        describe(elasticsearch()?),
        describe(elasticsearch()?.table(ElasticsearchTable::matching("a.b")?.index("c")?)),
        describe(FilesSink::new("a")?),
        describe(FilesSink::new("hdfs://u@127.0.0.1:8020/a")?),
        describe(s3("a?endpoint=http://127.0.0.1:1")?),
        describe(s3("a?endpoint=http://127.0.0.1:2")?),
        describe(s3("b?endpoint=http://127.0.0.1:2")?),
        describe(JsonlSink::new("a.jsonl")),
        describe(kafka()?),
        describe(kafka()?.topic("all")?),
        describe(kafka()?.label_topic("low", "alerts")?),
        describe(kafka()?.dynamic_topic("audit:a.b")?),
        describe(rabbitmq("")?),
        describe(rabbitmq("/other")?),
        describe(rabbitmq("")?.route(RabbitMqRoute::queue("a")?)),
        describe(rabbitmq("")?.route(RabbitMqRoute::exchange("a", "")?)),
        describe(StdoutSink::new()),
    ];
    let (mut kinds, destinations): (Vec<_>, HashSet<_>) = sinks.iter().cloned().unzip();
    kinds.dedup();
    assert_eq!(kinds.join(" "), "clickhouse elasticsearch files jsonl kafka rabbitmq stdout");
    assert_eq!(destinations.len(), sinks.len(), "{sinks:#?}");
    assert!(!format!("{sinks:?}").contains("hunter2"), "{sinks:#?}");
    Ok(())
}

#[test]
fn accounts_and_tuning_are_no_part_of_a_destination() -> Result<()> {
    let tuned = ClickHouseSink::new("http://u:p@127.0.0.1:8123/db?max_threads=1")?
        .table(ClickHouseTable::matching("a.b")?.order_by(["c"]));
    assert_eq!(describe(tuned), describe(ClickHouseSink::new("http://127.0.0.1:8123/db")?));
    let tuned = ElasticsearchSink::new("http://u:p@127.0.0.1:9200/")?.concurrency(1)?;
    assert_eq!(describe(tuned), describe(ElasticsearchSink::new("http://127.0.0.1:9200")?));
    let tuned = FilesSink::new("a/")?.file_age(Duration::ZERO);
    assert_eq!(describe(tuned), describe(FilesSink::new("a")?));
    let tuned = KafkaSink::new("kafka://127.0.0.1:9092?linger.ms=1")?.partitions(3);
    assert_eq!(describe(tuned), describe(KafkaSink::new("kafka://127.0.0.1:9092")?));
    let tuned = RabbitMqSink::new("amqp://u:p@127.0.0.1:5672/?heartbeat=1")?;
    assert_eq!(describe(tuned), describe(RabbitMqSink::new("amqp://127.0.0.1")?));
    Ok(())
}
