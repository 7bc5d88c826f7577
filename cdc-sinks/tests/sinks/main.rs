//! Sinks under faults that are made up. The executable's tests run them against real servers.

mod jsonl;
#[cfg(feature = "spool")]
mod spool;
