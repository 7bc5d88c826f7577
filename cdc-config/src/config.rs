//! A whole config, and how it is read.

use std::{fs::File, io::Read, path::Path};

use cdc_core::{Error, Result};
use serde::{Deserialize, Deserializer, de};
use toml::Table;

use crate::{
    MetricsConfig,
    de::ValueReader,
    document::Document,
    error::{AtKey, KeyError, KeyResult},
    folder::Folder,
    offsets::OffsetsConfig,
    registry::{Context, Registry},
    reload::WrittenValues,
    sink::SinkConfig,
    source::SourceConfig,
    transform::TransformConfig,
    value::{Interval, MemorySize, Secret},
    view::ViewConfig,
};

const LARGEST_FILE: u64 = 1 << 20;

/// A pipeline's config. Reading it checks the keys and their types, and
/// [`pipeline`](Self::pipeline) checks the rest.
#[derive(Clone, Debug)]
pub struct Config {
    /// Names the checkpoint.
    pub name: String,
    /// The limit on queued batches.
    pub memory_budget: Option<MemorySize>,
    /// How long to retry transient errors with no progress.
    pub retry_for: Option<Interval>,
    /// `[metrics]`.
    pub metrics: Option<MetricsConfig>,
    /// `[source]`.
    pub source: SourceConfig,
    /// `[offsets]`.
    pub offsets: Option<OffsetsConfig>,
    /// `[[views]]`.
    pub views: Vec<ViewConfig>,
    /// `[[transforms]]`.
    pub transforms: Vec<TransformConfig>,
    /// `[[sinks]]`.
    pub sinks: Vec<SinkConfig>,
    pub(crate) folder: Folder,
    registry: Registry,
    pub(crate) written: WrittenValues,
    document: Option<Document>,
}

/// The top level of the file. Which keys the source has depends on its URL.
#[derive(Deserialize, schemars::JsonSchema)]
#[schemars(title = "cdc", description = "A pipeline's config.")]
pub(crate) struct TopLevel {
    /// Names the checkpoint. A new name is a new pipeline.
    name: String,
    memory_budget: Option<MemorySize>,
    retry_for: Option<Interval>,
    metrics: Option<MetricsConfig>,
    #[schemars(with = "SourceConfig")]
    source: Table,
    offsets: Option<OffsetsConfig>,
    #[serde(default)]
    views: Vec<ViewConfig>,
    #[serde(default)]
    transforms: Vec<TransformConfig>,
    sinks: Vec<SinkConfig>,
}

impl Config {
    /// Reads TOML, whose relative paths start at `folder`.
    pub fn parse(text: &str, folder: impl AsRef<Path>) -> Result<Self> {
        Self::from_document(Document { file: None, text: Secret(text.into()) }, folder.as_ref())
    }

    /// Reads a TOML file, whose relative paths start at its own folder. Errors name the file.
    pub fn load(file: impl AsRef<Path>) -> Result<Self> {
        Self::parse_file(&Self::read_text(&file)?, file)
    }

    /// The first half of [`load`](Self::load), for a program that watches the file.
    pub fn read_text(file: impl AsRef<Path>) -> Result<String> {
        let name = file.as_ref().display();
        let mut bytes = Vec::new();
        File::open(&file)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .map_err(|cause| Error::fatal(cause).context(&name))?;
        if bytes.len() as u64 > LARGEST_FILE {
            return Err(Error::fatal("a config file is at most 1 MiB").context(name));
        }
        String::from_utf8(bytes).map_err(|_| {
            Error::fatal("the file is not UTF-8").context(name).with_hint("save it as UTF-8")
        })
    }

    /// The second half of [`load`](Self::load).
    pub fn parse_file(text: &str, file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        let document = Document { file: Some(file.into()), text: Secret(text.into()) };
        Self::from_document(document, file.parent().unwrap_or(file))
    }

    /// Lets it name your own types of source, sink and transform.
    #[must_use]
    pub fn with_registry(self, registry: Registry) -> Self {
        Self { registry, ..self }
    }

    pub(crate) fn context(&self) -> Context<'_> {
        Context::new(&self.folder, &self.registry)
    }

    /// The absolute path at which its relative paths start.
    pub fn folder(&self) -> &Path {
        self.folder.as_path()
    }

    fn from_document(document: Document, folder: &Path) -> Result<Self> {
        let config = Self::from_table(document.parse()?, Folder::new(folder)?);
        let config = config.map_err(|error| document.locate(&error))?;
        Ok(Self { document: Some(document), ..config })
    }

    fn from_table(table: Table, folder: Folder) -> KeyResult<Self> {
        let written = WrittenValues::of(&table);
        let top = TopLevel::deserialize(ValueReader::new(table))?;
        Ok(Self {
            name: top.name,
            memory_budget: top.memory_budget,
            retry_for: top.retry_for,
            metrics: top.metrics,
            source: SourceConfig::from_table(top.source).at("source")?,
            offsets: top.offsets,
            views: top.views,
            transforms: top.transforms,
            sinks: top.sinks,
            folder,
            registry: Registry::new(),
            written,
            document: None,
        })
    }

    pub(crate) fn locate(&self, error: &KeyError) -> Error {
        self.document.as_ref().map_or_else(|| error.to_error(), |document| document.locate(error))
    }
}

/// Relative paths start at the current directory, and errors have keys but no lines.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let folder = Folder::new(Path::new(".")).map_err(de::Error::custom)?;
        Self::from_table(Table::deserialize(input)?, folder).map_err(de::Error::custom)
    }
}
