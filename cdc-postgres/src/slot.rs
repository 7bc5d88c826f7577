//! The replication slot, and the proof that it continues from the checkpoint.

use std::time::{Duration, Instant};

use cdc_core::{Error, Result};
use cdc_net::malformed;
use serde::Deserialize;

use crate::{
    client::{Connection, code, error_code, field, identifier, literal},
    cursor::{Cursor, Lsn},
    names::{Names, Origin, lost_log},
    server::{QUICK_RETRY, WRITTEN_LSN},
};

const FIRST_WITH_FAILOVER: u32 = 17;

#[derive(Deserialize)]
pub(crate) struct Slot {
    name: String,
    /// It reads this database with pgoutput.
    pub(crate) is_ours: bool,
    /// It has none while it is being created.
    pub(crate) confirmed: Option<Lsn>,
    is_lost: bool,
    pub(crate) retained_bytes: Option<u64>,
    /// How many transactions have begun since the oldest that it may yet send.
    pub(crate) age: i64,
}

impl Slot {
    pub(crate) async fn read(connection: &mut Connection, name: &str) -> Result<Option<Self>> {
        let sql = format!(
            "SELECT slot_name AS name,
               coalesce(database = current_database() AND plugin = 'pgoutput', false) AS is_ours,
               confirmed_flush_lsn AS confirmed, coalesce(wal_status = 'lost', false) AS is_lost,
               ({WRITTEN_LSN} - restart_lsn)::int8 AS retained_bytes,
               coalesce(age(catalog_xmin), 0) AS age
             FROM pg_replication_slots WHERE slot_name::text = {}",
            literal(name)
        );
        Ok(connection.select(&sql).await?.pop())
    }

    /// Returns the LSN at which it would start, or why it cannot be read.
    pub(crate) fn usable(&self) -> Result<Lsn> {
        let name = &self.name;
        if !self.is_ours {
            return Err(Error::fatal(format!(
                "slot {name} does not read this database with pgoutput"
            ))
            .with_hint("slots are shared by all databases, so use another pipeline name or slot"));
        }
        if self.is_lost {
            return Err(lost_log(format!(
                "the server has invalidated slot {name}, as it does past max_slot_wal_keep_size, or on a \
                 standby when the primary removes catalog rows that it needs"
            )));
        }
        self.confirmed.ok_or_else(|| Error::transient(format!("slot {name} is being created")))
    }
}

