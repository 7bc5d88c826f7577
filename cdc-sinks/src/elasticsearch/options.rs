//! What the user chooses for a table.

use std::collections::BTreeMap;

use cdc_core::{Error, Result, TablePattern, TableSchema};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::names::RESERVED;
use crate::shared::fill;

const LONGEST_NAME: usize = 255;

/// Overrides for the tables that match a pattern.
///
/// ```
/// # fn main() -> cdc_core::Result<()> {
/// let users = cdc_sinks::ElasticsearchTable::matching("shop.users")?
///     .index("users")?
///     .mapping("email", "keyword")?
///     .mapping("bio", r#"{"type": "text", "analyzer": "english"}"#)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ElasticsearchTable {
    pattern: TablePattern,
    overrides: Overrides,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Overrides {
    index: Option<String>,
    pub(super) origin_column: Option<String>,
    pub(super) mappings: BTreeMap<String, Value>,
    pub(super) settings: Map<String, Value>,
}

fn object(json: &str) -> Result<Map<String, Value>> {
    serde_json::from_str(json)
        .map_err(|cause| Error::fatal(cause).context("it is not a JSON object"))
}

impl ElasticsearchTable {
    /// For the tables and views that match this [pattern](TablePattern).
    pub fn matching(pattern: &str) -> Result<Self> {
        Ok(Self { pattern: pattern.parse()?, overrides: Overrides::default() })
    }

    /// Names their index, in which `{database}` and `{table}` stand for their own names. The default
    /// is `{database}.{table}`. No two tables can have one index, unless they have an
    /// [origin](Self::origin_column).
    pub fn index(mut self, template: &str) -> Result<Self> {
        self.overrides.index = Some(crate::shared::template(template, &["{database}", "{table}"])?);
        Ok(self)
    }

    /// Lets them share an index, also with other pipelines' tables. This field says whose each document
    /// is, as in `pipeline/shop_1.orders`, and starts its id.
    pub fn origin_column(mut self, name: &str) -> Result<Self> {
        if RESERVED.contains(&name) {
            return Err(Error::fatal(format!("the server keeps {name} for itself")));
        }
        self.overrides.origin_column = Some(crate::shared::column_name(name)?);
        Ok(self)
    }

    /// Gives a column a type, such as `keyword`, or a whole mapping as a JSON object.
    pub fn mapping(mut self, column: impl Into<String>, mapping: &str) -> Result<Self> {
        let is_type = mapping.trim().chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
        let mut mapping =
            if is_type { json!({"type": mapping.trim()}) } else { object(mapping)?.into() };
        if mapping.get("type").is_none() && mapping.get("analyzer").is_some() {
            mapping["type"] = "text".into();
        }
        self.overrides.mappings.insert(column.into(), mapping);
        Ok(self)
    }

    /// Sets what their index is created with, such as its shards and its analyzers, as a JSON object.
    pub fn settings(mut self, json: &str) -> Result<Self> {
        self.overrides.settings = object(json)?;
        Ok(self)
    }

    pub(super) fn pattern(&self) -> &TablePattern {
        &self.pattern
    }

    /// Describes which index the tables go to, if these overrides choose it.
    pub(super) fn naming(&self) -> Option<String> {
        Some(format!("{} to {}", self.pattern, self.overrides.index.as_ref()?))
    }
}

impl Overrides {
    /// Where several match, the later ones win.
    pub(super) fn of(table: &TableSchema, all: &[ElasticsearchTable]) -> Self {
        let matching = all.iter().filter(|it| it.pattern.matches(table.namespace(), table.name()));
        matching.map(|it| it.overrides.clone()).fold(Self::default(), |mut earlier, later| {
            earlier.index = later.index.or(earlier.index);
            earlier.origin_column = later.origin_column.or(earlier.origin_column);
            earlier.mappings.extend(later.mappings);
            earlier.settings.extend(later.settings);
            earlier
        })
    }

    /// For a table whose index has the name of another's only since the server takes no capitals, or the like.
    pub(super) fn spare_index(&self, table: &TableSchema) -> Option<String> {
        let is_own = |it: &String| it.contains("{database}") && it.contains("{table}");
        let index = self.index(table).ok().filter(|it| it.len() + 9 <= LONGEST_NAME)?;
        let digest = Sha256::digest(format!("{}\0{}", table.namespace(), table.name()));
        (self.index.as_ref().is_none_or(is_own) && self.origin_column.is_none())
            .then(|| format!("{index}_{}", hex::encode(&digest[..4])))
    }

    /// The server takes no capitals, and would read some names as patterns or as its own paths.
    pub(super) fn index(&self, table: &TableSchema) -> Result<String> {
        let template = self.index.as_deref().unwrap_or("{database}.{table}");
        let name = fill(template, &[("{database}", table.namespace()), ("{table}", table.name())])
            .to_lowercase();
        let name = name.replace(|it: char| it.is_control() || r#"\/*?"<>| ,#:"#.contains(it), "_");
        if name.is_empty() || name.len() > LONGEST_NAME || name.starts_with(['_', '-', '+', '.']) {
            return Err(Error::fatal(format!("an index cannot be called {name:?}")).with_hint(
                "give it an `index` of at most 255 bytes that does not start with _, -, + or a dot",
            ).into_refusal());
        }
        Ok(name)
    }
}
