//! A queue of a read's parts, in a file that has no name and so vanishes with the process.

use std::{
    collections::VecDeque,
    fs::File,
    io::{Read, Seek, SeekFrom, Write},
    ops::Range,
    sync::Arc,
};

use super::values::{Decoder, encode};
use crate::{
    blocking::unblock,
    error::{Error, Result},
    model::{Batch, BatchBuilder, Op, Place},
    source::ReadRows,
};

/// It takes the parts between a read's first and its last, which have only rows.
#[derive(Default)]
pub(super) struct SpillFile {
    /// With a batch that has the table and the transaction of every row.
    open: Option<(Arc<File>, Batch)>,
    /// Where each part is.
    parts: VecDeque<Range<u64>>,
}

impl SpillFile {
    pub(super) async fn push(&mut self, part: &ReadRows) -> Result<()> {
        let mut bytes = Vec::new();
        for change in part.batches.iter().flat_map(Batch::changes) {
            bytes.extend(change.meta().place().sequence().to_le_bytes());
            let values = change.after().into_iter().flat_map(|row| row.values());
            values.for_each(|value| encode(value, &mut bytes));
        }
        let file = match &mut self.open {
            Some((file, _)) => file.clone(),
            none => {
                let file = unblock(|| tempfile::tempfile().map_err(Error::transient)).await?;
                let sample = part.batches.first().cloned().unwrap_or_default();
                none.insert((Arc::new(file), sample)).0.clone()
            }
        };
        let start = self.parts.back().map_or(0, |last| last.end);
        let end = start + bytes.len() as u64;
        let write =
            move || (&*file).seek(SeekFrom::Start(start)).and_then(|_| (&*file).write_all(&bytes));
        unblock(move || write().map_err(Error::transient)).await?;
        self.parts.push_back(start..end);
        Ok(())
    }

    pub(super) async fn pop(&mut self) -> Result<Option<ReadRows>> {
        let Some(((file, sample), range)) = self.open.clone().zip(self.parts.pop_front()) else {
            return Ok(None);
        };
        let read = move || {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            (&*file).seek(SeekFrom::Start(range.start)).map_err(Error::transient)?;
            (&*file).read_exact(&mut bytes).map_err(Error::transient)?;
            decode(&bytes, &sample)
        };
        unblock(read).await.map(Some)
    }
}

fn decode(bytes: &[u8], sample: &Batch) -> Result<ReadRows> {
    let Some(meta) = sample.changes().next().map(|it| it.meta()) else {
        return Ok(ReadRows::default());
    };
    let (mut decoder, mut builder) = (Decoder(bytes), BatchBuilder::new());
    builder.join(meta.transaction())?;
    while !decoder.0.is_empty() {
        let place = Place::new(u64::from_le_bytes(decoder.array()?));
        builder.change(
            meta.schema(),
            Op::Read,
            place.in_record(meta.place().offset(), 0),
            |row| meta.schema().columns().iter().try_for_each(|_| decoder.value(row)),
        )?;
    }
    let (bytes, batch) = (builder.bytes(), builder.finish());
    Ok(ReadRows { rows: batch.change_count(), bytes, batches: vec![batch], ..ReadRows::default() })
}
