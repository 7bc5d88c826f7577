//! A save writes the schemas under a name made from their content, then renames the new state over
//! the old, and only then removes the old schemas. Wherever it is cut short, the state on disk
//! names a schemas file that is whole.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;

use super::{Lease, OffsetStore, StoreContext};
use crate::{
    blocking::unblock,
    check::Finding,
    checkpoint::{Checkpoint, digest},
    error::{Error, Result},
};

const STATE: &str = "checkpoint.json";
const REPORT: &str = "report.json";
const LOCK: &str = "lock";
const SCHEMAS_PREFIX: &str = "schemas-";
const REQUEST_PREFIX: &str = "request-";
const LOCK_POLL: Duration = Duration::from_millis(100);

/// Keeps each pipeline's checkpoint in a folder named after it.
///
/// Ownership is a file lock, so it excludes other processes on the same machine and ends with the
/// process that holds it. Only their owner can read the files and folders that it makes.
#[derive(Clone, Debug)]
pub struct FileOffsetStore {
    root: PathBuf,
}

impl FileOffsetStore {
    /// A store under `root`, which is created when first needed.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Percent-encodes the name, so that no name is a path.
    fn folder(&self, cx: &StoreContext) -> PathBuf {
        let encoded = cx.pipeline().bytes().map(|byte| match byte {
            b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'-' => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        });
        self.root.join(encoded.collect::<String>())
    }

    async fn in_folder<T: Send + 'static>(
        &self,
        cx: &StoreContext,
        work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = self.folder(cx);
        unblock(move || work(&folder).map_err(|cause| failed(&folder, cause))).await
    }
}

#[async_trait]
impl OffsetStore for FileOffsetStore {
    async fn acquire(&self, cx: &StoreContext) -> Result<Box<dyn Lease>> {
        let mut announced = false;
        loop {
            if let Some(owned) = self.in_folder(cx, LockedFolder::try_lock).await? {
                return Ok(Box::new(FileLease(Arc::new(owned))));
            }
            if !std::mem::replace(&mut announced, true) {
                tracing::info!(
                    "another process owns {}; waiting for it",
                    self.folder(cx).display()
                );
            }
            tokio::time::sleep(LOCK_POLL).await;
        }
    }

    async fn peek(&self, cx: &StoreContext) -> Result<Option<Checkpoint>> {
        let folder = self.folder(cx);
        unblock(move || load(&folder)).await
    }

    async fn add_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        let (name, request) = (request_name(request), request.to_string());
        self.in_folder(cx, move |folder| {
            create_durable_folder(&std::path::absolute(folder)?)?;
            replace(folder, &format!("staged-{name}"), &name, &request)
        })
        .await
    }

    async fn requests(&self, cx: &StoreContext) -> Result<Vec<String>> {
        self.in_folder(cx, |folder| {
            let files = if_found(files(folder, |name| name.starts_with(REQUEST_PREFIX)))?;
            let read = |file| if_found(fs::read_to_string(file)).transpose();
            files.into_iter().flatten().filter_map(read).collect()
        })
        .await
    }

    async fn remove_request(&self, cx: &StoreContext, request: &str) -> Result<()> {
        let name = request_name(request);
        self.in_folder(cx, move |folder| if_found(fs::remove_file(folder.join(name))).map(drop))
            .await
    }

    async fn save_report(&self, cx: &StoreContext, report: &str) -> Result<()> {
        let report = report.to_string();
        self.in_folder(cx, move |folder| {
            let staged = folder.join(format!("staged-{REPORT}"));
            create_private(&staged)?.write_all(report.as_bytes())?;
            fs::rename(staged, folder.join(REPORT))
        })
        .await
    }

    async fn report(&self, cx: &StoreContext) -> Result<Option<String>> {
        let bytes = self.in_folder(cx, |folder| if_found(fs::read(folder.join(REPORT)))).await?;
        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    async fn check(&self, cx: &StoreContext) -> Result<Vec<Finding>> {
        Ok(Finding::unless_writable(self.folder(cx)).await.into_iter().collect())
    }
}

/// A save in progress holds a clone, so the lock outlives a lease that is dropped during one.
struct FileLease(Arc<LockedFolder>);

#[async_trait]
impl Lease for FileLease {
    async fn load(&mut self) -> Result<Option<Checkpoint>> {
        let owned = self.0.clone();
        unblock(move || load(&owned.folder)).await
    }

