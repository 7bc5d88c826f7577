//! The protocol's framing. Messages are lent from the receive buffer, so a row costs no copy.

use std::{ops::Range, time::Duration};

use cdc_core::{Error, Result};
use cdc_net::{Socket, within};
use futures::FutureExt;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};

use super::code_page::CodePage;

/// A tag, and a length that counts itself.
const HEADER: usize = 5;
/// The server cannot allocate more.
const LARGEST_MESSAGE: usize = 1 << 30;

pub(crate) struct MessageReader {
    socket: ReadHalf<Box<dyn Socket>>,
    pub(crate) timeout: Duration,
    buffer: Vec<u8>,
    /// The latest message, header included. The next starts at its end.
    current: Range<usize>,
    pub(super) code_page: Option<CodePage>,
    /// With a code page, the latest message's body in UTF-8.
    converted: Vec<u8>,
}

pub(crate) struct MessageWriter {
    socket: WriteHalf<Box<dyn Socket>>,
    timeout: Duration,
}

pub(super) fn split(socket: Box<dyn Socket>, timeout: Duration) -> (MessageReader, MessageWriter) {
    let (read, write) = tokio::io::split(socket);
    (
        MessageReader {
            socket: read,
            timeout,
            buffer: Vec::new(),
            current: 0..0,
            code_page: None,
            converted: Vec::new(),
        },
        MessageWriter { socket: write, timeout },
    )
}

/// Call it when the server has nothing more to say.
pub(super) fn unsplit(reader: MessageReader, writer: MessageWriter) -> Box<dyn Socket> {
    reader.socket.unsplit(writer.socket)
}

pub(super) fn not_postgres() -> Error {
    Error::fatal("the answer is not a Postgres server's").with_hint("check the host and the port")
}

impl MessageReader {
    /// Moves to the next message if all of it has been received.
    #[inline]
    pub(crate) fn advance(&mut self) -> Result<bool> {
        let start = self.current.end;
        let Some(&[tag, length @ ..]) = self.buffer[start..].first_chunk::<HEADER>() else {
            return Ok(false);
        };
        let length = u32::from_be_bytes(length) as usize;
        if !tag.is_ascii_alphanumeric() || !(HEADER - 1..=LARGEST_MESSAGE).contains(&length) {
            return Err(not_postgres());
        }
        let is_whole = self.buffer.len() > start + length;
        if is_whole {
            self.current = start..start + length + 1;
            if let Some(code_page) = self.code_page {
                let body = &self.buffer[start + HEADER..self.current.end];
                code_page.decode(tag, body, &mut self.converted)?;
            }
        }
        Ok(is_whole)
    }

    /// The tag and the body of the message that [`advance`](Self::advance) has just found.
    #[inline]
    pub(crate) fn current(&self) -> (u8, &[u8]) {
        let message = &self.buffer[self.current.clone()];
        (message[0], if self.code_page.is_some() { &self.converted } else { &message[HEADER..] })
    }

    /// Takes in whatever has arrived, and returns whether anything had.
    pub(crate) fn try_receive(&mut self) -> Result<bool> {
        self.read().now_or_never().transpose().map(|read| read.is_some())
    }

    /// Waits for more bytes, until the deadline. It is cancel-safe.
    pub(crate) async fn receive(&mut self) -> Result<()> {
        within(self.timeout, self.read()).await
    }

    async fn read(&mut self) -> Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.current).end);
        cdc_net::receive(&mut self.socket, &mut self.buffer).await.map(drop)
    }

    pub(crate) async fn next(&mut self) -> Result<(u8, &[u8])> {
        while !self.advance()? {
            self.receive().await?;
        }
        Ok(self.current())
    }
}

impl MessageWriter {
    /// The messages that start a connection have an empty `tag`.
    pub(crate) async fn send(&mut self, tag: &[u8], body: &[u8]) -> Result<()> {
        let length = u32::try_from(body.len() + 4).map_err(Error::fatal)?;
        let write = async {
            self.socket.write_all(&[tag, &length.to_be_bytes(), body].concat()).await?;
            self.socket.flush().await
        };
        within(self.timeout, write.map(|written| written.map_err(Error::transient))).await
    }
}
