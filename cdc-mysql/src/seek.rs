//! Where a first run starts.

use std::time::{SystemTime, UNIX_EPOCH};

use cdc_core::{DateTime, Error, Finding, Result};

use crate::{
    binlog::{Dump, Gtid, Start, earlier_gtids, file_created, kind},
    client::{Line, Options},
    continuity,
    cursor::{Cursor, FilePosition},
    gtid::Gtids,
    hosts,
    server::{Head, Settings, log_files, purged_gtids},
};

#[derive(Clone)]
pub(crate) enum FirstStart {
    Head,
    After(String),
    At(FilePosition),
    Since(SystemTime),
}

impl FirstStart {
    /// It is wrong if no host has it.
    pub(crate) async fn check(&self, options: &Options) -> Option<Finding> {
        let mut errors = Vec::new();
        for host in 0..options.addresses.len() {
            let mut line = Line::new(options.at(host));
            let found = async {
                let settings = Settings::read(line.open().await?).await?;
                let head = Head::read(line.open().await?, &settings).await?;
                first_cursor(self, &mut line, &settings, &head).await
            };
            let error = found.await.err();
            line.close().await;
            errors.push(error?);
        }
        Some(Finding::error(hosts::combined(errors).to_string(), "correct the place to start at"))
    }
}

pub(crate) async fn first_cursor(
    start: &FirstStart,
    line: &mut Line,
    settings: &Settings,
    head: &Head,
) -> Result<Cursor> {
    let mut cursor = Cursor { server: settings.identity().into(), ..Cursor::default() };
    match start {
        FirstStart::Head => {
            cursor.file_created = file_created(&line.options, &head.at.file).await?;
            (cursor.at, cursor.gtids) = (head.at.clone(), Some(head.executed.clone()));
        }
        FirstStart::After(_) if !settings.has_gtids() => {
            return Err(Error::fatal("a start after GTIDs needs gtid_mode=ON")
                .with_hint("start at a file position or a time instead"));
        }
        FirstStart::After(text) => {
            // The `mysql` client prints the server's line breaks so.
            cursor.gtids = Some(Gtids::parse(&text.replace("\\n", ""), settings.is_mariadb())?);
            let resumed = continuity::resume(line, settings, head, cursor).await;
            return resumed.map_err(|error| {
                error
                    .context("taking the GTIDs to start after as the checkpoint")
                    .with_hint("correct them, or choose a server that has this history")
            });
        }
        FirstStart::At(target) => {
            if !log_files(line.open().await?)
                .await?
                .iter()
                .any(|end| end.file == target.file && target <= end)
            {
                return Err(Error::fatal(format!("the server's log has no position {target}"))
                    .with_hint("SHOW BINARY LOGS lists its files and their sizes"));
            }
            let passed_any =
                scan(&mut cursor, line, &target.file, head, |at, _| at >= target).await?;
            if passed_any && cursor.at != *target {
                return Err(Error::fatal(format!("{target} is inside a transaction"))
                    .with_hint(format!("the next one starts at {}", cursor.at)));
            }
        }
        FirstStart::Since(time) => {
            let micros = time
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_micros()
                .try_into()
                .unwrap_or(i64::MAX);
            if *time > SystemTime::now() {
                return Err(Error::fatal(format!(
                    "the time to start at, {}Z, is in the future",
                    DateTime::from_unix_micros(micros)
                )));
            }
            // A commit whose time is cut to the second may have been at any moment of it.
            let micros =
                if settings.is_mysql_8_or_later() { micros } else { micros - micros % 1_000_000 };
            let file = file_at(line, micros).await?;
            scan(&mut cursor, line, &file, head, |_, gtid| {
                gtid.is_some_and(|it| it.committed_at >= micros)
            })
            .await?;
        }
    }
    cursor.gtids.take_if(|_| !settings.has_gtids());
    // A file's header leaves out the GTIDs that came with a restored backup.
    if let Some(Gtids::MySql(gtids)) = &mut cursor.gtids
        && let Gtids::MySql(purged) = purged_gtids(line.open().await?, settings).await?
    {
        gtids.add_all(purged);
    }
    Ok(cursor)
}

/// The newest file that was surely created before then.
async fn file_at(line: &mut Line, micros: i64) -> Result<String> {
    let (files, mut created) = (log_files(line.open().await?).await?, 0);
    for (index, FilePosition { file, .. }) in files.iter().enumerate().rev() {
        created = i64::from(file_created(&line.options, file).await?) * 1_000_000;
        if created + 1_000_000 <= micros || (index == 0 && created <= micros) {
            return Ok(file.clone());
        }
    }
    let [oldest, wanted] = [created, micros].map(DateTime::from_unix_micros);
    Err(Error::fatal(format!(
        "the server's log starts at {oldest}Z, after the time to start at, {wanted}Z"
    ))
    .with_hint("choose a later time, or a server that keeps its log for longer"))
}

/// Moves from the top of a file to the first place between transactions that `is_goal`, or else to
/// the head. Returns whether it has passed a transaction.
async fn scan(
    cursor: &mut Cursor,
    line: &Line,
    file: &str,
    head: &Head,
    is_goal: impl Fn(&FilePosition, Option<&Gtid>) -> bool,
) -> Result<bool> {
    cursor.at = FilePosition::start_of(file);
    let (mut dump, mut passed_any) =
        (Dump::open(&line.options, Start::At(&cursor.at), None).await?, false);
    while cursor.at < head.at {
        let event = dump.next().await?;
        let gtid = Gtid::of(&event)?;
        let is_between = gtid.is_some()
            || matches!(event.kind, kind::ROTATE | kind::STOP | kind::MARIADB_CHECKPOINT);
        let is_found = is_between && is_goal(&cursor.at, gtid.as_ref());
        match gtid.map(|gtid| gtid.id) {
            Some(None) => cursor.gtids = None,
            Some(Some(id)) if !is_found => {
                cursor.gtids.iter_mut().for_each(|gtids| _ = gtids.insert(id))
            }
            _ => {}
        }
        if is_found {
            break;
        }
        passed_any |= is_between && event.kind != kind::MARIADB_CHECKPOINT;
        if event.kind == kind::FORMAT_DESCRIPTION {
            cursor.file_created = event.timestamp;
        }
        cursor.gtids = earlier_gtids(&event)?.or(cursor.gtids.take());
        cursor.at.clone_from(event.end);
    }
    Ok(passed_any)
}
