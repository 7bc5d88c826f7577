//! Makes indexes, and keeps their mappings in step.
//!
//! An index has a mark that says whose it is. One with no mark may lack rows, so its table is read
//! again. That is asked for first, since nothing would show after a crash that it is still owed.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use cdc_core::{Error, Meta, Result, SinkContext, TableSchema};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    ElasticsearchTable,
    client::Client,
    document::{Field, Shape},
    mapping,
    options::Overrides,
};

const FORMAT: u32 = 1;
/// The server's own are 1,000 fields, of which a text takes two, and 20 levels. MySQL's JSON has 100.
const LIMITS: [(&str, u32); 2] = [("total_fields", 10_000), ("depth", 128)];

/// It is `_meta.cdc` in the mappings.
#[derive(Serialize, Deserialize)]
struct Mark {
    format: u32,
    /// None once the table has gone.
    table: Option<(String, String)>,
    /// If not, the index is the user's, and is never deleted.
    is_created: bool,
}

pub(super) struct Found {
    mappings: Value,
    mark: Mark,
}

impl Found {
    pub(super) fn is_of(&self, table: &TableSchema) -> bool {
        self.mark
            .table
            .as_ref()
            .is_some_and(|it| (&*it.0, &*it.1) == (table.namespace(), table.name()))
    }

    pub(super) fn is_created(&self) -> bool {
        self.mark.is_created
    }

    /// A field that would need another type. In the user's index that is the user's choice.
    pub(super) fn conflict<'a>(&self, shape: &'a Shape) -> Option<&'a Field> {
        shape.fields.iter().filter(|_| self.mark.is_created).find(|field| {
            let actual = mapping::find(&self.mappings, shape.name(field));
            actual.is_some_and(|actual| mapping::kind(actual) != mapping::kind(&field.mapping))
        })
    }
}

pub(super) async fn find(client: &Client, index: &str) -> Result<Option<Found>> {
    #[derive(Deserialize)]
    struct Index {
        mappings: Value,
    }
    let answer = client.ask(Method::GET, &[index, "_mapping"], "", &Value::Null).await?;
    if answer.is("index_not_found_exception") {
        return Ok(None);
    }
    let mut all = answer.parse::<BTreeMap<String, Index>>()?.into_values();
    let (Some(Index { mappings }), None) = (all.next(), all.next()) else {
        return Err(Error::fatal(format!("{index} is not one index"))
            .with_hint("give the table another `index`"));
    };
    let mark = match &mappings["_meta"]["cdc"] {
        Value::Null => Some(Mark { format: FORMAT, table: None, is_created: false }),
        stored => Mark::deserialize(stored).ok().filter(|mark| mark.format == FORMAT),
    };
    let mark = mark.ok_or_else(|| {
        Error::fatal(format!("cannot read _meta.cdc of the index {index}"))
            .with_hint("run the release that wrote it, or a later one")
    })?;
    Ok(Some(Found { mappings, mark }))
}

/// The error is transient, since the next run takes the index in and has it loaded.
pub(super) async fn require_mark(client: &Client, index: &str) -> Result<()> {
    let is_marked = find(client, index).await?.is_some_and(|found| found.mark.table.is_some());
    is_marked.then_some(()).ok_or_else(|| {
        Error::transient(format!("the index {index} has been deleted and made again")).with_hint(
            "for it to have the sink's mappings, delete it while the pipeline is stopped",
        )
    })
}

pub(super) struct Indexes {
    client: Client,
    tables: Arc<[ElasticsearchTable]>,
    cx: SinkContext,
    /// By the table's name.
    shapes: HashMap<String, Arc<Shape>>,
    /// Those that this run has made, with a version that none of their documents is below.
    created: HashMap<Arc<str>, u64>,
}

impl Indexes {
    pub(super) fn new(client: Client, tables: Arc<[ElasticsearchTable]>, cx: SinkContext) -> Self {
        Self { client, tables, cx, shapes: HashMap::new(), created: HashMap::new() }
    }

    pub(super) fn design(&self, table: &Arc<TableSchema>) -> Result<Shape> {
        Shape::new(table, &Overrides::of(table, &self.tables), self.cx.warnings())
    }

    pub(super) fn in_use(&self) -> impl Iterator<Item = &str> {
        self.shapes.values().map(|shape| &*shape.index)
    }

    pub(super) fn has_nothing_before(&self, index: &str, version: u64) -> bool {
        self.cx.can_snapshot() && self.created.get(index).is_some_and(|first| *first >= version)
    }

    /// With its index ready for rows.
    pub(super) async fn shape(&mut self, meta: Meta<'_>) -> Result<Arc<Shape>> {
        let table = meta.schema();
        let is_current =
            |shape: &&Arc<Shape>| Arc::ptr_eq(&shape.schema, table) || shape.schema == *table;
        if let Some(shape) = self.shapes.get(table.full_name()).filter(is_current) {
            return Ok(shape.clone());
        }
        let shape = Arc::new(self.design(table)?);
        let found = find(&self.client, &shape.index).await?;
        if self.cx.takes_snapshots() && found.iter().all(|it| it.mark.table.is_none()) {
            self.cx.snapshot(table).await?;
        }
        self.prepare(&shape, found, meta.version()).await?;
        self.shapes.insert(table.full_name().into(), shape.clone());
        Ok(shape)
    }

