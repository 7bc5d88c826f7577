//! AMQP 0-9-1 frames, in and out.

use std::time::Duration;

use amq_protocol::{
    frame::{AMQPFrame, WriteContext, frame_len, gen_frame, parse_frame},
    protocol::{AMQPClass, channel, connection},
    types::ShortString,
};
use cdc_core::{Error, Result};
use cdc_net::{Socket, malformed, receive, within};
use tokio::io::ReadHalf;

/// RabbitMQ's own default.
pub(super) const LARGEST_FRAME: u32 = 128 << 10;

pub(super) fn put(frame: &AMQPFrame, out: &mut Vec<u8>) -> Result<()> {
    let written =
        gen_frame(frame)(WriteContext::from(std::mem::take(out))).map_err(Error::fatal)?;
    *out = written.into_inner().0;
    Ok(())
}

pub(super) fn short(text: &str) -> Result<ShortString> {
    ShortString::try_new(text)
        .map_err(|_| Error::fatal(format!("{text:.300} is longer than AMQP's 255 bytes")))
}

pub(super) struct Incoming {
    socket: ReadHalf<Box<dyn Socket>>,
    buffer: Vec<u8>,
    start: usize,
    patience: Duration,
}

impl Incoming {
    pub(super) fn new(socket: ReadHalf<Box<dyn Socket>>, patience: Duration) -> Self {
        Self { socket, buffer: Vec::new(), start: 0, patience }
    }

    /// The end of the connection is an error.
    pub(super) async fn next(&mut self) -> Result<AMQPFrame> {
        loop {
            let rest = &self.buffer[self.start..];
            match frame_len(rest) {
                Ok(length) if length > LARGEST_FRAME.into() || rest[0] > 8 => {
                    return Err(malformed("it does not speak AMQP 0-9-1")
                        .with_hint("the port is usually 5672 for amqp://, and 5671 for amqps://"));
                }
                Ok(length) if length as usize <= rest.len() => {
                    let (_, frame) = parse_frame(rest).map_err(|_| malformed("an AMQP frame"))?;
                    self.start += length as usize;
                    return match frame {
                        AMQPFrame::Method(
                            _,
                            AMQPClass::Connection(connection::AMQPMethod::Close(close)),
                        ) => Err(refusal(close.reply_code, &close.reply_text)),
                        frame => Ok(frame),
                    };
                }
                _ => {
                    self.buffer.drain(..std::mem::take(&mut self.start));
                    within(self.patience, receive(&mut self.socket, &mut self.buffer)).await?;
                }
            }
        }
    }

    pub(super) async fn method(&mut self) -> Result<AMQPClass> {
        loop {
            if let AMQPFrame::Method(_, method) = self.next().await? {
                return Ok(method);
            }
        }
    }
}

pub(super) mod code {
    pub(crate) const ACCESS_REFUSED: u16 = 403;
    pub(crate) const NOT_FOUND: u16 = 404;
    pub(crate) const PRECONDITION_FAILED: u16 = 406;
    pub(crate) const NOT_ALLOWED: u16 = 530;
}

pub(super) fn closing(method: &AMQPClass) -> Option<&channel::Close> {
    if let AMQPClass::Channel(channel::AMQPMethod::Close(close)) = method {
        Some(close)
    } else {
        None
    }
}

/// A permission can be granted while it waits, and its lack is no fault of one message.
pub(super) fn channel_refusal(close: &channel::Close) -> Error {
    match close.reply_code {
        code::ACCESS_REFUSED => Error::transient(close.reply_text.as_str()).with_hint(
            "the account needs write on the exchange, which is amq.default for a queue, and \
             configure on what is missing",
        ),
        reply => refusal(reply, &close.reply_text),
    }
}

fn refusal(reply: u16, text: &ShortString) -> Error {
    match reply {
        // The same code is given for a limit on connections.
        code::NOT_ALLOWED if text.as_str().contains("limit") => Error::transient(text.as_str()),
        code::ACCESS_REFUSED | code::NOT_ALLOWED => Error::fatal(text.as_str())
            .with_hint("check the URL's account and virtual host, and the account's permissions"),
        code::PRECONDITION_FAILED => Error::fatal(text.as_str()),
        _ => Error::transient(text.as_str()),
    }
}
