use super::context::SourceContext;
use crate::{
    checkpoint::Position,
    error::Result,
    model::{Batch, BatchBuilder},
};

/// Decides where a source's batches end, and sends them.
///
/// A batch ends with a transaction where it can, so that a checkpoint can follow it.
#[derive(Debug)]
pub struct Batcher<'a> {
    cx: &'a SourceContext,
    last_position: Option<Position>,
    has_sent_part: bool,
}

impl<'a> Batcher<'a> {
    /// One for a run of the source.
    pub fn new(cx: &'a SourceContext) -> Self {
        Self { cx, last_position: cx.resume_from().cloned(), has_sent_part: false }
    }

    /// Between transactions: whether to send what has been built, though more log has arrived.
    #[inline]
    pub fn is_due(&self, builder: &BatchBuilder) -> bool {
        self.has_sent_part
            || (self.cx.wants_every_position && builder.events().len() > 0)
            || builder.bytes() >= self.cx.batch_bytes() / 2
    }

    /// Inside a transaction: whether a [part](Self::send_part) of it must be sent.
    #[inline]
    pub fn is_full(&self, builder: &BatchBuilder) -> bool {
        builder.bytes() >= self.cx.batch_bytes()
    }

    /// Whether a part has been sent since the last position, and so cannot be rolled back.
    #[inline]
    pub fn has_sent_part(&self) -> bool {
        self.has_sent_part
    }

    /// Sends a batch that ends inside a transaction.
    pub async fn send_part(&mut self, part: Batch) -> Result<()> {
        self.has_sent_part = true;
        self.cx.send(part).await
    }

    /// Takes what has been built, for [`SourceContext::advance`]. It must end at `cursor`. Give
    /// `schemas` at the first position and whenever they have changed.
    pub fn finish(
        &mut self,
        builder: &mut BatchBuilder,
        cursor: &str,
        summary: &str,
        schemas: Option<String>,
    ) -> (Batch, Position) {
        let position = match (schemas, &self.last_position) {
            (None, Some(last)) => last.moved_to(cursor, summary),
            (schemas, _) => Position::new(cursor, summary, schemas.unwrap_or_default()),
        };
        self.last_position = Some(position.clone());
        self.has_sent_part = false;
        (if builder.bytes() == 0 { Batch::default() } else { builder.finish() }, position)
    }
}
