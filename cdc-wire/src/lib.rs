//! What the built-in sources and sinks share and `cdc-core` has no place for. It is not a stable API.

mod channel_binding;
mod chunks;
#[cfg(feature = "kafka")]
pub mod kafka;
pub mod offsets;
mod pss_key;
mod socket;
mod stored;
mod tls;

pub use crate::{
    channel_binding::server_end_point,
    chunks::{CHUNKS_PER_SPLIT, middle, patience, patience_with_views},
    socket::{Socket, malformed, receive, within},
    stored::{Format, Parsed},
    tls::{Tls, Verify},
};
