use std::fmt;

use super::{
    cells::{Cell, Heap},
    value::Value,
};

/// What an application has sent through the log: a row of an outbox, or a logical message on Postgres.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub(super) heap: &'a Heap,
    /// The topic, the key, the payload, and then each header's name and value.
    pub(super) cells: &'a [Cell],
}

impl<'a> Message<'a> {
    /// Where it is to go. A logical message's is its prefix.
    pub fn topic(&self) -> &'a str {
        self.text(0)
    }

    /// Messages with the same key are to stay in order.
    pub fn key(&self) -> Option<&'a [u8]> {
        self.bytes(1)
    }

    /// Its contents, unless those are NULL.
    pub fn payload(&self) -> Option<&'a [u8]> {
        self.bytes(2)
    }

    /// Each one's name and value.
    pub fn headers(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> + Clone + use<'a> {
        let message = *self;
        let header = move |at| (message.text(at), message.bytes(at + 1).unwrap_or_default());
        (3..self.cells.len()).step_by(2).map(header)
    }

    fn text(&self, index: usize) -> &'a str {
        if let Value::Text(text) = self.heap.read(&self.cells[index]) { text } else { "" }
    }

    fn bytes(&self, index: usize) -> Option<&'a [u8]> {
        if let Value::Bytes(bytes) = self.heap.read(&self.cells[index]) {
            Some(bytes)
        } else {
            None
        }
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let headers = self.headers().map(|(name, value)| (name, String::from_utf8_lossy(value)));
        f.debug_struct("Message")
            .field("topic", &self.topic())
            .field("key", &self.key().map(String::from_utf8_lossy))
            .field("headers", &Vec::from_iter(headers))
            .field("payload", &self.payload().map(String::from_utf8_lossy))
            .finish()
    }
}
