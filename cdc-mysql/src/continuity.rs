//! Proves, on every connect, that the server's log continues from the checkpoint.
//!
//! File names and GTID numbers are not proof alone: `RESET BINARY LOGS AND GTIDS` reuses both. So
//! on the same server, the file must also be the one that was created at the recorded time.

use cdc_core::{Error, Result};

use crate::{
    binlog::file_created,
    client::{Connection, Options},
    cursor::{Cursor, FilePosition},
    gtid::GtidSet,
    server::{Head, Settings},
};

pub(crate) const START_OVER: &str = "point the pipeline at a server that still has this history. \
                                     Otherwise changes are lost: run `cdc remove` or PipelineBuilder::remove, start \
                                     again, and reload whatever the sinks hold";

fn broken(problem: String) -> Error {
    Error::fatal(problem).with_hint(START_OVER)
}

fn rewritten(saved: &Cursor) -> Error {
    broken(format!(
        "the server's binlog was reset or cut back since the checkpoint at {}",
        saved.at
    ))
}

/// The cursor of a first run.
pub(crate) async fn start_at_head(
    options: &Options,
    settings: &Settings,
    head: &Head,
) -> Result<Cursor> {
    Ok(Cursor {
        server: settings.identity().into(),
        at: head.at.clone(),
        file_created: file_created(options, &head.at.file).await?,
        gtids: settings.has_gtids().then(|| head.executed()).transpose()?,
    })
}

/// The saved cursor, in this server's terms.
pub(crate) async fn resume(
    connection: &mut Connection,
    options: &Options,
    settings: &Settings,
    head: &Head,
    saved: Cursor,
) -> Result<Cursor> {
    let same_server = saved.server == settings.identity();
    let has_file = same_server && has_same_file(connection, options, head, &saved).await?;
    let Some(gtids) = saved.gtids.as_ref().filter(|_| settings.has_gtids()) else {
        return match (same_server, has_file) {
            (true, true) => Ok(Cursor { gtids: None, ..saved }),
            (true, false) => Err(broken(format!(
                "the checkpoint is at {}, and the server has purged that file",
                saved.at
            ))),
            (false, _) => Err(broken(format!(
                "the checkpoint is in the binlog of server {}, and this is server {}; only GTIDs \
                 carry over between servers",
                saved.server,
                settings.identity()
            ))),
        };
    };

    // With the file proved, a GTID that is logged but not yet executed is no cause to stop.
    let executed = head.executed()?;
    if !has_file && !executed.contains_all(gtids) {
        return Err(broken(format!(
            "the checkpoint has transactions that this server lacks: it is at [{gtids}], and the \
             server has [{executed}]"
        )));
    }
    let rows = connection.query("SELECT @@GLOBAL.gtid_purged").await?;
    let purged: GtidSet = rows.first().map_or(Ok(""), |row| row.text(0))?.parse()?;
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

/// Call it before leaving the cursor's file. After a reset, the server carries on from the end of
/// the deleted file to whichever new one has the next number.
pub(crate) async fn confirm_file(options: &Options, cursor: &Cursor) -> Result<()> {
    let mut connection = Connection::open(options).await?;
    let head = Head::read(&mut connection).await?;
    has_same_file(&mut connection, options, &head, cursor).await?;
    connection.close().await;
    Ok(())
}

/// False if the file was purged, and an error if the log was reset or cut back.
async fn has_same_file(
    connection: &mut Connection,
    options: &Options,
    head: &Head,
    saved: &Cursor,
) -> Result<bool> {
    for row in connection.query("SHOW BINARY LOGS").await? {
        if row.text(0)? == saved.at.file {
            let long_enough = row.number::<u64>(1)?.is_some_and(|size| size >= saved.at.offset);
            let same =
                long_enough && file_created(options, &saved.at.file).await? == saved.file_created;
            return if same { Ok(true) } else { Err(rewritten(saved)) };
        }
    }
    if saved.at > head.at { Err(rewritten(saved)) } else { Ok(false) }
}
