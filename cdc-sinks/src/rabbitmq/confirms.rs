//! Follows what the broker says of the messages.

use std::{collections::BTreeSet, convert::Infallible};

use amq_protocol::{
    frame::AMQPFrame,
    protocol::{AMQPClass, basic, connection},
};
use cdc_core::{Error, Result, Warnings};
use tokio::sync::{mpsc, watch};

use super::{
    frames::{Incoming, channel_refusal, closing, code},
    link::DECLARING,
};

#[derive(Default)]
pub(super) struct Progress {
    /// So many messages, from the first on, are safe with the broker.
    pub(super) confirmed: u64,
    pub(super) failure: Option<Error>,
    /// For the error of a message that is too large, which does not say which it was.
    pub(super) largest: String,
}

/// Queues confirm at their own pace, so the numbers come in no order.
#[derive(Default)]
struct Tags {
    through: u64,
    beyond: BTreeSet<u64>,
}

impl Tags {
    fn confirm(&mut self, tag: u64, with_all_before: bool) -> u64 {
        if with_all_before {
            self.through = self.through.max(tag);
        }
        self.beyond.insert(tag);
        while let Some(next) =
            self.beyond.first().copied().filter(|it| *it <= self.through.saturating_add(1))
        {
            self.through = self.through.max(next);
            self.beyond.pop_first();
        }
        self.through
    }
}

/// Any message that is not taken ends the connection, so none after it counts as confirmed.
pub(super) async fn listen(
    mut incoming: Incoming,
    progress: &watch::Sender<Progress>,
    replies: mpsc::Sender<AMQPClass>,
    warnings: Warnings,
) -> Result<Infallible> {
    let mut tags = Tags::default();
    loop {
        let AMQPFrame::Method(channel, method) = incoming.next().await? else { continue };
        if channel == DECLARING {
            replies.send(method).await.map_err(Error::transient)?;
            continue;
        }
        if let Some(close) = closing(&method) {
            let error = channel_refusal(close);
            return Err(match close.reply_code {
                code::PRECONDITION_FAILED => error
                    .context(&progress.borrow().largest)
                    .with_hint("raise the broker's max_message_size, or drop the large column"),
                _ => error,
            });
        }
        match method {
            AMQPClass::Basic(basic::AMQPMethod::Ack(ack)) => {
                let confirmed = tags.confirm(ack.delivery_tag, ack.multiple);
                progress.send_modify(|progress| progress.confirmed = confirmed);
            }
            AMQPClass::Basic(basic::AMQPMethod::Nack(_)) => {
                return Err(Error::transient(
                    "the broker refused a message, as it does when a queue is full",
                ));
            }
            // It comes before the same message's confirmation.
            AMQPClass::Basic(basic::AMQPMethod::Return(returned)) => {
                return Err(unroutable(&returned, incoming.next().await?));
            }
            AMQPClass::Connection(connection::AMQPMethod::Blocked(blocked)) => warnings.raise(
                "rabbitmq_blocked",
                format_args!("RabbitMQ takes no messages for now: {}", blocked.reason),
            ),
            _ => {}
        }
    }
}

fn unroutable(
    basic::Return { exchange, routing_key, .. }: &basic::Return,
    header: AMQPFrame,
) -> Error {
    // The next connection declares it again.
    if exchange.is_empty() {
        return Error::transient(format!("queue {routing_key} is gone"));
    }
    let id = match header {
        AMQPFrame::Header(_, header) => header.properties.message_id().clone(),
        _ => None,
    };
    Error::fatal(format!(
        "exchange {exchange} has no queue for the routing key {routing_key} of message {}",
        id.unwrap_or_default()
    ))
    .with_hint("bind a queue to it, or give the exchange an alternate-exchange")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confirmation_counts_only_once_all_before_it_have() {
        let mut tags = Tags::default();
        let answers =
            [(2, false), (5, false), (1, false), (7, false), (4, true), (3, true), (6, false)];
        assert_eq!(answers.map(|(tag, all)| tags.confirm(tag, all)), [0, 0, 2, 2, 5, 5, 7]);
    }
}
