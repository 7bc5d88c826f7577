//! The sinks on real servers.

mod cascades;
mod clickhouse;
mod conformance;
mod elasticsearch;
mod files;
mod healing;
mod kafka;
mod own_mirror;
mod ownership;
mod partitions;
mod rabbitmq;
mod spool;
mod stalled_pass;
mod stores;
