//! Events as messages, and back: the [`Native`] format, [`Debezium`]'s and [`Canal`]'s.
//!
//! Each is an [`Encoder`] and a [`Decoder`], to be given to a sink or a source. So can your own be.
//!
//! ```
//! use cdc_core::{Batch, Result};
//! use cdc_formats::{Native, write_lines};
//!
//! fn to_json_lines(batch: &Batch) -> Result<Vec<u8>> {
//!     let mut lines = Vec::new();
//!     write_lines(&mut Native::new(), batch, &mut lines)?;
//!     Ok(lines)
//! }
//! ```

mod canal;
mod debezium;
mod decoder;
mod decoding;
mod encoder;
mod json;
mod messages;
mod native;
mod parse;
mod per_table;

pub use crate::{
    canal::Canal,
    debezium::{BinaryMode, Debezium, DecimalMode},
    decoder::{Decoder, Received},
    encoder::{Encoder, write_lines},
    messages::{Draft, Message, Messages},
    native::Native,
};
