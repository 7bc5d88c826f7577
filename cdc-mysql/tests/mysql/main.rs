//! The source against real servers, whose own answers are the oracle.

mod capture;
mod check;
mod connection;
mod continuity;
mod every_type;
mod log;
mod schema;
mod values;
