//! The events that could not be delivered, each in a file of its own.

use std::{
    fs,
    path::{Path, PathBuf},
};

use cdc_core::{Batch, Error, Result};

use super::{
    disk::{create_folder, damaged, failed, files, if_found, replace},
    events::{Decoder, Encoder},
    records::{Record, read_body},
};

const FOLDER: &str = "aside";
pub(super) const RESTING: &str = "event";
/// A file is renamed to this to ask for another try, so any process can ask.
pub(super) const WANTED: &str = "retry";

pub(super) fn list(spool: &Path, extensions: &[&str]) -> Result<Vec<PathBuf>> {
    files(&spool.join(FOLDER), extensions)
}

/// Returns the file's size. A replay has the same `name`, and so leaves no second file.
pub(super) fn store(spool: &Path, name: &str, batch: &Batch, reason: &Error) -> Result<u64> {
    let mut bytes = Vec::new();
    Encoder::default().encode(batch, &mut bytes)?;
    Record::Reason(&reason.to_string()).append(&[], &mut bytes)?;
    create_folder(&spool.join(FOLDER))?;
    replace(&spool.join(FOLDER), &format!("{name}.{RESTING}"), &bytes).map(|()| bytes.len() as u64)
}

/// Gives the event and the reason, unless the file has gone.
pub(super) fn load(path: &Path) -> Result<Option<(Batch, String)>> {
    let Some(bytes) = if_found(fs::read(path))? else { return Ok(None) };
    let (mut rest, mut body, mut decoder, mut batch) =
        (&bytes[..], Vec::new(), Decoder::default(), Batch::default());
    while read_body(&mut rest, &mut body)?.is_some() {
        match Record::parse(&body)? {
            (Record::Table(table), _) => decoder.learn(table)?,
            (Record::Events, items) => batch = decoder.decode(items)?,
            (Record::Reason(reason), _) => return Ok(Some((batch, reason.into()))),
            _ => {}
        }
    }
    Err(damaged(format_args!("{} is unsound", path.display()))
        .with_hint("restore or remove that file"))
}

pub(super) fn size(spool: &Path) -> Result<u64> {
    let sizes =
        list(spool, &[RESTING, WANTED])?.into_iter().map(|path| if_found(fs::metadata(path)));
    sizes.map(|found| Ok(found?.map_or(0, |it| it.len()))).sum()
}

pub(super) fn ask_again(spool: &Path) -> Result<usize> {
    let resting = list(spool, &[RESTING])?;
    resting
        .iter()
        .try_for_each(|path| fs::rename(path, path.with_extension(WANTED)))
        .map_err(failed)?;
    Ok(list(spool, &[WANTED])?.len().max(resting.len()))
}
