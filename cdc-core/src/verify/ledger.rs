//! Brings the entries of each key together, in their order and in bounded memory.
//!
//! Entries are dealt by their keys into temporary files. A file that is too large to tally is dealt
//! again, by the keys' next byte.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, Write},
};

use tokio::{sync::mpsc, task::JoinHandle};

use super::{
    entry::{LedgerEntry, frame, unframe},
    tally::{Counts, Rules, Tallies, WrongRow},
};
use crate::error::{Error, Result};

const PARTS: usize = 32;
const BUFFER_BYTES: usize = if cfg!(test) { 256 } else { 128 << 10 };
const LARGEST_PART: usize = if cfg!(test) { 1024 } else { 16 << 20 };
/// What is still large then is a few keys with many entries, which take little memory.
const DEEPEST: usize = 4;

enum Message {
    Entries(Vec<u8>),
    /// With the rules of each copy that is to be compared.
    Close(Vec<Option<Rules>>, mpsc::Sender<WrongRow>),
}

/// Writes to the ledger.
#[derive(Clone)]
pub(super) struct LedgerWriter {
    page: Vec<u8>,
    entry: Vec<u8>,
    out: mpsc::Sender<Message>,
}

/// Its work ends when every writer is dropped.
pub(super) struct Ledger(JoinHandle<io::Result<Counts>>);

impl Ledger {
    pub(super) fn open() -> (Self, LedgerWriter) {
        let (out, messages) = mpsc::channel(4);
        let task = tokio::task::spawn_blocking(|| keep(messages));
        (Self(task), LedgerWriter { page: Vec::new(), entry: Vec::new(), out })
    }

    pub(super) async fn outcome(self) -> Result<Counts> {
        self.0.await.map_err(Error::fatal)?.map_err(|cause| {
            Error::fatal(cause)
                .context(format_args!("a temporary file in {}", std::env::temp_dir().display()))
                .with_hint("set TMPDIR to a folder with more room, or verify fewer tables at once")
        })
    }
}

impl LedgerWriter {
    pub(super) fn write(&mut self, entry: LedgerEntry<'_>) {
        self.entry.clear();
        entry.write(&mut self.entry);
        frame(&self.entry, &mut self.page);
    }

    pub(super) fn is_full(&self) -> bool {
        self.page.len() >= BUFFER_BYTES
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        let page = std::mem::take(&mut self.page);
        self.send(Message::Entries(page)).await
    }

    /// Has the ledger compare what it holds, and send the wrong_rows.
    pub(super) async fn close(
        &mut self,
        rules: Vec<Option<Rules>>,
    ) -> Result<mpsc::Receiver<WrongRow>> {
        let (out, wrong_rows) = mpsc::channel(256);
        self.flush().await?;
        self.send(Message::Close(rules, out)).await.map(|()| wrong_rows)
    }

    /// The ledger's own outcome says why it has ended.
    async fn send(&self, message: Message) -> Result<()> {
        self.out.send(message).await.map_err(|_| Error::fatal("the comparison has ended"))
    }
}

fn keep(mut messages: mpsc::Receiver<Message>) -> io::Result<Counts> {
    let (mut parts, mut counts) = (Parts::new(0), Counts::default());
    while let Some(message) = messages.blocking_recv() {
        match message {
            Message::Entries(page) => {
                let mut rest = &page[..];
                std::iter::from_fn(|| unframe(&mut rest)).try_for_each(|it| parts.add(it))?;
            }
            Message::Close(rules, out) => {
                parts.drain(&mut |part| {
                    let mut tallies = Tallies::new(&rules);
                    part.each(|entry| tallies.add(entry).ok_or(io::ErrorKind::InvalidData.into()))?;
                    tallies.judge(&mut counts, |wrong_row| drop(out.blocking_send(wrong_row)));
                    if out.is_closed() { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
                })?;
                break;
            }
        }
    }
    Ok(counts)
}

struct Parts {
    depth: usize,
    each: [Part; PARTS],
}

#[derive(Default)]
struct Part {
    file: Option<File>,
    /// What follows the file.
    buffer: Vec<u8>,
    bytes: usize,
    count: usize,
}

impl Parts {
    fn new(depth: usize) -> Self {
        Self { depth, each: Default::default() }
    }

    fn add(&mut self, entry: &[u8]) -> io::Result<()> {
        let part = &mut self.each[usize::from(entry[self.depth]) % PARTS];
        frame(entry, &mut part.buffer);
        (part.bytes, part.count) = (part.bytes + entry.len(), part.count + 1);
        if part.buffer.len() >= BUFFER_BYTES {
            let file = part.file.take().map_or_else(tempfile::tempfile, Ok)?;
            part.file.insert(file).write_all(&part.buffer)?;
            part.buffer.clear();
        }
        Ok(())
    }

    fn drain(self, take: &mut impl FnMut(Part) -> io::Result<()>) -> io::Result<()> {
        for part in self.each {
            if part.bytes <= LARGEST_PART || self.depth == DEEPEST {
                take(part)?;
                continue;
            }
            let mut smaller = Self::new(self.depth + 1);
            part.each(|entry| smaller.add(entry))?;
            smaller.drain(take)?;
        }
        Ok(())
    }
}

impl Part {
    fn each(self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let start: Box<dyn Read> = match self.file {
            Some(mut file) => file.rewind().map(|()| Box::new(file))?,
            None => Box::new(io::empty()),
        };
        let mut all = BufReader::with_capacity(BUFFER_BYTES, start.chain(&self.buffer[..]));
        let (mut length, mut entry) = ([0; 4], Vec::new());
        for _ in 0..self.count {
            all.read_exact(&mut length)?;
            entry.resize(u32::from_le_bytes(length) as usize, 0);
            all.read_exact(&mut entry)?;
            take(&entry)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn each_key_has_its_entries_in_one_small_part_and_in_order() {
        let mut random = fastrand::Rng::with_seed(11);
        let keys: Vec<_> = (0..3000).map(|_| random.u128(..)).collect();
        let (mut parts, mut written) = (Parts::new(0), HashMap::<_, Vec<_>>::new());
        for serial in 0..10_000u32 {
            // The first has more than a part's worth.
            let key = keys[if serial % 10 == 0 { 0 } else { random.usize(..keys.len()) }];
            let entry = [&key.to_le_bytes()[..], &serial.to_le_bytes()].concat();
            parts.add(&entry).unwrap();
            written.entry(entry[..16].to_vec()).or_default().push(entry);
        }
        let mut take = |part: Part| {
            let (bytes, mut read) = (part.bytes, HashMap::<_, Vec<_>>::new());
            part.each(|entry| {
                read.entry(entry[..16].to_vec()).or_default().push(entry.to_vec());
                Ok(())
            })?;
            assert!(bytes <= LARGEST_PART || read.len() == 1);
            read.into_iter().for_each(|(key, all)| assert_eq!(written.remove(&key), Some(all)));
            Ok(())
        };
        parts.drain(&mut take).unwrap();
        assert!(written.is_empty());
    }
}
