//! Fetches what cascades need, and has the tables read again where they cannot be followed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use cdc_core::{Batch, Cascade, Event, Meta, Result};

use super::{Session, current};
use crate::mirror::{
    Destination, Scalar, Writer,
    cascade::{Link, Needs, Pass, Resolved, Step, Stored, Wanted},
    table::Table,
};

/// Of one run of steps. A single cascade that finds more has its table read again.
const MOST_FOUND_ROWS: usize = 100_000;
/// From Kafka, where one that finds more stops the pipeline.
const MOST_FOUND_SHARED: usize = 2_000_000;

/// How an attempt at a run of steps has ended.
enum Attempt<'a> {
    Resolved(Resolved<'a>),
    /// The table of this index has too many rows for it.
    TooLarge(usize),
    /// A table has been paused.
    Refused,
}

impl<D: Destination> Session<D> {
    pub(super) async fn take_cascade(
        &mut self,
        place: (&Batch, usize),
        meta: Meta<'_>,
        cascade: Cascade<'_>,
    ) -> Result<()> {
        // Behind a spool, the pipeline sees to them.
        if self.cx.repeats_versions() && self.cx.can_snapshot() {
            return Ok(());
        }
        let index = self.tables.index(meta.schema(), &self.cx);
        if cascade.key().is_none() {
            return self.read_again(index).await;
        }
        if !self.catalog.is_shared() {
            let outcome = self.prepare_for(index, meta).await;
            self.report(index, outcome).await?;
        } else if self.tables.all[index].buffer.is_none() {
            return Ok(());
        }
        if cascade.before().is_some() {
            self.defer(index, place);
        } else if self.catalog.is_shared() {
            self.deferred.has_chain = true;
        }
        Ok(())
    }

    async fn prepare_for(&mut self, index: usize, meta: Meta<'_>) -> Result<()> {
        let table = &mut self.tables.all[index];
        match table.health.is_paused() || current(table, meta).is_some() {
            true => Ok(()),
            false => self.prepare(index, meta, &[]).await,
        }
    }

    /// Call it at a batch's first cascade from Kafka, since other consumers may have altered the mirrors.
    /// A table whose cascades are to be passed over is left with no buffer.
    pub(super) async fn refresh_cascaded_tables(&mut self, batch: &Batch) -> Result<()> {
        self.write_deferred().await?;
        let mut seen = BTreeSet::new();
        for event in batch.events() {
            let Event::Cascade(meta, _) = event else { continue };
            let index = self.tables.index(meta.schema(), &self.cx);
            if !seen.insert(index) {
                continue;
            }
            let stored = self.catalog.written(meta.schema()).await?.map(|mirror| mirror.record);
            let buffer = self.tables.all[index].buffer.as_ref();
            if buffer.map(|it| &it.ready.mirror.record) != stored.as_ref() {
                self.retire(index).await?;
            }
            // Only a barrier that its writer broke off can come so late, and the table was then read again.
            match stored
                .is_some_and(|it| it.version <= meta.version() || self.profile.holds_documents)
            {
                true => self.prepare_for(index, meta).await?,
                false => self.retire(index).await?,
            }
        }
        Ok(())
    }

