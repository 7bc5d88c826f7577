//! Puts an event about a whole table after its earlier rows, whichever process reads those.
//!
//! A partition stops at such an event, and commits its offset there once its sinks have made the
//! rows before it durable. The group's committed offsets are thus all that the processes share. The
//! reader of the lead partition delivers the event when every partition of the table's topics has
//! come that far. The other partitions skip their copies when the lead has committed past it.
//!
//! A row can wait in the same way, as its own lead, for rows that it needs from other partitions.
//!
//! A partition may have no copy to stop at, since the format has none or the producer crashed. It
//! counts as having come that far once it commits a later version, or all that it held when the
//! event was seen. No wait can be mutual, since each is for an event with a lower version.

use std::collections::BTreeMap;

use cdc_net::kafka::Barrier;
use rdkafka::message::OwnedMessage;

use crate::cursor::{Marks, Partition, after, before};

/// A partition that has stopped, or whose lead is collecting the parts of a barrier.
pub(crate) struct BarrierWait {
    pub(crate) barrier: Barrier,
    pub(crate) version: u64,
    /// The offsets of the barrier's first part, and of the message after its last.
    pub(crate) offsets: (i64, i64),
    /// None if this partition is the lead.
    pub(crate) lead: Option<Partition>,
    pub(crate) messages: Vec<OwnedMessage>,
    /// It waits at a row, rather than at an event about a whole table.
    pub(crate) is_row: bool,
    /// The end of each partition that it waits for, taken after the barrier was seen.
    pub(crate) ends: Option<BTreeMap<Partition, i64>>,
}

impl BarrierWait {
    pub(crate) fn is_complete(&self) -> bool {
        self.barrier.part >= self.barrier.parts
    }

    /// A partition that has not reached the barrier yet, if there is one.
    pub(crate) fn awaited<'a>(
        &'a self,
        own: &'a Partition,
        committed: &Marks,
    ) -> Option<&'a Partition> {
        let needed = if self.lead.is_some() { after(self.version) } else { before(self.version) };
        let is_there = |(partition, end): &(&Partition, &i64)| match committed.get(*partition) {
            Some(mark) if *partition == own => mark.offset >= self.offsets.0,
            Some(mark) => mark.progress >= needed || mark.offset >= **end,
            None => **end == 0,
        };
        match &self.ends {
            Some(ends) => ends.iter().find(|end| !is_there(end)).map(|(partition, _)| partition),
            None => Some(own),
        }
    }
}
