//! The ClickHouse sink and offset store, from both sources.

mod connection;
mod crashes;
mod ddl;
mod offsets;
mod overrides;
mod releases;
mod rows;
mod values;
