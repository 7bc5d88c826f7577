use std::{fmt, sync::Arc, time::Duration};

use cdc_core::{
    AdminContext, Batch, Checkpoint, Error, Event, Finding, Flushed, OffsetStore, Opened, Result,
    Sink, SinkContext, async_trait,
};
use jiff::tz::TimeZoneDatabase;

use super::{
    FileFormat, HiveScript,
    catalog::Layout,
    commit::{CheckpointStore, Claim, LatestCommit, Owner, Store},
    open_files::OpenFiles,
    partition::Partitioner,
    recorder::Recorder,
    storage::{Location, Lock},
};
use crate::{file_mode::FileMode, shared::not_open};

/// A file is built in memory, and goes to S3 in one request.
const MAX_FILE_BYTES: usize = 2 << 30;

/// Keeps each table's changes as files in Hive partitions, on local disk, S3 or HDFS.
///
/// By default, `a.b` goes to `a/b/pt_hour=YYYYMMDDHH/` as Parquet, by its commit time in UTC. A file
/// appears whole, once a manifest has committed it. [`hive`](Self::hive) writes the SQL that merges
/// the files into a table equal to the source's.
///
/// As a pipeline's only sink, and with no offset store, it is
/// [exactly once](cdc_core::PipelineBuilder::exactly_once_sink): the manifest has the checkpoint.
///
/// ```no_run
/// use cdc_core::{Pipeline, Result, Source};
/// use cdc_sinks::{FilesSink, HiveEngine};
///
/// async fn load(source: impl Source) -> Result<Vec<String>> {
///     let sink = FilesSink::new("/data/shop")?.time_zone("Asia/Shanghai")?;
///     let script = sink.hive();
///     Pipeline::builder("shop").source(source).sink(sink).until_caught_up().spawn().join().await?;
///     script.incremental_merge(HiveEngine::Spark).await
/// }
/// ```
#[must_use]
pub struct FilesSink {
    location: Location,
    format: FileFormat,
    partitioner: Partitioner,
    file_size: usize,
    file_age: Duration,
    owner: Arc<Owner>,
    claim: Claim,
    session: Option<Session>,
}

struct Session {
    /// It is `None` while it works on a blocking thread.
    recorder: Option<Recorder>,
    cx: SinkContext,
    /// With exactly-once delivery, the offset store's lease holds the lock instead.
    _lock: Option<Lock>,
}

impl fmt::Debug for FilesSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FilesSink")
            .field("folder", &self.location.destination())
            .field("format", &self.format)
            .field("file_size", &self.file_size)
            .field("file_age", &self.file_age)
            .finish_non_exhaustive()
    }
}

impl FilesSink {
    /// Takes a path, `file:///path`, `s3://bucket/path` or `hdfs://user@host:8020/path`. The last
    /// two need the features `s3` and `hdfs`, and their parameters are [properties](Self::property).
    /// The folder belongs to one pipeline.
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self {
            location: Location::parse(url)?,
            format: FileFormat::parquet(),
            partitioner: Partitioner::default(),
            file_size: 64 << 20,
            file_age: Duration::from_secs(60),
            owner: Owner::new(),
            claim: Claim::default(),
            session: None,
        })
    }

    /// For S3, sets `endpoint`, `region`, `access_key_id`, `secret_access_key` and so on, over the
    /// `AWS_` environment variables. For HDFS, sets `user` or one of Hadoop's properties.
    pub fn property(mut self, name: &str, value: &str) -> Result<Self> {
        self.location.set(name, value).map(|()| self)
    }

    /// For S3: asks this for the secret key each minute, and when that is refused.
    #[cfg(feature = "s3")]
    pub fn credentials(mut self, provider: impl cdc_core::CredentialProvider) -> Result<Self> {
        self.location.set_provider(cdc_net::Provider::new(provider)).map(|()| self)
    }

    /// Sets the format. The default is [Parquet](FileFormat::parquet).
    pub fn format(self, format: FileFormat) -> Self {
        Self { format, ..self }
    }

    /// Sets the zone of the partitions, as in `Asia/Shanghai`. The default is UTC.
    pub fn time_zone(mut self, name: &str) -> Result<Self> {
        self.partitioner.zone = TimeZoneDatabase::bundled().get(name.trim()).map_err(|_| {
            Error::fatal(format!("there is no time zone {name:.100}"))
                .with_hint("give a name such as UTC or Asia/Shanghai")
        })?;
        Ok(self)
    }

    /// Names the partitions by the commit time, with the codes of `strftime`, as in
    /// `dt=%Y-%m-%d/hour=%H`. The default is `pt_hour=%Y%m%d%H`.
    pub fn partition(mut self, template: &str) -> Result<Self> {
        self.partitioner.set_template(template).map(|()| self)
    }

    /// Partitions by your own rule, which gives a value for each of `columns`. It is asked about row
    /// changes, truncates, the ends of snapshots and dropped tables.
    pub fn partitioner(
        mut self,
        columns: impl IntoIterator<Item = impl AsRef<str>>,
        values: impl Fn(Event<'_>) -> Result<Vec<String>> + Send + Sync + 'static,
    ) -> Result<Self> {
        let columns = columns.into_iter().map(|it| it.as_ref().into()).collect();
        self.partitioner.set_custom(columns, Arc::new(values)).map(|()| self)
    }

    /// Ends a file at about so many bytes, up to 2 GiB. The default is 64 MiB. All open files together
    /// take a quarter more memory than this, or 32 MiB, and beyond that the largest end early.
    pub fn file_size(self, bytes: usize) -> Result<Self> {
        match bytes {
            1..=MAX_FILE_BYTES => Ok(Self { file_size: bytes, ..self }),
            _ => Err(Error::fatal("a file's size must be over 0, and at most 2 GiB")),
        }
    }

    /// Ends and commits all files this long after the first record. The default is one minute.
    pub fn file_age(self, age: Duration) -> Self {
        Self { file_age: age, ..self }
    }

    /// Sets the Unix permissions of the files that it creates, such as `0o640`. New folders get the
    /// same, with the matching search bits. By default the umask decides, and on HDFS files are
    /// `0o644`. S3 has no such permissions, so there it is an error.
    pub fn file_mode(mut self, mode: u32) -> Result<Self> {
        self.location.set_mode(FileMode::new(mode)?).map(|()| self)
    }

    /// Limits how long one request may take, such as a file's upload. The default is two minutes.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.location.timeout = timeout;
        self
    }

    /// The SQL for the files in this sink's folder. It works whether a pipeline is running or not.
    pub fn hive(&self) -> HiveScript {
        HiveScript::new(self.location.clone())
    }

    /// Takes the folder, for a pipeline whose checkpoint is elsewhere.
    async fn claim(&mut self, cx: &SinkContext) -> Result<Lock> {
        *self.claim.lock().await = None;
        let folder = self.location.connect().await?;
        let (journal, latest, lock) =
            self.owner.claim(folder.clone(), cx.pipeline(), !cx.may_evict()).await?;
        if matches!(latest.manifest.checkpoint, CheckpointStore::Manifest { .. }) {
            return Err(Error::fatal(format!("{} has the pipeline's checkpoint", folder.name()))
                .with_hint("set exactly_once = true, and then `cdc remove` can start it afresh"));
        }
        *self.claim.lock().await = Some((journal, latest.catalog));
        Ok(lock)
    }

    /// Has the recorder work off the executor, and stages the files that it finishes.
    async fn record(
        &mut self,
        work: impl FnOnce(&mut Recorder) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let session = self.session.as_mut().ok_or_else(not_open)?;
        let mut recorder = session.recorder.take().ok_or_else(not_open)?;
        let working = tokio::task::spawn_blocking(move || work(&mut recorder).map(|()| recorder));
        let recorder = session.recorder.insert(working.await.map_err(Error::fatal)??);
        for table in std::mem::take(&mut recorder.outdated) {
            session.cx.snapshot(&table).await?;
        }
        let files = recorder.files.take_finished();
        if files.is_empty() {
            return Ok(());
        }
        self.claim.lock().await.as_mut().ok_or_else(not_open)?.0.stage(files).await
    }
}