    async fn save(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let (owned, checkpoint) = (self.0.clone(), checkpoint.clone());
        unblock(move || owned.save(&checkpoint).map_err(|cause| failed(&owned.folder, cause))).await
    }

    async fn clear(&mut self) -> Result<()> {
        let owned = self.0.clone();
        unblock(move || owned.clear().map_err(|cause| failed(&owned.folder, cause))).await
    }
}

struct LockedFolder {
    folder: PathBuf,
    lock: File,
}

impl LockedFolder {
    fn try_lock(folder: &Path) -> io::Result<Option<Self>> {
        create_durable_folder(&std::path::absolute(folder)?)?;
        let lock = File::options().create(true).append(true).mode(0o600).open(folder.join(LOCK))?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(Self { folder: folder.into(), lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    }

    fn save(&self, checkpoint: &Checkpoint) -> io::Result<()> {
        // A lock file that someone removed no longer keeps anyone out.
        let ours = self.lock.metadata()?.ino();
        if !fs::metadata(self.folder.join(LOCK)).is_ok_and(|current| current.ino() == ours) {
            return Err(io::Error::other(
                "the lock was lost, and another process may have taken over",
            ));
        }

        let schemas = schemas_name(checkpoint.schemas_id());
        let schemas_changed = !self.folder.join(&schemas).try_exists()?;
        if schemas_changed {
            self.replace(&schemas, checkpoint.schemas())?;
        }
        self.replace(STATE, &(checkpoint.state() + "\n"))?;
        if schemas_changed {
            self.remove(|name| name.starts_with(SCHEMAS_PREFIX) && name != schemas)?;
        }
        Ok(())
    }

    fn clear(&self) -> io::Result<()> {
        self.remove(|name| name == STATE || name == REPORT)?;
        File::open(&self.folder)?.sync_all()?;
        self.remove(|name| name.starts_with(SCHEMAS_PREFIX))
    }

    fn remove(&self, is_unwanted: impl Fn(&str) -> bool) -> io::Result<()> {
        files(&self.folder, is_unwanted)?.into_iter().try_for_each(fs::remove_file)
    }

    fn replace(&self, name: &str, text: &str) -> io::Result<()> {
        replace(&self.folder, "staged.tmp", name, text)
    }
}

fn files(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> io::Result<Vec<PathBuf>> {
    let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| entry.file_name().to_str().is_some_and(&is_wanted));
    Ok(entries.iter().map(fs::DirEntry::path).collect())
}

fn replace(folder: &Path, staged: &str, name: &str, text: &str) -> io::Result<()> {
    let mut file = create_private(&folder.join(staged))?;
    file.write_all(text.as_bytes())?;
    file.sync_data()?;
    fs::rename(folder.join(staged), folder.join(name))?;
    File::open(folder)?.sync_all()
}

/// A checkpoint has keys of rows in it, and a report may quote a value.
fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn request_name(request: &str) -> String {
    format!("{REQUEST_PREFIX}{}.json", digest(request))
}

/// A folder that a power cut took away would look like a first run, which skips to the log's head.
fn create_durable_folder(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_durable_folder(parent)?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    File::open(parent)?.sync_all()
}

fn schemas_name(id: &str) -> String {
    format!("{SCHEMAS_PREFIX}{id}.json")
}

fn load(folder: &Path) -> Result<Option<Checkpoint>> {
    let read = |name: &str| {
        if_found(fs::read_to_string(folder.join(name))).map_err(|cause| failed(folder, cause))
    };
    let in_folder = |error: Error| error.context(format_args!("offset store {}", folder.display()));
    while let Some(state) = read(STATE)? {
        let name = schemas_name(&Checkpoint::schemas_id_in(&state).map_err(in_folder)?);
        if let Some(schemas) = read(&name)? {
            return Checkpoint::restore(&state, schemas).map(Some).map_err(in_folder);
        }
        // The owner may have saved between the two reads.
        if read(STATE)? == Some(state) {
            return Err(in_folder(Error::fatal(format!("{name} is missing"))));
        }
    }
    Ok(None)
}

fn failed(folder: &Path, cause: io::Error) -> Error {
    use io::ErrorKind::*;
    let error = match cause.kind() {
        PermissionDenied | ReadOnlyFilesystem | NotADirectory | IsADirectory | AlreadyExists
        | InvalidFilename | InvalidInput | InvalidData => Error::fatal(cause),
        _ => Error::transient(cause),
    };
    error.context(format_args!("offset store {}", folder.display()))
}