    /// The table's schema may be one that a replayed change is about to replace.
    pub(super) async fn start_snapshot(&mut self, meta: Meta<'_>) -> Result<()> {
        let shape = self.design(meta.schema())?;
        match find(&self.client, &shape.index).await? {
            Some(found) if found.is_of(meta.schema()) => Ok(()),
            found => self.prepare(&shape, found, meta.version()).await,
        }
    }

    /// Makes the index, or gives it the mark and the fields that it lacks.
    pub(super) async fn prepare(
        &mut self,
        shape: &Shape,
        mut found: Option<Found>,
        version: u64,
    ) -> Result<()> {
        let (table, index) = (&shape.schema, &*shape.index);
        let overrides = Overrides::of(table, &self.tables);
        for name in overrides
            .mappings
            .keys()
            .filter(|it| shape.fields.iter().all(|field| shape.name(field) != *it))
        {
            let table = table.full_name();
            self.cx.warnings().announce(
                "elasticsearch_mapping_unmatched",
                format_args!("{table} has no column {name} to map"),
            );
        }
        let own = Some((table.namespace().into(), table.name().into()));
        if found.is_none() {
            let mark = Mark { format: FORMAT, table: own.clone(), is_created: true };
            let mappings = json!({"_meta": {"cdc": mark}, "date_detection": false, "properties": properties(shape, |_| true)});
            let body = json!({"settings": settings(overrides.settings), "mappings": mappings});
            let answer = self.client.ask(Method::PUT, &[index], "", &body).await?;
            if !answer.is("resource_already_exists_exception") {
                answer.acknowledged().map_err(|error| refused(error, index))?;
                self.created.insert(shape.index.clone(), version);
                return Ok(());
            }
            found = find(&self.client, index).await?;
        }
        let found =
            found.ok_or_else(|| Error::transient(format!("the index {index} came and went")))?;
        if let Some((namespace, name)) = found.mark.table.as_ref().filter(|_| !found.is_of(table)) {
            return Err(Error::fatal(format!("the index {index} is that of {namespace}.{name}"))
                .with_hint("give one of the two another `index`, or delete it"));
        }
        if let Some(field) = found.conflict(shape) {
            let (name, kind) = (shape.name(field), mapping::kind(&field.mapping));
            return Err(Error::fatal(format!(
                "{name} should be mapped as {kind}, and is not in the index {index}"
            ))
            .with_hint(DELETE));
        }
        let is_wanted =
            |name: &str| found.mark.is_created || mapping::find(&found.mappings, name).is_none();
        let properties = properties(shape, is_wanted);
        self.put(index, found, own, properties).await
    }

    async fn put(
        &self,
        index: &str,
        found: Found,
        table: Option<(String, String)>,
        properties: Value,
    ) -> Result<()> {
        let mut meta = found.mappings["_meta"].clone();
        meta["cdc"] = json!(Mark { table, ..found.mark });
        let body = json!({"_meta": meta, "properties": properties});
        let answer = self.client.ask(Method::PUT, &[index, "_mapping"], "", &body).await?;
        answer.acknowledged().map_err(|error| refused(error, index))
    }

    /// Deletes the index, or if it is the user's takes the mark away.
    pub(super) async fn give_up(&mut self, shape: &Shape, found: Found) -> Result<()> {
        self.shapes.remove(shape.schema.full_name());
        if !found.is_created() {
            return self.put(&shape.index, found, None, json!({})).await;
        }
        let answer = self.client.ask(Method::DELETE, &[&shape.index], "", &Value::Null).await?;
        if answer.is("index_not_found_exception") { Ok(()) } else { answer.acknowledged() }
    }
}

const DELETE: &str =
    "a field cannot change: delete the index, and the next run makes and loads it again";

fn refused(error: Error, index: &str) -> Error {
    let hint = match error.to_string() {
        message if message.contains("Cannot update parameter") => DELETE,
        _ if error.kind() == cdc_core::ErrorKind::Fatal => {
            "see to the table's mappings and settings, or rename the column by a transform"
        }
        _ => return error.context(format_args!("the index {index}")),
    };
    error.context(format_args!("the index {index}")).with_hint(hint)
}

fn properties(shape: &Shape, is_wanted: impl Fn(&str) -> bool) -> Value {
    let wanted = shape.fields.iter().filter(|field| is_wanted(shape.name(field)));
    wanted.map(|field| (shape.name(field), field.mapping.clone())).collect()
}

fn settings(mut chosen: Map<String, Value>) -> Map<String, Value> {
    let written = Value::from(chosen.clone()).to_string();
    let limits = LIMITS.into_iter().filter(|(name, _)| !written.contains(name));
    chosen
        .extend(limits.map(|(name, limit)| (format!("index.mapping.{name}.limit"), limit.into())));
    chosen
}
