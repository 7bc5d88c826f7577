//! Text that is not UTF-8, which a `SQL_ASCII` database takes as readily as any other.

use cdc_core::{Error, Result, TableSchema, Warnings};

/// Where to count replacements, or `None` if invalid text is an error.
#[derive(Clone, Default)]
pub(crate) struct InvalidText(pub(crate) Option<Warnings>);

impl InvalidText {
    /// A key is never altered, since two rows could become one.
    #[cold]
    pub(crate) fn replace(
        &self,
        bytes: &[u8],
        table: &TableSchema,
        column: usize,
    ) -> Result<String> {
        let name = table.columns()[column].name();
        let refuse = |fix: &str| {
            Err(Error::fatal(format!("column {name} has text that is not UTF-8")).with_hint(fix))
        };
        match &self.0 {
            _ if table.key().contains(&column) => {
                refuse("exclude the table, since a key cannot have a stand-in character")
            }
            None => refuse(
                "set replace_invalid_text to deliver a stand-in character, or exclude the table",
            ),
            Some(warnings) => {
                warnings.raise(
                    "postgres_invalid_text",
                    format_args!(
                        "{}.{name} is delivered with a stand-in character",
                        table.full_name()
                    ),
                );
                Ok(String::from_utf8_lossy(bytes).into())
            }
        }
    }
}
