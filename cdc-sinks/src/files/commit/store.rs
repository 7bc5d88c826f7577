//! The manifests as the pipeline's offset store.

use std::sync::Arc;

use cdc_core::{Checkpoint, Error, Lease, OffsetStore, Result, StoreContext, async_trait};
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;

use super::{CheckpointStore, Journal, LatestCommit, Owner};
use crate::files::{
    catalog::Catalog,
    storage::{Folder, Location, Lock},
};

const REPORT: &str = "_cdc/report.json";
const REQUESTS: &str = "_cdc/requests";

/// What a lease hands to the sink: the journal, and until the sink opens, the catalog.
pub(in crate::files) type Claim = Arc<Mutex<Option<(Journal, Catalog)>>>;

pub(in crate::files) struct Store {
    location: Location,
    owner: Arc<Owner>,
    claim: Claim,
    folder: Mutex<Option<Folder>>,
}

impl Store {
    pub(in crate::files) fn new(location: Location, owner: Arc<Owner>, claim: Claim) -> Self {
        Self { location, owner, claim, folder: Mutex::default() }
    }

    async fn folder(&self) -> Result<Folder> {
        match &mut *self.folder.lock().await {
            Some(folder) => Ok(folder.clone()),
            none => Ok(none.insert(self.location.connect().await?).clone()),
        }
    }
}

fn name_of(request: &str) -> String {
    format!("{}.json", hex::encode(&Sha256::digest(request)[..16]))
}

fn checkpoint_of(latest: &mut LatestCommit, folder: &Folder) -> Result<Option<Checkpoint>> {
    if latest.manifest.checkpoint != CheckpointStore::OffsetStore {
        return Ok(latest.checkpoint.take());
    }
    Err(Error::fatal(format!("an offset store has the checkpoint of {}", folder.name())).with_hint(
        "go on with that store and exactly_once = false, or run `cdc remove` to start afresh",
    ))
}

#[async_trait]
impl OffsetStore for Store {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        // A connection that has hung would stay so.
        (*self.folder.lock().await, *self.claim.lock().await) = (None, None);
        let folder = self.folder().await?;
        let (journal, mut latest, lock) =
            self.owner.claim(folder.clone(), cx.pipeline(), true).await?;
        let saved = checkpoint_of(&mut latest, &folder);
        *self.claim.lock().await = Some((journal, latest.catalog));
        Ok(Box::new(FolderLease { saved, claim: self.claim.clone(), _lock: lock }))
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        let folder = self.folder().await?;
        let mut latest = LatestCommit::read(&folder).await?;
        latest.check_pipeline(&folder, cx.pipeline())?;
        checkpoint_of(&mut latest, &folder)
    }

    async fn add_request(&self, _: &StoreContext, request: &str) -> Result<()> {
        let path = format!("{REQUESTS}/{}", name_of(request));
        self.folder().await?.put(&path, request.to_string()).await
    }

    async fn requests(&self, _: &StoreContext) -> Result<Vec<String>> {
        let (folder, mut requests) = (self.folder().await?, Vec::new());
        for name in folder.list(REQUESTS).await? {
            let content = folder.get(&format!("{REQUESTS}/{name}")).await?.unwrap_or_default();
            // One that is still being written does not match its name.
            let request = String::from_utf8_lossy(&content).into_owned();
            requests.extend((name_of(&request) == name).then_some(request));
        }
        Ok(requests)
    }

    async fn remove_request(&self, _: &StoreContext, request: &str) -> Result<()> {
        self.folder().await?.delete(&format!("{REQUESTS}/{}", name_of(request))).await
    }

    async fn save_report(&self, _: &StoreContext, report: &str) -> Result<()> {
        self.folder().await?.put_quietly(REPORT, report.to_string()).await
    }

    async fn report(&self, _: &StoreContext) -> Result<Option<String>> {
        Ok(self.folder().await?.get(REPORT).await?.map(|it| String::from_utf8_lossy(&it).into()))
    }

    fn fences(&self) -> bool {
        self.location.local_path().is_none()
    }
}

struct FolderLease {
    saved: Result<Option<Checkpoint>>,
    claim: Claim,
    _lock: Lock,
}

impl FolderLease {
    async fn replace(&mut self, checkpoint: Option<&Checkpoint>) -> Result<()> {
        let mut claim = self.claim.lock().await;
        let (journal, _) = claim.as_mut().ok_or_else(|| Error::transient("the lease has ended"))?;
        match checkpoint {
            Some(_) => journal.commit(checkpoint, None, journal.version()).await?,
            None => journal.clear_checkpoint().await?,
        }
        self.saved = Ok(checkpoint.cloned());
        Ok(())
    }
}

#[async_trait]
impl Lease for FolderLease {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        self.saved.clone()
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.replace(Some(checkpoint)).await
    }

    async fn clear(&mut self) -> Result<()> {
        self.replace(None).await
    }
}
