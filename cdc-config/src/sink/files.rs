use std::path::PathBuf;

use cdc_sinks::{Compression, FileFormat, FilesSink};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    error::{AtKey, KeyResult},
    folder::{self, Folder},
    registry::Context,
    value::{Delimiter, DiskSize, FileMode, Interval, Properties, Secret, Timeout},
};

const HIVE_FIELD_DELIMITER: char = '\u{1}';
const HIVE_ELEMENT_DELIMITER: char = '\u{2}';

/// The keys of a sink of the type `files`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FilesConfig {
    /// A folder's path, or its URL on S3 or HDFS.
    pub url: Secret,
    /// Settings of S3 or HDFS.
    #[serde(default)]
    pub properties: Properties,
    /// Whether it stores the checkpoint with its data.
    pub exactly_once: Option<bool>,
    /// The files' format.
    #[serde(default)]
    pub format: FileFormatName,
    /// Their compression.
    pub compression: Option<FileCompression>,
    /// What separates fields in Hive's text.
    pub field_delimiter: Option<Delimiter>,
    /// What separates an array's elements in Hive's text.
    pub element_delimiter: Option<Delimiter>,
    /// The zone of the partitions.
    pub time_zone: Option<String>,
    /// A template of a partition's folder.
    pub partition: Option<String>,
    /// The size at which a file is closed.
    pub file_size: Option<DiskSize>,
    /// The age at which a file is closed.
    pub file_age: Option<Interval>,
    /// The permissions with which local files are created.
    pub file_mode: Option<FileMode>,
    /// How long a request may take.
    pub timeout: Option<Timeout>,
}

/// The formats of files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileFormatName {
    /// Parquet.
    #[default]
    Parquet,
    /// Hive's delimited text.
    HiveText,
    /// JSON lines.
    Jsonl,
}

/// The compressions of files.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FileCompression {
    /// None.
    None,
    /// Snappy.
    Snappy,
    /// Gzip.
    Gzip,
    /// Zstandard.
    Zstd,
}

impl FilesConfig {
    pub(crate) fn build(&self, cx: &Context<'_>) -> KeyResult<FilesSink> {
        let folder = cx.folder;
        let url = match self.local_path() {
            // The sink refuses these, and says why.
            Some(path) if path.is_empty() || path.starts_with('~') => self.url.0.clone(),
            Some(path) => format!("file://{}", folder::encode(&folder.as_path().join(path))),
            None => folder.url(&self.url),
        };
        let sink = FilesSink::new(&url).at("url")?.format(self.file_format()?);
        let mut sink = (self.properties)
            .apply(sink, |sink, name, it| sink.property(name, &folder.property(name, it)))
            .at("properties")?;
        if let Some(provider) = cx.credentials() {
            sink = sink.credentials(provider).at("url")?;
        }
        if let Some(name) = &self.time_zone {
            sink = sink.time_zone(name).at("time_zone")?;
        }
        if let Some(template) = &self.partition {
            sink = sink.partition(template).at("partition")?;
        }
        if let Some(size) = &self.file_size {
            sink = sink.file_size(size.0.try_into().unwrap_or(usize::MAX)).at("file_size")?;
        }
        if let Some(age) = &self.file_age {
            sink = sink.file_age(age.0);
        }
        if let Some(mode) = &self.file_mode {
            sink = sink.file_mode(mode.0).at("file_mode")?;
        }
        if let Some(timeout) = &self.timeout {
            sink = sink.timeout(timeout.0);
        }
        Ok(sink)
    }

    /// It is equal for two sinks that write to one folder, whether local or remote.
    pub(super) fn comparable_path(&self, folder: &Folder) -> PathBuf {
        self.local_path().map_or_else(|| self.url.trim().into(), |path| folder.path(path))
    }

    /// The path, if the URL is a plain path or has the scheme `file`.
    fn local_path(&self) -> Option<String> {
        let url = self.url.trim();
        let is_scheme = |text: &str| text.len() > 1 && text.chars().all(char::is_alphanumeric);
        let path = match url.split_once(':').filter(|(scheme, _)| is_scheme(scheme)) {
            None => return Some(url.into()),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("file") => rest,
            Some(_) => return None,
        };
        let on_localhost = path.strip_prefix("//localhost").filter(|it| it.starts_with('/'));
        let path = on_localhost.or(path.strip_prefix("//")).unwrap_or(path);
        percent_decode_str(path).decode_utf8().ok().map(String::from)
    }

    fn file_format(&self) -> KeyResult<FileFormat> {
        let mut format = match self.format {
            FileFormatName::Parquet => FileFormat::parquet(),
            FileFormatName::HiveText => FileFormat::hive_text(),
            FileFormatName::Jsonl => FileFormat::json_lines(),
        };
        if let Some(compression) = self.compression {
            let compression = match compression {
                FileCompression::None => Compression::None,
                FileCompression::Snappy => Compression::Snappy,
                FileCompression::Gzip => Compression::Gzip,
                FileCompression::Zstd => Compression::Zstd,
            };
            format = format.compression(compression).at("compression")?;
        }
        let field = self.field_delimiter.as_ref().map_or(HIVE_FIELD_DELIMITER, |it| it.0);
        match (&self.field_delimiter, &self.element_delimiter) {
            (_, Some(element)) => format.delimiters(field, element.0).at("element_delimiter"),
            (Some(_), None) => {
                format.delimiters(field, HIVE_ELEMENT_DELIMITER).at("field_delimiter")
            }
            (None, None) => Ok(format),
        }
    }
}
