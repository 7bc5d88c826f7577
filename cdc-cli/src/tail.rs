use std::io;

use cdc_core::{Error, Pipeline, Result, SnapshotMode};
use cdc_sinks::StdoutSink;

use crate::{check, config::Source, readable::Readable, run::Signals};

pub(crate) async fn tail(
    url: &str,
    tables: Vec<String>,
    publication: Option<String>,
    snapshot: bool,
) -> Result<()> {
    let mut source = match (Source::at(url)?.replace_invalid_text(true), publication) {
        (Source::MySql(_), Some(_)) => return Err(Error::fatal("--publication is for Postgres")),
        (Source::Postgres(source), Some(name)) => Source::Postgres(source.publication(name)),
        (source, _) => source,
    };
    // It shows the log as it is, and keeps no copy that could go wrong.
    if let Source::Postgres(postgres) = source {
        source = Source::Postgres(postgres.insert_only_tables(["*"]));
    }
    if !tables.is_empty() {
        source = source.tables(tables);
    }
    let mode = if snapshot { SnapshotMode::Initial } else { SnapshotMode::Never };
    let pipeline = || source.clone().feeding(Pipeline::builder("tail").snapshot_mode(mode));
    // A wrong address or account should be an error now, and not a retry for ever.
    let mut findings = pipeline().check().await?;
    // This one logs its warnings as it runs.
    findings.retain(|finding| finding.is_error() || !matches!(source, Source::Postgres(_)));
    check::report(&findings, io::stderr())?;

    let mut signals = Signals::new()?;
    let pipeline = pipeline().sink(StdoutSink::new().format(Readable)).spawn();
    match signals.supervise(&pipeline).await {
        Err(error) if !reader_left(&error) => Err(error),
        _ => Ok(()),
    }
}

/// As after `cdc tail … | head`.
fn reader_left(error: &Error) -> bool {
    let cause = error.downcast_ref::<io::Error>();
    cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}
