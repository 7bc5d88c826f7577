//! `cdc run` keeps a ClickHouse mirror equal through the migrations of frameworks and tools.

mod mysql;
mod postgres;
