//! The suite can fail.

use std::sync::{Arc, Mutex};

use cdc_conformance::{Contents, exactly_once_sink, offset_store, sink};
use cdc_core::{
    Batch, Checkpoint, Event, Flushed, Lease, MemoryOffsetStore, OffsetStore, Op, Opened, Result,
    Sink, SinkContext, StoreContext, async_trait,
};
use serde_json::Value;

use super::{At, at};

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