/// Ends the session of the pipeline's previous owner, which would hold the slot until its
/// `wal_sender_timeout`.
pub(crate) async fn evict(connection: &mut Connection, name: &str) -> Result<()> {
    let sql = format!(
        "SELECT active_pid, pg_terminate_backend(active_pid, 1000) FROM pg_replication_slots
         WHERE slot_name::text = {} AND database = current_database() AND active",
        literal(name)
    );
    match connection.query(&sql).await {
        Ok(rows) => rows.iter().try_for_each(|row| {
            field(row, 0).map(|pid| tracing::info!("ended process {pid}, which held slot {name}"))
        }),
        Err(error) if error_code(&error) == Some(code::DENIED) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Waits for the session that read it to end, though not for longer than `timeout`.
pub(crate) async fn until_free(
    connection: &mut Connection,
    name: &str,
    timeout: Duration,
) -> Result<()> {
    let sql = format!(
        "SELECT FROM pg_replication_slots WHERE slot_name::text = {} AND active",
        literal(name)
    );
    let started = Instant::now();
    let mut attempts = 0;
    while started.elapsed() < timeout && !connection.query(&sql).await?.is_empty() {
        attempts += 1;
        tokio::time::sleep(QUICK_RETRY.delay(attempts)).await;
    }
    Ok(())
}

/// Creates the slot. The server first waits for every transaction that is writing, which may take
/// any time. Meanwhile, queries on `other` prove that the server is alive.
pub(crate) async fn create(
    replication: &mut Connection,
    other: &mut Connection,
    names: &Names,
) -> Result<Lsn> {
    let form = match names.slot_origin {
        Origin::Temporary(_) => "TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT",
        _ if replication.version >= FIRST_WITH_FAILOVER && !replication.is_standby => {
            "LOGICAL pgoutput (SNAPSHOT 'nothing', FAILOVER)"
        }
        _ => "LOGICAL pgoutput NOEXPORT_SNAPSHOT",
    };
    let pid = literal(&replication.text("SELECT pg_backend_pid()").await?);
    let command = format!("CREATE_REPLICATION_SLOT {} {form}", identifier(&names.slot));
    let mut created = std::pin::pin!(replication.raw()?.long_query(&command));
    let mut log_after = Duration::from_secs(2);
    let rows = loop {
        if let Ok(rows) = tokio::time::timeout(log_after, &mut created).await {
            break rows?;
        }
        let blockers = other.text(&format!("SELECT pg_blocking_pids({pid})")).await?;
        let awaited = match other.is_standby {
            true => "the primary to log its open transactions; to hasten that, run SELECT pg_log_standby_snapshot() there".into(),
            false => format!("the open transactions of processes {blockers}"),
        };
        tracing::info!("slot {} waits for {awaited}", names.slot);
        log_after = Duration::from_secs(30);
    };
    if names.slot_origin == Origin::Pipeline {
        tracing::info!(
            "created slot {}, which retains the log while the pipeline is stopped",
            names.slot
        );
    }
    field(&rows.concat(), 1)?.parse()
}

/// The server's identity and timelines, which say whether its log continues from a checkpoint.
pub(crate) struct TimelineHistory {
    pub(crate) system: String,
    pub(crate) timeline: u32,
    flushed: Lsn,
    /// Where each earlier timeline ended.
    forks: Vec<(u32, Lsn)>,
}

impl TimelineHistory {
    /// Some hosts refuse to send the earlier timelines, so they are asked for only if `saved` is on one.
    pub(crate) async fn read(replication: &mut Connection, saved: Option<&Cursor>) -> Result<Self> {
        let row = replication.query("IDENTIFY_SYSTEM").await?.concat();
        let timeline = field(&row, 1)?.parse().map_err(|_| malformed("a timeline was expected"))?;
        let mut forks = Vec::new();
        if saved.is_some_and(|cursor| cursor.timeline < timeline) {
            let file = replication.query(&format!("TIMELINE_HISTORY {timeline}")).await?.concat();
            let fork = |line: &str| {
                let mut words = line.split_whitespace();
                Some((words.next()?.parse().ok()?, words.next()?.parse().ok()?))
            };
            forks.extend(field(&file, 1)?.lines().filter_map(fork));
        }
        Ok(Self {
            system: field(&row, 0)?.into(),
            timeline,
            flushed: field(&row, 2)?.parse()?,
            forks,
        })
    }

    /// Fails unless everything up to the cursor is part of this log.
    pub(crate) fn check_continuity(&self, cursor: &Cursor) -> Result<()> {
        if self.system != cursor.system {
            return Err(Error::fatal("the checkpoint is from another server").with_hint(
                "point the pipeline at that one or at its promoted standby. Or run `cdc remove` \
                 (PipelineBuilder::remove), after which it re-snapshots every table",
            ));
        }
        let mut timelines = self.forks.iter().copied().chain([(self.timeline, self.flushed)]);
        let end = timelines.find(|(timeline, _)| *timeline == cursor.timeline).map(|(_, end)| end);
        // A standby's own slot goes on through a change of timeline, with no word of it.
        let end = end.map(|end| if cursor.is_on_standby { self.flushed } else { end });
        let has_split_one = |end| cursor.split_at.is_none_or(|split| split.commit < end);
        if !end.is_some_and(|end| cursor.lsn <= end && has_split_one(end)) {
            return Err(lost_log(format!(
                "the server's log does not reach the checkpoint at {}, as after a restore or the \
                 promotion of a standby that was behind",
                cursor.lsn
            )));
        }
        Ok(())
    }
}

/// Fails if the slot is gone or has moved past the cursor. The server would silently start at the
/// slot's position, and skip the changes in between.
pub(crate) fn check_continuity(slot: Option<&Slot>, names: &Names, cursor: &Cursor) -> Result<()> {
    let name = &names.slot;
    let problem = match slot.map(Slot::usable).transpose()? {
        Some(confirmed) if confirmed <= cursor.lsn => return Ok(()),
        Some(confirmed) => format!(
            "slot {name} is at {confirmed}, past the checkpoint at {}: it was created again, or \
             something else reads it",
            cursor.lsn
        ),
        None if matches!(names.slot_origin, Origin::Temporary(_)) => {
            return Err(Error::fatal("the temporary slot ended with its connection")
                .with_hint("a pipeline needs an offset store in order to resume"));
        }
        None => format!("slot {name} is gone"),
    };
    Err(lost_log(problem))
}
