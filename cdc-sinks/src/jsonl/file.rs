use std::{
    fs::{self, File, TryLockError},
    io::{self, BufReader, Seek, SeekFrom, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use cdc_core::{
    AdminContext, Batch, Checkpoint, Error, Finding, Flushed, Opened, Result, Sink, SinkContext,
    async_trait,
};
use cdc_formats::Encoder;
use serde::de::IgnoredAny;
use tokio::task::spawn_blocking;

use super::lines::Lines;
use crate::{
    file_mode::{FileMode, sync_name},
    shared::not_open,
};

/// Appends a line of JSON for each change to one file, at least once.
///
/// Lines are written as they come, and synced before the checkpoint passes them. If a crash cuts a
/// write short, the torn line is removed when the file is next opened, and is then written again.
/// The file is locked while it is open. If it is moved or removed, a new one starts from the
/// checkpoint.
#[must_use]
pub struct JsonlSink {
    path: PathBuf,
    mode: FileMode,
    lines: Lines,
    file: Option<Arc<OpenFile>>,
}

impl JsonlSink {
    /// A sink in the [native](cdc_formats::Native) format. It creates the file and its folder.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), mode: FileMode::default(), lines: Lines::default(), file: None }
    }

    /// Sets the format.
    pub fn format(mut self, encoder: impl Encoder) -> Self {
        self.lines.encoder = Box::new(encoder);
        self
    }

    /// Sets the Unix permissions of the file, such as `0o640`, if the sink creates it. New folders
    /// get the same, with the matching search bits. By default the umask decides.
    pub fn file_mode(self, mode: u32) -> Result<Self> {
        Ok(Self { mode: FileMode::new(mode)?, ..self })
    }
}

#[async_trait]
impl Sink for JsonlSink {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        let _replayed_anyway = self.close().await;
        let (path, mode) = (self.path.clone(), self.mode);
        let file = spawn_blocking(move || open(&path, mode).map_err(|cause| failed(&path, cause)));
        let open = Arc::new(OpenFile {
            file: file.await.map_err(Error::fatal)??,
            path: self.path.clone(),
        });
        self.file = Some(open.clone());
        self.lines.open(cx, move |lines| {
            (&open.file).write_all(lines).map_err(|cause| failed(&open.path, cause))
        })?;
        Ok(Opened::default().allow_skipped_events().flush_after(Duration::from_millis(250)))
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        self.lines.write(batch).await
    }

    async fn flush(&mut self, _at: &Checkpoint) -> Result<Flushed> {
        self.lines.written().await?;
        let open = self.file.clone().ok_or_else(not_open)?;
        let sync = move || open.sync().map_err(|cause| failed(&open.path, cause));
        Ok(Flushed::later(async { spawn_blocking(sync).await.map_err(Error::fatal)? }))
    }

    async fn close(&mut self) -> Result<()> {
        self.file = None;
        self.lines.close().await
    }

    fn kind(&self) -> Option<&'static str> {
        Some("jsonl")
    }

    fn destination(&self) -> Option<String> {
        Some(self.path.display().to_string())
    }

    async fn check(&mut self, _: &AdminContext) -> Result<Vec<Finding>> {
        let path = self.path.clone();
        let opened = spawn_blocking(move || File::options().read(true).append(true).open(path));
        match opened.await.map_err(Error::fatal)? {
            Ok(_) => Ok(Vec::new()),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Ok(Finding::unless_writable(&self.path).await.into_iter().collect())
            }
            Err(cause) => Err(failed(&self.path, cause)
                .with_hint("give the path of a file that this user can write")),
        }
    }
}

struct OpenFile {
    file: File,
    path: PathBuf,
}

impl OpenFile {
    /// Lines in a file that was moved or removed may be beyond anyone's reach.
    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        if fs::metadata(&self.path).map(identity).ok() != Some(identity(self.file.metadata()?)) {
            return Err(io::Error::other("it was moved or removed, so a new file is started"));
        }
        Ok(())
    }
}

/// A full or failing disk may recover. A wrong path will not.
fn failed(path: &Path, cause: io::Error) -> Error {
    use io::ErrorKind::*;
    match cause.kind() {
        NotFound | PermissionDenied | ReadOnlyFilesystem | IsADirectory | NotADirectory
        | AlreadyExists | InvalidFilename | InvalidInput | InvalidData => Error::fatal(cause),
        _ => Error::transient(cause),
    }
    .context(path.display())
}

fn open(path: &Path, mode: FileMode) -> io::Result<File> {
    let path = std::path::absolute(path)?;
    mode.create_folder_for(&path)?;
    let file = mode.open(File::options().read(true).append(true), &path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
    }
    file.try_lock().map_err(|cause| match cause {
        TryLockError::WouldBlock => io::Error::other("another sink has it open"),
        TryLockError::Error(cause) => cause,
    })?;
    sync_name(&path)?;
    mend_last_line(&file, &path)?;
    Ok(file)
}

fn mend_last_line(mut file: &File, path: &Path) -> io::Result<()> {
    let length = file.metadata()?.len();
    let start = last_line_start(file, length)?;
    if start == length {
        return Ok(());
    }
    file.seek(SeekFrom::Start(start))?;
    if serde_json::from_reader::<_, IgnoredAny>(BufReader::new(file)).is_ok() {
        return file.write_all(b"\n");
    }
    // A power cut can leave zeros where unsynced lines were.
    let mut first = [0];
    file.read_exact_at(&mut first, start)?;
    if !matches!(first, [b'{' | 0]) {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "it ends with something other than JSON lines",
        ));
    }
    tracing::info!("removing a torn line of {} bytes from {}", length - start, path.display());
    file.set_len(start)
}

fn last_line_start(file: &File, mut end: u64) -> io::Result<u64> {
    let mut block = vec![0; 64 << 10];
    while end > 0 {
        let start = end.saturating_sub(block.len() as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        if let Some(newline) = block.iter().rposition(|byte| *byte == b'\n') {
            return Ok(start + newline as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}
