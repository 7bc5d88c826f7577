//! The transactional outbox, as Debezium's event router has it.

use std::{borrow::Cow, fmt, sync::Arc};

use cdc_core::{
    Batch, BatchBuilder, Change, Error, Event, Op, Output, Plan, Result, Row, TableSchema,
    Transform, Value, async_trait,
};

use crate::{cache::Cache, images::describe, scope::Scope};

/// Turns each insert into an outbox table into an [`Event::Message`], and passes on nothing else of
/// that table. So rows can be deleted at once, and no snapshot ever sends one again.
///
/// ```
/// use cdc_transforms::Outbox;
///
/// let as_in_debezium = Outbox::new(["public.outbox"]);
/// let own = Outbox::new(["shop.events"]).topic("shop.{kind}")?.key("order_id").payload("body").headers([("trace", "trace_id")]);
/// # Ok::<(), cdc_core::Error>(())
/// ```
#[must_use]
pub struct Outbox {
    scope: Scope,
    /// Text and columns in turn, starting with text.
    topic: Vec<String>,
    key: Option<String>,
    payload: String,
    headers: Vec<(String, String)>,
    skips_unlogged_rows: bool,
    /// For an outbox: what its messages are about.
    origins: Cache<Option<Arc<TableSchema>>>,
    builder: BatchBuilder,
    needs_commit: bool,
}

impl Outbox {
    /// For the tables that match these [patterns](cdc_core::TablePattern), with Debezium's columns.
    pub fn new(tables: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self {
            scope: Scope::of(tables),
            topic: vec!["outbox.event.".into(), "aggregatetype".into()],
            key: Some("aggregateid".into()),
            payload: "payload".into(),
            headers: vec![("id".into(), "id".into())],
            skips_unlogged_rows: false,
            origins: Cache::new(),
            builder: BatchBuilder::new(),
            needs_commit: false,
        }
    }

    /// Sets the topic, in which `{name}` is that column. The default is `outbox.event.{aggregatetype}`.
    pub fn topic(self, template: &str) -> Result<Self> {
        let topic: Vec<String> = template.split(['{', '}']).map(String::from).collect();
        let braces: String = template.matches(['{', '}']).collect();
        if template.is_empty() || braces != "{}".repeat(topic.len() / 2) {
            return Err(Error::fatal("expected a topic with columns in braces, as in shop.{kind}"));
        }
        Ok(Self { topic, ..self })
    }

    /// Sets the key's column. The default is `aggregateid`.
    pub fn key(self, column: impl Into<String>) -> Self {
        Self { key: Some(column.into()), ..self }
    }

    /// Gives the messages no key.
    pub fn without_key(self) -> Self {
        Self { key: None, ..self }
    }

    /// Sets the payload's column. The default is `payload`.
    pub fn payload(self, column: impl Into<String>) -> Self {
        Self { payload: column.into(), ..self }
    }

    /// Sets each header's name and column. One that is NULL is left out. The default is `id` from `id`.
    pub fn headers(
        self,
        headers: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        Self {
            headers: headers.into_iter().map(|(name, it)| (name.into(), it.into())).collect(),
            ..self
        }
    }

    /// Goes on when an outbox appears that already has rows, and sends none of those. By default that
    /// stops the pipeline, unless it is its first run.
    pub fn skip_unlogged_rows(self, skips: bool) -> Self {
        Self { skips_unlogged_rows: skips, ..self }
    }

    fn columns(&self) -> impl Iterator<Item = &String> {
        let headers = self.headers.iter().map(|(_, column)| column);
        self.topic.iter().skip(1).step_by(2).chain(&self.key).chain([&self.payload]).chain(headers)
    }

    fn origin(&mut self, table: &Arc<TableSchema>) -> Result<Option<Arc<TableSchema>>> {
        let named = || TableSchema::named(table.namespace(), table.name());
        self.origins.get(table, || Ok(self.scope.covers(table)?.then(named))).cloned()
    }

