//! Sends the events that every consumer must take in order with the rows of all partitions.

use std::collections::HashSet;

use cdc_core::{Event, Result};
use cdc_net::kafka::{BARRIER, Barrier, CASCADE};

use super::{EventMessage, Writer};
use crate::kafka::routing::{Partitioning, Spread, within};

/// A cascade has its header beside it.
pub(super) type Part<'a> = (EventMessage<'a>, Option<String>);

impl Writer {
    pub(super) async fn send_schema_changes(&mut self, schema_changes: &[Part<'_>]) -> Result<()> {
        // Each part goes to the topics of all, so they stay together only if a name links them.
        let mut names = HashSet::new();
        let are_linked = schema_changes.iter().any(|(item, _)| match item.event {
            Event::Schema(meta, change) => {
                let is_rename = change.before().is_some_and(|it| it.full_name() != meta.table());
                is_rename || !names.insert(meta.table())
            }
            _ => false,
        });
        let together = if are_linked { usize::MAX } else { 1 };
        for items in schema_changes.chunks(together) {
            self.send_as_barrier(items).await?;
        }
        Ok(())
    }

    /// Sends events about whole tables in the order that a [`Barrier`] promises.
    pub(super) async fn send_as_barrier(&mut self, items: &[Part<'_>]) -> Result<()> {
        let Some((first, of_cascade)) = items.first() else { return Ok(()) };
        let mut topics = Vec::new();
        for (item, _) in items {
            let old =
                if let Event::Schema(_, change) = item.event { change.before() } else { None };
            for table in old.into_iter().chain([item.meta.schema()]) {
                topics.push(self.topic(table, None)?);
            }
        }
        topics.sort();
        topics.dedup();
        let mut counts = Vec::new();
        for topic in &topics {
            // Partitions may have been added.
            let (before, now) = (self.partitions.remove(topic), self.partitions(topic).await?);
            if before.is_some_and(|before| before != now) {
                self.routes.clear();
            }
            counts.push(now);
        }

        let routing = &self.options.routing;
        let is_copied = first.message.is_for_every_partition() || of_cascade.is_some();
        let lead = match routing.spread(first.meta.schema(), self.cx.warnings())? {
            Spread::Table(hash) if !is_copied => within(hash, counts[0]),
            _ => routing.lead(),
        };
        let is_fixed = matches!(routing.partitioning, Partitioning::Fixed(_));
        let is_copied = is_copied && !(is_fixed && routing.hash_rules.is_empty());
        let places = topics
            .iter()
            .zip(&counts)
            .flat_map(|(topic, count)| (0..*count).map(move |at| (topic, at)));
        let (leads, others): (Vec<_>, Vec<_>) =
            places.partition(|(_, partition)| *partition == lead);
        let is_alone = leads.len() + others.len() == 1;
        let rounds =
            leads.chunks(1).chain(Some(&others[..]).filter(|it| is_copied && !it.is_empty()));
        let rounds: Vec<_> = rounds.collect();
        for round in rounds {
            if !is_alone {
                self.producer.delivered().await?;
            }
            for (part, (item, cascade)) in (1..).zip(items) {
                let parts = items.len() as u32;
                let header = Barrier { part, parts, lead, topics: topics.clone() }.to_string();
                let order = [Some((BARRIER, &*header)), cascade.as_deref().map(|it| (CASCADE, it))];
                // Cascades can be many, and the last is enough to stop a partition.
                let is_needed = |at: &i32| *at == lead || cascade.is_none() || part == parts;
                for (topic, partition) in round.iter().filter(|(_, at)| is_needed(at)) {
                    self.send(*item, topic, Some(*partition), order).await?;
                }
            }
        }
        Ok(())
    }
}
