//! Makes a pipeline's description into the pipeline that verifies it.

use std::sync::Arc;

use tokio::sync::Mutex;

use super::PipelineBuilder;
use crate::{
    Difference, Error, MemoryOffsetStore, Result, SnapshotMode, Verification, sink_fn,
    snapshot::Requests,
    verify::{Book, Owner, Verifier, Watched, recorders},
};

impl PipelineBuilder {
    /// Compares the source with each sink that has a [`Mirror`](crate::Mirror), through the views
    /// and the transforms, and calls `report` for every row that is wrong. `tables` are
    /// [patterns](crate::TablePattern) of the source's names, such as `*`.
    ///
    /// It changes nothing, and is meant to be used beside the running pipeline while writes go on.
    /// It reads the tables and the log on connections of its own, and keeps digests of the rows in
    /// [temporary files](std::env::temp_dir). It does not retry: after an error, call it again.
    ///
    /// ```no_run
    /// # async fn nightly(builder: cdc_core::PipelineBuilder) -> cdc_core::Result<()> {
    /// let verification = builder.verify(["shop.*"], |wrong| println!("{wrong}")).await?;
    /// assert!(verification.is_ok());
    /// # Ok(()) }
    /// ```
    pub async fn verify(
        self,
        tables: impl IntoIterator<Item = impl AsRef<str>>,
        mut report: impl FnMut(Difference) + Send,
    ) -> Result<Verification> {
        let tables = tables.into_iter().map(|it| it.as_ref().into()).collect();
        self.verifier(tables).await?.run(false, &mut report).await
    }

    /// The same, and then has the pipeline's owner mend those rows. It returns once that is done,
    /// unless [nothing runs the pipeline](Verification::is_pipeline_behind).
    ///
    /// The rows that are read again reach every sink, as [reads](crate::Op::Read).
    pub async fn repair(
        self,
        tables: impl IntoIterator<Item = impl AsRef<str>>,
        mut report: impl FnMut(Difference) + Send,
    ) -> Result<Verification> {
        let tables = tables.into_iter().map(|it| it.as_ref().into()).collect();
        self.verifier(tables).await?.run(true, &mut report).await
    }

    async fn verifier(mut self, tables: Vec<String>) -> Result<Verifier> {
        let (store, cx) = self.for_admin();
        let mirrors: Vec<_> = self.sinks.iter().map(|sink| sink.mirror()).collect();
        if mirrors.iter().all(Option::is_none) {
            return Err(Error::fatal("no sink of this pipeline can be verified")
                .with_hint("ClickHouse and Elasticsearch can, unless they are behind a spool"));
        }
        let unreadable = || {
            Error::fatal(
                "only a pipeline that reads a database, and has an offset store, can be verified",
            )
        };
        let keys =
            self.source.as_mut().and_then(|source| source.tables()).ok_or_else(unreadable)?;
        let store = store.ok_or_else(unreadable)?;
        let owner = Owner::find(Arc::new(Requests::new(&self.name, None, store))).await?;

        let book = Arc::new(Mutex::new(Book::new(cx, mirrors)));
        let shared = book.clone();
        // New shapes of a view go past the transforms.
        let sink = sink_fn(move |batch| {
            let book = shared.clone();
            async move {
                book.lock().await.note_schema_changes(&batch);
                Ok(())
            }
        });
        let [first, last] = recorders(book.clone(), keys);
        let pipeline = Self {
            transforms: [first].into_iter().chain(self.transforms).chain([last]).collect(),
            sinks: vec![Box::new(sink)],
            exactly_once: Vec::new(),
            store: Some(Arc::new(MemoryOffsetStore::new())),
            until_caught_up: false,
            snapshot_mode: Some(SnapshotMode::Never),
            is_bystander: true,
            ..self
        }
        .spawn();
        let reader = pipeline.reloads.clone()?.reader();
        Verifier::new(Watched { pipeline, reader, book }, owner, tables)
    }
}
