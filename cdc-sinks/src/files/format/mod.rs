//! How records become the bytes of a file.

mod lines;
mod parquet;
mod text;

use std::{fmt, sync::Arc};

use cdc_core::{Column, Error, Result, Value};
use serde::{Deserialize, Serialize};

pub(super) use self::{parquet::read_number, text::Literal};

/// Builds one file, in memory.
pub trait RecordWriter: Send {
    /// Adds a record, which has a value for each column. Each is NULL or suits its column's type,
    /// though an `Int` column may have a `UInt` and a `Text` column an infinite interval.
    fn write(&mut self, record: &[Value<'_>]) -> Result<()>;

    /// The bytes that it holds. It is asked after each record.
    fn size(&self) -> usize;

    /// Returns the whole file.
    fn finish(self: Box<Self>) -> Result<Vec<u8>>;
}

impl<T: RecordWriter + ?Sized> RecordWriter for Box<T> {
    fn write(&mut self, record: &[Value<'_>]) -> Result<()> {
        (**self).write(record)
    }

    fn size(&self) -> usize {
        (**self).size()
    }

    fn finish(self: Box<Self>) -> Result<Vec<u8>> {
        T::finish(*self)
    }
}

/// How a file is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// It is not.
    None,
    /// Snappy, for Parquet only.
    Snappy,
    /// Gzip.
    Gzip,
    /// Zstandard.
    Zstd,
}

/// What a reader must know of a format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Encoding {
    #[default]
    Parquet,
    HiveText(Delimiters),
    JsonLines,
    Custom,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Delimiters {
    pub(super) field: u8,
    pub(super) element: u8,
}

impl Encoding {
    /// In Hive's text, an array of one NULL looks like NULL, and of one empty text like no element.
    #[inline]
    pub(super) fn can_tell(self, value: Value<'_>) -> bool {
        let (Value::Array(array), Self::HiveText(_)) = (value, self) else { return true };
        let is_blank = |it| matches!(it, Value::Null | Value::Text("") | Value::Bytes([]));
        array.iter().len() != 1 || !array.iter().all(is_blank)
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Parquet => f.write_str("Parquet"),
            Self::HiveText(Delimiters { field, element }) => {
                let [field, element] = [*field, *element].map(char::from);
                write!(f, "Hive text with the delimiters {field:?} and {element:?}")
            }
            Self::JsonLines => f.write_str("JSON lines"),
            Self::Custom => f.write_str("of a custom format"),
        }
    }
}

type MakeWriter = dyn Fn(&[Column]) -> Result<Box<dyn RecordWriter>> + Send + Sync;

/// The format of a [`FilesSink`](crate::FilesSink)'s files.
#[derive(Clone)]
#[must_use]
pub struct FileFormat {
    encoding: Encoding,
    compression: Compression,
    custom: Option<(String, Arc<MakeWriter>)>,
}

impl fmt::Debug for FileFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileFormat")
            .field("encoding", &self.encoding)
            .field("compression", &self.compression)
            .finish_non_exhaustive()
    }
}

impl FileFormat {
    /// Parquet, compressed with Snappy.
    pub fn parquet() -> Self {
        Self { encoding: Encoding::Parquet, compression: Compression::Snappy, custom: None }
    }

    /// Hive's text with its usual delimiters, U+0001 and U+0002, and no compression.
    pub fn hive_text() -> Self {
        let encoding = Encoding::HiveText(Delimiters { field: 1, element: 2 });
        Self { encoding, ..Self::json_lines() }
    }

    /// One JSON object on each line, with no compression.
    pub fn json_lines() -> Self {
        Self { encoding: Encoding::JsonLines, compression: Compression::None, custom: None }
    }

    /// Your own, in files that end with `extension`, as in `csv.gz`. `writer` is given each new
    /// file's columns. There is no [`HiveScript`](crate::HiveScript) for it.
    pub fn custom<W: RecordWriter + 'static>(
        extension: &str,
        writer: impl Fn(&[Column]) -> Result<W> + Send + Sync + 'static,
    ) -> Result<Self> {
        let is_word = |it: &str| !it.is_empty() && it.bytes().all(|it| it.is_ascii_alphanumeric());
        if extension.len() > 32 || !extension.split('.').all(is_word) {
            return Err(Error::fatal("an extension is up to 32 letters, digits and inner dots"));
        }
        let make: Arc<MakeWriter> = Arc::new(move |columns| Ok(Box::new(writer(columns)?)));
        let custom = Some((extension.into(), make));
        Ok(Self { encoding: Encoding::Custom, compression: Compression::None, custom })
    }

    /// Sets the compression of a built-in format.
    pub fn compression(self, compression: Compression) -> Result<Self> {
        match (self.encoding, compression) {
            (Encoding::Custom, _) => Err(Error::fatal("a custom writer does its own compression")),
            (Encoding::HiveText(_) | Encoding::JsonLines, Compression::Snappy) => {
                Err(Error::fatal("Snappy is for Parquet only").with_hint("use gzip or zstd"))
            }
            _ => Ok(Self { compression, ..self }),
        }
    }

    /// Sets what Hive's text has between fields, and between the elements of an array.
    pub fn delimiters(self, field: char, element: char) -> Result<Self> {
        if !matches!(self.encoding, Encoding::HiveText(_)) {
            return Err(Error::fatal("only Hive's text has delimiters"));
        }
        // Hive reads numbers with no regard to escapes.
        let byte = |letter: char| {
            let is_free = letter.is_ascii() && !letter.is_alphanumeric();
            let refusal = || {
                Error::fatal(format!("{letter:?} cannot be a delimiter")).with_hint(
                    "use an ASCII character other than a letter, a digit, a line break, NUL, \\, +, - and .",
                )
            };
            (is_free && !"\0\n\r\\+-.".contains(letter)).then_some(letter as u8).ok_or_else(refusal)
        };
        if field == element {
            return Err(Error::fatal("the two delimiters must differ"));
        }
        let delimiters = Delimiters { field: byte(field)?, element: byte(element)? };
        Ok(Self { encoding: Encoding::HiveText(delimiters), ..self })
    }

    pub(super) fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Hadoop tells a text file's compression by it.
    pub(super) fn extension(&self) -> String {
        let stem = match (&self.custom, self.encoding) {
            (Some((extension, _)), _) => return extension.clone(),
            (_, Encoding::HiveText(_)) => "txt",
            (_, Encoding::JsonLines) => "jsonl",
            _ => return "parquet".into(),
        };
        match self.compression {
            Compression::Gzip => format!("{stem}.gz"),
            Compression::Zstd => format!("{stem}.zst"),
            _ => stem.into(),
        }
    }

    pub(super) fn writer(&self, columns: &[Column]) -> Result<Box<dyn RecordWriter>> {
        Ok(match (&self.custom, self.encoding) {
            (Some((_, make)), _) => make(columns)?,
            (_, Encoding::HiveText(delimiters)) => lines::hive_text(delimiters, self.compression),
            (_, Encoding::JsonLines) => lines::json(columns, self.compression),
            _ => Box::new(parquet::Writer::new(columns, self.compression)?),
        })
    }
}
