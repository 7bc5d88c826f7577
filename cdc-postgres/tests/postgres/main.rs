//! The source against real servers.

mod capture;
mod check;
mod connection;
mod continuity;
mod copy;
mod every_type;
mod generated;
mod harmless;
mod log;
mod mirror;
mod schema;
mod snapshots;
