//! Counts the broker's publisher confirms, and watches the connection.
//!
//! Confirms are awaited in the order of publishing, and the first failure ends the count, so no
//! flush can pass a message that was not taken. lapin attaches a returned (unroutable) message to
//! the next confirm that arrives, which may be another message's. It is never a later message's:
//! RabbitMQ includes the returned one in its next group of confirms, which is in ascending order.

use std::convert::Infallible;

use cdc_core::{Error, Result, Warnings};
use futures::{Stream, StreamExt};
use lapin::{ChannelStatus, Event, PublisherConfirm, protocol::AMQPSoftError};
use tokio::sync::{mpsc, watch};

use super::errors::{check_confirmation, explain_on_channel, has_code};

#[derive(Default)]
pub(super) struct Progress {
    /// The broker has confirmed this many messages, counted from the first with no gap.
    pub(super) confirmed: u64,
    pub(super) failure: Option<Error>,
    /// Describes the largest message, since the broker does not say which one was too large.
    pub(super) largest_message: String,
}

impl Progress {
    /// For an error of the publishing channel.
    pub(super) fn explain(&self, error: lapin::Error) -> Error {
        match has_code(&error, AMQPSoftError::PRECONDITIONFAILED) {
            true => explain_on_channel(error)
                .context(&self.largest_message)
                .with_hint("raise the broker's max_message_size, or drop the large column"),
            false => explain_on_channel(error),
        }
    }
}

pub(super) async fn count_confirms(
    mut batches: mpsc::UnboundedReceiver<Vec<PublisherConfirm>>,
    progress: &watch::Sender<Progress>,
) -> Result<Infallible> {
    while let Some(batch) = batches.recv().await {
        let count = batch.len() as u64;
        for confirm in batch {
            check_confirmation(confirm.await.map_err(|error| progress.borrow().explain(error))?)?;
        }
        progress.send_modify(|progress| progress.confirmed += count);
    }
    Err(Error::transient("the sink was closed"))
}

pub(super) async fn watch_events(
    events: impl Stream<Item = Event>,
    publishing: ChannelStatus,
    progress: &watch::Sender<Progress>,
    warnings: Warnings,
) -> Result<Infallible> {
    let mut events = std::pin::pin!(events);
    while let Some(event) = events.next().await {
        match event {
            Event::ConnectionBlocked(reason) => warnings.raise(
                "rabbitmq_blocked",
                format_args!("RabbitMQ takes no messages for now: {reason}"),
            ),
            // This closed a channel for declarations, whose caller has the error too.
            Event::Error(error) if error.is_amqp_soft_error() && publishing.connected() => {}
            Event::Error(error) => return Err(progress.borrow().explain(error)),
            _ => {}
        }
    }
    Err(Error::transient("the connection was closed"))
}
