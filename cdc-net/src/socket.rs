use std::time::Duration;

use cdc_core::{Error, Result};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

const READ_SIZE: usize = 256 << 10;

/// A connection, encrypted or not.
pub trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

/// Appends what arrives next, and returns its length. It is cancel-safe.
pub async fn receive(socket: impl AsyncRead + Unpin, buffer: &mut Vec<u8>) -> Result<usize> {
    // One large message must not keep its memory for ever.
    if buffer.len() < READ_SIZE && buffer.capacity() > 32 * READ_SIZE {
        buffer.shrink_to(2 * READ_SIZE);
    }
    buffer.reserve(READ_SIZE);
    match socket.take(READ_SIZE as u64).read_buf(buffer).await.map_err(Error::transient)? {
        0 => Err(Error::transient("the server closed the connection")),
        length => Ok(length),
    }
}

/// Gives up on `work`, with a transient error, after `timeout`.
pub async fn within<T>(timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| Error::transient(format!("the server was silent for {timeout:?}"));
    tokio::time::timeout(timeout, work).await.map_err(silent)?
}

/// The error for bytes that break the protocol.
#[cold]
pub fn malformed(what: &str) -> Error {
    Error::fatal(format!("malformed data from the server: {what}"))
}
