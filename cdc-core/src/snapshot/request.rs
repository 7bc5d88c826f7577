//! Asking for a snapshot. A request waits in the offset store until a checkpoint has taken it in,
//! so it does not matter which process runs the pipeline, or whether any does.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::{TableReader, reader::unreadable};
use crate::{Error, OffsetStore, Result, StoreContext, TableFilter, TableSchema};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    format: u32,
    /// Tells it from an earlier request for the same tables.
    nonce: u64,
    tables: Vec<String>,
}

impl Request {
    pub(crate) fn filter(text: &str) -> Result<TableFilter> {
        let request = serde_json::from_str::<Self>(text).ok().filter(|it| it.format == FORMAT);
        let damaged = || {
            Error::fatal(format!("cannot read this request for a snapshot: {text:.200}"))
                .with_hint("remove it from the offset store, or run the release that wrote it")
        };
        TableFilter::new(&request.ok_or_else(damaged)?.tables, &[])
    }
}

pub(crate) struct Requests {
    pub(crate) store: Arc<dyn OffsetStore>,
    pub(crate) cx: StoreContext,
    pub(crate) reader: Option<Arc<dyn TableReader>>,
    /// Saves a pipeline in this process from waiting for its next look at the store.
    pub(crate) added: Notify,
}

impl Requests {
    pub(crate) async fn add(&self, tables: Vec<String>) -> Result<()> {
        let reader = self.reader.as_ref().ok_or_else(unreadable)?;
        let filter = TableFilter::new(&tables, &[])?;
        if tables.is_empty() {
            return Err(Error::fatal("the list of tables to read is empty"));
        }
        if let Some(saved) = self.store.peek(&self.cx).await? {
            let captured = reader.tables(&saved.position)?;
            for pattern in filter.included() {
                if !captured.iter().any(|table| pattern.matches(table.namespace(), table.name())) {
                    return Err(Error::fatal(format!("{pattern} matches no captured table"))
                        .with_hint(
                            "a table that is new to the filter is captured from the next run",
                        ));
                }
            }
        }
        self.store(tables).await
    }

    /// The table may be newer than the saved checkpoint.
    pub(crate) async fn add_table(&self, table: &TableSchema) -> Result<()> {
        self.reader.as_ref().ok_or_else(unreadable)?;
        self.store(vec![format!("/{}/", regex::escape(table.full_name()))]).await
    }

    async fn store(&self, tables: Vec<String>) -> Result<()> {
        let request = Request { format: FORMAT, nonce: RandomState::new().hash_one(()), tables };
        let text = serde_json::to_string(&request).map_err(Error::fatal)?;
        self.store.add_request(&self.cx, &text).await?;
        self.added.notify_one();
        Ok(())
    }
}
