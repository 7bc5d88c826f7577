use cdc_sinks::JsonlSink;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    error::{AtKey, KeyResult},
    folder::Folder,
    format::EncoderConfig,
    value::{FileMode, LocalPath},
};

/// The keys of a sink of the type `jsonl`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct JsonlConfig {
    /// The file to append to.
    pub path: LocalPath,
    /// The permissions with which the file is created.
    pub file_mode: Option<FileMode>,
    /// The `format`, and its keys.
    #[serde(rename = "..")]
    pub format: EncoderConfig,
}

impl JsonlConfig {
    pub(super) fn build(&self, folder: &Folder) -> KeyResult<JsonlSink> {
        let mut sink = JsonlSink::new(folder.path(&self.path.0)).format(self.format.build()?);
        if let Some(mode) = &self.file_mode {
            sink = sink.file_mode(mode.0).at("file_mode")?;
        }
        Ok(sink)
    }
}
