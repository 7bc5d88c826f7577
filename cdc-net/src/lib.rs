//! Connections for the built-in sources and sinks: sockets, TLS and the Kafka client.
//! It is not a stable API.

mod channel_binding;
#[cfg(feature = "kafka")]
pub mod kafka;
mod pss_key;
mod socket;
mod tls;

pub use crate::{
    channel_binding::server_end_point,
    socket::{Socket, malformed, receive, within},
    tls::{Tls, Verify},
};