#[async_trait]
impl Sink for FilesSink {
    async fn open(&mut self, cx: &SinkContext) -> Result<Opened> {
        self.session = None;
        let lock = if cx.stores_checkpoint() { None } else { Some(self.claim(cx).await?) };
        let mut claim = self.claim.lock().await;
        let (journal, catalog) = claim.as_mut().ok_or_else(not_open)?;
        let partition_columns = self.partitioner.columns.clone();
        catalog.adopt(Layout { encoding: self.format.encoding(), partition_columns })?;
        let files = OpenFiles::new(self.format.clone(), self.file_size);
        let stored = (std::mem::take(catalog), journal.version());
        let recorder = Recorder::new(stored, files, self.partitioner.clone(), cx.clone());
        self.session = Some(Session { recorder: Some(recorder), cx: cx.clone(), _lock: lock });
        let policy = Opened::default().flush_after_rows(usize::MAX).flush_after_bytes(usize::MAX);
        Ok(policy.flush_after(self.file_age))
    }

    async fn write(&mut self, batch: Batch) -> Result<()> {
        self.record(move |recorder| recorder.write(&batch)).await
    }

    async fn flush(&mut self, at: &Checkpoint) -> Result<Flushed> {
        self.record(|recorder| recorder.files.shrink_to(0)).await?;
        let Some(Session { recorder: Some(Recorder { catalog, version, .. }), cx, .. }) =
            &mut self.session
        else {
            return Err(not_open());
        };
        let changed = std::mem::take(&mut catalog.is_changed).then_some(&*catalog);
        let mut claim = self.claim.lock().await;
        let (journal, _) = claim.as_mut().ok_or_else(not_open)?;
        journal.commit(cx.stores_checkpoint().then_some(at), changed, *version).await?;
        Ok(Flushed::done())
    }

    async fn close(&mut self) -> Result<()> {
        self.session = None;
        Ok(())
    }

    fn kind(&self) -> Option<&'static str> {
        Some("files")
    }

    fn destination(&self) -> Option<String> {
        Some(self.location.destination())
    }

    async fn check(&mut self, cx: &AdminContext) -> Result<Vec<Finding>> {
        if let Some(path) = self.location.local_path()
            && let Some(finding) = Finding::unless_writable(path).await
        {
            return Ok(vec![finding]);
        }
        let folder = self.location.connect().await?;
        LatestCommit::read(&folder)
            .await?
            .check_pipeline(&folder, cx.pipeline())
            .map(|()| Vec::new())
    }

    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        Some(Arc::new(Store::new(self.location.clone(), self.owner.clone(), self.claim.clone())))
    }

    fn is_mirror(&self) -> bool {
        true
    }

    fn prefers_exactly_once(&self) -> bool {
        true
    }
}
