//! The owner's side of the protocol.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use cdc_core::{Checkpoint, Error, Result};
use futures::{StreamExt, TryStreamExt, stream};

use super::manifest::{
    self, CheckpointStore, FORMAT, LatestCommit, Manifest, Move, PARTS, STAGING,
};
use crate::files::{
    catalog::Catalog,
    open_files::FinishedFile,
    storage::{Folder, Lock},
};

const LOCK: &str = "_cdc/lock";
const LOCK_POLL: Duration = Duration::from_millis(100);
/// A listing that overlaps a commit can miss both the new manifest and the pruned one.
const KEPT_MANIFESTS: usize = 3;
const CONCURRENT_REQUESTS: usize = 16;

/// This process, across its recoveries.
pub(in crate::files) struct Owner {
    signature: String,
    has_owned: AtomicBool,
}

impl Owner {
    pub(in crate::files) fn new() -> Arc<Self> {
        let signature = format!("process {} ({:016x})", std::process::id(), fastrand::u64(..));
        Arc::new(Self { signature, has_owned: false.into() })
    }

    /// Takes the folder, and finishes or discards what its last owner left. Where there is no lock
    /// to wait for, one that `yields` does not take it back from a successor.
    pub(in crate::files) async fn claim(
        &self,
        folder: Folder,
        pipeline: &str,
        yields: bool,
    ) -> Result<(Journal, LatestCommit, Lock)> {
        // A pipeline that does not own this folder fails now, and not after waiting for the lock.
        LatestCommit::read(&folder).await?.check_pipeline(&folder, pipeline)?;
        let lock = lock(&folder).await?;
        let latest = LatestCommit::read(&folder).await?;
        latest.check_pipeline(&folder, pipeline)?;
        if self.has_owned.load(Ordering::Relaxed) {
            if latest.number == 0 {
                return Err(Error::fatal(format!("{}/_cdc has vanished", folder.name()))
                    .with_hint("restore it, or start afresh in an empty folder"));
            }
            let other = &latest.manifest.owner;
            if yields && *other != self.signature && matches!(lock, Lock::Unsupported) {
                let problem = format!("this process is fenced: {other:.100} has taken over");
                return Err(
                    Error::fatal(problem).with_hint("run one process at a time for a folder")
                );
            }
        }
        let manifest = Manifest {
            format: FORMAT,
            pipeline: pipeline.into(),
            owner: self.signature.clone(),
            ..latest.manifest.clone()
        };
        let mut journal = Journal {
            folder,
            epoch: latest.number + 1,
            number: latest.number,
            token: fastrand::u32(..),
            names: 0,
            manifest: manifest.clone(),
            schemas_id: latest.checkpoint.as_ref().map(|it| it.schemas_id().into()),
            staged: Vec::new(),
        };
        journal.append(manifest).await?;
        self.has_owned.store(true, Ordering::Relaxed);
        journal.prove_fencing().await?;
        journal.discard_leftovers().await?;
        Ok((journal, latest, lock))
    }
}

async fn lock(folder: &Folder) -> Result<Lock> {
    let mut has_waited = false;
    loop {
        match folder.lock(LOCK).await? {
            Lock::Busy if std::mem::replace(&mut has_waited, true) => {}
            Lock::Busy => {
                tracing::info!("waiting until another process lets go of {}", folder.name())
            }
            lock => return Ok(lock),
        }
        tokio::time::sleep(LOCK_POLL).await;
    }
}

async fn each(steps: Vec<impl Future<Output = Result<()>>>) -> Result<()> {
    stream::iter(steps).buffer_unordered(CONCURRENT_REQUESTS).try_collect().await
}

/// After an error or a cancelled call, the folder must be claimed again.
pub(in crate::files) struct Journal {
    folder: Folder,
    epoch: u64,
    /// That of `manifest`.
    number: u64,
    /// Keeps names apart if two processes go for one epoch, or the manifests have been lost.
    token: u32,
    names: u64,
    manifest: Manifest,
    schemas_id: Option<String>,
    /// Each file's name, with its partition's folder.
    staged: Vec<(String, String)>,
}

impl Journal {
    fn new_name(&mut self, extension: &str) -> String {
        self.names += 1;
        format!("{}-{:08x}-{}.{extension}", self.epoch, self.token, self.names)
    }

    /// The highest version of any committed record.
    pub(in crate::files) fn version(&self) -> u64 {
        self.manifest.version
    }

    pub(in crate::files) async fn stage(&mut self, files: Vec<FinishedFile>) -> Result<()> {
        let (folder, mut uploads) = (&self.folder.clone(), Vec::new());
        for FinishedFile { partition, extension, content } in files {
            let name = self.new_name(&extension);
            let path = format!("{STAGING}/{name}");
            uploads.push(async move { folder.put(&path, content).await });
            self.staged.push((name, partition));
        }
        each(uploads).await
    }

