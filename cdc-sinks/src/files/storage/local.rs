use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use cdc_core::{Error, Result, async_trait};

use super::{Lock, Storage, trace};

pub(super) struct Local(pub(super) PathBuf);

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    use ErrorKind::*;
    let outcome = tokio::task::spawn_blocking(work).await.map_err(Error::fatal)?;
    outcome.map_err(|cause| match cause.kind() {
        PermissionDenied | NotADirectory | IsADirectory | ReadOnlyFilesystem | InvalidFilename
        | InvalidInput | Unsupported => Error::fatal(cause),
        _ => Error::transient(cause),
    })
}

fn unless<T>(expected: ErrorKind, outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == expected => Ok(None),
        other => other.map(Some),
    }
}

/// A name survives a power cut only once its folder is synced.
fn sync_name(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

fn make_folder_for(path: &Path) -> io::Result<()> {
    let Some(folder) = path.parent().filter(|folder| !folder.exists()) else { return Ok(()) };
    make_folder_for(folder)?;
    unless(ErrorKind::AlreadyExists, fs::create_dir(folder))?;
    sync_name(folder)
}

fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    make_folder_for(path)?;
    let mut file = File::create(path)?;
    file.write_all(content)?;
    file.sync_all()
}

fn walk(folder: &Path, prefix: &str, found: &mut Vec<String>) -> io::Result<()> {
    for entry in unless(ErrorKind::NotFound, fs::read_dir(folder))?.into_iter().flatten() {
        let entry = entry?;
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        match entry.file_type()?.is_dir() {
            true => walk(&entry.path(), &format!("{name}/"), found)?,
            false => found.push(name),
        }
    }
    Ok(())
}

#[async_trait]
impl Storage for Local {
    async fn put(&self, path: &str, content: Bytes) -> Result<()> {
        let path = self.0.join(path);
        blocking(move || write(&path, &content).and_then(|()| sync_name(&path))).await
    }

    async fn create(&self, path: &str, draft: &str, content: Bytes) -> Result<bool> {
        let (path, name, draft) = (self.0.join(path), draft.to_string(), self.0.join(draft));
        blocking(move || {
            write(&draft, &content)?;
            trace("draft", &name);
            make_folder_for(&path)?;
            // Unlike a rename, a link never replaces a file.
            let is_new = unless(ErrorKind::AlreadyExists, fs::hard_link(&draft, &path))?.is_some();
            sync_name(&path)?;
            unless(ErrorKind::NotFound, fs::remove_file(&draft))?;
            Ok(is_new)
        })
        .await
    }

    async fn publish(&self, from: &str, to: &str) -> Result<()> {
        let (from, to) = (self.0.join(from), self.0.join(to));
        blocking(move || {
            make_folder_for(&to)?;
            match fs::rename(&from, &to) {
                Err(error) if from.try_exists()? => Err(error),
                _ => sync_name(&to),
            }
        })
        .await
    }

    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let path = self.0.join(path);
        blocking(move || unless(ErrorKind::NotFound, fs::read(path).map(Bytes::from))).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let (folder, mut found) = (self.0.join(folder), Vec::new());
        blocking(move || walk(&folder, "", &mut found).map(|()| found)).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let path = self.0.join(path);
        blocking(move || unless(ErrorKind::NotFound, fs::remove_file(path)).map(drop)).await
    }

    async fn lock(&self, path: &str) -> Result<Lock> {
        let path = self.0.join(path);
        blocking(move || {
            make_folder_for(&path)?;
            let file = File::options().create(true).append(true).open(path)?;
            match file.try_lock() {
                Ok(()) => Ok(Lock::Held { _file: file }),
                Err(TryLockError::WouldBlock) => Ok(Lock::Busy),
                Err(TryLockError::Error(error)) => Err(error),
            }
        })
        .await
    }
}
