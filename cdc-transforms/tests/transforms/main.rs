//! Each transform on events that are made up. The executable's tests run them on real servers.

mod columns;
mod conditions;
mod log;
mod rows;
