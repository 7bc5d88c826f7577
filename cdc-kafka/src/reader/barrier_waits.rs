//! Stops partitions at [barriers](crate::barriers), and lets them go on.

use std::collections::BTreeSet;

use cdc_core::Result;
use cdc_net::kafka::Barrier;
use rdkafka::{Message, Offset, message::BorrowedMessage};

use super::Reader;
use crate::{
    barriers::BarrierWait,
    cursor::{Mark, Partition, after, before},
    decoding::{SinkHeaders, headers},
    group::partitions_in,
};

impl Reader {
    /// A foreign schema change has no barrier, and waits for its own partition alone.
    pub(super) fn wait_at_barrier(
        &mut self,
        partition: Partition,
        message: &BorrowedMessage<'_>,
        barrier: Option<Barrier>,
        version: Option<u64>,
    ) -> Result<()> {
        let (offset, version) = (message.offset(), version.unwrap_or(0));
        let alone = || Barrier { part: 1, parts: 1, lead: partition.1, topics: Vec::new() };
        let mut barrier = barrier.unwrap_or_else(alone);
        barrier.topics.retain(|topic| self.settings.filter.matches(topic));
        // A message that was copied from a topic of another name leads itself.
        if !barrier.topics.iter().any(|topic| **topic == *partition.0) {
            barrier.topics = vec![partition.0.to_string()];
        }
        let lead =
            Some((barrier.topics[0].as_str().into(), barrier.lead)).filter(|it| *it != partition);
        let earlier =
            self.waiting.remove(&partition).filter(|it| it.barrier.part + 1 == barrier.part);
        let (first, mut messages) =
            earlier.map_or((offset, Vec::new()), |it| (it.offsets.0, it.messages));
        messages.extend(lead.is_none().then(|| message.detach()));
        let offsets = (first, offset + 1);
        let waiting =
            BarrierWait { barrier, version, offsets, lead, messages, is_row: false, ends: None };
        if waiting.is_complete() {
            self.advance(partition.clone(), Mark { offset: first, progress: before(version) });
            self.group.set_paused(&partition, true)?;
        }
        self.waiting.insert(partition, waiting);
        Ok(())
    }

    /// Returns whether the message is a row that must wait, which it does in these cases.
    ///
    /// - More partitions move keys, so a mirror's first update or delete under each count of them
    ///   waits until every partition has come as far. So does a row that asks for that.
    /// - A partition that was added later, or has expired further, lacks the copies of earlier
    ///   barriers. So its first row waits until partition 0 has come as far.
    pub(super) fn wait_at_row(
        &mut self,
        partition: &Partition,
        message: &BorrowedMessage<'_>,
        sink_headers: &SinkHeaders<'_>,
    ) -> Result<bool> {
        let has_passed_one = self.marks.get(partition).is_some_and(|it| it.progress % 2 == 1);
        let SinkHeaders { version: Some(version), barrier: None, .. } = *sink_headers else {
            return Ok(false);
        };
        let is_settled =
            sink_headers.partitions <= self.settled.get(&partition.0).copied().unwrap_or(0);
        let (lead, version) = match self.decoding.has_mirror {
            true if sink_headers.needs_earlier_rows || !is_settled => (partition.1, version),
            _ if partition.1 == 0 || has_passed_one => return Ok(false),
            _ => (0, version.saturating_sub(1)),
        };
        let barrier = Barrier { part: 1, parts: 1, lead, topics: Vec::new() };
        self.wait_at_barrier(partition.clone(), message, Some(barrier), Some(version))?;
        if let Some(waiting) = self.waiting.get_mut(partition) {
            (waiting.messages, waiting.is_row) = (vec![message.detach()], true);
        }
        Ok(true)
    }

    pub(super) fn release(&mut self) -> Result<()> {
        if !self.waiting.values().any(BarrierWait::is_complete) {
            return Ok(());
        }
        self.find_ends()?;
        let awaited = self
            .waiting
            .values()
            .flat_map(|waiting| waiting.ends.iter().flatten().map(|(it, _)| it));
        let committed = self.group.committed(awaited.collect::<BTreeSet<_>>())?;
        let free =
            self.waiting.extract_if(.., |own, waiting| waiting.awaited(own, &committed).is_none());
        for (partition, waiting) in free.collect::<Vec<_>>() {
            let outcome = self.pass(&partition, waiting);
            // Some of a barrier's parts must not be delivered without the rest.
            outcome.inspect_err(|_| (self.builder, self.has_progress) = Default::default())?;
            self.group.set_paused(&partition, false)?;
        }
        Ok(())
    }

    fn find_ends(&mut self) -> Result<()> {
        let is_new = |waiting: &BarrierWait| waiting.is_complete() && waiting.ends.is_none();
        if !self.waiting.values().any(is_new) {
            return Ok(());
        }
        // The barrier may be the first sign of a topic, or of more partitions.
        self.refresh()?;
        for (own, waiting) in self.waiting.iter_mut().filter(|(_, waiting)| is_new(waiting)) {
            let is_named = |topic: &str| waiting.barrier.topics.iter().any(|it| it == topic);
            let mut awaited =
                partitions_in(self.topics.iter().filter(|(topic, _)| is_named(topic)));
            awaited.retain(|it| waiting.lead.as_ref().is_none_or(|lead| lead == it));
            awaited.extend((waiting.lead.is_none() && !awaited.contains(own)).then(|| own.clone()));
            let ends = self.group.offsets(&awaited, Offset::End)?;
            waiting.ends =
                Some(ends.into_iter().map(|(partition, end)| (partition, end.offset)).collect());
        }
        Ok(())
    }

    /// Delivers the messages that were waiting, in a batch of their own.
    fn pass(&mut self, partition: &Partition, waiting: BarrierWait) -> Result<()> {
        self.send()?;
        for message in &waiting.messages {
            let outcome = headers(message).and_then(|headers| {
                let sink_headers = SinkHeaders::read(&headers)?;
                let (labels, out) = ((&headers[..], &sink_headers), &mut self.builder);
                let has_whole_table = !waiting.is_row || self.settings.is_partitioned_by_table;
                let decoded = self.decoding.decode(message, labels, has_whole_table, out)?;
                Ok((decoded, sink_headers.version, sink_headers.partitions))
            });
            match outcome {
                Ok((decoded, version, partitions)) => {
                    self.check_layouts(partition, message.offset(), version, &decoded)?;
                    _ = self.builder.commit();
                    if waiting.lead.is_none() {
                        let settled = self.settled.entry(partition.0.clone()).or_default();
                        *settled = partitions.max(*settled);
                    }
                }
                Err(error) => {
                    self.builder.rollback();
                    self.decoding.send_to_dead_letters(message, error)?;
                }
            }
        }
        self.advance(
            partition.clone(),
            Mark { offset: waiting.offsets.1, progress: after(waiting.version) },
        );
        self.send()
    }
}
