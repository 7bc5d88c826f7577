//! The `[[views]]` sections.

use cdc_transforms::JoinView;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    error::{AtKey, KeyResult},
    value::Entries,
};

/// A join that is delivered as a table.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ViewConfig {
    /// The table's name, as in `shop.order_details`.
    pub name: String,
    /// The columns of its key.
    pub key: Vec<String>,
    /// Its `SELECT` statement.
    pub sql: String,
    /// The columns that are gathered into an array, by the array's name.
    #[serde(default)]
    pub nest: Entries<Vec<String>>,
}

impl ViewConfig {
    pub(crate) fn build(&self) -> KeyResult<JoinView> {
        let view = JoinView::new(&self.name, self.key.clone(), self.sql.clone()).at("name")?;
        Ok(self.nest.0.iter().fold(view, |view, (name, columns)| view.nest(name, columns.clone())))
    }
}
