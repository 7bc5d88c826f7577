//! `cdc tail`.

use std::io;

use cdc_core::{Error, Pipeline, Result, SnapshotMode};
use cdc_sinks::StdoutSink;

use crate::{check, readable::Readable, signals::Signals, source_url::UrlSource};

pub(crate) async fn tail(
    url: &str,
    tables: Vec<String>,
    publication: Option<String>,
    snapshot: bool,
) -> Result<()> {
    let mut source = match (UrlSource::parse(url)?, publication) {
        (UrlSource::MySql(_), Some(_)) => {
            return Err(Error::fatal("--publication is for Postgres"));
        }
        (UrlSource::MySql(source), None) => UrlSource::MySql(source.replace_invalid_text(true)),
        (UrlSource::Postgres(mut source), publication) => {
            if let Some(name) = publication {
                source = source.publication(name);
            }
            // It keeps no copy that could go wrong, so a table needs no replica identity.
            UrlSource::Postgres(source.replace_invalid_text(true).insert_only_tables(["*"]))
        }
    };
    if !tables.is_empty() {
        source = source.tables(tables);
    }
    let mode = if snapshot { SnapshotMode::Initial } else { SnapshotMode::Never };
    let pipeline = || source.clone().add_to(Pipeline::builder("tail").snapshot_mode(mode));
    // A wrong address or account should be an error now, and not a retry for ever.
    let mut findings = pipeline().check().await?;
    // A Postgres source logs its warnings itself once it runs.
    findings.retain(|finding| finding.is_error() || !matches!(source, UrlSource::Postgres(_)));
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
