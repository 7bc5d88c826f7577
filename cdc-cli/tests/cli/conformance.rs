//! The built-in sinks and stores pass the suite for outside ones, and sinks with flaws do not.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use cdc_conformance::{Contents, Destination, exactly_once_sink, offset_store, sink};
use cdc_core::{
    Batch, Checkpoint, Event, FileOffsetStore, Flushed, Lease, MemoryOffsetStore, OffsetStore, Op,
    Opened, Result, Sink, SinkContext, StoreContext, async_trait,
};
use cdc_mysql::MySqlOffsetStore;
use cdc_postgres::PostgresOffsetStore;
use cdc_sinks::{
    ClickHouseOffsetStore, ClickHouseSink, ElasticsearchSink, FileFormat, FilesSink, JsonlSink,
    KafkaSink, RabbitMqRoute, RabbitMqSink, Spool,
};
use cdc_testkit::{ClickHouse, Kafka, MySql, OpenSearch, Postgres, RabbitMq, Scratch, Server};
use futures::future::BoxFuture;
use serde_json::Value;

struct At<S> {
    sink: Box<dyn Fn() -> Result<S> + Sync>,
    contents: Box<dyn Fn() -> BoxFuture<'static, Contents> + Sync>,
}

fn at<S, F: Future<Output = Contents> + Send + 'static>(
    sink: impl Fn() -> Result<S> + Sync + 'static,
    contents: impl Fn() -> F + Sync + 'static,
) -> At<S> {
    At { sink: Box::new(sink), contents: Box::new(move || Box::pin(contents())) }
}

#[async_trait]
impl<S: Sink> Destination for At<S> {
    type Sink = S;

    fn sink(&self) -> Result<S> {
        (self.sink)()
    }

    async fn contents(&self) -> Result<Contents> {
        Ok((self.contents)().await)
    }
}

fn native(messages: impl IntoIterator<Item = Value>) -> Contents {
    let rows = messages
        .into_iter()
        .filter(|it| ["insert", "update", "delete"].iter().any(|op| it["op"] == *op));
    Contents::Changes(
        rows.map(|it| {
            (it["key"]["id"].as_i64().unwrap(), it["after"]["note"].as_str().map(Into::into))
        })
        .collect(),
    )
}

pub(crate) fn lines(path: &Path) -> Vec<Value> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| lines(&entry.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path)
            .unwrap_or_default()
            .lines()
            .map(|it| it.parse().unwrap())
            .collect(),
    }
}

