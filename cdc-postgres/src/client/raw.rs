//! A session whose messages are read in place: for replication, for the rows of snapshots and views,
//! and for a database whose text may not be UTF-8, which the [driver](super::driver) cannot take.

use std::time::Duration;

use cdc_core::{Error, Result};

use super::{MessageReader, MessageWriter, Row, refuse_zero_byte, server_error};
use crate::{
    pgoutput::Datum,
    wire::{Reader, backend, frontend},
};

pub(crate) struct RawSession {
    pub(crate) incoming: MessageReader,
    pub(crate) outgoing: MessageWriter,
    /// The server is close by, so the receive buffer was given a fixed size.
    pub(crate) is_low_latency: bool,
    /// A query has not been answered yet. The next query must not mistake that answer for its own.
    pub(super) is_busy: bool,
}

impl RawSession {
    /// Sends statements, without waiting for their outcome.
    pub(crate) async fn submit(&mut self, sql: &str) -> Result<()> {
        refuse_zero_byte(sql)?;
        let mut body =
            self.incoming.code_page.map_or_else(|| Ok(sql.into()), |it| it.encode(sql))?;
        body.push(0);
        if std::mem::replace(&mut self.is_busy, true) {
            return Err(Error::transient("an earlier query was never answered"));
        }
        self.outgoing.send(frontend::QUERY, &body).await
    }

    /// Call it when the server has said that it is ready again.
    pub(crate) fn mark_answered(&mut self) {
        self.is_busy = false;
    }

    pub(super) async fn query(&mut self, sql: &str) -> Result<Vec<Row>> {
        self.submit(sql).await?;
        let mut rows = Vec::new();
        let mut failure = None;
        loop {
            match self.incoming.next().await {
                Ok((backend::DATA_ROW, body)) => rows.push(row(body)?),
                Ok((backend::ERROR_RESPONSE, body)) => failure = Some(server_error(body)),
                Ok((backend::READY_FOR_QUERY, _)) => {
                    self.mark_answered();
                    return failure.map_or(Ok(rows), Err);
                }
                Ok(_description_or_notice) => {}
                // The server's error explains more than the closed socket does.
                Err(error) => return Err(failure.unwrap_or(error)),
            }
        }
    }

    /// [`query`](Self::query), with no deadline.
    pub(crate) async fn long_query(&mut self, sql: &str) -> Result<Vec<Row>> {
        let timeout = std::mem::replace(&mut self.incoming.timeout, Duration::MAX);
        let rows = self.query(sql).await;
        self.incoming.timeout = timeout;
        rows
    }
}

/// Copies a DataRow. Invalid text is replaced as it is in the log's names, so that the two compare
/// equal.
pub(crate) fn row(body: &[u8]) -> Result<Row> {
    let text = |datum| match datum {
        Datum::Text(text) => Some(text.into()),
        Datum::Invalid(bytes) => Some(String::from_utf8_lossy(bytes).into()),
        Datum::Null | Datum::Unchanged => None,
    };
    data(body)?.map(|datum| datum.map(text)).collect()
}

/// Borrows the fields of a DataRow.
#[inline(always)]
pub(crate) fn data(body: &[u8]) -> Result<impl Iterator<Item = Result<Datum<'_>>>> {
    let mut reader = Reader::new(body);
    // Most messages are valid UTF-8 as a whole, length prefixes included, and one check is quicker
    // than one for each field.
    let whole = simdutf8::basic::from_utf8(body).unwrap_or_default();
    Ok((0..reader.u16()?).map(move |_| match reader.u32()? {
        u32::MAX => Ok(Datum::Null),
        length => {
            let start = body.len() - reader.rest().len();
            let bytes = reader.take(length as usize)?;
            Ok(whole.get(start..start + bytes.len()).map_or_else(|| Datum::of(bytes), Datum::Text))
        }
    }))
}
