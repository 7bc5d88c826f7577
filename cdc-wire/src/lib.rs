//! What the built-in sources share and `cdc-core` has no place for. It is not a stable API.

mod ranges;
mod renames;
mod socket;
mod stored;
mod tls;

pub use crate::{
    ranges::middle,
    renames::rename_steps,
    socket::{Socket, malformed, receive, within},
    stored::{Format, Parsed},
    tls::{Tls, Verify},
};
