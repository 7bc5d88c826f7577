//! Which slot and publications a pipeline uses, and whose they are.

use cdc_core::{Error, Result};

pub(crate) const LOST_LOG_HINT: &str = "the changes since the checkpoint cannot be read. Set snapshot = \
    \"when_needed\" (SnapshotMode::WhenNeeded), which starts with a new slot and re-snapshots every table";
/// Followed by the key of the advisory lock that its user holds.
pub(crate) const TEMPORARY_PREFIX: &str = "cdc_tmp$";
const UPDATES_SUFFIX: &str = "$updates";
/// Leaves room for the prefix, a checksum and the suffix within the server's 63 bytes.
const LONGEST_STEM: usize = 42;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The user or the owner made it, and it is never altered or removed.
    Given,
    /// It is named after the pipeline.
    Pipeline,
    /// It ends with the connection, which holds the advisory lock with this key.
    Temporary(u64),
}

pub(crate) struct Names {
    pub(crate) slot: String,
    pub(crate) slot_origin: Origin,
    /// The given one. Or else one for inserts and truncates, and one for updates and deletes.
    pub(crate) publications: Vec<String>,
    pub(crate) publication_origin: Origin,
}

impl Names {
    pub(crate) fn new(
        pipeline: &str,
        is_ephemeral: bool,
        slot: Option<&str>,
        publication: Option<&str>,
    ) -> Result<Self> {
        if slot.is_some() && publication.is_none() {
            return Err(Error::fatal("an existing slot needs an existing publication")
                .with_hint("name the publication too, or name neither and have both created"));
        }
        let key = fastrand::u64(..1 << 59);
        let (origin, own_slot, stem) = match is_ephemeral {
            true => (
                Origin::Temporary(key),
                format!("cdc_tmp_{key}"),
                format!("{TEMPORARY_PREFIX}{key}"),
            ),
            false => (Origin::Pipeline, slot_name(pipeline), slot_name(pipeline)),
        };
        let origin_of = |given: Option<&str>| given.map_or(origin, |_| Origin::Given);
        Ok(Self {
            slot: slot.map_or(own_slot, String::from),
            slot_origin: origin_of(slot),
            publications: match publication {
                Some(given) => vec![given.into()],
                None => vec![stem.clone(), stem + UPDATES_SUFFIX],
            },
            publication_origin: origin_of(publication),
        })
    }

    /// For a run beside the pipeline's owner: a temporary slot, and the owner's publications.
    pub(crate) fn borrowed(self) -> Result<Self> {
        let temporary = Self::new("", true, None, None)?;
        Ok(Self { publications: self.publications, publication_origin: Origin::Given, ..temporary })
    }
}

/// A slot's name has only lower-case letters, digits and underscores.
fn slot_name(pipeline: &str) -> String {
    let plain = |letter: char| {
        if letter.is_ascii_alphanumeric() { letter.to_ascii_lowercase() } else { '_' }
    };
    let stem: String = pipeline.chars().map(plain).take(LONGEST_STEM).collect();
    match stem == pipeline {
        true => format!("cdc_{stem}"),
        false => format!("cdc_{stem}_{:08x}", crc32fast::hash(pipeline.as_bytes())),
    }
}

pub(crate) fn lost_log(problem: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::lost_log(problem).with_hint(LOST_LOG_HINT)
}
