//! The source against real servers.

mod capture;
mod check;
mod connection;
mod continuity;
mod every_type;
mod harmless;
mod log;
mod mirror;
mod schema;
mod snapshots;
