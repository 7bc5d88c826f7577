//! An existing index, and the metadata in its `_meta.cdc`.

use std::collections::BTreeMap;

use cdc_core::{Column, Error, Result, TableSchema};
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{client::Client, document::DocumentEncoder, mapping, scan::Scan};
use crate::mirror::{Found, Location, Owner, Record};

/// Format 2 has `record` in place of `owner` and `origin`.
const FORMAT: u32 = 2;
/// A pipeline's versions start at the Unix time in nanoseconds, and the server's own at 1.
const LOWEST_OWN_VERSION: u64 = 1 << 60;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct IndexMetadata {
    format: u32,
    /// As text, which the server leaves alone. There is none once the table has gone.
    #[serde(default)]
    record: Option<String>,
    /// If not, the index is the user's, and is never deleted.
    pub(super) is_created: bool,
    /// It has a SET as one string, as the first release wrote it.
    #[serde(default = "as_in_format_1")]
    pub(super) joins_sets: bool,
    /// The index's UUID, which exposes metadata that was copied from another index along with its
    /// mappings. It is unknown until the index has been created.
    uuid: Option<String>,
    /// The columns with a default in the message that it was made for, until a schema change comes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) defaulted: Vec<String>,
    #[serde(default, skip_serializing)]
    owner: Option<Format1Owner>,
    #[serde(default, skip_serializing)]
    origin: Option<String>,
}

fn as_in_format_1() -> bool {
    true
}

#[derive(Clone, Deserialize)]
struct Format1Owner {
    namespace: String,
    table: String,
    #[serde(flatten)]
    owner: Owner,
}

#[derive(Deserialize)]
pub(super) struct ExistingIndex {
    pub(super) mappings: Value,
    pub(super) settings: Value,
    #[serde(default)]
    pub(super) aliases: Map<String, Value>,
    /// Its own, and not an alias.
    #[serde(skip)]
    pub(super) name: String,
    #[serde(skip)]
    pub(super) metadata: IndexMetadata,
    #[serde(skip)]
    pub(super) record: Option<Record>,
}

impl IndexMetadata {
    /// For an index that is about to be created.
    pub(super) fn created(defaulted: Vec<String>, joins_sets: bool) -> Self {
        Self { is_created: true, defaulted, joins_sets, ..Self::default() }
    }

    /// What to store.
    pub(super) fn with(&self, record: Option<&Record>) -> Value {
        json!(Self { format: FORMAT, record: record.map(Record::to_json), ..self.clone() })
    }

    fn record(&self) -> Result<Option<Record>> {
        let Some(Format1Owner { namespace, table, owner }) = self.owner.clone() else {
            return Record::from_json(self.record.as_deref().unwrap_or_default());
        };
        Ok(Some(Record::bare(Some((namespace, table)), owner, self.origin.clone())))
    }
}

impl ExistingIndex {
    pub(super) async fn at(client: &Client, index: &str) -> Result<Option<Self>> {
        let answer = client.ask(Method::GET, &[index], "", &Value::Null).await?;
        if answer.is("index_not_found_exception") {
            return Ok(None);
        }
        let mut all = answer.parse::<BTreeMap<String, Self>>()?.into_iter();
        let (Some((name, found)), None) = (all.next(), all.next()) else {
            return Err(Error::fatal(format!("{index} is not one index"))
                .with_hint("give the table another `index`")
                .into_refusal());
        };
        let metadata = match &found.mappings["_meta"]["cdc"] {
            Value::Null => Some(IndexMetadata::default()),
            stored => IndexMetadata::deserialize(stored)
                .ok()
                .filter(|it| (1..=FORMAT).contains(&it.format)),
        };
        let mut metadata = metadata.ok_or_else(|| {
            Error::fatal(format!("cannot read _meta.cdc of the index {index}"))
                .with_hint("run the release that wrote it, or a later one")
        })?;
        let uuid = found.settings["index"]["uuid"].as_str().map(String::from);
        if metadata.uuid.is_some() && metadata.uuid != uuid {
            metadata = IndexMetadata::default();
        }
        // An alias is the user's, whoever made its index, unless a rebuild made both.
        let is_rebuilt = name.starts_with(index) && name.contains(Location::SHADOW_SUFFIX);
        metadata.is_created &= name == index || is_rebuilt;
        metadata.uuid = uuid;
        let record = metadata.record().map_err(|error| error.context(index))?;
        Ok(Some(Self { name, metadata, record, ..found }))
    }

    pub(super) async fn find(client: &Client, index: &str) -> Result<Option<Found>> {
        let Some(mut existing) = Self::at(client, index).await? else { return Ok(None) };
        let is_foreign = existing.record.is_none() && has_foreign_documents(client, index).await?;
        if is_foreign {
            // Another of Kafka's consumers may have claimed it and written since.
            existing = Self::at(client, index).await?.unwrap_or(existing);
        }
        let found = Found::new(existing.record, Vec::new(), is_foreign);
        Ok(Some(Found { is_permanent: !existing.metadata.is_created, ..found }))
    }

    /// For rows that come in several shapes with no schema change between. A document has no
    /// default, so the rows from before such a column would lack it, whichever come first.
    pub(super) fn check_defaults(&self, encoder: &DocumentEncoder) -> Result<()> {
        let lacking = self.metadata.defaulted.iter().find(|name| encoder.field_of(name).is_none());
        lacking.map_or(Ok(()), |name| Err(default_lacking(&encoder.index, name)))
    }

    /// Whether a stored document may lack it. Elasticsearch leaves vectors out since 9.2.
    pub(super) fn may_hide(&self, name: &str) -> bool {
        let is_vector = |it| mapping::kind(it).ends_with("vector");
        self.mappings.get("_source").is_some()
            || mapping::find(&self.mappings, name).is_some_and(is_vector)
    }

    /// What to put in place of its `_meta`.
    pub(super) fn meta_with(&self, record: Option<&Record>) -> Value {
        let mut meta = self.mappings["_meta"].clone();
        meta["cdc"] = self.metadata.with(record);
        meta
    }
}

pub(super) fn default_lacking(index: &str, column: &str) -> Error {
    Error::fatal(format!(
        "older documents in the index {index} would lack the default of the new column {column}"
    ))
    .with_hint(
        "stop the group, delete the index, reset the group's offsets for the topic to the latest, \
         and have the topic's writer take a snapshot",
    )
}

pub(super) fn defaulted(table: &TableSchema) -> Vec<String> {
    let has_default =
        |it: &&Column| it.default_value().is_some_and(|it| it != cdc_core::Value::Null);
    table.columns().iter().filter(has_default).map(|it| it.name().into()).collect()
}

/// An index with no metadata can have a pipeline's own documents, if it was deleted and a write made
/// it again.
async fn has_foreign_documents(client: &Client, index: &str) -> Result<bool> {
    let mut scan = Scan::new(client, index);
    while let Some(hits) = scan.next().await? {
        if hits.iter().any(|hit| hit.version < LOWEST_OWN_VERSION) {
            scan.close().await;
            return Ok(true);
        }
    }
    Ok(false)
}

/// The error is transient, since the retry adopts the index and requests a snapshot.
pub(super) async fn require_metadata(client: &Client, index: &str) -> Result<()> {
    let has_owner = ExistingIndex::at(client, index).await?.is_some_and(|it| it.record.is_some());
    has_owner.then_some(()).ok_or_else(|| {
        Error::transient(format!("the index {index} has been deleted and made again")).with_hint(
            "for it to have the sink's mappings, delete it while the pipeline is stopped",
        )
    })
}
