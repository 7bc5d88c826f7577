//! Sees to it that a mirror behind the topics gets what a foreign key has changed.
//!
//! A mirror can follow a cascade only after every earlier row of its tables, and before any later one.
//! In one partition that order is free. Otherwise it takes a barrier, which holds up every consumer, so
//! barriers are rationed. Where a mirror could not follow, its table is read again for it.

use std::{
    collections::HashSet,
    ops::Range,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use cdc_core::{
    Cascade, DataType, Meta, Result, SinkContext, Value, model::ForeignKeyAction, sink::Downtime,
};

/// Consumers keep up with one barrier in this time, and may fall behind by so many.
const BARRIER_INTERVAL: Duration = Duration::from_secs(2);
const BARRIER_BURST: u32 = 30;
/// How far the database's clock may be ahead of ours.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// The cascades that follow one change.
pub(super) type Group<'a> = [(Meta<'a>, Cascade<'a>)];

pub(super) struct CascadePlanner {
    always_rereads: bool,
    /// The tables that a mirror has wrong, until a snapshot that has yet to start.
    outdated: HashSet<String>,
    /// When the barriers so far will have been paid for.
    paid_at: Instant,
    /// The tables for which [`replay_windows`](Self::replay_windows) have been given.
    checked: HashSet<String>,
}

impl CascadePlanner {
    pub(super) fn new(always_rereads: bool) -> Self {
        Self {
            always_rereads,
            outdated: HashSet::new(),
            paid_at: Instant::now(),
            checked: HashSet::new(),
        }
    }

    pub(super) fn start_snapshot(&mut self, table: &str) {
        self.outdated.remove(table);
    }

    /// The tables whose rows a mirror can find, if the group reaches it in order.
    pub(super) fn followable<'a>(&self, group: &Group<'a>) -> HashSet<&'a str> {
        let mut tables: HashSet<_> = group.iter().map(|(meta, _)| meta.table()).collect();
        loop {
            let count = tables.len();
            for (meta, cascade) in group {
                let has_parent = cascade.before().is_some()
                    || cascade.key().is_some_and(|key| tables.contains(key.parent.full_name()));
                let is_wrong = self.always_rereads || self.outdated.contains(meta.table());
                if is_wrong || !has_parent || !is_followable(*meta, *cascade, group) {
                    tables.remove(meta.table());
                }
            }
            if tables.len() == count {
                return tables;
            }
        }
    }

    pub(super) fn take_barrier(&mut self) -> bool {
        let now = Instant::now();
        let is_allowed = self.paid_at < now + BARRIER_INTERVAL * BARRIER_BURST;
        if is_allowed {
            self.paid_at = self.paid_at.max(now) + BARRIER_INTERVAL;
        }
        is_allowed
    }

    /// A restored checkpoint does not know that a cascade has been sent. If this one can have been,
    /// and its table's topic has messages from these times, it must not be followed.
    pub(super) fn replay_windows(
        &mut self,
        meta: Meta<'_>,
        cx: &SinkContext,
    ) -> Vec<Range<SystemTime>> {
        if self.checked.contains(meta.table()) {
            return Vec::new();
        }
        self.checked.insert(meta.table().into());
        cx.downtimes().iter().filter(|it| may_precede_end(meta, it)).map(Downtime::times).collect()
    }

    /// Call it before the cascade is sent.
    pub(super) async fn provide_for(
        &mut self,
        meta: Meta<'_>,
        is_followed: bool,
        cx: &SinkContext,
    ) -> Result<()> {
        // A replay would find the mirror as later changes have left it.
        if is_followed {
            return cx.snapshot_if_replayed(meta.schema(), meta.version()).await.map(drop);
        }
        if !self.outdated.contains(meta.table()) {
            self.outdated.insert(meta.table().into());
        }
        cx.heal_cascade(meta.schema()).await
    }
}

/// Whether this event of the log can have been sent before the downtime ended. If not, no later one can.
pub(super) fn may_precede_end(meta: Meta<'_>, downtime: &Downtime) -> bool {
    let committed = meta.transaction().committed_at().unix_micros();
    let committed = committed.and_then(|it| it.try_into().ok()).map(Duration::from_micros);
    committed.is_none_or(|it| UNIX_EPOCH + it.saturating_sub(CLOCK_SKEW) < downtime.times().end)
}

/// A consumer can crash halfway, and must then be able to do it again. That holds while only deletes
/// go on down the chain, and no row gets a value that an earlier cascade could take for its own.
fn is_followable(meta: Meta<'_>, cascade: Cascade<'_>, group: &Group<'_>) -> bool {
    let (table, Some(key)) = (meta.schema(), cascade.key()) else { return false };
    let own = || key.columns.iter().map(|(own, _)| *own);
    let assigns = cascade
        .after()
        .is_some_and(|row| row.values().any(|it| !matches!(it, Value::Absent | Value::Null)));
    let sets_null = match cascade.before() {
        Some(_) => cascade.after().is_some(),
        None => key.on_delete == Some(ForeignKeyAction::SetNull),
    };
    let chained = group.iter().filter_map(|(_, it)| it.key().filter(|_| it.before().is_none()));
    let referenced: Vec<_> = chained
        .filter(|it| it.parent.has_name_of(table))
        .flat_map(|it| it.columns.iter().map(|(_, referenced)| *referenced))
        .collect();
    // Every store can search by these.
    let is_integer = |column: usize| {
        table
            .columns()
            .get(column)
            .is_some_and(|it| matches!(it.data_type(), DataType::Int(_) | DataType::UInt(_)))
    };
    cascade.follows_all_reads()
        && !(assigns || table.key().is_empty())
        && !(sets_null && own().any(|it| referenced.contains(&it)))
        && own().chain(table.key().iter().chain(&referenced).copied()).all(is_integer)
}
