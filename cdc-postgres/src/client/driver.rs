//! Runs queries through tokio-postgres, on a socket that has logged in.
//!
//! Replication needs a login of our own, and all sessions share it. So the driver's is answered here.

use std::{
    io,
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use cdc_core::{Error, Result};
use cdc_net::{Socket, malformed, within};
use futures::{TryFutureExt, TryStreamExt};
use tokio::{
    io::{AsyncReadExt, AsyncWrite},
    task::JoinSet,
};
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};

use super::{Row, ServerError};

/// AuthenticationOk, and then ReadyForQuery.
const LOGGED_IN: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

pub(crate) struct Driver {
    pub(crate) client: Client,
    timeout: Duration,
    /// Dropping it closes the socket.
    task: JoinSet<Result<(), tokio_postgres::Error>>,
}

impl Driver {
    pub(super) async fn take_over(socket: Box<dyn Socket>, timeout: Duration) -> Result<Self> {
        let (reader, writer) = tokio::io::split(socket);
        let socket =
            tokio::io::join(LOGGED_IN.chain(reader), SkipStartup { writer, is_past: false });
        let (client, connection) =
            Config::new().user("cdc").connect_raw(socket, NoTls).await.map_err(classify)?;
        let mut task = JoinSet::new();
        task.spawn(connection);
        Ok(Self { client, timeout, task })
    }

    pub(crate) async fn query(&self, sql: &str) -> Result<Vec<Row>> {
        let messages = self.client.simple_query_raw(sql).await.map_err(classify)?;
        let (mut messages, mut rows) = (pin!(messages), Vec::new());
        while let Some(message) =
            within(self.timeout, messages.try_next().map_err(classify)).await?
        {
            if let SimpleQueryMessage::Row(row) = message {
                let fields =
                    (0..row.len()).map(|index| row.try_get(index).map(|it| it.map(String::from)));
                rows.push(
                    fields.collect::<Result<_, _>>().map_err(|it| malformed(&it.to_string()))?,
                );
            }
        }
        Ok(rows)
    }

    pub(super) async fn close(mut self) {
        drop(self.client);
        let _ = tokio::time::timeout(self.timeout, self.task.join_next()).await;
    }
}

pub(crate) fn classify(error: tokio_postgres::Error) -> Error {
    match error.as_db_error() {
        Some(reported) => ServerError::reported(reported).classify(),
        None if error.is_closed() => Error::transient("the server closed the connection"),
        None => Error::transient(error),
    }
}

/// Discards what is written before the first flush, which is the driver's startup message.
struct SkipStartup<W> {
    writer: W,
    is_past: bool,
}

impl<W: AsyncWrite + Unpin> AsyncWrite for SkipStartup<W> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.is_past {
            true => Pin::new(&mut self.writer).poll_write(cx, bytes),
            false => Poll::Ready(Ok(bytes.len())),
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_past = true;
        Pin::new(&mut self.writer).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(cx)
    }
}
