//! What can be done with a pipeline's description without running it.

use std::{sync::Arc, time::Duration};

use super::{PipelineBuilder, mode, no_source};
use crate::{
    AdminContext, Error, Finding, MemoryOffsetStore, OffsetStore, Plan, Result, SnapshotMode,
    Status, StoreContext, TableSchema,
    pipeline::{
        check::{check_source, check_store, findings_of},
        monitor::look_up,
    },
    snapshot::{NoTables, Requests},
    transform::{needs_vetting, vet},
};

/// How long a removal waits for the pipeline's owner to let go.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(2);

impl PipelineBuilder {
    /// Reports everything that is wrong with the source, the offset store and the sinks, each with
    /// its fix. It changes nothing, and can be used beside a running pipeline.
    pub async fn check(mut self) -> Result<Vec<Finding>> {
        let (store, mut cx) = self.for_admin();
        let mut findings = match &store {
            Some(store) => check_store(&**store, &cx).await,
            None => Vec::new(),
        };
        let store = store.filter(|_| !findings.iter().any(Finding::is_error));
        cx.tables = self.check_capture(store.as_deref(), &cx, &mut findings).await?;
        let plain = (1..).map(|number| format!("sink {number}")).zip(&mut self.sinks);
        let last = self.exactly_once.iter_mut().map(|sink| ("exactly-once sink".to_string(), sink));
        for (label, sink) in plain.chain(last) {
            findings.extend(findings_of(&label, sink.check(&cx).await));
        }
        Ok(findings)
    }

    /// Returns the tables as the sinks would get them, unless something prevents that.
    async fn check_capture(
        &mut self,
        store: Option<&dyn OffsetStore>,
        cx: &AdminContext,
        findings: &mut Vec<Finding>,
    ) -> Result<Vec<Arc<TableSchema>>> {
        let (views, reader) = self.attach_views()?;
        let source = self.source.as_deref_mut().ok_or_else(no_source)?;
        let (found, saved) = check_source(source, store, cx).await?;
        let found: Vec<_> = found.into_iter().map(|it| it.under(self.snapshot_mode)).collect();
        let is_prevented = found.iter().any(Finding::is_error);
        findings.extend(found);
        if is_prevented {
            return Ok(Vec::new());
        }
        let (reader, transforms) =
            (reader.unwrap_or_else(|| Arc::new(NoTables)), std::mem::take(&mut self.transforms));
        let planning = async move {
            views.open(&mut views.each.lock().await, reader.clone(), cx).await?;
            let (mut inventory, outlines) = (reader.inventory(cx).await?, views.outlines());
            if needs_vetting(&transforms, saved.as_ref()) {
                vet(&transforms, inventory.clone(), (&*reader, &outlines), saved.as_ref(), cx)?;
            }
            outlines.present(&mut inventory);
            let mut plan = Plan::new(inventory.tables, &outlines, &transforms)?.deliverable()?;
            Ok(plan.tables().iter().map(|table| table.schema().clone()).collect())
        };
        planning.await.or_else(|error| {
            findings.push(Finding::if_fatal(error)?);
            Ok(Vec::new())
        })
    }

    /// The status of a pipeline that is stopped, or that another process runs. Its counts are those
    /// that its owner last left in the offset store, which it does every five seconds.
    pub async fn status(mut self) -> Result<Status> {
        let store = self.for_admin().0.ok_or_else(|| {
            Error::fatal(
                "the pipeline has no offset store, so only its own process knows its status",
            )
        })?;
        let reader = self.source.as_mut().and_then(|source| source.tables());
        look_up(&Requests::new(&self.name, reader, store)).await
    }

    /// As [`snapshot`](crate::Pipeline::snapshot), for a pipeline that is stopped or that another
    /// process runs.
    pub async fn request_snapshot(
        mut self,
        tables: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<()> {
        let (_, reader) = self.attach_views()?;
        let (store, cx) = self.for_admin();
        let store = store
            .ok_or_else(|| Error::fatal("the pipeline has no offset store to hold the request"))?;
        Requests::new(&cx.pipeline, reader, store)
            .add(tables.into_iter().map(|it| it.as_ref().into()).collect())
            .await
    }

    /// Removes what the source has created on its server, such as a replication slot, and then
    /// the checkpoint. The next run is a first run. It fails if the pipeline is running.
    pub async fn remove(mut self) -> Result<()> {
        let (store, cx) = self.for_admin();
        let mut source = self.source.ok_or_else(no_source)?;
        let store = store.unwrap_or_else(|| Arc::new(MemoryOffsetStore::new()));
        let owner = StoreContext::new(&cx.pipeline);
        let Ok(lease) = tokio::time::timeout(REMOVAL_PATIENCE, store.acquire(&owner)).await else {
            // The store may only be out of reach.
            store.peek(&owner).await?;
            return Err(Error::fatal("the pipeline is running").with_hint("stop it first"));
        };
        let mut lease = lease?;
        source.remove(&cx).await?;
        for request in store.requests(&owner).await? {
            store.remove_request(&owner, &request).await?;
        }
        if store.report(&owner).await?.is_some() {
            store.save_report(&owner, "").await?;
        }
        lease.clear().await?;
        lease.close().await;
        Ok(())
    }

    pub(super) fn for_admin(&mut self) -> (Option<Arc<dyn OffsetStore>>, AdminContext) {
        self.promote_only_sink();
        let store = self.store.clone().or_else(|| self.exactly_once.first()?.offset_store());
        let takes_snapshots = mode(self.snapshot_mode, store.is_none()) != SnapshotMode::Never;
        let mut cx = AdminContext::new(&self.name, store.is_none(), takes_snapshots);
        cx.has_transforms = !self.transforms.is_empty();
        (store, cx)
    }
}
