//! A mirror of each table, as a `ReplacingMergeTree` in which the highest version of a key wins.
//!
//! So rows may be written in any order and any number of times, and a deletion is a row too: a
//! tombstone. This is the storage under the [mirror engine](crate::mirror): [`tables`] has the DDL,
//! and [`rows`] the inserts.

mod client;
mod cluster;
mod destination;
mod endpoint;
mod features;
mod names;
mod offsets;
mod options;
mod rows;
mod sink;
mod sql;
mod tables;
mod values;

pub use self::{
    client::ClickHouseError,
    offsets::ClickHouseOffsetStore,
    options::{ClickHouseTable, UnfitValues},
    sink::ClickHouseSink,
};
