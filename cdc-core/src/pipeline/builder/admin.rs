//! What can be done with a pipeline's description without running it.

use std::{sync::Arc, time::Duration};

use super::{PipelineBuilder, mode, no_source};
use crate::{
    AdminContext, Checkpoint, Error, Finding, MemoryOffsetStore, OffsetStore, Result, SnapshotMode,
    Source, StoreContext,
    pipeline::check::{check_source, peek},
    snapshot::{NoTables, Requests},
    transform::{needs_vetting, vet},
};

/// How long a removal waits for the pipeline's owner to let go.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(2);

type Administered = (Box<dyn Source>, Option<Arc<dyn OffsetStore>>, AdminContext);

impl PipelineBuilder {
    /// Reports everything that is wrong for capture, each with its fix. It changes nothing, and
    /// can be used beside a running pipeline.
    pub async fn check(mut self) -> Result<Vec<Finding>> {
        let (mode, transforms) = (self.snapshot_mode, std::mem::take(&mut self.transforms));
        let (views, reader) = self.attach_views()?;
        let (mut source, store, cx) = self.for_admin()?;
        let (findings, saved) = check_source(&mut *source, store.as_deref(), &cx).await?;
        let mut findings: Vec<_> =
            findings.into_iter().map(|finding| finding.under(mode)).collect();
        let reader = reader.unwrap_or_else(|| Arc::new(NoTables));
        let vetting = async {
            views.open(&mut views.each.lock().await, reader.clone(), &cx).await?;
            if !needs_vetting(&transforms, saved.as_ref()) {
                return Ok(());
            }
            let inventory = reader.inventory(&cx).await?;
            vet(&transforms, inventory, (&*reader, &views.outlines()), saved.as_ref(), &cx)
        };
        if !findings.iter().any(Finding::is_error) {
            findings.extend(vetting.await.err().map(Finding::from_error).transpose()?);
        }
        Ok(findings)
    }

    /// The saved checkpoint of a pipeline that is stopped, or that another process runs.
    pub async fn checkpoint(self) -> Result<Option<Checkpoint>> {
        let (_, store, cx) = self.for_admin()?;
        peek(store.as_deref(), &cx).await
    }

    /// As [`snapshot`](crate::Pipeline::snapshot), for a pipeline that is stopped or that another
    /// process runs.
    pub async fn request_snapshot(
        mut self,
        tables: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        let (_, reader) = self.attach_views()?;
        let (_, store, cx) = self.for_admin()?;
        let store = store
            .ok_or_else(|| Error::fatal("the pipeline has no offset store to hold the request"))?;
        Requests::new(&cx.pipeline, reader, store)
            .add(tables.into_iter().map(Into::into).collect())
            .await
    }

    /// Removes what the source has created on its server, such as a replication slot, and then
    /// the checkpoint. The next run is a first run. It fails if the pipeline is running.
    pub async fn remove(self) -> Result<()> {
        let (mut source, store, cx) = self.for_admin()?;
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
        lease.clear().await?;
        lease.close().await;
        Ok(())
    }

    fn for_admin(mut self) -> Result<Administered> {
        self.promote_only_sink();
        let store = self.store.or_else(|| self.exactly_once.first()?.offset_store());
        let takes_snapshots = mode(self.snapshot_mode, store.is_none()) != SnapshotMode::Never;
        let cx = AdminContext {
            pipeline: self.name,
            is_ephemeral: store.is_none(),
            takes_snapshots,
            resume_from: None,
        };
        Ok((self.source.ok_or_else(no_source)?, store, cx))
    }
}
