//! What a part is told and what it answers when a pipeline is checked.

use std::{fmt, path::PathBuf, sync::Arc};

use crate::{
    blocking::unblock,
    checkpoint::Position,
    error::{Error, ErrorKind, Result},
    model::{TablePattern, TableSchema},
};

/// Describes a pipeline that is being checked, verified, reloaded or removed.
#[derive(Clone, Debug)]
pub struct AdminContext {
    pub(crate) pipeline: String,
    pub(crate) is_ephemeral: bool,
    pub(crate) takes_snapshots: bool,
    pub(crate) has_transforms: bool,
    pub(crate) resume_from: Option<Position>,
    pub(crate) delivers_whole_rows: bool,
    pub(crate) source_id: Option<Arc<str>>,
    pub(crate) tables: Vec<Arc<TableSchema>>,
}

impl AdminContext {
    pub(crate) fn new(pipeline: &str, is_ephemeral: bool, takes_snapshots: bool) -> Self {
        let pipeline = pipeline.into();
        Self {
            pipeline,
            is_ephemeral,
            takes_snapshots,
            has_transforms: false,
            delivers_whole_rows: false,
            resume_from: None,
            source_id: None,
            tables: Vec::new(),
        }
    }

    /// The pipeline's name.
    pub fn pipeline(&self) -> &str {
        &self.pipeline
    }

    /// Whether it has no offset store.
    pub fn is_ephemeral(&self) -> bool {
        self.is_ephemeral
    }

    /// Whether it reads existing rows without being asked.
    pub fn takes_snapshots(&self) -> bool {
        self.takes_snapshots
    }

    /// In a source's check, whether transforms may leave out the columns that the account may not
    /// read. The pipeline then judges those itself, by the [inventory](crate::source::Inventory::deny_column).
    pub fn has_transforms(&self) -> bool {
        self.has_transforms
    }

    /// The saved position, in a check.
    pub fn resume_from(&self) -> Option<&Position> {
        self.resume_from.as_ref()
    }

    /// For a sink, the checkpoint's [source id](crate::SinkContext::source_id), if it has one.
    pub fn source_id(&self) -> Option<&str> {
        self.source_id.as_deref()
    }

    /// In a sink's check, the tables as it would get them, if the source can list them.
    pub fn tables(&self) -> &[Arc<TableSchema>] {
        &self.tables
    }
}

/// Something that a [check](crate::PipelineBuilder::check) found wrong, with its fix.
#[derive(Clone, Debug)]
pub struct Finding {
    is_error: bool,
    is_lost_log: bool,
    is_likely_typo: bool,
    problem: String,
    fix: String,
}

impl Finding {
    /// A problem that prevents capture.
    pub fn error(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        let (problem, fix) = (problem.into(), fix.into());
        Self { is_error: true, is_lost_log: false, is_likely_typo: false, problem, fix }
    }

    /// A risk, with which capture still runs.
    pub fn warning(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { is_error: false, ..Self::error(problem, fix) }
    }

    /// A warning that a pattern matches no table. If it has no wildcard, it refuses a reload.
    pub fn unmatched(pattern: &TablePattern, fix: impl Into<String>) -> Self {
        let is_likely_typo = pattern.is_exact();
        Self { is_likely_typo, ..Self::warning(format!("{pattern} matches no table"), fix) }
    }

    /// Any error, with its hint as the fix.
    pub fn from_error(error: &Error) -> Self {
        let fix =
            error.hint().unwrap_or("check its URL and its account, and that its server is running");
        Self::error(error.to_string().split("\nhint: ").next().unwrap_or_default(), fix)
    }

    /// An error unless this process can make files in the folder, or can make the folder. It leaves
    /// nothing there.
    pub async fn unless_writable(folder: impl Into<PathBuf>) -> Option<Self> {
        let folder = folder.into();
        let tried = unblock(move || {
            let folder = std::path::absolute(folder).map_err(Error::fatal)?;
            let nearest = folder.ancestors().find(|it| it.exists()).unwrap_or(&folder);
            tempfile::tempfile_in(nearest).map_err(|cause| {
                Error::fatal(format!(
                    "no file can be made in {}: {}",
                    nearest.display(),
                    cause.kind()
                ))
            })
        });
        let fix = "give another path, or let this user write there";
        tried.await.err().map(|error| Self::error(error.to_string(), fix))
    }

    pub(crate) fn is_lost_log(&self) -> bool {
        self.is_lost_log
    }

    pub(crate) fn refuses_reload(&self) -> bool {
        self.is_error || self.is_likely_typo
    }

    /// An error that would stop the pipeline. It is given back unless it is fatal and has a hint.
    pub fn if_fatal(error: Error) -> Result<Self> {
        let Some(hint) = error.hint().filter(|_| error.kind() == ErrorKind::Fatal) else {
            return Err(error);
        };
        let finding = Self::error(error.to_string().lines().next().unwrap_or_default(), hint);
        Ok(Self { is_lost_log: error.is_lost_log(), ..finding })
    }

    pub(crate) fn within(self, part: &str) -> Self {
        Self { problem: format!("{part}: {}", self.problem), ..self }
    }

    /// For a pipeline that recovers from a lost log by itself.
    pub(crate) fn with_recovery(self) -> Self {
        match self.is_lost_log {
            true => {
                Self::warning(self.problem, "none is needed: the next run reads every table again")
            }
            false => self,
        }
    }

    /// Whether it prevents capture.
    pub fn is_error(&self) -> bool {
        self.is_error
    }

    /// The setting or privilege, what was found and what is needed.
    pub fn problem(&self) -> &str {
        &self.problem
    }

    /// The statement, or else the step, that fixes it.
    pub fn fix(&self) -> &str {
        &self.fix
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = if self.is_error { "error" } else { "warning" };
        write!(f, "{severity}: {}\n  fix: {}", self.problem, self.fix)
    }
}
