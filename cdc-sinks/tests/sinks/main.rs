//! Sinks under faults that are made up. The executable's tests run them against real servers.

#[cfg(all(
    feature = "clickhouse",
    feature = "elasticsearch",
    feature = "hdfs",
    feature = "kafka",
    feature = "rabbitmq",
    feature = "s3"
))]
mod descriptions;
mod file_mode;
mod jsonl;
#[cfg(feature = "spool")]
mod spool;
