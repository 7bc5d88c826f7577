//! What differs from one kind of server to another.

use std::path::Path;

use cdc_core::PipelineBuilder;
use cdc_testkit::{Scratch, Server};

use crate::{backlog::Shape, measure::Usage};

pub(crate) trait Subject: Server + Sized {
    const NAME: &str;
    const SHAPES: &[Shape];
    /// Creates `orders`, `unindexed`, `documents`, `primer`, and `numbers` from 0 to 9999.
    const TABLES: &str;
    /// The values of row `$n`.
    const ROW: &str;
    /// The start of the statement, in UTC.
    const NOW: &str;
    /// Readers that decode nothing. The first is the server's own program.
    const LIMITS: &[&str];

    fn start(scratch: Scratch, tls: bool) -> Self;

    fn source_url(&self, tls: bool) -> String;

    fn feeding(url: &str, pipeline: PipelineBuilder) -> PipelineBuilder;

    fn debezium_properties(tls: bool) -> String;

    /// Notes what the server keeps for the reader with this slot, if it keeps anything.
    fn keep(&self, _slot: &str) {}

    /// Puts that back.
    fn rewind(&self, _slot: &str) {}

    /// Forgets it.
    fn release(&self, _slot: &str) {}

    /// Marks the start of a backlog.
    async fn mark(&self) -> String;

    /// Otherwise the server's own flushing would compete with the first reader.
    async fn settle(&self);

    /// Frees the log.
    async fn purge(&self);

    /// Runs each of the limits from `mark`.
    fn limits(&self, mark: &str, tls: bool, folder: &Path) -> Vec<Usage>;
}
