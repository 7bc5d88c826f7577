//! From the source's starting position to a pipeline that is ready.

use std::{collections::HashSet, sync::Arc};

use super::{
    intake::describe_tables, parts::Parts, resume::Resume, router::Router, shared::Shared,
    status::State,
};
use crate::{
    checkpoint::{Position, SinkSet},
    error::Result,
    model::{BatchBuilder, Event, changes_across_gap},
    snapshot::{Merge, SnapshotMode},
};

/// Saves the run's first checkpoint, and tells the sinks what has changed since the last run.
pub(super) async fn start_up(
    router: &mut Router<'_>,
    parts: &Parts,
    shared: &Shared,
    resume: &Resume,
    start: Position,
) -> Result<Merge> {
    let (reader, version) = (parts.reloads.reader(), router.dispatcher().next_version());
    router.require_whole(reader.tables(&start)?.iter().map(|table| &**table))?;
    let is_automatic = parts.snapshots.mode != SnapshotMode::Never;
    let mut saved = resume.checkpoint().cloned();
    // What was to be read may stand for changes, so it stays when snapshots are turned off.
    if let Some(saved) = saved.as_mut().filter(|_| parts.reloads.cx.delivers_whole_rows) {
        Arc::make_mut(&mut saved.snapshots).is_automatic &= is_automatic;
    }
    let mut merge = Merge::new(
        reader.clone(),
        parts.snapshots.limits,
        is_automatic,
        saved.as_ref(),
        start.clone(),
        version,
    )?;
    merge.reads_partial_rows = parts.reloads.cx.delivers_whole_rows;
    merge.hidden.clone_from(&parts.reloads.views.current().hidden);
    // The first checkpoint keeps a crash from moving a first run's start. After a gap it must stay
    // behind the gap, until the sinks have been told what became of the tables.
    let first = resume.lost_position().unwrap_or(&start).clone();
    let update = router.start(resume, &first)?;
    if resume.saved.is_none() && is_automatic {
        let wanted: HashSet<_> =
            router.tables_for(&SinkSet::All, &start, |_| true)?.into_iter().collect();
        merge.read_only(|table| wanted.contains(table));
    }
    if !resume.added_sinks.is_empty() {
        let added = SinkSet::only(resume.added_sinks.iter().map(|sink| shared.sinks.name(*sink)));
        if is_automatic {
            let tables = router.tables_for(&added, &start, |_| true)?;
            shared.log(format_args!(
                "starting a snapshot of {} for the new {added}",
                describe_tables(&tables)
            ));
            merge.read_tables(tables, &added);
        } else {
            let problem =
                format_args!("the new {added} will get changes only from the checkpoint on");
            shared.warnings.announce("sink_added", problem);
        }
    }
    router.checkpoint(first.clone(), merge.progress().clone()).await?;
    if resume.lost_position().is_none() {
        shared.enter(State::Running);
    }
    shared.log(format_args!("following the log from {start:?}"));

    if resume.saved.is_some() {
        merge.assume_touched();
        let mut builder = BatchBuilder::new();
        builder.copy(Event::Restart)?;
        router
            .pass(builder.finish(), &SinkSet::All, Some(first.clone()), merge.progress().clone())
            .await?;
    }
    if let Some(update) = update {
        router.update(update, first, &mut merge).await?;
    }
    if let Some(lost) = resume.lost_position() {
        router.refuse_newly_unmatched(&start)?;
        let (old, new) = (reader.tables(lost)?, reader.tables(&start)?);
        let changes = changes_across_gap(&format!("gap-{version:x}"), &old, &new)?;
        router.pass(changes, &SinkSet::All, Some(start.clone()), merge.progress().clone()).await?;
        router.checkpoint(start, merge.progress().clone()).await?;
        shared.enter(State::Running);
    }
    parts.reloads.answer_all();
    Ok(merge)
}
