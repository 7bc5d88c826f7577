//! File operations that survive a power cut, off the executor.

use std::{
    fs::{self, File, OpenOptions, Permissions},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use cdc_core::{Error, Result};

pub(super) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::fatal)?
}

/// A full or failing disk may recover, and the rest needs a person.
pub(super) fn failed(cause: io::Error) -> Error {
    use io::ErrorKind::*;
    match cause.kind() {
        PermissionDenied | ReadOnlyFilesystem | NotADirectory | IsADirectory | AlreadyExists
        | InvalidFilename | InvalidInput | NotFound => Error::fatal(cause),
        _ => Error::transient(cause),
    }
}

pub(super) fn damaged(what: impl std::fmt::Display) -> Error {
    Error::fatal(format!("it is damaged: {what}"))
        .with_hint("restore its files, or else move its folder away and have the tables read again")
}

pub(super) fn sync_folder(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(failed)
}

/// A spool holds rows, so only its owner may read it.
pub(super) fn private_file() -> OpenOptions {
    File::options().create(true).mode(0o600).clone()
}

pub(super) fn create_folder(folder: &Path) -> Result<()> {
    let folder = std::path::absolute(folder).map_err(failed)?;
    let missing = folder.ancestors().take_while(|it| !it.exists()).count();
    fs::create_dir_all(&folder).map_err(failed)?;
    // A mounted volume may belong to another user. The files are private either way.
    let _ = fs::set_permissions(&folder, Permissions::from_mode(0o700));
    folder.ancestors().skip(1).take(missing).try_for_each(sync_folder)
}

/// A reader finds it whole or not at all.
pub(super) fn replace(folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let staged = folder.join("staged.tmp");
    let write = || {
        let mut file = private_file().write(true).truncate(true).open(&staged)?;
        file.write_all(bytes)?;
        file.sync_data()?;
        fs::rename(&staged, folder.join(name))
    };
    write().map_err(failed)?;
    sync_folder(folder)
}

/// In the order of their names. A missing folder has none.
pub(super) fn files(folder: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let Some(entries) = if_found(fs::read_dir(folder))? else { return Ok(Vec::new()) };
    let mut paths =
        entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>().map_err(failed)?;
    paths.retain(|path| {
        path.extension().is_some_and(|it| extensions.iter().any(|wanted| it == *wanted))
    });
    paths.sort();
    Ok(paths)
}

pub(super) fn if_found<T>(outcome: io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some).map_err(failed),
    }
}
