//! The ClickHouse sink and offset store, from both sources.

mod cluster;
mod connection;
mod crashes;
mod ddl;
mod offsets;
mod overrides;
mod queries;
mod releases;
mod rows;
mod values;
