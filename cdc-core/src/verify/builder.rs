//! Makes a pipeline's description into the pipeline that verifies it.

use std::{sync::Arc, time::Duration};

use tokio::sync::Mutex;

use super::{
    comparison::{ComparedMirror, Comparison},
    outcome::{Difference, Verification},
    owner::Owner,
    recorder::{Original, Recorder},
    run::{Verifier, Watched},
};
use crate::{
    error::{Error, Result},
    requests::Requests,
    runtime::{PipelineBuilder, patterns},
    sink::{Sink, sink_fn},
    snapshot::SnapshotMode,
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
        self.verifier(patterns(tables)).await?.run(false, &mut report).await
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
        self.verifier(patterns(tables)).await?.run(true, &mut report).await
    }

    async fn verifier(mut self, tables: Vec<String>) -> Result<Verifier> {
        let mut cx = self.resolve()?;
        let mut mirrored: Vec<_> =
            std::mem::take(&mut self.routes).into_iter().enumerate().collect();
        mirrored.retain(|(_, route)| route.sink.mirror().is_some());
        if mirrored.is_empty() {
            return Err(Error::fatal("no sink of this pipeline can be verified")
                .with_hint("ClickHouse and Elasticsearch can, unless they are behind a spool"));
        }
        let source = self.source_mut()?;
        source.observe_only();
        let (Some(keys), Some(store)) = (source.tables(), self.store.take()) else {
            return Err(Error::fatal(
                "only a pipeline that reads a database, and has an offset store, can be verified",
            ));
        };
        let owner = Owner::find(Arc::new(Requests::new(&self.name, None, store))).await?;
        cx.source_id = owner.source_id();

        let comparison = Arc::new(Mutex::new(Comparison::new(cx)));
        let (original, originals) = Original::new();
        self.transforms.insert(0, Box::new(original));
        for (sink, mut route) in mirrored {
            let (Some(name), Some(mirror)) = (route.name.clone(), route.sink.mirror()) else {
                continue;
            };
            let has_filter = route.has_filter();
            comparison
                .lock()
                .await
                .mirrors
                .insert(sink, ComparedMirror { name, mirror, has_filter });
            route.is_exactly_once = false;
            route.sink = Box::new(schema_change_sink(comparison.clone(), sink));
            let (comparison, reader, originals) =
                (comparison.clone(), keys.clone(), originals.clone());
            self = self.route(route.transform(Recorder { sink, comparison, reader, originals }));
        }
        // Its metrics and its log would be taken for the owner's.
        (self.until_caught_up, self.is_monitored) = (false, false);
        let pipeline = self.snapshot_mode(SnapshotMode::Never).retry_for(Duration::ZERO).spawn();
        Verifier::new(Watched { reader: pipeline.reader()?, pipeline, comparison }, owner, tables)
    }
}

/// It takes the mirror's place. A view's new schema goes past the transforms, and so comes only here.
fn schema_change_sink(comparison: Arc<Mutex<Comparison>>, sink: usize) -> impl Sink {
    sink_fn(move |batch| {
        let comparison = comparison.clone();
        async move {
            comparison.lock().await.note_schema_changes(sink, &batch);
            Ok(())
        }
    })
}
