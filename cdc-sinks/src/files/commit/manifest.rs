//! The stored form of a commit.

use cdc_core::{Checkpoint, Error, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::files::{catalog::Catalog, storage::Folder};

/// It covers the catalog too, and the layout of records.
pub(super) const FORMAT: u32 = 1;
pub(super) const MANIFESTS: &str = "_cdc/manifests";
/// Files on their way to a partition.
pub(super) const STAGING: &str = "_cdc/staging";
/// The large parts of a manifest, which are written only when they change.
pub(super) const PARTS: &str = "_cdc/parts";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::files) struct Manifest {
    pub(super) format: u32,
    pub(super) pipeline: String,
    pub(super) owner: String,
    pub(in crate::files) checkpoint: CheckpointStore,
    /// The name of a part.
    pub(super) catalog: Option<String>,
    /// The highest of any record.
    pub(super) version: u64,
    pub(super) files: Vec<Move>,
}

/// Where the checkpoint of these files is stored.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::files) enum CheckpointStore {
    #[default]
    Nobody,
    OffsetStore,
    Manifest {
        state: String,
        /// The name of a part.
        schemas: String,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Move {
    pub(super) staged: String,
    pub(super) path: String,
}

impl Manifest {
    pub(super) fn parts(&self) -> impl Iterator<Item = &String> {
        let schemas = match &self.checkpoint {
            CheckpointStore::Manifest { schemas, .. } => Some(schemas),
            _ => None,
        };
        self.catalog.iter().chain(schemas)
    }
}

pub(super) fn path_of(number: u64) -> String {
    format!("{MANIFESTS}/{number:020}.json")
}

/// The number of the manifest that committed a file of the log.
pub(in crate::files) fn commit_of(path: &str) -> Option<u64> {
    path.rsplit('/').next()?.split_once('-')?.0.parse().ok()
}

/// Those of the manifests, from the lowest.
pub(super) async fn numbers(folder: &Folder) -> Result<Vec<u64>> {
    let names = folder.list(MANIFESTS).await?;
    let number = |name: &String| name.strip_suffix(".json")?.parse::<i64>().ok()?.try_into().ok();
    let mut numbers: Vec<_> = names.iter().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

fn parse<T: DeserializeOwned>(folder: &Folder, path: &str, json: &[u8]) -> Result<T> {
    let damaged =
        |cause| Error::fatal(cause).context(format!("{}/{path} is damaged", folder.name()));
    serde_json::from_slice(json).map_err(damaged)
}

/// The latest manifest with its parts. A folder with none has the number 0.
#[derive(Default)]
pub(in crate::files) struct LatestCommit {
    pub(in crate::files) number: u64,
    /// Its files are only those that are still staged.
    pub(in crate::files) manifest: Manifest,
    pub(in crate::files) catalog: Catalog,
    pub(super) checkpoint: Option<Checkpoint>,
}

impl LatestCommit {
    pub(in crate::files) async fn read(folder: &Folder) -> Result<Self> {
        let mut missed = None;
        while let Some(number) = numbers(folder).await?.pop() {
            // A running owner deletes what its next commit replaces.
            match Self::numbered(folder, number).await? {
                Ok(latest) => return Ok(latest),
                Err(path) if missed.replace(number) == Some(number) => {
                    return Err(Error::fatal(format!("{}/{path} is missing", folder.name()))
                        .with_hint("restore it, and keep expiry rules away from _cdc"));
                }
                Err(_) => {}
            }
        }
        Ok(Self::default())
    }

    /// The inner error is the path of a file that is not there.
    async fn numbered(folder: &Folder, number: u64) -> Result<Result<Self, String>> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let path = path_of(number);
        let Some(json) = folder.get(&path).await? else { return Ok(Err(path)) };
        let Header { format } = parse(folder, &path, &json)?;
        if format != FORMAT {
            let name = folder.name();
            let problem =
                format!("{name}/{path} has format {format}, and this release reads {FORMAT}");
            return Err(
                Error::fatal(problem).with_hint("run the release that wrote it, or a later one")
            );
        }
        let mut latest = Self { number, manifest: parse(folder, &path, &json)?, ..Self::default() };
        if let Some(name) = &latest.manifest.catalog {
            let path = format!("{PARTS}/{name}");
            let Some(json) = folder.get(&path).await? else { return Ok(Err(path)) };
            latest.catalog = parse::<Catalog>(folder, &path, &json)?.indexed()?;
        }
        if let CheckpointStore::Manifest { state, schemas } = &latest.manifest.checkpoint {
            let path = format!("{PARTS}/{schemas}");
            let Some(text) = folder.get(&path).await? else { return Ok(Err(path)) };
            let schemas = String::from_utf8_lossy(&text).into();
            latest.checkpoint = Some(Checkpoint::restore(state, schemas)?);
        }
        if !latest.manifest.files.is_empty() {
            let mut staged = folder.list(STAGING).await?;
            staged.sort_unstable();
            latest.manifest.files.retain(|file| staged.binary_search(&file.staged).is_ok());
        }
        Ok(Ok(latest))
    }

    /// Every file of this commit and of earlier ones is in its partition.
    pub(in crate::files) fn published(&self) -> u64 {
        let waiting = self.manifest.files.iter().filter_map(|file| commit_of(&file.path)).min();
        waiting.map_or(self.number, |commit| commit.saturating_sub(1))
    }

    pub(in crate::files) fn check_pipeline(&self, folder: &Folder, pipeline: &str) -> Result<()> {
        let theirs = &self.manifest.pipeline;
        if self.number == 0 || theirs == pipeline {
            return Ok(());
        }
        Err(Error::fatal(format!("{} has the files of the pipeline {theirs}", folder.name()))
            .with_hint("give each pipeline a folder of its own"))
    }
}
