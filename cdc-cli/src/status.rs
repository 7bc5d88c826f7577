//! `cdc status` and `cdc retry`. Both work whether the pipeline is running or stopped.

use std::{
    io::Write,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use cdc_config::Config;
use cdc_core::{Error, Event, Meta, Result, Status, TableState, TableStatus};
use cdc_sinks::{SetAside, Spool, SpoolStatus};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::{config, progress, readable, terminal::print};

/// A sink's spool. Its folder is as the config has it.
struct SinkSpool {
    sink: String,
    folder: PathBuf,
    status: SpoolStatus,
}

pub(crate) async fn status(config: &Path, as_json: bool) -> Result<()> {
    let config = config::load(config)?;
    let pipeline = config.pipeline()?;
    let has_store = config.has_offset_store()?;
    // The spools are shown even if the offset store is out of reach.
    let status = if has_store { pipeline.status().await.map(Some) } else { Ok(None) };
    let known = status.as_ref().ok().and_then(Option::as_ref);
    let mut spools = Vec::new();
    for (sink, folder) in spool_folders(&config) {
        let status = Spool::status(&folder).await?;
        spools.push(SinkSpool { sink, folder, status });
    }
    if as_json {
        let json = json_of(&config, known, &spools);
        writeln!(std::io::stdout(), "{json:#}").map_err(Error::fatal)?;
        return status.map(drop);
    }
    match known {
        Some(status) => show(status)?,
        None if has_store => print(0, "checkpoint: unknown")?,
        None => {
            print(0, "checkpoint: the consumer group's; /metrics and /readyz tell how it is doing")?
        }
    }
    print(0, &format!("sinks: {}", config.sink_names().join(", ")))?;
    for spool in &spools {
        show_spool(spool).await?;
    }
    status.map(drop)
}

/// Each after its sink's name.
fn spool_folders(config: &Config) -> impl Iterator<Item = (String, PathBuf)> {
    let sinks = config.sink_names().into_iter().zip(&config.sinks);
    sinks.filter_map(|(name, sink)| Some((name, sink.spool.as_ref()?.path.0.clone())))
}

fn time(at: SystemTime) -> String {
    jiff::Timestamp::try_from(at).map_or_else(|_| "an unknown time".into(), |at| format!("{at:.0}"))
}

fn show(status: &Status) -> Result<()> {
    let line = |name: &str, value: Option<String>| {
        print(0, &format!("{name}: {}", value.as_deref().unwrap_or("none")))
    };
    line("state", Some(status.state().to_string()))?;
    let owner = status.owner().zip(status.reported_at());
    line("owner", owner.map(|(owner, at)| format!("{owner}, last heard at {}", time(at))))?;
    line("checkpoint", status.checkpoint().map(|it| it.summary().into()))?;
    let seconds =
        |lag: Duration| humantime::format_duration(Duration::from_secs(lag.as_secs())).to_string();
    let lag = status.lag().map(seconds).into_iter();
    let lag: Vec<_> =
        lag.chain(status.lag_bytes().map(|it| format!("{} of log", HumanBytes(it)))).collect();
    line("lag", Some(if lag.is_empty() { "unknown".into() } else { lag.join(", ") }))?;
    if let Some(bytes) = status.retained_log_bytes() {
        line("retained log", Some(HumanBytes(bytes).to_string()))?;
    }
    let (reading, waiting) = (status.snapshots(), status.snapshots_waiting());
    let counts = format!("{} being read, {waiting} waiting", reading.len());
    line("snapshots", (reading.len() + waiting > 0).then_some(counts))?;
    reading
        .iter()
        .try_for_each(|it| print(1, &format!("{}: {}", it.table(), progress::figures(it))))?;
    show_tables(status.tables())?;
    line("this run", Some(format!("{} changes, {} retries", status.changes(), status.retries())))?;
    status.warnings().iter().try_for_each(|(name, count)| print(1, &format!("{name}: {count}")))?;
    let error = status.last_error_at().zip(status.last_error());
    line("last error", error.map(|(at, error)| format!("{} {error}", time(at))))
}

/// There can be thousands, so only the paused ones are named.
fn show_tables(tables: &[TableStatus]) -> Result<()> {
    let counts = [TableState::Live, TableState::Copying, TableState::Paused]
        .map(|state| format!("{} {state}", tables.iter().filter(|it| it.state() == state).count()));
    print(0, &format!("tables: {}", counts.join(", ")))?;
    for table in tables {
        for (sink, cause) in table.pauses() {
            print(1, &format!("{} is paused in sink {sink}: {cause}", table.name()))?;
        }
    }
    Ok(())
}

fn json_of(config: &Config, status: Option<&Status>, spools: &[SinkSpool]) -> Value {
    let error = |at, message: String| json!({"at": time(at), "message": message});
    let mut all = status.map_or(json!({"state": "unknown"}), |status| json!(status));
    let spool = |SinkSpool { sink, folder, status: spool }: &SinkSpool| {
        json!({
            "sink": sink,
            "path": folder.display().to_string(),
            "pending_changes": spool.pending_changes(),
            "pending_bytes": spool.pending_bytes(),
            "failed_attempts": spool.attempts(),
            "last_error": spool.last_error_at().zip(spool.last_error()).map(|(at, message)| error(at, message.into())),
            "set_aside": spool.set_aside().len(),
        })
    };
    let sinks = config.sink_names().into_iter().zip(&config.sinks);
    all["sinks"] =
        sinks.map(|(name, sink)| json!({"name": name, "type": sink.kind.name()})).collect();
    all["spools"] = spools.iter().map(spool).collect();
    all
}

async fn show_spool(SinkSpool { sink, folder, status }: &SinkSpool) -> Result<()> {
    print(0, &format!("spool: {}", folder.display()))?;
    print(1, &format!("sink: {sink}"))?;
    let (changes, bytes) = (status.pending_changes(), HumanBytes(status.pending_bytes()));
    print(1, &format!("pending: {changes} changes, {bytes}"))?;
    print(1, &format!("failed attempts: {}", status.attempts()))?;
    let error = status
        .last_error_at()
        .zip(status.last_error())
        .map(|(at, text)| format!("{} {text}", time(at)));
    print(1, &format!("last error: {}", error.as_deref().unwrap_or("none")))?;
    print(1, &format!("set aside: {}", status.set_aside().len()))?;
    for file in status.set_aside() {
        let Some(aside) = SetAside::read(file).await? else { continue };
        for (event, meta) in aside.batch().events().filter_map(|event| Some((event, event.meta()?)))
        {
            print(2, &format!("{}: {}, id {}", file.display(), describe(event, meta), meta.id()))?;
            print(3, aside.reason())?;
        }
    }
    Ok(())
}

fn describe(event: Event<'_>, meta: Meta<'_>) -> String {
    let table = meta.table();
    match event {
        Event::Change(change) => {
            format!("{} {table} {}", change.op(), readable::whole(change.key()))
        }
        Event::Truncate(_) => format!("truncate {table}"),
        Event::Cascade(..) => format!("cascade to {table}"),
        Event::SnapshotStart(_) | Event::SnapshotEnd(..) => format!("snapshot marker of {table}"),
        _ => format!("DDL of {table}"),
    }
}

pub(crate) async fn retry(config: &Path) -> Result<()> {
    let mut count = 0;
    for (_, folder) in spool_folders(&config::load_checked(config)?) {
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
