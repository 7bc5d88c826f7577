//! Proves, on every connect, that the server's log continues from the checkpoint.
//!
//! File names and GTID numbers are not proof alone: `RESET BINARY LOGS AND GTIDS` reuses both. So
//! on the same server, the file must also be the one that was created at the recorded time.

use cdc_core::{Error, Finding, Result};

use crate::{
    binlog::file_created,
    client::{Line, Options},
    cursor::{Cursor, FilePosition},
    server::{Head, Settings, is_replicating, log_files, purged_gtids},
};

const START_OVER: &str = "point the pipeline at a server that still has this history. Or set \
    snapshot = \"when_needed\" (SnapshotMode::WhenNeeded), which starts at the head of the log and \
    re-snapshots every table";
const WRONG_SERVER: &str = "point the pipeline at a server that still has this history. Or run `cdc \
    remove` (PipelineBuilder::remove), after which it re-snapshots every table";

pub(crate) fn broken(problem: impl ToString) -> Error {
    Error::lost_log(problem.to_string()).with_hint(START_OVER)
}

/// It may be a mistake in the URL, from which a snapshot would wipe the sinks.
fn foreign(problem: String) -> Error {
    Error::fatal(problem).with_hint(WRONG_SERVER)
}

fn rewritten(saved: &Cursor) -> Error {
    broken(format!(
        "the server's binlog was reset or cut back since the checkpoint at {}",
        saved.at
    ))
}

/// The saved cursor, in this server's terms.
pub(crate) async fn resume(
    line: &mut Line,
    settings: &Settings,
    head: &Head,
    saved: Cursor,
) -> Result<Cursor> {
    let same_server = saved.server == settings.identity();
    let has_file = same_server && has_same_file(line, head, &saved).await?;
    let Some(gtids) = saved.gtids.as_ref().filter(|_| settings.has_gtids()) else {
        return match (same_server, has_file) {
            (true, true) => Ok(Cursor { gtids: None, ..saved }),
            (true, false) => Err(broken(format!(
                "the checkpoint is at {}, and the server has purged that file",
                saved.at
            ))),
            (false, _) => Err(foreign(format!(
                "the checkpoint is in the binlog of server {}, and this is server {}; only GTIDs \
                 carry over between servers",
                saved.server,
                settings.identity()
            ))),
        };
    };

    // With the file proved, a GTID that is logged but not yet executed is no cause to stop.
    let executed = &head.executed;
    if !has_file && !executed.contains_all(gtids) {
        let problem = format!(
            "the checkpoint has transactions that this server lacks: it is at [{gtids}], and the \
             server has [{executed}]"
        );
        return Err(match !same_server && is_replicating(line.open().await?, settings).await? {
            true => Error::transient(problem).with_hint("it is a replica, and may yet catch up"),
            false if same_server => broken(problem),
            false => foreign(problem),
        });
    }
    let purged = purged_gtids(line.open().await?, settings).await?;
    if !gtids.contains_all(&purged) {
        return Err(broken(format!(
            "the server has purged transactions that were never delivered: the checkpoint is at \
             [{gtids}], and [{purged}] is purged"
        )));
    }
    // Had the file been purged rather than reset away, its transactions would count as purged.
    if same_server && !has_file && !saved.at.file.is_empty() && !purged.contains_all(gtids) {
        return Err(rewritten(&saved));
    }
    let at = if has_file { saved.at } else { FilePosition::default() };
    Ok(Cursor { server: settings.identity().into(), at, ..saved })
}

/// What keeps every host from continuing. One that is down may be able to.
pub(crate) async fn check(options: &Options, saved: &Cursor) -> Option<Finding> {
    let mut first = None;
    for host in 0..options.addresses.len() {
        let mut line = Line::new(options.at(host));
        let resumed = async {
            let settings = Settings::read(line.open().await?).await?;
            let head = Head::read(line.open().await?, &settings).await?;
            resume(&mut line, &settings, &head, saved.clone()).await
        };
        let outcome = resumed.await;
        line.close().await;
        first.get_or_insert(Finding::if_fatal(outcome.err()?).ok()?);
    }
    first
}

/// Call it before leaving the cursor's file. After a reset, the server carries on from the end of
/// the deleted file to whichever new one has the next number. And call it when the stream stands
/// still, since until then the server only sends heartbeats.
pub(crate) async fn confirm_file(
    line: &mut Line,
    settings: &Settings,
    cursor: &Cursor,
) -> Result<()> {
    let head = Head::read(line.open().await?, settings).await?;
    has_same_file(line, &head, cursor).await.map(drop)
}

/// False if the file was purged, and an error if the log was reset or cut back.
async fn has_same_file(line: &mut Line, head: &Head, saved: &Cursor) -> Result<bool> {
    if let Some(end) =
        log_files(line.open().await?).await?.iter().find(|end| end.file == saved.at.file)
    {
        let is_same =
            *end >= saved.at && file_created(&line.options, &end.file).await? == saved.file_created;
        return if is_same { Ok(true) } else { Err(rewritten(saved)) };
    }
    if saved.at > head.at { Err(rewritten(saved)) } else { Ok(false) }
}
