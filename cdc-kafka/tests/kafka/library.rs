//! What only a program can do: formats of its own, and a sink that it holds back.

use std::sync::{Arc, Mutex};

use cdc_core::*;
use cdc_formats::{Canal, Decoder, Encoder, Messages, Received};
use cdc_kafka::KafkaSource;
use cdc_sinks::KafkaSink;
use cdc_testkit::{Kafka, Message, eventually, soon};
use tokio::sync::watch;

use super::source::insert;

fn source(topic: &str) -> KafkaSource {
    KafkaSource::new(&Kafka::shared().url()).unwrap().topics([topic]).unwrap().format(Canal::new())
}

/// A row is its id, in decimal.
struct Digits;

impl Encoder for Digits {
    fn encode(&mut self, event: Event<'_>, out: &mut Messages) -> Result<()> {
        let Event::Change(change) = event else { return Ok(()) };
        let Some(Value::Int(id)) = change.key().get("id") else {
            return Err(Error::fatal("no id"));
        };
        let digits = |out: &mut Vec<u8>| {
            std::io::Write::write_all(out, id.to_string().as_bytes()).map_err(Error::fatal)
        };
        out.push(digits)?.header("twin", digits).map(drop)
    }
}

impl Decoder for Digits {
    fn decode(&mut self, message: &Received<'_>, out: &mut BatchBuilder) -> Result<()> {
        assert_eq!(message.value(), message.header("twin"));
        let id = String::from_utf8_lossy(message.value().unwrap()).parse().map_err(Error::fatal)?;
        message.begin(out, DateTime::from_unix_micros(0), [])?;
        out.change(message.schema_of("own.t")?, Op::Insert, message.place(0)?, |row| {
            row.push(Value::Int(id));
            Ok(())
        })
    }
}

/// It notes each id as it is written, and makes nothing durable while it is held.
#[derive(Clone)]
struct Noting {
    ids: Arc<Mutex<Vec<i64>>>,
    is_held: watch::Sender<bool>,
}

impl Noting {
    fn new(is_held: bool) -> Self {
        Self { ids: Arc::default(), is_held: watch::Sender::new(is_held) }
    }

    fn ids(&self) -> Vec<i64> {
        self.ids.lock().unwrap().clone()
    }
}

#[async_trait]
impl Sink for Noting {
    async fn open(&mut self, _cx: &SinkContext) -> Result<Opened> {
        Ok(Opened::default().flush_after_rows(1))
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        for change in batch.changes() {
            let Some(Value::Int(id)) = change.key().get("id") else { panic!("{change:?}") };
            self.ids.lock().unwrap().push(id);
        }
        Ok(())
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        let mut is_held = self.is_held.subscribe();
        Ok(Flushed::later(async move {
            is_held.wait_for(|is_held| !is_held).await.map(drop).map_err(Error::fatal)
        }))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_format_can_be_the_users_own() {
    let kafka = Kafka::shared();
    kafka.create("own.in", 1, &[]).await;
    kafka.send("own.in", &[insert(4), insert(2)]);
    let sink = KafkaSink::new(&kafka.url()).unwrap().format(Digits).topic("own.out").unwrap();
    soon(
        Pipeline::builder("own1")
            .source(source("own.in"))
            .sink(sink)
            .until_caught_up()
            .spawn()
            .join(),
    )
    .await
    .unwrap();
    let values: Vec<_> = kafka.read("own.out").into_iter().flat_map(|it| it.value).collect();
    assert_eq!(values, ["4", "2"]);

    let table =
        TableSchema::new("own", "t", vec![Column::new("id", DataType::Int(32), "int")], vec![0]);
    let (source, sink) =
        (source("own.out").format(Digits).schema(table.unwrap()), Noting::new(false));
    soon(
        Pipeline::builder("own2")
            .source(source)
            .sink(sink.clone())
            .until_caught_up()
            .spawn()
            .join(),
    )
    .await
    .unwrap();
    assert_eq!(sink.ids(), [4, 2]);
}

async fn hands_over(topic: &str, protocol: (&str, &str)) {
    let kafka = Kafka::shared();
    kafka.create(topic, 2, &[]).await;
    let send = |ids: std::ops::Range<u32>| {
        let messages = ids.map(|id| Message { partition: id as i32 % 2, ..insert(id) });
        kafka.send(topic, &messages.collect::<Vec<_>>());
    };
    let member = |sink: &Noting| {
        let source = source(topic).property(protocol.0, protocol.1).unwrap();
        Pipeline::builder(topic).source(source).sink(sink.clone()).spawn()
    };
    send(0..10);
    let (slow, quick) = (Noting::new(true), Noting::new(false));
    let first = member(&slow);
    eventually("it has read all", async || slow.ids().len() == 10).await;
    let second = member(&quick);
    eventually("the group rebalances", async || kafka.members(topic) == 2).await;
    // Long enough for a member that did not wait to have given its partition up.
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    assert_eq!((kafka.committed(topic, topic), quick.ids().len()), (0, 0));

    slow.is_held.send_replace(false);
    let mut next = 10;
    eventually("both read", async || {
        send(next..next + 2);
        next += 2;
        !quick.ids().is_empty()
    })
    .await;
    eventually("all is committed", async || kafka.committed(topic, topic) == i64::from(next)).await;
    first.shutdown().await.unwrap();
    second.shutdown().await.unwrap();
    let mut ids = [slow.ids(), quick.ids()].concat();
    ids.sort();
    assert_eq!(ids, (0..next.into()).collect::<Vec<_>>());
}

#[tokio::test(flavor = "multi_thread")]
async fn offsets_wait_for_the_sinks_also_on_a_rebalance() {
    hands_over("eager", ("group.protocol", "classic")).await;
    hands_over("cooperative", ("partition.assignment.strategy", "cooperative-sticky")).await;
}
