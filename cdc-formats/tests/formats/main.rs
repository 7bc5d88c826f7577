//! The formats on events that are built by hand. The executable's tests compare them with Debezium
//! and with the servers.

mod reading;
mod writing;
