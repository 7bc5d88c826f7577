//! Reads the segments, from the delivered place up to the durable one.

use std::{
    collections::VecDeque,
    fs::File,
    io::{BufReader, Read, Take},
    sync::Arc,
};

use cdc_core::{Batch, Result};

use super::{
    disk::{damaged, if_found, unblock},
    events::Decoder,
    ledger::Ledger,
    records::{Record, Tally, read_body},
};

const READ_AHEAD: u64 = 256 << 10;

pub(super) enum Entry {
    /// With the place at which it ends, in bytes.
    Batch(Batch, u64),
    /// With the source's position.
    Mark(Tally, String),
}

pub(super) struct Reader {
    ledger: Arc<Ledger>,
    /// It is away while it is being read.
    segment: Option<Segment>,
    /// The end of the last entry that is in `ready`, or has been.
    bytes: u64,
    ready: VecDeque<Entry>,
}

struct Segment {
    start: Tally,
    /// It never looks past a durable mark, since what follows may yet be cut off.
    file: BufReader<Take<File>>,
    allowed: u64,
    bytes: u64,
    decoder: Decoder,
}

impl Reader {
    pub(super) fn new(ledger: Arc<Ledger>) -> Self {
        Self {
            bytes: ledger.progress().delivered.bytes,
            ledger,
            segment: None,
            ready: VecDeque::new(),
        }
    }

    /// There is none at a mark that is the last.
    pub(super) async fn next(&mut self) -> Result<Option<Entry>> {
        while self.ready.is_empty() {
            let (start, end) = {
                let state = self.ledger.state.borrow();
                let next = state.segments.partition_point(|start| start.bytes <= self.bytes);
                let end = state.segments.get(next).unwrap_or(&state.progress.durable);
                (state.segments[next.saturating_sub(1)], end.bytes)
            };
            if end <= self.bytes {
                break;
            }
            let (open, from, path) =
                (self.segment.take(), self.bytes, start.segment(&self.ledger.folder));
            let (segment, entries) = unblock(move || {
                let mut segment = match open.filter(|open| open.start == start) {
                    Some(open) => open,
                    None => {
                        let file = if_found(File::open(&path))?;
                        Segment::new(
                            start,
                            file.ok_or_else(|| {
                                damaged(format_args!("{} is gone", path.display()))
                            })?,
                        )
                    }
                };
                segment.read(from, end).map(|entries| (segment, entries))
            })
            .await?;
            (self.bytes, self.segment, self.ready) = (segment.bytes, Some(segment), entries);
        }
        Ok(self.ready.pop_front())
    }
}

impl Segment {
    fn new(start: Tally, file: File) -> Self {
        let (file, decoder) =
            (BufReader::with_capacity(64 << 10, file.take(0)), Decoder::default());
        Self { start, file, allowed: start.bytes, bytes: start.bytes, decoder }
    }

    /// Of what comes before `from`, it takes in only the tables.
    fn read(&mut self, from: u64, end: u64) -> Result<VecDeque<Entry>> {
        let limit = self.file.get_ref().limit() + end - std::mem::replace(&mut self.allowed, end);
        self.file.get_mut().set_limit(limit);
        let (mut entries, mut body) = (VecDeque::new(), Vec::new());
        while self.bytes < end.min(from + READ_AHEAD) {
            let Some(size) = read_body(&mut self.file, &mut body)? else {
                let (offset, name) =
                    (self.bytes - self.start.bytes, self.start.segment("".as_ref()));
                return Err(damaged(format_args!(
                    "{} is unsound at byte {offset}",
                    name.display()
                )));
            };
            self.bytes += size;
            match Record::parse(&body)? {
                (Record::Table(table), _) => self.decoder.learn(table)?,
                _ if self.bytes <= from => {}
                (Record::Events, items) => {
                    entries.push_back(Entry::Batch(self.decoder.decode(items)?, self.bytes))
                }
                (Record::Mark(changes, position), _) => {
                    entries.push_back(Entry::Mark(
                        Tally { bytes: self.bytes, changes },
                        position.into(),
                    ));
                }
                _ => {}
            }
        }
        Ok(entries)
    }
}
