use std::{fmt, path::PathBuf};

use crate::{Error, ErrorKind, Result, SnapshotMode, TablePattern, blocking::unblock};

/// Something that a [check](crate::PipelineBuilder::check) found wrong, with its fix.
#[derive(Clone, Debug)]
pub struct Finding {
    blocks: bool,
    is_lost_log: bool,
    is_likely_typo: bool,
    problem: String,
    fix: String,
}

impl Finding {
    /// A problem that prevents capture.
    pub fn error(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        let (problem, fix) = (problem.into(), fix.into());
        Self { blocks: true, is_lost_log: false, is_likely_typo: false, problem, fix }
    }

    /// A risk, with which capture still runs.
    pub fn warning(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { blocks: false, ..Self::error(problem, fix) }
    }

    /// A warning that a pattern matches no table. If it has no wildcard, it refuses a reload.
    pub fn unmatched(pattern: &TablePattern, fix: impl Into<String>) -> Self {
        let is_likely_typo = matches!(pattern.exact_parts(), (Some(_), Some(_)));
        Self { is_likely_typo, ..Self::warning(format!("{pattern} matches no table"), fix) }
    }

    /// Any error, with its hint as the fix.
    pub fn from_error(error: &Error) -> Self {
        let fix =
            error.hint().unwrap_or("see to its settings and its account, and that it is running");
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
        self.blocks || self.is_likely_typo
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

    pub(crate) fn under(self, mode: Option<SnapshotMode>) -> Self {
        match self.is_lost_log && mode == Some(SnapshotMode::WhenNeeded) {
            true => {
                Self::warning(self.problem, "none is needed: the next run reads every table again")
            }
            false => self,
        }
    }

    /// Whether it prevents capture.
    pub fn is_error(&self) -> bool {
        self.blocks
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
        let severity = if self.blocks { "error" } else { "warning" };
        write!(f, "{severity}: {}\n  fix: {}", self.problem, self.fix)
    }
}