    /// Adds a cascade to a chain, if it is a chained one that is new to that.
    pub(super) fn link<'a>(
        &mut self,
        chain: &mut Vec<Link<'a>>,
        meta: Meta<'a>,
        cascade: Cascade<'a>,
    ) {
        let Some(key) = cascade.key().filter(|_| cascade.before().is_none()) else { return };
        let [parent, child] =
            [&key.parent, meta.schema()].map(|it| self.tables.index(it, &self.cx));
        let is_passed_over = |index: usize| self.tables.all[index].buffer.is_none();
        if self.catalog.is_shared() && (is_passed_over(parent) || is_passed_over(child)) {
            return;
        }
        if !chain
            .iter()
            .any(|it| it.child == child && (std::ptr::eq(it.key, &**key) || it.key == &**key))
        {
            let columns = self.tables.all[parent].schema.columns();
            let place = |(_, it): &(usize, usize)| {
                let name = key.parent.columns()[*it].name();
                // No table can be searched by such a column.
                columns.iter().position(|column| column.name() == name).unwrap_or(usize::MAX)
            };
            let referenced = key.columns.iter().map(place).collect();
            chain.push(Link { parent, child, schema: meta.schema(), key, referenced });
        }
    }

    async fn read_again(&mut self, index: usize) -> Result<()> {
        let Table { schema, health, .. } = &self.tables.all[index];
        if health.is_paused() {
            return Ok(());
        }
        self.cx.heal_cascade(schema).await.map(|()| self.catalog.note_outdated(schema))
    }

    pub(super) async fn write_steps<'a>(
        &mut self,
        mut steps: Vec<Step<'a>>,
        mut chains: Vec<Vec<Link<'a>>>,
    ) -> Result<()> {
        let mut count = steps.len();
        while !steps.is_empty() {
            self.leave_out(BTreeSet::new(), &mut steps, &mut chains).await?;
            count = count.min(steps.len());
            let mut resolved = match self.attempt(&steps[..count], &chains).await? {
                Attempt::Resolved(resolved) => resolved,
                Attempt::TooLarge(_) if count > 1 => {
                    count /= 2;
                    continue;
                }
                Attempt::TooLarge(index) => {
                    self.leave_out([index].into(), &mut steps, &mut chains).await?;
                    count = steps.len();
                    continue;
                }
                Attempt::Refused => continue,
            };
            steps.drain(..count);
            count = count.saturating_mul(2).max(1);
            for index in resolved.remember(&mut self.tables.all) {
                self.read_again(index).await?;
            }
            for (turn, stage) in resolved.stages().enumerate() {
                if turn > 0 {
                    self.send().await?;
                }
                for (index, changes) in stage {
                    let outcome = self.complete(index, &changes).await;
                    self.report(index, outcome).await?;
                }
            }
        }
        Ok(())
    }

    /// Takes out the cascades into these tables and into any other that cannot be searched, and has
    /// those read again. So are the children of a table that may lack rows.
    async fn leave_out(
        &mut self,
        mut lost: BTreeSet<usize>,
        steps: &mut Vec<Step<'_>>,
        chains: &mut [Vec<Link<'_>>],
    ) -> Result<()> {
        let needs = Needs::of(steps, chains, &self.tables.all);
        lost.extend(
            needs
                .iter()
                .filter(|(index, needs)| !self.can_search(**index, needs))
                .map(|(index, _)| *index),
        );
        // Its rows may have come in another shape so far.
        let is_unprepared = |link: &&Link<'_>| *self.tables.all[link.child].schema != *link.schema;
        lost.extend(chains.iter().flatten().filter(is_unprepared).map(|link| link.child));
        let mut doubted = lost.clone();
        doubted.extend(
            needs.keys().filter(|index| self.catalog.is_outdated(&self.tables.all[**index].schema)),
        );
        // What is found through such a parent is still applied, so that a later snapshot can be the last.
        let mut wrong = lost.clone();
        let links = || chains.iter().flatten();
        while let Some(link) =
            links().find(|it| doubted.contains(&it.parent) && !wrong.contains(&it.child))
        {
            wrong.insert(link.child);
            doubted.insert(link.child);
        }
        steps.retain(|step| !matches!(step, Step::Cascade(table, ..) if lost.contains(table)));
        for chain in chains {
            chain.retain(|link| !lost.contains(&link.parent) && !lost.contains(&link.child));
        }
        for index in wrong {
            if lost.contains(&index) {
                self.tables.all[index].recent = Default::default();
            }
            self.read_again(index).await?;
        }
        Ok(())
    }

    fn can_search(&self, index: usize, Needs { searches, tracked }: &Needs) -> bool {
        let Table { schema, health, buffer, .. } = &self.tables.all[index];
        let Some(buffer) = buffer.as_ref().filter(|_| !health.is_paused()) else { return false };
        let can_find = |column: &usize| {
            schema.columns().get(*column).is_some_and(|it| Scalar::holds(it.data_type()))
                && buffer.writer.can_find(*column, searches.iter().any(|it| it.contains(column)))
        };
        !schema.key().is_empty() && tracked.iter().all(can_find)
    }

    async fn attempt<'a>(
        &mut self,
        steps: &[Step<'a>],
        chains: &[Vec<Link<'a>>],
    ) -> Result<Attempt<'a>> {
        let (needs, mut stored) = (Needs::of(steps, chains, &self.tables.all), Stored::new());
        let last = steps.iter().rev().find_map(|step| match step {
            Step::Cascade(_, meta, ..) => Some(meta.version()),
            Step::Change(..) => None,
        });
        let is_shared = self.catalog.is_shared();
        if let Some(version) = last {
            // A replay would find the mirror as later changes have left it.
            for (index, _) in needs.iter().filter(|(_, it)| !(is_shared || it.searches.is_empty()))
            {
                let outcome = self.catalog.guard(&self.tables.all[*index].schema, version).await;
                self.report(*index, outcome).await?;
            }
            let has_unsent = |index: &usize| {
                self.tables.all[*index].buffer.as_ref().is_some_and(|it| !it.is_empty())
            };
            if needs.keys().any(has_unsent) {
                self.settle().await
            } else {
                self.sender.sent.clone().await
            }?;
            if needs.keys().any(|index| self.tables.all[*index].health.is_paused()) {
                return Ok(Attempt::Refused);
            }
        }
        let mut room =
            if is_shared && steps.len() == 1 { MOST_FOUND_SHARED } else { MOST_FOUND_ROWS };
        loop {
            let mut pass = Pass::run(steps, chains, &self.tables.all, &needs, &stored, is_shared)?;
            let wanted = std::mem::take(&mut pass.wanted);
            if wanted.is_empty() {
                return Ok(Attempt::Resolved(pass.finish()));
            }
            if let Some(failure) = self.fetch(wanted, &needs, &mut stored, &mut room).await? {
                return Ok(failure);
            }
        }
    }

    async fn fetch(
        &mut self,
        wanted: Wanted,
        needs: &BTreeMap<usize, Needs>,
        stored: &mut Stored,
        room: &mut usize,
    ) -> Result<Option<Attempt<'static>>> {
        for ((index, by), values) in wanted {
            let (values, columns) =
                (Vec::from_iter(values), Vec::from_iter(needs[&index].tracked.iter().copied()));
            let Some(buffer) = &self.tables.all[index].buffer else {
                return Ok(Some(Attempt::Refused));
            };
            let rows = match buffer.writer.find_rows(&by, &values, &columns, *room).await {
                Ok(Some(rows)) => rows,
                Ok(None) => return Ok(Some(Attempt::TooLarge(index))),
                Err(error) => {
                    return self.report(index, Err(error)).await.map(|()| Some(Attempt::Refused));
                }
            };
            *room = room.saturating_sub(rows.len());
            let mut found: HashMap<_, _> = values.into_iter().map(|it| (it, Vec::new())).collect();
            for row in rows.into_iter().filter(|row| row.values.len() == columns.len()) {
                let slot = |column: &usize| columns.partition_point(|it| it < column);
                let own: Vec<_> =
                    by.iter().map(|column| row.values[slot(column)].clone()).collect();
                found.get_mut(&own).into_iter().for_each(|rows| rows.push(row.clone()));
            }
            stored.entry((index, by)).or_default().extend(found);
        }
        Ok(None)
    }
}
