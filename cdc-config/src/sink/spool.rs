use cdc_core::Sink;
use cdc_sinks::Spool;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    folder::Folder,
    value::{DiskSize, LocalPath},
};

/// A `[sinks.spool]` section.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SpoolConfig {
    /// Its folder.
    pub path: LocalPath,
    /// The limit on what is pending.
    pub max_size: Option<DiskSize>,
    /// Whether an event that the sink refuses is set aside.
    pub set_aside: Option<bool>,
}

impl SpoolConfig {
    pub(super) fn build(&self, sink: impl Sink, folder: &Folder) -> Spool {
        let mut spool = Spool::new(folder.path(&self.path.0), sink);
        if let Some(size) = &self.max_size {
            spool = spool.max_size(size.0);
        }
        if let Some(sets_aside) = self.set_aside {
            spool = spool.set_aside(sets_aside);
        }
        spool
    }
}
