//! `cdc status` and `cdc retry`. Both work whether the pipeline is running or stopped.

use std::{io::Write, path::Path};

use cdc_core::{Error, Event, Result};
use cdc_sinks::{SetAside, Spool};
use indicatif::HumanBytes;

use crate::{config::Config, readable};

pub(crate) async fn status(config: &Path) -> Result<()> {
    let Config { pipeline, spools, .. } = Config::load(config)?;
    // The spools are shown even if the offset store is out of reach.
    let saved = pipeline.checkpoint().await;
    match &saved {
        Ok(saved) => {
            print(0, &format!("checkpoint: {}", saved.as_ref().map_or("none", |it| it.summary())))?
        }
        Err(_) => print(0, "checkpoint: unknown")?,
    }
    for folder in spools {
        show_spool(&folder).await?;
    }
    saved.map(drop)
}

async fn show_spool(folder: &Path) -> Result<()> {
    let status = Spool::status(folder).await?;
    print(0, &format!("spool: {}", folder.display()))?;
    let (changes, bytes) = (status.pending_changes(), HumanBytes(status.pending_bytes()));
    print(1, &format!("pending: {changes} changes, {bytes}"))?;
    print(1, &format!("failed attempts: {}", status.attempts()))?;
    let error = status
        .last_error()
        .map(|(time, text)| format!("{} {text}", humantime::format_rfc3339_seconds(time)));
    print(1, &format!("last error: {}", error.as_deref().unwrap_or("none")))?;
    print(1, &format!("set aside: {}", status.set_aside().len()))?;
    for file in status.set_aside() {
        let Some(aside) = SetAside::read(file).await? else { continue };
        for (event, meta) in aside.batch().events().filter_map(|event| Some((event, event.meta()?)))
        {
            let what = match event {
                Event::Change(change) => {
                    format!("{} {} {}", change.op(), meta.table(), readable::whole(change.key()))
                }
                Event::Truncate(_) => format!("truncate {}", meta.table()),
                Event::SnapshotStart(_) | Event::SnapshotEnd(..) => {
                    format!("snapshot marker of {}", meta.table())
                }
                _ => format!("DDL of {}", meta.table()),
            };
            print(2, &format!("{}: {what}, id {}", file.display(), meta.id()))?;
            print(3, aside.reason())?;
        }
    }
    Ok(())
}

/// Names and errors come from servers, and must not drive the terminal.
fn print(depth: usize, text: &str) -> Result<()> {
    let line = text.replace('\n', "; ").replace(char::is_control, "\u{fffd}");
    writeln!(std::io::stdout(), "{}{line}", "  ".repeat(depth)).map_err(Error::fatal)
}

pub(crate) async fn retry(config: &Path) -> Result<()> {
    let mut count = 0;
    for folder in Config::load(config)?.spools {
        count += Spool::retry(folder).await?;
    }
    match count {
        0 => tracing::info!("nothing is set aside"),
        _ => tracing::info!(
            "{count} will be tried again, now if the pipeline is running, or else at its next run"
        ),
    }
    Ok(())
}
