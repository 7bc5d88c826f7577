//! The files that are being built, within a limit on their memory.

use std::collections::HashMap;

use cdc_core::{Result, Value};

use super::{FileFormat, RecordWriter, catalog::Table, record};

/// All open files may take a quarter more than one whole file, and at least this.
const LEAST_MEMORY: usize = 32 << 20;
/// What a writer is taken to need for each column, before it has any record.
const COLUMN_OVERHEAD: usize = 512;

pub(super) struct FinishedFile {
    /// The folder that it belongs in.
    pub(super) partition: String,
    pub(super) extension: String,
    pub(super) content: Vec<u8>,
}

struct OpenFile {
    /// The number of its columns, and its folder.
    key: (usize, String),
    writer: Box<dyn RecordWriter>,
    bytes: usize,
}

pub(super) struct OpenFiles {
    format: FileFormat,
    file_size: usize,
    /// That of the last record, which the next is likely to share.
    current: Option<OpenFile>,
    others: HashMap<(usize, String), OpenFile>,
    bytes: usize,
    finished: Vec<FinishedFile>,
}

impl OpenFiles {
    pub(super) fn new(format: FileFormat, file_size: usize) -> Self {
        Self {
            format,
            file_size,
            current: None,
            others: HashMap::new(),
            bytes: 0,
            finished: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn write(
        &mut self,
        table: &Table,
        partition: &str,
        record: &[Value<'_>],
    ) -> Result<()> {
        let is_here = |OpenFile { key: (width, folder), .. }: &OpenFile| {
            *width == record.len() && folder.strip_prefix(&table.folder) == Some(partition)
        };
        let file = match &mut self.current {
            Some(file) if is_here(file) => file,
            _ => {
                let file = self.open(table, partition, record.len())?;
                self.current.insert(file)
            }
        };
        file.writer.write(record)?;
        let size = file.writer.size();
        self.bytes -= file.bytes;
        file.bytes = size + record.len() * COLUMN_OVERHEAD;
        self.bytes += file.bytes;
        if size >= self.file_size
            && let Some(file) = self.current.take()
        {
            self.finish(file)?;
        }
        let limit = (self.file_size + self.file_size / 4).max(LEAST_MEMORY);
        if self.bytes > limit { self.shrink_to(limit / 4 * 3) } else { Ok(()) }
    }

    fn put_current_away(&mut self) {
        self.others.extend(self.current.take().map(|file| (file.key.clone(), file)));
    }

    fn open(&mut self, table: &Table, partition: &str, width: usize) -> Result<OpenFile> {
        self.put_current_away();
        let key = (width, format!("{}{partition}", table.folder));
        if let Some(file) = self.others.remove(&key) {
            return Ok(file);
        }
        let columns = record::columns(&table.fields[..width - record::OWN_COLUMNS.len()]);
        Ok(OpenFile { key, writer: self.format.writer(&columns)?, bytes: 0 })
    }

    /// Finishes the largest files, until the rest take no more than this.
    pub(super) fn shrink_to(&mut self, bytes: usize) -> Result<()> {
        self.put_current_away();
        let mut all: Vec<_> = self.others.values().map(|it| (it.bytes, it.key.clone())).collect();
        all.sort_unstable();
        while self.bytes > bytes
            && let Some(file) = all.pop().and_then(|(_, key)| self.others.remove(&key))
        {
            self.finish(file)?;
        }
        Ok(())
    }

    fn finish(&mut self, OpenFile { key: (_, partition), writer, bytes }: OpenFile) -> Result<()> {
        self.bytes -= bytes;
        let (extension, content) = (self.format.extension(), writer.finish()?);
        self.finished.push(FinishedFile { partition, extension, content });
        Ok(())
    }

    pub(super) fn take_finished(&mut self) -> Vec<FinishedFile> {
        std::mem::take(&mut self.finished)
    }
}
