//! The source against real servers.

mod applications;
mod capture;
mod check;
mod column_grants;
mod connection;
mod continuity;
mod copy;
mod every_type;
mod generated;
mod harmless;
mod healing;
mod log;
mod masks;
mod mirror;
mod mirrored;
mod overlapping;
mod schema;
mod snapshots;
mod standby;
mod text;
mod unpublished;
mod upgrade;

cdc_testkit::pipeline_process!();
