//! What differs from one kind of server to another.

use std::{path::Path, process::Command};

use cdc_core::PipelineBuilder;
use cdc_testkit::{Scratch, Server};

use crate::{backlog::Shape, measure::Usage};

pub(crate) trait Subject: Server + Sized {
    const NAME: &str;
    const SHAPES: &[Shape];
    /// Creates `orders`, `unindexed`, `documents`, `primer`, and `numbers` from 0 to 9999.
    const TABLES: &str;
    const LONG_TEXT: &str;
    /// The values of row `$n`.
    const ROW: &str;
    /// The start of the statement, in UTC.
    const NOW: &str;
    /// Readers that decode nothing. The first is the server's own program.
    const LIMITS: &[&str];

    /// Its last column counts the statements that ended sessions have run.
    const QUERIES: &str;
    const ANALYZE: &str;

    /// The server's own client, which reads `orders` and decodes nothing.
    const DUMP: &str;

    fn dump(&self, tls: bool) -> Command;

    fn start(scratch: Scratch, tls: bool) -> Self;

    fn source_url(&self, tls: bool) -> String;

    fn feeding(url: &str, pipeline: PipelineBuilder) -> PipelineBuilder;

    fn debezium_properties(tls: bool) -> String;

    /// The statement that has the old rows of `orders` logged whole, or as they are by default.
    fn whole_old_rows(_are_wanted: bool) -> &'static str {
        "DO 0"
    }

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

/// The statement that adds these tens of thousands of rows to a table.
pub(crate) fn filling<S: Subject>(
    table: &str,
    tens_of_thousands: std::ops::Range<usize>,
) -> String {
    let std::ops::Range { start, end } = tens_of_thousands;
    format!(
        "INSERT INTO {table} SELECT {} FROM (SELECT a.n * 10000 + b.n AS n FROM numbers a CROSS JOIN numbers b \
         WHERE a.n >= {start} AND a.n < {end}) all_numbers ORDER BY n",
        S::ROW.replace("$n", "n")
    )
}
