//! Sends cascades [as planned](crate::kafka::cascade_plan), with as few barriers as it can.

use std::{collections::HashSet, sync::Arc};

use cdc_core::{Event, Op, Result};
use cdc_net::kafka::{CASCADE, CascadeHeader, PARTITIONS};

use super::{EventMessage, Route, Writer, barrier::Part};
use crate::kafka::{
    cascade_plan::{Group, may_precede_end},
    routing::{Spread, within},
};

/// The cascades of a batch that have yet to be sent.
#[derive(Default)]
pub(super) struct Held<'a> {
    /// Those that follow the latest change.
    pub(super) group: Vec<EventMessage<'a>>,
    /// Earlier ones that share a barrier, since no message has gone to their topics since.
    parts: Vec<Part<'a>>,
    topics: HashSet<String>,
}

impl Held<'_> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.group.is_empty() && self.parts.is_empty()
    }
}

impl Writer {
    /// Sends those that must come before a message to this topic, or else all.
    pub(super) async fn send_held(
        &mut self,
        held: &mut Held<'_>,
        before: Option<&str>,
    ) -> Result<()> {
        if !held.group.is_empty() {
            self.plan_group(held).await?;
        }
        self.send_parts(held, before).await
    }

    async fn send_parts(&mut self, held: &mut Held<'_>, before: Option<&str>) -> Result<()> {
        if before.is_some_and(|topic| !held.topics.contains(topic)) {
            return Ok(());
        }
        held.topics.clear();
        self.send_as_barrier(&std::mem::take(&mut held.parts)).await
    }

    async fn plan_group(&mut self, held: &mut Held<'_>) -> Result<()> {
        let (items, mut group, mut routes) =
            (std::mem::take(&mut held.group), Vec::new(), Vec::new());
        for item in &items {
            let Event::Cascade(meta, cascade) = item.event else { continue };
            group.push((meta, cascade));
            routes.push(self.route(meta.schema(), None).await?);
        }
        self.outdate_replayed(&group, &routes).await?;
        let mut followed =
            self.cascades.as_ref().map(|it| it.followable(&group)).unwrap_or_default();
        let mut needs_barrier = group.iter().zip(&routes).any(|((meta, cascade), route)| {
            followed.contains(meta.table())
                && (cascade.before().is_none() || !self.has_one_partition(route))
        });
        if needs_barrier
            && held.parts.is_empty()
            && !self.cascades.iter_mut().any(|it| it.take_barrier())
        {
            (followed, needs_barrier) = Default::default();
        }
        for (item, route) in items.into_iter().zip(routes) {
            let (is_ordered, mut header) = (followed.contains(item.meta.table()), None);
            if let Some(planner) = &mut self.cascades {
                planner.provide_for(item.meta, is_ordered, &self.cx).await?;
                header = Some(CascadeHeader { is_ordered, topic: &route.topic }.to_string());
            }
            if needs_barrier {
                held.parts.push((item, header));
                held.topics.insert(route.topic.clone());
                continue;
            }
            self.send_parts(held, Some(&route.topic)).await?;
            // Where a table has one partition, this keeps it in order with the rows.
            let (partition, count) = match route.spread {
                Spread::Table(hash) => {
                    let count =
                        (route.partitions > 1).then_some((PARTITIONS, &*route.partitions_header));
                    (within(hash, route.partitions), count)
                }
                _ => (self.options.routing.lead(), None),
            };
            let order = [count, header.as_deref().map(|it| (CASCADE, it))];
            self.send(item, &route.topic, Some(partition), order).await?;
        }
        Ok(())
    }

    /// A chain would go by the rows that later changes have left in the mirror.
    async fn outdate_replayed(&mut self, group: &Group<'_>, routes: &[Arc<Route>]) -> Result<()> {
        let is_chain = group.iter().any(|(_, cascade)| cascade.before().is_none());
        let Some(planner) = self.cascades.as_mut().filter(|_| is_chain) else { return Ok(()) };
        for ((meta, _), route) in group.iter().zip(routes) {
            for times in planner.replay_windows(*meta, &self.cx) {
                if self.producer.has_messages(&route.topic, route.partitions, times).await? {
                    planner.provide_for(*meta, false, &self.cx).await?;
                }
            }
        }
        Ok(())
    }

    /// A replay can last for several runs, so its downtime is needed until the log has passed that.
    pub(in crate::kafka) fn needs_downtimes(&self) -> bool {
        self.cascades.is_some() && !self.cx.stores_checkpoint()
    }

    /// Call it once these have been sent.
    pub(super) fn drop_passed_downtimes(&self, events: &[Event<'_>]) {
        let is_logged = |it: &&Event<'_>| matches!(it, Event::Change(it) if it.op() != Op::Read);
        if let Some(last) = events.iter().rfind(is_logged).and_then(|it| it.meta()) {
            self.cx.retain_downtimes(|it| may_precede_end(last, it));
        }
    }

    fn has_one_partition(&self, route: &Route) -> bool {
        matches!(route.spread, Spread::Table(_) | Spread::Fixed(_))
            || (route.partitions == 1 && !self.has_partitioner)
    }
}
