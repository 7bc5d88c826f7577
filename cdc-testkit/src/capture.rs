//! Runs a source through a pipeline, for tests of sources.

use std::time::Duration;

use cdc_core::{
    Batch, Cascade, Change, ChangeStream, Error, Event, Finding, MemoryOffsetStore, OffsetStore,
    Op, Pipeline, PipelineBuilder, Result, Row, SchemaChange, SnapshotMode, Source, StoreContext,
    Value,
};

use futures::FutureExt;

use crate::{TableCopy, eventually, soon};

/// A source with a checkpoint, which a test runs whenever it has written something.
pub struct Capture<S> {
    /// It may be replaced between runs.
    pub source: S,
    /// Its snapshots. The default is none.
    pub mode: SnapshotMode,
    /// Its memory budget. A small one makes small chunks.
    pub memory: usize,
    name: String,
    store: MemoryOffsetStore,
}

impl<S: Source + Clone> Capture<S> {
    /// Takes the first checkpoint.
    pub async fn start(source: S) -> Self {
        Self::named("test", source).await
    }

    /// The same, for a source that names things on its server after the pipeline.
    pub async fn named(name: &str, source: S) -> Self {
        let capture = Self { name: name.into(), ..Self::unstarted(source) };
        capture.batches().await;
        capture
    }

    /// Its pipeline, with no sink.
    pub fn builder(&self) -> PipelineBuilder {
        Pipeline::builder(&self.name)
            .source(self.source.clone())
            .offsets(self.store.clone())
            .snapshot_mode(self.mode)
            .memory_budget(self.memory)
    }

    /// One that has no checkpoint yet.
    pub fn unstarted(source: S) -> Self {
        Self {
            source,
            mode: SnapshotMode::Never,
            memory: 16 << 20,
            name: "test".into(),
            store: MemoryOffsetStore::new(),
        }
    }

    /// One that has no checkpoint yet, and takes snapshots in chunks of about 8 kB.
    pub fn with_snapshots(name: &str, source: S) -> Self {
        Self {
            name: name.into(),
            mode: SnapshotMode::Initial,
            memory: 64 << 10,
            ..Self::unstarted(source)
        }
    }

    /// Asks for a snapshot of every table.
    pub async fn request_snapshot(&self) {
        self.builder().request_snapshot(["*"]).await.unwrap();
    }

    /// Runs it with no end.
    pub async fn live(&self) -> ChangeStream {
        soon(self.builder().stream()).await.unwrap()
    }

    /// Runs until it is caught up. Even a transient error ends it.
    pub async fn run(&self, commit: bool) -> (Vec<Batch>, Result<()>) {
        read_to_end(self.builder(), commit).await
    }

    /// Runs until it is caught up, and commits.
    pub async fn batches(&self) -> Vec<Batch> {
        let (batches, outcome) = self.run(true).await;
        outcome.unwrap();
        batches
    }

    /// The same, as [`lines`].
    pub async fn lines(&self) -> Vec<String> {
        self.batches().await.iter().flat_map(lines).collect()
    }

    /// Expects a fatal error that has this text, twice over, and returns what came before it.
    pub async fn stops_with(&self, expected: &str) -> Vec<String> {
        let (batches, outcome) = self.run(true).await;
        assert_fatal(outcome.expect_err(expected), expected);
        let (again, outcome) = self.run(true).await;
        assert_fatal(outcome.expect_err("it got past the error"), expected);
        assert_eq!(again.iter().flat_map(lines).count(), 0);
        batches.iter().flat_map(lines).collect()
    }

    /// The checkpoint's summary.
    pub async fn position(&self) -> String {
        self.store.peek(&StoreContext::new(&self.name)).await.unwrap().unwrap().summary().into()
    }
}

/// Runs a pipeline with no sink until it is caught up, and commits. Even a transient error ends it.
pub async fn catch_up(builder: PipelineBuilder) -> (Vec<Batch>, Result<()>) {
    read_to_end(builder, true).await
}

async fn read_to_end(builder: PipelineBuilder, commit: bool) -> (Vec<Batch>, Result<()>) {
    let mut batches = Vec::new();
    let outcome = soon(async {
        let mut stream = builder.until_caught_up().retry_for(Duration::ZERO).stream().await?;
        while let Some(batch) = stream.try_next().await? {
            if commit {
                stream.commit(&batch);
            }
            batches.push(batch);
        }
        stream.close().await
    });
    let outcome = outcome.await;
    (batches, outcome)
}

/// What a check of an ephemeral pipeline finds.
pub async fn check(source: impl Source) -> Result<Vec<Finding>> {
    soon(Pipeline::builder("test").source(source).check()).await
}

/// Asserts that each finding starts with its expected text.
pub fn assert_found(findings: &[Finding], expected: &[&str]) {
    let found: Vec<_> = findings.iter().map(Finding::to_string).collect();
    let each_fits = found.iter().zip(expected).all(|(found, expected)| found.starts_with(expected));
    assert!(found.len() == expected.len() && each_fits, "{found:#?}");
}

