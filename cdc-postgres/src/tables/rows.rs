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
    values::{InvalidText, Misfit, Scratch},
};

pub(super) const BEHIND: &str = "its definition has changed, and the stream has yet to get there";

pub(super) struct Rows<'a> {
    pub(super) table: &'a Table,
    /// The indexes of the columns that are NULL because they are not read.
    pub(super) omitted: Vec<usize>,
    pub(super) invalid_text: InvalidText,
}

impl Rows<'_> {
    /// Also returns whether the connection has had all of its answer.
    pub(super) async fn receive(
        &self,
        connection: &mut Connection,
        sql: &str,
        chunk: &mut Chunk,
    ) -> Result<(ReadOutcome, bool)> {
        let limit =
            if let Scope::Range { limit, .. } = chunk.scope() { *limit } else { usize::MAX };
        let (mut count, mut outcome, mut scratch) = (0, ReadOutcome::Done, Scratch::default());
        let schema = chunk.table().clone();
        let mut partition = String::new();
        connection.submit(sql).await?;
        loop {
            let body = match connection.inbox.next().await? {
                (b'D', body) => body,
                (b'E', body) => return Err(server_error(body)),
                (b'Z', _) => break,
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
                    if let Err(misfit) = pushed {
                        is_behind = misfit != Misfit::Malformed;
                        let Field { name, type_name, .. } = field;
                        return Err(malformed(&format!(
                            "column {name} has a value that is no {type_name}"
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
                        return Err(Error::transient(BEHIND));
                    }
                }
                Ok(())
            });
            let has_room = match pushed.await {
                Err(_) if is_behind => return Ok((ReadOutcome::Later(BEHIND.into()), false)),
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
    fn push_null(&self, index: usize, row: &mut RowWriter<'_>) -> Result<(), Misfit> {
        if !self.table.fields[index].nullable && !self.omitted.contains(&index) {
            return Err(Misfit::Null);
        }
        row.push(Value::Null);
        Ok(())
    }
}