    /// Commits the staged files, and the catalog if it has changed. With no checkpoint, the
    /// pipeline's offset store has it.
    pub(in crate::files) async fn commit(
        &mut self,
        checkpoint: Option<&Checkpoint>,
        catalog: Option<&Catalog>,
        version: u64,
    ) -> Result<()> {
        let mut next = Manifest { version, ..self.manifest.clone() };
        next.checkpoint = match (checkpoint, next.checkpoint) {
            (None, _) => CheckpointStore::OffsetStore,
            (Some(new), CheckpointStore::Manifest { schemas, .. })
                if self.schemas_id.as_deref() == Some(new.schemas_id()) =>
            {
                CheckpointStore::Manifest { state: new.state(), schemas }
            }
            (Some(new), _) => {
                self.schemas_id = Some(new.schemas_id().into());
                let schemas = self.put_part("schemas", new.schemas().into()).await?;
                CheckpointStore::Manifest { state: new.state(), schemas }
            }
        };
        if let Some(catalog) = catalog {
            let json = serde_json::to_vec(catalog).map_err(Error::fatal)?;
            next.catalog = Some(self.put_part("tables.json", json).await?);
        }
        let number = self.number + 1;
        next.files.extend(self.staged.drain(..).map(|(staged, partition)| Move {
            path: format!("{partition}/{number:010}-{staged}"),
            staged,
        }));
        if next.files.is_empty() && catalog.is_none() && next.checkpoint == self.manifest.checkpoint
        {
            return Ok(());
        }
        self.append(next).await
    }

    pub(super) async fn clear_checkpoint(&mut self) -> Result<()> {
        self.append(Manifest { checkpoint: CheckpointStore::Nobody, ..self.manifest.clone() }).await
    }

    async fn put_part(&mut self, extension: &str, content: Vec<u8>) -> Result<String> {
        let name = self.new_name(extension);
        self.folder.put(&format!("{PARTS}/{name}"), content).await.map(|()| name)
    }

    async fn create(&mut self, number: u64, manifest: &Manifest) -> Result<bool> {
        let json = Bytes::from(serde_json::to_vec(manifest).map_err(Error::fatal)?);
        let draft = format!("{STAGING}/{}", self.new_name("json"));
        self.folder.create(&manifest::path_of(number), &draft, json).await
    }

    async fn append(&mut self, mut next: Manifest) -> Result<()> {
        let number = self.number + 1;
        let is_created = self.create(number, &next).await?;
        let folder = &self.folder;
        let numbers = manifest::numbers(folder).await?;
        if !is_created || numbers.last() != Some(&number) {
            return Err(overtaken(folder));
        }
        let publish = async |Move { staged, path }| {
            folder.publish(&format!("{STAGING}/{staged}"), &path).await
        };
        each(next.files.drain(..).map(&publish).collect()).await?;

        let old = numbers.iter().rev().skip(KEPT_MANIFESTS).map(|it| manifest::path_of(*it));
        let replaced = self.manifest.parts().filter(|part| next.parts().all(|it| it != *part));
        self.delete(old.chain(replaced.map(|name| format!("{PARTS}/{name}"))).collect()).await?;
        (self.number, self.manifest) = (number, next);
        Ok(())
    }

    async fn delete(&self, paths: Vec<String>) -> Result<()> {
        each(paths.iter().map(|path| self.folder.delete(path)).collect()).await
    }

    /// Some servers like S3 ignore `If-None-Match`. The same manifest over itself does no harm.
    async fn prove_fencing(&mut self) -> Result<()> {
        let Some(json) = self.folder.get(&manifest::path_of(self.number)).await? else {
            return Err(overtaken(&self.folder));
        };
        let draft = format!("{STAGING}/{}", self.new_name("json"));
        if self.folder.create(&manifest::path_of(self.number), &draft, json).await? {
            self.check_ownership().await?;
            let problem = format!("{} overwrites a file when told not to", self.folder.name());
            return Err(Error::fatal(problem).with_hint("use a server with conditional writes"));
        }
        Ok(())
    }

    async fn discard_leftovers(&self) -> Result<()> {
        let is_older = |name: &String| {
            let epoch = name.split('-').next().and_then(|epoch| epoch.parse::<u64>().ok());
            epoch.is_some_and(|epoch| epoch < self.epoch)
        };
        for place in [STAGING, PARTS] {
            let mut names = self.folder.list(place).await?;
            names.retain(|name| is_older(name) && self.manifest.parts().all(|part| part != name));
            self.delete(names.iter().map(|name| format!("{place}/{name}")).collect()).await?;
        }
        Ok(())
    }

    async fn check_ownership(&self) -> Result<()> {
        let is_latest = manifest::numbers(&self.folder).await?.last() == Some(&self.number);
        is_latest.then_some(()).ok_or_else(|| overtaken(&self.folder))
    }
}

/// It is transient, since the manifest may be this process's own, from a request that was repeated.
fn overtaken(folder: &Folder) -> Error {
    Error::transient(format!("{} has a manifest that this process did not expect", folder.name()))
}
