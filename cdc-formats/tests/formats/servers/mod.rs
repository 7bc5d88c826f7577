//! The formats on real servers.

mod debezium;
