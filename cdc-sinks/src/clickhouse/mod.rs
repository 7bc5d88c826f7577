//! A mirror of each table, as a `ReplacingMergeTree` in which the highest version of a key wins.
//!
//! So rows may be written in any order and any number of times, and a deletion is a row too: a
//! tombstone. What that does not cover has a module each: [`rows`] for changes that the log gives
//! only in part, and [`tables`] for DDL, which cannot simply be repeated.

mod client;
mod endpoint;
mod inspect;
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
