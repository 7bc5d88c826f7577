//! An existing index, and the metadata in its `_meta.cdc` that says which table owns it.

use std::{collections::BTreeMap, fmt};

use cdc_core::{Column, Error, Result, SinkContext, TableSchema};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    client::Client,
    document::{DocumentEncoder, Field},
    mapping,
};

const FORMAT: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Owner {
    namespace: String,
    table: String,
    /// None for one of Kafka's consumers, which share their indexes.
    pipeline: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct IndexMetadata {
    format: u32,
    /// None once the table has gone.
    pub(super) owner: Option<Owner>,
    /// If not, the index is the user's, and is never deleted.
    pub(super) is_created: bool,
    /// The index's UUID, which exposes metadata that was copied from another index along with its
    /// mappings. It is unknown until the index has been created.
    uuid: Option<String>,
    /// The columns with a default in the message that it was made for, until a schema change comes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) defaulted: Vec<String>,
    /// The topic whose offsets its versions are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) origin: Option<String>,
}

pub(super) struct ExistingIndex {
    pub(super) mappings: Value,
    pub(super) metadata: IndexMetadata,
}

impl Owner {
    pub(super) fn new(table: &TableSchema, cx: &SinkContext) -> Self {
        Self::of(table, cx.can_snapshot().then(|| cx.pipeline()))
    }

    pub(super) fn of(table: &TableSchema, pipeline: Option<&str>) -> Self {
        let pipeline = pipeline.map(String::from);
        Self { namespace: table.namespace().into(), table: table.name().into(), pipeline }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.namespace, self.table)?;
        self.pipeline.iter().try_for_each(|name| write!(f, " in the pipeline {name}"))
    }
}

impl IndexMetadata {
    /// With an owner, for an index that is about to be created.
    pub(super) fn new(owner: Option<Owner>) -> Self {
        Self {
            format: FORMAT,
            is_created: owner.is_some(),
            owner,
            uuid: None,
            defaulted: Vec::new(),
            origin: None,
        }
    }
}

impl ExistingIndex {
    pub(super) async fn at(client: &Client, index: &str) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Index {
            mappings: Value,
            settings: Value,
        }
        let answer = client.ask(Method::GET, &[index], "", &Value::Null).await?;
        if answer.is("index_not_found_exception") {
            return Ok(None);
        }
        let mut all = answer.parse::<BTreeMap<String, Index>>()?.into_iter();
        let (Some((name, Index { mappings, settings })), None) = (all.next(), all.next()) else {
            return Err(Error::fatal(format!("{index} is not one index"))
                .with_hint("give the table another `index`"));
        };
        let metadata = match &mappings["_meta"]["cdc"] {
            Value::Null => Some(IndexMetadata::new(None)),
            stored => {
                IndexMetadata::deserialize(stored).ok().filter(|metadata| metadata.format == FORMAT)
            }
        };
        let metadata = metadata.ok_or_else(|| {
            Error::fatal(format!("cannot read _meta.cdc of the index {index}"))
                .with_hint("run the release that wrote it, or a later one")
        })?;
        let uuid = settings["index"]["uuid"].as_str().map(String::from);
        let metadata = if metadata.uuid.is_none() || metadata.uuid == uuid {
            metadata
        } else {
            IndexMetadata::new(None)
        };
        // An alias is the user's, whoever made its index.
        Ok(Some(Self {
            mappings,
            metadata: IndexMetadata {
                uuid,
                is_created: metadata.is_created && name == index,
                ..metadata
            },
        }))
    }

    pub(super) fn is_of(&self, other: &Owner) -> bool {
        self.metadata.owner.as_ref().is_some_and(|own| {
            (&own.namespace, &own.table) == (&other.namespace, &other.table)
                && own
                    .pipeline
                    .as_ref()
                    .zip(other.pipeline.as_ref())
                    .is_none_or(|(own, other)| own == other)
        })
    }

    pub(super) fn check_owner(&self, index: &str, own: &Owner) -> Result<()> {
        let Some(other) = self.metadata.owner.as_ref().filter(|_| !self.is_of(own)) else {
            return Ok(());
        };
        Err(Error::fatal(format!("the index {index} is that of {other}"))
            .with_hint("give one of the two another `index`, or delete the index or its _meta.cdc"))
    }

    /// A field that would need another type. In the user's index that is the user's choice.
    pub(super) fn conflict<'a>(&self, encoder: &'a DocumentEncoder) -> Option<&'a Field> {
        let mut fields = encoder.fields.iter().filter(|_| self.metadata.is_created);
        fields.find(|field| mapping::conflicts(&self.mappings, encoder.name(field), &field.mapping))
    }

    /// For rows that come in several shapes with no schema change between. A document has no
    /// default, so the rows from before such a column would lack it, whichever come first.
    pub(super) fn check_defaults(&self, encoder: &DocumentEncoder) -> Result<()> {
        if self.metadata.owner.is_none() {
            return Ok(());
        }
        let columns = encoder.schema.columns();
        let mut defaulted = defaulted(&encoder.schema).into_iter();
        let added = defaulted.find(|name| mapping::find(&self.mappings, name).is_none());
        let lacking =
            self.metadata.defaulted.iter().find(|name| columns.iter().all(|it| it.name() != *name));
        let Some(name) = added.as_ref().or(lacking) else { return Ok(()) };
        Err(Error::fatal(format!(
            "older documents in the index {} would lack the default of the new column {name}",
            encoder.index
        ))
        .with_hint(
            "stop the group, delete the index, reset the group's offsets for the topic to the \
             latest, and have the topic's writer take a snapshot",
        ))
    }

    /// Whether a stored document may lack it. Elasticsearch leaves vectors out since 9.2.
    pub(super) fn may_hide(&self, name: &str) -> bool {
        let is_vector = |it| mapping::kind(it).ends_with("vector");
        self.mappings.get("_source").is_some()
            || mapping::find(&self.mappings, name).is_some_and(is_vector)
    }

    /// What to put in place of its `_meta`.
    pub(super) fn meta_for(&self, owner: Option<Owner>) -> Value {
        let mut meta = self.mappings["_meta"].clone();
        meta["cdc"] = json!(IndexMetadata { owner, ..self.metadata.clone() });
        meta
    }
}

pub(super) fn defaulted(table: &TableSchema) -> Vec<String> {
    let has_default =
        |it: &&Column| it.default_value().is_some_and(|it| it != cdc_core::Value::Null);
    table.columns().iter().filter(has_default).map(|it| it.name().into()).collect()
}

/// The error is transient, since the retry adopts the index and requests a snapshot.
pub(super) async fn require_metadata(client: &Client, index: &str) -> Result<()> {
    let has_owner =
        ExistingIndex::at(client, index).await?.is_some_and(|found| found.metadata.owner.is_some());
    has_owner.then_some(()).ok_or_else(|| {
        Error::transient(format!("the index {index} has been deleted and made again")).with_hint(
            "for it to have the sink's mappings, delete it while the pipeline is stopped",
        )
    })
}
