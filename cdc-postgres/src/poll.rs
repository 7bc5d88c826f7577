//! Tables with changes that the server does not publish: the updates and deletes of one with no
//! replica identity, and everything in an unlogged one.
//!
//! The server's statistics count those changes. A count that differs from the baseline's has the
//! table read again. A change is counted only after it commits, so that read sees it.
//!
//! A table whose values show the names of other objects is read the same way, when those may
//! have changed.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use cdc_core::{Finding, Result};
use serde::{Deserialize, Serialize};

use crate::{
    check,
    client::{Connection, array, literal},
    selection::{Selection, UnloggedPolicy},
    survey::Survey,
};

/// Reading such tables takes at most one part in so many of the time.
const READ_SHARE: u32 = 10;
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// No more of it counts, so that a sink's outage does not put the next read off for days.
const LONGEST_DELIVERY: Duration = Duration::from_secs(600);
/// A session that has gone idle reports its counts within ten seconds.
const REPORTING_DELAY: Duration = Duration::from_secs(11);
/// SQL for the times at which the statistics were last reset, which a crash does too.
pub(crate) const STATISTICS_RESET: &str = "(SELECT stats_reset FROM pg_stat_archiver), \
    (SELECT stats_reset FROM pg_stat_database WHERE datname = current_database())";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Writes {
    pub(crate) count: u64,
    /// See [`STATISTICS_RESET`].
    since: String,
    /// See [`name_versions`](crate::schema::name_versions).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) names: Option<String>,
}

impl Writes {
    pub(crate) fn is_from_statistics(&self) -> bool {
        !self.since.is_empty()
    }
}

/// The time that has gone into reading such tables since the counts were last passed on.
#[derive(Default)]
pub(crate) struct ReadTime {
    in_queries: Duration,
    in_delivery: Duration,
    last_end: Option<Instant>,
}

impl ReadTime {
    pub(crate) fn add_query(&mut self, time: Duration) {
        (self.in_queries, self.last_end) = (self.in_queries + time, Some(Instant::now()));
    }

    pub(crate) fn add_delivery(&mut self, time: Duration) {
        (self.in_delivery, self.last_end) = (self.in_delivery + time, Some(Instant::now()));
    }

    pub(crate) fn is_pause_over(&self) -> bool {
        let spent = self.in_queries.max(self.in_delivery.min(LONGEST_DELIVERY));
        let pause = (spent * (READ_SHARE - 1)).max(SHORTEST_PAUSE);
        self.last_end.is_none_or(|end| end.elapsed() >= pause)
    }
}

/// By the oid of each such table.
pub(crate) type Counts = BTreeMap<u32, Writes>;

pub(crate) async fn counts(
    connection: &mut Connection,
    survey: &Survey,
    selection: &Selection,
    counts_unreliable_at: Option<&str>,
) -> Result<Counts> {
    #[derive(Deserialize)]
    struct Row {
        root: u32,
        writes: Writes,
    }
    let gaps: Vec<_> = survey.captured().flat_map(|tree| selection.gaps(tree)).collect();
    if gaps.is_empty() || selection.unlogged == UnloggedPolicy::Ignore {
        return Ok(Counts::new());
    }
    let sql = format!(
        "SELECT root::int8, json_build_object(
           'count', sum(pg_stat_get_tuples_updated(leaf) + pg_stat_get_tuples_deleted(leaf)
             + CASE WHEN lacks_inserts THEN pg_stat_get_tuples_inserted(leaf) ELSE 0 END),
           'since', concat_ws(' ', {STATISTICS_RESET}, {})) AS writes
         FROM unnest({}, {}, {}) gap (root, leaf, lacks_inserts) GROUP BY root",
        counts_unreliable_at.map_or("NULL".into(), literal),
        array(gaps.iter().map(|gap| gap.root.oid), "oid"),
        array(gaps.iter().map(|gap| gap.leaf.oid), "oid"),
        array(gaps.iter().map(|gap| gap.lacks_inserts), "bool"),
    );
    let rows: Vec<Row> = connection.select(&sql).await?;
    Ok(rows.into_iter().map(|row| (row.root, row.writes)).collect())
}

/// The error for such a change, in a pipeline that cannot read the table again.
pub(crate) fn missed(
    [earlier, now]: [&Counts; 2],
    survey: &Survey,
    selection: &Selection,
) -> Option<Finding> {
    let has_grown =
        |oid| earlier.get(oid).zip(now.get(oid)).is_some_and(|(old, new)| old.count < new.count);
    let changed = survey.captured().filter(|tree| has_grown(&tree.root.oid));
    let gap = changed.flat_map(|tree| selection.gaps(tree)).next()?;
    Some(check::refusal(&gap, "it has had changes that the log lacks, and snapshots are off"))
}

/// Waits until the counts have every change that was committed before this call. A session reports
/// only between transactions, so if one stays in the same, this gives up and returns the time.
pub(crate) async fn until_reported(connection: &mut Connection) -> Result<Option<String>> {
    const OTHERS: &str = "pg_stat_activity WHERE datname = current_database() AND usesysid IS NOT NULL \
        AND application_name <> current_setting('application_name') \
        AND coalesce(backend_type = 'client backend', true)";
    let transactions = format!(
        "SELECT virtualxid FROM pg_locks WHERE locktype = 'virtualxid' AND granted AND pid IN (SELECT pid FROM {OTHERS})"
    );
    let started = Instant::now();
    let now = connection.text("SELECT now()").await?;
    let open: Vec<_> =
        connection.query(&transactions).await?.into_iter().flatten().flatten().collect();
    let still_open = format!("{transactions} AND virtualxid = ANY({})", array(open, "text"));
    // Another role's session shows no times.
    let unreported = format!(
        "SELECT pid::text FROM {OTHERS}
           AND coalesce(backend_start < '{now}' AND state_change > now() - interval '{} seconds', true)
         UNION ALL {still_open}",
        REPORTING_DELAY.as_secs()
    );
    while started.elapsed() < REPORTING_DELAY && !connection.query(&unreported).await?.is_empty() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    // Up to 14, a collector has the counts, and its answers can be half a second old.
    if connection.version < 15 {
        tokio::time::sleep(Duration::from_millis(600)).await;
    }
    Ok((!connection.query(&still_open).await?.is_empty()).then_some(now))
}
