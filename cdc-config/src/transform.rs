//! The `[[transforms]]` and `[[sinks.transforms]]` sections.

use cdc_core::{Op, Transform};
use cdc_transforms::{Columns, Mask, Outbox, RenameTables, Rows, Rule};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    error::{AtKey, KeyError, KeyResult, build_each},
    registry::{Context, CustomConfig},
    value::{Entries, Pattern, Secret, non_empty_texts},
};

/// A filter or a rule.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TransformConfig {
    /// The tables that it acts on. The default is all.
    pub tables: Option<Vec<Pattern>>,
    /// Its `type`, and the keys of that type.
    #[serde(rename = "..")]
    pub kind: TransformKind,
}

/// The types of transform.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename = "tag:type", rename_all = "snake_case")]
#[schemars(extend("x-tag" = "type"))]
#[non_exhaustive]
pub enum TransformKind {
    /// Leaves only these columns.
    KeepColumns(ColumnsConfig),
    /// Leaves out these columns.
    DropColumns(ColumnsConfig),
    /// Replaces the values of these columns.
    MaskColumns(MaskConfig),
    /// Renames columns.
    RenameColumns {
        /// Each new name, by the old one.
        names: Entries<String>,
    },
    /// Renames `user_id` to `userId`.
    CamelCase,
    /// Renames tables.
    RenameTables {
        /// A template of the new name.
        to: String,
    },
    /// Leaves only the rows that meet a condition.
    FilterRows {
        /// The key `where`, in CEL.
        #[serde(rename = "where")]
        condition: String,
    },
    /// Leaves out changes by their operation.
    SkipOperations {
        /// Which to leave out.
        operations: Vec<Operation>,
    },
    /// Leaves out the updates that change no column.
    SkipUnchanged,
    /// Labels the changes that meet a condition.
    Rule {
        /// The label.
        label: String,
        /// The condition, in CEL.
        when: String,
    },
    /// Turns the inserts of an outbox table into messages.
    Outbox(OutboxConfig),
    /// One of a [`Registry`](crate::Registry).
    #[serde(rename = "*")]
    #[schemars(skip)]
    Custom(CustomConfig),
}

/// The keys of `outbox`. The defaults are Debezium's.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct OutboxConfig {
    /// The topic, in which `{name}` is that column.
    pub topic: Option<String>,
    /// The key's column. With an empty list there is no key.
    pub key: Option<Vec<String>>,
    /// The payload's column.
    pub payload: Option<String>,
    /// Each header's column, by its name.
    pub headers: Option<Entries<String>>,
    /// Whether to go on when an outbox appears that already has rows.
    #[serde(default)]
    pub skip_unlogged_rows: bool,
}

/// The columns that a transform acts on.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ColumnsConfig {
    /// Their names or patterns.
    pub columns: Vec<String>,
    /// Whether a table may lose its key by this.
    #[serde(default)]
    pub drop_key: bool,
}

/// The keys of `mask_columns`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct MaskConfig {
    /// What replaces a value.
    #[serde(default)]
    pub mask: MaskKind,
    /// For `mask = "text"`. The default is `***`.
    pub text: Option<String>,
    /// For `mask = "hash"`, the hash's key.
    pub secret: Option<Secret>,
    /// The columns.
    #[serde(rename = "..")]
    pub columns: ColumnsConfig,
}

/// What replaces a masked value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MaskKind {
    /// A fixed text.
    #[default]
    Text,
    /// Its keyed hash.
    Hash,
    /// Null.
    Null,
}

/// What `skip_operations` can leave out.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Operation {
    /// The rows of snapshots.
    Read,
    /// Inserts.
    Insert,
    /// Updates.
    Update,
    /// Deletes.
    Delete,
    /// Truncates.
    Truncate,
}

pub(crate) fn build_all(
    transforms: &[TransformConfig],
    cx: &Context<'_>,
) -> KeyResult<Vec<Box<dyn Transform>>> {
    build_each("transforms", transforms, |it| it.build(cx))
}

impl TransformConfig {
    /// The label that it gives, if it is a rule.
    pub(crate) fn label(&self) -> Option<&str> {
        if let TransformKind::Rule { label, .. } = &self.kind { Some(label) } else { None }
    }

