//! The protocol's framing. Packets are lent from the receive buffer, so an event costs no copy.

use std::{ops::Range, time::Duration};

use cdc_core::{Error, Result};
use cdc_net::{Socket, within};
use futures::FutureExt;
use mysql_common::constants::MAX_PAYLOAD_LEN;
use tokio::io::AsyncWriteExt;

use super::Options;

const HEADER: usize = 4;
/// A frame of this length is continued by the next.
const FULL_FRAME: usize = MAX_PAYLOAD_LEN;
/// The server's largest `max_allowed_packet`, with room for an event's header.
const LARGEST_PACKET: usize = (1 << 30) + (1 << 20);

pub(crate) struct Packets {
    socket: Box<dyn Socket>,
    pub(super) timeout: Duration,
    buffer: Vec<u8>,
    /// Where the next packet starts.
    start: usize,
    /// How much of the next packet's payload has been joined from full frames.
    joined: usize,
    current: Range<usize>,
    sequence: u8,
}

impl Packets {
    pub(super) fn new(socket: Box<dyn Socket>, timeout: Duration) -> Self {
        Self {
            socket,
            timeout,
            buffer: Vec::new(),
            start: 0,
            joined: 0,
            current: 0..0,
            sequence: 0,
        }
    }

    /// Continues over TLS. Whatever was received before is dropped.
    pub(super) async fn encrypted(self, options: &Options) -> Result<Self> {
        let (socket, _) =
            within(self.timeout, options.tls.start(self.socket, options.address().0)).await?;
        Ok(Self { sequence: self.sequence, ..Self::new(socket, self.timeout) })
    }

    /// Moves to the next packet if all of it has been received.
    #[inline]
    pub(crate) fn advance(&mut self) -> Result<bool> {
        loop {
            let at = self.start + self.joined;
            let Some(&[low, middle, high, sequence]) = self.buffer.get(at..at + HEADER) else {
                return Ok(false);
            };
            let length = u32::from_le_bytes([low, middle, high, 0]) as usize;
            if sequence != self.sequence {
                return Err(Error::transient(
                    "a packet is out of sequence, or this is not a MySQL server",
                ));
            }
            if self.joined + length > LARGEST_PACKET {
                return Err(Error::fatal("the server sent a packet of over 1 GiB"));
            }
            if self.buffer.len() < at + HEADER + length {
                return Ok(false);
            }
            self.sequence = sequence.wrapping_add(1);
            if self.joined == 0 {
                self.start += HEADER;
            } else {
                self.buffer.drain(at..at + HEADER);
            }
            self.joined += length;
            if length < FULL_FRAME {
                self.current = self.start..self.start + std::mem::take(&mut self.joined);
                self.start = self.current.end;
                return Ok(true);
            }
        }
    }

    #[inline]
    pub(crate) fn current(&self) -> &[u8] {
        &self.buffer[self.current.clone()]
    }

    /// Takes in whatever has arrived, and returns whether anything had.
    pub(crate) fn try_receive(&mut self) -> Result<bool> {
        self.read().now_or_never().transpose().map(|read| read.is_some())
    }

    /// Waits for more bytes, until the deadline.
    pub(crate) async fn receive(&mut self) -> Result<()> {
        within(self.timeout, self.read()).await
    }

    async fn read(&mut self) -> Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        self.current = 0..0;
        cdc_net::receive(&mut self.socket, &mut self.buffer).await.map(drop)
    }

    pub(crate) async fn next(&mut self) -> Result<&[u8]> {
        while !self.advance()? {
            self.receive().await?;
        }
        Ok(self.current())
    }

    /// Starts a new exchange.
    pub(crate) async fn command(&mut self, payload: &[u8]) -> Result<()> {
        self.sequence = 0;
        self.send(payload).await
    }

    pub(super) async fn send(&mut self, payload: &[u8]) -> Result<()> {
        if payload.len() >= FULL_FRAME {
            return Err(Error::fatal("a request to the server would be over 16 MiB"));
        }
        let header = (payload.len() as u32 | u32::from(self.sequence) << 24).to_le_bytes();
        self.sequence = self.sequence.wrapping_add(1);
        let write = async {
            self.socket.write_all(&[&header, payload].concat()).await?;
            self.socket.flush().await
        };
        within(self.timeout, write.map(|written| written.map_err(Error::transient))).await
    }
}
