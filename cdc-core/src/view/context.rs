use std::sync::Arc;

use crate::{
    error::{Error, Result},
    model::{TableName, TableSchema},
    source::{Inventory, QueryResult, SqlSession},
};

const LARGEST_ANSWER: usize = 16 << 20;

/// The server as it is now, for [`View::open`](crate::View::open).
pub struct ViewContext {
    pub(super) inventory: Inventory,
    pub(super) inputs: Vec<Arc<TableSchema>>,
    pub(super) session: Box<dyn SqlSession>,
}

impl ViewContext {
    /// The view's [inputs](crate::View::inputs), in their order.
    pub fn inputs(&self) -> &[Arc<TableSchema>] {
        &self.inputs
    }

    /// Fails, and names the setting, unless the table's updates and deletes come with the whole old
    /// row. They always come with its key.
    pub fn old_values(&self, table: &TableSchema) -> Result<()> {
        self.inventory.without_old_values.get(&TableName::of(table)).cloned().map_or(Ok(()), Err)
    }

    /// Runs a SELECT, whose answer is at most 16 MiB.
    pub async fn query(&mut self, sql: &str) -> Result<QueryResult> {
        let answer = self.session.query(sql, LARGEST_ANSWER).await?;
        answer.ok_or_else(|| Error::fatal("the answer is over 16 MiB"))
    }

    /// A server that ignores the case of names has let the filter match one in any case.
    pub(super) fn find(&self, (namespace, name): &(String, String)) -> Result<Arc<TableSchema>> {
        let (wanted, Inventory { tables, unreliable, .. }) =
            (format!("{namespace}.{name}"), &self.inventory);
        let exact = tables.iter().find(|it| it.namespace() == namespace && it.name() == name);
        let table = exact
            .or_else(|| {
                tables.iter().find(|it| it.full_name().to_lowercase() == wanted.to_lowercase())
            })
            .ok_or_else(|| {
                Error::fatal(format!("there is no table {wanted} that can be captured")).with_hint(
                    "check its spelling and the account's privileges. A table with no database or \
                     schema is in the view's own, and the server's own views are not tables",
                )
            })?;
        unreliable.get(&TableName::of(table)).cloned().map_or(Ok(table.clone()), Err)
    }
}

opaque_debug!(ViewContext);
