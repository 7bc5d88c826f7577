//! The ClickHouse sink and offset store, from both sources.

mod connection;
mod crashes;
mod ddl;
pub(crate) mod mirror;
pub(crate) mod mix;
mod mysql_migrations;
mod offsets;
mod oracle;
mod overrides;
mod postgres_migrations;
mod rows;
mod values;