    fn build(&self, cx: &Context<'_>) -> KeyResult<Box<dyn Transform>> {
        let given = self.tables.as_ref().map(|it| non_empty_texts("tables", it)).transpose()?;
        let tables = given.clone().unwrap_or_else(|| vec!["*".into()]);
        Ok(match &self.kind {
            TransformKind::Custom(it) => {
                cx.with_tables(given, || it.build(&cx.registry.transforms, cx))?
            }
            TransformKind::Outbox(it) => {
                Box::new(it.build(given.ok_or_else(|| KeyError::missing("tables"))?)?)
            }
            TransformKind::KeepColumns(it) => Box::new(it.build(Columns::keep)?.tables(tables)),
            TransformKind::DropColumns(it) => Box::new(it.build(Columns::drop)?.tables(tables)),
            TransformKind::MaskColumns(it) => {
                let mask = it.mask()?;
                Box::new(it.columns.build(|names| Columns::mask(names, mask))?.tables(tables))
            }
            TransformKind::RenameColumns { names } => {
                Box::new(Columns::rename(names.0.clone()).tables(tables))
            }
            TransformKind::CamelCase => Box::new(Columns::camel_case().tables(tables)),
            TransformKind::RenameTables { to } => {
                Box::new(RenameTables::to(to).at("to")?.tables(tables))
            }
            TransformKind::FilterRows { condition } => {
                Box::new(Rows::matching(condition).at("where")?.tables(tables))
            }
            TransformKind::SkipOperations { operations } => {
                Box::new(skip(operations).tables(tables))
            }
            TransformKind::SkipUnchanged => Box::new(Rows::skip_unchanged().tables(tables)),
            TransformKind::Rule { label, when } => {
                Box::new(Rule::when(label.clone(), when).at("when")?.tables(tables))
            }
        })
    }
}

impl OutboxConfig {
    fn build(&self, tables: Vec<String>) -> KeyResult<Outbox> {
        let mut outbox = Outbox::new(tables).skip_unlogged_rows(self.skip_unlogged_rows);
        if let Some(template) = &self.topic {
            outbox = outbox.topic(template).at("topic")?;
        }
        if let Some(column) = &self.payload {
            outbox = outbox.payload(column);
        }
        if let Some(headers) = &self.headers {
            outbox = outbox.headers(headers.0.clone());
        }
        match self.key.as_deref() {
            None => Ok(outbox),
            Some([]) => Ok(outbox.without_key()),
            Some([column]) => Ok(outbox.key(column)),
            Some(_) => Err(KeyError::new("key", "expected one column")),
        }
    }
}

impl ColumnsConfig {
    fn build(&self, new: impl FnOnce(Vec<String>) -> Columns) -> KeyResult<Columns> {
        if self.columns.is_empty() {
            return Err(KeyError::new("columns", "the list is empty"));
        }
        Ok(new(self.columns.clone()).drop_key(self.drop_key))
    }
}

impl MaskConfig {
    fn mask(&self) -> KeyResult<Mask> {
        if self.text.is_some() && self.mask != MaskKind::Text {
            return Err(KeyError::new("text", "this is for mask = \"text\""));
        }
        match (self.mask, &self.secret) {
            (MaskKind::Hash, Some(secret)) => Ok(Mask::hash(secret.0.clone())),
            (MaskKind::Hash, None) => Err(KeyError::missing("secret")),
            (_, Some(_)) => Err(KeyError::new("secret", "this is for mask = \"hash\"")),
            (MaskKind::Text, None) => Ok(Mask::text(self.text.as_deref().unwrap_or("***"))),
            (MaskKind::Null, None) => Ok(Mask::null()),
        }
    }
}

fn skip(operations: &[Operation]) -> Rows {
    let rows = Rows::skip(operations.iter().filter_map(|operation| match operation {
        Operation::Read => Some(Op::Read),
        Operation::Insert => Some(Op::Insert),
        Operation::Update => Some(Op::Update),
        Operation::Delete => Some(Op::Delete),
        Operation::Truncate => None,
    }));
    if operations.contains(&Operation::Truncate) { rows.and_truncates() } else { rows }
}
