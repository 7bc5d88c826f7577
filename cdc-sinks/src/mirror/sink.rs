use std::{fmt, sync::Arc};

use cdc_core::{
    AdminContext, Batch, Checkpoint, Finding, Flushed, Mirror, OffsetStore, Opened, Result, Sink,
    SinkContext, async_trait,
};

use super::{Destination, catalog::Healed, inspect::Inspector, pace::Pace, session::Session};
use crate::shared::not_open;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Settings {
    pub(super) adopts: bool,
    pub(super) keeps_dropped: bool,
}

/// Keeps a copy of each table in a [`Destination`].
#[must_use]
pub struct MirrorSink<D: Destination> {
    pub(crate) store: D,
    settings: Settings,
    healed: Healed,
    session: Option<Session<D>>,
}

impl<D: Destination> fmt::Debug for MirrorSink<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MirrorSink")
            .field("kind", &self.store.profile().kind)
            .field("address", &self.store.address())
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}

impl<D: Destination> MirrorSink<D> {
    /// It does not connect yet.
    pub fn new(store: D) -> Self {
        Self { store, settings: Settings::default(), healed: Healed::default(), session: None }
    }

    /// Takes over the tables that another pipeline or another tool has filled, and replaces their
    /// rows. By default they are refused. Stop their other writer first.
    pub fn adopt(mut self, adopts: bool) -> Self {
        self.settings.adopts = adopts;
        self
    }

    /// Keeps the tables and columns that the source drops. What a transform drops still goes. A store
    /// that [holds documents](super::Profile::holds_documents) keeps nothing.
    pub fn keep_dropped(mut self, keeps: bool) -> Self {
        self.settings.keeps_dropped = keeps && !self.store.profile().holds_documents;
        self
    }

    fn inspector(&self) -> Inspector<D> {
        Inspector { store: self.store.clone(), adopts: self.settings.adopts }
    }

    fn session(&mut self) -> Result<&mut Session<D>> {
        self.session.as_mut().ok_or_else(not_open)
    }
}

#[async_trait]
impl<D: Destination> Sink for MirrorSink<D> {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.session = None;
        let opened = self.store.open(cx).await?;
        let (pace, opened) = Pace::of(opened, self.store.profile().tables_per_flush);
        self.session = Some(
            Session::open(self.store.clone(), self.settings, pace, &mut self.healed, cx.clone())
                .await?,
        );
        Ok(opened.follow_unlogged_changes())
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        self.session()?.write(&batch).await
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        self.session()?.flush(at).await
    }

    async fn close(&mut self) -> Result<()> {
        match self.session.take() {
            Some(session) => session.close().await,
            None => self.store.close(&[]).await,
        }
    }

    fn kind(&self) -> Option<&'static str> {
        Some(self.store.profile().kind)
    }

    fn destination(&self) -> Option<String> {
        self.store.address()
    }

    async fn check(&mut self, cx: &AdminContext) -> Result<Vec<Finding>> {
        self.inspector().check(cx).await
    }

    fn mirror(&self) -> Option<Arc<dyn Mirror>> {
        Some(Arc::new(self.inspector()))
    }

    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        self.store.offset_store()
    }

    fn prefers_exactly_once(&self) -> bool {
        self.offset_store().is_some()
    }
}

/// Implements `Sink` for a type that only wraps a [`MirrorSink`], to give it its own settings.
#[cfg(any(feature = "clickhouse", feature = "elasticsearch", feature = "postgres"))]
macro_rules! delegate_sink {
    ($wrapper:ty) => {
        const _: () = {
            use cdc_core::*;

            #[async_trait]
            impl Sink for $wrapper {
                async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
                    self.0.open(cx).await
                }

                async fn write(&mut self, batch: Batch) -> Result<()> {
                    self.0.write(batch).await
                }

                async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
                    self.0.flush(at).await
                }

                async fn close(&mut self) -> Result<()> {
                    self.0.close().await
                }

                fn kind(&self) -> Option<&'static str> {
                    self.0.kind()
                }

                fn destination(&self) -> Option<String> {
                    self.0.destination()
                }

                async fn check(&mut self, cx: &AdminContext) -> Result<Vec<Finding>> {
                    self.0.check(cx).await
                }

                fn mirror(&self) -> Option<std::sync::Arc<dyn Mirror>> {
                    self.0.mirror()
                }

                fn offset_store(&self) -> Option<std::sync::Arc<dyn OffsetStore>> {
                    self.0.offset_store()
                }

                fn prefers_exactly_once(&self) -> bool {
                    self.0.prefers_exactly_once()
                }
            }
        };
    };
}

#[cfg(any(feature = "clickhouse", feature = "elasticsearch", feature = "postgres"))]
pub(crate) use delegate_sink;