fn copy(rows: impl IntoIterator<Item = Value>) -> Contents {
    Contents::Rows(
        rows.into_iter()
            .map(|it| (it["id"].as_i64().unwrap(), it["note"].as_str().unwrap().into()))
            .collect(),
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn jsonl_and_the_spool_do() {
    let scratch = Scratch::new();
    let read = |path: PathBuf| move || std::future::ready(native(lines(&path)));
    let (plain, spooled, spool) =
        (scratch.join("plain"), scratch.join("spooled"), scratch.join("spool"));
    let (read_plain, read_spooled) = (read(plain.clone()), read(spooled.clone()));
    sink("conform", &at(move || Ok(JsonlSink::new(&plain)), read_plain)).await.unwrap();
    sink("conform", &at(move || Ok(Spool::new(&spool, JsonlSink::new(&spooled))), read_spooled))
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn clickhouse_does() {
    let rows = async || {
        let sql = "SELECT id, note FROM conform.items FINAL SETTINGS output_format_json_quote_64bit_integers = 0 FORMAT JSONEachRow";
        copy(ClickHouse::shared().lines(sql).await.iter().map(|line| line.parse().unwrap()))
    };
    sink("conform", &at(|| ClickHouseSink::new(ClickHouse::shared().url()), rows)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn elasticsearch_does() {
    let rows =
        async || copy(OpenSearch::shared().documents("conform.items").await.unwrap().into_values());
    sink("conform", &at(|| ElasticsearchSink::new(&OpenSearch::shared().url()), rows))
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn kafka_does_in_both_modes() {
    let topic = |name: &'static str| {
        let read = move || {
            let messages = Kafka::shared().read(&format!("{name}.items"));
            std::future::ready(native(
                messages.iter().filter(|it| it.value.is_some()).map(|it| it.json()),
            ))
        };
        at(|| KafkaSink::new(&Kafka::shared().url()), read)
    };
    sink("conform", &topic("conform")).await.unwrap();
    exactly_once_sink("conform_once", &topic("conform_once")).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn rabbitmq_does() {
    let taken = Arc::new(Mutex::new(Vec::new()));
    let read = move || {
        let taken = taken.clone();
        async move {
            let new = RabbitMq::shared().drain("conform").await;
            let mut taken = taken.lock().unwrap();
            taken.extend(
                new.into_iter().map(|it| serde_json::from_slice::<Value>(&it.data).unwrap()),
            );
            native(taken.clone())
        }
    };
    let make = || {
        Ok(RabbitMqSink::new(&RabbitMq::shared().url())?.route(RabbitMqRoute::queue("conform")?))
    };
    sink("conform", &at(make, read)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn files_do_in_both_modes() {
    let scratch = Scratch::new();
    let folder = |name| {
        let (root, table) = (scratch.join(name), scratch.join(name).join("conform/items"));
        let read = move || {
            let mut records = lines(&table);
            records
                .retain(|it| ["insert", "update", "delete"].iter().any(|op| it["_cdc_op"] == *op));
            records.sort_by_key(|it| it["_cdc_version"].to_string());
            let note = |it: &Value| {
                it["note"].as_str().filter(|_| it["_cdc_op"] != "delete").map(Into::into)
            };
            std::future::ready(Contents::Changes(
                records.iter().map(|it| (it["id"].as_i64().unwrap(), note(it))).collect(),
            ))
        };
        at(
            move || Ok(FilesSink::new(root.to_str().unwrap())?.format(FileFormat::json_lines())),
            read,
        )
    };
    sink("conform", &folder("plain")).await.unwrap();
    exactly_once_sink("conform", &folder("exact")).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn every_store_does() {
    let (scratch, lease) = (Scratch::new(), Duration::from_secs(2));
    MySql::shared().database("conform").await;
    Postgres::shared().database("conform").await;
    offset_store(|_| Ok(FileOffsetStore::new(scratch.join("state")))).await.unwrap();
    offset_store(|_| {
        MySqlOffsetStore::new(&MySql::shared().url_of("conform"))?.takeover_after(lease)
    })
    .await
    .unwrap();
    offset_store(|_| {
        PostgresOffsetStore::new(&Postgres::shared().url_of("conform"))?.takeover_after(lease)
    })
    .await
    .unwrap();
    let url = format!("{}/conform_offsets", ClickHouse::shared().url());
    offset_store(|_| ClickHouseOffsetStore::new(&url)?.takeover_after(lease)).await.unwrap();
    offset_store(|_| Ok(KafkaSink::new(&Kafka::shared().url())?.offset_store().unwrap()))
        .await
        .unwrap();
    let folder = |name: &str| FilesSink::new(scratch.join(&hex::encode(name)).to_str().unwrap());
    offset_store(|name| Ok(folder(name)?.offset_store().unwrap())).await.unwrap();
}

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    FlushesAtClose,
    CommitsEarly,
    IgnoresSweeps,
    LetsAnyoneOwn,
}

type Changes = Vec<(i64, Option<String>)>;

#[derive(Clone)]
struct Flawed {
    flaw: Flaw,
    buffer: Changes,
    written: Arc<Mutex<Changes>>,
    saved: Arc<Mutex<Option<Checkpoint>>>,
    rest: MemoryOffsetStore,
}

impl Flawed {
    fn new(flaw: Flaw) -> Self {
        let (buffer, written, saved, rest) = Default::default();
        Self { flaw, buffer, written, saved, rest }
    }

    fn write_if(&mut self, is_time: bool) {
        self.written
            .lock()
            .unwrap()
            .extend(self.buffer.drain(..if is_time { self.buffer.len() } else { 0 }));
    }

    fn destination(self) -> At<Self> {
        let Self { flaw, written, .. } = self.clone();
        at(
            move || Ok(self.clone()),
            move || {
                let changes = written.lock().unwrap().clone();
                let latest = std::collections::BTreeMap::from_iter(changes.clone());
                let rows = latest.into_iter().filter_map(|(id, note)| Some((id, note?))).collect();
                std::future::ready(if flaw == Flaw::IgnoresSweeps {
                    Contents::Rows(rows)
                } else {
                    Contents::Changes(changes)
                })
            },
        )
    }
}

#[async_trait]
impl Sink for Flawed {
    async fn open(&mut self, _: &SinkContext) -> Result<Opened> {
        self.buffer.clear();
        Ok(Opened::default())
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        for event in batch.events() {
            let Event::Change(change) = event else { continue };
            let (id, note) = (
                change.key().deserialize::<Value>()?["id"].as_i64().unwrap(),
                change.after_as::<Value>()?,
            );
            self.buffer.extend(
                (change.op() != Op::Read)
                    .then(|| (id, note.map(|it| it["note"].as_str().unwrap().into()))),
            );
        }
        self.write_if(self.flaw == Flaw::CommitsEarly);
        Ok(())
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        self.write_if(self.flaw != Flaw::FlushesAtClose);
        self.save(at).await.map(|()| Flushed::done())
    }

    async fn close(&mut self) -> Result<()> {
        self.write_if(self.flaw == Flaw::FlushesAtClose);
        Ok(())
    }

    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        Some(Arc::new(self.clone()))
    }
}

#[async_trait]
impl OffsetStore for Flawed {
    async fn acquire(&self, _: &StoreContext) -> Result<Box<dyn Lease>> {
        Ok(Box::new(self.clone()))
    }

    async fn peek(&self, _: &StoreContext) -> Result<Option<Checkpoint>> {
        Ok(self.saved.lock().unwrap().clone())
    }

    async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.rest.add_request(cx, request).await
    }

    async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
        self.rest.requests(cx).await
    }

    async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        self.rest.remove_request(cx, request).await
    }

    async fn save_report(&self, cx: &StoreContext, report: &str) -> Result<()> {
        self.rest.save_report(cx, report).await
    }

    async fn report(&self, cx: &StoreContext) -> Result<Option<String>> {
        self.rest.report(cx).await
    }
}

#[async_trait]
impl Lease for Flawed {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        Ok(self.saved.lock().unwrap().clone())
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        *self.saved.lock().unwrap() = Some(checkpoint.clone());
        Ok(())
    }

    async fn clear(&mut self) -> Result<()> {
        *self.saved.lock().unwrap() = None;
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_suite_finds_flaws() {
    let of = |flaw| Flawed::new(flaw).destination();
    let (shared, own) =
        (Flawed::new(Flaw::LetsAnyoneOwn), Mutex::new(std::collections::HashMap::new()));
    let by_name = |name: &str| {
        Ok(own
            .lock()
            .unwrap()
            .entry(name.to_string())
            .or_insert_with(|| Flawed::new(Flaw::LetsAnyoneOwn))
            .clone())
    };
    for (outcome, expected) in [
        (
            sink("flawed", &of(Flaw::FlushesAtClose)).await,
            "a crash just after a checkpoint: it breaks",
        ),
        (
            exactly_once_sink("flawed", &of(Flaw::CommitsEarly)).await,
            "an error inside a transaction: it breaks",
        ),
        (sink("flawed", &of(Flaw::IgnoresSweeps)).await, "a second snapshot: it breaks"),
        (offset_store(|_| Ok(shared.clone())).await, "it breaks this rule: each name has its own"),
        (offset_store(by_name).await, "a second process: it breaks"),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.starts_with(expected), "{expected}: {error}");
    }
}