/// Asserts that an error is fatal and has this text.
pub fn assert_fatal(error: Error, expected: &str) {
    assert!(
        error.kind() == cdc_core::ErrorKind::Fatal && error.to_string().contains(expected),
        "expected {expected:?} in: {error}"
    );
}

/// As in `update t [Int(1)] [Int(2)]`.
pub fn lines(batch: &Batch) -> Vec<String> {
    let image = |row: Row<'_>| format!(" {:?}", row.values().collect::<Vec<_>>());
    let line = |event| match event {
        Event::Change(change) => {
            let images: String =
                change.before().into_iter().chain(change.after()).map(image).collect();
            Some(format!("{} {}{images}", change.op(), change.meta().schema().name()))
        }
        Event::Truncate(meta) => Some(format!("truncate {}", meta.schema().name())),
        Event::Cascade(meta, cascade) => {
            Some(format!("cascade {} {}", meta.schema().name(), cascade_line(cascade)))
        }
        Event::Schema(_, change) => {
            Some(schema_line(change) + if change.has_unlogged_rows() { " unlogged" } else { "" })
        }
        Event::Statement(meta, text) => Some(format!("{}: {text}", meta.table())),
        _ => None,
    };
    batch.events().filter_map(line).collect()
}

/// As in `a=1`, `a=1 to a=NULL`, `through parent` or `inexact`.
fn cascade_line(cascade: Cascade<'_>) -> String {
    let present = |row: Row<'_>| {
        let fields = row.iter().filter(|(_, value)| *value != Value::Absent);
        Vec::from_iter(fields.map(|(column, value)| format!("{}={value}", column.name()))).join(",")
    };
    match (cascade.key(), cascade.before().map(present), cascade.after().map(present)) {
        (None, ..) => "inexact".into(),
        (Some(key), None, _) => format!("through {}", key.parent.name()),
        (_, Some(old), None) => old,
        (_, Some(old), Some(new)) => format!("{old} to {new}"),
    }
}

/// As in `create t`, `drop t`, `alter t [AddColumn("a")]` or `alter t to u []`.
fn schema_line(change: &SchemaChange) -> String {
    match (change.before().map(|it| it.name()), change.after().map(|it| it.name())) {
        (Some(old), Some(new)) if old == new => format!("alter {new} {:?}", change.steps()),
        (Some(old), Some(new)) => format!("alter {old} to {new} {:?}", change.steps()),
        (Some(old), None) => format!("drop {old}"),
        (None, new) => format!("create {}", new.unwrap()),
    }
}

/// Reads until the stream fails.
pub async fn next_error(mut stream: ChangeStream) -> Error {
    loop {
        if let Err(error) = soon(stream.try_next()).await {
            return error;
        }
    }
}

/// Reads and commits until there are so many lines.
pub async fn next_lines(stream: &mut ChangeStream, count: usize) -> Vec<String> {
    let mut all = Vec::new();
    while all.len() < count {
        let batch = soon(stream.try_next()).await.unwrap().unwrap();
        all.extend(lines(&batch));
        stream.commit(&batch);
    }
    all
}

/// Reads and commits until the copy is as wanted.
pub async fn copy_until(
    stream: &mut ChangeStream,
    copy: &mut TableCopy,
    is_wanted: impl Fn(&TableCopy) -> bool,
) {
    while !is_wanted(copy) {
        let batch = soon(stream.try_next()).await.unwrap().unwrap();
        stream.commit(&batch);
        copy.apply(&[batch]);
    }
}

/// Reads and commits until a snapshot has long been put off, and asserts that it gave no row.
pub async fn until_put_off(stream: &mut ChangeStream) {
    eventually("the snapshot is put off", async || {
        while let Some(batch) = stream.try_next().now_or_never() {
            let batch = batch.unwrap().unwrap();
            assert_eq!(
                batch.changes().find(|it| it.op() == Op::Read).map(|it| format!("{it:?}")),
                None
            );
            stream.commit(&batch);
        }
        stream.status().warnings().contains_key("snapshot_waiting")
    })
    .await;
}

/// Asserts that the batches have each of a table's many `ids` exactly once.
pub fn assert_each_once(batches: &[Batch], table: &str, mut ids: Vec<String>) {
    let reads = batches.iter().flat_map(Batch::changes).filter(|read| read.table() == table);
    let id = |read: Change<'_>| match read.after().and_then(|row| row.get("id")) {
        Some(Value::Int(id)) => id.to_string(),
        other => panic!("{table} has the id {other:?}"),
    };
    let mut ours: Vec<_> = reads.map(id).collect();
    ours.sort();
    ids.sort();
    assert!(ours == ids && ids.len() > 100, "{table}: {} rows for {}", ours.len(), ids.len());
}
