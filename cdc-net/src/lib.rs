//! Connections for the built-in sources and sinks: sockets, TLS, credentials and the Kafka client.
//! It is not a stable API.

#[cfg(feature = "aws-keys")]
pub mod aws;
mod channel_binding;
#[cfg(feature = "kafka")]
pub mod kafka;
mod provider;
mod pss_key;
mod socket;
mod tls;

pub use crate::{
    channel_binding::server_end_point,
    provider::Provider,
    socket::{Socket, malformed, receive, within},
    tls::{Tls, Verify},
};
