//! Which of the broker's refusals are worth a retry, and what the user can do about each.

use std::io;

use cdc_core::{Error, Result};
use lapin::{
    Confirmation, ErrorKind,
    message::BasicReturnMessage,
    protocol::{AMQPErrorKind, AMQPHardError, AMQPSoftError},
    types::ShortString,
};

/// Checks that a name fits in an AMQP short string.
pub(super) fn short_string(text: &str) -> Result<ShortString> {
    ShortString::try_new(text)
        .map_err(|_| Error::fatal(format!("{text:.300} is longer than AMQP's 255 bytes")))
}

pub(super) fn has_code(error: &lapin::Error, code: AMQPSoftError) -> bool {
    matches!(error.kind(), ErrorKind::ProtocolError(it) if *it.kind() == AMQPErrorKind::Soft(code))
}

pub(super) fn explain(error: lapin::Error) -> Error {
    match error.kind() {
        ErrorKind::ProtocolError(refusal) => {
            let text = refusal.get_message().as_str();
            match refusal.kind() {
                // The same code is given for a limit on connections, which can pass.
                AMQPErrorKind::Hard(AMQPHardError::NOTALLOWED) if text.contains("limit") => {
                    Error::transient(text)
                }
                AMQPErrorKind::Hard(AMQPHardError::NOTALLOWED)
                | AMQPErrorKind::Soft(AMQPSoftError::ACCESSREFUSED) => Error::fatal(text)
                    .with_hint(
                        "check the URL's account and virtual host, and the account's permissions",
                    ),
                AMQPErrorKind::Soft(AMQPSoftError::PRECONDITIONFAILED) => Error::fatal(text),
                _ => Error::transient(text),
            }
        }
        ErrorKind::IOError(cause) if cause.kind() == io::ErrorKind::Unsupported => {
            Error::fatal("the server does not speak AMQP 0-9-1")
                .with_hint("the port is usually 5672 for amqp://, and 5671 for amqps://")
        }
        ErrorKind::MissingHeartbeatError => {
            Error::transient("the server was silent for two heartbeat intervals")
        }
        ErrorKind::SerialisationError(_) => {
            Error::fatal(error).with_hint("a message's headers must fit in the broker's frame_max")
        }
        ErrorKind::ParsingError(_) => Error::fatal(error),
        _ => Error::transient(error),
    }
}

/// For an error after the login. A missing permission is then transient: it can be granted while
/// the sink waits, and it is no reason for a spool to set a message aside.
pub(super) fn explain_on_channel(error: lapin::Error) -> Error {
    match error.kind() {
        ErrorKind::ProtocolError(refusal) if has_code(&error, AMQPSoftError::ACCESSREFUSED) => {
            Error::transient(refusal.get_message().as_str()).with_hint(
                "the account needs write on the exchange, which is amq.default for a queue, and \
                 configure on what is missing",
            )
        }
        _ => explain(error),
    }
}

/// Fails unless a queue has the message.
pub(super) fn check_confirmation(confirmation: Confirmation) -> Result<()> {
    match confirmation {
        Confirmation::Ack(None) => Ok(()),
        Confirmation::Ack(Some(returned)) | Confirmation::Nack(Some(returned)) => {
            Err(unroutable(&returned))
        }
        Confirmation::Nack(None) => {
            Err(Error::transient("the broker refused a message, as it does when a queue is full"))
        }
        Confirmation::NotRequested => Err(Error::transient("the broker did not confirm a message")),
    }
}

fn unroutable(returned: &BasicReturnMessage) -> Error {
    let (exchange, routing_key) = (&returned.exchange, &returned.routing_key);
    // The next connection declares it again.
    if exchange.is_empty() {
        return Error::transient(format!("queue {routing_key} is gone"));
    }
    let id = returned.properties.message_id().clone().unwrap_or_default();
    Error::fatal(format!(
        "exchange {exchange} has no queue for the routing key {routing_key} of message {id}"
    ))
    .with_hint("bind a queue to it, or give the exchange an alternate-exchange")
}
