//! Asking for a snapshot or a repair. A request waits in the offset store until a checkpoint has taken it in,
//! so it does not matter which process runs the pipeline, or whether any does.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use super::{Name, Repair, TableReader, reader::unreadable};
use crate::{Error, OffsetStore, Result, StoreContext, TableFilter, TableSchema};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    format: u32,
    /// Tells it from an earlier request for the same tables.
    nonce: u64,
    pub(crate) tables: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) repair: Option<Repair>,
}

impl Request {
    pub(crate) fn read(text: &str) -> Result<Self> {
        let request = serde_json::from_str::<Self>(text).ok().filter(|it| it.format == FORMAT);
        let damaged = || {
            Error::fatal(format!("cannot read this request for a snapshot: {text:.200}"))
                .with_hint("remove it from the offset store, or run the release that wrote it")
        };
        request.ok_or_else(damaged)
    }
}

pub(crate) struct Requests {
    pub(crate) store: Arc<dyn OffsetStore>,
    pub(crate) cx: StoreContext,
    reader: watch::Sender<Option<Arc<dyn TableReader>>>,
    /// For the tables that sinks know by another name.
    source_names: watch::Sender<HashMap<Name, Name>>,
    /// Saves a pipeline in this process from waiting for its next look at the store.
    pub(crate) added: Notify,
}

impl Requests {
    pub(crate) fn new(
        pipeline: &str,
        reader: Option<Arc<dyn TableReader>>,
        store: Arc<dyn OffsetStore>,
    ) -> Self {
        let (source_names, added) = Default::default();
        let (cx, reader) = (StoreContext::new(pipeline), watch::Sender::new(reader));
        Self { store, cx, reader, source_names, added }
    }

    pub(crate) fn reader(&self) -> Option<Arc<dyn TableReader>> {
        self.reader.borrow().clone()
    }

    pub(crate) fn set_reader(&self, reader: Arc<dyn TableReader>) {
        self.reader.send_replace(Some(reader));
    }

    pub(crate) fn set_source_names(&self, names: HashMap<Name, Name>) {
        self.source_names.send_replace(names);
    }

    pub(crate) async fn add(&self, tables: Vec<String>) -> Result<()> {
        let reader = self.reader().ok_or_else(unreadable)?;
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
                            "give the source's name for it, once the pipeline has run with that filter",
                        ));
                }
            }
        }
        self.store(tables, None).await
    }

    /// Takes a table as the sinks know it. It may be newer than the saved checkpoint.
    pub(crate) async fn add_table(&self, table: &TableSchema) -> Result<()> {
        self.reader().ok_or_else(unreadable)?;
        let name = Name::of(table);
        let name = self.source_names.borrow().get(&name).unwrap_or(&name).to_string();
        self.store(vec![format!("/{}/", regex::escape(&name))], None).await
    }

    pub(crate) async fn add_repair(&self, repair: Repair) -> Result<()> {
        self.store(Vec::new(), Some(repair)).await
    }

    async fn store(&self, tables: Vec<String>, repair: Option<Repair>) -> Result<()> {
        let nonce = RandomState::new().hash_one(());
        let request = Request { format: FORMAT, nonce, tables, repair };
        let text = serde_json::to_string(&request).map_err(Error::fatal)?;
        self.store.add_request(&self.cx, &text).await?;
        self.added.notify_one();
        Ok(())
    }
}
