//! Turns the answer to a chunk's SELECT into its rows.

use cdc_core::{
    Error, Result, RowWriter, Value,
    source::{Chunk, ReadOutcome, Scope},
};
use cdc_net::malformed;

use crate::{
    client::{self, Connection, data, server_error},
    cursor::FORMAT,
    pgoutput::Datum,
    schema::{Field, Table},
    values::{InvalidText, Scratch, ValueMismatch},
    wire::backend,
};

pub(super) const STREAM_IS_BEHIND: &str =
    "its definition has changed, and the stream has not reached that change yet";

pub(super) struct RowReceiver<'a> {
    pub(super) table: &'a Table,
    /// The indexes of the columns that are NULL because they are not read.
    pub(super) omitted: Vec<usize>,
    pub(super) invalid_text: InvalidText,
}

impl RowReceiver<'_> {
    /// Runs `sql` and fills the chunk. Also returns whether the whole answer was read, so that the
    /// connection can be reused.
    pub(super) async fn receive(
        &self,
        connection: &mut Connection,
        sql: &str,
        chunk: &mut Chunk,
    ) -> Result<(ReadOutcome, bool)> {
        let limit =
            if let Scope::Range { limit, .. } = chunk.scope() { *limit } else { usize::MAX };
        let mut count = 0;
        let mut outcome = ReadOutcome::Done;
        let mut scratch = Scratch::default();
        let schema = chunk.table().clone();
        let mut partition = String::new();
        let connection = connection.raw()?;
        connection.submit(sql).await?;
        loop {
            let body = match connection.incoming.next().await? {
                (backend::DATA_ROW, body) => body,
                (backend::ERROR_RESPONSE, body) => return Err(server_error(body)),
                (backend::READY_FOR_QUERY, _) => break,
                _description_or_notice => continue,
            };
            let mut is_behind = false;
            let pushed = chunk.push(|row| {
                let mut data = data(body)?;
                for (index, (field, datum)) in self.table.fields.iter().zip(&mut data).enumerate() {
                    let pushed = match datum? {
                        Datum::Text(text) => field.kind.push(text, row, &mut scratch),
                        Datum::Invalid(bytes) => {
                            let text = self.invalid_text.replace(bytes, &schema, index)?;
                            field.kind.push(&text, row, &mut scratch)
                        }
                        Datum::Null | Datum::Unchanged => self.push_null(index, row),
                    };
                    if let Err(mismatch) = pushed {
                        is_behind = mismatch != ValueMismatch::Malformed;
                        let Field { name, type_name, .. } = field;
                        return Err(malformed(&format!(
                            "column {name} has a value that is not a valid {type_name}"
                        )));
                    }
                }
                // The read's lock does not keep a partition from being attached.
                if let Some(Ok(Datum::Text(oid))) = data.next()
                    && oid != partition
                {
                    oid.clone_into(&mut partition);
                    let mut known = self.table.baseline.iter();
                    is_behind =
                        !known.any(|it| oid.parse().is_ok_and(|oid| it.fingerprint.has_leaf(oid)));
                    if is_behind {
                        return Err(Error::transient(STREAM_IS_BEHIND));
                    }
                }
                Ok(())
            });
            let has_room = match pushed.await {
                Err(_) if is_behind => {
                    return Ok((ReadOutcome::Later(STREAM_IS_BEHIND.into()), false));
                }
                has_room => has_room?,
            };
            count += 1;
            if count == limit || !has_room {
                let texts = client::row(body)?;
                let key: Vec<_> = schema.key().iter().map(|index| texts.get(*index)).collect();
                outcome = ReadOutcome::More(FORMAT.write(&key)?);
            }
            if !has_room {
                return Ok((outcome, false));
            }
        }
        connection.mark_answered();
        Ok((outcome, true))
    }

    #[inline(always)]
    fn push_null(&self, index: usize, row: &mut RowWriter<'_>) -> Result<(), ValueMismatch> {
        if !self.table.fields[index].nullable && !self.omitted.contains(&index) {
            return Err(ValueMismatch::Null);
        }
        row.push(Value::Null);
        Ok(())
    }
}
