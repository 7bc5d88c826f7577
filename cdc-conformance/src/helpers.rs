//! For testing a handler, a sink or a transform with no database.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use cdc_core::{
    Batch, BatchBuilder, Checkpoint, Column, Error, Position, Result, Sink, SinkContext, Source,
    SourceContext, TableSchema, async_trait,
};
use cdc_formats::{Decoder, Native, Received};
use serde_json::Value;

use crate::source::index_of;

/// A table such as `shop.sku`. Each column has its [type's name](cdc_core::DataType), as in `i64` or
/// `text`, and all but the key's are nullable.
pub fn table(name: &str, key: &[&str], columns: &[(&str, &str)]) -> Result<Arc<TableSchema>> {
    let (namespace, name) =
        name.split_once('.').ok_or_else(|| Error::fatal("expected a name as in shop.sku"))?;
    let index = |name: &&str| {
        let index = columns.iter().position(|(own, _)| own == name);
        index.ok_or_else(|| Error::fatal(format!("{name} is not among the columns")))
    };
    let column = |(name, kind): &(&str, &str)| {
        Ok(Column::new(*name, kind.parse()?, *kind).with_nullable(!key.contains(name)))
    };
    let columns = columns.iter().map(column).collect::<Result<_>>()?;
    TableSchema::new(namespace, name, columns, key.iter().map(index).collect::<Result<_>>()?)
}

/// One transaction, from a list of events in the [native format](Native). Each needs only its `op` and
/// its `before` or `after`, and its `table` if there are several. A column that is left out is absent.
///
/// ```
/// let sku = cdc_conformance::table("shop.sku", &["id"], &[("id", "i64"), ("name", "text")])?;
/// let events = serde_json::json!([
///     {"op": "insert", "after": {"id": 7, "name": "Teapot"}},
///     {"op": "delete", "before": {"id": 7}},
/// ]);
/// assert_eq!(cdc_conformance::batch(&[sku], events)?.change_count(), 2);
/// # Ok::<(), cdc_core::Error>(())
/// ```
pub fn batch(tables: &[Arc<TableSchema>], events: Value) -> Result<Batch> {
    static VERSIONS: AtomicU64 = AtomicU64::new(1);
    let events: Vec<serde_json::Map<_, _>> =
        serde_json::from_value(events).map_err(Error::fatal)?;
    let first = VERSIONS.fetch_add(events.len() as u64, Ordering::Relaxed);
    let schemas: HashMap<_, _> =
        tables.iter().map(|it| (it.full_name().into(), it.clone())).collect();
    let (id, mut decoder, mut builder) = (first.to_string(), Native::new(), BatchBuilder::new());
    for (index, mut event) in (0..).zip(events) {
        event.entry("committed_at").or_insert("2026-01-01T00:00:00Z".into());
        if let [only] = tables {
            event.entry("table").or_insert(only.full_name().into());
        }
        let json = Value::from(event).to_string();
        let message = Received::new(None, Some(json.as_bytes())).at(&id, index, first + index);
        let decoded = decoder.decode(&message.with_schemas(&schemas), &mut builder);
        decoded.map_err(|error| error.context(json))?;
    }
    if builder.events().len() > 0 {
        builder.commit()?;
    }
    Ok(builder.finish())
}

fn position(index: usize) -> Position {
    Position::new(&index.to_string(), &index.to_string(), String::new())
}

/// Opens a sink with a [detached](SinkContext::detached) context, writes and flushes each batch, and closes it.
pub async fn deliver(sink: &mut impl Sink, batches: impl IntoIterator<Item = Batch>) -> Result<()> {
    drop(sink.open(&SinkContext::detached("test")).await?);
    for (index, batch) in (1..).zip(batches) {
        sink.write(batch).await?;
        sink.flush(&Checkpoint::at(position(index))).await?.confirmed().await?;
    }
    sink.close().await
}

/// Plays batches into a real pipeline, each with a position. With an offset store, a later run goes on
/// after the last that was committed. It has no tables to take snapshots of.
#[derive(Clone, Debug)]
pub struct ScriptedSource(Vec<Batch>);

impl ScriptedSource {
    /// Each must end with a commit.
    pub fn new(batches: impl IntoIterator<Item = Batch>) -> Self {
        Self(batches.into_iter().collect())
    }
}

#[async_trait]
impl Source for ScriptedSource {
    async fn run(&mut self, cx: &SourceContext) -> Result<()> {
        let start = cx.resume_from().map_or(Ok(0), |at| index_of(at.cursor()))?;
        cx.advance(Batch::default(), position(start)).await?;
        for (index, batch) in (1..).zip(&self.0).skip(start) {
            cx.advance(batch.clone(), position(index)).await?;
        }
        if cx.until_caught_up() { Ok(()) } else { std::future::pending().await }
    }
}
