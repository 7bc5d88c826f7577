//! The executable, as a user runs it.

mod clickhouse;
mod commands;
mod config;
mod crashes;
mod debezium;
mod kafka;
mod mysql;
mod postgres;
mod project;
mod snapshots;
