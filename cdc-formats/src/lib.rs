//! Turns events into messages: the [`Native`] format, and [`Debezium`]'s.
//!
//! ```
//! use cdc_core::{Batch, Result};
//! use cdc_formats::{Encoder, Native};
//!
//! fn to_json_lines(batch: &Batch) -> Result<Vec<u8>> {
//!     let mut lines = Vec::new();
//!     Native::new().encode(batch, &mut lines)?;
//!     Ok(lines)
//! }
//! ```

mod debezium;
mod json;
mod native;
mod per_table;

use cdc_core::{Batch, Result, SinkContext};

pub use crate::{debezium::Debezium, native::Native};

/// Writes events as lines of text.
pub trait Encoder: Send + 'static {
    /// Called whenever its sink is opened.
    fn open(&mut self, _cx: &SinkContext) {}

    /// Appends a line, with its newline, for each message that the batch becomes.
    fn encode(&mut self, batch: &Batch, out: &mut Vec<u8>) -> Result<()>;
}

impl Encoder for Box<dyn Encoder> {
    fn open(&mut self, cx: &SinkContext) {
        (**self).open(cx);
    }

    fn encode(&mut self, batch: &Batch, out: &mut Vec<u8>) -> Result<()> {
        (**self).encode(batch, out)
    }
}