    fn add_message(
        &mut self,
        origin: &Arc<TableSchema>,
        change: Change<'_>,
        row: Row<'_>,
    ) -> Result<()> {
        let mut topic = Vec::new();
        for pair in self.topic.chunks(2) {
            topic.extend(pair[0].bytes());
            if let Some(column) = pair.get(1) {
                let null = || {
                    Error::fatal(format!("{column} is NULL, and the topic needs it"))
                        .with_hint("use a topic without it, until the pipeline has passed this row")
                };
                topic.extend(&*bytes(row, column)?.ok_or_else(null)?);
            }
        }
        let topic = String::from_utf8(topic).map_err(|it| Error::fatal(it).context("the topic"))?;
        let key = self.key.as_ref().map(|column| bytes(row, column)).transpose()?.flatten();
        let (payload, mut headers) = (bytes(row, &self.payload)?, Vec::new());
        for (name, column) in &self.headers {
            headers.extend(bytes(row, column)?.map(|value| (&**name, value)));
        }
        let (meta, headers) = (change.meta(), headers.iter().map(|(name, it)| (*name, &**it)));
        self.builder.join(meta.transaction())?;
        self.builder.message(
            origin,
            meta.place(),
            &topic,
            key.as_deref(),
            payload.as_deref(),
            headers,
        )
    }

    /// Returns whether anything comes of it.
    fn add(&mut self, event: Event<'_>) -> Result<bool> {
        let origin = event.meta().map(|meta| self.origin(meta.schema())).transpose()?.flatten();
        match (event, origin) {
            (Event::Schema(meta, change), origin) => {
                let was_outbox = change.before().map(|it| self.scope.covers(it)).transpose()?;
                if origin.is_some()
                    && was_outbox != Some(true)
                    && change.has_unlogged_rows()
                    && !self.skips_unlogged_rows
                {
                    return Err(Error::fatal(format!("the outbox {} may have had inserts before it was captured", meta.table()))
                        .with_hint("send those yourself, and set skip_unlogged_rows until the pipeline has passed this"));
                }
                let is_kept = |table: &TableSchema| self.scope.covers(table).is_ok_and(|it| !it);
                let Some(change) = change.restricted_to(is_kept) else { return Ok(false) };
                self.builder.join(meta.transaction())?;
                self.builder.schema_change(change, meta.place())?;
            }
            (Event::Commit(_), _) if !self.needs_commit => return Ok(false),
            (Event::Message(..), _) | (_, None) => self.builder.copy(event)?,
            (Event::Change(change), Some(origin)) => {
                let Some(row) = change.after().filter(|_| change.op() == Op::Insert) else {
                    return Ok(false);
                };
                let added = self.add_message(&origin, change, row);
                added.map_err(|it| {
                    it.context(format_args!("the outbox, on {}", describe(change)))
                })?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// Text, bytes and documents as they are, and anything else as in JSON with no quotes.
fn bytes<'a>(row: Row<'a>, name: &str) -> Result<Option<Cow<'a, [u8]>>> {
    let cell = row.iter().find(|(column, _)| column.name() == name);
    let (column, value) = cell.ok_or_else(|| Error::fatal(format!("there is no column {name}")))?;
    let value = match value {
        Value::Absent if !column.has_unknown_default() => {
            column.default_value().unwrap_or(Value::Null)
        }
        value => value,
    };
    Ok(Some(match value {
        Value::Null => return Ok(None),
        Value::Absent => {
            return Err(Error::fatal(format!("the source did not send {name}"))
                .with_hint("set binlog_row_image = FULL, and do without the column for this row"));
        }
        Value::Text(text) | Value::Json(text) => text.as_bytes().into(),
        Value::Bytes(bytes) => bytes.into(),
        Value::Array(_) => serde_json::to_vec(&value).map_err(Error::fatal)?.into(),
        other => other.to_string().into_bytes().into(),
    }))
}

#[async_trait]
impl Transform for Outbox {
    fn plan(&self, plan: &mut Plan) -> Result<()> {
        let mut lacking = Vec::new();
        for table in self.scope.tables(plan)?.into_iter().map(|it| it.schema()) {
            let lacks = |name: &&String| table.columns().iter().all(|it| it.name() != *name);
            let problem = |name| format!("the outbox {} has no column {name}", table.full_name());
            lacking.extend(self.columns().filter(lacks).map(problem));
        }
        lacking.into_iter().for_each(|problem| plan.report_unmatched(problem));
        plan.consume(|table| self.scope.covers(table).unwrap_or(false));
        Ok(())
    }

    async fn apply(&mut self, batch: Batch, out: &mut Output<'_>) -> Result<()> {
        let outcome: Result<()> = batch.events().try_for_each(|event| {
            if self.add(event)? {
                self.needs_commit = event.meta().is_some();
            }
            Ok(())
        });
        let routed = self.builder.finish();
        outcome?;
        out.send(routed).await
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("tables", &self.scope.describe()).finish_non_exhaustive()
    }
}
