use std::sync::{Arc, Mutex, PoisonError};

use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use crate::{
    checkpoint::Position,
    error::{Error, Result},
};

/// The versioned JSON in which a source keeps its cursor and its schemas.
#[derive(Debug)]
pub struct CursorFormat {
    /// The kind of source, as people write it.
    pub source: &'static str,
    /// The version that this release writes. It reads that one and all earlier ones.
    pub version: u32,
}

#[derive(Serialize, Deserialize)]
struct Stored<'a, T> {
    source: &'a str,
    format: u32,
    value: T,
}

impl CursorFormat {
    /// The text to store.
    pub fn write<T: Serialize>(&self, value: &T) -> Result<String> {
        serde_json::to_string(&Stored { source: self.source, format: self.version, value })
            .map_err(Error::fatal)
    }

    /// Fails for another source's text, or a later version's.
    pub fn read<T: DeserializeOwned>(&self, text: &str) -> Result<T> {
        let Self { source: ours, version } = *self;
        let foreign = || format!("the checkpoint is not a {ours} source's");
        let unreadable = |cause| Error::fatal(cause).context(foreign());
        let (source, format, value) = match serde_json::from_str::<Stored<T>>(text) {
            Ok(Stored { source, format, value }) => (source, format, Ok(value)),
            // Its source or its format may say why.
            Err(cause) => {
                let rest: Stored<IgnoredAny> = serde_json::from_str(text).map_err(unreadable)?;
                (rest.source, rest.format, Err(unreadable(cause)))
            }
        };
        if source != ours {
            return Err(Error::fatal(foreign()).with_hint("give this pipeline another name"));
        }
        if !(1..=version).contains(&format) {
            return Err(Error::fatal(format!(
                "the checkpoint has {ours} format {format}, and this release reads {version}"
            ))
            .with_hint("run the release that wrote it, or a later one"));
        }
        value
    }
}

/// The schemas of the latest position that was asked for, which are parsed only when they change.
#[derive(Debug, Default)]
pub struct SchemaCache<T>(Mutex<(String, Arc<T>)>);

impl<T: DeserializeOwned> SchemaCache<T> {
    /// Those of this position.
    pub fn at(&self, position: &Position, format: &CursorFormat) -> Result<Arc<T>> {
        let mut latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if latest.0 != position.schemas_id() {
            *latest = (position.schemas_id().into(), Arc::new(format.read(position.schemas())?));
        }
        Ok(latest.1.clone())
    }
}
