//! An application's own types of source, sink and transform.

use std::{
    cell::Cell,
    collections::BTreeMap,
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use cdc_core::{CredentialProvider, Result, Sink, Source, Transform};
use serde::{Deserialize, de::DeserializeOwned};
use toml::Table;

use crate::{
    credentials::{CredentialsConfig, Provider},
    de::{self, ValueReader},
    error::{AtKey, KeyError, KeyResult},
    folder::Folder,
};

type Factory<T> = Arc<dyn Fn(Table, &Context<'_>) -> KeyResult<T> + Send + Sync>;

/// The types that a [config](crate::Config::with_registry) can name, besides the built-in ones.
///
/// Each has a serde type for the keys of its section. As with the built-in ones, an unknown key is
/// refused, `${NAME}` is filled in, and an error has its line. `#[serde(flatten)]` and `untagged` bypass that.
///
/// ```
/// use cdc_config::{Config, Registry};
/// use cdc_core::{Batch, sink_fn};
///
/// #[derive(serde::Deserialize)]
/// struct Counter {
///     unit: String,
/// }
///
/// let registry = Registry::new().sink("counter", |Counter { unit }, _| {
///     Ok(sink_fn(move |batch: Batch| {
///         println!("{} {unit}", batch.change_count());
///         async { Ok(()) }
///     }))
/// });
/// let text = "name = 'shop'
///     source.url = 'mysql://cdc@127.0.0.1/shop'
///     sinks = [{ type = 'counter', unit = 'rows' }]";
/// let pipeline = Config::parse(text, ".")?.with_registry(registry).pipeline()?;
/// # Ok::<(), cdc_core::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Registry {
    pub(crate) sources: BTreeMap<&'static str, Factory<Box<dyn Source>>>,
    pub(crate) sinks: BTreeMap<&'static str, Factory<Box<dyn Sink>>>,
    pub(crate) transforms: BTreeMap<&'static str, Factory<Box<dyn Transform>>>,
}

fn factory<C: DeserializeOwned, T>(
    build: impl Fn(C, &Context<'_>) -> Result<T> + Send + Sync + 'static,
) -> Factory<T> {
    Arc::new(move |keys, cx| Ok(build(C::deserialize(ValueReader::new(keys))?, cx)?))
}

impl Registry {
    /// It has only the built-in types, whose names cannot be taken.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a source for the URLs that have this scheme. `C` has the keys of `[source]`, `url` among them.
    pub fn source<C: DeserializeOwned, S: Source>(
        mut self,
        scheme: &'static str,
        build: impl Fn(C, &Context<'_>) -> Result<S> + Send + Sync + 'static,
    ) -> Self {
        self.sources.insert(scheme, factory(move |keys, cx| Ok(Box::new(build(keys, cx)?) as _)));
        self
    }

    /// Adds a `type` of sink. `C` has its keys, less those that every sink has.
    pub fn sink<C: DeserializeOwned, S: Sink>(
        mut self,
        name: &'static str,
        build: impl Fn(C, &Context<'_>) -> Result<S> + Send + Sync + 'static,
    ) -> Self {
        self.sinks.insert(name, factory(move |keys, cx| Ok(Box::new(build(keys, cx)?) as _)));
        self
    }

    /// Adds a `type` of transform. `C` has its keys, less [`tables`](Context::tables).
    pub fn transform<C: DeserializeOwned, T: Transform>(
        mut self,
        name: &'static str,
        build: impl Fn(C, &Context<'_>) -> Result<T> + Send + Sync + 'static,
    ) -> Self {
        self.transforms.insert(name, factory(move |keys, cx| Ok(Box::new(build(keys, cx)?) as _)));
        self
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry")
            .field("sources", &self.sources.keys())
            .field("sinks", &self.sinks.keys())
            .field("transforms", &self.transforms.keys())
            .finish()
    }
}

/// What a part needs of its config, besides its own keys. A key that it does not ask for is refused.
pub struct Context<'a> {
    pub(crate) folder: &'a Folder,
    pub(crate) registry: &'a Registry,
    provider: Cell<Option<(&'static str, Provider)>>,
    tables: Cell<Option<Vec<String>>>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(folder: &'a Folder, registry: &'a Registry) -> Self {
        Self { folder, registry, provider: Cell::new(None), tables: Cell::new(None) }
    }

    /// A path as the config means it. A relative one starts at the config's folder.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.folder.path(path)
    }

    /// For a source or a sink: what its `password_file` or `password_command` gives. Ask once.
    pub fn credentials(&self) -> Option<Arc<dyn CredentialProvider>> {
        self.provider.take().map(|(_, provider)| provider)
    }

    /// For a transform: the patterns of its `tables`, by default `*`. Ask once.
    pub fn tables(&self) -> Vec<String> {
        self.tables.take().unwrap_or_else(|| vec!["*".into()])
    }

    /// Gives `part` its credentials, if there are any.
    pub(crate) fn log_in<T>(&self, part: T, set: impl FnOnce(T, Provider) -> T) -> T {
        match self.credentials() {
            Some(provider) => set(part, provider),
            None => part,
        }
    }

    pub(crate) fn with_credentials<T>(
        &self,
        credentials: &CredentialsConfig,
        build: impl FnOnce() -> KeyResult<T>,
    ) -> KeyResult<T> {
        self.provider.set(credentials.build(self.folder)?);
        let part = build();
        match self.provider.take() {
            Some((key, _)) => part.and(Err(KeyError::new(key, "this type has no password"))),
            None => part,
        }
    }

    pub(crate) fn with_tables<T>(
        &self,
        tables: Option<Vec<String>>,
        build: impl FnOnce() -> KeyResult<T>,
    ) -> KeyResult<T> {
        self.tables.set(tables);
        let part = build();
        match self.tables.take() {
            Some(_) => part.and(Err(KeyError::new("tables", "this type acts on every table"))),
            None => part,
        }
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("folder", self.folder).finish_non_exhaustive()
    }
}

/// A section whose type is not built in. The [`Registry`] reads its keys.
#[derive(Clone, Deserialize)]
pub struct CustomConfig {
    #[serde(deserialize_with = "as_written")]
    pub(crate) kind: String,
    /// The other names that it could have had.
    built_in: Vec<String>,
    keys: Table,
}

impl CustomConfig {
    pub(crate) fn build<T>(
        &self,
        known: &BTreeMap<&'static str, Factory<T>>,
        cx: &Context<'_>,
    ) -> KeyResult<T> {
        let names: Vec<_> =
            self.built_in.iter().map(String::as_str).chain(known.keys().copied()).collect();
        let name = de::choose(&self.kind, &names).at("type")?;
        let factory = known.get(name).ok_or_else(|| KeyError::missing("type"))?;
        factory(self.keys.clone(), cx)
    }
}

/// Its variables have been filled in.
fn as_written<'de, D: serde::Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    toml::Value::deserialize(input).map(|it| it.as_str().unwrap_or_default().into())
}

/// A value may be a password.
impl fmt::Debug for CustomConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomConfig").field("kind", &self.kind).finish_non_exhaustive()
    }
}
