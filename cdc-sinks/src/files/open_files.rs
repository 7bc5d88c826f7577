//! The files that are being built, within a limit on their memory.

use std::collections::HashMap;

use cdc_core::{Result, Value};

use super::{FileFormat, RecordWriter, catalog::Table, record};

/// All open files may take a quarter more than one whole file, and at least this.
const LEAST_MEMORY: usize = 32 << 20;
/// What a writer is taken to need for each column, before it has any record.
const COLUMN_OVERHEAD: usize = 512;

pub(super) struct Finished {
    /// The folder that it belongs in.
    pub(super) partition: String,
    pub(super) extension: String,
    pub(super) content: Vec<u8>,
}

struct Open {
    writer: Box<dyn RecordWriter>,
    bytes: usize,
}

pub(super) struct OpenFiles {
    format: FileFormat,
    file_size: usize,
    /// By the number of columns, and then by folder.
    files: HashMap<usize, HashMap<String, Open>>,
    bytes: usize,
    folder: String,
    finished: Vec<Finished>,
}

impl OpenFiles {
    pub(super) fn new(format: FileFormat, file_size: usize) -> Self {
        let (files, bytes, folder, finished) = Default::default();
        Self { format, file_size, files, bytes, folder, finished }
    }

    #[inline]
    pub(super) fn write(
        &mut self,
        table: &Table,
        partition: &str,
        record: &[Value<'_>],
    ) -> Result<()> {
        self.folder.clear();
        self.folder.extend([&table.folder, partition]);
        let files = self.files.entry(record.len()).or_default();
        let file = match files.get_mut(&self.folder) {
            Some(file) => file,
            None => {
                let fields = &table.fields[..record.len() - record::OWN_COLUMNS.len()];
                let writer = self.format.writer(&record::columns(fields))?;
                files.entry(self.folder.clone()).or_insert(Open { writer, bytes: 0 })
            }
        };
        file.writer.write(record)?;
        let size = file.writer.size();
        self.bytes -= file.bytes;
        file.bytes = size + record.len() * COLUMN_OVERHEAD;
        self.bytes += file.bytes;
        if size >= self.file_size
            && let Some((folder, file)) = files.remove_entry(&self.folder)
        {
            self.finish(folder, file)?;
        }
        let limit = (self.file_size + self.file_size / 4).max(LEAST_MEMORY);
        if self.bytes > limit { self.shrink_to(limit / 4 * 3) } else { Ok(()) }
    }

    /// Finishes the largest files, until the rest take no more than this.
    pub(super) fn shrink_to(&mut self, bytes: usize) -> Result<()> {
        let mut all: Vec<_> = (self.files.iter())
            .flat_map(|(width, files)| {
                files.iter().map(move |it| (it.1.bytes, *width, it.0.clone()))
            })
            .collect();
        all.sort_unstable();
        while self.bytes > bytes
            && let Some((_, width, folder)) = all.pop()
            && let Some(file) = self.files.get_mut(&width).and_then(|it| it.remove(&folder))
        {
            self.finish(folder, file)?;
        }
        Ok(())
    }

    fn finish(&mut self, partition: String, file: Open) -> Result<()> {
        self.bytes -= file.bytes;
        let (extension, content) = (self.format.extension(), file.writer.finish()?);
        self.finished.push(Finished { partition, extension, content });
        Ok(())
    }

    pub(super) fn take_finished(&mut self) -> Vec<Finished> {
        std::mem::take(&mut self.finished)
    }
}
