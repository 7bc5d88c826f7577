use cdc_core::{Batch, Change, Event, Result, SinkContext};

use crate::Messages;

/// Turns events into messages.
///
/// ```
/// use cdc_core::{Event, Result};
/// use cdc_formats::{Encoder, Messages};
///
/// struct TableNames;
///
/// impl Encoder for TableNames {
///     fn encode(&mut self, event: Event<'_>, out: &mut Messages) -> Result<()> {
///         if let Event::Change(change) = event {
///             out.push(|value| Ok(value.extend(change.table().bytes())))?;
///         }
///         Ok(())
///     }
/// }
/// ```
pub trait Encoder: Send + 'static {
    /// Called whenever its sink is opened.
    fn open(&mut self, _cx: &SinkContext) {}

    /// Adds the messages that an event becomes, if any. For a sink that writes lines, a value must
    /// have no line break. It gets no [`Event::Message`], which has its form already.
    fn encode(&mut self, event: Event<'_>, out: &mut Messages) -> Result<()>;

    /// For a format with several rows in a message: adds one for these, and returns true. They
    /// follow each other in one record of the log, and have the same table and operation.
    fn encode_rows(&mut self, _rows: &[Change<'_>], _out: &mut Messages) -> Result<bool> {
        Ok(false)
    }
}

impl<E: Encoder + ?Sized> Encoder for Box<E> {
    fn open(&mut self, cx: &SinkContext) {
        (**self).open(cx);
    }

    fn encode(&mut self, event: Event<'_>, out: &mut Messages) -> Result<()> {
        (**self).encode(event, out)
    }

    fn encode_rows(&mut self, rows: &[Change<'_>], out: &mut Messages) -> Result<bool> {
        (**self).encode_rows(rows, out)
    }
}

/// Appends the value of each of a batch's messages, and a newline after it.
pub fn write_lines(encoder: &mut dyn Encoder, batch: &Batch, out: &mut Vec<u8>) -> Result<()> {
    let mut lines = Messages::lines(std::mem::take(out));
    let outcome = lines.add(encoder, batch, |_, _| true);
    *out = lines.into_lines();
    outcome
}
