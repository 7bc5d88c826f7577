//! The headers that the sink adds to what a format writes.

use std::fmt;

/// The event's id. Further messages of one event have `.1`, `.2` and so on after it.
pub const ID: &str = "cdc.id";
/// The event's version, in decimal.
pub const VERSION: &str = "cdc.version";
/// A [`Barrier`].
pub const BARRIER: &str = "cdc.barrier";
/// On an update or a delete: how many partitions the rows were spread over, if several. All messages
/// that were spread over fewer are in Kafka before it.
pub const PARTITIONS: &str = "cdc.partitions";
/// It has no value, and marks a row that needs earlier rows of other partitions. Those are in Kafka
/// before it.
pub const WAITS: &str = "cdc.waits";
/// A [`CascadeHeader`].
pub const CASCADE: &str = "cdc.cascade";

const FORMAT: &str = "v1";

/// It marks an event about a whole table, which must be applied after every earlier row.
///
/// The sink writes it to the *lead* partition of each topic once all earlier messages are in Kafka,
/// and any copies in other partitions only after that.
#[derive(Clone, Debug, PartialEq)]
pub struct Barrier {
    /// The schema changes of one statement are applied together. This counts from 1.
    pub part: u32,
    /// How many such parts there are.
    pub parts: u32,
    /// The number of the lead partition.
    pub lead: i32,
    /// The topics of the tables that it is about.
    pub topics: Vec<String>,
}

impl Barrier {
    /// Reads what `Display` writes.
    pub fn parse(header: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(header).ok()?.split(' ');
        let (part, parts) =
            words.next().filter(|it| *it == FORMAT).and(words.next())?.split_once('/')?;
        Some(Self {
            part: part.parse().ok()?,
            parts: parts.parse().ok()?,
            lead: words.next()?.parse().ok()?,
            topics: words.map(String::from).collect(),
        })
    }
}

impl fmt::Display for Barrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { part, parts, lead, topics } = self;
        write!(f, "{FORMAT} {part}/{parts} {lead} {}", topics.join(" "))
    }
}

/// It marks a cascade that its writer has provided for, so that a mirror ends up right.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CascadeHeader<'a> {
    /// It is in order with all the rows that it is about. Otherwise its table is read again.
    pub is_ordered: bool,
    /// Its table's. A [`Barrier`] takes it to the topics of the other tables too.
    pub topic: &'a str,
}

impl<'a> CascadeHeader<'a> {
    /// Reads what `Display` writes.
    pub fn parse(header: &'a [u8]) -> Option<Self> {
        match str::from_utf8(header).ok()?.split_once(' ')? {
            ("ordered", topic) => Some(Self { is_ordered: true, topic }),
            ("reread", topic) => Some(Self { is_ordered: false, topic }),
            _ => None,
        }
    }
}

impl fmt::Display for CascadeHeader<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.is_ordered { "ordered" } else { "reread" }, self.topic)
    }
}
