//! The source against real servers, whose own answers are the oracle.

mod applications;
mod capture;
mod cascades;
mod check;
mod column_grants;
mod connection;
mod continuity;
mod ddl;
mod every_type;
mod failover;
mod images;
mod keyless;
mod large_files;
mod log;
mod mirror;
mod printed;
mod schema;
mod seeding;
mod shadows;
mod snapshots;
mod starting;
mod statements;
mod transactions;
mod unlogged_ddl;
mod values;

use cdc_testkit::on_each_version;

cdc_testkit::pipeline_process!();
