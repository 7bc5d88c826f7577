//! A table reader that lists the views as tables, and leaves out the inputs that are hidden.

use std::sync::{Arc, Mutex, PoisonError, atomic::Ordering};

use async_trait::async_trait;

use super::{opened::OpenedView, set::Views};
use crate::{
    check::AdminContext,
    checkpoint::Position,
    error::Result,
    model::{Row, TableSchema},
    source::{
        Chunk, Inventory, LogEnd, ReadOutcome, Source, SqlSession, TableReader, TableSession,
    },
};

pub(super) struct WithViews {
    source: Arc<dyn TableReader>,
    views: Arc<Views>,
    /// The source's tables, with the id of the schemas that they are from.
    captured: Mutex<(String, Vec<Arc<TableSchema>>)>,
}

impl Views {
    /// Makes the source capture the inputs. The reader lists the tables as the sinks get them.
    pub(crate) fn attach(
        self: &Arc<Self>,
        source: &mut dyn Source,
    ) -> Option<Arc<dyn TableReader>> {
        if self.is_empty() {
            return source.tables();
        }
        source.capture_also(&self.inputs.concat());
        Some(Arc::new(WithViews::new(source.tables()?, self.clone())))
    }
}

impl WithViews {
    pub(super) fn new(source: Arc<dyn TableReader>, views: Arc<Views>) -> Self {
        Self { source, views, captured: Mutex::default() }
    }

    fn captured(
        &self,
        at: &Position,
        is_wanted: impl Fn(&TableSchema) -> bool,
    ) -> Result<Vec<Arc<TableSchema>>> {
        let mut captured = self.captured.lock().unwrap_or_else(PoisonError::into_inner);
        if captured.0 != at.schemas_id() {
            *captured = (at.schemas_id().into(), self.source.tables(at)?);
        }
        Ok(captured.1.iter().filter(|table| is_wanted(table)).cloned().collect())
    }

    /// The read of the first input waits only for that one's writers.
    async fn awaited(&self, view: &OpenedView, at: &Position) -> Result<Option<String>> {
        let session = self.source.clone().sql_session(true);
        let Some(mut session) = session.filter(|_| !view.is_settled.load(Ordering::Relaxed)) else {
            return Ok(None);
        };
        let inputs = self.captured(at, |it| view.has_input(it) && !view.starts_with(it))?;
        let awaited = session.awaited(at, &[], &inputs).await?;
        view.is_settled.fetch_or(awaited.is_none(), Ordering::Relaxed);
        session.close().await;
        Ok(awaited)
    }
}

#[async_trait]
impl TableReader for WithViews {
    fn tables(&self, at: &Position) -> Result<Vec<Arc<TableSchema>>> {
        let opened = self.views.current();
        let mut tables = self.captured(at, |table| !opened.hides(table))?;
        tables.extend(opened.views.iter().map(|view| view.schema.clone()));
        Ok(tables)
    }

    async fn inventory(&self, cx: &AdminContext) -> Result<Inventory> {
        self.source.inventory(cx).await
    }

    fn key(&self, key: Row<'_>) -> Option<String> {
        self.source.key(key)
    }

    fn inserts_omit_defaults(&self) -> bool {
        self.source.inserts_omit_defaults()
    }

    fn session(self: Arc<Self>) -> Box<dyn TableSession> {
        Box::new(Session { source: self.source.clone().session(), reader: self })
    }

    fn sql_session(self: Arc<Self>, is_following: bool) -> Option<Box<dyn SqlSession>> {
        self.source.clone().sql_session(is_following)
    }
}

struct Session {
    source: Box<dyn TableSession>,
    reader: Arc<WithViews>,
}

#[async_trait]
impl TableSession for Session {
    async fn read(&mut self, chunk: &mut Chunk) -> Result<ReadOutcome> {
        let opened = self.reader.views.current();
        if let Some(view) = opened.named(chunk.table()) {
            let first = self.reader.captured(chunk.position(), |it| view.starts_with(it))?.pop();
            let Some(first) = first.filter(|table| !table.key().is_empty()) else {
                return Ok(ReadOutcome::Later(
                    "the stream has yet to get to its first table".into(),
                ));
            };
            if let Some(reason) = self.reader.awaited(view, chunk.position()).await? {
                return Ok(ReadOutcome::Later(reason));
            }
            chunk.read_in_its_place(first)?;
        }
        self.source.read(chunk).await
    }

    async fn split(&mut self, chunk: &Chunk) -> Result<Option<String>> {
        self.source.split(chunk).await
    }

    async fn estimate(&mut self, chunk: &Chunk) -> Result<Option<u64>> {
        self.source.estimate(chunk).await
    }

    async fn log_end(&mut self) -> Result<Option<Box<dyn LogEnd>>> {
        self.source.log_end().await
    }

    async fn close(self: Box<Self>) {
        self.source.close().await;
    }
}
