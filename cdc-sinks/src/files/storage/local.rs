use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use cdc_core::{Error, Result, async_trait};

use super::{Lock, Storage, trace};
use crate::file_mode::{FileMode, sync_name};

pub(super) struct Local {
    pub(super) root: PathBuf,
    pub(super) mode: FileMode,
}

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

fn write(path: &Path, content: &[u8], mode: FileMode) -> io::Result<()> {
    mode.create_folder_for(path)?;
    let mut file = mode.open(File::options().write(true).truncate(true), path)?;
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
        let (path, mode) = (self.root.join(path), self.mode);
        blocking(move || write(&path, &content, mode).and_then(|()| sync_name(&path))).await
    }

    async fn create(&self, path: &str, draft: &str, content: Bytes) -> Result<bool> {
        let (path, name, draft) = (self.root.join(path), draft.to_string(), self.root.join(draft));
        let mode = self.mode;
        blocking(move || {
            write(&draft, &content, mode)?;
            trace("draft", &name);
            mode.create_folder_for(&path)?;
            // Unlike a rename, a link never replaces a file.
            let is_new = unless(ErrorKind::AlreadyExists, fs::hard_link(&draft, &path))?.is_some();
            sync_name(&path)?;
            unless(ErrorKind::NotFound, fs::remove_file(&draft))?;
            Ok(is_new)
        })
        .await
    }

    async fn publish(&self, from: &str, to: &str) -> Result<()> {
        let (from, to, mode) = (self.root.join(from), self.root.join(to), self.mode);
        blocking(move || {
            mode.create_folder_for(&to)?;
            match fs::rename(&from, &to) {
                Err(error) if from.try_exists()? => Err(error),
                _ => sync_name(&to),
            }
        })
        .await
    }

    async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        let path = self.root.join(path);
        blocking(move || unless(ErrorKind::NotFound, fs::read(path).map(Bytes::from))).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let (folder, mut found) = (self.root.join(folder), Vec::new());
        blocking(move || walk(&folder, "", &mut found).map(|()| found)).await
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let path = self.root.join(path);
        blocking(move || unless(ErrorKind::NotFound, fs::remove_file(path)).map(drop)).await
    }

    async fn lock(&self, path: &str) -> Result<Lock> {
        let (path, mode) = (self.root.join(path), self.mode);
        blocking(move || {
            mode.create_folder_for(&path)?;
            let file = mode.open(File::options().append(true), &path)?;
            match file.try_lock() {
                Ok(()) => Ok(Lock::Held { _file: file }),
                Err(TryLockError::WouldBlock) => Ok(Lock::Busy),
                Err(TryLockError::Error(error)) => Err(error),
            }
        })
        .await
    }
}
