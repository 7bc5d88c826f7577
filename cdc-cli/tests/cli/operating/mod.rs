//! What an operator sees: checks, the status, metrics and logs.

mod check;
mod metrics;
mod status;

const TABLE: &str =
    "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)";
