//! The executable, as a user runs it.

mod campaign;
mod commands;
mod compatibility;
mod config;
mod crashes;
mod demo;
mod hive;
mod migrations;
mod mysql;
mod operating;
mod packaging;
mod postgres;
mod reload;
mod routes;
mod snapshots;
mod spool;
mod standby;
mod verify;

fn cdc() -> std::process::Command {
    std::process::Command::new(env!("CARGO_BIN_EXE_cdc"))
}
